"""The lines of a Claude Code transcript, less all that routing and pricing never read."""

import codecs
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from msgspec import Raw, Struct

from shunt_trio.wire.message import REFUSALS, REMINDER, Block, blocks_in
from shunt_trio.wire.rawjson import ABSENT, is_array, mend_surrogates, raw, view

MAX_LINE_BYTES = 32 << 20  # no request to the API can be larger

SAID = Block("text", raw("."))
REMINDED = Block("text", raw(REMINDER))
_REFUSAL = raw(REFUSALS[0])
_TOOL_REFERENCE = raw([{"type": "tool_reference"}])


class Said(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    content: Raw = ABSENT
    usage: Raw = ABSENT


class Origin(Struct, gc=False):
    kind: str = ""


class Attachment(Struct, rename="camel", gc=False):
    type: str = ""
    command_mode: str | None = None


class Preserved(Struct):
    uuids: list[str] = []


class Compaction(Struct, rename="camel"):
    preserved_messages: Preserved | None = None


class Line(Struct, rename="camel", gc=False):
    type: str
    subtype: str | None = None
    uuid: str | None = None
    parent_uuid: str | None = None
    timestamp: str | None = None
    session_id: str | None = None
    agent_id: str | None = None
    is_sidechain: bool | None = None
    # user, assistant
    message: Said | None = None
    origin: Raw = ABSENT
    prompt_cache_requested: Raw = ABSENT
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
        try:
            return datetime.fromisoformat(self.timestamp or "").timestamp()
        except (ValueError, OverflowError):
            return None

    @property
    def blocks(self) -> list[Block]:
        """What the line adds to the conversation, as a request would show it to a router."""
        if self.attachment:
            was_typed = self.attachment == Attachment("queued_command", "prompt")
            return [SAID if was_typed else REMINDED] if was_typed or self.rendered else []
        if self.origin and view(self.origin, Origin) == Origin("task-notification"):
            return [REMINDED]
        return list(map(_outline, blocks_in(self.message.content))) if self.message else []


class _Kind(Struct):
    type: str


def _outline(block: Block) -> Block:
    """A `Raw` would keep its whole line in memory."""
    if block.type == "text":
        return REMINDED if block.is_reminder else SAID
    if block.type != "tool_result":
        return Block(block.type, id=block.id, name=block.name)
    inner = blocks_in(block.content) if is_array(block.content) else ()
    content = _TOOL_REFERENCE if any(b.type == "tool_reference" for b in inner) else ABSENT
    content = _REFUSAL if block.was_refused else content
    return Block(
        "tool_result", tool_use_id=block.tool_use_id, is_error=block.failed, content=content
    )


def read_lines(path: Path) -> Iterator[Line | None]:
    """None stands for a line that is damaged, or of no transcript."""
    with path.open("rb", buffering=1 << 18) as file:
        while data := file.readline(MAX_LINE_BYTES):
            if len(data) == MAX_LINE_BYTES and not data.endswith(b"\n"):
                while data and not data.endswith(b"\n"):
                    data = file.readline(1 << 20)
                yield None
            elif line := view(data, Line):
                yield line
            elif data := data.removeprefix(codecs.BOM_UTF8).strip():
                yield _read_odd(data)


def _read_odd(data: bytes) -> Line | None:
    # The client cuts long output wherever it likes, even between the halves of a character.
    data = mend_surrogates(data)
    kind = view(data, _Kind)
    # Lines of other types may use our fields' names in their own way.
    return (view(data, Line) or Line(kind.type)) if kind else None
