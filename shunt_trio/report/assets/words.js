// What the gateway's terms mean.

/** For each source: a few words for a row, and a sentence for the tip. */
const SOURCES = {
  override: ["tools failing", "Tool calls failed twice in a row, or a sub-agent did, which calls for the capable model."],
  dimensions: ["tool signals", "The recent tool calls pointed clearly to this tier."],
  no_signal: ["no tool calls yet", "There were no tool results to go by, so the default tier answered."],
  fall_open: ["no clear signal", "The tool calls pointed neither way, so the default tier answered."],
  sticky: ["staying put", "The session kept its tier: there was not yet reason enough to move."],
  capable_hold: ["held after trouble", "The capable model is kept for a few turns after it was called in."],
  settled: ["failures stopped", "Tool calls had stopped failing, so the session came back down."],
  cache_cold: ["cache expired", "The prompt cache had expired during a pause, so coming down lost nothing."],
  "llm-classifier": ["judge's choice", "A judge model read the task and chose this model."],
  classifier_retained: ["earlier verdict", "The judge's earlier choice still held, so it was not asked again."],
  classifier_fail_open: ["no verdict", "The judge gave no usable verdict, so the fallback answered."],
  classifier_default: ["default", "No judge was asked, so the router's default answered."],
  escalation_weak: ["answer accepted", "The judge saw the weak model's answer, and the session stayed there."],
  escalation_latch: ["escalated", "The judge found the weak model stuck, so the session is on the strong one."],
  escalation_fallback: ["weak model cut off", "The weak model could not finish, so the strong one took the turn."],
  advisor_pass: ["no review due", "The executor's answer was not one that the advisor reviews."],
  advisor_approve: ["approved", "The advisor reviewed the executor's answer and let it through."],
  advisor_redo: ["redone", "The advisor sent the answer back with a plan, and the executor tried again."],
  advisor_exhausted: ["reviews used up", "The session had no reviews left, so the answer went unreviewed."],
  advisor_fail_open: ["no review", "The advisor gave no usable review, so the answer went unreviewed."],
  gated_error: ["held turn failed", "A turn that was held for review failed, and the error was passed on."],
  planning: ["planning", "Nothing had been changed yet, so the capable model was still planning."],
  handoff: ["handed over", "The first change had been made, so the efficient model took over."],
  executing: ["executing", "The efficient model was carrying out the plan."],
  random: ["random draw", "This turn's model was drawn by the configured weights."],
  random_session: ["session's draw", "The model was drawn once for the session, by the configured weights."],
  conditional: ["by rule", "A rule of the config held, and named this model."],
  conditional_default: ["no rule held", "No rule held, so the default answered."],
  prefill: ["learned choice", "The local model's choice for the latest prompt."],
  prefill_fail_open: ["no prediction", "The local model failed, so the default answered."],
  prefill_default: ["no prompt", "There was no text to read, so the default answered."],
  subagent: ["sub-agent rule", "The config sends sub-agents to this model."],
  subagent_type: ["sub-agent rule", "The config sends this type of sub-agent to this model."],
  noop: ["no model called", "The gateway gave an empty answer itself."],
  side_request: ["side request", "A title, suggestion or summary. It follows the work, whose cache is warm."],
  context_window: ["long prompt", "The prompt was too long for the efficient model."],
  fallback: ["other tier", "The chosen tier could not serve the turn, so the other one answered."],
};
const COMPACTED = ["after compaction", "The history had been compacted, which calls for the capable model."];
const UNROUTED = ["as requested", "The client named this model, so no router was involved."];

const OUTCOMES = {
  decided: "decided",
  retained: "reused",
  timeout: "timed out",
  oversized: "too long",
  upstream_error: "failed upstream",
  invalid_reply: "unreadable",
  translation_failed: "untranslatable",
  budget_exhausted: "over budget",
};

const ARROWS = { capable: "↑", efficient: "↓" };
const CLIENT_LEFT = 499;

const answerer = (turn) => turn.backend ?? turn.target;

function reason(turn) {
  const isCompaction = turn.source === "override" && !(turn.signals?.severity >= 1);
  const [brief, sentence] = isCompaction ? COMPACTED : (SOURCES[turn.source] ?? UNROUTED);
  return { brief, sentence };
}

/** A client that leaves, as on Esc, is no failure. */
function failure(turn) {
  if (turn.status === CLIENT_LEFT || turn.ending === "client_disconnect") return null;
  if (turn.status >= 400) return `error ${turn.status}`;
  return turn.ending ? "stream failed" : null;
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

const outcomeWords = (outcomes = {}) =>
  Object.entries(outcomes)
    .map(([outcome, times]) => `${count(times)} ${OUTCOMES[outcome] ?? outcome}`)
    .join(", ");
