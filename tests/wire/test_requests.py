"""The view of a request, and edits to it, on bodies of any shape."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shunt_trio.config.load import parse
from shunt_trio.upstream.fit import fit
from shunt_trio.wire.edits import thinking_as_text, with_user_text
from shunt_trio.wire.hints import Hints
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import ApiError
from tests.support.conversation import request, system, user

CONFIG = parse("", {})
BACKENDS = ("claude-haiku-4-5", "claude-opus-5-5", "other")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not a JSON object"),
        (b"[]", "not a JSON object"),
        (b'{"model":"m"} x', "not a JSON object"),
        (b'{"model":"m","a":NaN}', "not a JSON object"),
        (b'{"model":"m","\xff":1}', "not a JSON object"),
        (b'{"model":"m","a":' + b"[" * 10**5 + b"]" * 10**5 + b"}", "nested too deeply"),
        (b"{}", "model: a string"),
        (b'{"model":null}', "model: a string"),
        (b'{"model":"\xff"}', "model: a string"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_body_that_is_no_request_is_refused_with_the_cause(body, words):
    with pytest.raises(ApiError, match=words) as caught:
        Request.parse(body)
    assert caught.value.status == 400


@pytest.mark.parametrize("value", [b"1", b"{}", b"[" * 500 + b"]" * 500], ids=len)
def test_a_large_body_of_tiny_values_is_refused_before_it_is_decoded(value):
    values = b",".join([value] * ((5 << 20) // len(value)))
    with pytest.raises(ApiError, match="too many values") as caught:
        Request.parse(b'{"model":"m","messages":[%b]}' % values)
    assert caught.value.status == 413


def test_a_large_body_of_images_and_code_is_taken():
    body = request([user("f(a, [b], {c});\n" * 250_000, "A" * (20 << 20))])
    assert len(Request.parse(json.dumps(body).encode()).messages) == 1


@given(st.lists(st.sampled_from([r"\ud83d", r"\uDE00", r"\\", "ud83d", r"\n", r"\u0041", "é"])))
def test_lone_surrogates_become_the_replacement_character_and_nothing_else_changes(pieces):
    body = f'{{"model":"m", "a":"{"".join(pieces)}"}}'.encode()
    meant = json.loads(body)["a"]
    expected = meant.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    mended = Request.parse(body).body
    assert json.loads(mended)["a"] == expected
    assert len(mended) == len(body)
    assert mended == body or expected != meant


def test_a_malformed_message_or_block_costs_only_itself():
    body = request("Bash!")
    body["messages"][1]["content"].insert(0, {"type": "tool_use", "id": 5})
    body["messages"].insert(0, 7)
    messages = Request.parse(json.dumps(body).encode()).messages
    assert [message.role for message in messages] == ["", "user", "assistant", "user"]
    assert [call.name for call in messages[2].calls] == ["Bash"]
    assert messages[3].results[0].failed


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


ODD = [None, True, -1, 1.5, 10**30, "", "system", "thinking", "enabled", [], {}, [[]], [{}], [1]]


@st.composite
def damaged_requests(draw):
    body = request("Bash! text", tools=[{"type": "tool_search_tool"}, {"defer_loading": True}])
    body["messages"][1]["content"].insert(0, {"type": "thinking", "thinking": "t", "signature": ""})
    body["messages"][2:2] = [system("a"), system([{"type": "x", "cache_control": {}}])]
    body = json.loads(json.dumps(body | {"max_tokens": 200_000}))
    spots = list(places(body))[1:]
    for at in draw(st.lists(st.integers(0, len(spots) - 1), min_size=1, max_size=8)):
        holder, key = spots[at]
        holder[key] = draw(st.sampled_from(ODD))
    return json.dumps(body).encode()


def read_and_edit(body):
    parsed = Request.parse(body)
    assert Hints(from_claude_code=True).is_side(parsed) in (True, False)
    assert all(message.is_human in (True, False) for message in parsed.messages)
    assert len(parsed.messages) == len(parsed.raw_messages())
    return [
        thinking_as_text(parsed),
        with_user_text(parsed, "more"),
        parsed.with_system_note("note"),
        *(fit(parsed, [], CONFIG.backend("anthropic", backend))[0] for backend in BACKENDS),
    ]


@settings(max_examples=300)
@given(damaged_requests())
def test_a_request_of_any_shape_can_be_read_and_edited(body):
    for edited in read_and_edit(body):
        assert json.loads(edited.body).get("metadata") == json.loads(body)["metadata"]


@settings(max_examples=200)
@given(damaged_requests(), st.integers(0, 2000), st.sampled_from(list(b'\xff\x00"\\{}[],u ')))
def test_a_stray_byte_gives_a_request_or_a_400(body, at, byte):
    at %= len(body)
    with suppress(ApiError):
        for edited in read_and_edit(body[:at] + bytes([byte]) + body[at + 1 :]):
            assert json.loads(edited.body.decode("latin-1"))
