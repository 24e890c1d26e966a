// Use by day and by project. One measure shows at a time, since dollars that were paid and use of
// a subscription must never be added.

const PROJECTS_SHOWN = 5;
const DAY_SECONDS = 86_400;
const MEASURES = {
  paid: "Dollars paid with keys",
  subscription: "What subscription use would have cost at list prices. You do not pay it",
  turns: "Turns, whoever paid",
};

/** A day is the gateway's, in its time zone, so here it is only ever a date in UTC. */
const dayNumber = (isoDate) => Date.parse(isoDate) / 1000 / DAY_SECONDS;
const dayName = dates({ month: "short", day: "numeric", timeZone: "UTC" });

function sumBy(keyOf, history, measure) {
  const sums = new Map();
  for (const row of history) {
    const sum = sums.get(keyOf(row)) ?? { amount: 0, unpriced_turns: 0 };
    sum.amount += row[measure];
    sum.unpriced_turns += row.unpriced_turns;
    sums.set(keyOf(row), sum);
  }
  return sums;
}

function measured(measure, sum = { amount: 0 }) {
  if (measure === "turns") return plural(sum.amount, "turn");
  return [cents(sum.amount), unpricedWords(sum)].filter(Boolean).join(" ");
}

function byDay(history, measure) {
  const sums = sumBy(({ day }) => dayNumber(day), history, measure);
  const today = Math.floor((Date.now() / 1000 - new Date().getTimezoneOffset() * 60) / DAY_SECONDS);
  const last = Math.max(today, ...sums.keys());
  const days = Array.from({ length: DAYS_SHOWN }, (_, index) => last - DAYS_SHOWN + 1 + index);
  const most = Math.max(0, ...days.map((day) => sums.get(day)?.amount ?? 0));
  const column = (day) =>
    element(
      "li",
      element("span.readout", `${dayName(day * DAY_SECONDS)}: `, element("b", measured(measure, sums.get(day)))),
      sums.get(day)?.amount > 0 && bar("plain", "height", sums.get(day).amount / most),
    );
  const axis = [
    dayName(days[0] * DAY_SECONDS),
    `highest: ${measured(measure, { amount: most })}`,
    dayName(last * DAY_SECONDS),
  ];
  return panel(
    "days",
    "By day",
    element("ol", days.map(column)),
    element("p.axis.quiet", axis.map((words) => element("span", words))),
  );
}

function byProject(history, measure) {
  const named = ({ project }) => project || "(no project)";
  const ranked = [...sumBy(named, history, measure)]
    .filter(([, sum]) => sum.amount || sum.unpriced_turns)
    .sort(([, a], [, b]) => b.amount - a.amount);
  if (ranked.length > PROJECTS_SHOWN) {
    const rest = new Set(ranked.splice(PROJECTS_SHOWN - 1).map(([name]) => name));
    const others = sumBy((row) => rest.has(named(row)), history, measure).get(true);
    ranked.push([`${rest.size} others`, others]);
  }
  const most = Math.max(...ranked.map(([, sum]) => sum.amount));
  const meters = ranked.map(([name, sum]) => meter(name, sum.amount / most, "plain", measured(measure, sum)));
  return panel("projects", "By project", element(".meters", meters));
}

class UseOverTime {
  #history = [];
  #wanted;
  #meaning = element("span.quiet");
  #panels = element(".panels");
  #measures = new Choice("Measure", (measure) => {
    this.#wanted = measure;
    this.show(this.#history);
  });
  node = element(
    "section.history",
    element(".heading", element("h2", "History", this.#meaning), this.#measures.node),
    element(".card", this.#panels),
  );

  show(history) {
    const offered = Object.keys(MEASURES).filter((measure) => history.some((row) => row[measure]));
    // A subscriber pays no dollars, and so starts on turns.
    const measure = [this.#wanted, "paid", "turns"].find((each) => offered.includes(each));
    this.#history = history;
    this.node.hidden = !measure;
    if (!measure) return;
    this.#measures.show(offered, measure, MEASURES);
    refill(this.#meaning, ` ${MEASURES[measure]}`);
    refill(this.#panels, byDay(history, measure), byProject(history, measure));
  }
}
