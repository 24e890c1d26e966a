"""The steps of a turn's attempts, as `/metrics` counts them."""

from enum import StrEnum, auto

from shunt_trio.wire.facts import Fact


class Failover(StrEnum):
    """A step along a chain."""

    ATTEMPTED = auto()
    ADVANCED = auto()
    EXHAUSTED = auto()


class Rotation(StrEnum):
    """Why a call moved on from an account. `EXHAUSTED` is for when none is left."""

    RATE_LIMIT = auto()
    AUTH = auto()
    SERVER_ERROR = auto()
    TRANSPORT = auto()
    EXHAUSTED = auto()


class FailoverStep(Fact):
    """A backend of a chain was tried, or left."""

    upstream: str
    step: Failover


class Retried(Fact):
    """A connection could not be made, and was tried again."""

    upstream: str


class GzipRefused(Fact):
    """An upstream refused a gzipped request with `status`, and then answered it uncompressed."""

    upstream: str
    status: int


class Rotated(Fact):
    """An account of a pool was left."""

    upstream: str
    reason: Rotation
