"""What `escalation` and `advisor` share: a turn that is held back until it has been judged."""

import itertools
import json

import pytest
import trio

from tests.routing.rig import TOO_LONG, Rig, advisor, after, escalate, escalation
from tests.support.anthropic_streams import error, frame, frames, message
from tests.support.configs import CAPABLE, EFFICIENT, table, tiers
from tests.support.conversation import headers, request
from tests.support.upstream import CUT, HANG, Answer, paced, sse_answer

MESSAGE = message("A whole answer.", EFFICIENT)
FRAMES, JSON = frames(MESSAGE), json.dumps(MESSAGE).encode()
CHUNKS = [b"".join(FRAMES[:2]), *FRAMES[2:]]
PING = frame("ping")
OVERLOADED = frame("error", error={"type": "overloaded_error", "message": "Overloaded"})
OVERFLOW = frame("error", error={"type": "invalid_request_error", "message": "prompt is too long"})
FOREIGN_OVERFLOW = frame("error", error={"code": "context_length_exceeded", "message": "too long"})
APPROVAL = f"APPROVE {escalate(False)}"  # satisfies either judge

both = pytest.mark.parametrize("router", [escalation, advisor])


def weak_plays(play):
    return lambda seen: play if seen.model == EFFICIENT else "Strong."


@both
@pytest.mark.parametrize(
    ("stream", "play"), [(True, sse_answer([*FRAMES, HANG])), (False, Answer(JSON))]
)
async def test_a_held_turn_is_sent_and_replayed_as_it_would_have_been_live(
    router, stream, play, autojump_clock
):
    live, held = Rig(tiers(), answer=play), Rig(router(), answer=play, judge=after(5, APPROVAL))
    expected = await live.ask(body={"stream": stream})
    began = trio.current_time()
    async with held.open("POST", "/v1/messages", request(stream=stream), headers()) as received:
        await received.begun.wait()
        assert trio.current_time() == began + 5
        await received.finished.wait()
    assert received.body == expected.body and b'"claude-auto"' in received.body
    assert held.sent[0].body == live.sent[0].body
    assert held.sent[0].headers["x-api-key"] == "dummy-key"
    assert await held.metric("shunt_requests_total", caller="client") == 1


@pytest.mark.parametrize(
    ("router", "status", "route"),
    [
        (escalation, 200, (CAPABLE, "escalation_fallback")),
        (advisor, 502, (EFFICIENT, "gated_error")),
    ],
)
@pytest.mark.parametrize(
    ("stream", "script", "seconds"),
    [
        pytest.param(True, FRAMES[:-1], 0, id="no message_stop"),
        pytest.param(True, [*FRAMES[:2], CUT], 0, id="cut"),
        pytest.param(True, [*FRAMES[:-1], OVERLOADED + FRAMES[-1]], 0, id="error event"),
        pytest.param(True, [FRAMES[0], HANG], 10, id="silent"),
        pytest.param(True, itertools.cycle([b"x", 1]), 10, id="trickles within a frame"),
        pytest.param(True, itertools.cycle([PING, 9]), 100, id="pings for ever"),
        pytest.param(True, itertools.repeat(PING * 99), 0, id="floods"),
        pytest.param(True, itertools.repeat(b"x" * 999), 0, id="floods within a frame"),
        pytest.param(False, [JSON[:-1]], 0, id="half a body"),
        pytest.param(False, [b'{"type": "error"}'], 0, id="no message"),
        pytest.param(False, [JSON[:9], HANG], 10, id="silent body"),
        pytest.param(False, [JSON, b" " * 9999], 0, id="large body"),
    ],
)
async def test_a_cut_turn_is_never_served(
    router, status, route, stream, script, seconds, autojump_clock
):
    limits = {"gated_max_bytes": 9999, "gated_idle_ms": 10_000, "gated_max_duration_ms": 100_000}
    rig = Rig(router(**limits), answer=weak_plays((sse_answer if stream else Answer)(script)))
    received = await rig.ask(body={"stream": stream})
    assert (received.status, received.route) == (status, route)
    assert trio.current_time() == seconds
    assert b"Strong." in received.body if status == 200 else received.json()["type"] == "error"
    assert rig.sent[0].closed.is_set() and rig.asked == []
    assert [seen.model for seen in rig.sent].count(EFFICIENT) == 1


