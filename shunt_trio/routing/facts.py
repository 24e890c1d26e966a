"""Defines the facts that routing appends to a turn, for the ledger, the log and the metrics."""

from enum import StrEnum, auto

from shunt_trio.config.resolved import Backend
from shunt_trio.routing.base import Outcome, Release, Source, Tier
from shunt_trio.routing.pace import Pace
from shunt_trio.routing.signals import Signals
from shunt_trio.wire.facts import Fact
from shunt_trio.wire.usage import Usage


class Detail(StrEnum):
    """A finer reason for a decision, where its `Source` could have several causes."""

    ULTRATHINK = auto()
    PLAN_MODE = auto()
    PLAN_AGENT = auto()
    HIGH_EFFORT = auto()
    MOVE_TOO_COSTLY = auto()  # one failure called for the capable tier, but not at that price
    BUDGET = auto()  # the chosen tier costs money, and a budget is used up


class Scored(Fact):
    """Records the tier that a router chose from the tool signals, and why."""

    tier: Tier
    source: Source
    signals: Signals | None
    pace: Pace | None = None
    detail: Detail | None = None


class Stayed(Fact):
    """Records that the conversation stayed on its tier, why it came there, and what would move
    it.
    """

    moved_by: Source
    moved_at: float
    release: Release
    batches_left: int = 0  # without a failure, for `Release.CLEAN_BATCHES`


class Flipped(Fact):
    """Records that the conversation changed from one tier to the other."""

    before: Tier
    after: Tier


class Judged(Fact):
    """Records how the turn's call to a judge ended, or why none was made."""

    outcome: Outcome
    is_first_refusal: bool = False
    has_failed_before: bool = False  # what was retained is no verdict, but the default


class PredictionFailed(Fact):
    """The local model of a `prefill_router` gave no answer."""

    cause: str


class Bookmarked(Fact):
    """Records whether a turn that was given a bookmark did read its prefix from the cache."""

    hit: bool


class Baseline(Fact):
    """The tokens that the capable backend would have used, had it served every turn."""

    backend: Backend
    usage: Usage
