"""What the chain notes about a turn."""

from enum import StrEnum, auto

from shunt_trio.config.resolved import Hop
from shunt_trio.upstream.keys import Rotation
from shunt_trio.wire.facts import Fact
from shunt_trio.wire.tap import Ending
from shunt_trio.wire.usage import Usage


class Caller(StrEnum):
    CLIENT = auto()
    ROUTER = auto()


class Failover(StrEnum):
    ATTEMPTED = auto()
    ADVANCED = auto()
    EXHAUSTED = auto()


class Attempted(Fact):
    hop: Hop
    model: str
    caller: Caller
    status: int
    seconds: float  # until headers
    cause: str | None  # why there were none


class Answered(Fact):
    """A 2xx, and so something to pay for."""

    hop: Hop
    model: str
    caller: Caller
    usage: Usage
    ending: Ending | None  # of a stream


class Walked(Fact):
    upstream: str
    step: Failover


class Retried(Fact):
    upstream: str


class Rotated(Fact):
    upstream: str
    reason: Rotation
