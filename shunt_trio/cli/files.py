"""Finds the user's folders, and writes files so that all of them are whole or none is written."""

import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from shunt_trio.cli import CommandError


def claude_home() -> Path:
    """Return the folder in which Claude Code keeps its settings and transcripts."""
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")


def present_folder() -> str:
    """Return the working folder as Claude Code reports it, or "" if it has been removed."""
    try:
        return bytes(Path.cwd()).decode(errors="replace")
    except OSError:
        return ""


def this_program() -> list[str]:
    """Return the command that runs this very `shunt`, from any folder and with any PATH."""
    if getattr(sys, "frozen", False):
        return [sys.executable]
    script = Path(sys.argv[0]).absolute()
    return [sys.executable, "-m", "shunt_trio"] if script.suffix == ".py" else [str(script)]


def refuse_existing(paths: Iterable[Path]) -> None:
    """Raise `CommandError` if any of `paths` exists, even as a broken link."""
    for path in paths:
        if os.path.lexists(path):
            raise CommandError(f"{path} exists, so nothing was written; --force goes ahead")


def write_all(texts: dict[Path, str]) -> None:
    """Write each text to its path, with mode 0600. Raises `CommandError` if one cannot be written.

    No file is replaced until all have been drafted. Links are followed, so that a file that is kept
    among the user's dotfiles stays there.
    """
    drafts: dict[Path, Path] = {}
    try:
        for path, text in texts.items():
            target = Path(os.path.realpath(path))
            if target.exists() and not target.is_file():
                raise CommandError(f"cannot write {path}: it is not a regular file")
            target.parent.mkdir(parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=".shunt-")
            drafts[target] = Path(name)
            with os.fdopen(descriptor, "wb") as file:
                file.write(text.encode())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
