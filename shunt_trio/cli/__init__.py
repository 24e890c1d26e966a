"""The `shunt` command. Each verb is a module with a `main`, imported only when it is used."""

import sys
from importlib import import_module

from shunt_trio.cli.parser import parse
from shunt_trio.config.errors import ConfigError


class Failure(Exception):
    """One clear line for the user, and exit status 1."""


def main(argv: list[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        import_module(f"shunt_trio.cli.{arguments.verb}").main(arguments)
    except (Failure, ConfigError) as error:
        print(f"shunt: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
