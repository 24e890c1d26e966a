// Elements and figures. Text reaches the document only as text nodes, so a name is never markup.

const byId = (id) => document.getElementById(id);
const printable = (text) => text.replace(/[^\P{C}\n]/gu, "");

/** `element("p.quiet", "text", child)`. Falsy children are left out. */
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes);
  return fill(node, ...children);
}

function fill(node, ...children) {
  const kept = children.flat(Infinity).filter(Boolean);
  node.replaceChildren(...kept.map((child) => (child instanceof Node ? child : printable(child))));
  return node;
}

/** Leaves a node alone that would not change, so that a selection in it survives a poll. */
function refill(node, ...children) {
  const fresh = fill(node.cloneNode(), ...children);
  if (!fresh.isEqualNode(node)) node.replaceChildren(...fresh.childNodes);
}

function withAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

/** Text on one line. Should it be cut short, pointing at it shows the whole. */
function line(selector, ...children) {
  const node = element(`${selector}.line`, ...children);
  return withAttributes(node, { title: node.textContent });
}

/** `side` is "width" or "height". */
function bar(kind, side, share) {
  const node = element(`.bar.${kind}`);
  node.style[side] = `${Math.min(share || 0, 1) * 100}%`;
  return node;
}

/** A row of buttons, of which one is pressed. They last, so that focus and a click survive a poll. */
class Choice {
  #offered = "";
  #choose;

  constructor(label, choose) {
    this.node = withAttributes(element(".choice"), { role: "group", "aria-label": label });
    this.#choose = choose;
  }

  show(values, pressed, meanings = {}) {
    const button = (value) =>
      Object.assign(element("button", value), { value, title: meanings[value] ?? "", onclick: () => this.#choose(value) });
    if (this.#offered !== `${values}`) fill(this.node, values.map(button));
    this.#offered = `${values}`;
    for (const each of this.node.children) each.ariaPressed = each.value === pressed;
  }
}

const svg = (tag, attributes = {}) =>
  withAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);

const numbers = (options) => new Intl.NumberFormat("en-US", options).format;
const currency = { style: "currency", currency: "USD", signDisplay: "negative" };
const count = numbers();
const cents = numbers(currency);
const fineCents = numbers({ ...currency, minimumFractionDigits: 4 });
const percent = numbers({ style: "percent", signDisplay: "negative" });
const dollars = (amount, format = cents) => (amount == null ? "unknown" : format(amount));
const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
const shortName = (model) => model.replace(/^claude-/, "");

const dates = (options) => {
  const { format } = new Intl.DateTimeFormat(undefined, options);
  return (unixTime) => format(unixTime * 1000);
};
const clock = dates({ timeStyle: "medium" });
const moment = dates({ month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
const weekday = dates({ weekday: "short", hour: "numeric", minute: "2-digit" });
const date = dates({ dateStyle: "medium" });

const secondsSince = (unixTime) => Date.now() / 1000 - unixTime;
const age = (unixTime) => `${count(Math.max(Math.round(secondsSince(unixTime)), 0))} s`;
const upcoming = (unixTime) => (-secondsSince(unixTime) < 6 * 86_400 ? weekday : moment)(unixTime);

function ago(unixTime) {
  const minutes = Math.floor(secondsSince(unixTime) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 24 * 60 ? `${Math.floor(minutes / 60)} h ago` : date(unixTime);
}
