"""Finds Claude Code's transcripts, groups them by session, and reads their lines.

A line is read as an outline, without any of the text that routing and pricing never look at.
"""

import codecs
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import islice
from pathlib import Path

from msgspec import Raw, Struct

from shunt_trio.wire.message import DENIAL_OPENINGS, REMINDER, Block, blocks_in
from shunt_trio.wire.rawjson import ABSENT, is_array, mend_surrogates, raw, view

MAX_LINE_BYTES = 32 << 20  # no request to the API can be larger
_LATEST_TIME = 1e11  # in the year 5138; a calendar cannot work with dates near its ends

SAID = Block("text", raw("."))
REMINDED = Block("text", raw(REMINDER))
_ASKED = Block("text", raw("ultrathink"))
_REFUSAL = raw(DENIAL_OPENINGS[0])
_TOOL_REFERENCE = raw([{"type": "tool_reference"}])


class LineMessage(Struct, gc=False):
    """The message in a `user` or `assistant` line."""

    id: str | None = None
    model: str | None = None
    content: Raw = ABSENT
    usage: Raw = ABSENT
    stop_reason: str | None = None

    @property
    def written_bytes(self) -> int:
        """The length of the text, thinking and tool input in it."""
        return sum([len(b.text) + len(b.thinking) + len(b.input) for b in blocks_in(self.content)])


class Origin(Struct, gc=False):
    """Who a `user` line came from: a person, or a task that has finished."""

    kind: str = ""


class Attachment(Struct, rename="camel", gc=False):
    """A reminder of the client's, or a prompt that was typed while a turn ran."""

    type: str = ""
    command_mode: str | None = None


class Preserved(Struct):
    """The lines whose messages a compaction kept."""

    uuids: list[str] = []


class Compaction(Struct, rename="camel"):
    """What a `compact_boundary` line says of its compaction."""

    preserved_messages: Preserved | None = None


class Line(Struct, rename="camel", gc=False):
    """The fields that replay reads of one line of a transcript."""

    type: str
    subtype: str | None = None
    uuid: str | None = None
    parent_uuid: str | None = None
    timestamp: str | None = None
    session_id: str | None = None
    agent_id: str | None = None
    is_sidechain: bool | None = None
    cwd: str | None = None
    entrypoint: str | None = None
    # user, assistant
    message: LineMessage | None = None
    origin: Raw = ABSENT
    prompt_cache_requested: Raw = ABSENT
    effort: Raw = ABSENT
    request_session_id: str | None = None
    forked_from: Raw = ABSENT
    # attachment
    attachment: Attachment | None = None
    rendered: Raw = ABSENT
    # system, fork-context-ref
    compact_metadata: Compaction | None = None
    parent_last_uuid: str | None = None

    @property
    def time(self) -> float | None:
        """When the line was written, as a Unix time. None if it gives no likely time."""
        try:
            unix = datetime.fromisoformat(self.timestamp or "").timestamp()
        except (ValueError, OverflowError):
            return None
        return unix if 0 < unix < _LATEST_TIME else None

    @property
    def blocks(self) -> list[Block]:
        """What the line adds to the conversation, as a request would show it to a router."""
        if self.attachment:
            was_typed = self.attachment == Attachment("queued_command", "prompt")
            return [SAID if was_typed else REMINDED] if was_typed or self.rendered else []
        if self.origin and view(self.origin, Origin) == Origin("task-notification"):
            return [REMINDED]
        if self.message is None:
            return []
        blocks = blocks_in(self.message.content)
        if self.type == "assistant":  # No router reads an answer's text.
            return [
                SAID if b.type == "text" else Block(b.type, id=b.id, name=b.name) for b in blocks
            ]
        return list(map(_outline, blocks))


class _Kind(Struct):
    """The one field that every line has."""

    type: str


