"""What an `anthropic` upstream receives, for each edit and for none."""

import json
from pathlib import Path

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from shunt_trio.config.load import parse
from tests.support import anthropic_rules
from tests.support.anthropic_streams import text, thinking, tool_use
from tests.support.configs import table, upstream
from tests.support.conversation import MARKER, assistant, headers, request, system, tool, user
from tests.support.conversation import tool_result as result
from tests.support.gateway import gateway_with, playing
from tests.support.upstream import json_answer

HAIKU, SONNET, OPUS = "claude-haiku-4-5", "claude-sonnet-4-6", "claude-opus-5-5"
ADAPTIVE = {"type": "adaptive"}
SAMPLES = Path(__file__).with_name("samples")  # recorded from Claude Code 2.1.358, with filler


async def sent(body, backend, betas=None, more="", **keys):
    route = table("[[routes]]", model="claude-auto", provider="anthropic", upstream_model=backend)
    config = upstream("http://up", **keys) + route + more
    gateway, mock = gateway_with(config, playing(lambda seen: json_answer({})))
    received = await gateway.turn(body, headers() | ({"anthropic-beta": betas} if betas else {}))
    assert received.status == 200
    return mock.seen[0]


def budget(tokens):
    return {"type": "enabled", "budget_tokens": tokens}


def effort(level):
    return {"output_config": {"effort": level}}


@pytest.mark.parametrize(
    ("backend", "asked", "changes"),
    [
        (OPUS, {}, {}),
        ("unknown", {"max_tokens": 10**6}, {}),
        (OPUS, {"max_tokens": 10**6}, {"max_tokens": 128000}),
        (HAIKU, {}, {"thinking": budget(31999), "output_config": None}),
        (f"{HAIKU}-20251001", {}, {"thinking": budget(31999), "output_config": None}),
        (
            HAIKU,
            {"max_tokens": 99000, "thinking": budget(64000), "output_config": None},
            {"max_tokens": 64000, "thinking": budget(63999)},
        ),
        (HAIKU, {"max_tokens": 1025, "output_config": None}, {"thinking": budget(1024)}),
        (
            HAIKU,
            {"max_tokens": 1024, "output_config": {"effort": "low", "format": {}}},
            {"thinking": None, "context_management": None, "output_config": {"format": {}}},
        ),
        (SONNET, {"thinking": budget(2000)}, {"thinking": ADAPTIVE}),
        (SONNET, {"thinking": {"type": "disabled"}}, {}),
        (OPUS, {"thinking": budget(2000)}, {"thinking": ADAPTIVE}),
        (
            OPUS,
            {
                "thinking": {"type": "disabled"},
                "context_management": {"edits": [{"type": "clear_thinking_1"}, {"type": "other"}]},
            },
            {"thinking": None, "context_management": {"edits": [{"type": "other"}]}},
        ),
        (SONNET, effort("xhigh"), effort("high")),
        (SONNET, effort("max"), {}),
    ],
)
async def test_parameters_are_fitted_to_the_backend(backend, asked, changes):
    seen = await sent(request(**asked), backend)
    assert list(seen.json.items()) == list(request(model=backend, **asked | changes).items())


async def test_a_request_for_the_backends_own_id_is_not_fitted():
    body = request(model=HAIKU, max_tokens=10**6)
    assert (await sent(body | {"model": f"{HAIKU}[1m]"}, "unused")).json == body


async def test_an_upstreams_ceiling_lowers_max_tokens_and_the_budget():
    seen = await sent(request(max_tokens=64000, thinking=budget(9000)), "x", max_tokens=8192)
    assert (seen.json["max_tokens"], seen.json["thinking"]) == (8192, budget(8191))


@pytest.mark.parametrize(
    ("backend", "kept"),
    [
        (OPUS, "a context-1m-1 effort-1 mid-conversation-1 dangerous-tool-use-1"),
        (SONNET, "a context-1m-1 effort-1 dangerous-tool-use-1"),
        (HAIKU, "a dangerous-tool-use-1"),
        ("~anthropic/x", "a context-1m-1 effort-1 mid-conversation-1 dangerous-tool-use-1"),
        ("other", "a context-1m-1 effort-1"),
        ("only-max", "a context-1m-1"),
    ],
)
async def test_betas_go_with_their_features(backend, kept):
    betas = "a, context-1m-1,effort-1,mid-conversation-1,dangerous-tool-use-1"
    seen = await sent(request(), backend, betas, table("[catalog.only-max]", effort=["max"]))
    assert seen.headers["anthropic-beta"].replace(",", " ").split() == kept.split()


