"""Listening, signals, and shutting down without cutting a turn short."""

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
from shunt_trio.server.connection import Connections
from shunt_trio.server.faults import keep_running
from shunt_trio.server.gateway import Gateway
from shunt_trio.server.reload import Reloader
from shunt_trio.server.systemd import Supervisor

# systemd and the binary's launcher can deliver one signal twice.
ECHO_SECONDS = 1
FAREWELL_SECONDS = 0.5  # for the error events of requests that ran out of time

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from <malloc.h>


def tune() -> None:
    """Call once everything is imported."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY:  # each stream takes two descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # Left alone, glibc raises this threshold to the largest block yet freed, and then keeps the
    # memory of each huge body for good. Usual bodies stay below it, where memory is reused.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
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
    app = App(gateway, reloader)
    connections = Connections(app)
    listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(each)) for each in sockets]
    stop = trio.Event()
    with trio.open_signal_receiver(signal.SIGHUP, signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as background:
            background.start_soon(keep_running, partial(_obey, signals, reloader, stop))
            await background.start(gateway.saving.run, store)
            background.start_soon(keep_running, reloader.run)
            background.start_soon(keep_running, supervisor.feed_watchdog)
            async with gateway.sender.tokens.refreshing(), trio.open_nursery() as clients:
                clients.start_soon(keep_running, gateway.keep_warm.run)
                async with trio.open_nursery() as accepting:
                    accept = partial(trio.serve_listeners, handler_nursery=clients)
                    await accepting.start(accept, connections.serve, listeners)
                    for line in greeting:
                        log.info("%s", line)
                    reloader.announce()
                    await stop.wait()
                    gateway.keep_warm.close()
                    accepting.cancel_scope.cancel()
                seconds = gateway.started_with.shutdown_timeout_seconds
                supervisor.stopping()
                gateway.saving.stopping(seconds)
                log.info("stopping; running requests have %d s to finish", seconds)
                await connections.drain()
                clients.cancel_scope.relative_deadline = seconds + FAREWELL_SECONDS
                background.start_soon(_abort_after, seconds, app)
            await gateway.sender.http.aclose()
            background.cancel_scope.cancel()


async def _abort_after(seconds: float, app: App) -> None:
    await trio.sleep(seconds)
    app.abort()


async def _obey(signals: AsyncIterator[int], reloader: Reloader, stop: trio.Event) -> None:
    first_at = 0.0
    async for number in signals:
        if number == signal.SIGHUP:
            reloader.demand()
        elif not stop.is_set():
            first_at = trio.current_time()
            stop.set()
        elif trio.current_time() - first_at > ECHO_SECONDS:
            os._exit(128 + number)
