// Draws a session's turns as marks on a line. Shape says all that colour does: the capable model is
// tall, the efficient one short, a sub-agent hangs below the line, a side request is a dot, and an
// error is a cross. A turn that missed the cache has a triangle beneath it.

const LINE = 26;
const HEIGHTS = { capable: 22, untiered: 14, efficient: 9 };
const WIDEST_STEP = 9;

/** Returns the class and the path of one turn's mark. */
function mark(turn, x, width) {
  const middle = x + width / 2;
  if (hasFailed(turn)) return ["error", `M${middle - 3} ${turn.agent ? LINE + 9 : LINE - 19}l6 6m0 -6l-6 6`];
  if (turn.side) return ["side", `M${middle} ${LINE - 13}h0`];
  const tier = turn.tier ?? "untiered";
  const [y, height] = turn.agent ? [LINE + 2, Math.round(HEIGHTS[tier] * 0.6)] : [LINE, -HEIGHTS[tier]];
  return [tier, `M${x} ${y}h${width}v${height}h${-width}z`];
}

/** Returns the path of the triangle that points up at a turn which missed the cache. */
const missMark = (middle, top) => `M${middle} ${top}l3.5 6h-7z`;

/** Returns one path for each class of mark, however many turns there are. */
function marks(turns, step) {
  const width = step - (step >= 6 ? 2 : step >= 3 ? 1 : 0);
  const paths = { efficient: "", untiered: "", capable: "", side: "", miss: "", error: "" };
  turns.forEach((turn, index) => {
    const [kind, path] = mark(turn, index * step, width);
    paths[kind] += path;
    if (turn.miss) paths.miss += missMark(index * step + width / 2, LINE + (turn.agent ? 10 : 3));
  });
  return Object.entries(paths)
    .filter(([, d]) => d)
    .map(([kind, d]) => svg("path", { class: kind, d }));
}

/** Returns the items of the legend. `tiers` has the names of the two models. */
function legendItems(tiers) {
  const item = (label, top, ...paths) => {
    const icon = svg("svg", { viewBox: `-3 ${top} 14 24`, "aria-hidden": true });
    return element("li", fill(icon, paths), label);
  };
  const key = (label, top, turn) => {
    const ground = turn.agent && svg("path", { class: "ground", d: `M-3 ${LINE - 1}h14` });
    return item(label, top, ground, marks([turn], WIDEST_STEP));
  };
  return [
    key(tiers.capable, 3, { tier: "capable" }),
    key(tiers.efficient, 6, { tier: "efficient" }),
    key("not routed", 6, {}),
    key("sub-agent", 18, { agent: "any" }),
    key("side request", 1, { side: true }),
    item("cache miss", 0, svg("path", { class: "miss", d: missMark(4, 9) })),
    key("error", -2, { status: 500 }),
  ];
}

/** Returns the content of a turn's tooltip. */
function describe(turn, number, tiers) {
  const fact = (name, ...value) => [element("dt", name), element("dd", value)];
  const who = turn.agent ? `sub-agent ${turn.agent}` : turn.side && "side request";
  const [brief, sentence] = turn.reason;
  const { miss, cache_read: read = 0, cache_write: written = 0 } = turn;
  const isPaid = turn.payer !== "subscription";
  const estimate = turn.estimated && " (est.)";
  const missPrice = miss && isPaid && miss.dollars != null && `, +${fineCents(miss.dollars)}`;
  return [
    element("p.quiet", joined(`Turn ${count(number)}`, moment(turn.at), who)),
    element("p.model", tierArrow(turn), modelName(answerer(turn))),
    hasFailed(turn) && element("p.bad", `✕ ${brief}`),
    turn.status === CLIENT_LEFT && element("p", "The client left before the answer."),
    element("p.reason", sentence),
    miss && element("p.missed", element("b", "Cache miss. "), miss.detail),
    element(
      "dl",
      turn.backend && fact("Target", turn.target),
      turn.signals && fact("Signals", signalWords(turn.signals)),
      turn.judge && fact("Judge", OUTCOMES[turn.judge]),
      fact("Tokens", `${count(turn.prompt)} in, ${count(turn.output)} out`, estimate),
      read + written > 0 && fact("Cache", `${count(read)} read, ${count(written)} written`),
      miss && fact("Written again", plural(miss.tokens, "token"), missPrice),
      fact("Cost", isPaid ? [dollars(turn.cost, fineCents), estimate] : "on your subscription"),
      isPaid && turn.tier && fact(capitalized(`${tiers.capable} alone`), dollars(turn.baseline, fineCents), turn.baseline && " (est.)"),
    ),
  ];
}

