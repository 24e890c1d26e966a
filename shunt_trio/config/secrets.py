"""Expands `${...}` references in the config's strings, and reads the variables of `shunt.env`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shunt_trio.config.errors import ConfigError, child, item

MAX_FILE_BYTES = 4 << 20

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(r"\$\$\{|\$\{([^}]*)(\}?)")
_ASSIGNMENT = re.compile(rf"(?:export\s+)?({_NAME})\s*=(.*)")
_QUOTED = re.compile(r"""\s*(["'])(.*?)\1(?:\s+#.*)?""")
_UNDECODED = re.compile("[\udc80-\udcff]")  # how Python keeps a variable's stray bytes
_COMMENT = re.compile(r"\s#")
_SHORTEST_SECRET = 8  # to hide anything shorter would garble the words around it


class Secret(str):
    """A string that no repr shows."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "'<secret>'"


def read_text(path: Path, where: str = "") -> str:
    """Return the text of a UTF-8 file, without any BOM.

    Raises a `ConfigError` about `where` if the file is unreadable, not UTF-8 or too large.
    """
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


def read_variables(path: Path, *, skip_bad_lines: bool = False) -> dict[str, str]:
    """Return the variables that a file of `NAME=value` lines sets, or none if it is missing.

    Any other line but a blank or a comment raises `ConfigError`, unless `skip_bad_lines` is set.
    """
    found = {}
    lines = read_text(path, path.name).split("\n") if path.exists() else []
    for number, line in enumerate(map(str.strip, lines), 1):
        match = _ASSIGNMENT.fullmatch(line)
        if match:
            quoted = _QUOTED.fullmatch(match[2])
            found[match[1]] = quoted[2] if quoted else _COMMENT.split(match[2])[0].strip()
        elif line and not line.startswith("#") and not skip_bad_lines:
            raise ConfigError(f"{path.name}, line {number}", "expected NAME=value")
    return found


def shown(variable: str) -> str:
    """Return a variable's name for use in a message, or "the variable" if it looks like a key.

    Users sometimes write the key itself where its variable's name belongs.
    """
    return variable if variable.isupper() or variable.replace("_", "").isalpha() else "the variable"


class References:
    """Expands `${NAME}` and `${file:/path}`, and can keep the values out of error messages."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._written_as: dict[str, str] = {}

    def expand(self, value: Any, path: str = "") -> Any:
        """Return a copy of a TOML value with the references in all of its strings replaced.

        `path` names the value, for a `ConfigError`.
        """
        if isinstance(value, dict):
            return {key: self.expand(v, child(path, key)) for key, v in value.items()}
        if isinstance(value, list):
            return [self.expand(v, item(path, at, v)) for at, v in enumerate(value)]
        if isinstance(value, str):
            return _REFERENCE.sub(lambda match: self._expand_one(match, path), value)
        return value

    def hide(self, message: str) -> str:
        """Return `message` with each expanded value replaced by the reference that gave it."""
        for value in sorted(self._written_as, key=len, reverse=True):
            for spelling in (value, repr(value)[1:-1]):
                message = message.replace(spelling, self._written_as[value])
        return message

    def _expand_one(self, match: re.Match[str], path: str) -> str:
        """Return one reference's value, and remember it for `hide` if it could be a secret."""
        value = _resolve(match, self._environ, path)
        if len(value) >= _SHORTEST_SECRET:
            self._written_as[value] = match[0]
        return value


def _resolve(match: re.Match[str], environ: Mapping[str, str], path: str) -> str:
    """Return what a matched reference stands for: a variable, a file's text or a literal `${`.

    Raises `ConfigError` at the key `path` if the reference is malformed or cannot be read.
    """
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
    if _UNDECODED.search(environ[name]):
        raise ConfigError(path, f"{shown(name)} is not UTF-8 text")
    return environ[name]
