// The recipe explorer: a grid of roles by layers, a palette, and the recipes tried. Follows grid.js.
// Pointing and choosing cells stay in the page. Only a new codec for them goes to the kernel.

const PLOT = { height: 240, left: 58, right: 14, top: 8, bottom: 36 };

function drawn(tag, attributes, parent, text) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  if (text !== undefined) made.textContent = text;
  parent.append(made);
  return made;
}

const short = (value, digits = 3) => `${Number(value.toPrecision(digits))}`;
const layerName = (layer) => (layer < 0 ? "none" : `${layer}`);

class RecipeView {
  // Without `send` there is no kernel, and the view is only to be read.
  constructor(parent, send) {
    Object.assign(this, { send, chosen: new Set(), anchor: 0, byKl: false });
    this.node = element("div", "wb-view wb-recipes tex2jax_ignore mathjax_ignore", parent);
    this.sizes = new ResizeObserver(() => this.board && this.node.clientWidth !== this.width && this.drawPlot());
    this.sizes.observe(this.node);
  }

  show(board) {
    const first = !this.board;
    this.board = board;
    if (first) this.build();
    this.drawCells();
    this.drawChoice();
    this.drawPlot();
    this.menu.replaceChildren(...board.tried.map(({ recipe }) => new Option(recipe)));
    this.menu.selectedIndex = board.current;
  }

  build() {
    this.buildGrid(element("table", "wb-cells", element("div", "wb-scroll", this.node)));
    const key = element("div", "wb-head", this.node);
    this.legend = element("div", "wb-legend", key);
    const colouring = element("select", "", element("label", "wb-hint", key, "colour by "));
    colouring.append(new Option("bits per weight"), new Option("predicted KL"));
    colouring.name = "colour";
    colouring.onchange = () => ((this.byKl = colouring.selectedIndex === 1), this.drawCells());
    this.summary = element("div", "wb-title", this.node); // above the grid, it would shift a drag
    this.buildPalette(element("div", "wb-bar wb-palette", this.node));
    this.menu = element("select", "", element("label", "wb-tried", this.node, "recipes tried "));
    Object.assign(this.menu, { name: "tried", disabled: !this.send });
    this.menu.onchange = () => this.send({ trial: this.menu.selectedIndex });
    this.plot = drawn("svg", { height: PLOT.height, role: "img", "aria-label": "KL against size" }, this.node);
    this.tip = Object.assign(element("div", "wb-tip", this.node), { hidden: true, role: "status" });
  }

  buildGrid(table) {
    const { cells } = this.board;
    const roles = [...new Set(cells.map(({ role }) => role))];
    const layers = [...new Set(cells.map(({ layer }) => layer))].sort((a, b) => a - b);
    this.places = cells.map(({ role, layer }) => [roles.indexOf(role), layers.indexOf(layer)]);
    const header = (row, text, belongs) => {
      const button = element("button", "", element("th", "", row), text);
      button.onclick = (event) => this.choose([...cells.keys()].filter((n) => belongs(cells[n])), event);
    };
    const top = table.insertRow();
    header(top, "all; or a layer:", (cell) => !cell.router);
    layers.forEach((layer) => header(top, layerName(layer), (cell) => cell.layer === layer && !cell.router));
    const slots = roles.map((role) => {
      const row = table.insertRow();
      header(row, role, (cell) => cell.role === role);
      return layers.map(() => row.insertCell());
    });
    table.classList.toggle("wb-narrow", layers.length > 36);
    this.buttons = this.places.map(([row, column], n) => {
      const button = element("button", "wb-cell", slots[row][column]);
      button.tabIndex = n ? -1 : 0;
      button.ariaLabel = `${cells[n].role}, layer ${layerName(cells[n].layer)}`;
      button.onpointerdown = (event) => {
        button.releasePointerCapture(event.pointerId); // a finger would keep it from the other cells
        if (!event.shiftKey) this.anchor = n;
        this.choose(this.between(n), event);
      };
      button.onpointerenter = (event) => {
        if (event.buttons && this.base) this.extend(n);
        this.read(button, this.reading(n));
      };
      button.onfocus = () => {
        this.buttons.forEach((other) => (other.tabIndex = other === button ? 0 : -1));
        this.read(button, this.reading(n));
      };
      button.onpointerleave = button.onblur = () => this.read();
      button.onkeydown = (event) => this.press(n, event);
      return button;
    });
  }

  buildPalette(bar) {
    this.palette = [];
    const groups = new Map();
    for (const [codec, { method, setting }] of this.board.codecs.entries()) {
      if (!groups.has(method)) groups.set(method, element("span", "", bar, method && `${method}: `));
      const button = element("button", "", groups.get(method), setting);
      button.onclick = () => this.send({ cells: [...this.chosen], codec });
      this.palette.push(button);
    }
  }

