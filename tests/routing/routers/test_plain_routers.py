"""The routers that need no judge and no pin, and the overlay."""

import re

import pytest

from tests.routing.rig import (
    AUTH,
    CUSTOM,
    FAILING,
    QUIET,
    SMALL,
    Rig,
    overlay,
)
from tests.support.anthropic_streams import text, thinking, tool_use
from tests.support.configs import CAPABLE, EFFICIENT, router, table, tiers
from tests.support.conversation import (
    assistant,
    headers,
    history,
    request,
    system,
    tool_result,
    user,
)

CANARY = {"model": "claude-canary"}


def split(**keys):
    return router("random", "claude-canary", **{"targets": [CAPABLE, EFFICIENT]} | keys)


@pytest.mark.parametrize(
    ("session", "weights", "target"),
    [
        ("session-a", [9, 1], CAPABLE),
        ("session-a", [7, 3], EFFICIENT),
        ("session-a", [8.0148, 1.9852], CAPABLE),
        ("session-a", [8.0146, 1.9854], EFFICIENT),
        ("session-b", [3.4742, 6.5258], CAPABLE),
        ("session-b", [3.4740, 6.5260], EFFICIENT),
    ],
)
async def test_a_session_s_draw_is_a_hash_of_its_id(session, weights, target):
    rig = Rig(split(weights=weights))
    for agent in (None, "child"):
        assert await rig.route("", session, agent, CANARY) == (target, "random_session")


async def draws(rig, count, session="session-1"):
    routes = [await rig.route("", session, body=CANARY) for _ in range(count)]
    assert {source for _, source in routes} == {"random"}
    return [target for target, _ in routes]


async def test_a_seeded_generator_carries_on_over_a_reload_unless_the_split_changed():
    expected = await draws(Rig(split(seed=1, affinity="request")), 20)
    assert set(expected) == {CAPABLE, EFFICIENT} and expected[:10] != expected[10:]
    rig = Rig(split(seed=1))
    first = await draws(rig, 10, session=None)
    rig.reload(split(seed=1, affinity="request"))
    assert first + await draws(rig, 10) == expected
    rig.reload(split(seed=1, affinity="request", weights=[2, 2]))
    assert await draws(rig, 10) == first


async def test_a_weight_of_zero_disables_its_target():
    rig = Rig(split(targets=[SMALL, CAPABLE, EFFICIENT], weights=[0, 5e-324, 0]))
    assert set(await draws(rig, 20, session=None)) == {CAPABLE}


async def test_noop_answers_by_itself():
    rig, model = Rig(router("noop")), "claude-auto[1m]"
    whole = await rig.ask(body={"model": model, "stream": "true"})
    message = whole.json()
    assert whole.route == ("claude-auto", "noop")
    assert re.fullmatch("msg_noop_[0-9a-f]{16}", message.pop("id"))
    ending = {"stop_reason": "end_turn", "stop_sequence": None}
    usage = {"input_tokens": 0, "output_tokens": 0}
    expected = {"type": "message", "role": "assistant", "model": model, "content": []}
    assert message == expected | ending | {"usage": usage}
    (_, start), (_, delta), stop = (await rig.ask()).events
    assert (start["type"], start["message"]["stop_reason"]) == ("message_start", None)
    assert delta == {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 0}}
    assert stop == ("message_stop", {"type": "message_stop"})
    assert (await rig.probe(request())).json() == {"input_tokens": 0}
    assert (await rig.ask(request_class="auxiliary")).status == 200
    assert rig.sent == []


async def test_noop_needs_a_token_where_tokens_are_on():
    assert (await Rig(AUTH + router("noop")).ask()).status == 401


FIXED = overlay(type="passthrough", target=EFFICIENT, by_type={"Explore": SMALL})


@pytest.mark.parametrize(
    ("who", "route"),
    [
        ({"agent": "a"}, (EFFICIENT, "subagent")),
        ({"request_class": "workflow"}, (EFFICIENT, "subagent")),
        ({"agent": "a", "request_class": "Main"}, (EFFICIENT, "subagent")),
        ({"agent": "a", "agent_type": "Explore"}, (SMALL, "subagent_type")),
        ({"agent": "a", "agent_type": "explore"}, (EFFICIENT, "subagent")),
        ({"agent": "a", "request_class": "main"}, (CAPABLE, "override")),
        ({"agent_type": "Explore"}, (CAPABLE, "override")),
    ],
)
async def test_the_overlay_diverts_delegated_turns_and_their_probes(who, route):
    rig = Rig(tiers() + FIXED)
    assert await rig.probed(FAILING, **who) == route[0]
    assert await rig.route(FAILING, **who) == route
    diverted = await rig.metric("shunt_router_decisions_total", algorithm="subagents")
    assert diverted + len(rig.gateway.runtime.dispatcher.state.pins) == 1


