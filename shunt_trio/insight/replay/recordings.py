"""Finding transcripts, and which of them belong to one session."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec import Struct

from shunt_trio.insight.replay.lines import read_lines
from shunt_trio.wire.rawjson import view

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_OPENING_LINES = 50
_MAX_META_BYTES = 1 << 16


class Transcript(Struct, frozen=True, order=True, gc=False):
    agent: str  # empty for the main conversation
    location: str  # not a `Path`, which is several times the size
    size: int
    modified: float

    @property
    def path(self) -> Path:
        return Path(self.location)

    @property
    def fork_point(self) -> str | None:
        """The last of its parent's lines that a fork has in its history."""
        with suppress(OSError):
            first = next(read_lines(self.path), None) if self.agent else None
            return first.parent_last_uuid if first else None
        return None

    @property
    def agent_type(self) -> str:
        with suppress(OSError):
            path = self.path.with_suffix(".meta.json")
            if self.agent and path.is_file() and path.stat().st_size <= _MAX_META_BYTES:
                return (view(path.read_bytes(), _Meta) or _Meta()).agent_type
        return ""


class _Meta(Struct, rename="camel"):
    agent_type: str = ""


class Recording(Struct):
    """The files of one session, the main conversation first."""

    id: str
    neighbours: set[str]  # the ids of the project's sessions, whose lines it may have copied
    transcripts: list[Transcript] = []


def find_recordings(paths: Iterable[Path], unreadable: list[OSError]) -> list[Recording]:
    """A file that is reached by two ways counts once."""
    found: dict[tuple[str, str], Recording] = {}
    projects: defaultdict[Path, set[str]] = defaultdict(set)
    seen: set[tuple[int, int]] = set()
    for path in (file for given in paths for file in _files(given.resolve(), unreadable)):
        try:
            status = path.stat()
            if (status.st_dev, status.st_ino) in seen or not path.is_file():
                continue
            seen.add((status.st_dev, status.st_ino))
            folder, session, agent = _identify(path)
        except OSError as error:
            unreadable.append(error)
            continue
        project = projects[folder]
        project.add(session)
        recording = found.setdefault((str(folder), session), Recording(session, project))
        recording.transcripts.append(Transcript(agent, str(path), status.st_size, status.st_mtime))
    for recording in found.values():
        recording.transcripts.sort()
    return [found[key] for key in sorted(found)]


def _files(path: Path, unreadable: list[OSError]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        path = path.with_suffix("") / "subagents"
    if path.is_dir():
        for folder, _, names in os.walk(path, onerror=unreadable.append):
            yield from (Path(folder, name) for name in sorted(names) if name.endswith(".jsonl"))


def _identify(path: Path) -> tuple[Path, str, str]:
    """The project's folder, the session's id and the agent's."""
    if not path.stem.startswith("agent-"):
        return path.parent, path.stem if _UUID.fullmatch(path.stem) else _session_in(path), ""
    nest = next((folder for folder in path.parents if folder.name == "subagents"), None)
    agent = path.stem.removeprefix("agent-") or path.stem
    return nest.parent.parent if nest else path.parent, _session_in(path), agent


def _session_in(path: Path) -> str:
    opening = islice(read_lines(path), _OPENING_LINES)
    return next((line.session_id for line in opening if line and line.session_id), path.stem)
