"""Two ChatGPT plans, whose tokens are short-lived and whose issuer is slow and at times down."""

import json
import random
from contextlib import suppress
from functools import partial

import httpx
import trio

from shunt_trio import clock
from tests.soak import world
from tests.soak.books import KILL_SECONDS
from tests.support.chatgpt import ChatGPT, folder_in
from tests.support.upstream import Seen, json_answer

LIFE_SECONDS = 20  # the gateway refreshes such a token when half of that is left


class Logins:
    def __init__(self, seed, findings, now):
        self._issuer = ChatGPT()
        self._issuer.life = LIFE_SECONDS
        self._issuer.on_refresh = partial(trio.sleep, 0.05)
        self._findings, self._now = findings, now
        self._rng = random.Random(f"{seed} logins")
        self._refreshed_at = {}

    def sign_in(self, home, url):
        self._issuer.url = url
        for name in world.ACCOUNTS:
            self._issuer.sign_in(home, name, seconds=0)

    def user_of(self, access_token):
        grant, expires_at = self._issuer.access.get(access_token, (None, 0))
        return grant.user if clock.now() < expires_at and not grant.is_revoked else None

    async def answer(self, request):
        """The last login's refreshes never fail, so that there is always one to serve a turn."""
        name = next(name for name in world.ACCOUNTS if f"oaiapp_{name}".encode() in request.body)
        if name != world.ACCOUNTS[-1] and self._rng.random() < 0.2:
            return json_answer({}, 503)
        url, headers = httpx.URL(self._issuer.url + request.path), httpx.Headers(request.headers)
        answer = await self._issuer(Seen("POST", url, headers, request.body))
        self._refreshed_at[name] = self._now()
        self._findings.count("token refreshes")
        if answer.status != 200:
            self._findings.fault("the issuer refused a refresh", self._issuer.refusals[-1:])
        return answer

    def check(self, home, killed_at=None):
        """Call while no gateway runs. Only a kill in the middle of a refresh may cost a login."""
        for name, grant in {grant.user: grant for grant in self._issuer.grants}.items():
            if grant.refresh_token in _saved_tokens(home, name):
                continue
            if killed_at and self._refreshed_at.get(name, 0) > killed_at - KILL_SECONDS:
                self._findings.count("logins lost to a kill in mid-refresh")
            else:
                self._findings.fault("a login was lost", name)
            self._issuer.sign_in(home, name, seconds=0)


def _saved_tokens(home, name):
    for suffix in ("json", "draft"):
        with suppress(FileNotFoundError, ValueError):
            yield json.loads((folder_in(home) / f"{name}.{suffix}").read_text())["refresh_token"]
