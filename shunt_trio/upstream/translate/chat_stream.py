"""Chat Completions chunks, read into an answer."""

from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from shunt_trio.upstream.translate.answer import (
    CALL_OVERHEAD,
    Answer,
    Malformed,
    ToolCall,
    Unfinished,
)
from shunt_trio.upstream.translate.events import StopReason
from shunt_trio.upstream.translate.translator import Translator, arguments_text, decode, figure
from shunt_trio.wire.rawjson import encode

_STOP_REASONS = {
    "length": StopReason.MAX_TOKENS,
    "model_length": StopReason.MAX_TOKENS,
    "content_filter": StopReason.REFUSAL,
}
# OpenRouter, vLLM and DeepSeek each have a word for giving up half way.
_GAVE_UP = {"error", "abort", "insufficient_system_resource"}


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _CallPiece(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _ContentPart(Struct, gc=False):
    text: str = ""


class _Delta(Struct, gc=False):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[_CallPiece] | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None
    usage: Any = None


class _Chunk(Struct, gc=False):
    id: str | None = None
    object: str | None = None
    choices: list[_Choice] | None = None
    usage: Any = None
    error: Any = None


_CHUNK = Decoder(_Chunk)


class _Slot:
    """A call's place in `tool_calls`. Arguments can come before the name does."""

    def __init__(self) -> None:
        self.id: str | None = None
        self.call: ToolCall | None = None
        self.early: list[str] = []

    def is_over(self, id: str | None, name: str | None, arguments: str) -> bool:
        """Whether a piece begins another call. Some servers number every call 0, or not at all."""
        if id and self.id:
            return id != self.id
        return bool(name and arguments.startswith("{") and self.call and self.call.is_whole)

    def vacate(self) -> None:
        if not self.call and (self.id or self.early):
            raise Malformed("sent a tool call without a name")


class ChatTranslator(Translator):
    def __init__(self, answer: Answer) -> None:
        super().__init__(answer)
        self._finish_reason = ""
        self._slots: dict[int | None, _Slot] = {}
        self._latest: ToolCall | None = None

    def read(self, name: bytes, data: bytes) -> None:
        if name in (b"ping", b"keepalive"):
            return
        chunk = decode(_CHUNK, data)
        if chunk.error or chunk.object == "error":
            self.report(data)
            return
        if not self.answer.events.started:
            self.answer.start(chunk.id)
        if chunk.usage:
            self._count(chunk.usage)
        if chunk.choices:
            self._read_choice(chunk.choices[0])

    def read_end(self) -> None:
        """Only now is the answer finished, since `usage` follows `finish_reason`."""
        if not self._finish_reason:
            super().read_end()
            return
        for slot in self._slots.values():
            slot.vacate()
        if self.answer.reasoning.details:
            self.answer.thinking("")
        self.answer.finish(_STOP_REASONS.get(self._finish_reason))

    def _read_choice(self, choice: _Choice) -> None:
        if choice.error:
            self.report(encode({"error": choice.error}))
            return
        if choice.usage:
            self._count(choice.usage)
        if choice.delta:
            self._read_delta(choice.delta)
        if choice.finish_reason:
            if choice.finish_reason in _GAVE_UP:
                raise Unfinished(f"gave up on the answer: {choice.finish_reason}")
            self._finish_reason = choice.finish_reason

    def _read_delta(self, delta: _Delta) -> None:
        answer = self.answer
        if delta.reasoning_details and answer.thinks:
            for detail in delta.reasoning_details:
                answer.reasoning.add_detail(detail)
        if thought := delta.reasoning_content or delta.reasoning:
            answer.reasoning.field = "reasoning_content" if delta.reasoning_content else "reasoning"
            answer.thinking(thought)
        if text := delta.content or delta.refusal:
            answer.text(text if isinstance(text, str) else "".join(part.text for part in text))
        for piece in delta.tool_calls or ():
            self._read_call(piece)

    def _read_call(self, piece: _CallPiece) -> None:
        answer = self.answer
        function = piece.function or _Function()
        arguments = arguments_text(function.arguments)
        slot = self._slots.get(piece.index)
        if not slot or slot.is_over(piece.id, function.name, arguments):
            if slot:
                slot.vacate()
            slot = self._slots[piece.index] = _Slot()
            answer.kept += CALL_OVERHEAD
        slot.id = slot.id or piece.id
        if not slot.call and function.name:
            # No chunk says that a call is complete, and calls may interleave.
            if self._latest and self._latest.is_whole:
                answer.end_call(self._latest)
            slot.call = self._latest = answer.call(slot.id, function.name)
            arguments = "".join(slot.early) + arguments
        if slot.call:
            answer.arguments(slot.call, arguments)
        elif arguments:
            slot.early.append(arguments)
            answer.kept += len(arguments)

    def _count(self, usage: Any) -> None:
        details = "prompt_tokens_details"
        self.answer.count(
            prompt=figure(usage, "prompt_tokens"),
            cached=figure(usage, details, "cached_tokens")
            or figure(usage, "prompt_cache_hit_tokens"),
            written=figure(usage, details, "cache_write_tokens"),
            output=figure(usage, "completion_tokens"),
        )
