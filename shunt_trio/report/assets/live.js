// `/ui`: polls `/status` for what is new, and says so when it cannot.

const POLL_MS = 1500;
const REFUSED_POLL_MS = 5000; // each refusal is a line in the gateway's log
const PATIENCE_MS = 10_000;
const ANSWER_SHOWN_MS = 20_000;
const FIRST_SESSIONS = 12; // enough to fill a window while the others load

const main = document.querySelector("main");
const emptyCard = element(".empty.card");
const summaryCard = element(".summary.card");
const useOverTime = new UseOverTime();
const sessionList = new SessionList({ pin });
const dismissed = new Set(); // the texts of banners

let known = null; // the last report, with the earlier turns of its timelines
let hasAllTurns = false;
let restartedAt = null;
let answerTimer;
let pollNow;

async function call(path, typed, options) {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(path, { headers: tokenHeaders(typed), signal, ...options });
  return { status: response.status, body: await response.json() };
}

function banner(kind, title, ...rest) {
  const words = element("", element("b", title), rest);
  if (kind === "severe") return element(".banner.severe", words);
  if (dismissed.has(words.textContent)) return null;
  return closable(`.banner.${kind}`, words, () => dismissed.add(words.textContent));
}

function closable(selector, words, whenClosed) {
  const button = withAttributes(element("button.close", "×"), { "aria-label": "Dismiss" });
  const node = element(selector, words, button);
  button.onclick = () => {
    node.remove();
    whenClosed?.();
  };
  return node;
}

async function pin(session, tier) {
  const request = { method: "POST", body: JSON.stringify({ tier, session }) };
  const { body } = await call("pin", typedToken(), request).catch(() => ({ body: {} }));
  const problem = `✕ ${body.error?.message ?? "The gateway is not answering."}`;
  fill(byId("answer"), closable(body.message ? ".banner" : ".banner.severe", element("", body.message ?? problem)));
  clearTimeout(answerTimer);
  answerTimer = setTimeout(() => fill(byId("answer")), ANSWER_SHOWN_MS);
  pollNow();
}

function merge(report, earlierSessions) {
  const before = new Map(earlierSessions.map(({ id, timeline }) => [id, timeline]));
  for (const session of report.sessions) {
    attachReasons(session);
    const earlier = before.get(session.id) ?? [];
    const kept = Math.min(KEPT_TURNS, session.turns);
    session.timeline = session.timeline.length ? earlier.concat(session.timeline).slice(-kept) : earlier;
  }
  known = report;
}

/** The ledger may first hear of a session when its first turn is over, so one is made up till then. */
function sessionsToShow({ sessions, running, pinnable_models: pinnable }) {
  const ids = new Set(running.map(({ session }) => session).filter(Boolean));
  for (const { id } of sessions) ids.delete(id);
  const newcomers = [...ids].map((id) => ({ id, name: id, turns: 0, timeline: [], isMadeUp: true }));
  return [...newcomers, ...sessions].map((session) => {
    const hasTiers = session.latest ? pinnable.includes(session.model) : pinnable.length > 0;
    return {
      ...session,
      running: running.filter((turn) => turn.session === session.id),
      canBePinned: !session.isMadeUp && (hasTiers || session.pin),
    };
  });
}

function banners({ config, refused_turns: refused, store_problem: store, keep_warm_problem: keepWarm }) {
  const stillInUse = " The last good one is still in use.";
  const whyRefused = " for want of a token, or as another user's.";
  const warnings = [...config.warnings, keepWarm].filter(Boolean);
  return [
    config.error && banner("severe", "✕ Config refused.", stillInUse, element("pre", config.error)),
    store && banner("mild", "The ledger is not being saved:", ` ${store}`),
    refused > 0 && banner("mild", `${plural(refused, "turn")} refused`, whyRefused),
    restartedAt && banner("mild", "The gateway restarted", ` at ${clock(restartedAt)}.`),
    ...warnings.map((warning) => banner("mild", "Warning:", ` ${warning}`)),
  ];
}

function setState(state, words, ...shown) {
  document.body.dataset.state = state;
  refill(byId("state"), words);
  refill(byId("alerts"), ...shown);
  if (state !== "locked") hideTokenForm();
}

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
  refill(summaryCard, summary(known));
  useOverTime.show(known.history);
  sessionList.show(sessions);
  if (!emptyCard.isConnected) fill(main, emptyCard, summaryCard, useOverTime.node, sessionList.node);
}

function showTrouble(title) {
  const stale = known ? " The figures below are the last that it gave." : "";
  setState("down", "offline", banner("severe", `✕ ${title}`, `${stale} This page keeps trying.`));
}

function lock(typed) {
  Timeline.inspected?.dismiss();
  [known, hasAllTurns] = [null, false];
  fill(main);
  setState("locked", "locked");
  showTokenForm({ wasRefused: typed && typed === typedToken() });
}

/** Gives the milliseconds until the next poll. */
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
for (;;) {
  const isWanted = new Promise((resolve) => (pollNow = resolve));
  setTimeout(pollNow, await poll());
  await isWanted;
  await new Promise(requestAnimationFrame); // which waits while the tab is hidden
}
