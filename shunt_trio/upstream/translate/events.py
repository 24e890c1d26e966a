"""Writes Anthropic's streaming events as server-sent event frames."""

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
    """The kinds of delta, each as the JSON for its type and for the name of its one field."""

    TEXT = b'"type":"text_delta","text"'
    THINKING = b'"type":"thinking_delta","thinking"'
    SIGNATURE = b'"type":"signature_delta","signature"'
    INPUT = b'"type":"input_json_delta","partial_json"'
    CITATION = b'"type":"citations_delta","citation"'


class StopReason(StrEnum):
    """Why an answer ended, as Anthropic's `stop_reason` says it."""

    STOP_SEQUENCE = "stop_sequence"
    MAX_TOKENS = "max_tokens"
    WINDOW_FULL = "model_context_window_exceeded"
    REFUSAL = "refusal"
    TOOL_USE = "tool_use"
    END_TURN = "end_turn"


class OpenBlock:
    """A content block that is being written. Its frames wait while an earlier one is open."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.waiting = bytearray()
        self.closed = False


def _frame(type: str, **fields: object) -> bytes:
    """Return the frame of one event, with `type` both as its name and in its JSON data."""
    return sse.frame(type, encode({"type": type, **fields}))


class EventWriter:
    """Collects the frames of one answer, until `take` hands them over.

    Several blocks may be open and written in any order, but clients expect one block at a time. So
    a block's frames are held back until every earlier block has closed.
    """

    def __init__(self) -> None:
        self.started = False
        self.ended = False
        self.blocks = 0
        self.pending = 0  # bytes of blocks that wait for an earlier one to close
        self._queue: deque[OpenBlock] = deque()
        self._ready: list[bytes] = []

    def take(self) -> bytes:
        """Return the frames that are ready to be sent, and forget them."""
        frames, self._ready = b"".join(self._ready), []
        return frames

    def start(self, id: str, model: str, input_tokens: int) -> None:
        """Write the `message_start` event, followed by a ping."""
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
        """Start a content block whose members are `content`, and return it."""
        block = OpenBlock(self.blocks)
        self.blocks += 1
        self._queue.append(block)
        self._write(block, _frame("content_block_start", index=block.index, content_block=content))
        return block

    def delta(self, block: OpenBlock, kind: bytes, value: object) -> None:
        """Add `value` to a block. `kind` is one of the constants of `Delta`."""
        frame = _DELTA % (block.index, kind, encode(value))
        if block is self._queue[0]:  # This is `_write` inlined, as it runs for every token.
            self._ready.append(frame)
        else:
            self._write(block, frame)

    def close(self, block: OpenBlock) -> None:
        """End a block, and release the frames of later blocks that were waiting for it."""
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
        """Close every open block, and end the message with its stop reason and usage."""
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
        """End the stream with an error event.

        Open blocks are left open, because the client would run a tool call that was closed.
        """
        self._ready.append(error.frame())
        self.ended = True

    def _write(self, block: OpenBlock, frame: bytes) -> None:
        """Make a frame ready to send, or hold it back until the blocks before `block` close."""
        if block is self._queue[0]:
            self._ready.append(frame)
        else:
            block.waiting += frame
            self.pending += len(frame)
