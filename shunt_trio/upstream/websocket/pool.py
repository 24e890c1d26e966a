"""The sockets that conversations keep between their turns."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

import trio
from msgspec import Struct

from shunt_trio import clock
from shunt_trio.config.upstreams import Upstream
from shunt_trio.net.websocket import WebSocket
from shunt_trio.upstream.websocket.continuation import Previous

MAX_SOCKETS = 32
MAX_IDLE_SECONDS = 15 * 60
# OpenAI closes a socket after 60 minutes. No turn begins so late that it is likely to be cut off.
MAX_AGE_SECONDS = 50 * 60


class SocketKey(NamedTuple):
    """Whose socket it is. A conversation has at most one at each upstream."""

    owner: bytes
    conversation: bytes
    upstream: str


class Line(Struct):
    """A socket, what it was opened with, and what its server remembers."""

    socket: WebSocket
    upstream: Upstream
    identity: bytes  # a digest of the address and the credential
    previous: Previous | None = None


class _Idle:
    """A line that waits for its conversation's next turn."""

    def __init__(self, line: Line) -> None:
        self.line = line
        retires_at = line.socket.opened_at + MAX_AGE_SECONDS
        self.expires_at = min(clock.now() + MAX_IDLE_SECONDS, retires_at)
        self.watch = trio.CancelScope(relative_deadline=max(self.expires_at - clock.now(), 0))
        self.is_wanted = False  # If the watch ends without this, the socket is closed.
        self.is_released = trio.Event()


class SocketPool:
    """Keeps up to `MAX_SOCKETS` lines, each of them either idle or in use by one turn."""

    def __init__(self) -> None:
        self._nursery: trio.Nursery | None = None
        self._idle: dict[SocketKey, _Idle] = {}  # least recently used first
        self._busy: set[SocketKey] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Let sockets be reserved and kept during this block. Leaving it closes the idle ones."""
        async with trio.open_nursery() as self._nursery:
            try:
                yield
            finally:
                self._nursery = None
                for key in list(self._idle):
                    self._evict(key)

    def reserve(self, key: SocketKey) -> bool:
        """Reserve `key` for one turn, which must `release` it. Return False if it cannot be had."""
        if not self._nursery or key in self._busy:
            return False
        if key not in self._idle and len(self._idle) + len(self._busy) >= MAX_SOCKETS:
            if not self._idle:
                return False
            self._evict(next(iter(self._idle)))
        self._busy.add(key)
        return True

    async def take(self, key: SocketKey, upstream: Upstream, identity: bytes) -> Line | None:
        """Return the idle line of a reserved key, if it is still good. Otherwise close it."""
        idle = self._idle.pop(key, None)
        if idle is None:
            return None
        line = idle.line
        is_fresh = clock.now() < idle.expires_at  # The watch does not count a machine's sleep.
        idle.is_wanted = is_fresh and (line.upstream, line.identity) == (upstream, identity)
        idle.watch.cancel()
        with trio.CancelScope(shield=True):
            await idle.is_released.wait()
        return line if idle.is_wanted and line.socket.is_quiet else None

    async def release(self, key: SocketKey, line: Line | None) -> None:
        """End a reservation, and keep `line` for the conversation's next turn."""
        self._busy.remove(key)
        if line and self._nursery:
            self._idle[key] = _Idle(line)
            self._nursery.start_soon(self._watch, key, self._idle[key], name="idle WebSocket")
        elif line:
            await line.socket.aclose()

    def reloaded(self, upstreams: Mapping[str, Upstream]) -> None:
        """Close the idle sockets of upstreams that a reload has changed or removed."""
        for key, idle in list(self._idle.items()):
            if upstreams.get(key.upstream) != idle.line.upstream:
                self._evict(key)

    def _evict(self, key: SocketKey) -> None:
        """Remove an idle socket from the pool, and cancel the task watching it, which closes it."""
        self._idle.pop(key).watch.cancel()

    async def _watch(self, key: SocketKey, idle: _Idle) -> None:
        """Look after an idle socket until a turn wants it, and close it if none does."""
        socket = idle.line.socket
        try:
            with idle.watch:
                await socket.stand_by()
        finally:
            if self._idle.get(key) is idle:
                del self._idle[key]
            if not (idle.is_wanted and socket.is_quiet):
                await socket.aclose()
            idle.is_released.set()
