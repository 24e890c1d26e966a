"""Key pools: a session's own key, rests, rate limits, and the order of the others."""

import hashlib
import itertools
import time
from datetime import UTC, datetime
from email.utils import formatdate

import httpx
import pytest
import trio

from shunt_trio.attempts.pools import MAX_ENTRIES
from tests.support.anthropic_streams import error, frames, message, reply
from tests.support.configs import table, upstream
from tests.support.conversation import headers, request
from tests.support.gateway import gateway_with, playing
from tests.support.openai_streams import responses_stream
from tests.support.upstream import CUT, HANG, sse_answer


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

    async def tried(self, home, nth=0, model="claude-auto"):
        """The keys that one turn uses, in order, for the `nth` session whose hash gives `home`."""
        self.mock.seen.clear()
        session = home and session_at(home, nth)
        self.last = await self.gateway.turn(request(model=model), headers(session))
        return "".join(seen.headers["x-api-key"] for seen in self.mock.seen)

    async def cooling(self):
        keys = (await self.gateway.get("/status")).json()["cooling_keys"]
        return {key["account"]: key["seconds"] for key in keys}


def session_at(home, nth=0):
    def index(session):
        return int.from_bytes(hashlib.sha256(session.encode()).digest()[:8], "big") % 3

    sessions = (each for each in map(str, itertools.count()) if "abc"[index(each)] == home)
    return next(itertools.islice(sessions, nth, None))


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
async def test_a_failed_key_rests_and_then_gets_new_sessions_but_not_those_that_left(
    autojump_clock, play, seconds, reason
):
    pool = Pool({"b": play})
    assert (await pool.tried("b"), pool.last.headers["x-shunt-account"]) == ("bc", "c")
    pool.plays.clear()
    pool.gateway.reload(pool.config)
    await trio.sleep(seconds - 0.5)
    assert await pool.tried("b", 1) == "c"
    await trio.sleep(0.5)
    assert [await pool.tried("b", nth) for nth in range(3)] == ["c", "c", "b"]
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
    assert [await pool.tried(home) for home in "aab"] == ["ac", "c", "b"]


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
    await trio.sleep(600)
    pool.mock.handler = playing(lambda seen: 200)
    assert await pool.tried("a") == "b"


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


def openai(remaining, reset="30s", limit="1000"):
    said = {"limit": limit, "remaining": remaining, "reset": reset}
    return {f"x-ratelimit-{key}-tokens": value for key, value in said.items() if value}


