"""What is common to every judge call: its form, its limits, its budget and its failures."""

import gzip
import itertools
import json
import logging

import pytest
import trio

from tests.routing.rig import (
    AUTH,
    EASY,
    EVERY_ROUTER,
    HARD,
    QUIET,
    Rig,
    after,
    capability,
    custom,
    verdict,
)
from tests.support.anthropic_streams import error, frames, message, text, thinking, tool_use
from tests.support.configs import CAPABLE, EFFICIENT, JUDGE, table
from tests.support.conversation import (
    assistant,
    headers,
    history,
    request,
    system,
    tool_result,
    user,
)
from tests.support.openai_streams import chunk
from tests.support.upstream import CUT, HANG, Answer, sse_answer

SECRET = "the judge's own words"
REPLY = json.dumps(message(EASY)).encode()
FAILED_OPEN = (CAPABLE, "classifier_fail_open")
JUDGED = {name: config for name, config in EVERY_ROUTER.items() if "judge" in config}


async def test_the_judge_gets_exactly_five_fields_and_its_own_key():
    rig = Rig(capability(max_output_tokens=99, prompt="Rate it."))
    await rig.route()
    [asked] = rig.asked
    schema = asked.json["output_config"]["format"]["schema"]
    assert asked.json == {
        "model": JUDGE,
        "system": "Rate it.",
        "max_tokens": 99,
        "messages": [{"role": "user", "content": "Fix the build."}],
        "output_config": {"format": {"type": "json_schema", "schema": schema}},
    }
    assert schema["required"] == ["crux", "primary_rule", "capability_boundary", "p_solve"]
    assert (asked.url.raw_path, asked.headers["x-api-key"]) == (b"/v1/messages", "judge-key")
    assert await rig.metric("shunt_requests_total", caller="router") == 1


async def test_a_judge_without_structured_output_gets_the_schema_in_its_prompt():
    rig = Rig(capability() + table(f"[catalog.{JUDGE}]", structured_output=False))
    assert await rig.route() == (EFFICIENT, "llm-classifier")
    assert "output_config" not in rig.asked[0].json
    assert "p_solve" in json.loads(rig.asked[0].json["system"].splitlines()[-1])["properties"]


async def test_bounds_are_left_out_of_the_sent_schema_and_enforced_here():
    def schema(**bounds):
        members = {"minimum": {"items": {"anyOf": [{"type": "number", **bounds}]}}}
        return {"type": "object", "properties": members}

    rig = Rig(custom(response_schema=json.dumps(schema(minimum=0, maximum=1, maxLength=2))))
    for number, source in ((1, "llm-classifier"), (2, "classifier_fail_open")):
        rig.judge = json.dumps({"target": "quick", "minimum": [number]})
        assert await rig.sources("") == source
    assert rig.asked[0].json["output_config"]["format"]["schema"] == schema()


REMINDER = "<system-reminder>Hidden.</system-reminder>"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
CONVERSATION = [
    user(REMINDER, "First.", IMAGE),
    system("Hidden."),
    assistant(thinking("Hidden."), "Looking.", tool_use("Read", "a", path="x")),
    user(tool_result("a", "denied", failed=True), "Second."),
    assistant(tool_use("Bash", "b")),
    user(tool_result("b", [text("fine")]), REMINDER),
]


async def shown(messages, **keys):
    rig = Rig(capability(**keys), strict=False)
    await rig.route(messages)
    return [(each["role"], each["content"]) for each in rig.asked[0].json["messages"]]


async def test_without_a_window_the_judge_sees_the_first_and_the_latest_prompt():
    assert await shown(CONVERSATION) == [("user", "First.\n[image]"), ("user", "Second.")]


async def test_with_a_window_the_judge_sees_the_last_messages_as_labelled_text():
    *seen, (role, demand) = await shown(CONVERSATION, recent_turn_window=4)
    assert seen == [
        ("user", "First.\n[image]"),
        ("assistant", 'Looking.\ntool_call Read({"path": "x"})'),
        ("user", "tool_error: denied\nSecond."),
        ("assistant", "tool_call Bash({})"),
        ("user", "tool_result: fine"),
    ]
    assert role == "user" and "JSON only" in demand


async def test_a_long_message_keeps_twice_as_much_of_its_head_as_of_its_tail():
    [(_, content)] = await shown(history(prompt="H" * 20_000 + "T" * 20_000))
    assert len(content) == 16_000
    assert content.count("H") == pytest.approx(2 * content.count("T"), abs=2)


