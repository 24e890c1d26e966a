"""Random sequences of failures, through the whole gateway, as the upstreams see them."""

import random
from collections import Counter
from dataclasses import dataclass

import httpx
import pytest
import trio

from tests.support.anthropic_streams import error, frame, frames, message, reply
from tests.support.configs import CAPABLE, EFFICIENT, table, tiers, upstream
from tests.support.conversation import headers, request
from tests.support.gateway import gateway_with, playing
from tests.support.upstream import CUT, HANG, Answer, json_answer, sse_answer

RETRIES = 2
OWN_KEYS = {"pool": {"one", "two"}, "keyed": {"only"}}
CALLERS = ["ann", "bob"]
UPSTREAMS = (
    upstream("http://first", "anthropic")
    + upstream("http://second", "second")
    + upstream(
        "http://keyed", "keyed", auth={"mode": "api_key", "key": "only", "header": "x_api_key"}
    )
    + upstream("http://pool", "pool", auth={"mode": "api_key", "header": "x_api_key"})
    + "".join(table("[[upstreams.auth.accounts]]", name=key, key=key) for key in ("one", "two"))
)
HOSTS = {"anthropic": "first", "second": "second", "keyed": "keyed", "pool": "pool"}
START, *REST = frames(message())


def hidden(type):
    return sse_answer([START, frame("error", error={"type": type, "message": "No."})])


# Each way to fail, by the most that it says anything about.
FAILURES = {
    "request": [
        lambda seen: error(400, "max_tokens: too large"),
        lambda seen: error(403, "Your input was flagged by moderation"),
        lambda seen: Answer(b"<html>Blocked</html>", 403),
        lambda seen: error(404, "no such path"),
        lambda seen: error(400, "prompt is too long: 300000 tokens > 200000 maximum"),
        lambda seen: hidden("invalid_request_error"),
        lambda seen: HANG,
    ],
    "paid for": [
        lambda seen: sse_answer([START, *REST[:2], CUT]),
        lambda seen: Answer([b'{"content": [', CUT], 200, {"content-type": "application/json"}),
    ],
    "account": [
        lambda seen: error(429),
        lambda seen: error(429, headers={"retry-after": "900"}),
        lambda seen: error(529),
        lambda seen: hidden("overloaded_error"),
        lambda seen: CUT,
        lambda seen: httpx.ConnectError("refused"),
    ],
    "backend": [
        lambda seen: error(404, f"model: {seen.model}"),
        lambda seen: error(400, "This model requires data retention."),
    ],
    "credential": [
        lambda seen: error(401),
        lambda seen: error(402),
        lambda seen: json_answer({"error": {"code": "usage_limit_reached"}}, 429),
    ],
}


@dataclass(frozen=True)
class Place:
    """Where an attempt went."""

    host: str
    model: str
    key: str | None

    @classmethod
    def of(cls, seen):
        return cls(seen.url.host, seen.model, seen.headers.get("x-api-key"))

    def is_concerned_by(self, scope, failed):
        same_model, same_key = self.model == failed.model, self.key == failed.key
        return self.host == failed.host and {
            "account": same_model and same_key,
            "backend": same_model and (same_key or self.host == "pool"),
            "credential": same_key,
        }.get(scope, False)


class World:
    """A gateway whose tiers have random chains, behind upstreams that fail when they are told."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        config = UPSTREAMS + tiers("auto")
        self.first_passthrough = {}
        for model in (CAPABLE, EFFICIENT):
            names = self.random.sample(list(HOSTS), self.random.randint(1, 3))
            config += table("[[models]]", id=model, upstream_model=dict.fromkeys(names, model))
            self.first_passthrough[model] = "first" if "anthropic" in names else "second"
        self.gateway, self.mock = gateway_with(config, playing(self._play))
        self.odds = 0
        self.log = []  # of the present turn: each attempt's place, scope and play
        self.failed = []  # of all turns: each failure's scope and place

    def _play(self, seen):
        scope, play = "answer", reply(seen)
        if self.random.random() < self.odds:
            scope = self.random.choice(list(FAILURES))
            play = self.random.choice(FAILURES[scope])(seen)
            self.failed.append((scope, Place.of(seen)))
        self.log.append((Place.of(seen), scope, play))
        return play

    async def turn(self, session, caller, history, odds):
        self.odds, self.log = odds, []
        body = request(history, stream=self.random.random() < 0.7)
        return await self.gateway.turn(body, headers(session) | {"x-api-key": caller})

    async def troubled_turns(self):
        for _ in range(self.random.randint(1, 8)):
            caller, history = self.random.choice(CALLERS), self.random.choice(["", "Bash! Bash!"])
            yield caller, await self.turn(f"{caller}-{history}", caller, history, odds=0.75)
            await trio.sleep(self.random.choice([0, 1, 40]))


SEEDS = range(60)


@pytest.mark.parametrize("seed", SEEDS)
async def test_no_turn_repeats_an_attempt_pays_twice_or_misplaces_a_key(seed, autojump_clock):
    world = World(seed)
    async for caller, received in world.troubled_turns():
        places = [place for place, _, _ in world.log]
        for at, (place, scope, play) in enumerate(world.log):
            if place in places[at + 1 :]:
                assert isinstance(play, httpx.ConnectError), "repeated though it was sent"
                assert places[at + 1] == place
            if scope in ("answer", "paid for"):
                assert at == len(places) - 1, "another attempt followed one that is paid for"
            is_callers = place.host == world.first_passthrough[place.model]
            assert place.key in OWN_KEYS.get(place.host, {caller if is_callers else None})
        assert max(Counter(places).values()) <= 1 + RETRIES
        if world.log[-1][1] == "answer":
            assert received.status == 200
    assert all(seen.closed.is_set() for seen in world.mock.seen)


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_failure_moves_no_turn_that_it_does_not_concern(seed, autojump_clock):
    troubled, calm = World(seed), World(seed)
    async for _ in troubled.troubled_turns():
        pass
    for caller in CALLERS:
        for history in ("", "Bash! Bash!"):
            for world in (troubled, calm):
                await world.turn(f"bystander-{caller}-{history}", caller, history, odds=0)
            [(usual, _, _)], [(went_to, _, _)] = calm.log, troubled.log
            if not any(usual.is_concerned_by(*failure) for failure in troubled.failed):
                assert went_to == usual, troubled.failed
