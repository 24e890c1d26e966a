"""Anthropic's events as frames. Blocks may be written in any order, and leave one at a time."""

from collections import deque
from enum import StrEnum

from shunt_trio.wire import sse
from shunt_trio.wire.rawjson import encode
from shunt_trio.wire.response import ApiError
from shunt_trio.wire.usage import Usage

_DELTA = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,'
    b'"delta":{%b:%b}}\n\n'
)


class Delta:
    """A delta's type and the name of its one field."""

    TEXT = b'"type":"text_delta","text"'
    THINKING = b'"type":"thinking_delta","thinking"'
    SIGNATURE = b'"type":"signature_delta","signature"'
    INPUT = b'"type":"input_json_delta","partial_json"'
    CITATION = b'"type":"citations_delta","citation"'


class StopReason(StrEnum):
    STOP_SEQUENCE = "stop_sequence"
    MAX_TOKENS = "max_tokens"
    WINDOW_FULL = "model_context_window_exceeded"
    REFUSAL = "refusal"
    TOOL_USE = "tool_use"
    END_TURN = "end_turn"


class OpenBlock:
    def __init__(self, index: int) -> None:
        self.index = index
        self.waiting = bytearray()
        self.closed = False


def _frame(type: str, **fields: object) -> bytes:
    return sse.frame(type, encode({"type": type, **fields}))


class EventWriter:
    def __init__(self) -> None:
        self.started = False
        self.ended = False
        self.blocks = 0
        self.pending = 0  # bytes of blocks that wait for an earlier one to close
        self._queue: deque[OpenBlock] = deque()
        self._ready: list[bytes] = []

    def take(self) -> bytes:
        frames, self._ready = b"".join(self._ready), []
        return frames

    def start(self, id: str, model: str, input_tokens: int) -> None:
        message: dict[str, object] = {
            "id": id,
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": input_tokens, "output_tokens": 0},
        }
        self._ready += (_frame("message_start", message=message), sse.PING)
        self.started = True

    def open(self, **content: object) -> OpenBlock:
        block = OpenBlock(self.blocks)
        self.blocks += 1
        self._queue.append(block)
        self._write(block, _frame("content_block_start", index=block.index, content_block=content))
        return block

    def delta(self, block: OpenBlock, kind: bytes, value: object) -> None:
        frame = _DELTA % (block.index, kind, encode(value))
        if block is self._queue[0]:  # `_write`, less a call for nearly every token
            self._ready.append(frame)
        else:
            self._write(block, frame)

    def close(self, block: OpenBlock) -> None:
        self._write(block, _frame("content_block_stop", index=block.index))
        block.closed = True
        while self._queue and self._queue[0].closed:
            self._queue.popleft()
            if self._queue:
                waiting = self._queue[0].waiting
                self._ready.append(bytes(waiting))
                self.pending -= len(waiting)
                waiting.clear()

    def finish(self, reason: StopReason, sequence: str | None, usage: Usage) -> None:
        while self._queue:
            self.close(self._queue[0])
        tokens: dict[str, object] = {
            "input_tokens": usage.input,
            "cache_creation_input_tokens": usage.cache_creation,
            "cache_read_input_tokens": usage.cache_read,
            "output_tokens": usage.output,
        }
        if usage.searches:
            tokens["server_tool_use"] = {"web_search_requests": usage.searches}
        delta = {"stop_reason": reason, "stop_sequence": sequence}
        self._ready += (_frame("message_delta", delta=delta, usage=tokens), _frame("message_stop"))
        self.ended = True

    def fail(self, error: ApiError) -> None:
        """Open blocks stay open: the client would run a tool call that was closed."""
        self._ready.append(error.frame())
        self.ended = True

    def _write(self, block: OpenBlock, frame: bytes) -> None:
        if block is self._queue[0]:
            self._ready.append(frame)
        else:
            block.waiting += frame
            self.pending += len(frame)
