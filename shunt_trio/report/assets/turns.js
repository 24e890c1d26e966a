// Reads a turn of the JSON. The gateway supplies the words for why it went where it did.

const answerer = (turn) => turn.backend ?? turn.target;
const tierArrow = (turn) => turn.tier && element(`span.arrow.${turn.tier}`, `${ARROWS[turn.tier]} `);

/** Gives each turn of a session its `reason`, which is a few words and a sentence. */
function attachReasons({ timeline, reasons, reason_of: reasonOf, latest, latest_reason: latestReason }) {
  timeline.forEach((turn, index) => (turn.reason = reasons[reasonOf[index]]));
  if (latest) latest.reason = latestReason;
}

const UNNAMED_TIERS = { capable: "the capable model", efficient: "the efficient model" };

/** Returns the names of the two models if all these sessions have the same two, and else `otherwise`. */
function tierNames(sessions, otherwise = UNNAMED_TIERS) {
  const named = sessions.map(({ tiers }) => tiers).filter(Boolean);
  const isSame = (tiers) => tiers.capable === named[0].capable && tiers.efficient === named[0].efficient;
  return named.length > 0 && named.every(isSame) ? named[0] : otherwise;
}

/** Whether a turn ended in an error. A client that leaves, as on Esc, is no failure. */
function hasFailed({ status, ending }) {
  if (status === CLIENT_LEFT || ending === "client_disconnect") return false;
  return status >= 400 || Boolean(ending);
}

/** Says what the recent tool calls showed. */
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
