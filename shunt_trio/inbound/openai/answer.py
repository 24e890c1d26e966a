"""Follows a Messages answer block by block, for a subclass to write in the client's protocol.

A streamed answer and a whole one take the same path, so they cannot differ in what they say. The
client gets either an ending that the upstream really gave, or an error. A tool call that the token
limit cut short is never handed over as finished.
"""

import time
from abc import ABC, abstractmethod
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from shunt_trio.inbound.openai.content import Object
from shunt_trio.inbound.openai.errors import error_response, for_openai
from shunt_trio.inbound.openai.options import Asked
from shunt_trio.inbound.openai.reasoning import AnswerMemory
from shunt_trio.inbound.protocol import Writer
from shunt_trio.inbound.relayed_responses import RelayWriter
from shunt_trio.upstream.failures import meant_status
from shunt_trio.upstream.translate.events import StopReason
from shunt_trio.upstream.translate.names import random_id
from shunt_trio.wire import sse
from shunt_trio.wire.headers import EVENT_STREAM, JSON, find
from shunt_trio.wire.rawjson import ABSENT, encode, view
from shunt_trio.wire.response import ApiError, Response
from shunt_trio.wire.usage import Usage

MAX_ANSWER_BYTES = 64 << 20
CUT_SHORT = (StopReason.MAX_TOKENS, StopReason.WINDOW_FULL)
PAUSED = "pause_turn"  # Claude has stopped in a long run of searches, and wants to go on

_UNREADABLE = ApiError(502, "the upstream's answer is not valid Messages")
_UNFINISHED = ApiError(502, "the upstream's answer ended before it was complete")
_TOO_LARGE = ApiError(502, f"the upstream's answer is larger than {MAX_ANSWER_BYTES} bytes")


class _Opening(Struct):
    """The members of a block that are read."""

    type: str
    id: str = ""
    name: str = ""
    text: str = ""
    thinking: str = ""
    signature: str | None = None
    input: Raw = ABSENT
    citations: list[dict[str, Any]] | None = None


class _Delta(Struct, gc=False):
    text: str = ""
    thinking: str = ""
    partial_json: str = ""
    signature: str = ""
    citation: dict[str, Any] | None = None
    stop_reason: str | None = None


class _Message(Struct):
    content: list[Raw]
    model: str = ""
    stop_reason: str | None = None
    usage: Raw = ABSENT


class _Event(Struct, gc=False):
    type: str
    index: int = 0
    message: _Message | None = None
    content_block: Raw = ABSENT
    delta: _Delta | None = None
    usage: Raw = ABSENT


class AnswerBlock:
    """One block of the answer, as far as it has come."""

    def __init__(self, data: Raw) -> None:
        opening, members = view(data, _Opening), view(data, Object)
        if opening is None or members is None:
            raise _UNREADABLE
        if opening.type == "tool_use" and not (opening.id and opening.name):
            raise _UNREADABLE
        self.type, self.id, self.name = opening.type, opening.id, opening.name
        self.first_piece = opening.text or opening.thinking
        self.pieces: list[str] = []  # of its text, its thinking or its arguments
        self.signature = opening.signature or ""
        self.citations = opening.citations or []
        self._input = str(opening.input, "utf-8", "replace") or "{}"
        self._members = members

    @property
    def text(self) -> str:
        """The block's text or thinking, as far as it has come."""
        return "".join(self.pieces)

    @property
    def arguments(self) -> str:
        """A call's input, as JSON. Claude streams nothing at all for a call without any."""
        return self.text or self._input

    def whole(self) -> Object:
        """Return the block as the model must get it back."""
        if self.type == "text":
            return {"type": "text", "text": self.text}
        if self.type == "thinking":
            return {"type": "thinking", "thinking": self.text, "signature": self.signature}
        if "input" in self._members:
            return self._members | {"input": view(self.arguments.encode(), Object) or {}}
        return self._members


def cited_pages(blocks: list[AnswerBlock]) -> list[Object]:
    """Return the web pages that text blocks cite, each with the span of the text that it backs."""
    pages, start = [], 0
    for block in blocks:
        span = {"start_index": start, "end_index": start + len(block.text)}
        pages += [
            {"url": cited["url"], "title": cited.get("title") or "", **span}
            for cited in block.citations
            if "url" in cited
        ]
        start = span["end_index"]
    return pages


