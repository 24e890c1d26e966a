// Shows the report of `shunt replay --html`: what the command prints, and one router's sessions.

const report = JSON.parse(byId("report").textContent);

const excess = ({ spend, baseline }) => (spend === null || baseline === null ? -Number.MAX_VALUE : spend - baseline);
const ORDERS = {
  newest: (sessions) => sessions,
  "largest loss first": (sessions) => sessions.toSorted((a, b) => excess(b) - excess(a)),
};

/** Returns the table of options. Each has its command under its name, and a bar for its cost. */
function optionsTable() {
  const [headings, ...options] = report.table;
  const row = ([name, ...figures], index) => {
    const command = figures.pop();
    const cost = report.costs[index];
    const isRecorded = index === 0;
    const cell = (words) => element(words.includes("% more") && !isRecorded ? "td.bad" : "td", words);
    const chart = cost !== null && bar(isRecorded ? "recorded" : "plain", "width", cost / Math.max(...report.costs));
    const label = element("th", element("span", name), command && element("code", command));
    return element("tr", label, figures.map(cell), element("td.chart", chart));
  };
  const head = element("tr", headings.slice(0, -1).map((words) => element("th", words)), element("td.chart"));
  return element("table", element("thead", head), element("tbody", options.map(row)));
}

/** Returns the section with the table and its notes. */
function comparison() {
  const notes = report.notes.map((words) => element("li", words));
  return element(
    "section",
    element("h2.period", report.heading),
    element(".banner.mild.caveat", report.caveat),
    element(".card", element(".options", optionsTable()), element("ul.notes", notes)),
  );
}

/** Returns the section that splits the recorded cost into parts, and the rewrites into causes. */
function recordedParts() {
  const cause = ([amount, label, times]) => element("li", element("b", amount), element("span", `${label}, ${times}`));
  const causes = report.causes.length > 0 && panel("causes", "Why the cache was written again", element("ol", report.causes.map(cause)));
  const panels = element(".panels", panel("parts", "Where the money went", partMeters(report.parts, PARTS)), causes);
  const hasParts = Object.values(report.parts).some(Boolean);
  return hasParts && element("section.history", element(".heading", element("h2", "As recorded")), element(".card", panels));
}

const chosen = { router: report.routers[0].name, order: "newest" };
const choice = (label, what) =>
  new Choice(label, (value) => {
    chosen[what] = value;
    showSessions();
  });
const [routers, orders] = [choice("Router", "router"), choice("Order", "order")];
const sessionList = new SessionList({ controls: element(".controls", routers.node, orders.node) });

/** Lists the sessions under the chosen router, in the chosen order. */
function showSessions() {
  const { sessions } = report.routers.find(({ name }) => name === chosen.router);
  const leftOut = report.sessions_left_out;
  routers.show(selfLabelled(report.routers.map(({ name }) => name)), chosen.router);
  orders.show(selfLabelled(Object.keys(ORDERS)), chosen.order);
  sessionList.show(ORDERS[chosen.order](sessions), leftOut > 0 && ` · ${count(leftOut)} older, in the table only`);
}

document.title = "shunt replay";
fill(byId("about"), "replay: what to run, and what it will cost");
for (const { sessions } of report.routers) sessions.forEach(attachReasons);
showSessions();
fill(document.querySelector("main"), comparison(), recordedParts(), sessionList.node);
