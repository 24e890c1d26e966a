"""Streams as OpenAI's two APIs send them, event by event or from a list of Anthropic blocks."""

import json
import uuid

DONE = b"data: [DONE]\n\n"


def data(value):
    return b"data: %b\n\n" % json.dumps(value, ensure_ascii=False).encode()


def chunk(finish=None, id="chatcmpl-abc123", **delta):
    return data({"id": id, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})


def call_chunk(index=0, id=None, **function):
    return chunk(tool_calls=[{"index": index, "id": id, "function": function}])


def event(type, **fields):
    type = f"response.{type}"
    return b"event: %b\n" % type.encode() + data({"type": type, **fields})


def item(stage, index=0, **item):
    return event(f"output_item.{stage}", output_index=index, item=item)


def pieces(text):
    return [text[at : at + 7] for at in range(0, len(text), 7)]


def chat_stream(blocks):
    frames = [chunk(id=f"chatcmpl-{uuid.uuid4().hex}", role="assistant", content="")]
    calls = [block for block in blocks if block["type"] == "tool_use"]
    for block in blocks:
        if block["type"] == "text":
            frames += [chunk(content=piece) for piece in pieces(block["text"])]
        elif block["type"] == "thinking":
            frames += [chunk(reasoning_content=piece) for piece in pieces(block["thinking"])]
    for index, call in enumerate(calls):
        frames.append(call_chunk(index, call["id"], name=call["name"], arguments=""))
        frames += [call_chunk(index, arguments=p) for p in pieces(json.dumps(call["input"]))]
    usage = data({"choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 20}})
    return [*frames, chunk("tool_calls" if calls else "stop"), usage, DONE]


def reasoning_of(block):
    """The id and the encrypted content of the item that a thinking block stands for."""
    return f"rs_{block['signature']}", f"sealed {block['thinking']}"


def _item_events(index, block):
    if block["type"] == "web_search_call":
        return [item("done", index, **block)]
    if block["type"] == "text":
        begun = {"type": "message", "id": f"msg_{index}", "role": "assistant", "content": []}
        begun |= {"phase": block["phase"]} if "phase" in block else {}
        kind, text = "output_text", block["text"]
        whole, done = {"text": text}, {"content": [{"type": "output_text", "text": text}]}
    elif block["type"] == "thinking":
        id, encrypted = reasoning_of(block)
        begun = {"type": "reasoning", "id": id, "summary": [], "encrypted_content": "partial"}
        kind, text = "reasoning_summary_text", block["thinking"]
        whole = {"text": text}
        done = {"summary": [{"type": "summary_text", "text": text}], "encrypted_content": encrypted}
    else:
        begun = {"type": "function_call", "id": f"fc_{index}", "call_id": block["id"]}
        begun |= {"name": block["name"], "arguments": ""}
        begun |= {"namespace": block["namespace"]} if "namespace" in block else {}
        kind, text = "function_call_arguments", json.dumps(block["input"])
        whole = done = {"arguments": text}
    place = {"item_id": begun["id"], "output_index": index}
    return [
        item("added", index, **begun),
        *(event(f"{kind}.delta", **place, delta=piece) for piece in pieces(text)),
        event(f"{kind}.done", **place, **whole),
        item("done", index, **begun | done),
    ]


def responses_stream(blocks):
    response = {"id": f"resp_{uuid.uuid4().hex}", "status": "in_progress", "error": None}
    usage = {"input_tokens": 1000, "output_tokens": 20, "total_tokens": 1020}
    return [
        event("created", response=response),
        *(frame for index, block in enumerate(blocks) for frame in _item_events(index, block)),
        event("completed", response=response | {"status": "completed", "usage": usage}),
    ]
