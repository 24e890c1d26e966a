"""The clock for everything that the gateway remembers: pins, caches, cooldowns and connections.

trio's clock stands still while the machine sleeps, but a provider's caches go on expiring and its
connections go on closing. So `now` adds the time asleep, which shows as the wall clock getting
ahead of the monotonic one. That holds in a virtual machine too, where no kernel clock counts the
host's sleep.

If the wall clock is set back, `now` ignores that, so it never runs backwards. It then stays `ahead`
of the wall clock. So convert a time with `unix` before you show or store it.

Timeouts stay on trio's clock, because setting the date must not cut a running turn. The gateway
gives trio `RunningTime`, which treats a stopped process like a sleeping machine.
"""

import time
from typing import NamedTuple

import trio

_SHORTEST_SLEEP = 1  # seconds; less is the two clocks being read one after the other

_lead = time.time() - time.monotonic()
_slept = 0.0
_set_back = 0.0


class _Start(NamedTuple):
    """How the clocks stood when `now` was first called in this run of trio."""

    offset: int  # from the time that has elapsed to the Unix time
    set_back: float


_start: trio.lowlevel.RunVar[_Start | None] = trio.lowlevel.RunVar("start", None)


class RunningTime(trio.abc.Clock):
    """A monotonic clock that leaves out the time for which the process was stopped or frozen.

    Otherwise every deadline would pass at once when it goes on, before any socket had been read,
    and answers that arrived long ago would be taken for silence.
    """

    def __init__(self) -> None:
        self._last = self._awake_by = time.monotonic()
        self._stopped = 0.0

    def start_clock(self) -> None:
        """Begin counting. trio calls this once, as its loop starts."""
        self._last = self._awake_by = time.monotonic()

    def current_time(self) -> float:
        """Return the running time. A long jump past the planned wake-up counts as a stop."""
        global _slept
        now = time.monotonic() - self._stopped
        if now - self._last > _SHORTEST_SLEEP and now - self._awake_by > _SHORTEST_SLEEP:
            self._stopped += now - self._last
            _slept += now - self._last
        else:
            self._last = now
        return self._last

    def deadline_to_sleep_time(self, deadline: float) -> float:
        """Return the seconds until `deadline`, and note that the loop should be awake by then."""
        seconds = deadline - self.current_time()
        self._awake_by = deadline
        return seconds


def slept() -> float:
    """Return the seconds that the machine has slept since the process began."""
    global _lead, _slept, _set_back
    lead = time.time() - time.monotonic()
    if lead - _lead > _SHORTEST_SLEEP:
        _slept += lead - _lead
    elif _lead - lead > _SHORTEST_SLEEP:
        _set_back += _lead - lead
    _lead = lead
    return _slept


def now() -> float:
    """Return the time on this clock, which starts at the Unix time and never runs backwards."""
    elapsed = trio.current_time() + slept()
    start = _start.get()
    if start is None:
        start = _Start(round(time.time() - elapsed), _set_back)
        _start.set(start)
    return start.offset + elapsed


def ahead() -> float:
    """Return the seconds by which the wall clock has been set back since `now` started."""
    slept()
    start = _start.get()
    return _set_back - start.set_back if start else 0.0


def unix(moment: float | None = None) -> float:
    """Convert a time from `now` to a Unix time. With no argument, return the present Unix time."""
    return (now() if moment is None else moment) - ahead()


def zone() -> int:
    """Return the local time zone's present offset from UTC, in seconds."""
    return time.localtime(time.time()).tm_gmtoff
