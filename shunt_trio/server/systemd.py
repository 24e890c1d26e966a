"""The three protocols by which systemd and a service talk: sockets, notices and the watchdog."""

import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress

import trio

_FIRST_INHERITED_FD = 3


class Supervisor:
    """Talks to systemd on the gateway's behalf. Outside systemd, its methods do nothing."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._is_stopping = False

    def _is_for_us(self, variable: str) -> bool:
        """Return whether this environment variable holds our process id, or our launcher's."""
        # In the single binary, the process that systemd started is a launcher, our parent.
        return self._environ.get(variable) in (str(os.getpid()), str(os.getppid()))

    def inherited_sockets(self) -> list[socket.socket]:
        """Return the listening sockets that systemd has passed to this process."""
        count = int(self._environ.get("LISTEN_FDS", 0)) if self._is_for_us("LISTEN_PID") else 0
        return [socket.socket(fileno=_FIRST_INHERITED_FD + index) for index in range(count)]

    def notify(self, *lines: str) -> None:
        """Send lines such as `READY=1` to systemd, without waiting. A failure is ignored."""
        address = self._environ.get("NOTIFY_SOCKET")
        if address:
            address = "\0" + address[1:] if address.startswith("@") else address
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
                notices.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, address)

    def reloading(self) -> None:
        """Tell systemd that a reload has begun. Call `ready` when it is over."""
        if not self._is_stopping:
            self.notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def ready(self, status: str) -> None:
        """Tell systemd that the gateway is serving. `systemctl status` shows `status`."""
        if not self._is_stopping:
            self.notify("READY=1", f"STATUS={status}")

    def stopping(self) -> None:
        """Tell systemd that the gateway is stopping. No later reload is announced."""
        self._is_stopping = True
        self.notify("STOPPING=1")

    async def feed_watchdog(self) -> None:
        """Tell systemd regularly that the gateway is alive, if its watchdog is on.

        This runs in the event loop, so that a loop that is stuck gets the service restarted.
        """
        microseconds = int(self._environ.get("WATCHDOG_USEC", 0))
        is_ours = "WATCHDOG_PID" not in self._environ or self._is_for_us("WATCHDOG_PID")
        while microseconds and is_ours:
            self.notify("WATCHDOG=1")
            await trio.sleep(microseconds / 1e6 / 3)

    def is_journal(self, fd: int) -> bool:
        """Return whether the file descriptor `fd` leads to systemd's journal."""
        stream = os.fstat(fd)
        return self._environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
