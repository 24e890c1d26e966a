"""`shunt claude`: starts Claude Code through the gateway, and the gateway first if need be."""

import os
import shutil
from argparse import Namespace
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from shunt_trio.cli import CommandError, complain, detached, no_router, settings_file
from shunt_trio.cli.access import Access, StrangersListener
from shunt_trio.cli.files import claude_home
from shunt_trio.cli.programs import become, users_environment
from shunt_trio.cli.settings import (
    BASE_URL,
    WITHOUT_GATEWAY,
    Object,
    OwnSettings,
    added_settings,
    ask_for_offer,
    client_environment,
    is_set,
    read_own,
    variables,
    without_gateway,
)
from shunt_trio.cli.starting import start_if_absent
from shunt_trio.config.offer import Offer

# Claude Code knows these commands only as its first argument. After an option they are a prompt.
_FIRST_WORD_COMMANDS = ("attach", "daemon", "kill", "logs", "respawn", "rm", "stop")
# Remote Control works only with Anthropic's own address. These are the names of its command.
_REMOTE_COMMANDS = ("remote-control", "rc", "remote", "sync", "bridge")
_REMOTE_OPTIONS = ("--remote-control", "--rc")
_RESUMING = ("-c", "--continue", "-r", "--resume", "--from-pr")
# While one of these is set, Claude Code does not give a resumed session its model back.
_ALIAS_VARIABLES = [
    f"ANTHROPIC_DEFAULT_{name}_MODEL" for name in ("FABLE", "OPUS", "SONNET", "HAIKU")
]


def main(arguments: Namespace) -> None:
    """Replace this process with Claude Code, pointed at a gateway that is running."""
    program = shutil.which("claude")
    if program is None:
        raise CommandError("`claude` is not on PATH; install Claude Code first")
    access = Access.find(arguments)
    args: list[str] = arguments.args
    directly = without_gateway(access, users_environment())
    through_gateway = users_environment() | variables(access, os.environ)
    through_gateway |= detached.note_of_network()

    if args and args[0] in _REMOTE_COMMANDS:
        complain("Remote Control cannot work through a gateway, so this runs without shunt")
        become(program, args, directly)
    if args and args[0] in _FIRST_WORD_COMMANDS:
        _refuse_stranger(access)
        become(program, args, through_gateway)
    if any(_option(args, name) is not None for name in _REMOTE_OPTIONS):
        complain("warning: Remote Control cannot work through a gateway; it needs plain `claude`")

    given, strongest = settings_file.read_given(_option(args, "--settings") or "{}")
    own = {"--settings": strongest, **_read_files(args)}
    source = _source_of_other_address(access, own)
    if source and arguments.plain:
        complain(f"warning: {source} gives another {BASE_URL}, so this runs without shunt")
        become(program, args, directly)
    if source:
        # The user may keep a key for that address there too, so it is not simply overridden.
        raise CommandError(
            f"{source} points Claude Code at another address than the gateway's. Remove {BASE_URL}"
            f" from its `env`. To keep using that address, name it as an upstream in"
            f" {access.location.path}"
        )
    ours = _settings(access, args, list(own.values()), is_plain=arguments.plain)
    path = settings_file.save(settings_file.merged(given, ours))
    become(program, _with_option(args, "--settings", str(path)), through_gateway)


def _refuse_stranger(access: Access) -> None:
    """Raise if another user listens at the gateway's address. No gateway need be running."""
    try:
        access.greet()
    except StrangersListener:
        raise
    except CommandError:
        return


def _source_of_other_address(access: Access, own: dict[str, OwnSettings]) -> str | None:
    """Return the name of the settings that would send Claude Code past the gateway, if any do."""
    for source, settings in own.items():
        url = settings.variables().get(BASE_URL)
        if url is not None:
            return source if url and not access.is_at(url) else None
    return None