class AnswerWriter(Writer, ABC):
    """Writes the answer to one request in the client's protocol."""

    ping = RelayWriter.ping

    def __init__(self, asked: Asked, memory: AnswerMemory, advice_on_keys: str) -> None:
        """Prepare to answer the request `asked`.

        `advice_on_keys` is added to the error if an upstream answers that it lacks a credential.
        """
        self._advice_on_keys = advice_on_keys
        self._tools = asked.tools
        self._wants_usage = asked.wants_usage
        self._memory = memory
        self._model = asked.common.model
        self._token = random_id("shunt")  # makes the ids of this answer unique
        self._created = int(time.time())
        self._usage = Usage()
        self._stop_reason: str | None = None
        self._frames: list[bytes] = []
        self._block: AnswerBlock | None = None  # it ends when the next begins, or the answer does
        self._index = -1
        self._size = 0
        self._has_begun = self._has_ended = False

    def events(self, frames: bytes) -> bytes:
        """Return the client's frames for a run of whole Messages frames. There may be none."""
        self._size += len(frames)
        for name, data in sse.parse(frames):
            if self._has_ended:
                break
            try:
                self._take(name, data)
            except ApiError as error:
                self._has_ended = True
                self._fail(error)
        written, self._frames = b"".join(self._frames), []
        return written

    def end_of_stream(self) -> bytes:
        """Return the frames of an error if the answer is unfinished, and otherwise nothing."""
        return self.events(_UNFINISHED.frame())

    def whole(self, response: Response) -> Response:
        """Return the client's response for a message, an error or a stream that was held."""
        if response.status != 200:
            return error_response(self._error_in(response), response)
        if find(response.headers, b"content-type").startswith(EVENT_STREAM[1]):
            return replace(response, body=self.events(response.body) + self.end_of_stream())
        try:
            self._take_whole(response.body)
        except ApiError as error:
            return error_response(error, response)
        return Response(200, response.headers, encode(self._document())).with_headers([JSON])

    def _error_in(self, response: Response) -> ApiError:
        """Return the error in a response, worded for OpenAI's clients."""
        error = for_openai(response.status, response.body)
        if error.status == 401 and self._advice_on_keys and not response.own_error:
            return ApiError(401, f"{error.message.rstrip('.')}. {self._advice_on_keys}")
        return error

    def _take(self, name: bytes, data: bytes) -> None:
        """Handle one event of the Messages stream.

        Raises `ApiError` for an error or a bad event.
        """
        event = view(data, _Event)
        if name == b"error" or (event and event.type == "error"):
            raise for_openai(meant_status(None, data), data)
        if event is None:
            if name.startswith((b"message_", b"content_block_")):
                raise _UNREADABLE
        elif event.type == "content_block_delta" and event.delta:
            self._take_delta(event.index, event.delta)
        elif event.type == "content_block_start":
            self._index = event.index
            self._take_block(event.content_block)
        elif event.type == "message_start" and event.message:
            self._take_opening(event.message)
        elif event.type == "message_delta" and event.delta:
            self._stop_reason = event.delta.stop_reason or self._stop_reason
            self._usage = self._usage.updated(event.usage)
        elif event.type == "message_stop":
            self._take_ending()

    def _take_whole(self, body: bytes) -> None:
        """Handle an answer that came as one JSON message, by the same steps as a stream."""
        message = view(body, _Message)
        if message is None:
            raise _UNREADABLE
        self._take_opening(message)
        self._take_ending()

    def _take_opening(self, message: _Message) -> None:
        """Begin the answer with the model, usage and any blocks of its opening message."""
        if self._has_begun:
            raise _UNREADABLE
        self._model = message.model or self._model
        self._usage = self._usage.updated(message.usage)
        self._stop_reason = message.stop_reason
        self._has_begun = True
        self._begin_answer()
        for block in message.content:
            self._take_block(block)

    def _take_block(self, data: Raw) -> None:
        """End the open block, if there is one, and begin the block whose JSON is `data`."""
        if not self._has_begun:
            raise _UNREADABLE
        if self._block:
            self._end_block(self._block)
        self._block = block = AnswerBlock(data)
        self._begin_block(block)
        self._take_piece(block, block.first_piece)

    def _take_delta(self, index: int, delta: _Delta) -> None:
        """Add a delta's piece, signature or citation to the open block.

        Raises `ApiError` if `index` is not that of the open block, or the answer is too large.
        """
        block = self._block
        if block is None or index != self._index:
            raise _UNREADABLE
        if self._size > MAX_ANSWER_BYTES:
            raise _TOO_LARGE
        block.signature += delta.signature
        if delta.citation:
            block.citations.append(delta.citation)
        self._take_piece(block, delta.text or delta.thinking or delta.partial_json)

    def _take_piece(self, block: AnswerBlock, piece: str) -> None:
        """Add a piece of text, thinking or arguments to `block` and write it, unless empty."""
        if piece:
            block.pieces.append(piece)
            self._add_piece(block, piece)

    def _take_ending(self) -> None:
        """End the last block, unless it is an interrupted tool call, and then end the answer.

        Raises `ApiError` if the answer never began, or has no stop reason.
        """
        if not self._has_begun or not self._stop_reason:
            raise _UNFINISHED
        is_interrupted = self._stop_reason in (*CUT_SHORT, StopReason.REFUSAL)
        if self._block and not (is_interrupted and self._block.type.endswith("tool_use")):
            self._end_block(self._block)
        self._has_ended = True
        self._end_answer()

    @abstractmethod
    def _begin_answer(self) -> None:
        """Write what opens a stream."""

    @abstractmethod
    def _begin_block(self, block: AnswerBlock) -> None:
        """Write what opens a block."""

    @abstractmethod
    def _add_piece(self, block: AnswerBlock, piece: str) -> None:
        """Write a piece of a block's text, thinking or arguments."""

    @abstractmethod
    def _end_block(self, block: AnswerBlock) -> None:
        """Write what ends a block. This is not called for a tool call that was cut short."""

    @abstractmethod
    def _end_answer(self) -> None:
        """Write what ends a stream, by `_stop_reason`."""

    @abstractmethod
    def _fail(self, error: ApiError) -> None:
        """Write an error that ends a stream."""

    @abstractmethod
    def _document(self) -> Object:
        """Return the whole answer, once it has ended."""
