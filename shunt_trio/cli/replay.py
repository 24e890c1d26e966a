"""`shunt replay`: reads past sessions, and prints what each way to run them would have cost."""

import os
import sys
from argparse import Namespace
from pathlib import Path

import trio

from shunt_trio.cli import CommandError, complain
from shunt_trio.cli.files import claude_home
from shunt_trio.config.load import Location
from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import ModelId, public_id
from shunt_trio.replay import results
from shunt_trio.replay.comparison import Comparison
from shunt_trio.replay.requests import SessionReader
from shunt_trio.replay.simulation import why_not_replayable
from shunt_trio.replay.timelines import Timelines, shown_id
from shunt_trio.replay.transcripts import Recording, find_recordings
from shunt_trio.report.page import is_page, standalone_page
from shunt_trio.wire.rawjson import encode

_ERRORS_SHOWN = 5


def main(arguments: Namespace) -> None:
    """Replay the transcripts, and print the comparison. With `--html`, also write a page."""
    config = Location.find(arguments.config, os.environ).load()
    shows_turns = arguments.session is not None
    keeps_rows = shows_turns or bool(arguments.html)
    comparison = Comparison(config, _models(config, arguments.model), keeps_rows=keeps_rows)
    timelines = Timelines(comparison) if arguments.html else None
    paths = [Path(path) for path in arguments.paths] or [claude_home() / "projects"]
    places = ", ".join(map(str, paths[:10]))
    if len(paths) > 10:
        places += ", ..."
    unreadable: list[OSError] = []
    recordings = _recordings(paths, unreadable)
    if arguments.html:
        _check_page_path(Path(arguments.html))
    if recordings and shows_turns:
        recordings = [_one_session(recordings, arguments.session, places)]
    since = float("-inf") if arguments.since is None else arguments.since
    trio.run(_replay, recordings, since, comparison, timelines, unreadable)

    for error in unreadable[:_ERRORS_SHOWN]:
        complain(f"cannot read {error.filename}: {error.strerror}")
    if len(unreadable) > _ERRORS_SHOWN:
        complain(f"cannot read {len(unreadable) - _ERRORS_SHOWN} more")
    if not comparison.recorded.sessions:
        recent = "" if arguments.since is None else " that recent"
        lines = comparison.skipped_lines
        skipped = f" (skipped lines: {lines})" if lines else ""
        raise CommandError(f"found no transcripts with turns{recent} in {places}{skipped}")
    if timelines:
        _write_page(Path(arguments.html), timelines.report(), timelines.left_out)
    if arguments.json:
        print(encode(results.as_json(comparison, shows_turns=shows_turns)).decode())
    else:
        print(*results.as_text(comparison, shows_turns=shows_turns), sep="\n")


async def _replay(
    recordings: list[Recording],
    since: float,
    comparison: Comparison,
    timelines: Timelines | None,
    unreadable: list[OSError],
) -> None:
    """Add to `comparison` the whole of each session that has a turn from `since` on."""
    recent = [each for each in recordings if any(f.modified >= since for f in each.transcripts)]
    # Oldest first: a copied answer then counts where it was made, and pauses come in order.
    recent.sort(key=lambda recording: recording.transcripts[0].modified)
    progress = _Progress(sum(file.size for each in recent for file in each.transcripts))
    paid_for: set[int] = set()
    try:
        for recording in recent:
            reader = SessionReader(recording, unreadable, paid_for)
            tallies = await comparison.add_session(reader.turns(progress.advance), since)
            comparison.skipped_lines += reader.skipped_lines
            if tallies and timelines:
                timelines.add(recording.id, reader.folder, tallies)
    finally:
        progress.erase()


class _Progress:
    """Shows on a terminal how much of the transcripts has been read."""

    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._shown = ""
        self._is_on = sys.stderr.isatty()

    def advance(self, size: int) -> None:
        """Note that `size` more bytes have been read."""
        self._done += size
        line = f"reading {self._total / 1e6:,.0f} MB: {self._done / (self._total or 1):.0%}"
        if self._is_on and line != self._shown:
            self._shown = line
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    def erase(self) -> None:
        """Take the line off the terminal."""
        if self._shown:
            print(f"\r{' ' * len(self._shown)}\r", end="", file=sys.stderr, flush=True)


def _models(config: Config, asked: list[str] | None) -> list[ModelId]:
    """Return the routers to replay: those asked for, or else all that can be replayed."""
    routers = [model.id for model in config.models.values() if model.router]
    models = []
    for name in dict.fromkeys(map(public_id, asked or routers)):
        if name not in routers:
            known = ", ".join(routers) or "none"
            raise CommandError(f"--model: {name} is not a router; the config has {known}")
        reason = why_not_replayable(config.models[name])
        if reason and asked:
            raise CommandError(f"--model: cannot replay {name}, as {reason}")
        if reason:
            complain(f"{name} is left out, as {reason}")
        else:
            models.append(name)
    if not models:
        raise CommandError("the config has no router with two tiers and no judge")
    return models


def _recordings(paths: list[Path], unreadable: list[OSError]) -> list[Recording]:
    """Return the sessions in these paths. Fails if one of the paths itself cannot be read."""
    for path in paths:
        try:
            path.stat()
        except OSError as error:
            raise CommandError(f"cannot read transcripts in {path}: {error.strerror}") from None
    return find_recordings(paths, unreadable)


def _one_session(recordings: list[Recording], wanted: str, places: str) -> Recording:
    """Return the one session whose id is, or else starts with, `wanted`."""
    start = wanted.strip().lower()
    matches = [r for r in recordings if start in (r.id.lower(), shown_id(r.id))]
    matches = matches or [
        r
        for r in recordings
        if any(name.startswith(start) for name in (r.id.lower(), shown_id(r.id)))
    ]
    if len(matches) != 1:
        problem = f"{len(matches)} sessions match" if matches else "no session matches"
        raise CommandError(f"--session: {problem} `{wanted}` in {places}")
    return matches[0]


def _check_page_path(path: Path) -> None:
    """Fail unless the page can be written there without destroying some other file."""
    if os.path.realpath(path).endswith((".jsonl", ".meta.json")):
        raise _cannot_write(path, "it would pass for a transcript")
    try:
        path.absolute().parent.stat()
        if path.is_file():
            with path.open("rb") as file:
                opening = file.read(1024)
            if opening and not is_page(opening):
                raise _cannot_write(path, "it exists, and is not a page of an earlier replay")
    except OSError as error:
        raise _cannot_write(path, error.strerror) from None


def _write_page(path: Path, page: dict[str, object], left_out: int) -> None:
    """Write the HTML page of `--html`, and warn if `left_out` sessions have no timeline in it."""
    try:
        path.write_text(standalone_page(page), encoding="utf-8")
    except OSError as error:
        raise _cannot_write(path, error.strerror) from None
    if left_out:
        complain(
            f"{path} has every session in its totals, but no timeline for the oldest {left_out:,}"
        )


def _cannot_write(path: Path, reason: str | None) -> CommandError:
    """Return the error that says why the page of `--html` cannot be written to `path`."""
    return CommandError(f"--html: cannot write {path}: {reason}")
