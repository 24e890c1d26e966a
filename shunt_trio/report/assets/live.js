// Runs the page at `/ui`. It polls `/status` for what is new, and says so when it cannot.

const POLL_MS = 1500;
const REFUSED_POLL_MS = 5000; // nothing will change until a token is given or the config is edited
const PATIENCE_MS = 10_000;
const ANSWER_SHOWN_MS = 20_000;
const FIRST_SESSIONS = 12; // enough to fill a window while the others load

const main = document.querySelector("main");
const emptyCard = element(".empty.card");
const summaryCard = element(".summary.card");
const useOverTime = new UseOverTime(get, showSummary);
const sessionList = new SessionList({ pin, explain: (id) => new Explanation(get, id) });
const dismissed = new Set(); // the texts of banners

let known = null; // the last report, with the earlier turns of its timelines
let hasAllTurns = false;
let restartedAt = null;
let answerTimer;
let pollNow;

/** Calls the gateway with the token that was typed. Returns the answer's status and JSON. */
async function call(path, typed, options) {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(path, { headers: tokenHeaders(typed), signal, ...options });
  return { status: response.status, body: await response.json() };
}

/** Returns the JSON at `path`. Throws an error with the gateway's message if it refuses. */
async function get(path) {
  const { status, body } = await call(path, typedToken());
  if (status !== 200) throw new Error(body.error?.message);
  return body;
}

/** Makes a banner, unless the user has dismissed it. A severe one cannot be dismissed. */
function banner(kind, title, ...rest) {
  const words = element("", element("b", title), rest);
  if (kind === "severe") return element(".banner.severe", words);
  if (dismissed.has(words.textContent)) return null;
  return closable(`.banner.${kind}`, words, () => dismissed.add(words.textContent));
}

/** Makes an element with a button that removes it. */
function closable(selector, words, whenClosed) {
  const button = withAttributes(element("button.close", "×"), { "aria-label": "Dismiss" });
  const node = element(selector, words, button);
  button.onclick = () => {
    node.remove();
    whenClosed?.();
  };
  return node;
}

/** Asks the gateway to pin a session to a tier, and shows its answer for a while. */
async function pin(session, tier) {
  const request = { method: "POST", body: JSON.stringify({ tier, session }) };
  const { body } = await call("pin", typedToken(), request).catch(() => ({}));
  const problem = `✕ ${body?.error?.message ?? "The session was not pinned: the gateway is not answering."}`;
  const selector = body?.message ? ".banner" : body ? ".banner.severe" : ".banner.severe.outage";
  fill(byId("answer"), closable(selector, element("", body?.message ?? problem)));
  clearTimeout(answerTimer);
  answerTimer = setTimeout(() => fill(byId("answer")), ANSWER_SHOWN_MS);
  pollNow();
}

/** Makes `report` the known one, with each session's earlier turns put before its new ones. */
function merge(report, earlierSessions) {
  const before = new Map(earlierSessions.map(({ id, timeline }) => [id, timeline]));
  for (const session of report.sessions) {
    attachReasons(session);
    session.tiers = report.tier_names[session.model];
    const earlier = before.get(session.id) ?? [];
    const kept = Math.min(KEPT_TURNS, session.turns);
    session.timeline = session.timeline.length ? earlier.concat(session.timeline).slice(-kept) : earlier;
  }
  known = report;
}

/**
 * Returns the sessions to list. The ledger may first hear of a session when its first turn is over,
 * so until then one is made up from the running turn.
 */
function sessionsToShow({ sessions, running, pinnable_models: pinnable }) {
  const names = new Map(running.filter(({ session }) => session).map(({ session, name }) => [session, name]));
  for (const { id } of sessions) names.delete(id);
  const newcomers = [...names].map(([id, name]) => ({ id, name, turns: 0, timeline: [], isMadeUp: true }));
  return [...newcomers, ...sessions].map((session) => {
    const hasTiers = session.latest ? pinnable.includes(session.model) : pinnable.length > 0;
    return {
      ...session,
      running: running.filter((turn) => turn.session === session.id),
      canBePinned: !session.isMadeUp && (hasTiers || session.pin),
    };
  });
}

