"""Reads a conversation's recent tool calls, and works out which tier they call for.

Calls are judged by names, ids and `is_error`, never by their output. `extract` reduces them to four
signals. Failures and stalls push the score up and edits push it down, and `estimate` turns the
score into a tier. A *batch* is the results that one message brings.
"""

import math
from itertools import islice

from msgspec import Struct

from shunt_trio.config.vocabulary import Category, Vocabulary
from shunt_trio.routing.base import Source, Tier
from shunt_trio.wire.message import History, Message

HARD = 0.7
CRITICAL = 1.0
STALL_DEPTH = 8


class Signals(Struct, frozen=True):
    """What the recent tool calls show about how the work is going."""

    depth: int  # the number of the user's and the assistant's messages
    # 0 with no recent failure, `HARD` with one, and `CRITICAL` with two in a row or a sub-agent's.
    severity: float
    spinning: bool  # a long conversation has lately neither edited nor read anything
    exploring: bool  # a long conversation has lately read, but not edited
    production: float  # the share of edits among recent edits and reads

    @property
    def score(self) -> float:
        """The signals as one number from -1 to 1, where positive favours the capable tier.

        One full signal gives 0.46, and two that agree give 0.76.
        """
        return math.tanh(
            0.5 * (self.severity / HARD + self.spinning + self.exploring - self.production)
        )


def batch_failed(batch: Message) -> bool:
    """Return whether a message's tool results include a real failure.

    When the user denies a call or presses Esc, that call and its siblings are reported as errors,
    but none of them counts.
    """
    errors = [result for result in batch.results if result.failed]
    return bool(errors) and not batch.is_human and not any(e.was_denied for e in errors)


def extract(
    history: History, window: int, vocabulary: Vocabulary, *, by_batch: bool = False
) -> Signals | None:
    """Return the signals of the last `window` answers' tool calls, or None if there are no results.

    With `by_batch`, calls that fail together count as one failure, and a call that the user denied
    counts as none.
    """
    if not history.result_counts:
        return None
    answers = reversed(list(islice(history.latest("assistant"), min(window, history.depth))))
    recent = {call.id: call.name or "" for answer in answers for call in answer.calls}

    categories: list[Category | None] = []  # of recent completed calls
    failed: list[str] = []  # the names of recent failures
    latest: list[bool] = []  # for each call or batch, newest first: is it a recent failure?
    unseen = sum(history.result_counts[call_id] for call_id in recent)
    for batch in history.latest_batches():
        if not unseen:
            break
        errors_count = not by_batch or batch_failed(batch)
        results = batch.results
        for result in reversed(results):
            name = recent.get(result.tool_use_id)
            if name is not None:
                unseen -= 1
                categories.append(vocabulary.category(name))
                if result.failed and errors_count:
                    failed.append(name)
            if not by_batch:
                latest.append(name is not None and result.failed)
        if by_batch:
            latest.append(errors_count and any(r.tool_use_id in recent for r in results))

    is_critical = latest[:2] == [True, True] or any(map(vocabulary.delegates, failed))
    produced = categories.count(Category.MUTATE)
    read = categories.count(Category.OBSERVE) + categories.count(Category.PLAN)
    stalled = history.depth >= STALL_DEPTH and not produced and Category.NEW not in categories
    return Signals(
        depth=history.depth,
        severity=CRITICAL if is_critical else HARD if failed else 0.0,
        spinning=stalled and not read,
        exploring=stalled and read > 0,
        production=produced / (produced + read) if produced else 0.0,
    )


class Estimate(Struct, frozen=True):
    """The tier that a turn's signals point to, with the reason and a confidence from 0 to 1."""

    tier: Tier
    source: Source
    confidence: float = 0.0

    @property
    def demands_capable(self) -> bool:
        """Whether the signals chose the capable tier on evidence, and not merely by default."""
        return self.tier is Tier.CAPABLE and self.source.is_evidence


def estimate(
    signals: Signals | None,
    threshold: float,
    default: Tier = Tier.EFFICIENT,
    *,
    compacted: bool = False,
) -> Estimate:
    """Return the tier that `signals` call for, or `default` if their score is within `threshold`.

    A critical failure, or a conversation that has been `compacted`, always gets the capable tier.
    """
    if compacted or (signals and signals.severity >= CRITICAL):
        return Estimate(Tier.CAPABLE, Source.OVERRIDE, 1.0)
    if signals is None:
        return Estimate(default, Source.NO_SIGNAL)
    score = signals.score
    if abs(score) > threshold:
        tier = Tier.CAPABLE if score > 0 else Tier.EFFICIENT
        return Estimate(tier, Source.DIMENSIONS, abs(score))
    return Estimate(default, Source.FALL_OPEN, abs(score))
