"""A network namespace with nothing but loopback. As a program, it runs its arguments in one."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
from functools import cache
from pathlib import Path

_ENTERED = "SHUNT_TESTS_NAMESPACE"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


def _namespace():
    return str(Path("/proc/self/ns/net").readlink())


def is_isolated():
    return _ENTERED in os.environ and os.environ[_ENTERED] == _namespace()


def isolated(*command):
    flags = "-n" if os.geteuid() == 0 else "-rn"
    return [shutil.which("unshare"), flags, sys.executable, "-P", __file__, *command]


@cache
def obstacle():
    if not shutil.which("unshare"):
        return "there is no `unshare` to make a network namespace with"
    trial = subprocess.run(isolated("true"), capture_output=True, text=True, env={})
    return f"no network namespace can be made: {trial.stderr.strip()}" if trial.returncode else None


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | {_ENTERED: _namespace()})
