"""`shunt replay`"""

import os
import sys
import time
from argparse import Namespace
from pathlib import Path

import trio
from msgspec.structs import asdict

from shunt_trio.cli import Failure, complain
from shunt_trio.cli.files import claude_home
from shunt_trio.config.load import Location
from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import ModelId, public_id
from shunt_trio.replay import results
from shunt_trio.replay.keep_warm import SimulatedKeepWarm
from shunt_trio.replay.recorded import Recorded
from shunt_trio.replay.requests import SessionReader
from shunt_trio.replay.simulation import Replayed, replay_session, why_not_replayable
from shunt_trio.replay.transcripts import Recording, find_recordings
from shunt_trio.report.page import is_page, standalone_page
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.routing.state import State
from shunt_trio.text import printable
from shunt_trio.wire.rawjson import encode

_DAY = 86_400
_ERRORS_SHOWN = 5


def main(arguments: Namespace) -> None:
    config = Location.find(arguments.config, os.environ).load()
    replay = _Replay(config, _models(config, arguments.model), arguments)
    paths = [Path(path) for path in arguments.paths] or [claude_home() / "projects"]
    places = ", ".join(map(str, paths[:10])) + ", ..." * (len(paths) > 10)
    recordings = _recordings(paths, replay.unreadable)
    if arguments.html:
        _check_page_path(Path(arguments.html))
    if recordings and arguments.session is not None:
        recordings = [_one_session(recordings, arguments.session, places)]
    trio.run(replay.read, recordings)

    for error in replay.unreadable[:_ERRORS_SHOWN]:
        complain(f"cannot read {error.filename}: {error.strerror}")
    if len(replay.unreadable) > _ERRORS_SHOWN:
        complain(f"cannot read {len(replay.unreadable) - _ERRORS_SHOWN} more")
    if not replay.tallies[0].sessions:
        recent = "" if arguments.since is None else f" of the last {arguments.since:g} days"
        skipped = f" (skipped lines: {replay.skipped_lines})" * bool(replay.skipped_lines)
        raise Failure(f"found no transcripts{recent} with turns in {places}{skipped}")
    if replay.timelines:
        page = replay.timelines.report(replay.tallies, replay.recorded, replay.skipped_lines)
        _write_page(Path(arguments.html), page, replay.timelines.left_out)
    print(replay.as_json() if arguments.json else replay.as_text())


class _Replay:
    def __init__(self, config: Config, models: list[ModelId], arguments: Namespace) -> None:
        self.tallies = [results.Tally(model) for model in models]
        self.timelines = results.Timelines() if arguments.html else None
        self.unreadable: list[OSError] = []
        self.skipped_lines = 0
        self.recorded = Recorded()
        self._keep_warm = SimulatedKeepWarm()
        self._paid_for: set[int] = set()
        self._config, self._models = config, models
        self._shows_turns = arguments.session is not None
        self._shown: list[Replayed] = []
        days = float("inf") if arguments.since is None else arguments.since
        if not days >= 0:
            raise Failure("--since: expected a number of days, 0 or more")
        self._cutoff = time.time() - days * _DAY

    async def read(self, recordings: list[Recording]) -> None:
        recordings = [
            recording
            for recording in recordings
            if any(file.modified >= self._cutoff for file in recording.transcripts)
        ]
        # Oldest first: a copied answer then counts where it was made, and pauses come in order.
        recordings.sort(key=lambda recording: recording.transcripts[0].modified)
        progress = _Progress(sum(file.size for r in recordings for file in r.transcripts))
        try:
            for recording in recordings:
                await self._read_session(recording, progress)
        finally:
            progress.erase()

    async def _read_session(self, recording: Recording, progress: "_Progress") -> None:
        reader = SessionReader(recording, self.unreadable, self._paid_for)
        recorded = Recorded()
        replays = await replay_session(
            self._config,
            Dispatcher(self._config, State()),
            self._models,
            reader.turns(progress.advance),
            keep_rows=self._shows_turns or self.timelines is not None,
            on_turn=lambda turn, model: recorded.take(turn, model, self._config, self._keep_warm),
        )
        recorded.end_session(self._keep_warm)
        if replays[0].totals.turns and replays[0].last_at < self._cutoff:
            return
        self.skipped_lines += reader.skipped_lines
        if replays[0].totals.turns:
            self.recorded.add(recorded)
            for tally, replayed in zip(self.tallies, replays, strict=True):
                tally.add(replayed)
            if self.timelines:
                self.timelines.add(recording.id, reader.folder, self.tallies, replays)
            self._shown = replays if self._shows_turns else []

    def as_json(self) -> str:
        routers = [tally.as_json() for tally in self.tallies]
        for router, replayed in zip(routers, self._shown, strict=False):
            router["timeline"] = [asdict(row.entry) | {"calls": row.calls} for row in replayed.rows]
        return encode(
            {"routers": routers, "skipped_lines": self.skipped_lines} | self.recorded.as_json()
        ).decode()

    def as_text(self) -> str:
        lines = []
        for model, replayed in zip(self._models, self._shown, strict=False):
            lines += [printable(model), *results.turn_table(replayed.rows), ""]
        lines += results.summary_table(self.tallies, self.recorded)
        if self.skipped_lines:
            lines.append(f"Skipped lines, damaged or of no transcript: {self.skipped_lines:,}.")
        return "\n".join([*lines, results.CAVEAT])


