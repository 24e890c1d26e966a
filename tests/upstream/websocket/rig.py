"""An in-process gateway whose upstream has WebSockets, and a client that keeps a history."""

import json
from contextlib import asynccontextmanager

import trio

from shunt_trio.wire.assemble import Assembler
from tests.support import configs
from tests.support.anthropic_streams import thinking, tool_use
from tests.support.conversation import headers, request, tool_result, user
from tests.support.gateway import gateway_with
from tests.support.openai_api import OpenAI
from tests.support.responses_socket import SocketMode

KEY = {"mode": "api_key", "key": "first-key"}


def config(url="http://openai/v1", auth=KEY, websocket=True, more=""):
    """The upstream `openai`, the ids `gpt` and `mini` on it, and the Codex endpoint."""
    routes = (
        configs.table("[[routes]]", model=id, provider="openai", upstream_model=model)
        for id, model in (("gpt", "gpt-6-astra"), ("mini", "gpt-6-luna"))
    )
    return (
        configs.upstream("http://claude")
        + configs.upstream(url, "openai", "responses", auth, dialect="openai", websocket=websocket)
        + more
        + "".join(routes)
        + configs.table("[server.codex_endpoint]", provider="openai")
    )


def step(seen):
    """A model's usual answer. It depends only on the length of the conversation."""
    at = len(seen.json["input"])
    return [thinking(f"Thought {at}."), "Next.", tool_use("Bash", f"call_{at}", command="ls é")]


class Rig:
    """`model.script` plays the model. Answers in `next` are given first, each of them once."""

    def __init__(self, text):
        self.next = []
        self.model = OpenAI(lambda seen: self.next.pop(0) if self.next else step(seen))
        self.api = SocketMode(self.model)
        self.shunt, self.mock = gateway_with(text, self.api)

    async def counted(self):
        """Return the counts of continued, whole and HTTP turns in `/metrics`."""
        name = "shunt_websocket_turns_total"
        return [await self.shunt.metric(name, sent=how) for how in ("continued", "whole", "http")]


@asynccontextmanager
async def sockets_of(shunt, mock):
    """Inside this block an in-process gateway can open WebSockets to the mock."""
    async with trio.open_nursery() as mock.nursery:
        async with shunt.gateway.sender.sockets.pool.running():
            yield
        mock.nursery.cancel_scope.cancel()


@asynccontextmanager
async def running(text=None):
    rig = Rig(text or config())
    async with sockets_of(rig.shunt, rig.mock):
        yield rig
    assert rig.api.refusals == rig.model.refusals == []


class Agent:
    """Like Claude Code, it sends back each answer with the results of its tool calls."""

    def __init__(self, shunt, session="session-1", model="gpt", prompt="Fix the build.", **hints):
        self.shunt, self.model, self.messages = shunt, model, [user(prompt)]
        self.headers = headers(session, **hints)

    def body(self, **fields):
        return request(self.messages, **{"model": self.model} | fields)

    async def turn(self, **fields):
        """Take a turn that must succeed."""
        received = await self.shunt.turn(self.body(**fields), self.headers)
        assert received.status == 200, received.body
        self.take(received.body, is_streamed=fields.get("stream", True))

    def take(self, answer, is_streamed=True):
        if is_streamed:
            assembler = Assembler()
            assembler.feed(answer)
            assert assembler.error is None
            answer = assembler.message()
        content = json.loads(answer)["content"]
        results = [tool_result(block["id"]) for block in content if block["type"] == "tool_use"]
        self.messages += [{"role": "assistant", "content": content}, user(*results or ["Go on."])]

    async def turns(self, count):
        for _ in range(count):
            await self.turn()
