// Elements and figures. Text reaches the document only as text nodes, so a name is never markup.

const byId = (id) => document.getElementById(id);
const printable = (text) => text.replace(/[^\P{C}\n]/gu, "");

/** Makes an element, as in `element("p.quiet", "text", child)`. Falsy children are left out. */
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes);
  return fill(node, ...children);
}

/** Replaces the children of `node`, and returns it. */
function fill(node, ...children) {
  const kept = children.flat(Infinity).filter(Boolean);
  node.replaceChildren(...kept.map((child) => (child instanceof Node ? child : printable(child))));
  return node;
}

/** Does as `fill`, but only if that changes something, so that a selection survives a poll. */
function refill(node, ...children) {
  const fresh = fill(node.cloneNode(), ...children);
  if (!fresh.isEqualNode(node)) node.replaceChildren(...fresh.childNodes);
}

/** Sets attributes of `node`, and returns it. */
function withAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

/** Makes text that stays on one line. If it is cut short, pointing at it shows the whole. */
function line(selector, ...children) {
  const node = element(`${selector}.line`, ...children);
  return withAttributes(node, { title: node.textContent });
}

/** Makes a bar that fills `share` of its parent. `side` is "width" or "height". */
function bar(kind, side, share) {
  const node = element(`.bar.${kind}`);
  node.style[side] = `${Math.min(share || 0, 1) * 100}%`;
  return node;
}

const panel = (name, heading, ...content) => element(`.panel.${name}`, element("h3", heading), ...content);

/** Makes one row of a `.meters` grid: a label, a bar and one or more figures. */
function meter(label, share, kind, ...figure) {
  const gauge = element(".gauge", bar(kind, "width", share));
  return element(".meter", element("span", label), gauge, element("span", figure));
}

/** A row of buttons, of which one is pressed. They last, so that focus and a click survive a poll. */
class Choice {
  #offered = "";
  #choose;

  constructor(label, choose) {
    this.node = withAttributes(element(".choice"), { role: "group", "aria-label": label });
    this.#choose = choose;
  }

  /** `labels` has the text of each value's button, and `meanings` what pointing at it shows. */
  show(labels, pressed, meanings = {}) {
    const button = ([value, label]) => {
      const onclick = () => this.#choose(value);
      return Object.assign(element("button", label), { value, title: meanings[value] ?? "", onclick });
    };
    const offered = JSON.stringify([...labels]);
    if (this.#offered !== offered) fill(this.node, [...labels].map(button));
    this.#offered = offered;
    for (const each of this.node.children) each.ariaPressed = each.value === pressed;
  }
}

/** Returns labels for a `Choice` whose buttons simply show their values. */
const selfLabelled = (values) => values.map((value) => [value, value]);

const svg = (tag, attributes = {}) =>
  withAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);

/** Returns a formatter that rounds as Python does, so that the page and the commands agree. */
function numbers(options) {
  const { format } = new Intl.NumberFormat("en-US", { roundingMode: "halfEven", signDisplay: "negative", ...options });
  return (amount) => format(amount.toFixed(40)); // given a number, it would round the shortest decimal for it
}

const currency = { style: "currency", currency: "USD" };
const count = numbers({ maximumFractionDigits: 0 });
const cents = numbers(currency);
const fineCents = numbers({ ...currency, minimumFractionDigits: 4 });
const percent = (share) => `${count(share * 100)}%`;
const dollars = (amount, format = cents) => (amount == null ? "unknown" : format(amount));
const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
const capitalized = (text) => text.replace(/^the /, "The ");
const joined = (...parts) => parts.filter(Boolean).join(" · ");

/** Returns a name such as "Opus 5.6" for a Claude id, as the commands do. Any other id stays. */
function modelName(model) {
  const [, family, version] = model.match(/^claude-([a-z]+)-(\d\d?(?:-\d\d?)?)(?:-\d{8})?$/) ?? [];
  return family ? `${family[0].toUpperCase()}${family.slice(1)} ${version.replace("-", ".")}` : model;
}

// Every time is shown with its date and on the 24-hour clock, which the gateway's sentences use too.
const dates = (options) => {
  const { format } = new Intl.DateTimeFormat("en-US", { month: "short", day: "numeric", ...options });
  return (unixTime) => format(unixTime * 1000);
};
const TIME = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const [thisYear, otherYear] = [dates(TIME), dates({ ...TIME, year: "numeric" })];

/** Returns a time such as "Jan 4, 14:02", with the year unless it is this one. */
function moment(unixTime) {
  const isThisYear = new Date(unixTime * 1000).getFullYear() === new Date().getFullYear();
  return isThisYear ? thisYear(unixTime) : otherYear(unixTime);
}

const secondsSince = (unixTime) => Date.now() / 1000 - unixTime;
const age = (unixTime) => `${count(Math.max(Math.round(secondsSince(unixTime)), 0))} s`;

/** Says how long ago a time of the last hour was, and gives any earlier time in full. */
function ago(unixTime) {
  const minutes = Math.floor(secondsSince(unixTime) / 60);
  if (minutes < 1) return "just now";
  return minutes < 60 ? `${minutes} min ago` : moment(unixTime);
}