async def test_a_diverted_child_without_an_id_leaves_its_parent_alone():
    rig = Rig(tiers() + FIXED)
    await rig.route(FAILING)
    await rig.route(QUIET, request_class="subagent")
    assert await rig.route(request_class="auxiliary") == (CAPABLE, "side_request")


@pytest.mark.parametrize("request_class", ["main", "auxiliary"])
async def test_an_overlay_on_a_plain_id_does_not_route_the_parent(request_class):
    rig, body = Rig(table("[[models]]", id=CAPABLE) + FIXED), {"model": CAPABLE}
    assert await rig.route(agent="a", body=body) == (EFFICIENT, "subagent")
    parent = await rig.ask(body=body, request_class=request_class)
    assert "x-gateway-route-source" not in parent.headers and rig.sent[-1].model == CAPABLE


async def test_a_judged_overlay_asks_once_for_each_child_and_never_for_the_parent():
    config = tiers() + overlay(type="llm_classifier", **CUSTOM)
    rig = Rig(config, judge='{"target": "any"}')
    assert await rig.probed(agent="a") == CAPABLE
    for agent in "ab":
        assert await rig.route(agent=agent) == (SMALL, "llm-classifier")
        assert await rig.route("text", agent=agent) == (SMALL, "classifier_retained")
    assert (await Rig(AUTH + config).sources(""), len(rig.asked)) == ("no_signal", 2)


def plan_execute(**keys):
    return tiers("plan_execute", **keys)


async def test_the_first_edit_hands_the_work_over_for_good():
    rig = Rig(plan_execute(planning_prompt="Plan.", handoff_prompt="Go."))
    assert await rig.sources("Read Bash", "Read Edit!", "Read Edit! Read", "") == (
        "planning handoff executing executing"
    )
    assert await rig.route(agent="child") == (CAPABLE, "planning")
    planning, handoff, executing = (seen.json for seen in rig.sent[:3])
    assert planning["system"] == [*request()["system"], text("Plan.")]
    assert handoff["messages"][-1]["content"][1:] == [text("Go.")]
    assert handoff["system"] == request()["system"]
    assert executing == request("Read Edit! Read", EFFICIENT)


@pytest.mark.parametrize("name", ["write", "MultiEdit", "deploy"])
async def test_an_unanswered_mutation_is_a_handoff_each_time_without_a_session(name):
    rig = Rig(plan_execute(tool_semantics={"mutate": ["Deploy"]}), strict=False)
    messages = [user("Go."), assistant(tool_use(name))]
    assert await rig.sources(messages, messages, session=None) == "handoff handoff"


async def test_the_planner_s_thinking_can_be_handed_over_as_text():
    keys = {"handoff_prompt": "Go.", "planner_reasoning_as_text": True}
    rig, edit = (
        Rig(plan_execute(**keys, efficient_target="claude-opus-5")),
        tool_use("Edit", "a"),
    )
    unseen = assistant(thinking(""), {"type": "redacted_thinking", "data": "x"})
    ending = [user(tool_result("a")), system("Note.")]
    messages = [user("Go."), unseen, assistant(thinking("Hm."), edit), *ending]
    await rig.route(messages, body={"marker": None}, request_class="main")
    assert rig.sent[0].json["messages"] == [
        user("Go."),
        assistant("Hm.", edit),
        *ending,
        user("Go."),
    ]


async def test_a_probe_of_plan_execute_is_forwarded_unchanged_and_sets_no_latch():
    rig = Rig(plan_execute(handoff_prompt="Go."))
    for notation, model in (("Read", CAPABLE), ("Edit", EFFICIENT)):
        await rig.probe(request(notation), headers())
        assert rig.sent[-1].json == request(notation, model)
    assert await rig.sources(history("Read")) == "planning"
