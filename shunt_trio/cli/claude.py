"""`shunt claude`"""

import json
import os
import shutil
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import msgspec
from msgspec import Struct

from shunt_trio.cli import Failure, complain
from shunt_trio.cli.access import Access
from shunt_trio.cli.env import status_line, variables
from shunt_trio.cli.files import claude_home
from shunt_trio.config.errors import ConfigError
from shunt_trio.config.routers import public_id
from shunt_trio.config.secrets import read_text

# What Claude Code 2.1.358 asks for when an id holds one of these. Any other id gets `high`.
DEFAULT_EFFORTS = {
    "claude-opus-4-7": "xhigh",
    "claude-haiku-5-5": "medium",
    "claude-sonnet-5-5": "medium",
    "claude-sonnet-5-6": "medium",
    "claude-opus-5-5": "medium",
    "claude-opus-5-6": "medium",
}


class _Router(Struct):
    model: str
    targets: list[str]  # the capable one first


class _Routes(Struct):
    data: list[object]
    routers: list[_Router] = []


class _ModelSettings(Struct, rename="camel"):
    effort_level: str | None = None


class _Settings(_ModelSettings, rename="camel"):
    """What matters here of one of Claude Code's settings files."""

    model_settings: dict[str, _ModelSettings] = {}
    status_line: object = None
    env: dict[str, object] = {}

    def effort_for(self, model: str) -> str | None:
        return self.model_settings.get(model, _ModelSettings()).effort_level


def main(arguments: Namespace) -> None:
    program = shutil.which("claude")
    if program is None:
        raise Failure("`claude` is not on PATH; install Claude Code first")
    access = Access.find(arguments)
    routers = access.get("/routes", _Routes).routers
    if access.problem:
        complain(f"warning: the gateway keeps its last good config. {access.problem}")
    args: list[str] = arguments.args
    settings = list(_read_settings(args))
    wanted = variables(access, os.environ)
    for name, value in wanted.items():
        if any(str(each.env.get(name, value)) != value for each in settings):
            complain(f"warning: Claude Code's settings give {name} another value, which wins")
    added = list(_model_options(args, settings, routers, access))
    if _option(args, "--settings") is None and not any(each.status_line for each in settings):
        added += ["--settings", json.dumps({"statusLine": status_line(access)})]
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execve(program, [program, *added, *args], _users_environment() | wanted)
    except OSError as error:
        raise Failure(f"cannot run {program}: {error.strerror}") from None


def _model_options(
    args: list[str], settings: list[_Settings], routers: list[_Router], access: Access
) -> Iterator[str]:
    model = _option(args, "--model")
    if model is None and routers:
        model = routers[0].model
        yield from ("--model", model)
    router = next((each for each in routers if each.model == public_id(model or "")), None)
    if not router or not router.targets or _has_chosen_effort(args, settings, router.model):
        return
    capable = access.config.chain(router.targets[0])[0].model
    efforts = [each.effort_for(capable) for each in settings]
    efforts += [level for known, level in DEFAULT_EFFORTS.items() if known in capable]
    if effort := next(filter(None, efforts), None):
        yield from ("--effort", effort)


def _has_chosen_effort(args: list[str], settings: list[_Settings], model: str) -> bool:
    """`--effort` would beat the settings. It does not beat CLAUDE_CODE_EFFORT_LEVEL."""
    in_settings = any(each.effort_level or each.effort_for(model) for each in settings)
    return in_settings or _option(args, "--effort") is not None


def _option(args: list[str], name: str) -> str | None:
    """Its last value, as that is the one that counts."""
    options = list(takewhile("--".__ne__, args))
    value = None
    for arg, following in zip(options, [*options[1:], ""], strict=False):
        if arg.partition("=")[0] == name:
            value = following if arg == name else arg.partition("=")[2]
    return value


def _read_settings(args: list[str]) -> Iterator[_Settings]:
    """The strongest first. Claude Code will say so itself if one cannot be read."""
    given = _option(args, "--settings") or ""
    files = (
        ".claude/settings.local.json",
        ".claude/settings.json",
        claude_home() / "settings.json",
    )
    for source in map(str, (given, *files)):
        with suppress(ConfigError, msgspec.DecodeError, RecursionError, UnicodeError):
            text = source if source.lstrip().startswith("{") else read_text(Path(source))
            yield msgspec.json.decode(text, type=_Settings)


def _users_environment() -> dict[str, str]:
    """Less what the single binary's launcher put there, which would break other programs."""
    environ = dict(os.environ)
    if not getattr(sys, "frozen", False):
        return environ
    environ.pop("LD_LIBRARY_PATH", None)
    if (original := environ.pop("LD_LIBRARY_PATH_ORIG", None)) is not None:
        environ["LD_LIBRARY_PATH"] = original
    return {name: value for name, value in environ.items() if not name.startswith("_PYI_")}
