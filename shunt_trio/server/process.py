"""Runs the gateway's process: it listens, obeys signals, and stops without cutting a turn."""

import ctypes
import gc
import os
import resource
import signal
import socket
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import trio

from shunt_trio.report.log import log
from shunt_trio.server.app import App
from shunt_trio.server.client_socket import LAST_CALL_SECONDS
from shunt_trio.server.connection import Connections
from shunt_trio.server.control import describe_running
from shunt_trio.server.faults import keep_running
from shunt_trio.server.gateway import Gateway
from shunt_trio.server.reload import Reloader
from shunt_trio.server.shutdown import POLL_SECONDS
from shunt_trio.server.systemd import Supervisor
from shunt_trio.upstream.plan.tokens import Tokens
from shunt_trio.wire.stop import When

# systemd and the binary's launcher can deliver one signal twice.
ECHO_SECONDS = 1
FAREWELL_SECONDS = 0.5  # for the error events of requests that ran out of time
LOGIN_SECONDS = 10  # that a second signal waits for the refresh of a login

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from <malloc.h>


def tune() -> None:
    """Set this process's limits, signals and memory for serving, whatever its parent left it.

    Call it once everything is imported.
    """
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold keys and prompts
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY:  # each stream takes two descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # Left alone, glibc raises this threshold to the largest block yet freed, and then keeps the
    # memory of each huge body for good. Usual bodies stay below it, where memory is reused.
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 8 << 20)
    gc.freeze()
    gc.set_threshold(20_000)  # or decoding one long conversation starts several collections


async def serve(
    gateway: Gateway,
    sockets: list[socket.socket],
    reloader: Reloader,
    supervisor: Supervisor,
    greeting: list[str],
    store: Path | None,
) -> None:
    """Serve on `sockets` until told to stop, and then let running requests finish."""
    app, shutdown = App(gateway, reloader), gateway.shutdown
    with trio.open_signal_receiver(signal.SIGHUP, signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as background:
            background.start_soon(keep_running, partial(_obey, signals, reloader, gateway))
            await background.start(gateway.saving.run, store)
            background.start_soon(keep_running, reloader.run)
            background.start_soon(keep_running, supervisor.feed_watchdog)
            async with (
                gateway.sender.tokens.refreshing(),
                gateway.sender.sockets.pool.running(),
                trio.open_nursery() as clients,
            ):
                clients.start_soon(keep_running, gateway.keep_warm.run)
                for line in greeting:
                    log.info("%s", line)
                reloader.announce()
                while not shutdown.is_certain:
                    await _accept_until_asked(gateway, app, sockets, clients)
                shutdown.announce()
                for each in sockets:
                    each.close()
                gateway.keep_warm.close()
                gateway.captures.close()
                is_urgent = shutdown.when is When.NOW
                seconds = 0 if is_urgent else gateway.started_with.shutdown_timeout_seconds
                supervisor.stopping()
                gateway.saving.stopping(seconds)
                log.info("stopping; running requests have %d s to finish", seconds)
                clients.cancel_scope.relative_deadline = seconds + FAREWELL_SECONDS
                background.start_soon(_abort_after, seconds, app)
            await gateway.sender.http.aclose()
            background.cancel_scope.cancel()


async def _accept_until_asked(
    gateway: Gateway, app: App, sockets: list[socket.socket], clients: trio.Nursery
) -> None:
    """Accept connections until the gateway is to stop, and then close those that are idle.

    A restart waits for a moment when nothing runs. A turn may still slip in just then, on a
    connection that was already open. If so, the shutdown is not yet certain when this returns.
    """
    connections, shutdown = Connections(app), gateway.shutdown
    # These are copies, since trio closes its listeners, and the originals may be needed again.
    listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(s.dup())) for s in sockets]
    async with trio.open_nursery() as accepting:
        accept = partial(trio.serve_listeners, handler_nursery=clients)
        await accepting.start(accept, connections.serve, listeners)
        await shutdown.wait(partial(describe_running, gateway))
        accepting.cancel_scope.cancel()
    await trio.lowlevel.checkpoint()  # a connection that was only just accepted is then known
    await connections.drain()
    if not shutdown.is_certain:
        await trio.sleep(LAST_CALL_SECONDS + POLL_SECONDS)
        if not describe_running(gateway) and not shutdown.command_has_left():
            shutdown.begin()


async def _abort_after(seconds: float, app: App) -> None:
    """Wait for `seconds`, and then cut off the turns that are still running."""
    await trio.sleep(seconds)
    app.abort()


async def _obey(signals: AsyncIterator[int], reloader: Reloader, gateway: Gateway) -> None:
    """Reload on SIGHUP, and stop on another signal. A second one does not wait for turns."""
    shutdown, first_at = gateway.shutdown, 0.0
    async for number in signals:
        if number == signal.SIGHUP:
            reloader.demand()
        elif not shutdown.is_certain:
            first_at = trio.current_time()
            shutdown.begin()
        elif trio.current_time() - first_at > ECHO_SECONDS:
            await _let_logins_be_saved(gateway.sender.tokens)
            os._exit(128 + number)


async def _let_logins_be_saved(tokens: Tokens) -> None:
    """Wait briefly for any refresh of a login, whose old token may have been spent already."""
    if tokens.is_refreshing:
        log.info("waiting for a login to be renewed, for at most %d s", LOGIN_SECONDS)
    with trio.move_on_after(LOGIN_SECONDS):
        while tokens.is_refreshing:  # noqa: ASYNC110 - more refreshes may begin meanwhile
            await trio.sleep(POLL_SECONDS)
