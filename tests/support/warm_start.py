"""Starts `shunt` commands by forking a process that has already imported the product.

Imports are nearly all of a command's start-up, and the tests start hundreds. A forked command is
still a process of its own that runs the real `main`, with the test's arguments, environment, folder
and network namespace. Any other way of running it starts a new Python as usual: the binary, an
install, a shell line, systemd, a detached gateway, and everything outside pytest.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import trio

from tests.support import isolation, warm_parent

SCRIPT = str(Path(sys.executable).with_name("shunt"))

_control = None  # the socket to the parent process, while there is one


class ForkedProcess:
    """A forked command, with the part of `trio.Process` that the tests use."""

    def __init__(self, pid, channel, stdout, stderr):
        self.pid, self.stdout, self.stderr = pid, stdout, stderr
        self.returncode = None
        self._channel = channel
        self._waiting = trio.Lock()

    async def wait(self):
        """Wait for the process to end, and return its exit status."""
        async with self._waiting:
            if self.returncode is None:
                self.returncode = await _receive_number(self._channel)
                self._channel.close()
        return self.returncode

    def send_signal(self, number):
        """Send the signal, unless the process has ended."""
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        """Send SIGTERM."""
        self.send_signal(signal.SIGTERM)

    def kill(self):
        """Send SIGKILL."""
        self.send_signal(signal.SIGKILL)


@contextmanager
def enabled(env):
    """Keep a process to fork from, which has these variables, for the length of the block."""
    global _control
    control, theirs = socket.socketpair()
    with theirs:
        parent = subprocess.Popen(
            [sys.executable, "-m", warm_parent.__name__],
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            cwd=Path(__file__).parents[2],
            env=env,
        )
    with parent, control:
        _control = control
        try:
            yield
        finally:
            _control = None


async def open_process(command, *, cwd, env, stderr=subprocess.PIPE):
    """Start a command with no input and a pipe for its output, by forking if that is the same.

    `stderr` is `subprocess.PIPE` or `subprocess.STDOUT`.
    """
    needs_new_python = any(name.startswith("PYTHON") for name in env)
    if _control is None or command[0] != SCRIPT or needs_new_python:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
        return await trio.lowlevel.open_process(command, cwd=cwd, env=env, **streams)
    output, their_output = _pipe()
    errors, their_errors = _pipe() if stderr == subprocess.PIPE else (None, os.dup(their_output))
    channel, their_channel = trio.socket.socketpair()
    theirs = [their_channel.detach(), their_output, their_errors]
    socket.send_fds(_control, [b"."], theirs)
    for descriptor in theirs:
        os.close(descriptor)
    namespace = os.getpid() if isolation.is_isolated() else None
    request = json.dumps([command, cwd, env, namespace], default=str)
    with trio.CancelScope(shield=True):  # or nobody would know of the process, to end it
        await trio.SocketStream(channel).send_all(request.encode() + b"\n")
        pid = await _receive_number(channel)
    return ForkedProcess(pid, channel, output, errors)


async def run_process(command, *, cwd, env):
    """Run a command as `open_process` starts it, and return its status and all that it printed."""
    process = await open_process(command, cwd=cwd, env=env)
    output, errors = bytearray(), bytearray()
    try:
        async with process.stdout, process.stderr, trio.open_nursery() as nursery:
            nursery.start_soon(_read_into, output, process.stdout)
            nursery.start_soon(_read_into, errors, process.stderr)
            await process.wait()
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
    return subprocess.CompletedProcess(command, process.returncode, bytes(output), bytes(errors))


def _pipe():
    reader, writer = os.pipe()
    return trio.lowlevel.FdStream(reader), writer


async def _read_into(buffer, stream):
    async for data in stream:
        buffer += data


async def _receive_number(channel):
    data = await channel.recv(warm_parent.NUMBER_BYTES)
    assert data, "the process that commands are forked from has ended"
    return int.from_bytes(data, signed=True)
