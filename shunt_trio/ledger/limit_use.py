"""Works out which sessions used up a subscription's limits. Nothing here does I/O.

A subscription's answers report how full each of its windows is, but only in whole percent, and not
what filled it. So each rise is shared among the turns since the rise before it, in proportion to
their list prices. A rise across a gap of ten minutes without a turn was used elsewhere, such as on
claude.ai. The result is an estimate: use elsewhere while turns are running counts as theirs.
"""

from typing import NamedTuple

from msgspec import Struct

GAP_SECONDS = 600
MAX_WAITING_SESSIONS = 200

_SAME_RESET_SECONDS = 600  # two readings of one window need not agree exactly on its reset
_WOBBLE = 0.02  # a window that falls by more than this has been given back by the provider
_LEAST_WEIGHT = 1e-9  # of a turn that has no price


class WindowReading(Struct, frozen=True):
    """How full an answer said that one window was. Its times are Unix times."""

    account: bytes  # a digest
    name: str  # such as `5h` or `7d`
    used: float  # a fraction
    resets_at: float
    at: float  # when the request was sent


class Share(NamedTuple):
    """The fraction of a window that a session used. With no session, it was used elsewhere."""

    session: bytes | None
    fraction: float


class Meter(Struct):
    """One window's highest reading, and the turns that have been made since it last rose."""

    used: float
    resets_at: float
    read_at: float
    last_turn_at: float  # when the latest turn ended
    waiting: dict[bytes, float] = {}  # the list price of those turns, by session

    @classmethod
    def starting_at(cls, reading: WindowReading, ended_at: float) -> "Meter":
        """Return a meter for a window's first reading. What was used before it is not known."""
        return cls(reading.used, reading.resets_at, reading.at, ended_at)

    def count(
        self, reading: WindowReading, session: bytes, dollars: float, ended_at: float
    ) -> list[Share]:
        """Count a turn and the reading that it brought. Return the shares in a rise, if any."""
        if reading.resets_at < self.resets_at - _SAME_RESET_SECONDS and self._is_late(reading):
            return []  # a slow turn of a window that is over
        if abs(reading.resets_at - self.resets_at) > _SAME_RESET_SECONDS:
            self.used, self.resets_at, self.waiting = 0.0, reading.resets_at, {}
        elif reading.used < self.used - _WOBBLE and not self._is_late(reading):
            self.used, self.waiting = reading.used, {}
        follows_gap = reading.at - self.last_turn_at >= GAP_SECONDS
        self.read_at, self.last_turn_at = max(self.read_at, reading.at), ended_at
        if session in self.waiting or len(self.waiting) < MAX_WAITING_SESSIONS:
            self.waiting[session] = self.waiting.get(session, 0.0) + max(dollars, _LEAST_WEIGHT)

        rise = reading.used - self.used
        if rise <= 0:
            return []
        waiting, total = self.waiting, sum(self.waiting.values())
        self.used, self.waiting = reading.used, {}
        if follows_gap:
            return [Share(None, rise)]
        return [Share(each, rise * weight / total) for each, weight in waiting.items()]

    def _is_late(self, reading: WindowReading) -> bool:
        """Return whether a request that was sent after this reading's has been counted already."""
        return reading.at < self.read_at