def _settings(access: Access, args: list[str], own: list[OwnSettings], *, is_plain: bool) -> Object:
    """Return the settings that shunt adds for this start of the client."""
    model = _option(args, "--model")
    is_resumed = model is None and any(_option(args, name) is not None for name in _RESUMING)
    if model is None and is_plain:
        usual = (client_environment(own).get("ANTHROPIC_MODEL"), *(each.model for each in own))
        model = next(filter(None, usual), None)
    offer = _ask(access, model, is_plain=is_plain)
    if not is_plain:
        no_router.point_out(access.location, offer, model)
    ours = added_settings(access, offer, own, is_resumed=is_resumed)

    if model is None and offer.routers and not is_plain:
        # As a setting it is the model of new sessions only. `--model` would move resumed ones too.
        ours["model"] = offer.routers[0].model
        if is_set("ANTHROPIC_MODEL", own):  # which would beat the setting
            ours = settings_file.merged(ours, {"env": {"ANTHROPIC_MODEL": ""}})
        if is_resumed:
            _warn_if_model_is_not_restored(own, offer.routers[0].model)
    return ours


def _ask(access: Access, model: str | None, *, is_plain: bool) -> Offer:
    """Return what the gateway offers, starting one if need be. `--plain` can do without."""
    try:
        start_if_absent(access)
        offer = ask_for_offer(access, model)
    except StrangersListener:
        raise
    except CommandError as failure:
        is_exported = os.environ.get(BASE_URL) == access.url
        first = "unset ANTHROPIC_BASE_URL and " if is_exported else ""
        stop = "" if str(failure).endswith("?") else "."
        why = f"{failure}{stop} To go on with your last session without it, {first}run"
        why += f" `{WITHOUT_GATEWAY}`"
        if not is_plain:
            raise CommandError(why) from None
        complain(f"warning: {why}")
        return Offer.of(access.config, model)
    if access.problem:
        complain(f"warning: the gateway keeps its last good config. {access.problem}")
    return offer


def _warn_if_model_is_not_restored(own: list[OwnSettings], router: str) -> None:
    """Warn if a variable is set that makes a resumed session use `router`, not its old model."""
    variable = next((name for name in _ALIAS_VARIABLES if is_set(name, own)), None)
    if variable:
        complain(
            f"warning: with {variable} set, Claude Code does not restore a session's model."
            f" This one goes on with {router}, unless you pass --model"
        )


def _read_files(args: list[str]) -> dict[str, OwnSettings]:
    """Return the settings files that Claude Code will read, by their paths, the strongest first."""
    files = {
        "local": Path(".claude/settings.local.json"),
        "project": Path(".claude/settings.json"),
        "user": claude_home() / "settings.json",
    }
    sources = "" if "--restricted" in args else _option(args, "--setting-sources")
    found = {}
    for source, path in files.items():
        if sources is None or source in sources:
            # Claude Code takes no picker from a project, so we must not hand it one.
            own = read_own(path)
            found[str(path)] = own if source == "user" else replace(own, model_picker=None)
    return found


def _place(args: list[str], name: str) -> int | None:
    """Return the index of the last use of an option in `args`, which is the one that counts."""
    options = enumerate(takewhile("--".__ne__, args))
    return max((at for at, arg in options if arg.partition("=")[0] == name), default=None)


def _option(args: list[str], name: str) -> str | None:
    """Return the value of an option, given as `--name x` or `--name=x`, or None if it is absent."""
    at = _place(args, name)
    if at is None:
        return None
    return "".join(args[at + 1 : at + 2]) if args[at] == name else args[at].partition("=")[2]


def _with_option(args: list[str], name: str, value: str) -> list[str]:
    """Return `args` with an option set to `value`.

    It takes the place of the user's own, since that may be what ends a list such as `--tools a b`.
    """
    at = _place(args, name)
    if at is None:
        return [name, value, *args]
    return [*args[:at], name, value, *args[at + (2 if args[at] == name else 1) :]]
