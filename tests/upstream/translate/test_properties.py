import itertools
import json
import random

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shunt_trio.upstream.failures import translate_error
from tests.support.anthropic_streams import text
from tests.support.conversation import assistant, user
from tests.support.openai_streams import DONE, chunk, event, item, reasoning_of
from tests.support.openai_turns import (
    DEEPSEEK,
    KINDS,
    OPENAI,
    OPENROUTER,
    THINKING,
    XAI,
    call,
    media,
    result,
    thought,
    tool,
)

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("kind", KINDS, ids=str)]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)

words = st.text(max_size=20)
inputs = st.dictionaries(
    st.sampled_from("abc"), words | st.integers(-9, 9) | st.lists(words, max_size=2)
)
names = st.sampled_from(["Read", "mcp__" + "x" * 70, "a.b"])
ids = st.sampled_from(["call_", "functions.Read:", "i" * 70])


@st.composite
def answers(draw, turn=0):
    blocks = [thought(t) for t in draw(st.lists(words, max_size=1))]
    blocks += [text(t) for t in draw(st.lists(words, max_size=2))]
    for number in range(draw(st.integers(0, 3))):
        blocks.append(call(f"{draw(ids)}{turn}{number}", draw(names), **draw(inputs)))
    return blocks


def cut_at(stream, cuts):
    edges = [0, *sorted(cut % (len(stream) + 1) for cut in cuts), len(stream)]
    return [stream[start:end] for start, end in itertools.pairwise(edges)]


@seeded
@given(
    answers(),
    st.lists(st.integers(0, 9999)),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.lists(st.text("01a", max_size=2), max_size=2),
)
def test_any_chunking_gives_the_same_events(kind, blocks, cuts, newline, stops):
    stream = b"".join(kind.stream(blocks)).replace(b"\n", newline)
    fields = {"thinking": THINKING, "stop_sequences": stops}
    assert kind.hear(*cut_at(stream, cuts), **fields).frames == kind.hear(stream, **fields).frames


