// A session's turns as marks on a line. Shape says all that colour does: capable is tall,
// efficient is short, a sub-agent hangs below the line, a side request is a dot, an error a cross.

const LINE = 26;
const HEIGHTS = { capable: 22, untiered: 14, efficient: 9 };
const WIDEST_STEP = 9;

/** The class and the path of one turn's mark. */
function mark(turn, x, width) {
  const middle = x + width / 2;
  if (hasFailed(turn)) return ["error", `M${middle - 3} ${turn.agent ? LINE + 9 : LINE - 19}l6 6m0 -6l-6 6`];
  if (turn.side) return ["side", `M${middle} ${LINE - 13}h0`];
  const tier = turn.tier ?? "untiered";
  const [y, height] = turn.agent ? [LINE + 2, Math.round(HEIGHTS[tier] * 0.6)] : [LINE, -HEIGHTS[tier]];
  return [tier, `M${x} ${y}h${width}v${height}h${-width}z`];
}

/** One path for each class of mark, however many turns there are. */
function marks(turns, step) {
  const width = step - (step >= 6 ? 2 : step >= 3 ? 1 : 0);
  const paths = { efficient: "", untiered: "", capable: "", side: "", error: "" };
  turns.forEach((turn, index) => {
    const [kind, path] = mark(turn, index * step, width);
    paths[kind] += path;
  });
  return Object.entries(paths)
    .filter(([, d]) => d)
    .map(([kind, d]) => svg("path", { class: kind, d }));
}

function legend() {
  const key = (label, top, turn) => {
    const icon = svg("svg", { viewBox: `-3 ${top} 14 24`, "aria-hidden": true });
    const ground = turn.agent && svg("path", { class: "ground", d: `M-3 ${LINE - 1}h14` });
    return element("li", fill(icon, ground, marks([turn], WIDEST_STEP)), label);
  };
  return element(
    "ul.legend",
    key("capable", 3, { tier: "capable" }),
    key("efficient", 6, { tier: "efficient" }),
    key("no tier", 6, {}),
    key("sub-agent", 18, { agent: "any" }),
    key("side request", 1, { side: true }),
    key("error", -2, { status: 500 }),
  );
}

function describe(turn, number) {
  const fact = (name, ...value) => [element("dt", name), element("dd", value)];
  const who = turn.agent ? `sub-agent ${turn.agent}` : turn.side && "side request";
  const [brief, sentence] = turn.reason;
  const isPaid = turn.payer !== "subscription";
  return [
    element("p.quiet", [`Turn ${count(number)}`, clock(turn.at), who].filter(Boolean).join(" · ")),
    element("p.model", tierArrow(turn), answerer(turn)),
    hasFailed(turn) && element("p.bad", `✕ ${brief}`),
    turn.status === CLIENT_LEFT && element("p", "The client left before the answer."),
    element("p", sentence),
    element(
      "dl",
      turn.backend && fact("Target", turn.target),
      turn.source && fact("Source", element("code", turn.source), turn.tier && `, ${turn.tier} tier`),
      turn.signals && fact("Signals", signalWords(turn.signals)),
      turn.judge && fact("Judge", OUTCOMES[turn.judge]),
      fact("Tokens", `${count(turn.prompt)} in, ${count(turn.output)} out`, turn.estimated && " (est.)"),
      fact("Cost", isPaid ? dollars(turn.cost, fineCents) : "on your subscription", isPaid && turn.estimated && " (est.)"),
      isPaid && turn.tier && fact("All capable", dollars(turn.baseline, fineCents), turn.baseline && " (est.)"),
    ),
  ];
}

class Timeline {
  /** The one whose tip is showing. */
  static inspected = null;

  #turns = [];
  #earlier = 0; // turns of the session that are no longer kept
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

  show(turns, total) {
    if (turns === this.#turns) return;
    const earlier = total - turns.length;
    this.#index -= earlier - this.#earlier;
    this.#turns = turns;
    this.#earlier = earlier;
    this.node.setAttribute("aria-valuemax", total);
    this.node.setAttribute("aria-valuenow", total);
    this.#draw();
  }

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

  #nextChange(way) {
    const turns = this.#turns;
    let index = this.#index;
    while (turns[index] && answerer(turns[index]) === answerer(turns[this.#index])) index += way;
    return index;
  }

  #inspect(index) {
    if (!this.#turns.length) return;
    if (Timeline.inspected !== this) Timeline.inspected?.dismiss();
    Timeline.inspected = this;
    this.#index = Math.max(0, Math.min(index, this.#turns.length - 1));
    const number = this.#earlier + this.#index + 1;
    const tip = fill(byId("tip"), describe(this.#turns[this.#index], number));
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