@pytest.mark.parametrize(
    "play", [TOO_LONG, sse_answer([FRAMES[0], OVERFLOW]), sse_answer([FOREIGN_OVERFLOW])]
)
async def test_an_overflow_moves_escalation_up_and_is_relayed_by_the_advisor(play):
    up = await Rig(escalation(), answer=weak_plays(play)).route()
    assert up == (CAPABLE, "escalation_fallback")
    relayed = await Rig(advisor(), answer=play).ask()
    assert (relayed.status, relayed.route) == (play.status, (EFFICIENT, "gated_error"))
    assert b"too long" in relayed.body


@both
async def test_any_other_error_status_is_relayed_unchanged(router):
    refusal = error(429, headers={"retry-after": "7"})
    received = await Rig(router(), answer=refusal).ask()
    assert (received.status, received.body) == (429, refusal.script)
    assert (received.headers["retry-after"], received.route[1]) == ("7", "gated_error")


@pytest.mark.parametrize(
    ("router", "source"), [(escalation, "classifier_fail_open"), (advisor, "advisor_fail_open")]
)
async def test_a_failed_judge_lets_the_turn_through_and_a_spent_one_lets_it_stream(
    router, source, autojump_clock
):
    rig = Rig(router(max_judge_calls=1), answer=sse_answer(paced(CHUNKS, 1)), judge=error(500))
    held, live = await rig.ask(), await rig.ask()
    assert held.route == live.route == (EFFICIENT, source)
    assert (len(held.chunks), len(live.chunks)) == (1, len(CHUNKS))
    assert await rig.outcomes() == {"upstream_error": 1, "budget_exhausted": 1}


def slow(*ending):
    return sse_answer([FRAMES[0], *[50, PING] * 6, *ending])


@both
async def test_a_stream_held_past_four_minutes_gets_its_status_and_pings_early(
    router, autojump_clock
):
    received = await Rig(router(), answer=slow(*FRAMES[1:]), judge=APPROVAL).ask()
    assert received.status == 200 and "x-gateway-route-source" not in received.headers
    assert [at for at, _ in received.chunks][:4] == [240, 255, 270, 285]
    names = [name for name, _ in received.events if name != "ping"]
    assert (names[0], names[-1]) == ("message_start", "message_stop")


@pytest.mark.parametrize(
    ("router", "answer", "last"),
    [
        (advisor, slow(CUT), "error"),
        (escalation, weak_plays(slow(CUT)), "message_stop"),
        (escalation, lambda seen: slow(CUT) if seen.model == EFFICIENT else error(529), "error"),
    ],
)
async def test_what_follows_an_early_status_comes_as_events(router, answer, last, autojump_clock):
    received = await Rig(router(), answer=answer).ask()
    assert (received.status, received.events[0][0], received.events[-1][0]) == (200, "ping", last)


@both
async def test_a_turn_that_does_not_stream_is_held_in_silence(router, autojump_clock):
    rig = Rig(router(), answer=after(400, "Late."), judge=APPROVAL)
    received = await rig.ask(body={"stream": False})
    assert (received.json()["content"][0]["text"], received.route[0]) == ("Late.", EFFICIENT)


@both
async def test_a_client_that_leaves_ends_the_held_call(router, autojump_clock):
    rig = Rig(router(), answer=sse_answer([FRAMES[0], HANG]))
    async with rig.open("POST", "/v1/messages", request(), headers()):
        await trio.sleep(1)
    assert rig.sent[0].closed.is_set() and trio.current_time() == 1


@both
async def test_a_held_answer_that_came_in_one_read_is_whole_when_it_had_a_failover(router):
    both_ways = {"anthropic": EFFICIENT, "judge": EFFICIENT}
    config = router() + table("[[models]]", id=EFFICIENT, upstream_model=both_ways)
    rig = Rig(config, answer=sse_answer([b"".join(FRAMES)]), judge=APPROVAL)
    assert len((await rig.ask()).events) == len(FRAMES)
