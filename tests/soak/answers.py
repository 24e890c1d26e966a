"""Reading a response as a client of each protocol would: a whole answer, or a well-formed error."""

import json

import msgspec

from shunt_trio.wire import sse
from tests.soak import world
from tests.soak.traffic import CHAT, MESSAGES, RESPONSES

WHOLE, OVER_BUDGET = "whole answer", "over the budget"


def outcome_of(turn, response):
    """Say how the turn ended. Fails unless that is with its own whole answer, or a clear error."""
    assert not world.has_secret(str(response.headers))
    if response.status != 200:
        return _error(turn, json.loads(response.body), f"status {response.status}")
    read_stream, read_whole = _READERS[turn.path]
    if turn.fields["stream"]:
        events = [(name, data) for name, data in sse.parse(response.body) if name != b"ping"]
        last_name, last_data = events[-1]
        if last_name == b"response.failed":
            error = json.loads(last_data)["response"]["error"]
            return _error(turn, {"error": error | {"type": error["code"]}}, "error event")
        if last_name == b"error" or last_data.startswith(b'{"error"'):
            return _error(turn, json.loads(last_data), "error event")
        model, pieces = read_stream(events)
    else:
        document = msgspec.json.decode(response.body)
        model, pieces = document.get("model"), read_whole(document)
    asked = turn.fields["model"]
    assert model == asked or asked in world.CODEX_MODELS  # Those are relayed as they come.
    assert "".join(pieces) == ("" if asked == "claude-noop" else world.answer_to(turn.tag.turn))
    return WHOLE


def _error(turn, envelope, outcome):
    assert turn.path != MESSAGES or envelope["type"] == "error"
    assert envelope["error"]["type"]
    assert not world.has_secret(envelope["error"]["message"])
    return OVER_BUDGET if envelope["error"]["type"] == "billing_error" else outcome


def _decoded(events):
    return [msgspec.json.decode(data) for _, data in events]


def _messages_stream(events):
    assert events[-1][0] == b"message_stop"
    events = _decoded(events)
    pieces = [event["delta"].get("text", "") for event in events if "delta" in event]
    return events[0]["message"]["model"], pieces


def _responses_stream(events):
    assert events[-1][0] == b"response.completed"
    events = _decoded(events)
    pieces = [event["delta"] for event in events if "delta" in event]
    return events[-1]["response"].get("model"), pieces


def _chat_stream(events):
    assert events[-1][1] == b"[DONE]"
    chunks = _decoded(events[:-1])
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert choices[-1]["finish_reason"] == "stop"
    return chunks[0]["model"], [choice["delta"].get("content", "") for choice in choices]


def _texts(message):
    return [part["text"] for part in message["content"]]


# For each endpoint: the model and the text of a stream, and the text of a whole answer.
_READERS = {
    MESSAGES: (_messages_stream, _texts),
    RESPONSES: (_responses_stream, lambda response: _texts(response["output"][0])),
    CHAT: (_chat_stream, lambda completion: [completion["choices"][0]["message"]["content"]]),
}
