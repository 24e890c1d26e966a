"""Drives a translator with no I/O, holding its output to the grammar of Anthropic's events."""

import json
import re
from functools import cache

from shunt_trio.config.load import parse
from shunt_trio.upstream.translate.chat_request import to_chat
from shunt_trio.upstream.translate.responses_request import to_responses
from shunt_trio.wire import sse
from shunt_trio.wire.assemble import Assembler
from shunt_trio.wire.request import Request
from tests.support import configs, openai_rules, openai_streams
from tests.support.anthropic_streams import thinking, tool_use
from tests.support.conversation import tool_result, user

OPENAI, XAI, OPENROUTER, DEEPSEEK = (
    "api.openai.com",
    "api.x.ai",
    "openrouter.ai",
    "api.deepseek.com",
)
THINKING = {"type": "adaptive"}

_LETTERS = {
    "message_start": "S",
    "ping": "p",
    "content_block_start": "<",
    "content_block_delta": "d",
    "content_block_stop": ">",
    "message_delta": "D",
    "message_stop": "Z",
    "error": "!",
}
_GRAMMAR = re.compile(r"!|Sp?(<d*>)*(DZ|(<d*)?!)")


def thought(text, signature="1"):
    return thinking(text) | {"signature": signature}


def call(id="call_1", name="Read", **input):
    return tool_use(name, id, **input)


def result(id="call_1", content="ok", **more):
    return tool_result(id, content) | more


def tool(name="Read", **more):
    return {"name": name, "input_schema": {"type": "object"}, **more}


def media(type="image", kind="base64", **source):
    return {"type": type, "source": {"type": kind, **(source or {"data": "QUJD"})}}


def request(**fields):
    body = {"model": "claude-auto", "max_tokens": 100, "messages": [user("hi")], **fields}
    return Request.parse(json.dumps(body).encode())


class Heard:
    """What a client gets."""

    def __init__(self, frames):
        self.frames = frames
        self.events = [json.loads(data) for _, data in sse.parse(frames)]
        names = [name.decode() for name, _ in sse.parse(frames)]
        assert names == [event["type"] for event in self.events]
        assert _GRAMMAR.fullmatch("".join(map(_LETTERS.get, names))), names
        opened = -1
        for event in self.events:
            opened += event["type"] == "content_block_start"
            assert event.get("index", opened) == opened
        self.error = self.events[-1].get("error")

    @property
    def message(self):
        assert not self.error
        fold = Assembler()
        fold.feed(self.frames)
        return json.loads(fold.message())

    @property
    def content(self):
        return self.message["content"]


@cache
def backend_at(kind, host, upstream="up", model="m", **keys):
    text = configs.upstream(f"http://{host}", upstream, kind, "none", **keys)
    return parse(text + configs.table("[server]", default_provider=upstream), {}).chain(model)[0]


class Kind:
    def __init__(self, name, adapter, history, check, stream):
        self.name, self.adapter, self.history = name, adapter, history
        self.check, self.stream = check, stream

    def __repr__(self):
        return self.name

    def translate(self, host="localhost", backend=None, **fields):
        keys = {key: value for key, value in (backend or {}).items() if value}
        return self.adapter(request(**fields), backend_at(self.name, host, **keys))

    def send(self, host="localhost", **fields):
        return json.loads(self.translate(host, **fields).body)

    def history_of(self, *messages, **fields):
        return self.send(messages=messages, **fields)[self.history]

    def hear(self, *chunks, **fields):
        translator = self.translate(**fields).translator()
        return Heard(b"".join(map(translator.feed, chunks)) + translator.end())


CHAT = Kind("openai_chat", to_chat, "messages", openai_rules.check_chat, openai_streams.chat_stream)
RESPONSES = Kind(
    "responses",
    to_responses,
    "input",
    openai_rules.check_responses,
    openai_streams.responses_stream,
)
KINDS = [CHAT, RESPONSES]
