"""Writes shunt.1 from the argument parser and shunt.toml.5 from the config schema.

Usage: manual.py FOLDER
"""

import inspect
import json
import re
import sys
from argparse import Action, ArgumentParser, _HelpAction, _SubParsersAction
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args, get_origin

from msgspec import NODEFAULT
from msgspec.structs import FieldInfo

from shunt_trio import __version__
from shunt_trio.cli.parser import build_parser
from shunt_trio.config.dialects import DIALECTS, PRESETS
from shunt_trio.config.load import BUILT_IN
from shunt_trio.config.routers import Bounded
from shunt_trio.config.schema import File
from shunt_trio.config.tables import Table, describe, keys_of, tag, unwrap

ENVIRONMENT = {
    "SHUNT_CONFIG": "The config file, unless `--config` names one.",
    "XDG_CONFIG_HOME, XDG_STATE_HOME, XDG_CACHE_HOME": "The folders to use in place of ~/.config,"
    " ~/.local/state and ~/.cache.",
    "HTTPS_PROXY, HTTP_PROXY, NO_PROXY": "The proxy for upstreams that are not on loopback.",
    "ALL_PROXY": "The proxy to use if HTTPS_PROXY or HTTP_PROXY is not set. It must be an http or"
    " https URL.",
    "NODE_EXTRA_CA_CERTS": "Certificates to trust as well as the system's.",
    "SSL_CERT_FILE": "Certificates to trust in place of the system's.",
    "CLAUDE_CONFIG_DIR": "Where Claude Code keeps transcripts and settings, if not ~/.claude.",
    "NO_COLOR": "If not empty, `shunt status` uses no colour.",
}
FILES = {
    "~/.config/shunt/shunt.toml": "The config. Without it, a built-in one applies.",
    "~/.config/shunt/shunt.env": "Keys and tokens, as NAME=value lines, beside the config. The"
    " gateway reads it at each load. A variable in the gateway's environment overrides it.",
    "~/.local/state/shunt/ledger.sqlite": "The record of what each turn cost. It holds no text of a"
    " conversation.",
    "~/.local/state/shunt/chatgpt-plan/NAME.json": "A login from `shunt login`, with its tokens.",
    "~/.local/state/shunt/project-pins.json": "The tiers set with `shunt pin --project`.",
    "~/.local/state/shunt/gateway-PORT.log": "The log of a gateway that runs in the background"
    " without systemd. A full log gets `.1` added to its name, in place of the one before.",
    "~/.local/state/shunt/unpacked-PORT": "The single binary's own files, for such a gateway.",
    "~/.local/state/shunt/owner-secret": "What tells the gateway's owner from other users, where"
    " the system cannot, as on macOS.",
    "~/.cache/shunt": "The settings that `shunt claude` hands to Claude Code.",
    "~/.config/systemd/user/shunt.service, shunt.socket": "The systemd units that"
    " `shunt service install` writes.",
}
SIGNALS = {
    "SIGHUP": "Reload the config. A broken one is refused. Saving the file does the same: the next"
    " request waits up to 0.5 s for the new config, and an idle gateway notices within 2 s. That"
    " can take 8 s if the folder is new, or if a link or a folder further up was replaced.",
    "SIGTERM, SIGINT": "Let running requests finish, and then exit with 0. One that takes longer"
    " than `shutdown_timeout_seconds` gets an error. Another signal, a second or more later, exits"
    " at once with 143 or 130. It waits only for the renewal of a ChatGPT login, for up to 10 s.",
}
EXIT_STATUS = {
    "0": "Success.",
    "1": "A bad config, an address in use, a file that cannot be written, a failed login, or no"
    " gateway.",
    "2": "Bad usage.",
}
REFERENCES = {
    "${NAME}": "The variable's value, from the environment or from shunt.env.",
    "${file:/path}": "The file's text, trimmed. It must be the whole string.",
    "$${": "The characters `${`.",
}
CONFIG = (
    "The config is a TOML file, by default ~/.config/shunt/shunt.toml. It replaces"
    " the built-in config completely, so start from the one that `shunt init` writes,"
    " and test it with `shunt check`. When you save it, the next turn uses it. If it"
    " has an error, such as an unknown key, the gateway keeps the last good config."
    " This page gives each key with its default value. Any string may hold these"
    " references:"
)

