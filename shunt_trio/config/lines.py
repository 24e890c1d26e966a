"""Finding the line of a config file that an error is about. The TOML parser keeps no positions."""

import re
from collections import Counter
from collections.abc import Iterator

import tomli

from shunt_trio.config.errors import child, item

_PART = r"""(?:[\w-]+|"[^"]*"|'[^']*')"""
_KEY = rf"{_PART}(?:[ \t]*\.[ \t]*{_PART}){{0,20}}"
_HEADER = re.compile(rf"\s*(\[\[?)\s*({_KEY})\s*\]")
_ASSIGNMENT = re.compile(rf"\s*({_KEY})\s*=")


def line_of(text: str, where: str) -> int | None:
    """Return the number of the line that sets the key at `where`, as a `ConfigError` names it.

    For a key that is missing or inside an inline table, it is the line of what encloses the key.
    `text` must be valid TOML.
    """
    best, number = "", None
    for line_number, path in _paths(text):
        encloses = where == path or where.startswith((f"{path}.", f"{path}[", f"{path},"))
        if encloses and len(path) > len(best):
            best, number = path, line_number
    return number


def _paths(text: str) -> Iterator[tuple[int, str]]:
    """Yield the number of each line that opens a table or sets a key, and that one's path."""
    document = tomli.loads(text)
    entries_seen: Counter[str] = Counter()  # for each array of tables
    table = ""
    for number, line in enumerate(text.split("\n"), 1):
        header, assignment = _HEADER.match(line), _ASSIGNMENT.match(line)
        if header:
            table = _table_path(document, _parts(header[2]), entries_seen, header[1] == "[[")
            yield number, table
        elif assignment:
            path = table
            for part in _parts(assignment[1]):
                path = child(path, part)
                yield number, path


def _table_path(value: object, parts: list[str], seen: Counter[str], is_new_entry: bool) -> str:
    """Return a header's path. Within an array of tables, a header means the latest entry."""
    path = ""
    for depth, part in enumerate(parts, 1):
        path = child(path, part)
        value = value.get(part) if isinstance(value, dict) else None
        if isinstance(value, list) and value:
            if is_new_entry and depth == len(parts):
                seen[path] += 1
            index = min(seen[path], len(value)) - 1
            value = value[index]
            path = item(path, index, value)
    return path


def _parts(key: str) -> list[str]:
    """Split a dotted TOML key into its names, without their quotes."""
    return [part.strip("\"'") for part in re.findall(_PART, key)]
