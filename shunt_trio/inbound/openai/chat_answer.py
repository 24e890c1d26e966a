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
        """Return the fields that a completion and its chunks share, with `kind` as `object`."""
        id = f"chatcmpl-{self._token}"
        return {"id": id, "object": kind, "created": self._created, "model": self._model}

    def _emit_chunk(self, **fields: object) -> None:
        """Write one `chat.completion.chunk` to the stream, with `fields` after its heading."""
        chunk = self._heading("chat.completion.chunk") | fields
        self._frames.append(b"data: %b\n\n" % encode(chunk))

    def _emit(self, finish_reason: str | None = None, **delta: object) -> None:
        """Write a chunk that has this `delta`."""
        self._emit_chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _emit_call(self, **fields: object) -> None:
        """Write a chunk with some fields of the present tool call. Calls are numbered from 0."""
        self._emit(tool_calls=[{"index": len(self._calls), **fields}])

    def _streams_arguments(self, block: AnswerBlock) -> bool:
        """Return whether `block` is a function call, whose arguments are sent as they come.

        A call of a free-form tool is sent whole when its block ends.
        """
        return block.type == "tool_use" and not self._tools.called(block.name).is_free_form

    def _begin_answer(self) -> None:
        """Write the first chunk, which gives the assistant's role and no content."""
        self._emit(role="assistant", content="")

    def _begin_block(self, block: AnswerBlock) -> None:
        """Write the id and name of a function call. No other block needs an opening."""
        if self._streams_arguments(block):
            function = {"name": self._tools.called(block.name).name, "arguments": ""}
            self._emit_call(id=block.id, type="function", function=function)

    def _add_piece(self, block: AnswerBlock, piece: str) -> None:
        """Write a piece as `content`, as `reasoning_content` or as a function's `arguments`."""
        if block.type == "text":
            self._emit(content=piece)
        elif block.type == "thinking":
            self._emit(reasoning_content=piece)
        elif self._streams_arguments(block):
            self._emit_call(function={"arguments": piece})

    def _end_block(self, block: AnswerBlock) -> None:
        """Keep the finished block, and if it is a tool call, write what is unsent of it."""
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
        """Write any citations, the finish reason, the usage if it was asked for, and `[DONE]`.

        The answer's blocks are also offered to the memory, for when the client sends them back.
        """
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
        """Return a `url_citation` for each citation of a web page in the answer's text."""
        pages = cited_pages([block for block in self._blocks if block.type == "text"])
        return [{"type": "url_citation", "url_citation": page} for page in pages]

    def _finish_reason(self) -> str:
        """Return the `finish_reason` of Chat Completions that says why the answer ended."""
        return _UNFINISHED.get(self._stop_reason, "tool_calls" if self._calls else "stop")

    def _tokens(self) -> Object:
        """Return the answer's token counts as the `usage` object of Chat Completions."""
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cache_read},
        }

    def _document(self) -> Object:
        """Return the whole answer as a `chat.completion` object with one choice."""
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
