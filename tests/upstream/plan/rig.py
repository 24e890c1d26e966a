"""An in-process gateway with a plan. The hosts are the real ones, and the transport is a mock."""

import json

from shunt_trio import clock
from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.chatgpt import SECRET, ChatGPT, folder_in, plan_config
from tests.support.conversation import headers, request
from tests.support.gateway import gateway_with


class Plan:
    def __init__(self, home, more="", environ=(), **keys):
        self.home, self.folder = home, folder_in(home)
        self.chatgpt, self.claude = ChatGPT(), Anthropic()
        config = configs.upstream("https://api.anthropic.com") + plan_config(**keys) + more
        self.shunt, self.mock = gateway_with(config, self._handle, HOME=str(home), **dict(environ))
        self.refreshing = self.shunt.gateway.sender.tokens.refreshing

    async def _handle(self, seen):
        if seen.url.host.endswith(".openai.com"):
            return await self.chatgpt(seen)
        assert SECRET not in f"{seen.headers.raw}{seen.body}"
        return await self.claude(seen)

    def sign_in(self, name="default", seconds=3600):
        return self.chatgpt.sign_in(self.home, name, seconds)

    def saved(self, name="default"):
        return json.loads((self.folder / f"{name}.json").read_text())

    async def turn(self, body=None, session="session-1"):
        """Also waits for any refresh that the turn began."""
        async with self.refreshing():
            return await self.send(body, session)

    async def send(self, body=None, session="session-1"):
        received = await self.shunt.turn(body or request(model="plan"), headers(session))
        assert SECRET not in f"{received.headers}{received.body}"
        assert self.chatgpt.refusals == []
        return received

    async def error(self):
        received = await self.turn()
        return received.status, received.json()["error"]["message"]

    @property
    def calls(self):
        """Those to the API."""
        return [seen for seen in self.mock.seen if seen.path == "/v1/responses"]

    def standings(self):
        gateway = self.shunt.gateway
        found = gateway.pools.standings(gateway.runtime.config, gateway.sender.tokens, clock.now())
        return {each.name: each for each in found}
