// A whole scene: menus, the text, and grids that share one window on the tokens. Follows grid.js.

class SceneView {
  // `onPick` hears of clicks and menus. Pointing, zooming and scrolling stay in the page.
  constructor(parent, onPick) {
    Object.assign(this, { onPick, picks: {}, grids: [], start: 0, whole: false, queue: Promise.resolve() });
    this.node = element("div", "wb-view tex2jax_ignore mathjax_ignore", parent);
    this.sizes = new ResizeObserver(() => this.node.clientWidth !== this.width && this.later(() => this.draw()));
    this.sizes.observe(this.node);
    const follow = () => getComputedStyle(this.node).color !== this.ink && this.later(() => this.draw());
    this.node.ontransitionend = follow; // the style sheet gives `color` a transition for this
    this.themes = new MutationObserver(follow); // JupyterLab hides the page meanwhile
    this.themes.observe(document.body, { attributes: true });
    this.scheme = Object.assign(matchMedia("(prefers-color-scheme: dark)"), { onchange: follow });
  }

  close() {
    this.sizes.disconnect();
    this.themes.disconnect();
    this.scheme.onchange = null;
  }

  // Unpacking is asynchronous, and changes must land in their order.
  later(task) {
    this.queue = this.queue.then(task).catch((error) => {
      element("p", "", this.node, `This view could not be drawn: ${error}`);
    });
    return this.queue;
  }

  // Without `picks`, the reader's own stand.
  show(scene, picks) {
    if (picks) {
      if (picks.start !== undefined && picks.start !== this.picks.start) this.start = picks.start;
      this.picks = { ...picks };
    }
    return this.later(async () => {
      if (scene !== this.scene) await this.build(scene);
      await this.load();
    });
  }

  // Noted at once, or a menu would spring back under the next key.
  pick(picks) {
    if (!Object.keys(picks).length) return;
    Object.assign(this.picks, picks);
    for (const menu of this.scene.picks) {
      const offered = this.offered(menu);
      if (!offered.includes(this.picks[menu.name])) picks[menu.name] = this.picks[menu.name] = offered.at(-1);
    }
    this.onPick?.(picks);
    this.later(() => this.load());
  }

  // Show other picks for as long as the pointer is on them. The kernel hears nothing.
  preview(picks) {
    if (JSON.stringify(picks) === JSON.stringify(this.previewed)) return;
    this.previewed = picks;
    // A caption that grew would move the grid from under the pointer.
    const { caption } = this;
    if (caption) caption.style.height = picks ? getComputedStyle(caption).height : "";
    this.later(() => this.load());
  }

  get caption() {
    return this.node.closest(".wb-explorer, .wb-saved")?.querySelector(".wb-caption");
  }

  get shown() {
    return { ...this.picks, ...this.previewed };
  }

  // The grid that tints the text: the first that runs along the tokens.
  get lead() {
    return this.grids.find(({ columns }) => !columns.labels);
  }

  async load() {
    await Promise.all(this.grids.map((grid) => grid.load()));
    this.menus.forEach((update) => update());
    const [figure, words] = this.scene.captions[this.scene.by.map((name) => this.shown[name]).join("/")] ?? [];
    if (figure) this.caption?.replaceChildren(element("strong", "", null, figure), ` ${words}`);
    this.draw();
  }

  async build(scene) {
    const parts = new DocumentFragment();
    const bar = element("div", "wb-bar", parts);
    this.scene = scene;
    this.menus = scene.picks.map((menu) => {
      if (menu.notes.length) return this.addSearch(menu, parts);
      return menu.slider ? this.addSlider(menu, bar) : this.addMenu(menu, bar);
    });
    this.spans = [];
    if (scene.tokens.length) this.addText(bar, parts);
    const places = this.grids.map(({ place }) => place);
    this.grids = scene.panels.map((panel, n) => new Grid(this, panel, parts, places[n]));
    for (const [name, text] of Object.entries(scene.notes)) {
      const note = element("div", "wb-note", parts);
      note.append(element("b", "", null, `${name}: `), text);
    }
    this.tip = element("div", "wb-tip", parts);
    this.tip.setAttribute("role", "status");
    this.tip.hidden = true;
    await Promise.all(this.grids.map((grid) => grid.load()));
    const focused = this.focusable().indexOf(document.activeElement);
    this.node.replaceChildren(parts);
    this.menus.forEach((update) => update());
    this.draw();
    if (this.window && this.spans.length) this.scrollText();
    this.focusable()[focused]?.focus({ preventScroll: true });
  }

