"""A Messages request: its bytes, views of them on demand, and edits that spare the rest."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Self, TypeVar

from msgspec import Raw, Struct

from shunt_trio.wire import rawjson
from shunt_trio.wire.message import (
    Block,
    Message,
    blocks_in,
    raw_blocks,
    text_block,
)
from shunt_trio.wire.response import ApiError
from shunt_trio.wire.segments import Finder, Segment, joined

T = TypeVar("T")
Buffer = bytes | bytearray

COPIED_BYTES = 32 << 10  # to copy this much is cheaper than to send it as a part of its own

# Decoded, a value can take a hundred times the bytes that it is written in. A session that fills
# a window of a million tokens has about a tenth of this many.
MAX_VALUES = 500_000


class _OutputConfig(Struct):
    effort: str | None = None


def effort_in(output_config: Raw) -> str:
    """Return the `effort` in an `output_config` object, or "" if it has none."""
    return (rawjson.view(output_config, _OutputConfig) or _OutputConfig()).effort or ""


def _output_configs(messages: Sequence[Message]) -> list[Raw]:
    """Return the `output_config` of each message that has its own, oldest first."""
    return [message.output_config for message in messages if message.output_config]


def read_object(body: Buffer) -> tuple[dict[str, Raw], Buffer]:
    """Return the members of a request's body, and that body with any lone surrogates mended.

    Raises `ApiError` for anything but a JSON object, and for one with too many values.
    """
    if rawjson.has_values(body, MAX_VALUES):
        raise ApiError(413, f"the request body has too many values: {MAX_VALUES} or more")
    try:
        return rawjson.members(body), body
    except ApiError:
        body = rawjson.mend_surrogates(body)
        return rawjson.members(body), body


class Request:
    """A Messages request, whose fields are decoded only when they are asked for.

    It is immutable: an edit returns a new request. Until it is edited, `body` is the client's own
    bytes.
    """

    # It came in another protocol, so its client has not shaped it for any Claude model.
    is_translated = False

    def __init__(
        self,
        fields: dict[str, Raw],
        body: Buffer | None = None,
        segments: list[Segment] | None = None,
    ) -> None:
        self.fields = fields
        self.segments = segments or [Segment(self.raw("messages"))]  # together, the messages
        self._body = body
        self.model = self.get("model", str) or ""

    @classmethod
    def parse(cls, body: Buffer) -> Self:
        """Return the request in `body`.

        Raises `ApiError` for anything but a JSON object with a string `model`.
        """
        return cls(*read_object(body)).checked()

    def checked(self) -> Self:
        """Return this request. Raises `ApiError` if its `model` is missing or is not a string."""
        if not self.model and self.get("model", str) is None:
            raise ApiError(400, "model: a string is required")
        self.messages  # noqa: B018 - every path needs them, and a large body is in a thread now
        return self

    @classmethod
    def of(cls, **fields: object) -> Self:
        """Return a request that has these fields, for a call that the gateway makes itself."""
        return cls(rawjson.updated({}, fields))

    @property
    def body(self) -> Buffer:
        """The request as JSON. After an edit, it is encoded when it is first asked for."""
        return rawjson.encode(self.fields) if self._body is None else self._body

    @property
    def size(self) -> int:
        """The approximate length of `body` in bytes, worked out without encoding it."""
        return sum(map(len, self.fields.values()))

    def parts(self) -> list[memoryview]:
        """Return the body in pieces to be sent in order, which avoids copying a long history."""
        if self._body or len(self.raw("messages")) <= COPIED_BYTES:
            return [memoryview(self.body)]
        # No JSON text holds a NUL, so one can stand in for the messages.
        others = rawjson.encode(self.fields | {"messages": Raw(b"\0")})
        at, view = others.index(b"\0"), memoryview(others)
        return [view[:at], memoryview(self.raw("messages")), view[at + 1 :]]

    def raw(self, name: str) -> Raw:
        """Return a field's undecoded JSON, or `ABSENT` if the request has no such field."""
        return self.fields.get(name, rawjson.ABSENT)

    def get(self, name: str, shape: type[T]) -> T | None:
        """Return a field's value, or None if it is missing or of another shape."""
        return rawjson.view(self.raw(name), shape)

    @property
    def stream(self) -> bool:
        """Whether the client asks for a streamed answer."""
        return bool(self.get("stream", bool))

    @property
    def effort(self) -> str:
        """The effort for this turn. One on a system message replaces the top-level one."""
        configs = self.found(_output_configs)
        efforts = map(effort_in, reversed([self.raw("output_config"), *configs]))
        return next(filter(None, efforts), "")

    @cached_property
    def messages(self) -> list[Message]:
        """The decoded messages of the conversation."""
        return joined([segment.messages for segment in self.segments])

    def found(self, finder: Finder[T]) -> list[T]:
        """Return what `finder` finds in all the messages, reusing what it found in earlier turns.

        `finder` is run on one segment at a time, so it must judge each message by itself.
        """
        return joined([segment.found(finder) for segment in self.segments])

    @cached_property
    def system(self) -> list[Block]:
        """The blocks of the system prompt."""
        return blocks_in(self.raw("system"))

    def raw_messages(self) -> list[Raw]:
        """Return the JSON of each of `messages`, to be edited."""
        messages = joined([segment.raw_messages for segment in self.segments])
        if len(messages) != len(self.messages):  # the stack is deeper now than when they were read
            raise ApiError(400, rawjson.TOO_DEEP)
        return messages

    def replace(self, **changes: object) -> "Request":
        """Return a copy of the request with these fields set. A value of None removes the field."""
        segments = None if "messages" in changes else self.segments
        messages = changes.get("messages")
        if messages and isinstance(messages, list):
            changes["messages"] = Raw(rawjson.encode_large(messages, self.size))
            segments = self._segments_for(messages)
        edited = Request(rawjson.updated(self.fields, changes), None, segments)
        edited.is_translated = self.is_translated
        if "messages" not in changes and "messages" in vars(self):
            edited.messages = self.messages
        return edited

    def as_translated(self) -> "Request":
        """Return this request, marked as translated from another protocol."""
        marked = copy(self)
        marked.is_translated = True
        return marked

    def _segments_for(self, messages: list[Raw]) -> list[Segment] | None:
        """Return the segments for edited `messages`, reusing any before the first change."""
        kept, at = [], 0
        for segment in self.segments[:-1]:
            if messages[at : at + len(segment.raw_messages)] != segment.raw_messages:
                break
            kept.append(segment)
            at += len(segment.raw_messages)
        return [*kept, Segment(rawjson.encode(messages[at:]))] if kept else None

    def with_system_note(self, note: str) -> "Request":
        """Return the request with `note` as its last `system` block. A malformed `system` stays."""
        system = self.raw("system")
        if system and not rawjson.is_string(system) and not rawjson.is_array(system):
            return self
        return self.replace(system=[*raw_blocks(system), text_block(note)])
