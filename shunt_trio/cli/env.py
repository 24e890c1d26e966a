"""`shunt env`: what Claude Code must be told, for a shell or for its settings file.

No variable can tell Claude Code what a router behaves as; only a setting can. So a shell also gets
a function `claude`, which adds the settings for as long as the shell points at this gateway.
"""

import json
import os
import shlex
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress

from shunt_trio.cli import CommandError, complain
from shunt_trio.cli.access import Access, claude_command
from shunt_trio.cli.files import claude_home
from shunt_trio.cli.settings import Object, added_settings, ask_for_offer, read_own, variables
from shunt_trio.config.load import Location
from shunt_trio.config.offer import Offer


def main(arguments: Namespace) -> None:
    """Print shell code, or JSON for `settings.json`, that points Claude Code at the gateway."""
    access = Access.find(arguments)
    if access.problem:
        complain(f"warning: {access.problem}")
    if arguments.shell == "json":
        print(json.dumps(_settings(access), indent=2))
        return
    location = Location.find(arguments.config, os.environ, arguments.bind)
    lines = _for_fish if arguments.shell == "fish" else _for_sh
    print(*lines(access, [*claude_command(location), "--plain", "--"]), sep="\n")


def _settings(access: Access) -> Object:
    """Return what to add to the user's own `settings.json`. No project's settings count."""
    offer = Offer.of(access.config, None)
    if access.problem:  # only a running gateway still knows the routers
        with suppress(CommandError):
            offer = ask_for_offer(access, None)
    return added_settings(access, offer, [read_own(claude_home() / "settings.json")])


def _for_sh(access: Access, command: list[str]) -> Iterator[str]:
    """Yield the lines for a POSIX shell: the variables, and a `claude` that runs `command`."""
    for name, value in variables(access, os.environ).items():
        yield f"export {name}={shlex.quote(value)};"
    yield f'shunt_claude() {{ if [ "${{ANTHROPIC_BASE_URL-}}" = {shlex.quote(access.url)} ];'
    yield f'  then {shlex.join(command)} "$@";'
    yield '  else command claude "$@"; fi; };'
    # The user's own alias or function stays. Without `eval`, an alias would be a syntax error.
    yield """case $(command -v claude) in /*) eval 'claude() { shunt_claude "$@"; }';; esac;"""


def _for_fish(access: Access, command: list[str]) -> Iterator[str]:
    """Yield the same as `_for_sh`, in the syntax of fish."""

    def quote(text: str) -> str:
        return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"

    for name, value in variables(access, os.environ).items():
        yield f"set -gx {name} {quote(value)};"
    yield f'function shunt_claude; if test "$ANTHROPIC_BASE_URL" = {quote(access.url)};'
    yield f"  {' '.join(map(quote, command))} $argv;"
    yield "  else; command claude $argv; end; end;"
    yield "if not functions -q claude; function claude; shunt_claude $argv; end; end;"