@pytest.mark.parametrize(
    ("play", "outcome", "seconds"),
    [
        pytest.param(after(HANG, EASY), "timeout", 30, id="hangs"),
        pytest.param(Answer(itertools.cycle([b" ", 1])), "timeout", 30, id="trickles"),
        pytest.param(Answer(itertools.repeat(b" " * 9999)), "oversized", 0, id="floods"),
        pytest.param(
            Answer(gzip.compress(REPLY + b" " * 2**22), headers={"content-encoding": "gzip"}),
            "invalid_reply",
            0,
            id="compresses",
        ),
        pytest.param(error(400, SECRET), "upstream_error", 0, id="refuses"),
        pytest.param(Answer(itertools.repeat(b" " * 9999), 500), "upstream_error", 0, id="rants"),
        pytest.param(Answer(b"", 302, {"location": "/"}), "upstream_error", 0, id="redirects"),
        pytest.param(CUT, "upstream_error", 0, id="hangs up"),
        pytest.param(Answer([REPLY[:50], CUT]), "upstream_error", 0, id="is cut"),
        pytest.param(sse_answer([*frames(message(EASY)), HANG]), "invalid_reply", 0, id="streams"),
        pytest.param(SECRET, "invalid_reply", 0, id="prose"),
        pytest.param(thinking(EASY), "invalid_reply", 0, id="only thinks"),
        pytest.param(verdict(7, crux=SECRET), "invalid_reply", 0, id="outside the schema"),
    ],
)
async def test_whatever_a_judge_does_wrong_the_default_target_serves(
    play, outcome, seconds, caplog, autojump_clock
):
    caplog.set_level(logging.DEBUG, "shunt")
    rig = Rig(capability(), judge=play)
    assert await rig.route() == FAILED_OPEN
    assert trio.current_time() == seconds
    assert [seen.closed.is_set() for seen in rig.asked] == [True]
    assert await rig.outcomes() == {outcome: 1}
    assert f"judge={outcome}" in caplog.text and SECRET not in caplog.text


@pytest.mark.parametrize(("room", "outcome"), [(0, "decided"), (-1, "oversized")])
async def test_a_reply_may_be_exactly_as_large_as_its_cap(room, outcome):
    rig = Rig(capability(judge_max_response_bytes=len(REPLY) + room), judge=Answer(REPLY))
    await rig.route()
    assert await rig.outcomes() == {outcome: 1}


@pytest.mark.parametrize(
    ("stream", "outcome"),
    [
        (chunk("stop", content=EASY), "decided"),
        (chunk(content=EASY), "upstream_error"),
        (b"data: {nonsense\n\n", "translation_failed"),
    ],
)
async def test_a_translated_judge_is_asked_through_its_adapter(stream, outcome):
    config = capability(classifier_target="local") + table(
        "[[routes]]", model="local", provider="local"
    )
    local = table(
        "[[upstreams]]",
        name="local",
        kind="openai_chat",
        base_url="http://127.0.0.1:2",
        auth="none",
    )
    rig = Rig(config + local, judge=sse_answer([stream]), strict=False)
    is_decided = outcome == "decided"
    assert await rig.route() == ((EFFICIENT, "llm-classifier") if is_decided else FAILED_OPEN)
    assert await rig.outcomes() == {outcome: 1}
    assert rig.asked[0].json["response_format"]["type"] == "json_schema"


@pytest.mark.parametrize("name", ["capability", "custom", "composite", "stage_router"])
async def test_two_hundred_concurrent_turns_spend_exactly_the_budget(name, autojump_clock):
    rig = Rig(EVERY_ROUTER[name], judge=after(1, EASY), strict=False)
    rig.answer = after(1, "ok")
    await rig.at_once(200, "Read text")
    assert len(rig.asked) == 8


async def test_each_child_has_a_budget_and_children_without_an_id_share_one(caplog):
    rig = Rig(capability(max_judge_calls=1))
    for who in ({}, {"agent": "a"}, {"agent": "b"}, {"request_class": "subagent"}):
        assert await rig.sources("", "", **who) == "llm-classifier classifier_fail_open"
    assert await rig.sources("", request_class="workflow") == "classifier_fail_open"
    assert await rig.sources("", "", session=None) == "llm-classifier llm-classifier"
    assert await rig.outcomes() == {"decided": 6, "budget_exhausted": 5}
    assert caplog.text.count("has spent `max_judge_calls`") == 4


async def test_a_failed_call_is_not_refunded_but_a_reload_restarts_the_budget():
    rig = Rig(config := capability(max_judge_calls=1), judge=error(500))
    await rig.route()
    rig.judge = HARD
    assert await rig.route() == FAILED_OPEN
    rig.reload(config)
    assert await rig.route() == (CAPABLE, "llm-classifier")


@pytest.mark.parametrize("config", JUDGED.values(), ids=JUDGED)
async def test_a_refused_request_a_probe_and_a_side_request_call_no_judge(config):
    rig, messages = Rig(AUTH + config), f"{QUIET} text"
    assert (await rig.ask(messages, agent="child")).status == 401
    assert rig.sent == []
    await rig.probed(messages, agent="child")
    assert (
        await rig.sources(messages, agent="child", body={"tools": None, "marker": None})
        == "side_request"
    )
    assert rig.asked == []
    await rig.turn(request(messages), headers(agent="child") | {"x-shunt-token": "gateway-token"})
    assert len(rig.asked) == 1
