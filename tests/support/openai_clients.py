"""Clients of OpenAI's two protocols, and a Claude that is strict about what a translator sends.

`RESPONSES` and `CHAT` have the same methods, so that one test can run over both. Their streams are
read with OpenAI's SDK types, which refuse an event of the wrong shape.
"""

import json
from dataclasses import dataclass, field

import pydantic
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from shunt_trio.wire import sse
from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import blocks_of, compact, error
from tests.support.gateway import gateway_with

KEY = "sk-ant-api03-dummy"
ADAPTIVE = configs.upstream("http://claude") + configs.tiers("adaptive", **configs.TODAYS)
PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
    "+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)

_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
_OWN_CODES = ("context_length_exceeded",)  # which OpenAI sends too, though its SDK's types lack it


def _complaints(body):
    """What the API refuses, and Claude Code never sends."""
    messages, thinks = body["messages"], body.get("thinking", {}).get("type", "disabled")
    if "max_tokens" not in body:
        yield "max_tokens: Field required"
    if messages and messages[0]["role"] != "user":
        yield "messages: the first message must use the user role"
    if messages and messages[-1]["role"] == "assistant":
        yield "This model does not support assistant message prefill"
    if thinks != "disabled" and body.keys() & {"temperature", "top_p"}:
        yield "temperature may only be set to 1 when thinking is enabled"
    if thinks != "disabled" and body.get("tool_choice", {}).get("type") in ("any", "tool"):
        yield "Thinking may not be enabled when tool_choice forces tool use"
    if "tool_choice" in body and not body.get("tools"):
        yield "tool_choice may only be specified while providing tools"
    names = [tool["name"] for tool in body.get("tools", ())]
    if len(set(names)) < len(names) or any(len(name) > 64 for name in names):
        yield "tools: names must be unique, and have at most 64 characters"
    for schema in (tool["input_schema"] for tool in body.get("tools", ()) if "type" not in tool):
        if schema.get("type") != "object" or schema.keys() & {"oneOf", "allOf", "anyOf"}:
            yield "input_schema does not support oneOf, allOf, or anyOf at the top level"
    if '"maxLength":' in json.dumps(body.get("output_config", {})):
        yield "output_config.format.schema: maxLength is not supported"
    for message in messages:
        blocks = blocks_of(message["content"])
        if blocks and blocks[-1]["type"] == "thinking":
            yield "The final block in an assistant message cannot be `thinking`"
        inner = [b for block in blocks for b in blocks_of(block.get("content", []))]
        for block in blocks + inner:
            source = block.get("source", {})
            if source.get("data") == PNG and source["media_type"] != "image/png":
                yield "Image does not match the provided media type"
            if block["type"] == "tool_use" and not isinstance(block["input"], dict):
                yield "tool_use.input: Input should be a valid dictionary"


class StrictClaude(Anthropic):
    """The billing mock, with more of the API's rules, and with its need of a key."""

    async def __call__(self, seen):
        if not seen.headers.get("x-api-key", "").startswith("sk-ant-api"):
            return error(401, "x-api-key header is required")
        complaint = next(_complaints(seen.json), None)
        if complaint:
            self.refusals.append(complaint)
            return error(400, complaint)
        return await super().__call__(seen)


def door(script=lambda seen: "ok", config=ADAPTIVE):
    """Return a gateway in process, and its upstream, whose `handler` is a `StrictClaude`."""
    return gateway_with(config, StrictClaude(script))


@dataclass
class Heard:
    """An answer as a client has understood it."""

    ending: str  # whole, cut or error
    items: list = field(default_factory=list)  # to append to the history
    text: str = ""
    calls: list = field(default_factory=list)  # of (id, name, arguments)
    error: dict | None = None
    usage: tuple | None = None  # the prompt, its cached part, and the output


def _data(received):
    return [json.loads(data) for _, data in sse.parse(received.body) if data != b"[DONE]"]


