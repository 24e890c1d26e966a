// Reading a turn of the JSON. The words for why it went where it did come with it.

const answerer = (turn) => turn.backend ?? turn.target;
const tierArrow = (turn) => turn.tier && element(`span.arrow.${turn.tier}`, `${ARROWS[turn.tier]} `);

/** Gives each turn of a session its `reason`, which is a few words and a sentence. */
function attachReasons({ timeline, reasons, reason_of: reasonOf, latest, latest_reason: latestReason }) {
  timeline.forEach((turn, index) => (turn.reason = reasons[reasonOf[index]]));
  if (latest) latest.reason = latestReason;
}

/** A client that leaves, as on Esc, is no failure. */
function hasFailed({ status, ending }) {
  if (status === CLIENT_LEFT || ending === "client_disconnect") return false;
  return status >= 400 || Boolean(ending);
}

function signalWords({ severity, spinning, exploring, production }) {
  const words = [
    severity >= 1 ? "serious tool failures" : severity > 0 && "a recent tool failure",
    spinning && "neither reading nor editing",
    exploring && "reading, not editing",
    production > 0 && `${percent(production)} edits`,
  ];
  return words.filter(Boolean).join(", ") || "none";
}

const outcomeWords = (outcomes) =>
  Object.entries(outcomes)
    .map(([outcome, times]) => `${count(times)} ${OUTCOMES[outcome]}`)
    .join(", ");
