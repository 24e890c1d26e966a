"""The one file that `shunt claude` gives to `claude --settings`: the user's, with ours on top.

Claude Code takes only one `--settings`. Ours is a private file and not JSON in the arguments,
for two reasons. Other users can read a process's arguments, and settings can hold secrets. And on
exit Claude Code prints a command to resume with, which names a settings file but leaves JSON out.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from shunt_trio.cli import CommandError
from shunt_trio.cli.files import write_all
from shunt_trio.cli.settings import Object, OwnSettings
from shunt_trio.config.folders import cache_folder
from shunt_trio.config.secrets import read_text

KEPT_SECONDS = 30 * 86400  # as long as Claude Code keeps a session that can be resumed

# In `Read(/notes)` the path starts at the settings file's folder; in `Read(//notes)`, at the root.
_RULE_FROM_FOLDER = re.compile(r"\A((?:Read|Edit|Write|MultiEdit|NotebookEdit|Glob|Grep)\()/(?!/)")


def read_given(given: str) -> tuple[Object, OwnSettings]:
    """Read the value of the user's own `--settings`, which is JSON or a path.

    Returns all the settings, and the few that shunt looks at. Raises `CommandError` if they are not
    valid.
    """
    is_inline = given.lstrip().startswith("{")
    where = "--settings" if is_inline else f"--settings {given}"
    text = given if is_inline else read_text(Path(given), where).strip() or "{}"
    try:
        settings = msgspec.json.decode(text, type=Object)
        own = msgspec.convert(settings, OwnSettings)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise CommandError(f"{where}: expected Claude Code's settings: {error}") from None
    if not is_inline:
        _make_paths_absolute(settings, Path(given).resolve().parent)
    return settings, own


def _make_paths_absolute(settings: Object, folder: Path) -> None:
    """Rewrite, in place, the paths in `settings` that are relative to their file's `folder`.

    Our copy lies in another folder, where a rule that denies `/secrets` would protect nothing.
    """
    literal = re.sub(r"[][*?\\]", r"\\\g<0>", str(folder).rstrip("/"))  # a rule is a pattern

    def rule(text: str) -> str:
        return _RULE_FROM_FOLDER.sub(lambda match: f"{match[1]}/{literal}/", text)

    def path(text: str) -> str:
        return text if text.startswith(("/", "~")) else str(folder / text)

    def change_lists(holder: Object, change: Callable[[str], str]) -> None:
        for name, listed in holder.items():
            if isinstance(listed, list):
                holder[name] = [change(each) if isinstance(each, str) else each for each in listed]

    sandbox = _member(settings, "sandbox")
    change_lists(_member(settings, "permissions"), rule)
    change_lists(_member(sandbox, "filesystem"), path)
    files = _member(sandbox, "credentials").get("files")
    for file in files if isinstance(files, list) else ():
        if isinstance(file, dict) and isinstance(file.get("path"), str):
            file["path"] = path(file["path"])


def _member(holder: Object, name: str) -> Object:
    """Return the JSON object under the key `name`, or an empty one if no object is there."""
    value = holder.get(name)
    return value if isinstance(value, dict) else {}


def merged(theirs: Object, ours: Object) -> Object:
    """Return `theirs` with `ours` laid over it.

    Objects are merged member by member. Any other value of ours, a list too, replaces theirs.
    """
    return theirs | {
        name: merged(_member(theirs, name), value) if isinstance(value, dict) else value
        for name, value in ours.items()
    }


def save(settings: Object) -> Path:
    """Write `settings` to a private file in the cache folder, and return its path.

    The file is named by its content, so that no launch changes the file of a running session. Files
    that are older than `KEPT_SECONDS` are deleted.
    """
    text = json.dumps(settings, indent=2) + "\n"
    folder = cache_folder(os.environ)
    path = folder / f"claude-{hashlib.sha256(text.encode()).hexdigest()[:12]}.json"
    write_all({path: text})
    for other in folder.glob("claude-*.json"):
        with suppress(OSError):
            if time.time() - other.stat().st_mtime > KEPT_SECONDS:
                other.unlink()
    return path