class _Protocol:
    def __repr__(self):
        return type(self).__name__

    async def post(self, gateway, items, *, headers=None, **fields):
        body = {"model": "claude-auto", self.history_field: items, "stream": True} | fields
        sent = {"authorization": f"Bearer {KEY}", self.session_header: "s-1"} | (headers or {})
        return await gateway.request("POST", self.path, compact(body), sent)

    async def ask(self, gateway, items, **options):
        received = await self.post(gateway, items, **options)
        if received.status != 200:
            return Heard("error", error=received.json()["error"])
        if received.headers["content-type"].startswith("text/event-stream"):
            return self.hear_stream(_data(received))
        return self.hear(received.json())

    def say(self, text, role="user"):
        return {"role": role, "content": text}


class Responses(_Protocol):
    path, history_field, session_header = "/v1/responses", "input", "session-id"
    failure = "Chunk ID: a1\nWall time: 0.1 seconds\nProcess exited with code 3\nOutput:\nno"

    def tool(self, name="run", **details):
        return {"type": "function", "name": name, "parameters": {"type": "object"}} | details

    def call(self, id, name="run", arguments="{}"):
        return {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}

    def result(self, id, output="done"):
        return {"type": "function_call_output", "call_id": id, "output": output}

    def image(self, url):
        return {"type": "input_image", "image_url": url}

    def effort(self, level):
        return {"reasoning": {"effort": level}}

    def hear_stream(self, events):
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        last = events[-1]["response"]
        for event in events[: -1 if (last["error"] or {}).get("code") in _OWN_CODES else None]:
            _EVENT.validate_python(event)
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert done == last["output"]
        if last["status"] == "failed":
            return Heard("error", done, error=last["error"])
        heard = self.hear(last)
        deltas = [e["delta"] for e in events if e["type"] == "response.output_text.delta"]
        assert "".join(deltas) == heard.text
        return heard

    def hear(self, document):
        response = Response.model_validate(document)
        calls = [
            (item["call_id"], item["name"], item.get("arguments", item.get("input")))
            for item in document["output"]
            if "call_id" in item
        ]
        used = response.usage
        usage = (used.input_tokens, used.input_tokens_details.cached_tokens, used.output_tokens)
        ending = {"completed": "whole", "incomplete": "cut"}[response.status]
        return Heard(ending, document["output"], response.output_text, calls, usage=usage)


class Chat(_Protocol):
    path, history_field = "/v1/chat/completions", "messages"
    session_header = "x-opencode-session-id"
    failure = "File not found: /x"

    def tool(self, name="run", **details):
        function = {"name": name, "parameters": {"type": "object"}} | details
        return {"type": "function", "function": function}

    def call(self, id, name="run", arguments="{}"):
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    def result(self, id, output="done"):
        return {"role": "tool", "tool_call_id": id, "content": output}

    def image(self, url):
        return {"type": "image_url", "image_url": {"url": url}}

    def effort(self, level):
        return {"reasoning_effort": level}

    def hear_stream(self, chunks):
        if "error" in chunks[-1]:
            assert not any(c["finish_reason"] for chunk in chunks[:-1] for c in chunk["choices"])
            return Heard("error", error=chunks[-1]["error"])
        state = ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
        return self.hear(state.current_completion_snapshot.to_dict())

    def hear(self, document):
        completion = ChatCompletion.model_validate(document)
        [choice], used = completion.choices, completion.usage
        message = choice.message
        calls = [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()]
        ending = "whole" if choice.finish_reason in ("stop", "tool_calls") else "cut"
        cached = used and used.prompt_tokens_details.cached_tokens
        usage = used and (used.prompt_tokens, cached, used.completion_tokens)
        return Heard(ending, [message.to_dict()], message.content or "", calls, usage=usage)


RESPONSES, CHAT = Responses(), Chat()
BOTH = [RESPONSES, CHAT]
