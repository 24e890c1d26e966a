"""The `shunt` command. Each verb is a module with a `main`, imported only when it is used."""

import os
import signal
import sys
from importlib import import_module

from shunt_trio.cli.parser import parse
from shunt_trio.config.errors import ConfigError
from shunt_trio.text import printable


class Failure(Exception):
    """One clear line for the user, and exit status 1."""


def complain(text: str) -> None:
    lines = (printable(line, 5000) for line in f"shunt: {text}".split("\n"))
    print(*lines, sep="\n", file=sys.stderr, flush=True)


def main(argv: list[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        import_module(f"shunt_trio.cli.{arguments.verb}").main(arguments)
        print(end="", flush=True)
    except (Failure, ConfigError) as error:
        complain(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `head`; Python would report it again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0
