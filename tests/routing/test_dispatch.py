"""What all routers share: hints, side requests, a tier that fits, and `/routes`."""

import json
from pathlib import Path

import pytest

from tests.routing.rig import (
    EVERY_ROUTER,
    FAILING,
    HARD,
    QUIET,
    SMALL,
    TOO_LONG,
    Rig,
    advisor,
    capability,
    composite,
    custom,
    escalation,
    overlay,
    with_fallback,
)
from tests.support.anthropic_streams import text
from tests.support.configs import CAPABLE, EFFICIENT, JUDGE, router, tiers
from tests.support.conversation import (
    assistant,
    headers,
    history,
    request,
    system,
    tool_result,
    user,
)

SAMPLES = Path(__file__).parents[1] / "samples"  # recorded from Claude Code 2.1.358, with filler
HINTS = ("request-class", "agent-type", "context-compacted")


async def replay(rig, number, *, hints=True):
    [path] = SAMPLES.glob(f"{number:02}-*.json")
    sample = json.loads(path.read_bytes())
    left_out = ("Content-Length", *(() if hints else HINTS))
    sent = {name: value for name, value in sample["headers"].items() if not name.endswith(left_out)}
    return (await rig.turn(sample["body"], sent)).route


@pytest.mark.parametrize(("hints", "after_compaction"), [(True, "override"), (False, "no_signal")])
async def test_a_real_session_s_side_requests_are_known_with_or_without_hints(
    hints, after_compaction
):
    rig = Rig(tiers(), strict=False)
    sources = [(await replay(rig, number, hints=hints))[1] for number in (1, 2, 4, 5, 6, 7)]
    assert sources == ["no_signal", "fall_open", *["side_request"] * 3, after_compaction]


async def test_a_real_denial_is_a_human_turn_and_a_real_tool_error_is_not():
    rig = Rig(capability(classify_trigger="user_turn"), strict=False)
    sources = [(await replay(rig, number))[1] for number in (1, 2, 9, 9)]
    assert sources == ["llm-classifier", "classifier_retained", *["llm-classifier"] * 2]
    assert b"system-reminder" not in b"".join(seen.body for seen in rig.asked)


EFFORT_ONLY = {"role": "system", "content": [], "output_config": {"effort": "low"}}
REFERENCE = tool_result("a", [{"type": "tool_reference", "tool_name": "WebFetch"}])


@pytest.mark.parametrize(
    ("ending", "is_human"),
    [
        ([user("Next."), system("Note.")], True),
        ([user(tool_result("a"), "Typed meanwhile.")], True),
        ([user({"type": "image", "source": {}})], True),
        ([user(tool_result("a")), system("Note.")], False),
        ([user(tool_result("a"), text("<system-reminder>Done."))], False),
        ([user(REFERENCE, "Tool loaded.")], False),
        ([user("Next."), assistant("Prefill")], False),
    ],
)
async def test_a_human_turn_ends_in_something_that_a_person_put_there(ending, is_human):
    rig = Rig(capability(classify_trigger="user_turn"), strict=False)
    await rig.sources("", [*history("Read"), *ending])
    assert len(rig.asked) == 1 + is_human


@pytest.mark.parametrize(
    ("body", "header", "is_side"),
    [
        (request(tools=[]), {}, False),
        (request(tools=[], marker=None), {}, True),
        (request() | {"messages": [*request()["messages"], EFFORT_ONLY]}, {}, False),
        (request(tools=[], marker=None), {"user-agent": "Anthropic/Python"}, False),
        (request(tools=[], marker=None), {"x-claude-code-request-class": "main"}, False),
        (request(marker=None) | {"system": request()["system"]}, {}, True),
        (request(marker=None), {}, False),
        (request(), {"x-claude-code-request-class": "compaction"}, True),
        (request(), {"x-claude-code-request-class": "Auxiliary"}, False),
    ],
)
async def test_a_side_request_is_known_by_its_class_or_else_by_its_shape(body, header, is_side):
    received = await Rig(tiers()).turn(body, headers() | header)
    assert received.route[1] == ("side_request" if is_side else "no_signal")


@pytest.mark.parametrize("config", EVERY_ROUTER.values(), ids=EVERY_ROUTER)
async def test_a_side_request_goes_unchanged_to_the_target_that_last_served(config):
    rig = Rig(config, judge=HARD)
    target, _ = await rig.route(FAILING, agent="child")
    judged = len(rig.asked)
    assert await rig.route("Edit", agent="child", request_class="auxiliary") == (
        target,
        "side_request",
    )
    assert rig.sent[-1].json == request("Edit", target) and len(rig.asked) == judged


