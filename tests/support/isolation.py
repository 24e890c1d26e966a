"""Runs a function in a network namespace that has nothing but loopback.

The function runs in a forked copy of this process, so nothing has to be imported again.
"""

import ctypes
import fcntl
import multiprocessing
import os
import socket
import struct
import sys
from functools import cache
from pathlib import Path

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1

_has_entered = False


def is_isolated():
    """Return whether this process is a copy that `call_isolated` made."""
    return _has_entered


def call_isolated(function):
    """Call `function` in a new namespace, and return its result, which must be fit for pickle.

    Raises OSError, without calling it, if no namespace can be made.
    """
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def enter_and_call():
        try:
            _enter()
        except OSError as error:
            sender.send(error)
        else:
            sender.send(function())

    child = context.Process(target=enter_and_call)
    with receiver:
        with sender:  # closed here, so that a child that dies ends the wait with an EOFError
            child.start()
        result = receiver.recv()
    child.join()
    if isinstance(result, OSError):
        raise result
    return result


@cache
def obstacle():
    """Return why no namespace can be made on this machine, or None if one can."""
    if sys.platform != "linux":
        return "only Linux has network namespaces"
    try:
        call_isolated(is_isolated)
    except OSError as error:
        return f"no network namespace can be made: {error}"
    return None


def join(pid):
    """Move this process into the namespace of the isolated process with this id."""
    for kind in ["net"] if os.geteuid() == 0 else ["user", "net"]:
        with Path(f"/proc/{pid}/ns/{kind}").open() as namespace:
            _call("setns", namespace.fileno(), 0)


def _enter():
    """Move this process into a new network namespace, and bring up loopback there."""
    global _has_entered
    user, group = os.geteuid(), os.getegid()
    if user != 0:  # only root may make one, so become the root of a user namespace first
        _call("unshare", _CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    _call("unshare", _CLONE_NEWNET)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    _has_entered = True


def _call(name, *arguments):
    """Make one of the system calls that `os` has only from Python 3.12."""
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
