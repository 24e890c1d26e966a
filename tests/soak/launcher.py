"""Starts the real `shunt run`, capped in memory, with a quicker keep-warm and a movable date.

Its standard input is the listening socket, which it passes on as systemd would.
"""

import os
import resource
import signal
import sys
import time
from importlib import import_module

MEMORY_CAP = 512 << 20
JUMP_SECONDS = 600  # by which SIGUSR1 moves this process's wall clock on

_QUICKER = {
    "cost.pauses.INTERVAL": 0.5,
    "cost.keep_warm.INTERVAL": 0.5,
    "cost.keep_warm.ENDLESS": 10,
    "server.keep_warm.RETRY_SECONDS": 0.1,
    "upstream.websocket.client.COOLDOWN_SECONDS": 0.2,
    "upstream.websocket.client.TRUSTED_SECONDS": 0.3,
    "attempts.cooldowns.NO_GZIP_SECONDS": 1,
    # This is all that ends a stall on a WebSocket, if the client has asked for no stream.
    "upstream.call.MIN_UNSTREAMED_SECONDS": 5,
    # Pauses this short would teach it that no refresh pays.
    "cost.pauses.ENOUGH_PAUSES": sys.maxsize,
}
# Memory is flat only once these are full, so a shorter run gets smaller ones.
_BOUNDS = (
    "routing.state.table.CAPACITY",
    "routing.state.pins.CAPACITY",
    "attempts.pools.MAX_ENTRIES",
    "wire.parse_cache.MAX_BYTES",
    "server.miss_finder.MAX_BYTES",
    "server.miss_finder.MAX_BODIES",
    "inbound.openai.protocols.MAX_KEPT_BYTES",
    "inbound.openai.protocols.MAX_KEPT_HISTORIES",
    "inbound.openai.protocols.MAX_REMEMBERED_BYTES",
)


def _change(constant, change):
    """Fails if the product has no such constant."""
    module, _, name = f"shunt_trio.{constant}".rpartition(".")
    setattr(import_module(module), name, change(getattr(import_module(module), name)))


def main(config, scale, jumps):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    os.dup2(0, 3)
    os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS="1")

    def jump(*_):
        nonlocal jumps
        jumps += 1

    signal.signal(signal.SIGUSR1, jump)
    time.time = lambda real=time.time: real() + jumps * JUMP_SECONDS

    import_module("shunt_trio.cli.run")  # first, so that no module copies a changed constant
    for constant, value in _QUICKER.items():
        _change(constant, lambda _, value=value: value)
    for constant in _BOUNDS:
        _change(constant, lambda bound: round(bound * scale))
    return import_module("shunt_trio.cli").main(["run", "--config", config])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], float(sys.argv[2]), int(sys.argv[3])))
