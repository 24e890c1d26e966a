"""The log of a detached gateway: a file in the state folder that never grows past a limit."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from shunt_trio.config.folders import state_folder

MAX_BYTES = 4 << 20

_STDOUT, _STDERR = 1, 2


def log_path(environ: Mapping[str, str], port: int) -> Path:
    """Return the log's path for the gateway on this port."""
    return state_folder(environ) / f"gateway-{port}.log"


def open_log(path: Path) -> BinaryIO:
    """Open the log for appending. A new one is readable by its owner alone."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab")


def rotate_if_full(path: Path) -> None:
    """Point this process's output at a new file, if the log is full or has been deleted.

    A full log is kept under the same name plus `.1`, in place of the one before it.
    """
    current = os.fstat(_STDERR)
    if current.st_nlink and current.st_size < MAX_BYTES:
        return
    if path.exists():
        path.replace(f"{path}.1")
    with open_log(path) as fresh:
        os.dup2(fresh.fileno(), _STDOUT)
        os.dup2(fresh.fileno(), _STDERR)
