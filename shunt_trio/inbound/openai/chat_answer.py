"""Writes a Messages answer as a completion of OpenAI's Chat Completions API."""

from shunt_trio.inbound.openai.answer import (
    CUT_SHORT,
    PAUSED,
    AnswerBlock,
    AnswerWriter,
    cited_pages,
)
from shunt_trio.inbound.openai.content import Object
from shunt_trio.inbound.openai.options import Asked
from shunt_trio.inbound.openai.reasoning import AnswerMemory
from shunt_trio.inbound.openai.tools import free_form_text
from shunt_trio.upstream.translate.events import StopReason
from shunt_trio.upstream.translate.options import present
from shunt_trio.wire.rawjson import encode
from shunt_trio.wire.response import ApiError

_UNFINISHED: dict[str | None, str] = {
    **dict.fromkeys((*CUT_SHORT, PAUSED), "length"),
    StopReason.REFUSAL: "content_filter",
}


class ChatWriter(AnswerWriter):
    """Writes one completion, as chunks or whole."""

    def __init__(self, asked: Asked, memory: AnswerMemory, advice_on_keys: str) -> None:
        super().__init__(asked, memory, advice_on_keys)
        self._blocks: list[AnswerBlock] = []  # those that have ended
        self._calls: list[Object] = []

    def _heading(self, kind: str) -> Object:
        id = f"chatcmpl-{self._token}"
        return {"id": id, "object": kind, "created": self._created, "model": self._model}

    def _emit_chunk(self, **fields: object) -> None:
        chunk = self._heading("chat.completion.chunk") | fields
        self._frames.append(b"data: %b\n\n" % encode(chunk))

    def _emit(self, finish_reason: str | None = None, **delta: object) -> None:
        """Write a chunk that has this `delta`."""
        self._emit_chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _emit_call(self, **fields: object) -> None:
        """Write a chunk with some fields of the present tool call. Calls are numbered from 0."""
        self._emit(tool_calls=[{"index": len(self._calls), **fields}])

    def _streams_arguments(self, block: AnswerBlock) -> bool:
        return block.type == "tool_use" and not self._tools.called(block.name).is_free_form

    def _begin_answer(self) -> None:
        self._emit(role="assistant", content="")

    def _begin_block(self, block: AnswerBlock) -> None:
        if self._streams_arguments(block):
            function = {"name": self._tools.called(block.name).name, "arguments": ""}
            self._emit_call(id=block.id, type="function", function=function)

    def _add_piece(self, block: AnswerBlock, piece: str) -> None:
        if block.type == "text":
            self._emit(content=piece)
        elif block.type == "thinking":
            self._emit(reasoning_content=piece)
        elif self._streams_arguments(block):
            self._emit_call(function={"arguments": piece})

    def _end_block(self, block: AnswerBlock) -> None:
        self._blocks.append(block)
        if block.type != "tool_use":
            return
        tool = self._tools.called(block.name)
        if tool.is_free_form:
            custom = {"name": tool.name, "input": free_form_text(block.arguments)}
            call = {"id": block.id, "type": "custom", "custom": custom}
            self._emit_call(**call)
        else:
            function = {"name": tool.name, "arguments": block.arguments}
            call = {"id": block.id, "type": "function", "function": function}
            if not block.pieces:
                self._emit_call(function={"arguments": block.arguments})
        self._calls.append(call)

    def _end_answer(self) -> None:
        said = [block for block in self._blocks if block.type != "text" or block.text.strip()]
        self._memory.keep([block.whole() for block in said])
        annotations = self._annotations()
        if annotations:
            self._emit(annotations=annotations)
        self._emit(self._finish_reason())
        if self._wants_usage:
            self._emit_chunk(choices=[], usage=self._tokens())
        self._frames.append(b"data: [DONE]\n\n")

    def _fail(self, error: ApiError) -> None:
        """Write an error that ends the stream.

        opencode retries only if the error's text has words such as `server_error`, so a 5xx gets
        that type.
        """
        if error.status >= 500:
            error = ApiError(error.status, error.message, "server_error")
        self._frames.append(b"data: %b\n\n" % error.openai_body())

    def _annotations(self) -> list[Object]:
        pages = cited_pages([block for block in self._blocks if block.type == "text"])
        return [{"type": "url_citation", "url_citation": page} for page in pages]

    def _finish_reason(self) -> str:
        return _UNFINISHED.get(self._stop_reason, "tool_calls" if self._calls else "stop")

    def _tokens(self) -> Object:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cache_read},
        }

    def _document(self) -> Object:
        text = "".join([block.text for block in self._blocks if block.type == "text"])
        thinking = "".join([block.text for block in self._blocks if block.type == "thinking"])
        message = {
            "role": "assistant",
            "content": None if self._calls and not text else text,
            **present(reasoning_content=thinking or None, tool_calls=self._calls or None),
            **present(annotations=self._annotations() or None),
        }
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason()}
        return self._heading("chat.completion") | {"choices": [choice], "usage": self._tokens()}
