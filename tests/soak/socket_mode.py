"""The WebSockets of the soak's Responses upstreams, which at times forget, expire or die."""

import random

import httpx

from tests.soak.sockets import Message
from tests.support.responses_socket import Socket, SocketMode
from tests.support.upstream import Seen

MISHAP_CHANCE = 0.1  # after each answer. None of them may cost a turn.


class Sockets(SocketMode):
    """The sockets of one upstream. `answer(request, on_socket=True)` serves their requests."""

    def __init__(self, answer, seed, findings):
        super().__init__(None)
        self.rng, self.findings = random.Random(f"{seed} sockets"), findings
        self._answer = answer

    async def accept(self, handshake):
        """Return the answer to a handshake."""
        url, headers = httpx.URL(handshake.path), httpx.Headers(handshake.headers)
        answer = await self(Seen("GET", url, headers, b""))
        while self.refusals:
            self.findings.fault("a WebSocket broke a rule", self.refusals.pop())
        return answer

    def new_socket(self, handshake):
        return _Unreliable(self, handshake)

    async def ask(self, seen, how, size):
        self.findings.count(f"calls on a WebSocket: {how}")
        request = Message(["POST", seen.path], dict(seen.headers), seen.body)
        return await self._answer(request, on_socket=True)


class _Unreliable(Socket):
    async def answer(self, text):
        await super().answer(text)
        if self.api.rng.random() > MISHAP_CHANCE:
            return
        mishap = self.api.rng.choice(["forgot", "expired", "died"])
        self.api.findings.count(f"WebSockets that {mishap}")
        if mishap == "forgot":
            self.forget()
        elif mishap == "expired":
            self.expires_at = 0
        else:
            self.drops_on_next_read = True
