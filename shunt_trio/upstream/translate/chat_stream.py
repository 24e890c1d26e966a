"""Translates a stream of Chat Completions chunks into a Messages answer."""

from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from shunt_trio.upstream.translate.answer import (
    CALL_OVERHEAD,
    AnswerBuilder,
    Malformed,
    ToolCall,
    Unfinished,
)
from shunt_trio.upstream.translate.endings import reason_for
from shunt_trio.upstream.translate.events import StopReason
from shunt_trio.upstream.translate.translator import Translator, arguments_text, decode, usage_in
from shunt_trio.wire.rawjson import ABSENT, encode, raw


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _CallPiece(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Raw = ABSENT


class _ContentPart(Struct, gc=False):
    text: str = ""
    thinking: "str | list[_ContentPart]" = ""


class _Delta(Struct, gc=False):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_text: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[_CallPiece] | None = None
    function_call: _Function | None = None
    extra_content: Raw = ABSENT
    reasoning_opaque: str | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None
    usage: Any = None


class _Groq(Struct, gc=False):
    usage: Any = None
    error: Any = None


class _MiniMax(Struct, gc=False):
    status_code: Any = None


class _Chunk(Struct, gc=False):
    id: str | None = None
    object: str | None = None
    choices: list[_Choice] | None = None
    usage: Any = None
    error: Any = None
    x_groq: _Groq | None = None
    base_resp: _MiniMax | None = None


_CHUNK = Decoder(_Chunk)

SMALLEST_CUT_PROMPT = 1024  # Ollama cuts a prompt to half its window, which is at least 2,048.


class _Slot:
    """The tool call that is arriving at one index of `tool_calls`.

    Arguments can arrive before the tool's name does, and wait in `early` until then.
    """

    def __init__(self) -> None:
        self.id: str | None = None
        self.call: ToolCall | None = None
        self.early: list[str] = []
        self.extra_content = ABSENT

    def is_replaced_by(self, id: str | None, name: str | None, arguments: str) -> bool:
        """Return whether a piece with these members begins a new call at the same index.

        Some servers give every call the index 0, or no index at all.
        """
        if id and self.id:
            return id != self.id
        return bool(name and arguments.startswith("{") and self.call and self.call.is_whole)

    def require_name(self) -> None:
        """Raise `Malformed` if a call was begun here, but its name never came."""
        if not self.call and (self.id or self.early):
            raise Malformed("sent a tool call without a name")


class ChatTranslator(Translator):
    """Reads a Chat Completions stream, and writes the same answer as Messages events."""

    def __init__(self, answer: AnswerBuilder, least_prompt: int = 0) -> None:
        """An upstream that reports fewer prompt tokens than `least_prompt` has cut the prompt."""
        super().__init__(answer)
        self._least_prompt = least_prompt
        self._reason: StopReason | None = None
        self._slots: dict[int | None, _Slot] = {}
        self._latest: ToolCall | None = None
        self._has_content = False

    def read(self, name: bytes, data: bytes) -> None:
        """Translate one chunk, which may hold content, usage or an error."""
        if name in (b"ping", b"keepalive"):
            return
        chunk = decode(_CHUNK, data)
        groq = chunk.x_groq
        has_failed = chunk.base_resp and chunk.base_resp.status_code
        usage = chunk.usage or (groq and groq.usage)
        if usage:
            self.answer.count(usage_in(usage))
        if chunk.error or chunk.object == "error" or has_failed or (groq and groq.error):
            self.report(data)
            return
        if not self.answer.events.started:
            self.answer.start(chunk.id)
        if chunk.choices:
            self._read_choice(chunk.choices[0])

    def read_end(self, *, is_done: bool) -> None:
        """Finish the answer. That waits for the end, since `usage` follows `finish_reason`."""
        reason = self._reason or (self._implied_reason() if is_done else None)
        if reason is None:
            super().read_end(is_done=is_done)
            return
        for slot in self._slots.values():
            slot.require_name()
        read = self.answer.usage.prompt
        if SMALLEST_CUT_PROMPT <= read < self._least_prompt:
            raise Unfinished(
                f"read only {read} tokens of a much longer prompt, so its answer cannot be trusted."
                " Give the model a larger window, which for Ollama is OLLAMA_CONTEXT_LENGTH"
            )
        self.answer.finish(reason)

    def _implied_reason(self) -> StopReason | None:
        """Return how an answer ended that has `[DONE]` but no `finish_reason`, if it is whole.

        Whole calls show for themselves that nothing is missing. Text shows that only if a count of
        its tokens has come too, as it does from Snowflake.
        """
        calls = self.answer.calls
        if calls:
            return StopReason.TOOL_USE if all(call.is_whole for call in calls) else None
        return StopReason.END_TURN if self._has_content and self.answer.usage.output else None

    def _read_choice(self, choice: _Choice) -> None:
        """Pass on the usage, error or content of a chunk's choice, and note its stop reason.

        Raises `Unfinished` if the finish reason says that the upstream gave up.
        """
        if choice.usage:
            self.answer.count(usage_in(choice.usage))
        if choice.error:
            self.report(encode({"error": choice.error}))
            return
        if choice.delta:
            self._read_delta(choice.delta)
        if choice.message and not self.answer.events.blocks:
            # The server sent the whole message at once, though it was asked to stream.
            self._read_delta(choice.message)
        elif choice.message and choice.finish_reason:  # it supplies what the deltas did not
            content = None if self._has_content else choice.message.content
            calls = None if self._slots else choice.message.tool_calls
            self._read_delta(_Delta(content, tool_calls=calls))
        if choice.finish_reason:
            reason = reason_for(choice.finish_reason)
            if reason is None:
                raise Unfinished(f"gave up on the answer: {choice.finish_reason}")
            if self._reason in (None, StopReason.END_TURN):  # some say `stop` after the real one
                self._reason = reason

    def _read_delta(self, delta: _Delta) -> None:
        """Add a delta's reasoning, text and pieces of tool calls to the answer, in that order."""
        answer = self.answer
        if (
            delta.reasoning_content
            or delta.reasoning
            or delta.reasoning_text
            or delta.reasoning_details
        ):
            self._read_reasoning(delta)
        if delta.reasoning_opaque and answer.thinks:
            answer.reasoning.next.members["reasoning_opaque"] = raw(delta.reasoning_opaque)
        if delta.extra_content and answer.thinks and b"signature" in bytes(delta.extra_content):
            answer.reasoning.next.members["extra_content"] = delta.extra_content.copy()
        self._has_content |= bool(delta.content)
        if isinstance(delta.content, list):
            self._read_parts(delta.content)
        elif delta.content:
            answer.text(delta.content)
        elif delta.refusal:
            answer.text(delta.refusal)
        for piece in delta.tool_calls or ():
            self._read_call(piece)
        if delta.function_call and not delta.tool_calls:
            self._read_call(_CallPiece(function=delta.function_call))

    def _read_reasoning(self, delta: _Delta) -> None:
        """Add a delta's reasoning once, even if the server repeats it in several fields."""
        reasoning, details = self.answer.reasoning, delta.reasoning_details or ()
        thought = "".join(map(reasoning.add_detail, details)) if self.answer.thinks else ""
        for field in ("reasoning_content", "reasoning", "reasoning_text"):
            text = getattr(delta, field)
            if text:
                reasoning.next.field, thought = field, text
                break
        if thought:
            self.answer.thinking(thought)

    def _read_parts(self, parts: list[_ContentPart]) -> None:
        """Add the thinking and text of a `content` that is a list of parts, not a string."""
        for part in parts:
            inner = part.thinking
            thought = inner if isinstance(inner, str) else "".join(each.text for each in inner)
            if thought:
                self.answer.reasoning.next.field = "content"
                self.answer.thinking(thought)
            if part.text:
                self.answer.text(part.text)

    def _read_call(self, piece: _CallPiece) -> None:
        """Add a piece of a tool call, and begin the call as soon as its name is known."""
        answer = self.answer
        function = piece.function or _Function()
        arguments = arguments_text(function.arguments)
        slot = self._slots.get(piece.index)
        if not slot or slot.is_replaced_by(piece.id, function.name, arguments):
            if slot:
                slot.require_name()
            slot = self._slots[piece.index] = _Slot()
            answer.kept += CALL_OVERHEAD
        slot.id = slot.id or piece.id
        if len(piece.extra_content) > len("null"):
            slot.extra_content = piece.extra_content
            if slot.call:
                answer.reasoning.add_call(slot.call.id, piece.extra_content)
        if not slot.call and function.name:
            # No chunk says that a call is complete, and calls may interleave.
            if self._latest and self._latest.is_whole:
                answer.end_call(self._latest)
            slot.call = self._latest = answer.call(slot.id, function.name, slot.extra_content)
            arguments = "".join(slot.early) + arguments
        if slot.call:
            answer.arguments(slot.call, arguments)
        elif arguments:
            slot.early.append(arguments)
            answer.kept += len(arguments)
