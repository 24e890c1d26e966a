"""Running other programs, such as Claude Code or `journalctl`."""

import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from shunt_trio.cli import CommandError


def users_environment() -> dict[str, str]:
    """Return the environment as the user's shell gave it.

    The single binary's launcher adds variables of its own, which would break other programs.
    """
    environ = dict(os.environ)
    if not getattr(sys, "frozen", False):
        return environ
    environ.pop("LD_LIBRARY_PATH", None)
    if "LD_LIBRARY_PATH_ORIG" in environ:
        environ["LD_LIBRARY_PATH"] = environ.pop("LD_LIBRARY_PATH_ORIG")
    return {name: value for name, value in environ.items() if not name.startswith("_PYI_")}


def become(program: str, args: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
    """Replace this process with `program`, which is a path or a name on PATH."""
    path = shutil.which(program) or program
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execve(path, [path, *args], environ)
    except OSError as error:
        raise CommandError(f"cannot run {program}: {error.strerror}") from None
