"""Assembles the events of a streamed answer into one whole message."""

from typing import Any

from msgspec import Raw

from shunt_trio.wire import rawjson, sse

_Object = dict[str, Any]

# delta type -> the delta's field that holds a piece, and the block's field that the pieces make
_PIECES = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("signature", "signature"),
    "input_json_delta": ("partial_json", "input"),
}


class Assembler:
    """Collects a Messages stream through `feed`, and gives the whole answer through `message`."""

    def __init__(self) -> None:
        self.size = 0  # about as many bytes as the message will have
        self.error: bytes | None = None  # the data of an `error` event
        self._message: _Object = {}
        self._blocks: dict[int, _Object] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}

    def feed(self, frames: bytes) -> None:
        """Add whole server-sent events to the message. An event of unknown shape is ignored."""
        for name, data in sse.parse(frames):
            if name == b"error":
                self.error = data
            try:
                self._take(rawjson.view(data, _Object) or {}, len(data))
            except (KeyError, TypeError, ValueError, AttributeError):
                continue  # an event of a shape that we do not know adds nothing

    def _take(self, event: _Object, size: int) -> None:
        """Apply one decoded event, whose data had `size` bytes, to the message so far."""
        match event["type"]:
            case "message_start":
                self._message = dict(event["message"])
            case "message_delta":
                usage = self._message.get("usage", {}) | event.get("usage", {})
                self._message |= {**event["delta"], "usage": usage}
            case "content_block_start":
                self._blocks[event["index"]] = dict(event["content_block"])
                self.size += size
            case "content_block_delta" if event["delta"]["type"] == "citations_delta":
                block = self._blocks[event["index"]]
                block["citations"] = block.get("citations") or []
                block["citations"].append(event["delta"]["citation"])
                self.size += size
            case "content_block_delta" if event["index"] in self._blocks:
                source, field = _PIECES[event["delta"]["type"]]
                piece = str(event["delta"][source])
                self._pieces.setdefault((event["index"], field), []).append(piece)
                self.size += len(piece)

    def message(self) -> bytes:
        """Return the answer so far as the JSON of a message, as if it had not been streamed.

        Tool input that does not parse becomes `{}`, and blank text blocks are left out.
        """
        for (index, field), pieces in self._pieces.items():
            whole = "".join(pieces)
            if field == "input":
                is_object = rawjson.view(whole.encode(), dict[str, Raw]) is not None
                self._blocks[index][field] = Raw(whole) if is_object else {}
            else:
                self._blocks[index][field] = whole
        content = [
            block
            for block in self._blocks.values()
            if block.get("type") != "text" or str(block.get("text", "")).strip()
        ]
        return rawjson.encode(self._message | {"content": content})