_GLYPHS = {"\\": r"\e", "-": r"\-", "'": r"\(aq", '"': r"\(dq", "~": r"\(ti", "^": r"\(ha"}


def roff(text: str) -> str:
    """One line of text, with `code` in bold."""
    escaped = "".join(
        _GLYPHS.get(char, char) if char.isascii() else rf"\[u{ord(char):04X}]" for char in text
    )
    return r"\&" * text.startswith(".") + re.sub("`(.*?)`", r"\\fB\1\\fR", escaped)


def sentence(text: str) -> str:
    text = " ".join(text.split())
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."


def item(term: str, text: str) -> Iterator[str]:
    yield from (".TP", term, roff(text))


def items(entries: dict[str, str]) -> Iterator[str]:
    for term, text in entries.items():
        yield from item(roff(f"`{term}`"), text)


def page(name: str, section: int, summary: str, body: Iterable[str], see_also: str) -> str:
    lines = [
        r".\" Generated by `make man`. Edit the argument parser or the config schema instead.",
        f'.TH {name.upper()} {section} "" "shunt-trio {__version__}"',
        ".nh",
        ".nr HY 0",
        ".ds AD l",
        ".ad l",
        ".SH NAME",
        rf"{name} \- {summary}",
        *body,
        ".SH SEE ALSO",
        f".BR {see_also}",
    ]
    return "\n".join(lines) + "\n"


def command_page() -> Iterator[str]:
    parser = build_parser()
    [verbs] = [action for action in parser._actions if isinstance(action, _SubParsersAction)]
    shared = [action for action in parser._actions if action is not verbs]
    yield ".SH SYNOPSIS"
    for name, verb in verbs.choices.items():
        yield from (f'.SY "shunt {name}"', *map(synopsis, arguments(verb)), ".YS")
    yield from (".SH DESCRIPTION", roff(parser.description or ""), ".SH OPTIONS")
    yield from explain(shared)
    yield ".SH COMMANDS"
    explained = {action.dest for action in shared}
    for name, verb in verbs.choices.items():
        yield from (f".SS shunt {name}", roff(verb.description))
        yield from explain(action for action in arguments(verb) if action.dest not in explained)
    sections = {
        "ENVIRONMENT": ENVIRONMENT,
        "FILES": FILES,
        "SIGNALS": SIGNALS,
        "EXIT STATUS": EXIT_STATUS,
    }
    for title, entries in sections.items():
        yield from (f".SH {title}", *items(entries))


def arguments(verb: ArgumentParser) -> list[Action]:
    return [action for action in verb._actions if not isinstance(action, _HelpAction)]


def spelling(action: Action) -> str:
    words = [", ".join(roff(f"`{option}`") for option in action.option_strings)]
    if action.choices:
        words.append("|".join(roff(f"`{choice}`") for choice in action.choices))
    elif action.nargs != 0:
        words.append(
            rf"\fI{action.metavar or action.dest.upper()}\fR" + "..." * (action.nargs == "*")
        )
    return r"\ ".join(filter(None, words))


def synopsis(action: Action) -> str:
    is_optional = action.option_strings or action.nargs in ("*", "?")
    return f"[{spelling(action)}]" if is_optional else spelling(action)


def explain(actions: Iterable[Action]) -> Iterator[str]:
    for action in actions:
        yield from item(spelling(action), sentence(action.help or ""))


