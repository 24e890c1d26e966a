// Shows use by day, by project and by what it paid for. The figures come from `/usage`, which is
// what `shunt usage` prints. One measure shows at a time, since dollars that were paid and use of a
// subscription must never be added.

const DAY_SECONDS = 86_400;
// The keys are values of `shunt usage --since`.
const PERIODS = {
  today: { label: "today", phrase: "today", days: 0 },
  "7d": { label: "7 days", phrase: "in the last 7 days", days: 7 },
  "30d": { label: "30 days", phrase: "in the last 30 days", days: 30 },
};
const MEASURES = {
  paid: "Dollars that you paid, with a key or beyond a subscription's limits",
  subscription: "What subscription use would have cost at list prices. You do not pay it",
  turns: "Turns, whoever paid",
};

// A day is the gateway's, in its time zone, so here it is only ever a date in UTC.
const dayNumber = (isoDate) => Date.parse(isoDate) / 1000 / DAY_SECONDS;
const utcDate = dates({ timeZone: "UTC" });
const dayName = (day) => utcDate(day * DAY_SECONDS);

/** Says what a row of `/usage` comes to in this measure. */
function measured(measure, row = { [measure]: 0 }) {
  if (measure === "turns") return plural(row.turns, "turn");
  return [cents(row[measure]), unpricedWords(row)].filter(Boolean).join(" ");
}

