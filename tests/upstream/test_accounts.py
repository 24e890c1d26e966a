"""Key pools: a session's home key, cooldowns, and the order of the rest."""

import hashlib
import itertools
import time
from email.utils import formatdate

import httpx
import pytest
import trio

from tests.support.anthropic_streams import error, reply
from tests.support.configs import table, upstream
from tests.support.conversation import headers, request
from tests.support.gateway import gateway_with, playing
from tests.support.upstream import CUT, HANG


class Pool:
    """Accounts a, b and c, whose keys are their names."""

    def __init__(self, plays=None, unset="", **settings):
        self.plays = plays or {}
        self.config = upstream("http://up", auth={"mode": "api_key", "header": "x_api_key"})
        self.config += "".join(
            table("[[upstreams.auth.accounts]]", name=name, env=name, **settings.get(name, {}))
            for name in "abc"
        )
        keys = {name: name for name in "abc" if name not in unset}
        handler = playing(lambda seen: self.plays.get(seen.headers["x-api-key"], 200))
        self.gateway, self.mock = gateway_with(self.config, handler, **keys)

    async def tried(self, home):
        """The keys that one turn uses, in order, for a session whose home is given."""
        self.mock.seen.clear()
        self.last = await self.gateway.turn(request(), headers(home and session_at(home)))
        return "".join(seen.headers["x-api-key"] for seen in self.mock.seen)

    async def cooling(self):
        keys = (await self.gateway.get("/status")).json()["cooling_keys"]
        return {key["account"]: key["seconds"] for key in keys}


def session_at(home):
    def index(session):
        return int.from_bytes(hashlib.sha256(session.encode()).digest()[:8], "big") % 3

    return next(each for each in map(str, itertools.count()) if "abc"[index(each)] == home)


async def test_a_session_keeps_to_its_home_key_and_others_take_turns():
    pool = Pool()
    assert [await pool.tried(home) for home in "bbcab"] == list("bbcab")
    assert pool.last.headers["x-shunt-account"] == "b"
    assert [await pool.tried(None) for _ in range(4)] == list("abca")


def limited(retry_after):
    return error(429, headers={"retry-after": retry_after})


@pytest.mark.parametrize(
    ("play", "seconds", "reason"),
    [
        (429, 60, "rate_limit"),
        (limited("7"), 7, "rate_limit"),
        (limited("0"), 1, "rate_limit"),
        (limited("99999"), 3600, "rate_limit"),
        (limited("soon"), 60, "rate_limit"),
        (limited("Thu, 01 Jan 1970 00:00:00 GMT"), 1, "rate_limit"),
        (limited(formatdate(time.time() + 86400, usegmt=True)), 3600, "rate_limit"),
        (401, 300, "auth"),
        (error(529, headers={"retry-after": "7"}), 30, "server_error"),
        (CUT, 30, "transport"),
        (httpx.ConnectError("refused"), 30, "transport"),
    ],
)
async def test_a_failed_key_cools_and_then_gets_its_session_back(
    autojump_clock, play, seconds, reason
):
    pool = Pool({"b": play})
    assert (await pool.tried("b"), pool.last.headers["x-shunt-account"]) == ("bc", "c")
    pool.plays.clear()
    pool.gateway.reload(pool.config)
    await trio.sleep(seconds - 0.5)
    assert await pool.tried("b") == "c"
    await trio.sleep(0.5)
    assert await pool.tried("b") == "b"
    assert await pool.gateway.metric("shunt_pool_rotations_total", reason=reason) == 1


async def test_an_unset_key_cools_without_a_call(autojump_clock):
    pool = Pool(unset="a")
    assert (await pool.tried("a"), await pool.cooling()) == ("b", {"a": 300})


@pytest.mark.parametrize(("play", "status"), [(400, 400), (403, 403), (404, 404), (HANG, 504)])
async def test_other_failures_are_not_the_keys_fault(autojump_clock, play, status):
    pool = Pool({"a": play})
    assert (await pool.tried("a"), pool.last.status, await pool.cooling()) == ("a", status, {})


async def test_priority_counts_only_when_home_is_not_ready(autojump_clock):
    pool = Pool({"a": 429}, c={"priority": 1})
    assert [await pool.tried(home) for home in "aab"] == ["ab", "c", "b"]


async def test_cooling_keys_are_tried_soonest_first_and_an_answer_clears_one(autojump_clock):
    pool = Pool({"a": 401, "b": 429, "c": 500})
    assert (await pool.tried("a"), pool.last.status) == ("abc", 500)
    assert await pool.gateway.metric("shunt_pool_rotations_total", reason="exhausted") == 1
    del pool.plays["a"]
    assert (await pool.tried("a"), await pool.cooling()) == ("cba", {"b": 60, "c": 30})


async def test_a_disabled_key_is_skipped_and_moves_no_other_session():
    pool = Pool(a={"disabled": True})
    assert [await pool.tried(home) for home in "abc"] == list("bbc")


async def test_a_pool_with_every_key_disabled_answers_401():
    pool = Pool(**{name: {"disabled": True} for name in "abc"})
    assert (await pool.tried("a"), pool.last.status) == ("", 401)


@pytest.mark.parametrize("late", [200, 500])
async def test_a_late_answer_does_not_shorten_a_newer_rest(late, autojump_clock):
    async def handler(seen):
        if seen is not pool.mock.seen[0]:
            return limited("600") if seen.headers["x-api-key"] == "a" else reply(seen)
        await trio.sleep(10)
        return reply(seen) if late == 200 else error(late)

    pool = Pool()
    pool.mock.handler = handler
    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(pool.gateway.turn, request(), headers(session_at("a")))
            await trio.sleep(1)
    assert await pool.cooling() == {"a": 591}


@pytest.mark.parametrize("status", [429, 501])
async def test_counting_tokens_rests_no_key(status):
    pool = Pool(dict.fromkeys("abc", status))
    await pool.gateway.probe(request(), headers())
    assert pool.mock.seen and await pool.cooling() == {}


async def test_a_rest_goes_on_while_the_machine_sleeps(suspend):
    pool = Pool({"a": limited("600")})
    await pool.tried("a")
    suspend(601)
    assert await pool.cooling() == {}


async def test_a_pool_gives_the_refusal_of_the_key_that_is_back_first():
    pool = Pool({"a": 529, "b": limited("3600"), "c": limited("3600")})
    assert (await pool.tried("a"), pool.last.status) == ("abc", 529)