def _outline(block: Block) -> Block:
    """Return a block without its text, since a `Raw` would keep its whole line in memory."""
    if block.type == "text":
        if block.is_reminder:
            return REMINDED
        return _ASKED if block.says_ultrathink else SAID
    if block.type != "tool_result":
        return Block(block.type, id=block.id, name=block.name)
    content, has_failed = ABSENT, block.failed
    if has_failed and block.was_denied:
        content = _REFUSAL
    elif is_array(block.content) and "tool_reference" in [b.type for b in blocks_in(block.content)]:
        content = _TOOL_REFERENCE
    return Block("tool_result", tool_use_id=block.tool_use_id, is_error=has_failed, content=content)


def read_lines(path: Path) -> Iterator[Line | None]:
    """Yield the lines of a file, with None for each that is damaged or no transcript's."""
    with path.open("rb", buffering=1 << 18) as file:
        while data := file.readline(MAX_LINE_BYTES):
            if len(data) == MAX_LINE_BYTES and not data.endswith(b"\n"):
                while data and not data.endswith(b"\n"):
                    data = file.readline(1 << 20)
                yield None
                continue
            line = view(data, Line)
            if line:
                yield line
                continue
            stripped = data.removeprefix(codecs.BOM_UTF8).strip()
            if stripped:
                yield _read_odd(stripped)


def _read_odd(data: bytes) -> Line | None:
    """Return what can be read of a line that did not decode as it stands."""
    # The client cuts long output wherever it likes, even between the halves of a character.
    data = mend_surrogates(data)
    kind = view(data, _Kind)
    # Lines of other types may use our fields' names in their own way.
    return (view(data, Line) or Line(kind.type)) if kind else None


_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_OPENING_LINES = 50
_MAX_META_BYTES = 1 << 16


class Transcript(Struct, frozen=True, order=True, gc=False):
    """One file, which holds a session's main conversation or a sub-agent's."""

    agent: str  # empty for the main conversation
    location: str  # not a `Path`, which is several times the size
    size: int
    modified: float

    @property
    def path(self) -> Path:
        """Where the file is."""
        return Path(self.location)

    @property
    def fork_point(self) -> str | None:
        """For a forked sub-agent, the id of the last line that it inherited. Otherwise None."""
        with suppress(OSError):
            first = next(read_lines(self.path), None) if self.agent else None
            return first.parent_last_uuid if first else None
        return None

    @property
    def agent_type(self) -> str:
        """The kind of sub-agent, such as `Explore`, if the file beside this one names it."""
        with suppress(OSError):
            path = self.path.with_suffix(".meta.json")
            if self.agent and path.is_file() and path.stat().st_size <= _MAX_META_BYTES:
                return (view(path.read_bytes(), _Meta) or _Meta()).agent_type
        return ""


class _Meta(Struct, rename="camel"):
    """The `.meta.json` file beside a sub-agent's transcript."""

    agent_type: str = ""


class Recording(Struct):
    """The files of one session, the main conversation first."""

    id: str
    neighbours: set[str]  # the ids of the project's sessions, whose lines it may have copied
    transcripts: list[Transcript] = []


def find_recordings(paths: Iterable[Path], unreadable: list[OSError]) -> list[Recording]:
    """Return the sessions in these files and folders. A file that is reached twice counts once.

    A file or folder that cannot be read is added to `unreadable`.
    """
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
    """Yield the transcripts in a folder, or one file and those of its sub-agents."""
    if not path.is_dir():
        yield path
        path = path.with_suffix("") / "subagents"
    if path.is_dir():
        for folder, _, names in os.walk(path, onerror=unreadable.append):
            yield from (Path(folder, name) for name in sorted(names) if name.endswith(".jsonl"))


def _identify(path: Path) -> tuple[Path, str, str]:
    """Return a transcript's project folder, session id and agent id."""
    if not path.stem.startswith("agent-"):
        return path.parent, path.stem if _UUID.fullmatch(path.stem) else _session_in(path), ""
    nest = next((folder for folder in path.parents if folder.name == "subagents"), None)
    agent = path.stem.removeprefix("agent-") or path.stem
    return nest.parent.parent if nest else path.parent, _session_in(path), agent


def _session_in(path: Path) -> str:
    """Return the session id in a file's first lines, or else the file's name."""
    opening = islice(read_lines(path), _OPENING_LINES)
    return next((line.session_id for line in opening if line and line.session_id), path.stem)