class _Progress:
    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._shown = ""
        self._is_on = sys.stderr.isatty()

    def advance(self, size: int) -> None:
        self._done += size
        line = f"reading {self._total / 1e6:,.0f} MB: {self._done / (self._total or 1):.0%}"
        if self._is_on and line != self._shown:
            self._shown = line
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    def erase(self) -> None:
        if self._shown:
            print(f"\r{' ' * len(self._shown)}\r", end="", file=sys.stderr, flush=True)


def _models(config: Config, asked: list[str] | None) -> list[ModelId]:
    routers = [model.id for model in config.models.values() if model.router]
    models = []
    for name in dict.fromkeys(map(public_id, asked or routers)):
        if name not in routers:
            known = ", ".join(routers) or "none"
            raise Failure(f"--model: {name} is not a router; the config has {known}")
        reason = why_not_replayable(config.models[name])
        if reason and asked:
            raise Failure(f"--model: cannot replay {name}, as {reason}")
        if reason:
            complain(f"{name} is left out, as {reason}")
        else:
            models.append(name)
    if not models:
        raise Failure("the config has no router with two tiers and no judge")
    return models


def _recordings(paths: list[Path], unreadable: list[OSError]) -> list[Recording]:
    for path in paths:
        try:
            path.stat()
        except OSError as error:
            raise Failure(f"cannot read transcripts in {path}: {error.strerror}") from None
    return find_recordings(paths, unreadable)


def _one_session(recordings: list[Recording], wanted: str, places: str) -> Recording:
    start = wanted.strip().lower()
    matches = [r for r in recordings if start in (r.id.lower(), results.shown_id(r.id))]
    matches = matches or [
        r
        for r in recordings
        if any(name.startswith(start) for name in (r.id.lower(), results.shown_id(r.id)))
    ]
    if len(matches) != 1:
        problem = f"{len(matches)} sessions match" if matches else "no session matches"
        raise Failure(f"--session: {problem} `{wanted}` in {places}")
    return matches[0]


def _check_page_path(path: Path) -> None:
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
    try:
        path.write_text(standalone_page(page), encoding="utf-8")
    except OSError as error:
        raise _cannot_write(path, error.strerror) from None
    if left_out:
        complain(
            f"{path} has every session in its totals, but no timeline for the oldest {left_out:,}"
        )


def _cannot_write(path: Path, reason: str | None) -> Failure:
    return Failure(f"--html: cannot write {path}: {reason}")
