// The report of `shunt replay --html`: the table that it prints, and the sessions under one router.

const report = JSON.parse(byId("report").textContent);

const excess = ({ spend, baseline }) => (spend === null || baseline === null ? -Number.MAX_VALUE : spend - baseline);
const ORDERS = {
  newest: (sessions) => sessions,
  "dearer first": (sessions) => sessions.toSorted((a, b) => excess(b) - excess(a)),
};

function optionsTable() {
  const [headings, ...options] = report.options;
  const costs = [report.recorded_cost, report.keep_warm_cost, ...report.routers.map(({ cost }) => cost)];
  const cell = (words) => element(words.endsWith(" more") ? "td.bad" : "td", words);
  const row = ([name, ...figures], index) => {
    const cost = costs[index] !== null && bar(index ? "plain" : "recorded", "width", costs[index] / Math.max(...costs));
    return element("tr", element("th", name), figures.map(cell), element("td.chart", cost));
  };
  const head = element("tr", headings.map((words) => element("th", words)), element("td.chart"));
  return element("table", element("thead", head), element("tbody", options.map(row)));
}

function comparison() {
  const skipped = report.skipped_lines > 0 && `Skipped lines, damaged or of no transcript: ${count(report.skipped_lines)}.`;
  const notes = [...report.notes, skipped].filter(Boolean).map((words) => element("li", words));
  return element(
    "section",
    element("h2.period", report.heading),
    element(".banner.mild.caveat", report.caveat),
    element(".card", element(".options", optionsTable()), element("ul.notes", notes)),
  );
}

const chosen = { router: report.routers[0].model, order: "newest" };
const choice = (label, what) =>
  new Choice(label, (value) => {
    chosen[what] = value;
    showSessions();
  });
const [routers, orders] = [choice("Router", "router"), choice("Order", "order")];
const sessionList = new SessionList({ controls: element(".controls", routers.node, orders.node) });

function showSessions() {
  const { sessions, sessions_left_out: leftOut } = report.routers.find(({ model }) => model === chosen.router);
  routers.show(report.routers.map(({ model }) => model), chosen.router);
  orders.show(Object.keys(ORDERS), chosen.order);
  sessionList.show(ORDERS[chosen.order](sessions), leftOut > 0 && ` · ${count(leftOut)} older, in the table only`);
}

document.title = "shunt replay";
fill(byId("about"), "replay: what each option would have done with recorded sessions");
for (const { sessions } of report.routers) sessions.forEach(attachReasons);
showSessions();
fill(document.querySelector("main"), comparison(), sessionList.node);