def anthropic(seconds):
    reset = datetime.fromtimestamp(time.time() + seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    said = {"limit": "1000", "remaining": "0", "reset": reset}
    return {f"anthropic-ratelimit-input-tokens-{key}": value for key, value in said.items()}


def openrouter(seconds):
    said = {"limit": "20", "remaining": "0", "reset": f"{(time.time() + seconds) * 1000:.0f}"}
    return {f"x-ratelimit-{key}": value for key, value in said.items()}


def reporting(limits, more=""):
    """A pool whose key `a` reports `limits`."""

    async def handler(seen):
        answer = reply(seen)
        answer.headers |= limits if seen.headers["x-api-key"] == "a" else {}
        return answer

    pool = Pool()
    pool.mock.handler = handler
    pool.gateway.reload(pool.config + more)
    return pool


@pytest.mark.parametrize(
    ("limits", "seconds"),
    [
        (lambda: openai("20"), 30),
        (lambda: openai("0", "1h6m0.5s"), 3960),
        (lambda: openai("0", "9000ms"), 9),
        (lambda: openai("-1", "20"), 20),
        (lambda: openai("0", None), 60),
        (lambda: anthropic(90), 90),
        (lambda: openrouter(90), 90),
    ],
)
async def test_a_new_session_avoids_a_key_near_its_limit_and_an_old_one_stays(
    autojump_clock, limits, seconds
):
    pool = reporting(limits())
    await pool.tried("a")
    await trio.sleep(seconds - 5)
    assert await pool.tried("a", 1) == "b"
    await trio.sleep(6)
    assert [await pool.tried("a", nth) for nth in (2, 0, 1, 3)] == ["a", "a", "b", "b"]


@pytest.mark.parametrize(
    "limits",
    [
        openai("21"),
        *(openai(remaining) for remaining in ("nan", "-inf", "some", "2000")),
        *(openai("0", limit=limit) for limit in ("0", "-1", "nan", None)),
        *(openai("0", reset) for reset in ("soon", "T", "9" * 400, "99999999h")),
    ],
)
async def test_a_limit_with_room_or_that_makes_no_sense_moves_nobody(limits):
    pool = reporting(limits)
    assert [await pool.tried("a", nth) for nth in range(2)] == ["a", "a"]


async def test_the_threshold_can_be_set_and_holds_for_one_model():
    pool = reporting(openai("500"), table("[server.pool]", hard_threshold=0.5))
    await pool.tried("a")
    assert [await pool.tried("a", 1), await pool.tried("a", 2, "other")] == ["b", "a"]


async def test_a_key_near_its_limit_still_comes_before_one_that_rests(autojump_clock):
    pool = reporting(openai("0"))
    await pool.tried("a")
    pool.mock.handler = playing(lambda seen: 200 if seen.headers["x-api-key"] == "a" else 429)
    assert [await pool.tried("b"), await pool.tried("c")] == ["bca", "a"]


async def test_status_shows_each_account_and_its_limits_while_they_hold(autojump_clock):
    async def shown():
        accounts = (await pool.gateway.get("/status")).json()["accounts"]
        return [(a["state"], *(limit["used"] for limit in a["limits"])) for a in accounts]

    pool = reporting(openai("0"))
    await pool.tried("a")
    pool.mock.handler = playing(lambda seen: 500 if seen.headers["x-api-key"] == "b" else 200)
    await pool.tried("b")
    assert await shown() == [("near_limit", 1), ("resting",), ("ready",)]
    await trio.sleep(30)
    assert await shown() == [("ready",)] * 3
    pool = Pool(unset="a", b={"disabled": True})
    assert await shown() == [("troubled",), ("disabled",), ("ready",)]


async def test_the_limits_of_a_translated_upstream_are_read_too():
    auth = {"mode": "api_key"}
    config = upstream("http://up", kind="responses", auth=auth)
    config += "".join(table("[[upstreams.auth.accounts]]", name=name, key=name) for name in "abc")
    answer = sse_answer(responses_stream([]), openai("0"))
    gateway, _ = gateway_with(config, playing(lambda seen: answer))
    turns = [await gateway.turn(request(), headers(session_at("a", nth))) for nth in range(2)]
    assert [turn.headers["x-shunt-account"] for turn in turns] == ["a", "b"]


async def test_the_seat_that_was_used_least_recently_is_forgotten(autojump_clock):
    pool = Pool({"a": 500})
    await pool.tried("a")
    pool.plays.clear()
    await trio.sleep(30)
    gateway = pool.gateway.gateway
    ours = gateway.runtime.config.upstreams["anthropic"]
    for others, key in ((MAX_ENTRIES - 1, "b"), (MAX_ENTRIES, "a")):
        for number in range(others):
            gateway.pools.seat(ours, ours.accounts[0], b"%d" % number, 0)
        assert await pool.tried("a") == key


async def test_a_session_has_its_seat_though_the_client_leaves_during_the_answer(autojump_clock):
    pool = Pool({"a": 500, "b": sse_answer([*frames(message())[:3], HANG])})
    async with pool.gateway.open("POST", "/v1/messages", request(), headers(session_at("a"))):
        await trio.sleep(1)
    pool.plays.clear()
    await trio.sleep(60)
    assert await pool.tried("a") == "b"


async def test_a_keys_rate_limit_on_one_model_moves_no_session_of_another(autojump_clock):
    pool = Pool({"a": 429})
    await pool.tried("a", model="one")
    pool.plays.clear()
    assert [await pool.tried("a", 1, "one"), await pool.tried("a", 2, "another")] == ["b", "a"]