/** Returns a banner for each problem that the gateway reports. */
function banners(report) {
  const { config, refused_turns: refused, store_problem: store } = report;
  const stillInUse = " The last good one is still in use.";
  const whyRefused = " for want of a token, or as another user's.";
  const incomplete = report.is_budget_incomplete && "the budget is incomplete, as earlier spend could not be read";
  const warnings = [...report.refused_credentials, incomplete, ...config.warnings, report.keep_warm_problem];
  return [
    config.error && banner("severe", "✕ Config refused.", stillInUse, element("pre", config.error)),
    store && banner("mild", "The ledger is not being saved:", ` ${store}`),
    refused > 0 && banner("mild", `${plural(refused, "turn")} refused`, whyRefused),
    restartedAt && banner("mild", "The gateway restarted", ` on ${moment(restartedAt)}.`),
    ...warnings.filter(Boolean).map((warning) => banner("mild", "Warning:", ` ${warning}`)),
  ];
}

/** Shows whether the page is live, down or locked, with these banners. */
function setState(state, words, ...shown) {
  document.body.dataset.state = state;
  refill(byId("state"), words);
  refill(byId("alerts"), ...shown);
  if (state !== "locked") hideTokenForm();
}

/** Draws the panels at the top, whose figures come from `/status` and from the history. */
function showSummary() {
  if (known) refill(summaryCard, summary(known, useOverTime.use));
}

/** Draws the whole page from the known report. */
function showReport() {
  const { version, started_at: startedAt, config, turns, running } = known;
  const sessions = sessionsToShow(known);
  refill(byId("about"), `${version} · up since ${moment(startedAt)}`);
  byId("about").title = config.built_in ? "Built-in config" : `Config: ${config.path}`;
  setState("live", running.length ? `${plural(running.length, "turn")} in progress` : "live", banners(known));

  emptyCard.hidden = turns > 0 || sessions.length > 0 || running.length > 0;
  refill(
    emptyCard,
    element("h2", known.refused_turns ? "Every turn so far was refused" : "No turns yet"),
    element("p.quiet", "Run this in your project, and its turns will appear here."),
    element("pre", known.claude_command),
  );
  byId("answer").querySelector(".outage")?.remove();
  useOverTime.follow(known);
  showSummary();
  sessionList.show(sessions);
  if (!emptyCard.isConnected) fill(main, emptyCard, summaryCard, useOverTime.node, sessionList.node);
}

/** Says that the gateway cannot be reached, and leaves its last figures on the page. */
function showTrouble(title) {
  const stale = known ? " The figures below are the last that it gave." : "";
  setState("down", "offline", banner("severe", `✕ ${title}`, `${stale} This page keeps trying.`));
}

/** Takes every figure off the page, and asks for a token. */
function lock(typed) {
  Timeline.inspected?.dismiss();
  [known, hasAllTurns] = [null, false];
  fill(main);
  setState("locked", "locked");
  showTokenForm({ wasRefused: typed && typed === typedToken() });
}

/** Fetches and shows what is new. Returns the milliseconds until the next poll. */
async function poll() {
  const typed = typedToken();
  const since = hasAllTurns ? known.turns : 0;
  const query = known ? `since=${since}` : `sessions=${FIRST_SESSIONS}`;
  const { status, body } = await call(`status?${query}`, typed).catch(() => ({}));
  if (status === 200) {
    if (known && known.started_at !== body.started_at) restartedAt = body.started_at;
    // Turns are numbered anew after a restart or a new price, and must then all be fetched again.
    const isRenumbered = since > 0 && known.numbered_at !== body.numbered_at;
    hasAllTurns = !isRenumbered && Boolean(known || body.sessions.length < FIRST_SESSIONS);
    if (!isRenumbered) {
      merge(body, since > 0 ? known.sessions : []);
      showReport();
    }
    return hasAllTurns ? POLL_MS : 0;
  }
  if (status === 401) lock(typed);
  else if (status) showTrouble(`The gateway answered ${status}: ${body.error?.message}.`);
  else showTrouble("The gateway is not answering.");
  return status === 401 || status === 403 ? REFUSED_POLL_MS : POLL_MS;
}

whenTokenIsGiven(() => pollNow());
addEventListener("focus", () => pollNow()); // whoever comes back to the window wants fresh figures
for (;;) {
  const isWanted = new Promise((resolve) => (pollNow = resolve));
  setTimeout(pollNow, await poll());
  await isWanted;
  await new Promise(requestAnimationFrame); // which waits while the tab is hidden
}