  // The rectangle from the anchor to a cell.
  between(n) {
    const [from, to] = [this.places[this.anchor], this.places[n]];
    const inside = (place) => place.every((at, axis) => (at - from[axis]) * (at - to[axis]) <= 0);
    return [...this.places.keys()].filter((cell) => inside(this.places[cell]));
  }

  // With Ctrl or ⌘, these join the cells already chosen, or leave them.
  choose(cells, { ctrlKey, metaKey }) {
    const kept = ctrlKey || metaKey ? [...this.chosen] : [];
    const leaving = kept.length && cells.every((n) => this.chosen.has(n));
    this.base = kept.filter((n) => !cells.includes(n));
    this.chosen = new Set(leaving ? this.base : [...this.base, ...cells]);
    this.drawChoice();
  }

  extend(n) {
    this.chosen = new Set([...(this.base ?? []), ...this.between(n)]);
    this.drawChoice();
  }

  press(n, event) {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!step && event.key !== " " && event.key !== "Enter") return;
    event.preventDefault();
    if (!step) return (this.anchor = n), this.choose([n], { ctrlKey: true });
    // Rows and columns have gaps, so take the nearest cell that lies that way.
    const [row, column] = this.places[n];
    const distance = ([r, c]) => {
      const ahead = (r - row) * step[0] + (c - column) * step[1];
      return ahead > 0 ? ahead + 1000 * Math.abs((r - row) * step[1] + (c - column) * step[0]) : Infinity;
    };
    const distances = this.places.map(distance);
    const least = Math.min(...distances);
    if (least === Infinity) return;
    const next = distances.indexOf(least);
    this.buttons[next].focus();
    if (event.shiftKey) return this.extend(next);
    Object.assign(this, { anchor: next, base: [...this.chosen] });
  }

  reading(n) {
    const { name, count, codecs, bits, bytes, kl } = this.board.cells[n];
    return [
      count > 1 ? `${name} and ${count - 1} more` : name,
      `codec: ${codecs.join("; ")}`,
      `bits per weight: ${formatted(bits, 2)}`,
      `bytes: ${formatted(bytes, 0)}`,
      `predicted KL: ${short(kl)}`,
    ];
  }

  read(target, lines = []) {
    const at = target?.getBoundingClientRect();
    showTip(this.tip, lines, at && [at.right + 8, at.bottom + 8, at.top - 8]);
  }

  drawCells() {
    const { cells, colors, limits } = this.board;
    const most = Math.log10(Math.max(limits.leastKl, ...cells.map(({ kl }) => kl)));
    const [low, high] = this.byKl ? [most - 3, most] : [2, limits.mostBits];
    const scale = { colors, low, high, power: 1, names: [] };
    cells.forEach(({ bits, kl, changed, moved }, n) => {
      const color = colorOf(scale, this.byKl ? Math.log10(kl) : bits);
      const button = this.buttons[n];
      button.style.cssText = changed ? `background:${css(color)};color:${inkOn(color)}` : "";
      button.textContent = short(bits, 2);
      button.classList.toggle("wb-moved", moved);
      if (button.matches(":hover")) this.read(button, this.reading(n));
    });
    const ends = this.byKl ? [short(10 ** low, 1), `${short(10 ** high, 1)} nats`] : [low, `${high} bits or more`];
    const ramp = element("span", "wb-ramp", null, ends[0]);
    const stops = colors.map((color) => css(color.map((part) => 255 * part)));
    element("i", "", ramp).style.background = `linear-gradient(to right, ${stops})`;
    ramp.append(ends[1]);
    const moved = element("span", "", null, "moved by the last change");
    moved.prepend(element("i", "wb-moved"));
    this.legend.replaceChildren(ramp, element("span", "", null, "Numbers are bits per weight; grey is unchanged."), moved);
  }

  drawChoice() {
    const chosen = [...this.chosen].map((n) => this.board.cells[n]);
    const total = (key) => chosen.reduce((sum, cell) => sum + cell[key], 0);
    this.buttons.forEach((button, n) => (button.ariaPressed = this.chosen.has(n)));
    this.palette.forEach((button) => (button.disabled = !this.send || !chosen.length));
    const sums = `${total("count")} matrices in ${short(total("bytes") / 1e6)} MB, with a predicted KL of ${short(total("kl"))}.`;
    const next = this.send ? "Give them a codec below." : "Changing them needs a running notebook.";
    this.summary.textContent = chosen.length ? `${sums} ${next}` : "Choose cells: click, drag, or take a row or a layer. Ctrl adds.";
  }

  drawPlot() {
    const { frontier, tried, current, size, limits } = this.board;
    const { plot } = this;
    this.width = this.node.clientWidth;
    if (this.width < 2 * PLOT.left) return;
    plot.replaceChildren();
    const [left, right, top, bottom] = [PLOT.left, this.width - PLOT.right, PLOT.top, PLOT.height - PLOT.bottom];
    const sizes = [size, ...frontier.map(([bytes]) => bytes), ...tried.map(({ bytes }) => bytes)];
    const [least, most] = [Math.min(...sizes) / 1.05, Math.max(...sizes) * 1.05];
    const highest = 2 * Math.max(limits.harshKl, ...tried.flatMap(({ predicted_kl, kl }) => [predicted_kl, kl ?? 0]));
    const share = (value, low, high) => Math.log(value / low) / Math.log(high / low);
    const x = (bytes) => left + (right - left) * share(bytes, least, most);
    const y = (kl) => bottom + (top - bottom) * share(clamp(kl, limits.leastKl, highest), limits.leastKl, highest);
    const line = (x1, y1, x2, y2, kind) => drawn("line", { x1, y1, x2, y2, class: kind }, plot);
    const text = (x, y, anchor, words) => drawn("text", { x, y, "text-anchor": anchor }, plot, words);

    drawn("rect", { x: left, y: top, width: right - left, height: y(limits.harshKl) - top, class: "wb-harsh" }, plot);
    text(right - 4, top + 11, "end", "too harsh to predict");
    for (let power = Math.log10(limits.leastKl); 10 ** power <= highest; power++) {
      line(left, y(10 ** power), right, y(10 ** power), "wb-rule");
      text(left - 4, y(10 ** power) + 4, "end", "≤".repeat(y(10 ** power) === bottom) + short(10 ** power));
    }
    for (let power = Math.floor(Math.log10(least)); 10 ** power < most; power++) {
      for (const bytes of [1, 1.5, 2, 3, 4, 5, 7].map((step) => step * 10 ** power)) {
        if (bytes < least || bytes > most) continue;
        line(x(bytes), top, x(bytes), bottom, "wb-rule");
        text(x(bytes), bottom + 15, "middle", short(bytes / 1e6));
      }
    }
    text((left + right) / 2, PLOT.height - 4, "middle", "whole model (MB)");
    text(-(top + bottom) / 2, 10, "middle", "KL (nats per token)").setAttribute("transform", "rotate(-90)");
    const best = frontier.filter(([, kl]) => kl >= limits.leastKl && kl <= highest);
    drawn("polyline", { points: best.map(([bytes, kl]) => [x(bytes), y(kl)]).join(" "), class: "wb-best" }, plot);
    line(x(size), top, x(size), bottom, "wb-size");
    const keys = [["╌ best predicted"], ["┊ size to allocate for"], ["● predicted", "wb-predicted"], ["■ measured, ± 1 standard error", "wb-measured"]];
    keys.forEach(([words, kind], n) => text(left + 6, bottom - 50 + 14 * n, "start", words).setAttribute("class", kind ?? ""));

    tried.forEach(({ recipe, bytes, predicted_kl: predicted, kl, kl_se: error }, trial) => {
      const point = drawn("g", { class: "wb-point" }, plot);
      const [cx, cy] = [x(bytes), y(predicted)];
      const lines = [recipe, `bytes: ${formatted(bytes, 0)}`, `predicted KL: ${short(predicted)}`];
      if (kl !== null) {
        lines.push(`measured KL: ${short(kl)}`);
        drawn("line", { x1: cx, x2: cx, y1: cy, y2: y(kl), class: "wb-size" }, point);
        drawn("line", { x1: cx, x2: cx, y1: y(kl - error), y2: y(kl + error), class: "wb-error" }, point);
        drawn("rect", { x: cx - 5, y: y(kl) - 5, width: 10, height: 10, class: "wb-measured" }, point);
      }
      drawn("circle", { cx, cy, r: 4, class: "wb-predicted" }, point);
      drawn("circle", { cx, cy, r: 9, class: trial === current ? "wb-ring" : "wb-reach" }, point);
      point.onpointerenter = () => this.read(point, lines);
      point.onpointerleave = () => this.read();
      point.onclick = () => (this.read(), this.send?.({ trial }));
    });
  }
}

function renderLive({ model, el, ask }) {
  const view = new RecipeView(el, ask);
  const show = () => view.show(JSON.parse(model.get("scene")));
  model.on("change:scene", show);
  show();
  return () => view.sizes.disconnect();
}

function renderSaved(saved, board) {
  new RecipeView(saved).show(board);
  saved.querySelector("img").hidden = true;
}