  focusable() {
    return [...this.node.querySelectorAll("select, input, button, canvas")];
  }

  offered({ values, counts }) {
    const limits = Object.entries(counts).map(([name, count]) => count[this.picks[name]]);
    return values.slice(0, Math.min(values.length, ...limits));
  }

  addMenu(menu, bar) {
    const select = element("select", "", element("label", "", bar, `${menu.name} `));
    select.name = menu.name;
    select.onchange = () => this.pick({ [menu.name]: menu.values[select.selectedIndex] });
    return () => {
      select.replaceChildren(...this.offered(menu).map((value, n) => new Option(menu.labels[n] ?? value)));
      select.selectedIndex = menu.values.indexOf(this.picks[menu.name]);
    };
  }

  addSlider({ name, values, labels }, bar) {
    const label = element("label", "", bar, `${name} `);
    const slider = Object.assign(element("input", "", label), { type: "range", name, max: values.length - 1 });
    const shown = element("span", "", label);
    slider.oninput = () => this.pick({ [name]: values[slider.value] });
    return () => {
      slider.value = values.indexOf(this.picks[name]);
      shown.textContent = ` ${labels[slider.value]}`;
    };
  }

  addSearch({ name, values, labels, notes }, parent) {
    const box = element("div", "wb-search", parent);
    const input = Object.assign(element("input", "", box), { type: "search", placeholder: "search", ariaLabel: "search" });
    const count = element("span", "", box);
    const list = Object.assign(element("select", "", box), { size: 6, name, ariaLabel: name });
    const note = element("pre", "", box);
    const update = () => {
      list.value = values.indexOf(this.picks[name]);
      note.textContent = notes[values.indexOf(this.picks[name])];
    };
    const filter = () => {
      const words = input.value.toLowerCase().split(/\s+/);
      const found = [...labels.keys()].filter((n) => words.every((word) => labels[n].toLowerCase().includes(word)));
      list.replaceChildren(...found.map((n) => new Option(labels[n], n)));
      count.textContent = `${found.length} of ${labels.length}`;
    };
    filter();
    input.oninput = () => (filter(), update());
    input.onkeydown = ({ key }) => {
      if (key === "Enter" && list.length) this.pick({ [name]: values[list[0].value] });
    };
    list.onchange = () => this.pick({ [name]: values[list.value] });
    return update;
  }

  addText(bar, parent) {
    const { tokens, labels } = this.scene;
    this.zoom = element("button", "", bar);
    this.zoom.onclick = () => {
      this.whole = !this.whole;
      this.draw();
      this.scrollText();
    };
    this.place = element("span", "wb-hint", bar);
    this.passage = element("div", "wb-text", parent);
    this.spans = tokens.map((token, index) => {
      const [, space, word] = token.match(/^( ?)(.*)$/s);
      const visible = word.trim() !== "";
      if (visible) this.passage.append(space);
      const text = visible ? word.replaceAll("\n", "↵") : token ? labels[index] : "…";
      const span = element("span", "wb-token", this.passage, text);
      element("sub", "", span);
      if (token.includes("\n")) element("br", "", this.passage);
      span.onpointerenter = () => this.pointAtToken(index);
      span.onpointerleave = () => this.point();
      span.onclick = () => "token" in this.picks && this.pick({ token: index });
      return span;
    });
    this.overview = element("canvas", "wb-overview", parent);
    this.overview.ariaLabel = "The whole passage. Drag to move along it.";
    this.overview.onpointerdown = this.overview.onpointermove = (event) => {
      if (!event.buttons) return;
      this.overview.setPointerCapture(event.pointerId);
      const share = (event.offsetX - LEFT) / (this.width - LEFT);
      this.start = Math.round(share * tokens.length - this.window[1] / 2);
      this.draw();
      this.scrollText();
    };
  }

  // Bring the tokens that the grids show to the top of the text.
  scrollText() {
    this.passage.scrollTop = this.spans[this.window[0]].offsetTop - 4;
  }

  draw() {
    this.width = this.node.clientWidth;
    if (!this.grids.length || this.width < 2 * LEFT) return;
    const look = getComputedStyle(this.node);
    Object.assign(this, { ink: look.color, font: look.fontFamily });
    this.dark = inkOn([...look.color.match(/[\d.]+/g).slice(0, 3), 255]) === "#000";
    const total = this.spans.length;
    const fitting = Math.min(total, 48, Math.floor((this.width - LEFT) / TOKEN_PITCH));
    this.start = clamp(this.start, 0, total - fitting);
    this.window = this.whole ? [0, total] : [this.start, fitting];
    this.grids.forEach((grid) => grid.draw(this.width));
    if (total) this.drawText(fitting < total);
    this.point();
    this.grids.forEach((grid) => grid.cursor && grid.point(grid.cursor));
  }

