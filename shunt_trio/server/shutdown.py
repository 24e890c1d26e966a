"""Deciding when the gateway stops: on a signal, or for `shunt stop` and `shunt restart`.

Those commands listen on a private Unix socket, and name it in `POST /stop`. The gateway connects
to it, which does what HTTP cannot:

- For a restart, it hands its listening socket to the command, which gives it to the next gateway.
  Connections wait there meanwhile, and none is refused.
- It says, a line at a time, which turns it is waiting for.
- It keeps the connection until its process ends, so the command knows when the ledger is saved.
- It sees when the command is interrupted, and then goes on serving.
- It says when it is too late for that, so that the command stays to start the next gateway.
"""

import math
import socket
from collections.abc import Callable
from contextlib import suppress

import trio

from shunt_trio.wire.response import ApiError
from shunt_trio.wire.stop import GREETING, STOPPING, SUPERSEDED, StopRequest, When

POLL_SECONDS = 0.02  # between looks at the running turns, while a restart waits
REPORT_SECONDS = 10  # between the lines that tell the command of them


class Shutdown:
    """Tracks whether and when the gateway is to stop, and talks to the command that asked."""

    def __init__(self) -> None:
        self.when: When | None = None  # None while nobody wants the gateway to stop
        self.listener: socket.socket | None = None  # to hand over; systemd keeps its own
        self._command: socket.socket | None = None
        self._reported = ""
        self._report_at = -math.inf
        self._asked = trio.Event()

    @property
    def is_certain(self) -> bool:
        """Whether the gateway will stop without waiting for a quiet moment."""
        return self.when in (When.AFTER_RUNNING_TURNS, When.NOW)

    def begin(self) -> None:
        """Take no more requests, and let the running ones finish."""
        if not self.is_certain:
            self.when = When.AFTER_RUNNING_TURNS
            self._asked.set()

    def ask(self, request: StopRequest) -> None:
        """Accept a command's request to stop, and connect to that command.

        It replaces any request that is still waiting. Raises `ApiError` if the gateway is stopping
        already, or cannot connect.
        """
        if self.is_certain:
            raise ApiError(409, "the gateway is already stopping")
        command = socket.socket(socket.AF_UNIX)
        command.setblocking(False)
        listener = None if request.when is When.AFTER_RUNNING_TURNS else self.listener
        descriptors = [listener.fileno()] if listener else []
        try:
            command.connect(request.reply_to)
            socket.send_fds(command, [GREETING], descriptors)
        except (OSError, ValueError):
            command.close()
            raise ApiError(400, "a gateway can be stopped only from its own machine") from None
        self._tell(SUPERSEDED)
        self._hang_up()
        self._command, self.when = command, request.when
        self._reported, self._report_at = "", -math.inf
        self._asked.set()

    async def wait(self, running: Callable[[], str]) -> None:
        """Return when the gateway must stop, or when a restart is waiting and nothing runs.

        `running` describes the requests in progress, and gives "" if there are none.
        """
        while not self.is_certain:
            if self.when is None:
                await self._asked.wait()
                self._asked = trio.Event()
            elif self.command_has_left():
                self._hang_up()
                self.when = None
            elif running():
                self._report(running())
                await trio.sleep(POLL_SECONDS)
            else:
                return
        self._report(running())

    def command_has_left(self) -> bool:
        """Return whether the command that asked for the stop has ended, as after Ctrl-C."""
        try:
            return self._command is None or not self._command.recv(1)
        except BlockingIOError:
            return False
        except OSError:
            return True

    def announce(self) -> None:
        """Tell the command that the gateway now stops, whatever the command does."""
        self._tell(STOPPING)

    def _report(self, requests: str) -> None:
        """Tell the command what is running, if that is news and the last line was not just now."""
        if requests and requests != self._reported and trio.current_time() >= self._report_at:
            self._reported, self._report_at = requests, trio.current_time() + REPORT_SECONDS
            self._tell(requests)

    def _tell(self, line: str) -> None:
        """Send a line to the `shunt stop` or `shunt restart` that is waiting, if one is."""
        if self._command:
            with suppress(OSError):
                self._command.send(f"{line}\n".encode())

    def _hang_up(self) -> None:
        """Close the connection to the `shunt stop` or `shunt restart` that is waiting, if any."""
        if self._command:
            self._command.close()
        self._command = None