async def test_a_side_request_with_no_turn_before_it_goes_like_a_probe_and_pins_nothing():
    rig = Rig(tiers())
    assert await rig.route(FAILING, request_class="compaction") == (CAPABLE, "side_request")
    assert await rig.route(request_class="auxiliary") == (EFFICIENT, "side_request")
    assert await rig.sources(QUIET) == "fall_open"


async def test_a_side_request_does_not_follow_a_target_that_a_reload_took_away():
    rig = Rig(tiers())
    await rig.route()
    rig.reload(tiers(efficient_target=SMALL))
    assert await rig.route(request_class="auxiliary") == (SMALL, "side_request")


def small_overflows(seen):
    return TOO_LONG if seen.model == SMALL and len(seen.json["messages"]) > 1 else "ok"


@pytest.mark.parametrize(
    "config",
    [
        tiers(efficient_target=SMALL),
        tiers("adaptive", efficient_target=SMALL),
        tiers(capable_target="not-in-the-catalog", efficient_target=SMALL),
        capability(weak_target=SMALL),
        composite(stage={"efficient_target": SMALL}),
    ],
)
async def test_a_prompt_too_long_for_the_efficient_tier_goes_up_until_it_has_shrunk(config):
    rig = Rig(config, answer=small_overflows)
    assert await rig.sources("Read", "Read Read") == "context_window context_window"
    assert (await rig.route())[0] == SMALL
    await rig.route("Read")
    assert [seen.model == SMALL for seen in rig.sent] == [True, False, False, True, True, False]
    assert await rig.metric("shunt_stage_router_flips_total") == 0


@pytest.mark.parametrize(
    ("efficient", "tried"), [(SMALL, [SMALL, CAPABLE]), (EFFICIENT, [EFFICIENT])]
)
async def test_the_client_gets_the_overflow_if_no_tier_has_room(efficient, tried):
    rig = Rig(tiers(efficient_target=efficient), answer=TOO_LONG)
    received = await rig.ask()
    assert (received.status, received.body) == (400, TOO_LONG.script)
    assert [seen.model for seen in rig.sent] == tried


async def test_a_router_s_answer_carries_the_id_that_was_asked_for():
    rig = Rig(tiers(efficient_target=f"{EFFICIENT}[1m]"))
    received = await rig.ask(body={"model": "claude-auto[1M]"})
    assert received.events[0][1]["message"]["model"] == "claude-auto[1M]"
    assert rig.sent[0].model == EFFICIENT
    assert await rig.metric("shunt_router_decisions_total", model="claude-auto") == 1


BOTH = {"targets": [CAPABLE, EFFICIENT]}
PAIR = BOTH | {"capable_target": CAPABLE, "efficient_target": EFFICIENT}


def judged(default, **fields):
    fields |= {"default_target": default, "default_source": "classifier_default"}
    return BOTH | {"judges": ["judge"]} | fields


@pytest.mark.parametrize(
    ("config", "algorithm", "fields"),
    [
        (tiers("auto"), "auto", PAIR | {"default_tier": "efficient"}),
        (tiers("adaptive"), "adaptive", PAIR | {"default_tier": "efficient"}),
        (
            with_fallback(picker="capable_first"),
            "stage_router",
            PAIR | {"default_tier": "capable", "judges": ["judge"]},
        ),
        (capability(), "llm_classifier", judged(CAPABLE)),
        (custom(), "llm_classifier", judged(CAPABLE, targets=[SMALL, EFFICIENT, CAPABLE])),
        (escalation(), "llm_classifier", judged(EFFICIENT)),
        (composite(), "composite", judged(EFFICIENT)),
        (advisor(), "advisor", judged(EFFICIENT, targets=[EFFICIENT])),
        (
            router("random", weights=[0, 1], **BOTH),
            "random",
            BOTH | {"default_target": EFFICIENT, "default_source": "random"},
        ),
        (
            tiers("plan_execute"),
            "plan_execute",
            BOTH | {"default_target": CAPABLE, "default_source": "planning"},
        ),
        (router("noop") + overlay(type="passthrough", target=SMALL), "noop", {"targets": []}),
    ],
)
async def test_routes_describes_each_router_and_calls_nobody(config, algorithm, fields):
    rig = Rig(config)
    assert (await rig.get("/routes")).json() == {
        "data": [{"model": "judge", "provider": "judge", "upstream_model": JUDGE}],
        "routers": [{"model": "claude-auto", "algorithm": algorithm, **fields}],
    }
    assert rig.asked == rig.sent == []


async def test_routes_leaves_routers_out_when_there_are_none():
    assert list((await Rig("").get("/routes")).json()) == ["data"]
