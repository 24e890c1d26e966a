"""What the gateway does on systemd's socket while it has no config that it can load.

If it exited, systemd would soon give up restarting it, and it would stay dead after the file was
mended. So it stays up, calls no upstream, and answers each request with the fault.

It tries the config again before it accepts each connection. Once the config loads, it leaves that
connection waiting for the real gateway, so the first request after the repair is served.
"""

import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Generic, TypeVar

import trio

from shunt_trio.config.address import Address
from shunt_trio.config.errors import ConfigError
from shunt_trio.net import peer
from shunt_trio.report.log import log
from shunt_trio.server.admission import keep_out_web_pages
from shunt_trio.server.connection import Connections
from shunt_trio.server.exchange import ClientLeft, Exchange, Receive, Scope, Send
from shunt_trio.server.systemd import Supervisor
from shunt_trio.text import printable
from shunt_trio.wire.response import ApiError, Response

T = TypeVar("T")

# Claude Code shows this status at once. After a 400 it would send the turn again with fewer
# features, and might keep that change. After a 500 it would say that the trouble will pass.
_STATUS = 424
_DO_NOT_RETRY = (b"x-should-retry", b"false")
_LAST_ANSWERS_SECONDS = 1


class BrokenConfig(Generic[T]):
    """Stands in for the gateway until `load` stops raising `ConfigError`."""

    def __init__(self, load: Callable[[], T], supervisor: Supervisor) -> None:
        self._load = load
        self._supervisor = supervisor
        self._fault = ""
        self._loaded: T | None = None
        self._waiting = trio.CancelScope()

    async def serve(self, sockets: list[socket.socket], error: ConfigError) -> T | None:
        """Return what `load` gives once the config is mended, or None if told to stop first."""
        self._report(error)
        connections = Connections(self._answer)
        connections.close_after_each_request()  # each request then has its own look
        with trio.open_signal_receiver(signal.SIGHUP, signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as clients:
                with self._waiting:
                    async with trio.open_nursery() as tasks:
                        tasks.start_soon(self._obey, signals)
                        tasks.start_soon(self._supervisor.feed_watchdog)
                        for each in sockets:
                            tasks.start_soon(self._accept, each, connections, clients)
                await connections.drain()
                clients.cancel_scope.relative_deadline = _LAST_ANSWERS_SECONDS
        return self._loaded

    async def _obey(self, signals: AsyncIterator[int]) -> None:
        """Try the config again on SIGHUP, and stop waiting on any other signal."""
        async for number in signals:
            if number == signal.SIGHUP:
                await self._try_again()
            else:
                self._supervisor.stopping()
                self._waiting.cancel()

    async def _accept(
        self, listening: socket.socket, connections: Connections, clients: trio.Nursery
    ) -> None:
        """Accept and serve clients, but try to load the config again before accepting each.

        If the config loads, the client is left in the socket's queue for the real gateway.
        """
        async with trio.SocketListener(trio.socket.from_stdlib_socket(listening.dup())) as listener:
            while True:
                await trio.lowlevel.wait_readable(listener.socket)
                await self._try_again()
                clients.start_soon(connections.serve, await listener.accept())

    async def _try_again(self) -> None:
        """Load the config, and end the wait if that works."""
        try:
            self._loaded = await trio.to_thread.run_sync(self._load, abandon_on_cancel=True)
        except ConfigError as error:
            self._report(error)
        else:
            log.info("the config is mended")
            self._waiting.cancel()

    def _report(self, error: ConfigError) -> None:
        """Tell the log and systemd of the config's fault, unless it is the same as before."""
        fault = printable(str(error).split("\n")[0], 2000)
        if fault != self._fault:
            self._fault = fault
            log.error("no turn is served until the config is mended. %s", error)
            self._supervisor.ready(f"waiting for the config to be mended: {fault}")

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer any request with the config's fault. This is the ASGI app."""
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        exchange = Exchange(scope, receive, send)
        with suppress(ClientLeft, ApiError):
            await exchange.respond(self._response(exchange))
            await exchange.finish()

    def _response(self, exchange: Exchange) -> Response:
        """Return the fault in the form that this endpoint's caller shows to the user."""
        try:
            keep_out_web_pages(
                exchange.headers, Address(*exchange.peer.ours), is_for_our_page=False
            )
        except ApiError as refusal:
            return Response.error(refusal)
        is_owner = not peer.is_possible() or exchange.peer.is_own_user
        fault = self._fault if is_owner else "its owner can see why with `shunt check`"
        message = f"shunt serves nothing until its config is mended: {fault}"
        if exchange.path == "/hooks":
            return Response.json({})
        if exchange.path == "/statusline":
            text = (b"content-type", b"text/plain; charset=utf-8")
            return Response(200, [text], f"{message}\n".encode())
        return Response.error(ApiError(_STATUS, message)).with_headers([_DO_NOT_RETRY])