def config_page() -> Iterator[str]:
    yield from (".SH DESCRIPTION", roff(CONFIG), *items(REFERENCES), ".SH TABLES")
    yield from section(File, "", "The top level", {})
    yield from (".SH BOUNDS", roff(sentence(inspect.getdoc(Bounded) or "")))
    for key, field in keys_of(Bounded).items():
        yield from entry(Bounded, key, field)
    yield from (".SH PRESETS", roff("The values of `provider` in `[[upstreams]]`."))
    for name, preset in PRESETS.items():
        auth = f"the key in `{preset.env}`" if preset.env else f"auth `{preset.mode}`"
        yield from items({name: f"Kind `{preset.kind}` at {preset.base_url}, with {auth}."})
    yield from (".SH DIALECTS", roff("The values of `dialect`, and the hosts that suggest each."))
    for name, dialect in DIALECTS.items():
        yield from items({name: f"{', '.join(dialect.hosts) or 'None'}."})
    example = [line for line in BUILT_IN.read_text("utf-8").split("\n") if not line.startswith("#")]
    yield from (".SH EXAMPLE", "The built-in config:", ".PP", ".EX")
    yield from (*map(roff, "\n".join(example).strip().split("\n")), ".EE")


def section(
    table: type[Table], path: str, title: str, seen: dict[Any, str], parent: str = ""
) -> Iterator[str]:
    """A table's keys, then the tables below it. One that was seen before is only referred to."""
    tags = [f'{key} = "{value}"' for key in ("type", "mode") if (value := only_value(table, key))]
    title = ", ".join([title, *tags])
    yield f'.SS "{roff(title)}"'
    if table in seen:
        yield roff(f"It has the same keys as {seen[table]}.")
        return
    seen[table] = f"`{title}`" + (f" under `{parent}`" if "=" in parent else "")
    if table is not File:
        yield roff(sentence(inspect.getdoc(table) or ""))
    below, has_bounds = [], issubclass(table, Bounded)
    for key, field in keys_of(table).items():
        if tables := list(nested(field.type, f"{path}.{key}".lstrip("."))):
            below += tables
            if field.required:
                yield from item(f"{roff(f'`{key}`')} (required)", f"See `{tables[0][2]}`.")
        elif not only_value(table, key) and not (has_bounds and key in keys_of(Bounded)):
            yield from entry(table, key, field)
    if has_bounds:
        yield from (".PP", roff("It also takes the keys under BOUNDS."))
    for child in below:
        yield from section(*child, seen, title)


def only_value(table: type[Table], key: str) -> str | None:
    field = keys_of(table).get(key)
    is_tag = key in ("type", "mode") and field and len(get_args(unwrap(field.type)[0][0])) == 1
    return tag(table, key) if is_tag else None


def nested(shape: Any, path: str, brackets: str = "[{}]") -> Iterator[tuple[type[Table], str, str]]:
    """The tables that a key may hold, each with its path and its heading in the file."""
    for option in unwrap(shape)[0]:
        if get_origin(option) is tuple:
            yield from nested(get_args(option)[0], path, "[[{}]]")
        elif get_origin(option) is dict:
            yield from nested(get_args(option)[1], f"{path}.NAME")
        elif isinstance(option, type) and issubclass(option, Table):
            yield option, path, brackets.format(path)


def entry(table: type[Table], key: str, field: FieldInfo) -> Iterator[str]:
    default = field.default if field.default_factory is NODEFAULT else field.default_factory()
    term = roff(f"`{key}`" + " (required)" * field.required)
    if not field.required and default is not None:
        term += roff(f" = {json.dumps(default)}")
    descriptions = [meta.description for meta in unwrap(field.type)[1] if meta.description]
    if not descriptions:
        sys.exit(f"{table.__name__}.{key} needs a doc(...) for the manual")
    restart = " A change needs a restart." * (key in getattr(table, "needs_restart", ()))
    yield from item(term, f"{sentence(describe(field.type))} {descriptions[-1]}{restart}")


def main(folder: Path) -> None:
    pages = {
        "shunt.1": page(
            "shunt", 1, "a personal LLM gateway for Claude Code", command_page(), "shunt.toml (5)"
        ),
        "shunt.toml.5": page("shunt.toml", 5, "the config of shunt", config_page(), "shunt (1)"),
    }
    for name, text in pages.items():
        (folder / name).write_text(text, "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
