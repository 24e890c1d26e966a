"""A client's socket, with the limits on how long it may be idle or refuse to read."""

import math
from typing import NoReturn

import trio

from shunt_trio.net.sockets import TcpStream
from shunt_trio.wire.response import ApiError

IDLE_SECONDS = 120  # from one request's end until the next one's headers are in
BODY_IDLE_SECONDS = 60
STALLED_SECONDS = 60  # for a client that has stopped reading
LAST_CALL_SECONDS = 0.2  # at shutdown, for a request that is already on its way


def body_stalled() -> ApiError:
    """Return the error for a request whose body has paused for `BODY_IDLE_SECONDS`."""
    return ApiError(408, f"nothing more of the body came for {BODY_IDLE_SECONDS} s")


class ClientSocket:
    """Reads from and writes to one client. All that serves the client runs in the scope `alive`."""

    def __init__(self, stream: TcpStream) -> None:
        self.alive = trio.CancelScope()  # cancelled when the client has gone, or is to be dropped
        self.is_draining = False
        self._stream = stream
        self._idle_since: float | None = trio.current_time()
        self._backlog = trio.StrictFIFOLock()
        self._waiting_writes = 0  # stays above 0 after a write is cut short, so none follows it

    def set_idle(self, is_idle: bool) -> None:
        """Say whether the connection is without a request."""
        self._idle_since = trio.current_time() if is_idle else None
        if self.is_draining:
            self.alive.relative_deadline = LAST_CALL_SECONDS if is_idle else math.inf

    def drain(self) -> None:
        """Drop the client as soon as it has no request."""
        self.is_draining = True
        self.set_idle(self._idle_since is not None)

    async def drop_when_idle(self) -> None:
        """Drop the client once it has been idle for `IDLE_SECONDS`.

        This is a task that looks now and then, so that a request need not pay to move a deadline.
        """
        while trio.current_time() < self._idle_deadline():  # noqa: ASYNC110
            await trio.sleep_until(self._idle_deadline())
        self.alive.cancel()

    def _idle_deadline(self) -> float:
        """Return the earliest time at which the connection can have been idle for too long."""
        since = trio.current_time() if self._idle_since is None else self._idle_since
        return since + IDLE_SECONDS

    async def read(self) -> bytes:
        """Return the client's next bytes. If it has gone, `alive` is cancelled instead."""
        try:
            data = await self._stream.receive_some()
        except trio.BrokenResourceError:
            data = b""
        if not data:
            await self.drop()
        return data

    async def drop(self) -> NoReturn:
        """Cancel `alive`, and with it the caller."""
        self.alive.cancel()
        await trio.sleep_forever()

    async def write(self, data: bytes) -> None:
        """Send `data` after all that was written before. If that fails, `alive` is cancelled."""
        try:
            # Nearly always the socket takes it all at once.
            sent = 0 if self._waiting_writes else self._stream.send_some(data)
            if sent < len(data):
                await self._write_slowly(memoryview(data)[sent:])
        except (trio.BrokenResourceError, trio.TooSlowError):
            self.alive.cancel()

    async def _write_slowly(self, rest: memoryview) -> None:
        """Send what the socket did not take at once, after any writes that are already waiting."""
        self._waiting_writes += 1
        try:
            async with self._backlog:
                while rest:
                    with trio.fail_after(STALLED_SECONDS):
                        await self._stream.wait_send_all_might_not_block()
                    rest = rest[self._stream.send_some(rest) :]
        finally:
            if rest:
                self.alive.cancel()
            else:
                self._waiting_writes -= 1
