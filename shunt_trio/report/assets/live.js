// `/ui`: polls `/status` for what is new, and says so when it cannot.

const POLL_MS = 1500;
const PATIENCE_MS = 10_000;
const KEPT_TURNS = 500;

const main = document.querySelector("main");
let board;
let known = null; // the last report, with whole timelines
let hasRestarted = false;

function startAfresh() {
  Timeline.inspected?.dismiss();
  known = null;
  board = new Board([
    element("h2", "No turns yet"),
    element("p.quiet", "Start Claude Code through the gateway, and its turns will appear here."),
    element("pre", "shunt claude"),
  ]);
  fill(main);
}

/** A same-origin GET carries no Origin header, which the gateway would refuse. */
function ask() {
  const token = sessionStorage.getItem("token");
  const bytes = token && String.fromCharCode(...new TextEncoder().encode(token));
  return fetch(`status?since=${known?.turns ?? 0}`, {
    headers: token ? { authorization: `Bearer ${bytes}` } : {},
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
}

function merge(report) {
  const before = new Map(known?.sessions.map(({ id, timeline }) => [id, timeline]));
  for (const session of report.sessions) {
    const kept = Math.min(KEPT_TURNS, session.turns);
    session.timeline = (before.get(session.id) ?? []).concat(session.timeline).slice(-kept);
  }
  known = report;
}

const banner = (kind, title, ...rest) => element(`.banner.${kind}`, element("b", title), rest);

function configBanners({ error, warnings }) {
  return [
    error && banner("severe", "✕ Config refused.", " The last good one is still in use.", element("pre", error)),
    ...warnings.map((warning) => banner("mild", "Warning:", ` ${warning}`)),
  ];
}

function setState(state, words, ...banners) {
  document.body.dataset.state = state;
  refill(byId("state"), words);
  refill(byId("alerts"), ...banners);
}

function showReport() {
  const { version, started_at: startedAt, config } = known;
  const restart = ` Totals are kept in memory, so they count from ${clock(startedAt)}.`;
  refill(byId("about"), `${version} · since ${moment(startedAt)}`);
  byId("about").title = config.built_in ? "Built-in config" : `Config: ${config.path}`;
  setState("live", "live", configBanners(config), hasRestarted && banner("mild", "The gateway restarted.", restart));
  if (!board.node.isConnected) fill(main, board.node);
  board.show(known);
}

function showTrouble(title) {
  const stale = known ? " The figures below are the last that it gave." : "";
  setState("down", "offline", banner("severe", `✕ ${title}`, `${stale} This page keeps trying.`));
}

function askForToken() {
  fill(byId("refusal"), sessionStorage.getItem("token") && "✕ That token was not accepted.");
  sessionStorage.removeItem("token");
  startAfresh();
  setState("locked", "locked");
  const [form, input] = [byId("login"), byId("token")];
  form.hidden = false;
  input.focus();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem("token", printable(input.value).trim());
      form.reset();
      form.hidden = true;
      resolve();
    };
  });
}

async function poll() {
  let response, report;
  try {
    response = await ask();
    report = await response.json();
  } catch {
    return showTrouble("The gateway is not answering.");
  }
  if (response.status === 401) return askForToken().then(poll);
  if (!response.ok) return showTrouble(`The gateway answered ${response.status}: ${report.error?.message}.`);
  if (known && known.started_at !== report.started_at) {
    hasRestarted = true;
    setTimeout(() => (hasRestarted = false), 60_000);
    startAfresh();
    return poll();
  }
  merge(report);
  showReport();
}

startAfresh();
await poll();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  await new Promise(requestAnimationFrame); // which waits while the tab is hidden
  await poll();
}
