"""Why a turn went where it did, in plain words, for the status line, `shunt status` and the page.

Headers, the log, metrics and JSON keep the codes.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

from shunt_trio.config.routers import Tiers
from shunt_trio.ledger.rows import Entry, Failure, Stay, Totals
from shunt_trio.routing.base import Outcome, Release, Source, Tier
from shunt_trio.routing.signals import CRITICAL
from shunt_trio.text import counted, dollars, saving, tier_names
from shunt_trio.wire.monitor import Ending

ARROWS = {Tier.CAPABLE: "↑", Tier.EFFICIENT: "↓", None: "→"}
CONSOLE_LOGIN = (
    "a Console sign-in, which is billed like a key. It gets no keep-warm; an API key would"
)
OUTCOMES = {
    Outcome.DECIDED: "decided",
    Outcome.RETAINED: "reused",
    Outcome.TIMEOUT: "timed out",
    Outcome.OVERSIZED: "too long",
    Outcome.UPSTREAM_ERROR: "failed upstream",
    Outcome.INVALID_REPLY: "unreadable",
    Outcome.TRANSLATION_FAILED: "untranslatable",
    Outcome.BUDGET_EXHAUSTED: "over budget",
}


class Reason(NamedTuple):
    brief: str
    sentence: str


_ROUTINE = Reason("routine", "Nothing called for a change of model.")
_SOURCES = {
    Source.OVERRIDE: ("tools failing", "Tool calls failed twice in a row, or a sub-agent did."),
    Source.DIMENSIONS: ("tool signals", "The recent tool calls pointed clearly to this tier."),
    Source.NO_SIGNAL: _ROUTINE,
    Source.FALL_OPEN: _ROUTINE,
    Source.STICKY: ("staying", "The session kept its tier."),
    Source.CAPABLE_HOLD: ("after trouble", "The capable model stays a few turns after trouble."),
    Source.SETTLED: ("back to routine", "Nothing called for the capable model any more."),
    Source.CACHE_COLD: ("cache expired", "The cache had expired, so coming down lost nothing."),
    Source.ASKED: (
        "you asked",
        "Plan mode, ultrathink, a high effort or a Plan agent asked for it.",
    ),
    Source.ON_PACE: ("on pace", "Your limits have room for the capable model."),
    Source.OFF_PACE: ("off pace", "A limit is being used up too fast for the capable model."),
    Source.NEAR_LIMIT: ("near the limit", "A limit is 90% used, and this model makes it last."),
    Source.PINNED: ("pinned", "You pinned the session to this tier."),
    Source.JUDGE: ("judge's choice", "A judge read the task and chose this model."),
    Source.CLASSIFIER_RETAINED: ("earlier verdict", "The judge's earlier choice still held."),
    Source.CLASSIFIER_FAIL_OPEN: ("judge failed", "The judge failed, so the default answered."),
    Source.CLASSIFIER_DEFAULT: ("default", "No judge was asked, so the default answered."),
    Source.ESCALATION_WEAK: ("answer accepted", "The judge read the answer and let it through."),
    Source.ESCALATION_LATCH: ("escalated", "The judge found the weak model stuck."),
    Source.ESCALATION_FALLBACK: ("weak model cut off", "The weak model could not finish."),
    Source.ADVISOR_PASS: ("no review due", "The advisor does not review such an answer."),
    Source.ADVISOR_APPROVE: ("approved", "The advisor read the answer and let it through."),
    Source.ADVISOR_REDO: ("redone", "The advisor sent the first answer back with a plan."),
    Source.ADVISOR_EXHAUSTED: ("reviews used up", "The session had no reviews left."),
    Source.ADVISOR_FAIL_OPEN: ("no review", "The advisor failed, so the answer went unreviewed."),
    Source.GATED_ERROR: ("held turn failed", "A turn that was held for a judge failed."),
    Source.PLANNING: ("planning", "Nothing had been changed yet, so the capable model planned."),
    Source.HANDOFF: ("handed over", "After the first change, the efficient model took over."),
    Source.EXECUTING: ("executing", "The efficient model was carrying out the plan."),
    Source.RANDOM: ("random draw", "The model was drawn for this turn."),
    Source.RANDOM_SESSION: ("session's draw", "The model was drawn once for the session."),
    Source.CONDITIONAL: ("by rule", "A rule of the config held, and named this model."),
    Source.CONDITIONAL_DEFAULT: ("no rule held", "No rule held, so the default answered."),
    Source.PREFILL: ("learned choice", "The local model's choice for the latest prompt."),
    Source.PREFILL_FAIL_OPEN: ("no prediction", "The local model failed, so the default answered."),
    Source.PREFILL_DEFAULT: ("no prompt", "There was no text to read, so the default answered."),
    Source.SUBAGENT: ("sub-agent rule", "The config sends sub-agents to this model."),
    Source.SUBAGENT_TYPE: ("sub-agent rule", "The config sends such sub-agents to this model."),
    Source.NOOP: ("no model called", "The gateway gave an empty answer itself."),
    Source.SIDE_REQUEST: (
        "side request",
        "A title, suggestion or summary, which follows the work.",
    ),
    Source.CONTEXT_WINDOW: ("long prompt", "The prompt was too long for the efficient model."),
    Source.FALLBACK: ("fallback", "The chosen tier could not serve, so the other one answered."),
    None: ("as requested", "The client named this model, so no router was involved."),
}
_COMPACTED = Reason("after compaction", "A compaction calls for the capable model.")
_JUDGE_FAILED = Reason("judge failed", "The judge failed earlier, so the default answers.")
_RELEASES = {
    Release.CLEAN_BATCHES: ("until tools stop failing", "once tool calls have stopped failing"),
    Release.NEXT_PROMPT: ("until your next prompt", "no sooner than your next prompt"),
    Release.COLD_CACHE: ("to keep its cache", "after a pause or a compaction, to keep its cache"),
    Release.EVIDENCE: ("until it idles", "when it has idled, or tool calls point clearly away"),
}
_STATUSES = {
    0: "no connection",
    400: "request refused",
    401: "credential refused",
    402: "out of credit",
    403: "not permitted",
    404: "model not found",
    413: "request too large",
    429: "rate limit",
    503: "unavailable",
    504: "timed out",
    529: "overloaded",
}


def reason(entry: Entry) -> Reason:
    failures = "; ".join(f"{each.backend}: {_cause(each)}" for each in entry.failures)
    if entry.over_budget:
        return Reason("budget used up", "A budget is used up, and no model was free of cost.")
    if entry.has_failed and entry.ending:
        how = "broke off" if entry.ending is Ending.UPSTREAM_CUT else "ended in an error"
        return Reason("stream failed", f"The answer {how}.")
    if entry.has_failed:
        cause = _cause(next(iter(entry.failures), Failure("", entry.status)))
        return Reason(f"failed: {cause}", f"No answer. {failures or cause.capitalize()}.")
    brief, sentence = _choice(entry)
    if failures:
        how = "fallback" if entry.source is Source.FALLBACK else "failover"
        brief = (
            brief
            if entry.source is Source.CONTEXT_WINDOW
            else f"{how}: {_cause(entry.failures[0])}"
        )
        sentence = f"{failures}. Then {entry.backend or entry.target} at {entry.upstream} answered."
    if entry.spilled:
        return Reason(f"{brief}, paid by key", f"{sentence} A key paid, not your subscription.")
    return Reason(brief, sentence)


def _choice(entry: Entry) -> Reason:
    if entry.stay and entry.source is Source.STICKY:
        return _staying(entry.stay)
    if entry.judge_failed_before:
        return _JUDGE_FAILED
    is_critical = entry.signals and entry.signals.severity >= CRITICAL
    if entry.source is Source.OVERRIDE and not is_critical:
        return _COMPACTED
    return Reason(*_SOURCES[entry.source])


def _staying(stay: Stay) -> Reason:
    since = time.strftime("%H:%M", time.localtime(stay.moved_at))
    cause, (until, when) = _SOURCES[stay.moved_by][0], _RELEASES[stay.release]
    return Reason(
        f"since {since} ({cause}), {until}",
        f"It has been on this tier since {since} ({cause}). It moves {when}.",
    )


def _cause(failure: Failure) -> str:
    return _STATUSES.get(failure.status, f"error {failure.status}")


def names_by_tier(tiers: Tiers) -> dict[Tier, str]:
    """Return what people call a router's two models, such as "Opus" and "Sonnet"."""
    capable, efficient = tier_names(*tiers)
    return {Tier.CAPABLE: capable, Tier.EFFICIENT: efficient}


def spent(amount: float, unpriced_turns: int) -> str:
    more = f" and {counted(unpriced_turns, 'unpriced turn')}" if unpriced_turns else ""
    return dollars(amount) + more


def estimated_saving(totals: Totals) -> float | None:
    """The share of the baseline that routing saved, with keep-warm's refreshes left out of both.

    There is none for a sum that is partly priced, or that a subscription had a part in.
    """
    spend, baseline = totals.spend, totals.baseline
    if spend is None or baseline is None or totals.subscription or not totals.tiered_turns:
        return None
    return saving(spend - totals.refresh_cost, baseline - totals.refresh_cost)


def savings(totals: Totals) -> Iterator[str]:
    if totals.tiered_turns:
        capable = f"{totals.capable_turns / totals.tiered_turns:.0%} on capable"
        share = estimated_saving(totals)
        if share is None or not round(share * 100):
            yield capable
        else:
            yield f"est. {abs(share):.0%} {'saved' if share > 0 else 'dearer'}, {capable}"
    if totals.refreshes:
        net = totals.refresh_spared - totals.refresh_cost
        yield f"keep-warm {'saved' if net > 0 else 'cost'} {dollars(abs(net))}"
