"""`/capture`: who may read turns, which turns, and what is left out."""

import base64
import json
from contextlib import asynccontextmanager

import trio

from shunt_trio.net import peer
from shunt_trio.server import captures
from tests.routing.rig import AUTH, Rig, capability
from tests.support.configs import tiers
from tests.support.conversation import headers, request


@asynccontextmanager
async def capturing(rig, **wish):
    async with rig.open("POST", "/capture", wish) as received:
        await received.begun.wait()
        yield received


def become_a_stranger(rig, monkeypatch):
    """From now on, every caller is another user of the machine."""
    monkeypatch.setattr(rig.gateway, "_knows_users", True)
    monkeypatch.setattr(peer, "uid_of", lambda *ends: 54321)


def turns_in(received):
    return [json.loads(line) for line in received.body.splitlines()]


async def test_a_capture_has_the_turns_of_its_session_and_then_ends():
    rig = Rig(tiers("auto"))
    await rig.ask(session="wanted-session")
    async with capturing(rig, session="wanted-s", turns=2) as received:
        await rig.ask(session="another")
        await rig.probe(request(), headers("wanted-session"))
        await rig.ask(session="wanted-session", request_class="auxiliary")
        for _ in range(3):
            await rig.ask(session="wanted-session")
        await received.finished.wait()
    seen = [(turn["session"], turn["is_side"]) for turn in turns_in(received)]
    assert seen == [("wanted-s", True), ("wanted-s", False), ("wanted-s", False)]


async def test_each_attempt_is_there_as_it_was_sent_and_answered_with_no_secret():
    rig = Rig(capability())
    secrets = {"x-api-key": "secret-key", "x-odd": "secret-odd", "cookie": "secret-cookie"}
    async with capturing(rig) as received:
        await rig.request("POST", "/v1/messages?key=secret-query", request(), headers() | secrets)
        await received.finished.wait()
    [turn] = turns_in(received)
    judge, own = turn["attempts"]
    assert (judge["is_for_judge"], own["is_for_judge"]) == (True, False)
    assert base64.b64decode(own["sent"]["body"]) == rig.sent[0].body
    assert base64.b64decode(own["answer"]["body"]) == b"".join(rig.sent[0].answer.script)
    assert "x-api-key: (hidden)" in own["sent"]["head"]
    assert b"secret-" not in received.body and b"judge-key" not in received.body


async def test_a_token_is_not_enough_to_capture(monkeypatch):
    rig = Rig(AUTH + tiers("auto"))
    become_a_stranger(rig, monkeypatch)
    received = await rig.request("POST", "/capture", {}, {"x-shunt-token": "gateway-token"})
    assert received.status == 403


async def test_a_guests_turn_is_never_captured(monkeypatch):
    rig = Rig(AUTH + tiers("auto"))
    async with capturing(rig) as received:
        become_a_stranger(rig, monkeypatch)
        assert (await rig.ask(session="the-guests-session")).status == 200
        await rig.turn(request(), headers("owners-session") | {"x-shunt-token": "gateway-token"})
        await received.finished.wait()
    assert [turn["session"] for turn in turns_in(received)] == ["owners-s"]


async def test_a_reader_that_stalls_loses_its_capture_and_delays_no_turn(
    monkeypatch, autojump_clock
):
    monkeypatch.setattr(captures, "MAX_WAITING_BYTES", 1)
    rig = Rig(tiers("auto"))
    with rig.gateway.captures.open(b"", 100) as unread:
        assert [(await rig.ask()).status for _ in range(5)] == [200] * 5
        assert (trio.current_time(), unread.reading.cancel_called) == (0, True)
        assert len([turn async for turn in unread.turns]) == 1


async def test_a_capture_that_its_reader_has_left_keeps_nothing():
    rig = Rig(tiers("auto"))
    for _ in range(captures.MAX_CAPTURES + 1):
        async with capturing(rig) as received:
            assert received.status == 200


async def test_a_wish_that_makes_no_sense_is_refused_with_its_cause():
    rig = Rig(tiers("auto"))
    for wish, words in (({"turns": 0}, "turns"), ({"session": "nobody"}, "no session matches")):
        assert words in (await rig.request("POST", "/capture", wish)).json()["error"]["message"]
