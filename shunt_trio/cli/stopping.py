"""Ending the running gateway, for `shunt stop` and `shunt restart`.

`server/shutdown.py` explains the conversation with the gateway.
"""

import os
import select
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

import msgspec
from msgspec import Struct

from shunt_trio.cli import CommandError
from shunt_trio.cli.access import TIMEOUT_SECONDS, Access, NoGateway, NoSuchEndpoint, Unreachable
from shunt_trio.net import peer
from shunt_trio.text import counted, printable
from shunt_trio.wire.stop import GREETING, STOPPING, SUPERSEDED, StopRequest, When

POLL_SECONDS = 0.05
# How long an older gateway gets to save its ledger. If it still has a turn to finish after that,
# the new one starts beside it.
_SAVING_SECONDS = 2


class _Turns(Struct):
    running: list[object] = []


def end_gateway(access: Access, when: When) -> socket.socket | None:
    """Stop the gateway, saying what it waits for, and return once its process has ended.

    For a restart, return a socket that listens on the gateway's port, so that no client is refused
    before the next gateway starts. Return None for a plain stop, or if systemd holds the port.
    """
    # Not in TMPDIR, which may be longer than the hundred or so bytes that a socket's path can have.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as ours:
        path = str(Path(folder, "reply"))
        try:
            ours.bind(path)
            ours.listen()
            ours.settimeout(TIMEOUT_SECONDS)
            access.request("/stop", object, posting=msgspec.json.encode(StopRequest(when, path)))
            gateway, _ = ours.accept()
        except NoSuchEndpoint:
            return _end_older_gateway(access, when)
        except OSError as error:
            raise CommandError(f"cannot hear from the gateway at {path}: {error}") from None
    with gateway, gateway.makefile(errors="replace") as lines:
        _, descriptors, _, _ = socket.recv_fds(gateway, len(GREETING), 1)
        listener = socket.socket(fileno=descriptors[0]) if descriptors else None
        for line in lines:
            if line.strip() == SUPERSEDED:
                raise CommandError("a later `shunt stop` or `shunt restart` has taken over")
            if line.strip() == STOPPING:
                _see_restart_through(when)
            else:
                _say_waiting(printable(line, 500), when)
    return listener


@contextmanager
def naming_a_hung_gateway(access: Access) -> Iterator[None]:
    """Add to the failure, if the gateway gives no answer, the command that ends its process."""
    try:
        yield
    except NoGateway:
        raise
    except Unreachable as failure:
        processes = " ".join(map(str, _gateway_processes(access)))
        if not processes:
            raise
        raise CommandError(f"{failure}. If it hangs, `kill -9 {processes}` ends it") from None


def is_listening(access: Access) -> bool:
    """Return whether anything accepts connections at the gateway's address."""
    with suppress(OSError), socket.create_connection(access.address.from_here, TIMEOUT_SECONDS):
        return True
    return False


def wait_for_free_port(access: Access) -> None:
    """Return once nothing listens at the gateway's address."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while is_listening(access):
        if time.monotonic() > deadline:
            raise CommandError(
                f"the gateway has ended, but something still listens at {access.url}"
            )
        time.sleep(POLL_SECONDS)


def _see_restart_through(when: When) -> None:
    """Ignore Ctrl-C and a closed terminal from now on, since either would leave no gateway."""
    if when is not When.AFTER_RUNNING_TURNS:
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)


def _say_waiting(turns: str, when: When) -> None:
    """Print that the command is waiting for `turns`, unless the gateway is to stop at once."""
    if when is When.IDLE:
        print(f"waiting for {turns}; new turns are served, and --now would not wait", flush=True)
    elif when is When.AFTER_RUNNING_TURNS:
        print(f"waiting for {turns}", flush=True)


def _end_older_gateway(access: Access, when: When) -> socket.socket | None:
    """Do as `end_gateway` for a version before 0.3.0, which stops only on a signal."""
    processes = _gateway_processes(access)
    if not processes:
        raise CommandError(
            f"the gateway at {access.url} is too old to be stopped by this command, and its process"
            " was not found. Press Ctrl-C in its terminal; `shunt claude` then starts a new one"
        )
    ends = [os.pidfd_open(pid) for pid in processes]  # each is readable once its process has ended
    if when is When.IDLE:
        _wait_until_idle(access)
    _see_restart_through(when)
    for end in ends:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(end, signal.SIGTERM)
    # It closes its port at once, and then finishes its turns and saves its ledger.
    listener, stopped_at = None, time.monotonic()
    while True:
        has_ended = len(select.select(ends, [], [], 0)[0]) == len(ends)
        if listener is None and when is not When.AFTER_RUNNING_TURNS:
            with suppress(OSError):
                listener = access.address.listen()
        if has_ended or (listener and time.monotonic() > stopped_at + _SAVING_SECONDS):
            return listener
        time.sleep(0.001)


def _wait_until_idle(access: Access) -> None:
    """Poll `/status` until the gateway has no turn running."""

    def running() -> int:
        return len(access.request("/status?sessions=0", _Turns).running)

    at_first = running()
    if at_first:
        _say_waiting(counted(at_first, "turn"), When.IDLE)
    while running():
        time.sleep(POLL_SECONDS)


def _gateway_processes(access: Access) -> list[int]:
    """Return the ids of the `shunt` processes that hold the listening socket. Only Linux can say.

    Another program may hold it instead, such as `ssh` for a tunnel, and is left alone.
    """
    listener = peer.listener_at(access.address.from_here) if peer.is_possible() else None
    if listener is None:
        return []
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if _is_shunt(process) and f"socket:[{listener.inode}]" in _open_files(process):
                found.append(int(process.name))
    return found


def _is_shunt(process: Path) -> bool:
    """Return whether the process with this folder in `/proc` is running `shunt`."""
    words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
    program, *arguments = (PurePath(word).name for word in words)
    if program.lower().startswith("python"):
        return "shunt" in arguments or "shunt_trio" in arguments
    return program.startswith("shunt")


def _open_files(process: Path) -> list[str]:
    """Return the names of the files and sockets that are open in a process's `/proc` folder."""
    files = []
    for descriptor in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            files.append(str(descriptor.readlink()))
    return files