async def test_another_makers_model_gets_no_tool_search_and_no_safeguards():
    deferred, search = {"defer_loading": True}, {"type": "tool_search_tool_regex_1"}
    schema = {"input_schema": {"properties": {"defer_loading": {}}}}
    toolset = {"default_config": deferred, "configs": {"a": deferred | {"enabled": True}}}
    body = request(tools=[search, tool("A") | schema | deferred, toolset], safeguards=[{}])
    seen = await sent(body, "other", "dangerous-tool-use-1")
    bare = {"default_config": {}, "configs": {"a": {"enabled": True}}}
    assert seen.json == request(model="other", tools=[tool("A") | schema, bare])
    assert "anthropic-beta" not in seen.headers
    assert (await sent(body, OPUS)).json == body | {"model": OPUS}
    alone = await sent(request(tools=[search], tool_choice={"type": "auto"}), "other")
    assert alone.json == request(model="other", tools=None)


@pytest.mark.parametrize(("backend", "keeps_unsigned"), [(OPUS, False), ("other", True)])
async def test_thinking_that_the_backend_cannot_verify_is_removed(backend, keeps_unsigned):
    ours, unsigned = (thinking("t") | {"signature": each} for each in ("shunt1.abc", ""))
    theirs = [thinking("t"), {"type": "redacted_thinking", "data": "x"}]
    messages = [
        user("a"),
        assistant(ours),
        user("b"),
        assistant(ours, unsigned, *theirs),
        user("c"),
    ]
    seen = await sent(request(messages, marker=None), backend)
    kept = assistant(*[unsigned] * keeps_unsigned, *theirs)
    assert seen.json["messages"] == [user("a"), user("b"), kept, user("c")]


def note(words):
    return text(f"<system-reminder>\n{words}\n</system-reminder>")


A, B = tool_use("Bash", "a"), tool_use("Bash", "b")
CACHED = {"cache_control": MARKER}


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([user("u"), system("1"), system('"2"')], [user("u", note("1"), note('"2"'))]),
        ([system("1"), {"role": "user", "content": "u"}], [user(note("1"), "u")]),
        ([user("u"), system([text("1") | CACHED])], [user("u", note("1") | CACHED)]),
        ([user("u"), system([{"type": "other"} | CACHED])], [user(text("u") | CACHED)]),
        ([user("u"), system([note("1")])], [user("u", note("1"))]),
        ([assistant("x"), system("1")], [assistant("x"), user(note("1"))]),
        ([assistant("x"), system([])], [assistant("x")]),
        (
            [assistant("x"), system("1"), assistant("y")],
            [assistant("x"), user(note("1")), assistant("y")],
        ),
        (
            [assistant(A, B), system("1"), user(result("a"), result("b"), "u")],
            [assistant(A, B), user(result("a"), result("b"), note("1"), "u")],
        ),
        (
            [assistant(A, B), user(result("a")), system("1"), user(result("b"))],
            [assistant(A, B), user(result("a")), user(result("b"), note("1"))],
        ),
        (
            [assistant(A), system("1"), assistant("x"), user(result("a"))],
            [assistant(A), assistant("x"), user(result("a"), note("1"))],
        ),
    ],
)
async def test_system_messages_become_reminders_in_their_place(messages, expected):
    seen = await sent(request(messages, marker=None), SONNET)
    assert seen.json["messages"] == expected
    assert not list(anthropic_rules.complaints(seen.json))


async def test_what_is_sent_for_a_turn_is_a_prefix_of_the_next():
    first = [user("u"), system("1"), assistant(A), user(result("a")), system("2")]
    second = [*first, assistant(B), user(result("b")), system("3")]
    before, after = [await sent(request(each, marker=None), HAIKU) for each in (first, second)]
    assert after.body.startswith(before.body.partition(b'],"system"')[0])


@pytest.mark.parametrize("backend", [HAIKU, SONNET])
@pytest.mark.parametrize("turn", [0, 1])
async def test_a_fitted_request_is_shaped_as_claude_code_would_have(backend, turn):
    ours, theirs = (
        json.loads((SAMPLES / f"{name}.json").read_text())[turn]
        for name in ("claude-auto", backend)
    )
    seen = await sent(ours["body"], backend, ours["anthropic-beta"])

    def outline(body, betas):
        """The client words its reminders differently for each model."""
        roles = [message["role"] for message in body["messages"]]
        markers = anthropic_rules.markers(body)
        return body | {"messages": roles}, markers, set(betas.split(","))

    fitted = outline(seen.json, seen.headers["anthropic-beta"])
    assert fitted == outline(theirs["body"], theirs["anthropic-beta"])
    assert not list(anthropic_rules.complaints(seen.json))


