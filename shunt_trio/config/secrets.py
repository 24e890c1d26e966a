"""`${...}` references in the file's strings, and the variables of `shunt.env`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shunt_trio.config.errors import ConfigError, child, item

MAX_FILE_BYTES = 4 << 20

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(r"\$\$\{|\$\{([^}]*)(\}?)")
_ASSIGNMENT = re.compile(rf"""(?:export\s+)?({_NAME})\s*=\s*(?:"(.*)"|'(.*)'|(.*))""")


class Secret(str):
    """A string that no repr shows."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "'<secret>'"


def read_text(path: Path, where: str = "") -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(where, f"cannot read the file: {error.strerror}") from None
    except ValueError:
        raise ConfigError(where, "the file is not UTF-8 text") from None
    if len(text) > MAX_FILE_BYTES:
        raise ConfigError(where, f"the file is larger than {MAX_FILE_BYTES} bytes")
    return text


def read_variables(path: Path) -> dict[str, str]:
    """The `NAME=value` lines of a file that need not exist."""
    found = {}
    lines = read_text(path, path.name).split("\n") if path.exists() else []
    for number, line in enumerate(map(str.strip, lines), 1):
        if match := _ASSIGNMENT.fullmatch(line):
            found[match[1]] = match[2] or match[3] or match[4] or ""
        elif line and not line.startswith("#"):
            raise ConfigError(f"{path.name}, line {number}", "expected NAME=value")
    return found


def shown(variable: str) -> str:
    """A variable's name for a message, unless it looks like a key put there by mistake."""
    return variable if variable.isupper() else "the variable"


def expand(value: Any, environ: Mapping[str, str], path: str = "") -> Any:
    if isinstance(value, dict):
        return {key: expand(v, environ, child(path, key)) for key, v in value.items()}
    if isinstance(value, list):
        return [expand(v, environ, item(path, at, v)) for at, v in enumerate(value)]
    if isinstance(value, str):
        return _REFERENCE.sub(lambda match: _resolve(match, environ, path), value)
    return value


def _resolve(match: re.Match[str], environ: Mapping[str, str], path: str) -> str:
    name = match[1]
    if name is None:
        return "${"
    if not match[2]:
        raise ConfigError(path, "a `${` is not closed; write `$${` for the characters themselves")
    if name.startswith("file:"):
        file = Path(name.removeprefix("file:"))
        if match[0] != match.string or not file.is_absolute():
            raise ConfigError(path, "`${file:...}` must be the whole value, with an absolute path")
        return read_text(file, path).strip()
    if not re.fullmatch(_NAME, name):
        raise ConfigError(path, "expected `${NAME}` or `${file:/path}`")
    if name not in environ:
        raise ConfigError(path, f"{shown(name)} is not set")
    return environ[name]