/** One session's marks. Pointing, touching or the arrow keys show a turn's tooltip. */
class Timeline {
  /** The one whose tip is showing. */
  static inspected = null;

  #turns = [];
  #earlier = 0; // turns of the session that are no longer kept
  #tiers = UNNAMED_TIERS;
  #width = 0;
  #index = 0;
  #drawing = svg("svg", { "aria-hidden": true });
  #cursor = element(".cursor");

  constructor(label) {
    const attributes = { tabindex: 0, role: "slider", "aria-label": label, "aria-valuemin": 1 };
    const node = withAttributes(element(".timeline", this.#cursor, this.#drawing), attributes);
    this.node = node;
    node.onpointermove = node.onpointerdown = (event) => {
      const index = Math.floor((event.clientX - node.getBoundingClientRect().left) / this.#step);
      if (index < this.#turns.length + 2) this.#inspect(index);
      else this.dismiss();
    };
    node.onpointerleave = (event) => event.pointerType === "touch" || this.dismiss();
    node.onfocus = () => node.matches(":focus-visible") && this.#inspect(Infinity);
    node.onblur = () => this.dismiss();
    node.onkeydown = (event) => this.#press(event);
    // A row that is off screen has no size, and so is not drawn until it is scrolled to.
    new ResizeObserver(([{ contentRect }]) => {
      this.#width = contentRect.width;
      this.#draw();
    }).observe(node);
  }

  /** Draws `turns`, which are the last of the session's `total`. */
  show(turns, total, tiers) {
    this.#tiers = tiers;
    if (turns === this.#turns) return;
    const earlier = total - turns.length;
    this.#index -= earlier - this.#earlier;
    this.#turns = turns;
    this.#earlier = earlier;
    this.node.setAttribute("aria-valuemax", total);
    this.node.setAttribute("aria-valuenow", total);
    this.#draw();
  }

  /** Hides the tooltip, if it is this timeline's. */
  dismiss() {
    if (Timeline.inspected !== this) return;
    Timeline.inspected = null;
    byId("tip").hidden = true;
    this.node.classList.remove("inspected");
  }

  get #step() {
    const step = Math.min(WIDEST_STEP, this.#width / this.#turns.length);
    return step >= 3 ? Math.floor(step) : step;
  }

  #draw() {
    if (this.#width) fill(this.#drawing, marks(this.#turns, this.#step));
    if (Timeline.inspected === this) this.#inspect(this.#index);
  }

  #press(event) {
    if (event.key === "Escape") return this.dismiss();
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const go = (way) => (event.shiftKey ? this.#nextChange(way) : this.#index + way);
    const index = { ArrowLeft: go(-1), ArrowRight: go(1), Home: 0, End: Infinity }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    this.#inspect(index);
  }

  /** Returns the index of the nearest turn, in this direction, that another model answered. */
  #nextChange(way) {
    const turns = this.#turns;
    let index = this.#index;
    while (turns[index] && answerer(turns[index]) === answerer(turns[this.#index])) index += way;
    return index;
  }

  /** Shows the tooltip of the turn at `index`, or of the one nearest to it. */
  #inspect(index) {
    if (!this.#turns.length) return;
    if (Timeline.inspected !== this) Timeline.inspected?.dismiss();
    Timeline.inspected = this;
    this.#index = Math.max(0, Math.min(index, this.#turns.length - 1));
    const number = this.#earlier + this.#index + 1;
    const tip = fill(byId("tip"), describe(this.#turns[this.#index], number, this.#tiers));
    tip.hidden = false;
    this.node.classList.add("inspected");
    withAttributes(this.node, { "aria-valuenow": number, "aria-valuetext": tip.innerText });

    const [x, box] = [this.#index * this.#step, this.node.getBoundingClientRect()];
    Object.assign(this.#cursor.style, { left: `${x - 1}px`, width: `${Math.max(this.#step, 3)}px` });
    const rightmost = document.documentElement.clientWidth - tip.offsetWidth - 8;
    const isAbove = box.bottom + tip.offsetHeight + 8 > innerHeight && box.top > tip.offsetHeight;
    tip.style.left = `${scrollX + Math.max(8, Math.min(box.left + x - 24, rightmost))}px`;
    tip.style.top = `${scrollY + (isAbove ? box.top - tip.offsetHeight - 4 : box.bottom + 4)}px`;
  }
}

// A tap on the tooltip closes it, and must not reach a button beneath. So the tooltip stays until the
// click: if the timeline lost the focus at the press, the tooltip would be gone too early.
byId("tip").onmousedown = (event) => event.preventDefault();
byId("tip").onclick = () => Timeline.inspected?.dismiss();
