"""Why a turn went where it did, in plain words.

The status line, `shunt status`, `shunt why`, the page and the messages about pins all take their
words from here. Headers, the log, metrics and JSON keep the codes.

A reason must be true of the turn that it is shown for. So it is made only from what that turn's
ledger entry recorded, and never from the gateway's state at the time of showing.
"""

import math
import time
from collections.abc import Iterator, Mapping
from datetime import date
from typing import NamedTuple

from shunt_trio.config.routers import Tiers
from shunt_trio.ledger.rows import CLIENT_LEFT, FailedAttempt, Stay, TimelineEntry, Totals
from shunt_trio.routing.base import Outcome, Release, Source, Tier
from shunt_trio.routing.facts import Detail
from shunt_trio.routing.pace import Pace, Room
from shunt_trio.routing.signals import CRITICAL, Signals
from shunt_trio.text import counted, dollars, model_name, saving, tier_names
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
    """Why a turn went where it did: in a few words for a line, and in full."""

    brief: str
    sentence: str


# What a tier's model is called where it is not known.
UNNAMED = {Tier.CAPABLE: "the capable model", Tier.EFFICIENT: "the efficient model"}

# In these texts, `{capable}` and `{efficient}` stand for the names of the router's models. `{this}`
# stands for the one that the turn went to, and `{other}` for the other one.
_ROUTINE = Reason("routine", "Nothing called for {other}.")
_SOURCES = {
    Source.OVERRIDE: ("tools failing", "Tool calls failed twice in a row, or a sub-agent failed."),
    Source.DIMENSIONS: ("tool signals", "The recent tool calls pointed clearly to {this}."),
    Source.NO_SIGNAL: _ROUTINE,
    Source.FALL_OPEN: _ROUTINE,
    Source.STICKY: ("staying", "The session stayed on {this}."),
    Source.CAPABLE_HOLD: ("after trouble", "After trouble, a few more turns go to {capable}."),
    Source.SETTLED: ("back to routine", "Nothing called for {capable} any more."),
    Source.CACHE_COLD: (
        "cache expired",
        "The cache had expired, so nothing was lost by moving to {efficient}.",
    ),
    Source.ASKED: (
        "you asked",
        "Plan mode, ultrathink, a high effort or a Plan agent asked for {capable}.",
    ),
    Source.ON_PACE: ("on pace", "The session was spending spare quota on {capable}."),
    Source.OFF_PACE: ("off pace", "A limit had no room for {capable}."),
    Source.NEAR_LIMIT: ("near the limit", "A limit was at least 90% used."),
    Source.PINNED: ("pinned", "You pinned the session or its project to {this}."),
    Source.JUDGE: ("judge's choice", "A judge read the task and chose {this}."),
    Source.CLASSIFIER_RETAINED: ("earlier verdict", "The judge's earlier choice still held."),
    Source.CLASSIFIER_FAIL_OPEN: ("no verdict", "The judge gave no verdict on this turn."),
    Source.CLASSIFIER_DEFAULT: ("default", "No judge was asked, so the default answered."),
    Source.ESCALATION_WEAK: ("answer accepted", "The judge read the answer and let it through."),
    Source.ESCALATION_LATCH: ("escalated", "The judge found that {efficient} was stuck."),
    Source.ESCALATION_FALLBACK: (
        "{efficient} cut off",
        "The turn went to {capable}, since {efficient} could not finish it.",
    ),
    Source.ADVISOR_PASS: ("no review due", "The advisor does not review such an answer."),
    Source.ADVISOR_APPROVE: ("approved", "The advisor read the answer and let it through."),
    Source.ADVISOR_REDO: ("redone", "The advisor sent the first answer back with a plan."),
    Source.ADVISOR_EXHAUSTED: ("reviews used up", "The session had no reviews left."),
    Source.ADVISOR_FAIL_OPEN: ("no review", "The advisor gave no review, so the answer stood."),
    Source.GATED_ERROR: ("held turn failed", "A turn that was held for a judge failed."),
    Source.PLANNING: ("planning", "Nothing had been changed yet, so {capable} was planning."),
    Source.HANDOFF: ("handed over", "After the first change, {efficient} took over."),
    Source.EXECUTING: ("executing", "The plan was being carried out by {efficient}."),
    Source.RANDOM: ("random draw", "The model was drawn for this turn."),
    Source.RANDOM_SESSION: ("session's draw", "The model was drawn once for the session."),
    Source.CONDITIONAL: ("by rule", "A rule of the config held, and named {this}."),
    Source.CONDITIONAL_DEFAULT: ("no rule held", "No rule held, so the default answered."),
    Source.PREFILL: ("learned choice", "The local model chose {this} for the latest prompt."),
    Source.PREFILL_FAIL_OPEN: ("no prediction", "The local model failed, so the default answered."),
    Source.PREFILL_DEFAULT: ("no prompt", "There was no text to read, so the default answered."),
    Source.SUBAGENT: ("sub-agent rule", "The config sends sub-agents to {this}."),
    Source.SUBAGENT_TYPE: ("sub-agent rule", "The config sends such sub-agents to {this}."),
    Source.NOOP: ("no model called", "The gateway gave an empty answer itself."),
    Source.SIDE_REQUEST: (
        "side request",
        "This was a title, a suggestion or a summary, which goes where the work is.",
    ),
    Source.CONTEXT_WINDOW: ("long prompt", "The prompt was too long for {efficient}."),
    Source.FALLBACK: (
        "fallback",
        "The turn was meant for {other}, which could not serve it, so {this} stood in.",
    ),
    None: ("as requested", "The client named this model, so no router was involved."),
}
_DETAILS = {
    Detail.ULTRATHINK: ("ultrathink", "You said ultrathink, so {capable} has this prompt."),
    Detail.PLAN_MODE: ("plan mode", "Plan mode was on, which asks for {capable}."),
    Detail.PLAN_AGENT: ("Plan agent", "A Plan agent gets {capable}."),
    Detail.HIGH_EFFORT: ("high effort", "The effort was xhigh or max, which asks for {capable}."),
    Detail.MOVE_TOO_COSTLY: (
        "not worth a move yet",
        "The recent tool calls pointed to {capable}, but not enough to pay for writing the cache"
        " there. Two failures close together would move the session.",
    ),
    Detail.BUDGET: (
        "budget used up",
        "A budget was used up and {other} costs money, so {this} stood in.",
    ),
}
_COMPACTED = Reason("after compaction", "A compaction calls for {capable}.")
_JUDGE_FAILED = Reason("judge failed", "The judge failed earlier, so the default answers.")
_NO_LIMIT_KNOWN = Reason("on pace", "No limit was known to be short, so {capable} answered.")
_ON_PACE = Reason("on pace", "Your limits had room for {capable}.")
_CACHE_IS_WARM = Reason(
    "keeping its cache, {capable} after a pause",
    "Your limits had room for {capable}, but a move would have lost the cache. It is back in a new"
    " session, after a compaction, or after a pause in which the cache expires.",
)
_RELEASES = {
    Release.CLEAN_BATCHES: ("until tools stop failing", "once tool calls have stopped failing"),
    Release.NEXT_PROMPT: ("until your next prompt", "no sooner than your next prompt"),
    Release.CLEAN_PROMPT: (
        "until a prompt after tools pass",
        "at your next prompt, unless its latest tool calls have failed",
    ),
    Release.COLD_CACHE: ("to keep its cache", "after a pause or a compaction, to keep its cache"),
    Release.EVIDENCE: ("until it idles", "when it has idled, or tool calls point clearly there"),
}
_LIMITS = {
    "5h": "5-hour limit",
    "7d": "7-day limit",
    "day": "day's budget",
    "week": "week's budget",
    "month": "month's budget",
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


def reason(entry: TimelineEntry) -> Reason:
    """Return why a turn went where it did, or why it failed."""
    if entry.over_budget:
        return Reason("budget used up", f"A budget was used up, and {entry.answerer} costs money.")
    if entry.has_failed and entry.ending:
        how = "broke off" if entry.ending is Ending.UPSTREAM_CUT else "ended in an error"
        return Reason("stream failed", f"The answer {how}.")
    if entry.has_failed:
        cause = _cause(next(iter(entry.failures), FailedAttempt("", entry.status)))
        return Reason(f"failed: {cause}", f"No answer. {_failures(entry) or cause.capitalize()}.")
    return route_reason(entry)


def route_reason(entry: TimelineEntry) -> Reason:
    """Return why a turn that got an answer went where it did, however that answer ended."""
    names, failures = _names(entry), _failures(entry)
    brief, sentence = (text.format_map(names) for text in _choice(entry))
    if failures and entry.status != CLIENT_LEFT:
        answered = f"{entry.backend or entry.target} at {entry.upstream}"
        sentence = f"{failures}. Then {answered} answered."
        if entry.source is not Source.CONTEXT_WINDOW:
            brief = f"{_second_try(entry, answered)}: {_cause(entry.failures[0])}"
    if entry.spilled:
        return Reason(f"{brief}, paid by key", f"{sentence} A key paid, not your subscription.")
    return Reason(brief, sentence)


def _failures(entry: TimelineEntry) -> str:
    """Return each backend that failed in a turn, with its error."""
    return "; ".join(f"{each.backend}: {_cause(each)}" for each in entry.failures)


def _second_try(entry: TimelineEntry, answered: str) -> str:
    """Return the word for how a turn was answered after a failure."""
    if entry.source is Source.FALLBACK:
        return "fallback"
    return "retried" if all(each.backend == answered for each in entry.failures) else "failover"


def _names(entry: TimelineEntry) -> dict[str, str]:
    """Return the names that fill in a reason. Older entries do not have those of the tiers."""
    capable, efficient = entry.tier_names or UNNAMED.values()
    names = {"capable": capable, "efficient": efficient}
    if entry.tier is None:
        return names | {"this": model_name(entry.target), "other": "another model"}
    this, other = (capable, efficient) if entry.tier is Tier.CAPABLE else (efficient, capable)
    return names | {"this": this, "other": other}


def _choice(entry: TimelineEntry) -> Reason:
    """Return the router's reason, with the places for names not yet filled in."""
    source, pace = entry.source, entry.pace
    if pace and source in (Source.ON_PACE, Source.OFF_PACE, Source.NEAR_LIMIT):
        return _paced(pace, entry.at)
    if entry.detail:
        return Reason(*_DETAILS[entry.detail])
    is_routine = source in (Source.NO_SIGNAL, Source.FALL_OPEN)
    if is_routine and pace and pace.room is Room.CACHE_IS_WARM:
        return _CACHE_IS_WARM
    if entry.stay and source is Source.STICKY:
        return _staying(entry.stay)
    if entry.judge_failed_before:
        return _JUDGE_FAILED
    if entry.signals and source is Source.DIMENSIONS:
        return _signalled(entry.signals)
    is_critical = entry.signals and entry.signals.severity >= CRITICAL
    if source is Source.OVERRIDE and not is_critical:
        return _COMPACTED
    return Reason(*_SOURCES[source])


def _paced(pace: Pace, at: float) -> Reason:
    """Return the reason for a turn that its allowances decided. `at` is the turn's Unix time."""
    if pace.room is Room.ON_PACE:
        return _ON_PACE
    if pace.room is Room.NO_LIMIT_KNOWN:
        return _NO_LIMIT_KNOWN
    name = _LIMITS.get(pace.limit, "{capable}'s own limit")
    limit = f"{name} at {pace.used:.0%}"
    if pace.room is Room.UNTIL_PROMPT and not pace.limit:
        return Reason(
            "finishing this prompt",
            "The prompt began on {capable} because your login looked like a subscription, and it"
            " finishes there to keep its cache.",
        )
    if pace.room is Room.UNTIL_PROMPT:
        return Reason(
            f"{limit}, finishing this prompt",
            f"{{capable}}: {limit}, which leaves no room. This prompt finishes there to keep its"
            " cache, and {efficient} takes the next one unless tool calls are failing.",
        )
    if pace.room is Room.OVERAGE:
        limit = "{capable} would be charged as overage"
    if pace.back_at is None:
        return Reason(limit, f"{{efficient}}: {limit}. Only an ask moves it to {{capable}} now.")
    when = _about(pace.back_at, at)
    return Reason(
        f"{limit}, room for {{capable}} {when}",
        f"{{efficient}}: {limit}. {{capable}} is back {when}, in a new session or after a pause"
        " in which the cache expires. More use can make that later.",
    )


def _about(moment: float, seen_at: float) -> str:
    """Return a time to come, rounded up to the minute, with its day unless that is the same."""
    moment = math.ceil(moment / 60) * 60
    days = (date.fromtimestamp(moment) - date.fromtimestamp(seen_at)).days
    day = "" if days == 0 else "on %a " if days < 7 else "on %d %b "
    return time.strftime(f"{day}at about %H:%M", time.localtime(moment))


def _signalled(signals: Signals) -> Reason:
    """Return which of the tool signals decided a turn."""
    if signals.score < 0:
        return Reason(
            "making edits", "The recent tool calls were making edits, which suits {this}."
        )
    if signals.severity:
        return Reason("a tool failed", "A recent tool call failed, which called for {this}.")
    return Reason("no progress", "The recent tool calls changed nothing, which called for {this}.")


def _staying(stay: Stay) -> Reason:
    """Return what brought a conversation to its tier, and what will move it."""
    since = time.strftime("%H:%M", time.localtime(stay.moved_at))
    cause = _SOURCES[stay.moved_by][0]
    until, when = _RELEASES[stay.release]
    if stay.batches_left:
        rounds = counted(stay.batches_left, "more tool round")
        until, when = f"for {rounds}", f"after {rounds} without a failure"
    return Reason(
        f"since {since} ({cause}), {until}",
        f"It has been on {{this}} since {since} ({cause}). It can move to {{other}} {when}.",
    )


def _cause(failure: FailedAttempt) -> str:
    """Return a failed attempt's status in words, such as "rate limit"."""
    return _STATUSES.get(failure.status, f"error {failure.status}")


def names_by_tier(tiers: Tiers) -> dict[Tier, str]:
    """Return what people call a router's two models, such as "Opus" and "Sonnet"."""
    capable, efficient = tier_names(*tiers)
    return {Tier.CAPABLE: capable, Tier.EFFICIENT: efficient}


def common_names(routers: Mapping[str, Mapping[Tier, str]], model: str = "") -> dict[Tier, str]:
    """Return the names of the tiers of the router `model`, or else those that all routers share."""
    candidates = [routers[model]] if model in routers else list(routers.values())
    names = dict(UNNAMED)
    for tier in Tier:
        found = {each[tier] for each in candidates}
        if len(found) == 1:
            names[tier] = found.pop()
    return names


def spent(amount: float, unpriced_turns: int) -> str:
    """Return an amount of dollars, and the number of turns that it leaves out."""
    more = f" and {counted(unpriced_turns, 'unpriced turn')}" if unpriced_turns else ""
    return dollars(amount) + more


def estimated_saving(totals: Totals) -> float | None:
    """Return the share of the baseline that routing saved, leaving keep-warm out of both.

    There is none for a sum that is partly priced, or that a subscription had a part in.
    """
    spend, baseline = totals.spend, totals.baseline
    if spend is None or baseline is None or totals.subscription or not totals.tiered_turns:
        return None
    return saving(spend - totals.refresh_cost, baseline - totals.refresh_cost)


def savings(totals: Totals, capable: str) -> Iterator[str]:
    """Yield a phrase for what routing saved, and one for keep-warm. `capable` names that model."""
    if totals.tiered_turns:
        on_capable = f"{totals.capable_turns / totals.tiered_turns:.0%} on {capable}"
        share = estimated_saving(totals)
        if share is None or not round(share * 100):
            yield on_capable
        elif share > 0:
            yield f"est. {share:.0%} saved, {on_capable}"
        else:
            yield f"est. {-share:.0%} more than {capable} alone, {on_capable}"
    if totals.refreshes:
        net = totals.refresh_spared - totals.refresh_cost
        yield f"keep-warm {'saved' if net > 0 else 'cost'} {dollars(abs(net))}"
