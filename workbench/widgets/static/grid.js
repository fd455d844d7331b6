// One panel of a scene: cells or bars on a canvas, which the pointer and the arrow keys read.

const TOKEN_PITCH = 14; // pixels that a token needs for its label
const LEFT = 84;
const TOKEN_LABELS = 62;
const MARK = "#E8590C";

function element(tag, className, parent, text) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  if (text !== undefined) made.textContent = text;
  parent?.append(made);
  return made;
}

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

const formatted = (value, decimals) =>
  value.toLocaleString("en-US", {
    minimumFractionDigits: decimals,
    maximumFractionDigits: decimals,
  });

// The inverse of _pack in packing.py.
async function unpack({ base, unit, count, data, texts }) {
  const deflated = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
  const stream = new Blob([deflated]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const numbers = new Float64Array(count);
  for (let cell = 0; cell < count; cell++) {
    let steps = 0;
    for (let at = bytes.length - count + cell; at >= 0; at -= count) steps = steps * 256 + bytes[at];
    numbers[cell] = steps ? (steps + base) / unit : NaN;
  }
  return { numbers, texts };
}

// As [red, green, blue, alpha], each from 0 to 255.
function colorOf({ colors, low, high, power, names, cycle, log }, value) {
  if (cycle || names.length) return colors[value % colors.length].map((part) => 255 * part);
  if (log) [value, low, high] = [Math.max(value, low), low, high].map(Math.log);
  const place = clamp((value - low) / (high - low || 1), 0, 1) ** power * (colors.length - 1);
  const below = Math.min(Math.floor(place), colors.length - 2);
  return colors[below].map((part, n) => 255 * (part + (colors[below + 1][n] - part) * (place - below)));
}

const css = ([red, green, blue, alpha]) => `rgba(${red},${green},${blue},${alpha / 255})`;

function inkOn([red, green, blue, alpha], dark) {
  const own = 0.3 * red + 0.59 * green + 0.11 * blue;
  return (own * alpha + (dark ? 20 : 255) * (255 - alpha)) / 255 > 125 ? "#000" : "#fff";
}

function shortened(context, text, width) {
  const characters = [...text];
  let kept = characters.length;
  const shown = () => characters.slice(0, kept).join("") + (kept < characters.length ? "…" : "");
  while (kept > 1 && context.measureText(shown()).width > width) kept--;
  return shown();
}

function sizedContext(canvas, width, height) {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.textBaseline = "middle";
  return context;
}

// Fill a tooltip, and put it beside `x` and `below` in the window, or `above` if there is no room.
function showTip(tip, lines, [x, below, above] = []) {
  tip.hidden = !lines.length;
  tip.replaceChildren(...lines.map((line) => element("div", "", null, line)));
  if (!lines.length) return;
  const box = tip.parentElement.getBoundingClientRect();
  tip.style.left = "0";
  const { offsetWidth: wide, offsetHeight: tall } = tip;
  tip.style.left = `${clamp(x - box.left, 0, box.width - wide)}px`;
  tip.style.top = `${(below + tall > box.bottom ? above - tall : below) - box.top}px`;
}

class Grid {
  // `cursor` is the cell being read. `place` is the keyboard's, and outlives pointing and new scenes.
  constructor(view, panel, parent, place) {
    Object.assign(this, panel, { view, slices: [], cursor: null, place });
    this.node = element("div", "wb-panel", parent);
    const head = element("div", "wb-head", this.node);
    this.heading = element("span", "wb-title", head);
    this.drawLegend(head);
    const frame = element("div", "wb-frame", this.node);
    this.canvas = element("canvas", "", frame);
    this.canvas.tabIndex = 0;
    this.canvas.setAttribute("role", "application");
    this.frames = ["wb-picked", "wb-lit", "wb-lit"].map((name) => element("div", name, frame));
    this.canvas.onpointermove = (event) => this.point(this.cellAt(event), event.clientX);
    this.canvas.onpointerleave = this.canvas.onblur = () => this.point(null);
    this.canvas.onfocus = () => this.place && this.canvas.matches(":focus-visible") && this.point(this.here());
    this.canvas.onclick = (event) => this.choose(this.cellAt(event));
    this.canvas.onkeydown = (event) => this.press(event);
  }

  length(axis) {
    return (axis.labels ?? this.view.scene.tokens).length;
  }

  // The rows or columns on show, as [first, count].
  range(axis) {
    return axis.labels ? [0, axis.labels.length] : this.view.window;
  }

  async load() {
    const key = this.by.map((name) => this.view.shown[name]).join("/");
    if (key === this.key) return;
    const slices = await Promise.all(this.fields.map(({ values }) => values[key] && unpack(values[key])));
    Object.assign(this, { key, slices });
  }

  value(row, column, field = 0) {
    return this.slices[field]?.numbers[row * this.length(this.columns) + column] ?? NaN;
  }

  text(row, column, field) {
    const value = this.value(row, column, field);
    if (Number.isNaN(value)) return "";
    return this.slices[field].texts?.[value] ?? formatted(value, this.fields[field].decimals);
  }

  written(row, column) {
    return this.text(row, column, this.fields.findIndex((field) => field.written));
  }

  marked(row, column) {
    return this.fields.some(({ mark }, n) => mark !== null && Math.abs(this.value(row, column, n)) >= mark);
  }

  picked(axis) {
    const holds = (picks) => Object.entries(picks).every(([name, value]) => this.view.picks[name] === value);
    return axis.picks.findIndex((picks) => Object.keys(picks).length && holds(picks));
  }

  // The tooltip's lines: first the place, and then each field.
  reading(row, column) {
    const place = (axis, index) =>
      `${axis.name} ${axis.labels?.[index] ?? `${index} “${this.view.scene.labels[index]}”`}`.trim();
    const picks = this.by.map((name) => `${name} ${this.view.shown[name]}`).join(", ");
    const fields = this.fields.map(({ name }, n) => [name, this.text(row, column, n)]);
    return [
      [picks, place(this.rows, row), place(this.columns, column)].filter(Boolean).join(" · "),
      ...fields.filter(([name, text]) => name && text).map(([name, text]) => `${name}: ${text}`),
    ];
  }

  drawLegend(parent) {
    const { scale } = this;
    const legend = element("span", "wb-legend", parent);
    const swatch = (background, name) => {
      const entry = element("span", "", legend);
      element("i", "", entry).style.background = background;
      entry.append(name);
    };
    scale.names.forEach((name, n) => swatch(css(colorOf(scale, n)), name));
    if (this.kind === "cells" && !scale.names.length && !scale.cycle) {
      const steps = Array.from({ length: 17 }, (_, n) => n / 16);
      const ramp = element("span", "wb-ramp", legend, `${+scale.low.toPrecision(3)}`);
      const colors = steps.map((value) => css(colorOf({ ...scale, low: 0, high: 1, log: false }, value)));
      element("i", "", ramp).style.background = `linear-gradient(to right,${colors})`;
      ramp.append(`${+scale.high.toPrecision(3)}${scale.log ? ", on a log scale" : ""}`);
    }
    if (this.marks) swatch(`linear-gradient(135deg,${MARK} 50%,transparent 50%)`, this.marks);
  }

  // The left edge of a column, and the top of a row.
  x(column) {
    const { edges } = this.columns;
    const [first, count] = this.range(this.columns);
    const share = edges.length ? (edges[column] - edges[0]) / (edges.at(-1) - edges[0]) : (column - first) / count;
    return this.left + share * this.width;
  }

  y(row) {
    const [first, count] = this.range(this.rows);
    return ((row - first) / count) * this.height;
  }

  draw(width) {
    const { rows, columns, view } = this;
    const title = this.title.replace(/\{(\w+)\}/g, (all, name) => view.shown[name] ?? all);
    this.heading.textContent = title + (this.hint && `. ${this.hint}`) + (this.slices[0] ? "" : ` (${view.scene.by.length ? "there is none" : "this one needs a running kernel"})`);
    this.canvas.setAttribute("aria-label", `${title}. Arrow keys read the cells, and Enter picks one.`);
    const [rowCount, columnCount] = [rows, columns].map((axis) => this.range(axis)[1]);
    const strip = columns.edges.length > 0;
    const longest = Math.max(...(rows.labels ?? [""]).map((label) => label.length));
    this.left = strip ? 0 : columns.labels ? clamp(6.6 * longest + 24, LEFT, width / 3) : LEFT;
    this.width = Math.min(width - this.left, strip ? Infinity : columnCount * (columns.labels ? 64 : 34));
    const most = rows.labels ? (rows.groups.length ? 260 : 380) : 480;
    this.height = clamp(most, rows.labels ? 2 * rowCount : 0, rowCount * (rows.labels ? 20 : 15));
    if (this.kind === "bars" || strip) this.height = strip ? 34 : 64;
    const context = sizedContext(this.canvas, width, this.height + (columns.labels ? 32 : TOKEN_LABELS));
    context.font = `11px ${view.font}`;
    if (strip) this.drawSpans(context);
    else if (this.kind === "bars") this.drawBars(context);
    else this.drawCells(context);
    context.fillStyle = context.strokeStyle = view.ink;
    if (!strip && this.kind === "cells") this.labelRows(context);
    if (strip) this.labelEdges(context);
    else this.labelColumns(context);
    const [row, column] = [this.picked(rows), this.picked(columns)];
    const token = columns.labels ? -1 : (view.picks.token ?? -1);
    this.outline(0, row < 0 ? null : row, Math.max(column, token) < 0 ? null : Math.max(column, token));
  }

  // Where cells outnumber pixels, a pixel shows its largest, so that no peak is lost.
  paint(context, [top, rowCount], [first, columnCount], box) {
    const [across, down] = [Math.min(columnCount, Math.floor(box[2])), Math.min(rowCount, Math.floor(box[3]))];
    const largest = new Float64Array(across * down).fill(NaN);
    for (let row = 0; row < rowCount; row++) {
      const line = Math.floor((row * down) / rowCount) * across;
      for (let column = 0; column < columnCount; column++) {
        const value = this.value(top + row, first + column);
        const at = line + Math.floor((column * across) / columnCount);
        if (value > largest[at] || Number.isNaN(largest[at])) largest[at] = value;
      }
    }
    const image = new ImageData(across, down);
    const colors = new Map();
    largest.forEach((value, at) => {
      if (Number.isNaN(value)) return;
      if (!colors.has(value)) colors.set(value, colorOf(this.scale, value));
      image.data.set(colors.get(value), 4 * at);
    });
    const small = Object.assign(element("canvas"), { width: across, height: down });
    small.getContext("2d").putImageData(image, 0, 0);
    context.imageSmoothingEnabled = false;
    context.drawImage(small, ...box);
  }

  drawCells(context) {
    const ranges = [this.range(this.rows), this.range(this.columns)];
    const [[top, rowCount], [first, columnCount]] = ranges;
    this.paint(context, ...ranges, [this.left, 0, this.width, this.height]);
    const [wide, tall] = [this.width / columnCount, this.height / rowCount];
    const side = clamp(Math.min(wide, tall * 1.4) * 0.55, 2, 8);
    const writes = tall >= 11 && wide >= 11;
    if (!writes && !this.marks) return;
    context.save();
    Object.assign(context, { font: `10px ${this.view.font}`, textAlign: "center", strokeStyle: "#fff", lineWidth: 0.6 });
    for (let row = top; row < top + rowCount; row++) {
      for (let column = first; column < first + columnCount; column++) {
        const [x, y] = [this.x(column), this.y(row)];
        const text = writes && this.written(row, column);
        if (text && context.measureText(text).width <= wide) {
          context.fillStyle = inkOn(colorOf(this.scale, this.value(row, column)), this.view.dark);
          context.fillText(text, x + wide / 2, y + tall / 2 + 1);
        }
        if (!this.marked(row, column)) continue;
        const corner = new Path2D(`M${x} ${y}h${side}l${-side} ${side}z`);
        context.fillStyle = MARK;
        context.fill(corner);
        if (side > 4) context.stroke(corner);
      }
    }
    context.restore();
  }

  drawBars(context) {
    const values = this.slices[0]?.numbers.filter(Number.isFinite) ?? [];
    const [low, high] = [Math.min(0, ...values), Math.max(1e-4, ...values)];
    const level = (value) => ((high - value) / (high - low)) * this.height;
    const [first, count] = this.range(this.columns);
    for (let column = first; column < first + count; column++) {
      const value = this.value(0, column);
      context.fillStyle = css(colorOf(this.scale, +(value > 0)));
      context.fillRect(this.x(column), level(0), Math.max(this.width / count - 1, 1), level(value) - level(0));
    }
    Object.assign(context, { fillStyle: this.view.ink, textAlign: "right" });
    context.fillRect(this.left, level(0) - 0.5, this.width, 0.6);
    context.fillText(+high.toPrecision(2), this.left - 5, 6);
    context.fillText(+low.toPrecision(2), this.left - 5, this.height - 5);
  }

  drawSpans(context) {
    this.columns.labels.forEach((_, column) => {
      const color = colorOf(this.scale, this.value(0, column));
      context.fillStyle = css(color.with(3, column % 2 ? 160 : 255));
      context.fillRect(this.x(column), 0, this.x(column + 1) - this.x(column), this.height);
    });
  }

  labelRows(context) {
    const { groups, labels, name } = this.rows;
    const [top, count] = this.range(this.rows);
    const names = groups.length ? groups : (labels ?? this.view.scene.labels);
    context.textAlign = "right";
    let free = -Infinity;
    for (let row = top, next; row < top + count; row = next) {
      for (next = row + 1; groups.length && groups[next] === groups[row]; ) next++;
      const middle = Math.max((this.y(row) + this.y(next)) / 2, 5);
      if (groups.length && row) context.clearRect(this.left, Math.round(this.y(row)) - 1, this.width, 1);
      if (middle < free || middle > this.height - 4) continue;
      const crowded = !labels && this.height / count < 10;
      const text = crowded ? `${row} ${names[row]}` : names[row];
      context.fillText(shortened(context, text, this.left - 20), this.left - 5, middle);
      free = middle + (crowded ? 24 : 10);
    }
    context.save();
    context.textAlign = "center";
    context.rotate(-Math.PI / 2);
    context.fillText(name, -this.height / 2, 6);
    context.restore();
  }

  labelColumns(context) {
    const { labels, name } = this.columns;
    const [first, count] = this.range(this.columns);
    const pitch = this.width / count;
    const every = Math.ceil((labels ? 26 : pitch < TOKEN_PITCH - 2 ? 28 : 1) / pitch);
    context.textAlign = labels ? "center" : "right";
    for (let column = first; column < first + count; column += every) {
      const middle = this.x(column) + pitch / 2;
      if (labels) {
        context.fillText(labels[column], middle, this.height + 10);
        continue;
      }
      const token = this.view.scene.labels[column];
      context.save();
      context.translate(middle, this.height + 5);
      context.rotate(-Math.PI / 3);
      context.fillText(shortened(context, every > 1 ? `${column} ${token}` : token, TOKEN_LABELS - 2), 0, 0);
      context.restore();
    }
    if (labels) context.fillText(name, this.left + this.width / 2, this.height + 24);
  }

  labelEdges(context) {
    const { edges } = this.columns;
    [0, 0.25, 0.5, 0.75, 1].forEach((share) => {
      context.textAlign = { 0: "left", 1: "right" }[share] ?? "center";
      const byte = Math.round(edges[0] + share * (edges.at(-1) - edges[0]));
      context.fillText(`byte ${formatted(byte, 0)}`, share * this.width, this.height + 11);
    });
  }

  // Frame a cell, or with a null its whole row or column; with two, nothing.
  outline(number, row, column) {
    const inside = (axis, index) => {
      const [first, count] = this.range(axis);
      return index !== null && index >= first && index < first + count;
    };
    const [hasRow, hasColumn] = [inside(this.rows, row), inside(this.columns, column)];
    const [left, right] = hasColumn ? [this.x(column), this.x(column + 1)] : [this.left, this.left + this.width];
    const [top, bottom] = hasRow ? [this.y(row), this.y(row + 1)] : [0, this.height];
    this.frames[number].hidden = !hasRow && !hasColumn;
    this.frames[number].style.cssText = `left:${left}px;top:${top}px;width:${right - left}px;height:${bottom - top}px`;
  }

  light(token) {
    const own = this.cursor;
    const row = own?.row ?? (this.rows.labels ? null : token);
    this.outline(1, this.length(this.rows) > 1 ? row : null, null);
    this.outline(2, null, own?.column ?? (this.columns.labels ? null : token));
  }

  cellAt(event) {
    const box = this.canvas.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    if (x < this.left || x >= this.left + this.width || y < 0) return null;
    const [[top, rowCount], [first, columnCount]] = [this.range(this.rows), this.range(this.columns)];
    let column = first;
    while (column < first + columnCount - 1 && this.x(column + 1) <= x) column++;
    return { row: top + Math.min(Math.floor((y / this.height) * rowCount), rowCount - 1), column };
  }

  point(cell, pointerX) {
    this.cursor = cell;
    if (this.previews) this.view.preview(cell && { ...this.rows.picks[cell.row], ...this.columns.picks[cell.column] });
    if (!cell) return this.view.point();
    const { row, column } = cell;
    const box = this.canvas.getBoundingClientRect();
    this.view.point({
      token: this.columns.labels ? null : column,
      looking: this.rows.labels ? null : row,
      lines: this.reading(row, column),
      at: [pointerX ?? box.left + this.x(column + 1), box.top + this.y(row + 1)],
    });
  }

  choose(cell) {
    if (!cell) return;
    this.place = cell;
    const token = !this.columns.labels && "token" in this.view.picks ? { token: cell.column } : {};
    this.view.pick({ ...this.rows.picks[cell.row], ...this.columns.picks[cell.column], ...token });
  }

  // The keyboard's cell: where it was left, or else the first on show.
  here() {
    const { row, column } = this.place ?? { row: this.range(this.rows)[0], column: this.range(this.columns)[0] };
    return { row: Math.min(row, this.length(this.rows) - 1), column: Math.min(column, this.length(this.columns) - 1) };
  }

  press(event) {
    const far = this.length(this.columns);
    const page = this.range(this.columns)[1];
    const step = {
      ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0],
      PageUp: [0, -page], PageDown: [0, page], Home: [0, -far], End: [0, far],
    }[event.key];
    if (event.key === "Escape") this.point(null);
    else if (step || event.key === "Enter") {
      const [from, [down, right]] = [this.here(), step ?? [0, 0]];
      const row = clamp(from.row + down, 0, this.length(this.rows) - 1);
      const column = clamp(from.column + right, 0, far - 1);
      if (!(down ? this.rows : this.columns).labels) this.view.reveal(down ? row : column);
      this.point((this.place = { row, column }));
      if (!step) this.choose(this.place);
    } else return;
    event.preventDefault();
  }
}
