"""`shunt capture`: save the next turns as files, to see exactly what was sent and answered."""

import os
from argparse import Namespace
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

import msgspec

from shunt_trio.cli import CommandError
from shunt_trio.cli.access import Access
from shunt_trio.report.capture import MAX_TURNS, CapturedTurn, HttpMessage
from shunt_trio.text import counted, printable
from shunt_trio.wire.rawjson import UNREADABLE


def main(arguments: Namespace) -> None:
    """Wait for the turns that were asked for, and write a folder for each."""
    folder, wanted = Path(arguments.folder), arguments.turns
    if not 1 <= wanted <= MAX_TURNS:
        raise CommandError(f"--turns must be from 1 to {MAX_TURNS:,}")
    _require_empty(folder)
    wish = msgspec.json.encode({"session": printable(arguments.session, 200), "turns": wanted})
    with Access.find(arguments).open("/capture", posting=wish) as lines:
        _make_folder(folder)
        print(
            f"Waiting for {counted(wanted, 'turn')}. The files will hold your prompts.", flush=True
        )
        turns = side_requests = 0
        with suppress(ConnectionError, HTTPException, msgspec.DecodeError):  # It was cut off.
            for line in lines:
                turn = msgspec.json.decode(line, type=CapturedTurn)
                if turn.is_side:
                    side_requests += 1
                    _save(turn, folder / f"side-request-{side_requests}")
                else:
                    turns += 1
                    _save(turn, folder / f"turn-{turns}")
    if turns < wanted:
        raise CommandError(
            f"the capture ended after {turns} of {wanted} turns, because the gateway stopped or"
            " this command fell too far behind"
        )


def _require_empty(folder: Path) -> None:
    """Raise `CommandError` unless `folder` is an empty folder or does not exist yet."""
    try:
        is_taken = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    except OSError as error:
        raise CommandError(f"cannot use {folder}: {error.strerror}") from None
    if is_taken:
        raise CommandError(f"{folder} exists already; name a folder that is new or empty")


def _save(turn: CapturedTurn, folder: Path) -> None:
    """Write a turn's files, and print a line about it."""
    _make_folder(folder)
    _write_message(folder, "request", turn.request)
    for number, attempt in enumerate(turn.attempts, 1):
        name = f"attempt-{number}-judge" if attempt.is_for_judge else f"attempt-{number}"
        _write_message(folder, f"{name}-sent", attempt.sent)
        _write_message(folder, f"{name}-answer", attempt.answer)
    tried = ", ".join(attempt.backend for attempt in turn.attempts) or "no upstream"
    session = f"session {turn.session}, " if turn.session else ""
    summary = f"{folder}: {session}{turn.model} went to {tried}, status {turn.status}"
    print(printable(summary, 1000), flush=True)


def _write_message(folder: Path, name: str, message: HttpMessage) -> None:
    """Write a file of headers and a file with the body. JSON is indented, and keeps its order."""
    head = "".join(f"{printable(line, 10_000)}\n" for line in message.head)
    _write_file(folder / f"{name}.headers", head.encode())
    try:
        body, suffix = msgspec.json.format(message.body, indent=2) + b"\n", "json"
    except UNREADABLE:
        body, suffix = message.body, "txt"
    _write_file(folder / f"{name}.{suffix}", body)


def _make_folder(folder: Path) -> None:
    """Create a folder that only the user can open, unless it exists. Raises `CommandError`."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise CommandError(f"cannot create {folder}: {error.strerror}") from None


def _write_file(path: Path, content: bytes) -> None:
    """Write a new file that only the user can read.

    Raises `CommandError` if the file exists already or cannot be written.
    """
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
