"""`shunt claude`"""

import os
import shutil
from argparse import Namespace
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from shunt_trio.cli import Failure, complain, settings_file
from shunt_trio.cli.access import Access, StrangersListener
from shunt_trio.cli.files import claude_home
from shunt_trio.cli.programs import become, users_environment
from shunt_trio.cli.settings import (
    WITHOUT_GATEWAY,
    Object,
    OwnSettings,
    added_settings,
    ask_for_offer,
    is_set,
    read_own,
    variables,
)
from shunt_trio.cli.starting import start_if_absent
from shunt_trio.config.offer import Offer

# Claude Code knows these commands only as its first argument. After an option they are a prompt.
_FIRST_WORD_COMMANDS = ("attach", "kill", "logs", "respawn", "rm", "stop")
_RESUMING = ("-c", "--continue", "-r", "--resume", "--from-pr")
# While one of these is set, Claude Code does not give a resumed session its model back.
_ALIAS_VARIABLES = [
    f"ANTHROPIC_DEFAULT_{name}_MODEL" for name in ("FABLE", "OPUS", "SONNET", "HAIKU")
]


def main(arguments: Namespace) -> None:
    program = shutil.which("claude")
    if program is None:
        raise Failure("`claude` is not on PATH; install Claude Code first")
    access = Access.find(arguments)
    args: list[str] = arguments.args
    if not args or args[0] not in _FIRST_WORD_COMMANDS:
        path = settings_file.save(_settings(access, args, is_plain=arguments.plain))
        args = _with_option(args, "--settings", str(path))
    become(program, args, users_environment() | variables(access, os.environ))


def _settings(access: Access, args: list[str], *, is_plain: bool) -> Object:
    given, strongest = settings_file.read_given(_option(args, "--settings") or "{}")
    own = [strongest, *_read_files(args)]
    model = _option(args, "--model")
    if model is None and is_plain:
        usual = (os.environ.get("ANTHROPIC_MODEL"), *(each.model for each in own))
        model = next(filter(None, usual), None)
    offer = _ask(access, model, is_plain=is_plain)
    ours = added_settings(access, offer, own)

    if model is None and offer.routers and not is_plain:
        # As a setting it is the model of new sessions only. `--model` would move resumed ones too.
        ours["model"] = offer.routers[0].model
        if is_set("ANTHROPIC_MODEL", own):  # which would beat the setting
            ours = settings_file.merged(ours, {"env": {"ANTHROPIC_MODEL": ""}})
        _warn_if_model_is_not_restored(args, own, offer.routers[0].model)

    # A user whose settings name another address may have a key there that is not for this one.
    for name, value in variables(access, os.environ).items():
        theirs = next((each.env[name] for each in own if name in each.env), value)
        if str(theirs) != value and isinstance(env := ours["env"], dict):
            complain(f"warning: Claude Code's settings give {name} another value, which wins")
            del env[name]
    return settings_file.merged(given, ours)


def _ask(access: Access, model: str | None, *, is_plain: bool) -> Offer:
    try:
        start_if_absent(access)
        offer = ask_for_offer(access, model)
    except StrangersListener:
        raise
    except Failure as failure:
        is_exported = os.environ.get("ANTHROPIC_BASE_URL") == access.url
        first = "unset ANTHROPIC_BASE_URL and " * is_exported
        why = f"{failure}. To go on with your last session without it, {first}run"
        why += f" `{WITHOUT_GATEWAY}`"
        if not is_plain:
            raise Failure(why) from None
        complain(f"warning: {why}")
        return Offer.of(access.config, model)
    if access.problem:
        complain(f"warning: the gateway keeps its last good config. {access.problem}")
    return offer


def _warn_if_model_is_not_restored(args: list[str], own: list[OwnSettings], router: str) -> None:
    variable = next((name for name in _ALIAS_VARIABLES if is_set(name, own)), None)
    if variable and any(_option(args, name) is not None for name in _RESUMING):
        complain(
            f"warning: with {variable} set, Claude Code does not restore a session's model."
            f" This one goes on with {router}, unless you pass --model"
        )


def _read_files(args: list[str]) -> Iterator[OwnSettings]:
    """Those that Claude Code will read, the strongest first."""
    files = {
        "local": Path(".claude/settings.local.json"),
        "project": Path(".claude/settings.json"),
        "user": claude_home() / "settings.json",
    }
    sources = "" if "--restricted" in args else _option(args, "--setting-sources")
    for source, path in files.items():
        if sources is None or source in sources:
            # Claude Code takes no picker from a project, so we must not hand it one.
            own = read_own(path)
            yield own if source == "user" else replace(own, model_picker=None)


def _place(args: list[str], name: str) -> int | None:
    """Where an option is last given, as that is the one that counts."""
    options = enumerate(takewhile("--".__ne__, args))
    return max((at for at, arg in options if arg.partition("=")[0] == name), default=None)


def _option(args: list[str], name: str) -> str | None:
    at = _place(args, name)
    if at is None:
        return None
    return "".join(args[at + 1 : at + 2]) if args[at] == name else args[at].partition("=")[2]


def _with_option(args: list[str], name: str, value: str) -> list[str]:
    """In the place of the user's own, since that may be what ends a list such as `--tools a b`."""
    at = _place(args, name)
    if at is None:
        return [name, value, *args]
    return [*args[:at], name, value, *args[at + (2 if args[at] == name else 1) :]]