SPACE = st.sampled_from([b"", b" ", b"\r\n\t"])
# Spellings that decoding and encoding again would change, or fail on.
ATOMS = rb'1.0 -0 1E+2 1e999 123456789012345678901234567890 null "\u00e9\/" "\ud83d\ude00"'.split()
VALUES = st.recursive(
    st.sampled_from([*ATOMS, '"é\u2028"'.encode(), b'"\xff"']),
    lambda inner: st.builds(
        lambda form, *parts: form % parts,
        st.sampled_from([b"[%b%b,%b]", b'{"z":%b%b,"a":%b}', b'{"a":%b%b,"a":%b}']),
        SPACE,
        inner,
        inner,
    ),
    max_leaves=4,
)
TEMPLATE = b"""{"first":%b, "model":"claude-auto", "messages":[
  {"role":"user", "before":%b, "content":[{"type":"text","text":"u","extra":%b}], "after":%b},
  {"role":"system", "content":"s"},
  {"role":"assistant", "content":[{"type":"thinking","thinking":"t","signature":"shunt1.x"},
    {"type":"tool_use", "id":"a", "name":"A", "input":%b}]},
  {"role":"user", "content":[{"type":"tool_result", "tool_use_id":"a", "content":%b}]}],
 "system":%b, "tools":[{"defer_loading":true, "input_schema":%b}], "max_tokens":999999,
 "thinking":{"type":"adaptive", "display":%b}, "output_config":{"effort":"xhigh", "format":%b},
 "last":%b}"""


@given(
    st.lists(VALUES, min_size=TEMPLATE.count(b"%b"), max_size=TEMPLATE.count(b"%b")),
    st.sampled_from([HAIKU, SONNET, OPUS, "other"]),
)
def test_values_that_no_edit_touches_arrive_byte_for_byte_and_in_order(values, backend):
    tagged = tuple(b"[ %d,%b ]" % pair for pair in enumerate(values))
    body = trio.run(sent, TEMPLATE % tagged, backend).body
    places = [body.index(value) for value in tagged]
    assert places == sorted(places)
    assert json.loads(body.decode("latin-1"))["model"] == backend


@given(SPACE, VALUES)
def test_a_body_that_needs_no_edit_arrives_as_it_was_sent(space, value):
    body = space.join([b"", b"{", b'"\\u006dodel":"claude-x",', b'"messages":', value, b"}", b""])
    assert trio.run(sent, body, "unused").body == body


@pytest.mark.parametrize(
    ("backend", "asked", "got"),
    [
        ("claude-opus-5-6", {"tool_choice": {"type": "tool", "name": "Read"}}, {"type": "auto"}),
        ("claude-fable-5-2", {"tool_choice": {"type": "any"}}, {"type": "auto"}),
        ("claude-opus-4-8", {"tool_choice": {"type": "any"}}, {"type": "any"}),
        ("claude-opus-4-8", {"temperature": 1}, None),
        ("claude-haiku-5-5", {"top_k": 5}, None),
        ("claude-sonnet-4-6", {"top_p": 0.5}, 0.5),
        ("claude-sonnet-5-6", {"speed": "fast"}, None),
        ("claude-opus-5-5", {"speed": "fast"}, "fast"),
        ("claude-opus-5-6", {"thinking": {"type": "between_tools"}}, ADAPTIVE),
        ("claude-haiku-4-5", {"thinking": {"type": "between_tools"}}, budget(31999)),
        ("claude-sonnet-5-5", {"thinking": {"type": "between_tools"}}, {"type": "between_tools"}),
    ],
)
async def test_an_option_is_kept_only_for_a_model_that_takes_it(backend, asked, got):
    seen, [name] = await sent(request(**asked), backend), asked
    assert seen.json.get(name) == got
    assert list(anthropic_rules.complaints(seen.json)) == []


async def test_fast_mode_goes_to_the_four_models_that_have_it_and_to_no_other():
    kept = set()
    for backend in parse("", {}).catalog:
        seen = await sent(request(speed="fast"), backend)
        assert list(anthropic_rules.complaints(seen.json)) == []
        kept |= {backend} if "speed" in seen.json else set()
    assert kept == {"claude-opus-5", "claude-opus-5-5", "claude-fable-5-2", "claude-mythos-5-2"}


@pytest.mark.parametrize(
    ("backend", "on_top"),
    [("claude-opus-5-6", "high"), ("claude-opus-4-8", "low"), (SONNET, "low"), ("kimi-k2", "low")],
)
async def test_an_effort_on_a_system_message_moves_to_the_top_where_it_must(backend, on_top):
    messages = [
        user("One."),
        system("Note.") | effort("max"),
        assistant("Two."),
        user("Three."),
        system([]) | effort("low"),
    ]
    seen = await sent(request(messages, marker=None), backend, "per-turn-control-2026-07-01")
    assert seen.json["output_config"] == {"effort": on_top}
    assert ("anthropic-beta" in seen.headers) == (on_top == "high")
    assert list(anthropic_rules.complaints(seen.json)) == []