/** A column for each day. Pointing, touching or the arrow keys choose the day whose value shows. */
class DayChart {
  #daysBack = 0; // from the last column to the chosen one
  #columns = withAttributes(element("ol"), { tabindex: 0, role: "slider", "aria-label": "Use by day", "aria-valuemin": 1 });
  #axis = element("p.axis.quiet");
  #drawn = "";
  node = panel("days", "By day", this.#columns, this.#axis);

  constructor() {
    const columns = this.#columns;
    columns.onpointermove = columns.onpointerdown = ({ clientX }) => {
      const { right, width } = columns.getBoundingClientRect();
      this.#choose(Math.floor(((right - clientX) / width) * columns.children.length));
    };
    columns.onpointerleave = (event) => event.pointerType === "touch" || this.#choose(0);
    columns.onkeydown = (event) => {
      const moves = { ArrowLeft: this.#daysBack + 1, ArrowRight: this.#daysBack - 1, Home: Infinity, End: 0 };
      if (!(event.key in moves) || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      this.#choose(moves[event.key]);
    };
  }

  /** Draws every day of the period. A period of whole days begins part of the way through its first. */
  show({ days: rows, period }, measure) {
    const byDay = new Map(rows.map((row) => [dayNumber(row.key), row]));
    const today = Math.floor((Date.now() / 1000 - new Date().getTimezoneOffset() * 60) / DAY_SECONDS);
    const drawn = JSON.stringify([rows, period, measure, today]);
    if (drawn === this.#drawn) return;
    this.#drawn = drawn;
    const calendar = Array.from({ length: PERIODS[period].days + 1 }, (_, back) => today - back);
    const days = [...new Set([...calendar, ...byDay.keys()])].sort((a, b) => a - b);
    const most = Math.max(0, ...rows.map((row) => row[measure]));
    const column = (day, index) => {
      const row = byDay.get(day);
      const name = `${index === 0 && period !== "today" ? "Part of " : ""}${dayName(day)}: `;
      const readout = element("span.readout", name, element("b", measured(measure, row)));
      return element("li", readout, row?.[measure] > 0 && bar("plain", "height", row[measure] / most));
    };
    const axis = [dayName(days[0]), `highest: ${measured(measure, { [measure]: most })}`, dayName(days.at(-1))];
    fill(this.#columns, days.map(column));
    fill(this.#axis, axis.map((words) => element("span", words)));
    this.#choose(this.#daysBack);
  }

  #choose(daysBack) {
    const columns = [...this.#columns.children];
    this.#daysBack = Math.max(0, Math.min(daysBack, columns.length - 1));
    const chosen = columns.at(-1 - this.#daysBack);
    for (const column of columns) column.classList.toggle("chosen", column === chosen);
    withAttributes(this.#columns, {
      "aria-valuemax": columns.length,
      "aria-valuenow": columns.length - this.#daysBack,
      "aria-valuetext": chosen.textContent,
    });
  }
}

/** Returns a row for each project that has any use in this measure, the largest first. */
function projectMeters(rows, measure) {
  const ranked = rows.filter((row) => row[measure] || row.unpriced_turns).sort((a, b) => b[measure] - a[measure]);
  return ranked.map((row) => {
    const label = [row.key || "(no project)", measure !== "paid" && row.limit_words && element("span.quiet", ` ${row.limit_words}`)];
    return meter(label, row[measure] / ranked[0][measure], "plain", measured(measure, row));
  });
}

/** The history section, with its choice of period and of measure. */
class UseOverTime {
  use = null; // the reports on show: `period`, `total`, `days`, `projects` and `causes`
  #get;
  #whenShown;
  #fetched;
  #version;
  #period;
  #measure;
  #periods = new Choice("Period", (period) => this.#choose(period));
  #measures = new Choice("Measure", (measure) => {
    this.#measure = measure;
    this.#show();
  });
  #meaning = element("span.quiet");
  #chart = new DayChart();
  #projects = withAttributes(element(".meters"), { tabindex: 0, role: "group", "aria-label": "Use by project" });
  #parts = element(".panel.parts");
  #panels = element(".panels", this.#chart.node, panel("projects", "By project", this.#projects), this.#parts);
  #notes = element("ul.notes");
  node = element(
    "section.history",
    element(".heading", element("h2", "History", this.#meaning), this.#periods.node, this.#measures.node),
    element(".card", this.#panels, this.#notes),
  );

  /** `get` fetches JSON from the gateway, and `whenShown` is called whenever `use` may have changed. */
  constructor(get, whenShown) {
    this.#get = get;
    this.#whenShown = whenShown;
    this.node.hidden = true;
    this.#choose("7d");
  }

  /** Brings the history up to date with a report of `/status`. */
  follow({ turns, refreshes, numbered_at: numberedAt, sessions }) {
    const projects = sessions.map(({ project }) => project).sort();
    const minute = Math.floor(Date.now() / 60_000); // old turns leave the period as time goes by
    this.#version = turns + refreshes > 0 ? `${[turns, refreshes, numberedAt, minute, projects]}` : undefined;
    this.#fetched.refresh(this.#version);
  }

  #choose(period) {
    const load = async () => {
      const reports = ["day", "project", "cause"].map((by) => this.#get(`usage?since=${period}&by=${by}`));
      const [days, projects, causes] = await Promise.all(reports);
      return { period, total: days.total, days: days.rows, projects: projects.rows, causes };
    };
    this.#period = period;
    this.#fetched = new Fetched(load, () => this.#show());
    this.#fetched.refresh(this.#version);
  }

  #show() {
    const { data, problem } = this.#fetched;
    if (!data && !problem) return; // the answer was for a period that is no longer chosen
    this.use = data;
    const total = data?.total ?? {};
    const offered = Object.keys(MEASURES).filter((measure) => total[measure]);
    // A subscriber pays no dollars, and so starts on turns.
    const measure = [this.#measure, "paid", "turns"].find((each) => offered.includes(each));
    this.node.hidden = false;
    this.#panels.hidden = !measure;
    this.#periods.show(Object.entries(PERIODS).map(([period, { label }]) => [period, label]), this.#period);
    this.#measures.show(selfLabelled(offered), measure, MEASURES);
    refill(this.#meaning, measure && ` ${MEASURES[measure]}`);
    const notes = [
      problem && `The history could not be read: ${problem}`,
      data && !measure && `There were no turns ${PERIODS[this.#period].phrase}.`,
      ...(data?.causes.notes ?? []),
    ];
    refill(this.#notes, notes.filter(Boolean).map((words) => element("li", words)));
    if (measure) this.#showPanels(total, measure);
    this.#whenShown();
  }

  #showPanels(total, measure) {
    const { period, projects, causes } = this.use;
    this.#chart.node.hidden = period === "today";
    this.#chart.show(this.use, measure);
    refill(this.#projects, projectMeters(projects, measure));
    // The parts cover all use, so their dollars would add a subscription's to what was paid.
    const heading = total.subscription ? "What all use went on, by list price" : "What it paid for";
    this.#parts.hidden = !total.paid && !total.subscription;
    refill(this.#parts, element("h3", heading), partMeters(causes.parts, PARTS, !total.subscription));
  }
}