  drawText(long) {
    const [[first, count], total, grid] = [this.window, this.spans.length, this.lead];
    this.zoom.hidden = !long;
    this.zoom.textContent = this.whole ? "Zoom in" : `Show all ${total} tokens`;
    this.place.textContent = `${count < total ? `Tokens ${first} to ${first + count - 1}, under a line in the text. ` : ""}Point at a token or a cell.`;
    this.tinted = undefined;
    this.spans.forEach((span, n) => span.classList.toggle("wb-shown", count < total && n >= first && n < first + count));
    this.overview.hidden = count === total;
    if (count === total) return;
    const context = sizedContext(this.overview, this.width, 30);
    const scale = (this.width - LEFT) / total;
    grid.paint(context, [0, grid.length(grid.rows)], [0, total], [LEFT, 3, this.width - LEFT, 24]);
    Object.assign(context, { fillStyle: this.ink, strokeStyle: this.ink, lineWidth: 2, textAlign: "right" });
    context.font = `11px ${this.font}`;
    context.fillText("drag along", LEFT - 5, 15);
    context.strokeRect(LEFT + first * scale, 1, count * scale, 28);
  }

  // By where the token `looking` looks, if a grid knows; otherwise by the lead's picked row.
  tint(looking) {
    const square = looking !== null && this.grids.find(({ rows }) => !rows.labels);
    if (this.tinted === (square ? looking : null)) return;
    this.tinted = square ? looking : null;
    const grid = square || this.lead;
    const row = square ? looking : Math.max(grid.picked(grid.rows), 0);
    this.spans.forEach((span, column) => {
      const value = grid.value(row, column);
      const color = Number.isNaN(value) ? null : colorOf(grid.scale, value);
      span.style.cssText = color ? `background:${css(color)};color:${inkOn(color, this.dark)}` : "";
      span.classList.toggle("wb-marked", grid.marked(row, column));
      if (!square) span.lastChild.textContent = grid.written(row, column);
    });
  }

  reveal(token) {
    const [first, count] = this.window;
    if (token >= first && token < first + count) return;
    const next = token === first - 1 || token === first + count;
    this.start = next ? first + Math.sign(token - first) : token - Math.floor(count / 2);
    this.draw();
  }

  pointAtToken(token) {
    this.reveal(token);
    const grid = this.lead;
    const box = this.spans[token].getBoundingClientRect();
    const lines = grid.reading(Math.max(grid.picked(grid.rows), 0), token);
    this.point({ token, looking: token, lines, at: [box.right, box.bottom], inText: true });
  }

  point({ token = null, looking = null, lines = [], at, inText } = {}) {
    if (!this.window) return;
    this.grids.forEach((grid) => grid.light(token));
    this.spans.forEach((span, n) => span.classList.toggle("wb-on", n === token || n === looking));
    if (this.spans.length) this.tint(looking);
    if (token !== null && !inText) {
      const hidden = this.spans[token].offsetTop - this.passage.scrollTop;
      if (hidden < 0 || hidden > this.passage.clientHeight - 20) this.passage.scrollTop += hidden - 40;
    }
    showTip(this.tip, lines, at && [at[0] + 10, at[1] + 12, at[1] - 40]);
  }
}

function renderLive({ model, el, send }) {
  let text, scene, picked = 0;
  const view = new SceneView(el, (picks) => (picked = send({ picks })));
  const show = () => {
    if (text !== model.get("scene")) scene = (text = model.get("scene")) && JSON.parse(text);
    // Picks from before the reader's last one would undo it.
    if (scene) view.show(scene, model.get("heard") >= picked && model.get("picks"));
  };
  model.on("change:scene", show);
  model.on("change:picks", show);
  show();
  return () => view.close();
}

// Beside a live widget the copy is hidden, and so is never unpacked.
function renderSaved(saved, scene, picks) {
  const watcher = new ResizeObserver(async () => {
    if (!saved.clientWidth) return;
    watcher.disconnect();
    await new SceneView(saved).show(scene, picks);
    saved.querySelector("img").hidden = true;
  });
  watcher.observe(saved);
}
