"""The captures that are running, and the turns that wait to be read by each.

Nothing is kept unless `shunt capture` is connected, and the gateway itself writes no file. A turn
only ever adds to a queue, so it never waits for a reader. A reader that falls behind is dropped.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from shunt_trio.report.capture import CapturedTurn
from shunt_trio.routing.base import Turn
from shunt_trio.server.admission import Visitor
from shunt_trio.wire.response import ApiError

MAX_CAPTURES = 4
MAX_WAITING_BYTES = 128 << 20  # for each capture


class Capture:
    """The queue of turns for one `shunt capture`. Iterate over `turns` to get them as they end."""

    def __init__(self, session: bytes, count: int) -> None:
        """Ask for `count` turns of `session`, or of any session if that is empty."""
        self.session = session
        self.unclaimed = count
        self.reading = trio.CancelScope()  # cancelled if the reader falls too far behind
        self._undelivered = count
        self._waiting_bytes = 0
        self._queue, self.turns = trio.open_memory_channel[CapturedTurn](math.inf)

    def deliver(self, turn: CapturedTurn) -> None:
        """Queue a turn that has ended. After the last one that is wanted, `turns` ends."""
        if not self._undelivered:
            return
        if self._waiting_bytes > MAX_WAITING_BYTES:
            self.reading.cancel()
            self.close()
            return
        self._waiting_bytes += size_of(turn)
        self._queue.send_nowait(turn)
        if not turn.is_side:
            self._undelivered -= 1
        if not self._undelivered:
            self.close()

    def was_read(self, turn: CapturedTurn) -> None:
        """Note that a turn no longer takes up memory."""
        self._waiting_bytes -= size_of(turn)

    def close(self) -> None:
        """Take no more turns."""
        self.unclaimed = self._undelivered = 0
        self._queue.close()


class Captures:
    """All running captures."""

    def __init__(self) -> None:
        self._running: list[Capture] = []

    @contextmanager
    def open(self, session: bytes, count: int) -> Iterator[Capture]:
        """Capture turns until the block ends. Raises `ApiError` if there are too many captures."""
        if len(self._running) >= MAX_CAPTURES:
            raise ApiError(429, f"{MAX_CAPTURES} captures are running already")
        capture = Capture(session, count)
        self._running.append(capture)
        try:
            yield capture
        finally:
            self._running.remove(capture)
            capture.close()

    def claim(self, turn: Turn, visitor: Visitor) -> list[Capture]:
        """Return the captures that want a turn which is beginning. Each must get it at its end.

        A side request, such as a title, is captured too, but does not count as one of the turns.
        """
        if not self._running or turn.is_probe:
            return []
        if not (visitor.is_trusted or visitor.is_owner):  # It may be someone else's.
            return []
        wanted = (b"", turn.hints.session)
        claiming = [each for each in self._running if each.unclaimed and each.session in wanted]
        for capture in () if turn.is_side else claiming:
            capture.unclaimed -= 1
        return claiming

    def close(self) -> None:
        """End every capture, so that none holds up a shutdown."""
        for capture in self._running:
            capture.close()


def size_of(turn: CapturedTurn) -> int:
    """Return the bytes of all the bodies in a captured turn."""
    attempts = sum(len(each.sent.body) + len(each.answer.body) for each in turn.attempts)
    return len(turn.request.body) + attempts
