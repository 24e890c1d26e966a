"""A parse that reuses earlier turns is the same as a fresh one, whatever the client sends."""

import json
import random

import pytest

from shunt_trio.wire import parse_cache
from shunt_trio.wire.markers import markers, with_bookmark
from shunt_trio.wire.message import result_ids
from shunt_trio.wire.parse_cache import ParseCache
from shunt_trio.wire.request import MAX_VALUES, Request
from shunt_trio.wire.response import ApiError
from tests.support.anthropic_streams import compact, tool_use
from tests.support.conversation import assistant, marked, system, tool_result, user

TEXTS = ["plain", "é ✓", '"messages":[', "]}", "\\", ""]
ODD_MESSAGES = [7, None, [], {"role": 5}, {"role": "user", "content": [3, {"type": {}}]}]


@pytest.fixture(autouse=True)
def keeps_small_bodies(monkeypatch):
    monkeypatch.setattr(parse_cache, "SMALLEST_BODY", 0)


def outcome(parse, body):
    try:
        request = parse(body)
    except ApiError as error:
        return error.status, error.message
    seen = []
    for each in (request, with_bookmark(request, len(request.messages) * 3 // 4 - 1)):
        found = (each.found(result_ids), markers(each), each.effort)
        seen += [list(each.fields.items()), each.messages, each.raw_messages(), *found]
        seen.append(b"".join(each.parts()))
    return seen


def evolved(chance, messages):
    """As a client would: growth, and now and then a rewind or an edit of the past."""
    roll, text = chance.random(), chance.choice(TEXTS)
    if roll < 0.1:
        return messages[: chance.randint(0, len(messages))]
    if roll < 0.15 and messages:
        at = chance.randrange(len(messages))
        return [*messages[:at], user(text), *messages[at + 1 :]]
    if roll < 0.25:
        effort = system(text) | {"output_config": {"effort": "max"}}
        return [*messages, chance.choice([*ODD_MESSAGES, effort])]
    call = tool_use("Read", f"toolu_{chance.randrange(10**6)}", path=text)
    return [*messages, assistant(call), user(tool_result(call["id"], text))]


def mangled(chance, body):
    at = chance.randrange(len(body))
    array = body[body.index(b'"messages":[') : body.rindex(b',"stream"')]
    return chance.choice(
        [
            body[:at],
            body[:at] + body[at + 1 :],
            body[:at] + chance.choice([b" ", b",", b"]", b'"', b"\xff", b"\\ud800"]) + body[at:],
            body[:-1] + b',"messages":[]}',
            body.replace(array, b'"inner":{%b},"messages":[1]' % array),
            body.replace(b'"messages":[', b'"x\\"messages":[', 1),
            body.replace(b'"model"', b'"modem"'),
            body.replace(b',"stream"', b',"stream":0,"stream"'),
            body.replace(b',"stream"', b',"open":{"a":1,"stream"'),
            body.replace(b',"stream"', b',"model":"later","stream"'),
            json.dumps(json.loads(body), indent=1).encode(),
        ]
    )


def test_a_reused_parse_always_equals_a_fresh_one():
    reuses = 0
    for seed in range(60):
        chance, cache, messages = random.Random(seed), ParseCache(), []
        for _ in range(40):
            messages = evolved(chance, messages)
            sent = [*messages, marked(user(chance.choice(TEXTS[:-1])))]
            last = {"stream": True, "system": chance.choice([*TEXTS, *["usual"] * 20])}
            body = compact({"model": chance.choice(TEXTS), "messages": sent, **last})
            body = mangled(chance, body) if chance.random() < 0.3 else body
            body = chance.choice([bytes, bytearray])(body)
            expected = outcome(Request.parse, body)
            assert outcome(lambda body, cache=cache: cache.parse("key", body), body) == expected
            if isinstance(expected, list):
                request = cache.parse("key", body)
                reuses += len(request.segments) > 1
                cache.keep("key", request)
    assert reuses > 1000


def turn(cache, key, messages):
    request = cache.parse(key, compact({"model": "m", "messages": messages}))
    cache.keep(key, request)
    return request


def test_a_long_conversation_has_few_segments_and_decodes_only_its_end():
    cache, messages = ParseCache(), []
    for number in range(500):
        messages += [assistant("Yes."), user(f"Step {number}.")]
        segments = turn(cache, "key", messages).segments
    assert len(segments) < 12 and len(segments[-1].messages) == 3


def test_the_conversation_that_has_waited_longest_makes_room():
    cache, messages = ParseCache(), [user("x" * (7 << 20)), user("On.")]
    for key in "abcde":
        turn(cache, key, messages)
    assert [len(turn(cache, key, messages).segments) for key in "eba"] == [2, 2, 1]


def test_the_limit_on_values_counts_those_that_are_reused():
    cache, half = ParseCache(), user(tool_use("Write", rows=[0] * (MAX_VALUES // 2)))
    turn(cache, "key", [half, user("On.")])
    with pytest.raises(ApiError, match="too many values"):
        turn(cache, "key", [half, half])
