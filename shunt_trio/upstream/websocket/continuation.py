"""What a turn sends on a WebSocket: only its new items if that is safe, and otherwise everything.

It is safe only if the model gets the same conversation as it would over HTTP. So every field but
`input` must be as it was, and `input` must be the last input, then the last output, then something
new. Only digests are kept between turns.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, Self

from msgspec import Raw, Struct, json

from shunt_trio.wire.rawjson import ABSENT, elements, encode, updated, view

MAX_BODY_BYTES = 16 << 20  # Making a frame takes several copies of the body.

# With one of these, the client itself keeps state on the server.
_SERVER_STATE = ("previous_response_id", "conversation", "background")
# These would mean something on a WebSocket that they do not mean over HTTP.
_SOCKET_FIELDS = ("type", "generate", "stream_id")
# Codex CLI's telemetry. It goes with every frame, and its members come in a new order each time.
_UNSEEN_BY_THE_MODEL = {"client_metadata": None}
_NOTHING: tuple[object, ...] = (None, "", [])


# For each function by its name, the JSON of each default value that its parameters declare.
_Defaults = dict[str, dict[str, bytes]]


class _Parameter(Struct):
    default: Raw = ABSENT


class _Parameters(Struct):
    properties: dict[str, Raw] = {}


class _Tool(Struct):
    name: str = ""
    parameters: _Parameters | None = None
    tools: "list[_Tool]" = []  # of a namespace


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
    defaults: _Defaults

    def answered(self, response_id: str, output: Sequence[Raw]) -> Previous:
        """Return what the next turn needs to continue from the response to this request."""
        meaning = _digest_of_meaning(output, self.defaults)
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
        fields = hashlib.sha256(encode(updated(self.fields, _UNSEEN_BY_THE_MODEL))).digest()
        defaults = _defaults_of(self.fields.get("tools", ABSENT))
        start, whole = _digests(self.items, previous.input_count if previous else 0)
        message: dict[str, object] = {**self.fields, "type": "response.create", "input": self.items}
        new: list[Raw] = []
        if previous and (fields, start) == (previous.fields, previous.input):
            new = self._items_after(previous, defaults)
        if previous and new:
            message |= {"previous_response_id": previous.response_id, "input": new}
        sending = Sending(bool(new), fields, len(self.items), whole, defaults)
        return encode(message).decode(), sending

    def _items_after(self, previous: Previous, defaults: _Defaults) -> list[Raw]:
        """Return the items that follow the previous output, or none if that output is not there."""
        end = previous.input_count + previous.output_count
        returned = self.items[previous.input_count : end]
        return self.items[end:] if _digest_of_meaning(returned, defaults) == previous.output else []


def _defaults_of(tools: Raw) -> _Defaults:
    """Return the defaults that a request's tools declare."""
    defaults: _Defaults = {}
    for tool in view(tools, list[_Tool]) or []:
        for function in tool.tools or [tool]:
            properties = function.parameters.properties if function.parameters else {}
            stated = {name: view(schema, _Parameter) for name, schema in properties.items()}
            values = {name: bytes(each.default) for name, each in stated.items() if each}
            # Two namespaces may each have a function of this name, with different defaults.
            defaults[function.name] = {} if function.name in defaults else values
    return defaults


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


def _digest_of_meaning(items: Sequence[Raw], defaults: _Defaults) -> bytes:
    """Return a digest that is the same for output items as received and as sent back."""
    hasher = hashlib.sha256()
    for item in items:
        try:
            hasher.update(json.encode(_meaning(json.decode(item), defaults), order="sorted"))
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
            hasher.update(item)  # An odd item is the same only if its bytes are.
    return hasher.digest()


def _meaning(item: Any, defaults: _Defaults) -> object:
    """Return an item without what differs between its two forms and tells the model nothing.

    That is its status, its id, empty members, and how its text or arguments are spelled. It is also
    an argument that has its default value: Claude Code adds `"replace_all": false` to an edit.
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
        given, usual = json.decode(item.get("arguments", "{}")), defaults.get(item["name"], {})
        item["arguments"] = {
            name: value for name, value in given.items() if encode(value) != usual.get(name)
        }
    return item


def _filled(members: Any) -> Any:
    """Return an object without its members that are null or empty."""
    return {name: value for name, value in members.items() if value not in _NOTHING}
