"""What a turn sends on a WebSocket: only its new items if that is safe, and otherwise everything.

It is safe only if the model gets the same conversation as it would over HTTP. So every field but
`input` must be as it was, and `input` must be the last input, then the last output, then something
new. Only digests are kept between turns.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, Self

from msgspec import Raw, Struct, json

from shunt_trio.wire.rawjson import ABSENT, elements, encode, view

MAX_BODY_BYTES = 16 << 20  # Making a frame takes several copies of the body.

# With one of these, the client itself keeps state on the server.
_SERVER_STATE = ("previous_response_id", "conversation", "background")
# These would mean something on a WebSocket that they do not mean over HTTP.
_SOCKET_FIELDS = ("type", "generate", "stream_id")
_NOTHING: tuple[object, ...] = (None, "", [])


class Previous(Struct, frozen=True):
    """The latest response of a socket, and the request that it answered."""

    response_id: str
    fields: bytes  # a digest of everything but `input`
    input_count: int
    input: bytes  # a digest of the input items
    output_count: int
    output: bytes  # a digest of what the output items mean


class Sending(Struct, frozen=True):
    """What is remembered of a request while its answer arrives."""

    is_continued: bool
    fields: bytes
    input_count: int
    input: bytes

    def answered(self, response_id: str, output: Sequence[Raw]) -> Previous:
        """Return what the next turn needs to continue from the response to this request."""
        meaning = _digest_of_meaning(output)
        return Previous(
            response_id, self.fields, self.input_count, self.input, len(output), meaning
        )


class Body(Struct, frozen=True):
    """The body of a Responses request, taken apart."""

    fields: dict[str, Raw]  # without `input` and `stream`
    items: list[Raw]
    is_streamed: bool

    @classmethod
    def parse(cls, parts: Sequence[memoryview]) -> Self | None:
        """Return the body that `parts` make up, or None if it has to go over HTTP."""
        if sum(map(len, parts)) > MAX_BODY_BYTES:
            return None
        text = b"".join(parts)
        fields = view(text, dict[str, Raw]) or {}
        if any(view(fields.get(name, ABSENT), object) for name in _SERVER_STATE):
            return None
        if not fields.keys().isdisjoint(_SOCKET_FIELDS):
            return None
        items = elements(fields.pop("input", ABSENT))
        if not items or not _is_utf8(text):
            return None
        is_streamed = bool(view(fields.pop("stream", ABSENT), bool))
        fields.pop("background", None)
        return cls(fields, items, is_streamed)

    def frame(self, previous: Previous | None) -> tuple[str, Sending]:
        """Return the `response.create` message for this body, and what to remember of it.

        The message continues from `previous` if that is safe.
        """
        fields = hashlib.sha256(encode(self.fields)).digest()
        start, whole = _digests(self.items, previous.input_count if previous else 0)
        message: dict[str, object] = {**self.fields, "type": "response.create", "input": self.items}
        new = self._new_items(previous, fields, start) if previous else []
        if previous and new:
            message |= {"previous_response_id": previous.response_id, "input": new}
        return encode(message).decode(), Sending(bool(new), fields, len(self.items), whole)

    def _new_items(self, previous: Previous, fields: bytes, start: bytes) -> list[Raw]:
        """Return the items that follow `previous`, or none if this body does not extend it."""
        if (fields, start) != (previous.fields, previous.input):
            return []
        end = previous.input_count + previous.output_count
        returned = self.items[previous.input_count : end]
        return self.items[end:] if _digest_of_meaning(returned) == previous.output else []


def _is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True


def _digests(items: list[Raw], count: int) -> tuple[bytes, bytes]:
    """Return a digest of the first `count` items and one of them all, in a single pass."""
    hasher = hashlib.sha256()
    digests = []
    for run in items[:count], items[count:]:
        for item in run:
            hasher.update(item)
            hasher.update(b",")
        digests.append(hasher.digest())
    return digests[0], digests[1]


def _digest_of_meaning(items: Sequence[Raw]) -> bytes:
    """Return a digest that is the same for output items as received and as sent back."""
    hasher = hashlib.sha256()
    for item in items:
        try:
            hasher.update(json.encode(_meaning(json.decode(item)), order="sorted"))
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
            hasher.update(item)  # An odd item is the same only if its bytes are.
    return hasher.digest()


def _meaning(item: Any) -> object:
    """Return an item without what differs between its two forms and tells the model nothing.

    That is its status, its id, empty members, and how its text or arguments are spelled.
    """
    item = _filled(item)
    item.pop("status", None)
    kind = item.setdefault("type", "message")
    if kind not in ("reasoning", "item_reference"):  # These two are known by their ids.
        item.pop("id", None)
    if kind == "message":
        content = item.get("content", [])
        parts = [{"type": "output_text", "text": content}] if isinstance(content, str) else content
        item["content"] = [_filled(part) for part in parts]
    elif kind == "reasoning":  # A client of Messages keeps the summary's parts as one text.
        item["summary"] = "\n\n".join(part["text"] for part in item.get("summary", []))
    elif kind == "function_call":
        item["arguments"] = json.decode(item.get("arguments", "{}"))
    return item


def _filled(members: Any) -> Any:
    return {name: value for name, value in members.items() if value not in _NOTHING}
