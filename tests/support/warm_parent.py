"""The process that `warm_start` forks `shunt` commands from.

Its standard input is a socket, on which it gets three descriptors for each command: a channel, and
the command's standard output and standard error. The test writes its request to the channel, and
reads from it the command's process id, and later its exit status.
"""

import gc
import importlib
import json
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.support import isolation

NUMBER_BYTES = 4


def _fork_for_each_request():
    """Return a request's descriptors in each new child. The parent exits when the tests end."""
    with socket.socket(fileno=os.dup(0)) as control:
        while True:
            _, descriptors, _, _ = socket.recv_fds(control, 1, 3)
            _reap_children()
            if not descriptors:
                sys.exit()
            importlib.import_module("shunt_trio.cli.run")  # only the first time takes long
            gc.freeze()
            if os.fork() == 0:
                return descriptors
            for descriptor in descriptors:
                os.close(descriptor)


def _reap_children():
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG) != (0, 0):
            pass


def _fork_and_watch(channel, outputs):
    """Return in a new child. The parent reports that child's id and exit status, and exits."""
    pid = os.fork()
    if pid == 0:
        return
    for output in outputs:
        os.close(output)
    channel.sendall(pid.to_bytes(NUMBER_BYTES))
    _, status = os.waitpid(pid, 0)
    channel.sendall(os.waitstatus_to_exitcode(status).to_bytes(NUMBER_BYTES, signed=True))
    os._exit(0)


def _main():
    descriptor, *outputs = _fork_for_each_request()
    with socket.socket(fileno=descriptor) as channel, channel.makefile() as lines:
        channel.setblocking(True)
        sys.argv, cwd, env, namespace = json.loads(lines.readline())
        _fork_and_watch(channel, outputs)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
    for number, output in enumerate(outputs, start=1):
        os.dup2(output, number)
        os.close(output)
    if namespace:
        isolation.join(namespace)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    importlib.import_module("shunt_trio.__main__")


if __name__ == "__main__":
    _main()
