"""Seeded garbage from clients, judges and held models. None of it may end in a 500."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shunt_trio.routing.judging.verdicts import last_object
from tests.routing.rig import EASY, EVERY_ROUTER, HARD, Rig, escalate
from tests.support.anthropic_streams import frame, message, text, thinking, tool_use
from tests.support.conversation import headers, history, request, system, tool_result, user
from tests.support.upstream import Answer, sse_answer

ODDITIES = [
    *(None, True, 0, -1, 2**70, 1.5, "", " ", "user", "tool_use", "\ud83d", "\x00\u2028"),
    *([], {}, [[]], [None], {"type": "text"}, {"type": "thinking"}, {"type": "tool_result"}),
    *("NOT_UTF8", "TOO_BIG", "DEEP"),
]
SPLICES = {b"NOT_UTF8": b"\xff", b'"TOO_BIG"': b"1e999", b'"DEEP"': b"[" * 800 + b"]" * 800}
REPLIES = [EASY, HARD, escalate(True), escalate(False), '{"target": "quick"}', "REDO x", "APPROVE"]


def damaged(value, dice, rate):
    if dice.random() < rate:
        return dice.choice(ODDITIES)
    if isinstance(value, list):
        return [damaged(each, dice, rate) for each in value if dice.random() > rate]
    if isinstance(value, dict):
        return {k: damaged(v, dice, rate) for k, v in value.items() if dice.random() > rate}
    return value


def encoded(value):
    data = json.dumps(value).encode()
    for name, splice in SPLICES.items():
        data = data.replace(name, splice)
    return data


def odd_turn(dice):
    words = dice.choices(["Read", "Edit", "Bash!", "Agent!+Read", "text"], k=dice.randrange(6))
    messages = history(" ".join(words))
    extras = [
        system("Note."),
        {"role": "assistant", "content": [thinking("Hm."), tool_use("Write", "w")]},
        user(tool_result("w", [text("Done."), tool_result("w")]), {"type": "document"}),
    ]
    for extra in dice.sample(extras, dice.randrange(4)):
        messages.insert(dice.randint(0, len(messages)), extra)
    body = damaged(request(messages), dice, dice.choice([0.01, 0.05, 0.2]))
    return encoded((body if isinstance(body, dict) else {}) | {"model": "claude-auto"})


def odd_answer(seen, dice, content):
    whole = message(content)
    if b'"stream":true' not in seen.body:
        return Answer(encoded(damaged(whole, dice, 0.03)))
    events = [
        {"type": "message_start", "message": whole},
        {"type": "content_block_start", "index": 0, "content_block": text("")},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hi"}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": whole["usage"]},
    ]
    frames = [
        b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encoded(damaged(event, dice, 0.1)))
        for event in events
    ]
    return sse_answer([*frames, frame("message_stop")])


def odd_verdict(dice):
    reply = dice.choice(REPLIES)
    if reply.startswith("{"):
        reply = encoded(damaged(json.loads(reply), dice, 0.1)).decode(errors="replace")
    return reply[: dice.randrange(len(reply))] if dice.random() < 0.1 else reply


@pytest.mark.parametrize("name", EVERY_ROUTER)
async def test_odd_requests_answers_and_verdicts_never_break_a_router(name, autojump_clock):
    dice, rig = random.Random(name), Rig(EVERY_ROUTER[name], strict=False)
    rig.judge = lambda seen: odd_answer(seen, dice, odd_verdict(dice))
    rig.answer = lambda seen: odd_answer(seen, dice, "Done.")
    statuses = {200, 502} if name == "advisor" else {200}  # it cannot fall back from a cut answer
    for number in range(200):
        body, kind = odd_turn(dice), dice.choice(["main", "main", "subagent", None])
        sent = headers(f"session-{number // 5}", request_class=kind)
        received = await (rig.probe if number % 10 == 9 else rig.turn)(body, sent)
        assert received.status in statuses, (received.body, body)
    for asked in rig.asked:
        assert all(each["content"].strip() for each in asked.json["messages"])


VALUES = st.recursive(
    st.none() | st.integers() | st.text('{}[]"\\:, a'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('{}"a'), inner),
    max_leaves=6,
)
OBJECTS = st.dictionaries(st.text('{}"a'), VALUES, max_size=3)
PROSE = st.lists(st.sampled_from(["```json\n", "So ", "{x} ", "}", '"', "]", "\n", ":"])).map(
    "".join
)


@given(st.lists(st.tuples(OBJECTS, PROSE), min_size=1, max_size=3), PROSE)
def test_the_last_object_is_found_in_any_prose(pieces, opening):
    reply = opening + "".join(json.dumps(value) + prose for value, prose in pieces)
    assert last_object(reply) == pieces[-1][0]


@pytest.mark.parametrize("piece", ['{"', '{"a":', '{"a":[', '{"a":1', "{ ", "{"])
def test_a_reply_of_nothing_but_false_starts_has_no_verdict(piece):
    assert last_object(piece * (65_536 // len(piece))) is None
