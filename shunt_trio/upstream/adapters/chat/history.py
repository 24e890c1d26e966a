"""A conversation as Chat messages.

Results must directly follow the message that made the calls. So neighbouring assistant messages
become one, and whatever else is said before the next of them waits until the results are out.
"""

from typing import Any

from msgspec import Raw

from shunt_trio.upstream.adapters.base import Backend
from shunt_trio.upstream.adapters.names import CallIds
from shunt_trio.upstream.adapters.options import Flavor, flavor_of, thinks
from shunt_trio.upstream.adapters.parts import (
    OMITTED,
    Document,
    Image,
    Part,
    arguments,
    has_text,
    joined,
    part_of,
    texts_in,
)
from shunt_trio.upstream.adapters.signature import Signature
from shunt_trio.upstream.adapters.tools import Toolbox
from shunt_trio.wire.message import THINKING, Block
from shunt_trio.wire.rawjson import raw
from shunt_trio.wire.request import Request

_SEE_BELOW = raw("[the result is attached to the next user message]")


class ChatHistory:
    def __init__(self, request: Request, backend: Backend, toolbox: Toolbox, ids: CallIds) -> None:
        flavor = flavor_of(backend)
        self._request = request
        self._upstream = backend.upstream
        self._toolbox = toolbox
        self._ids = ids
        self._system_role = "developer" if flavor is Flavor.OPENAI else "user"
        self._takes_files = flavor in (Flavor.OPENAI, Flavor.OPENROUTER)
        self._demands_reasoning = flavor is Flavor.DEEPSEEK and thinks(request)
        self._messages: list[dict[str, Any]] = []
        self._waiting: list[dict[str, Any]] = []

    def messages(self) -> list[dict[str, Any]]:
        turn: list[Block] = []
        for message in self._request.messages:
            if message.role == "assistant":
                turn += message.blocks
                continue
            if turn:
                self._assistant(turn)
                turn = []
            if message.role != "system":
                self._user(message.blocks)
            elif texts := texts_in(message.blocks):
                self._waiting.append({"role": self._system_role, "content": joined(texts)})
        self._assistant(turn)
        return self._messages

    def _assistant(self, blocks: list[Block]) -> None:
        if self._waiting:
            self._messages += self._waiting
            self._waiting = []
        texts, calls, thoughts = [], [], []
        for block in blocks:
            if block.type == "tool_use" and block.id is not None and block.name is not None:
                function = {"name": self._toolbox.names[block.name], "arguments": arguments(block)}
                calls.append({"id": self._ids[block.id], "type": "function", "function": function})
            elif block.type == "text" and has_text(block.text):
                texts.append(block.text)
            elif block.type in THINKING and (signature := Signature.of(block, self._upstream)):
                thoughts.append((block.thinking, signature))
        if not texts and not calls:
            return
        message: dict[str, Any] = {"role": "assistant", "content": joined(texts) if texts else None}
        if calls:
            message["tool_calls"] = calls
            if self._demands_reasoning:
                message["reasoning_content"] = ""
        if thoughts:
            message |= _reasoning(thoughts)
        self._messages.append(message)

    def _user(self, blocks: list[Block]) -> None:
        attached: list[Part] = []
        said: list[Part] = []
        for block in blocks:
            if block.type == "tool_result" and block.tool_use_id is not None:
                id = self._ids[block.tool_use_id]
                parts = self._toolbox.result(block)
                if len(parts) == 1 and isinstance(parts[0], Raw):
                    content = parts[0]
                else:
                    content, media = self._split(parts)
                    for medium in media:
                        attached += (raw(f"From tool call {id}:"), medium)
                self._messages.append({"role": "tool", "tool_call_id": id, "content": content})
            elif part := part_of(block):
                said.append(self._expressible(part))
        if attached or said:
            self._waiting.append({"role": "user", "content": _content(attached + said)})

    def _split(self, result: list[Part]) -> tuple[Raw, list[Part]]:
        """A tool message holds only text."""
        parts = [self._expressible(part) for part in result]
        texts = [part for part in parts if isinstance(part, Raw)]
        media: list[Part] = [part for part in parts if not isinstance(part, Raw)]
        return _SEE_BELOW if media and not texts else joined(texts), media

    def _expressible(self, part: Part) -> Part:
        if isinstance(part, Document) and not (part.filename and self._takes_files):
            return OMITTED["document"]
        return part


def _reasoning(thoughts: list[tuple[Raw, Signature]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    written = [(signature.field, text) for text, signature in thoughts if has_text(text)]
    if written and (field := written[0][0]):
        fields[field] = joined([text for _, text in written], b"")
    if details := [detail for _, signature in thoughts for detail in signature.details]:
        fields["reasoning_details"] = details
    return fields


def _content(parts: list[Part]) -> object:
    texts = [part for part in parts if isinstance(part, Raw)]
    return joined(texts) if len(texts) == len(parts) else [_part(part) for part in parts]


def _part(part: Part) -> dict[str, object]:
    if isinstance(part, Raw):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url}}
    return {"type": "file", "file": {"file_data": part.url, "filename": part.filename}}
