"""The facts that routing appends to a turn."""

from enum import StrEnum, auto

from shunt_trio.config.resolved import Backend
from shunt_trio.routing.base import Outcome, Release, Source, Tier
from shunt_trio.routing.pace import Pace
from shunt_trio.routing.signals import Signals
from shunt_trio.wire.facts import Fact
from shunt_trio.wire.usage import Usage


class Detail(StrEnum):
    """Which of several things was behind a turn's source."""

    ULTRATHINK = auto()
    PLAN_MODE = auto()
    PLAN_AGENT = auto()
    HIGH_EFFORT = auto()
    MOVE_TOO_COSTLY = auto()  # one failure called for the capable tier, but not at that price
    BUDGET = auto()  # the chosen tier costs money, and a budget is used up


class Scored(Fact):
    """What tool signals made of the turn."""

    tier: Tier
    source: Source
    signals: Signals | None
    pace: Pace | None = None
    detail: Detail | None = None


class Stayed(Fact):
    """The pin kept its tier."""

    moved_by: Source
    moved_at: float
    release: Release
    batches_left: int = 0  # without a failure, for `Release.CLEAN_BATCHES`


class Flipped(Fact):
    before: Tier
    after: Tier


class Judged(Fact):
    outcome: Outcome
    is_first_refusal: bool = False
    has_failed_before: bool = False  # what was retained is no verdict, but the default


class PredictionFailed(Fact):
    """The local model of a `prefill_router` gave no answer."""

    cause: str


class Bookmarked(Fact):
    hit: bool


class Baseline(Fact):
    """The tokens that the capable backend would have used, had it served every turn."""

    backend: Backend
    usage: Usage
