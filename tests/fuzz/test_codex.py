"""Odd requests to the Codex endpoint, and odd answers on their way back through it."""

import itertools
import json

from shunt_trio.upstream.responses_monitor import ResponsesMonitor
from shunt_trio.wire import sse
from tests.fuzz.checks import assert_it_still_reports
from tests.fuzz.damage import garbled, odd_headers, odd_json, rounds
from tests.server.test_codex import gateway
from tests.support.upstream import CUT, Answer, sse_answer

USAGE = {
    "input_tokens": 3000,
    "input_tokens_details": {"cached_tokens": 1000},
    "output_tokens": 90,
    "output_tokens_details": {"reasoning_tokens": 10},
    "total_tokens": 3090,
}
ERROR = {"code": "rate_limit_exceeded", "message": "Slow down.", "type": "server_error"}
ENDINGS = [
    {"type": "response.completed", "response": {"usage": USAGE, "error": None}},
    {"type": "response.incomplete", "response": {"usage": USAGE}},
    {"type": "response.failed", "response": {"usage": USAGE, "error": ERROR}},
    ERROR | {"type": "error"},
    {"error": ERROR},
]
HEADERS = {
    "session-id": "session-1",
    "thread-id": "thread-1",
    "x-openai-subagent": "review",
    "content-encoding": "identity",
    "x-codex-turn-state": "state",
}


def odd_stream(dice):
    events = [
        {"type": "response.created", "response": {"usage": None, "error": None}},
        {"type": "response.output_text.delta", "delta": 'He said "error".'},
        *dice.choices(ENDINGS, k=dice.randrange(3)),
    ]
    end = dice.choice([b"\n\n", b"\n\n", b"\r\n\r\n", b"\r\r"])
    stream = b"".join(b"data: %b%b" % (odd_json(event, dice), end) for event in events)
    return garbled(stream, dice) if dice.random() < 0.1 else stream


def pieces(data, dice):
    cuts = sorted(dice.sample(range(len(data) + 1), min(len(data), dice.randrange(8))))
    return [data[a:b] for a, b in itertools.pairwise([0, *cuts, len(data)]) if a < b]


def watched(chunks):
    monitor = ResponsesMonitor(None)
    passed = b"".join(map(monitor.feed, chunks)) + monitor.end("cut")
    return list(sse.parse(passed)), monitor.ending, monitor.usage, monitor.error


def test_a_stream_always_gets_an_ending_and_reads_the_same_however_it_is_split():
    endings = set()
    for dice in rounds(1000):
        stream = odd_stream(dice)
        _, ending, usage, error = whole = watched([stream])
        assert watched(pieces(stream, dice)) == whole, stream
        assert min(usage.input, usage.cache_read, usage.cache_creation, usage.output) >= 0
        assert (ending == "completed") != bool(error and "error" in json.loads(error)), stream
        endings.add(ending)
    assert endings == {"completed", "error_event", "upstream_cut"}


async def test_no_request_is_a_fault_and_one_that_is_passed_on_keeps_its_bytes():
    (shunt, mock), statuses = gateway(), set()
    for dice in rounds(300):
        content = [{"type": "input_text", "text": "Hi."}]
        asked = {"model": dice.choice(["gpt", "quick"]), "stream": True, "tools": [{"name": "a"}]}
        asked |= {dice.choice(["input", "messages"]): [{"role": "user", "content": content}]}
        body = odd_json(asked | {"metadata": {"user_id": "{}"}, "system": "Work."}, dice)
        received = await shunt.request("POST", "/v1/responses", body, odd_headers(HEADERS, dice))
        statuses.add(received.status)
        if received.status != 200:
            assert (list(received.json()), mock.seen) == (["error"], []), body
        elif (seen := mock.seen.pop()).url.host == "openai" and b"\\ud83d" not in body:
            assert seen.body == body
        await assert_it_still_reports(shunt)
    assert statuses == {200, 400, 415}


async def test_no_answer_is_a_fault(autojump_clock):
    def odd_answer(seen):
        if dice.random() < 0.6:
            return sse_answer([*pieces(odd_stream(dice), dice), *[CUT] * dice.randrange(2)])
        body = odd_json(dice.choice([{"usage": USAGE}, {"error": ERROR}]), dice)
        return Answer(body, dice.choice([200, 200, 400, 429]), {"content-type": "application/json"})

    shunt, mock = gateway(odd_answer)
    for dice in rounds(300):
        body = {"model": dice.choice(["gpt", "quick"]), "stream": True}
        await shunt.request("POST", "/v1/responses", body, HEADERS)
        assert mock.seen
        mock.seen.clear()
        await assert_it_still_reports(shunt)
