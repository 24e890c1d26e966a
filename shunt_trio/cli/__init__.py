"""The `shunt` command. Each verb is a module with a `main`, imported only when it is used.

The other modules are what verbs share. `access` reaches a running gateway. `starting` makes sure
that there is one, by way of `systemctl` or `detached`, and `stopping` ends it.
"""

import gc
import os
import signal
import sys
import threading
from argparse import Namespace
from importlib import import_module
from types import ModuleType

from shunt_trio.cli.parser import parse
from shunt_trio.config.errors import ConfigError
from shunt_trio.prefill import THREAD_NAME
from shunt_trio.text import printable


class CommandError(Exception):
    """An error that ends a command. Its message is shown to the user, and the status is 1."""


def complain(text: str) -> None:
    """Print a warning or an error on stderr, after `shunt: ` and without control characters."""
    lines = (printable(line, 5000) for line in f"shunt: {text}".split("\n"))
    print(*lines, sep="\n", file=sys.stderr, flush=True)


def main(argv: list[str] | None = None) -> int:
    """Run the command that `argv` or else the command line names, and return its exit status."""
    _open_standard_streams()
    status = _run(parse(sys.argv[1:] if argv is None else argv))
    if any(thread.name == THREAD_NAME for thread in threading.enumerate()):
        import_module("logging").shutdown()
        os._exit(status)  # torch aborts the process if Python shuts down while it works
    return status


def _open_standard_streams() -> None:
    """Open `/dev/null` in place of any standard stream that is closed, as after `2>&-`.

    Otherwise a client's socket would get that stream's number, and be sent its text.
    """
    for name in ("stdin", "stdout", "stderr"):  # in order, since each takes the lowest free number
        if getattr(sys, name) is None:
            fd = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(fd, True)
            setattr(sys, name, os.fdopen(fd, "r+"))


def _import_verb(verb: str) -> ModuleType:
    """Import a verb's module, and keep the garbage collector away from what that creates.

    Modules live as long as the process, so searching them for garbage, as they are loaded and
    again at the exit, would only make every command slower.
    """
    gc.disable()
    try:
        return import_module(f"shunt_trio.cli.{verb}")
    finally:
        gc.freeze()
        gc.enable()


def _run(arguments: Namespace) -> int:
    """Run the verb's `main`, report any error, and return the exit status."""
    try:
        _import_verb(arguments.verb).main(arguments)
        print(end="", flush=True)
    except (CommandError, ConfigError) as error:
        complain(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `head`; Python would report it again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0
