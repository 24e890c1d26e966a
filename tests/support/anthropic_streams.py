"""Content blocks, and the messages, events and errors that Anthropic's API makes of them."""

import base64
import hashlib
import json
import time
import uuid

from tests.support.upstream import json_answer, sse_answer

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def text(text):
    return {"type": "text", "text": text}


def signature_of(thinking):
    """The only signature that the mock accepts for this text. Real ones are about as long."""
    return base64.b64encode(hashlib.shake_128(thinking.encode()).digest(300)).decode()


def thinking(thinking):
    return {"type": "thinking", "thinking": thinking, "signature": signature_of(thinking)}


def tool_use(name, /, id=None, **input):
    id = id or f"toolu_{uuid.uuid4().hex[:24]}"
    return {"type": "tool_use", "id": id, "name": name, "input": input}


def blocks_of(content):
    """Content is a string, a block, or a list of either."""
    content = content if isinstance(content, list | tuple) else [content]
    return [text(block) if isinstance(block, str) else block for block in content]


def message(content="ok", model="claude-sonnet-4-6", usage=None):
    blocks = blocks_of(content)
    calls_tools = any(block["type"] == "tool_use" for block in blocks)
    return {
        "id": f"msg_{uuid.uuid4().hex[:24]}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": blocks,
        "stop_reason": "tool_use" if calls_tools else "end_turn",
        "stop_sequence": None,
        "usage": usage or {"input_tokens": 1000, "output_tokens": 20},
    }


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def frame(type, **fields):
    return b"event: %b\ndata: %b\n\n" % (type.encode(), compact({"type": type, **fields}))


def _block_frames(index, block, piece):
    def deltas(type, key, whole):
        return [{"type": type, key: whole[at : at + piece]} for at in range(0, len(whole), piece)]

    match block["type"]:
        case "text":
            empty, steps = {"text": ""}, deltas("text_delta", "text", block["text"])
        case "thinking":
            empty = {"thinking": "", "signature": ""}
            steps = deltas("thinking_delta", "thinking", block["thinking"])
            steps.append({"type": "signature_delta", "signature": block["signature"]})
        case "tool_use":
            empty = {"input": {}}
            steps = deltas("input_json_delta", "partial_json", json.dumps(block["input"]))
        case _:
            empty, steps = {}, []
    return [
        frame("content_block_start", index=index, content_block=block | empty),
        *(frame("content_block_delta", index=index, delta=delta) for delta in steps),
        frame("content_block_stop", index=index),
    ]


def frames(message, piece=16):
    """The events that stream `message`, with `piece` characters to a delta."""
    usage, blocks = message["usage"], enumerate(message["content"])
    late = [key for key in ("output_tokens", "server_tool_use", "iterations") if key in usage]
    early = {key: value for key, value in usage.items() if key not in late}
    opening = {"content": [], "stop_reason": None, "usage": early | {"output_tokens": 1}}
    ending = {key: message[key] for key in message if key.startswith("stop_")}
    return [
        frame("message_start", message=message | opening),
        *(each for index, block in blocks for each in _block_frames(index, block, piece)),
        frame("message_delta", delta=ending, usage={key: usage[key] for key in late}),
        frame("message_stop"),
    ]


def reply(seen, content="ok", usage=None):
    """Streamed or not, as the request asks."""
    whole = message(content, seen.model, usage)
    return sse_answer(frames(whole)) if seen.json.get("stream") else json_answer(whole)


def refusal(seen, category, content=()):
    """A safety refusal after `content`. It reports the prompt's tokens, billed or not."""
    usage = {"input_tokens": 100_000, "output_tokens": 0}
    whole = message(list(content), seen.model, usage) | {"stop_reason": "refusal"}
    whole["stop_details"] = {"type": "refusal", "category": category, "explanation": None}
    return sse_answer(frames(whole)) if seen.json.get("stream") else json_answer(whole)


def limit_headers(**windows):
    """A subscription's. Each of `h5` and `d7` is (the fraction used, the seconds to its reset)."""
    return {
        f"anthropic-ratelimit-unified-{name[::-1]}-{key}": str(value)
        for name, (used, left) in windows.items()
        for key, value in (("utilization", used), ("reset", round(time.time() + left)))
    }


def error(status, message="scripted failure", headers=None):
    detail = {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}
    return json_answer({"type": "error", "error": detail}, status, headers)