@seeded
@given(answers())
def test_the_sdk_accumulates_the_message_that_the_unstreamed_path_returns(kind, blocks):
    import anthropic  # here, since it takes seconds and every worker imports this file

    heard = kind.hear(*kind.stream(blocks), thinking=THINKING)
    response = httpx2.Response(
        200, headers={"content-type": "text/event-stream"}, content=heard.frames
    )
    http = httpx2.Client(transport=httpx2.MockTransport(lambda _: response), trust_env=False)
    client = anthropic.Anthropic(api_key="dummy", base_url="http://127.0.0.1", http_client=http)
    with client.messages.stream(model="m", max_tokens=1, messages=[]) as stream:
        accumulated = stream.get_final_message().model_dump(exclude_none=True)
    assert accumulated == {key: value for key, value in heard.message.items() if value is not None}
    said = [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
    assert [(b["name"], b["input"]) for b in heard.content if b["type"] == "tool_use"] == said


def as_resent(message):
    """Claude Code turns a lone text block into a string once the cache marker has moved on."""
    match message["content"]:
        case [{"type": "text", "text": said}]:
            return message | {"content": said}
    return message


def marked(message):
    *rest, last = message["content"]
    return message | {"content": [*rest, last | {"cache_control": {"type": "ephemeral"}}]}


@seeded
@given(st.data())
def test_each_request_is_valid_and_a_prefix_of_the_next(kind, source):
    messages, thoughts, earlier = [user("go")], set(), None
    for turn in range(4):
        fields = {
            "system": [text(f"x-anthropic-billing-header: {turn}"), text("rules")],
            "messages": [*map(as_resent, messages[:-1]), marked(messages[-1])],
            "tools": [tool()],
            "thinking": THINKING,
        }
        body = kind.send(**fields)
        kind.check(body, thoughts)
        if earlier:
            before = earlier[kind.history]
            assert body | {kind.history: body[kind.history][: len(before)]} == earlier
        earlier, blocks = body, source.draw(answers(turn))
        for block in blocks:
            if block["type"] == "thinking":
                thoughts |= {block["thinking"], reasoning_of(block)}
        content = kind.hear(*kind.stream(blocks), **fields).content
        outcomes = words | st.just([text("seen"), media()])
        results = [result(b["id"], source.draw(outcomes)) for b in content if "id" in b]
        messages += [assistant(*content), user(*results or ["more"])]
        if source.draw(st.booleans()):
            messages.append({"role": "system", "content": [text("note")]})


ODDITIES = [
    None,
    True,
    0,
    -1,
    1e308,
    10**30,
    "",
    " ",
    "\ud83d",
    "x" * 99,
    "text",
    "tool_result",
    [],
    [None],
    [[]],
    [{}],
    {},
    {"type": 1},
]


def mutated(value, chance, rate):
    if chance.random() < rate:
        return chance.choice(ODDITIES)
    if isinstance(value, dict):
        return {k: mutated(v, chance, rate) for k, v in value.items() if chance.random() > rate}
    if isinstance(value, list):
        return [mutated(v, chance, rate) for v in value if chance.random() > rate]
    return value


def test_no_odd_request_raises(kind):
    [own] = kind.hear(*kind.stream([thought("hm")]), thinking=THINKING).content
    found = [text("a"), media(), media("document"), {"type": "tool_reference", "tool_name": "B"}]
    schema = {
        "type": "object",
        "properties": {"a": {"items": {}}},
        "required": ["a"],
        "additionalProperties": False,
    }
    fields = {
        "system": [text("x-anthropic-billing-header: 1"), text("rules")],
        "messages": [
            user("a", media(kind="url", url="u"), media("document", "content", content=found)),
            assistant(own, "b", call()),
            user(result(content=found, is_error=True)),
        ],
        "tools": [
            tool(description="d"),
            tool("B", defer_loading=True),
            {"type": "web_search_1", "allowed_domains": ["a"]},
        ],
        "tool_choice": {"type": "tool", "name": "B"},
        "output_config": {"effort": "max", "format": {"schema": schema}},
        "metadata": {"user_id": "u"},
        "thinking": THINKING,
        "stop_sequences": ["a"],
        "max_tokens": 1,
        "temperature": 1,
    }
    chance = random.Random(0)
    for _ in range(1500):
        odd = {name: mutated(value, chance, 0.04) for name, value in fields.items()}
        assert kind.send(chance.choice([OPENAI, XAI, OPENROUTER, DEEPSEEK]), **odd)["model"] == "m"


def test_any_garbled_stream_ends_in_a_whole_message_or_an_error(kind):
    frames = kind.stream([thought("hm"), text("some words"), call(a=1), call("b")])
    frames[1:1] = [
        chunk(reasoning_details=[{"type": "reasoning.text", "text": "a", "index": 0}] * 2),
        item("done", type="web_search_call", id="w", action={"query": "q"}, results=[{}]),
        event("output_text.annotation.added", annotation={"type": "url_citation", "url": "u"}),
    ]
    events = [json.loads(frame.partition(b"data:")[2]) for frame in frames if frame != DONE]
    chance, endings = random.Random(0), set()
    for _ in range(1000):
        odd = [mutated(each, chance, 0.01) for each in events]
        odd.insert(chance.randrange(len(odd)), chance.choice(events))
        stream = bytearray(b"".join(b"data: %b\n\n" % json.dumps(each).encode() for each in odd))
        at = chance.randrange(len(stream) * 3)
        stream[at : at + 2] = chance.randbytes(chance.randrange(3))
        chunks = cut_at(bytes(stream), [chance.randrange(9999) for _ in range(3)])
        heard = kind.hear(*chunks, thinking=THINKING, stop_sequences=chance.choice([[], ["ds!"]]))
        endings.add("error" if heard.error else heard.message["type"])
        assert json.loads(translate_error(400, chunks[1].removeprefix(b"data:")).body())["error"]
    assert endings == {"error", "message"}
