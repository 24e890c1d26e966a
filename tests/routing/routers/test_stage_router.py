"""Hysteresis, the pins that it rests on, handoff notes and the judge fallback."""

import pytest
import trio

from tests.routing.rig import (
    AUTH,
    EASY,
    EDITING,
    FAILING,
    HARD,
    NOTES,
    QUIET,
    STRUGGLING,
    Rig,
    after,
    verdict,
    with_fallback,
)
from tests.support.anthropic_streams import error, text
from tests.support.configs import CAPABLE, EFFICIENT, tiers
from tests.support.conversation import request

LOW = {"confidence_threshold": 0.4, "deescalate_threshold": 0.4}
UP, DOWN = CAPABLE, EFFICIENT


@pytest.mark.parametrize(
    ("keys", "histories", "routes"),
    [
        pytest.param({}, [STRUGGLING], [(UP, "dimensions")], id="no pin"),
        pytest.param(
            {"picker": "capable_first"}, ["", QUIET], [(UP, "no_signal"), (UP, "fall_open")],
            id="no evidence gives the picker's tier",
        ),
        pytest.param(
            {"capable_hold_turns": 2, "min_dwell_turns": 0, **LOW},
            [FAILING, FAILING, EDITING, EDITING],
            [(UP, "capable_hold"), (UP, "capable_hold"), (DOWN, "dimensions")],
            id="a hold is neither extended nor ended early",
        ),
        pytest.param(
            {"capable_hold_turns": 1}, [FAILING] * 4, [(UP, "override"), (UP, "capable_hold")],
            id="evidence for the pinned tier opens a new hold",
        ),
        pytest.param(
            {"capable_hold_turns": 1, "picker": "capable_first"}, [QUIET] * 2, [(UP, "fall_open")],
            id="the default tier opens no hold",
        ),
        pytest.param(
            {}, [FAILING, "", QUIET], [(UP, "sticky"), (UP, "sticky")], id="no evidence stays up"
        ),
        pytest.param(
            {"picker": "capable_first", **LOW}, [EDITING, QUIET], [(DOWN, "sticky")],
            id="no evidence stays down",
        ),
        pytest.param(
            {"capable_hold_turns": 1}, [QUIET, STRUGGLING, QUIET],
            [(UP, "dimensions"), (UP, "capable_hold")], id="evidence goes up at once",
        ),
        pytest.param(
            {}, [FAILING] * 3 + [EDITING], [(UP, "sticky")], id="the defaults never descend"
        ),
        pytest.param(
            LOW, [FAILING] + [EDITING] * 3, [(UP, "sticky"), (UP, "sticky"), (DOWN, "dimensions")],
            id="the fourth turn is the first that may descend",
        ),
        pytest.param(
            LOW, [QUIET] * 3 + [FAILING, EDITING], [(UP, "sticky")], id="a flip restarts the dwell"
        ),
        pytest.param(
            {"confidence_threshold": 0.4}, [FAILING] * 3 + [EDITING], [(UP, "sticky")],
            id="too little confidence to descend",
        ),
    ],
)  # fmt: skip
async def test_a_session_s_last_turns_follow_the_hysteresis_table(keys, histories, routes):
    rig = Rig(tiers(**keys))
    assert [await rig.route(each) for each in histories][-len(routes) :] == routes


async def test_parents_children_sessions_and_routers_share_no_pin():
    rig = Rig(tiers() + tiers(id="claude-other"))
    await rig.route(context_compacted="auto")
    await rig.route(FAILING, "second", "child")
    assert await rig.sources(QUIET, agent="child") == "fall_open"
    assert await rig.sources(QUIET, session="second") == "fall_open"
    assert await rig.sources(QUIET, session="second", agent="sibling") == "fall_open"
    assert await rig.sources(QUIET, body={"model": "claude-other"}) == "fall_open"


@pytest.mark.parametrize(
    "who",
    [
        {"body": {"model": "claude-auto[1m]"}},
        {"agent": "child", "request_class": "main"},
        {"agent": "  "},
        {"request_class": "subagent"},
    ],
)
async def test_these_requests_use_the_parent_s_pin(who):
    rig = Rig(tiers())
    await rig.route(FAILING)
    assert await rig.sources(QUIET, **who) == "sticky"


@pytest.mark.parametrize("session", [None, " "])
async def test_a_sessionless_request_leaves_nothing_behind(session):
    rig = Rig(tiers())
    assert await rig.sources(FAILING, session=session, context_compacted="auto") == "override"
    assert await rig.sources(QUIET, session=session) == "fall_open"


async def test_each_turn_renews_a_pin_and_its_latch_until_the_session_idles_too_long(
    autojump_clock,
):
    rig = Rig(tiers(session_ttl_seconds=60, **LOW))
    await rig.route(context_compacted="manual")
    for _ in range(4):
        await trio.sleep(60)
        assert await rig.route(EDITING) == (UP, "override")
    await trio.sleep(61)
    assert await rig.route(EDITING) == (DOWN, "dimensions")


@pytest.mark.parametrize(
    ("edit", "source"),
    [
        ({}, "sticky"),
        ({"min_dwell_turns": 3, "tool_semantics": {"new": []}}, "sticky"),
        ({"min_dwell_turns": 4}, "fall_open"),
        ({"gated_idle_ms": 1}, "fall_open"),
        ({"tool_semantics": {"new": ["x"]}}, "fall_open"),
        ({"handoff_notes": NOTES}, "fall_open"),
    ],
)
async def test_a_reload_drops_only_the_pins_of_a_router_whose_values_changed(edit, source):
    other, there = tiers("auto", "claude-other"), {"model": "claude-other"}
    rig = Rig(tiers() + other)
    await rig.route(FAILING)
    await rig.route(FAILING, body=there)
    rig.reload(tiers(**edit) + other)
    assert await rig.sources(QUIET) == source
    assert await rig.sources(QUIET, body=there) == "sticky"


async def test_an_upstream_failure_undoes_no_pin():
    rig = Rig(tiers(), answer=error(529))
    assert (await rig.ask(FAILING)).route == (UP, "override")
    assert (await rig.ask(QUIET)).route == (UP, "sticky")


async def test_a_refused_request_writes_no_pin_and_is_not_counted():
    rig = Rig(AUTH + tiers(capable_target="judge"))
    assert (await rig.ask(FAILING)).status == 401
    assert await rig.route(QUIET) == (DOWN, "fall_open")
    token = {"x-shunt-token": "gateway-token"}
    assert await rig.metric("shunt_router_decisions_total", token) == 1


async def test_racing_turns_count_one_flip(autojump_clock):
    rig = Rig(tiers(), answer=after(1, "ok"))
    await rig.route(QUIET)
    assert await rig.at_once(20, FAILING) == {"override": 20}
    assert await rig.metric("shunt_stage_router_flips_total", to="capable") == 1
    assert await rig.metric("shunt_stage_router_decisions_total", tier="capable") == 20


async def test_a_turn_that_waited_for_its_judge_does_not_overwrite_a_later_one(
    nursery, autojump_clock
):
    rig = Rig(with_fallback(), judge=after(5, EASY))
    nursery.start_soon(rig.route, QUIET)
    await trio.sleep(1)
    await rig.route(FAILING)
    await trio.sleep(10)
    assert [seen.model for seen in rig.sent] == [UP, DOWN]
    assert await rig.route(QUIET) == (UP, "sticky")
    assert await rig.metric("shunt_stage_router_flips_total") == 0


async def test_a_probe_reads_the_pin_and_changes_nothing():
    rig = Rig(tiers(capable_hold_turns=1, handoff_notes=NOTES))
    await rig.route(QUIET)
    assert await rig.probed(FAILING, context_compacted="auto") == UP
    assert rig.sent[-1].json["system"] == request()["system"]
    assert await rig.sources(QUIET, FAILING) == "fall_open override"
    assert [await rig.probed(QUIET) for _ in range(2)] == [UP, UP]
    assert await rig.sources(QUIET, QUIET) == "capable_hold sticky"
    assert await rig.metric("shunt_router_decisions_total") == 5


def notes_sent(rig):
    return [[block["text"] for block in seen.json["system"][3:]] for seen in rig.sent]


@pytest.mark.parametrize(("notes", "down"), [(NOTES, ["Down."]), ({"escalation_note": "Up."}, [])])
async def test_only_a_flip_gets_a_handoff_note(notes, down):
    rig = Rig(tiers(handoff_notes=notes, **LOW))
    await rig.sources(FAILING, FAILING, QUIET, EDITING, EDITING, STRUGGLING)
    await rig.route(FAILING, session=None)
    assert notes_sent(rig) == [[], [], [], down, [], ["Up."], []]
    assert rig.sent[5].json["system"][:3] == request()["system"]


@pytest.mark.parametrize(
    ("system", "sent"),
    [("Be brief.", [text("Be brief."), text("Up.")]), (None, [text("Up.")]), (7, 7)],
)
async def test_a_note_is_added_to_whatever_system_can_take_it(system, sent):
    rig = Rig(tiers(handoff_notes=NOTES), strict=False)
    await rig.sources(QUIET, FAILING, body={"system": system})
    assert rig.sent[-1].json["system"] == sent


@pytest.mark.parametrize(("only_on_signals", "note"), [(True, []), (False, ["Up."])])
async def test_a_judge_s_flip_gets_a_note_only_on_request(only_on_signals, note):
    notes = NOTES | {"only_on_wrong_signal_escalation": only_on_signals}
    rig = Rig(with_fallback(handoff_notes=notes), judge=HARD)
    await rig.sources("", QUIET)
    assert notes_sent(rig) == [[], note]


@pytest.mark.parametrize(
    ("judge", "first", "second"),
    [
        (verdict(0.5, "LIM-1", "unsupported"), (DOWN, "llm-classifier"), "no_signal"),
        (verdict(0.49), (UP, "llm-classifier"), "sticky"),
        ("Hard to say.", (DOWN, "fall_open"), "no_signal"),
    ],
)
async def test_the_judge_s_tier_is_pinned_and_opens_no_hold(judge, first, second):
    rig = Rig(with_fallback(capable_hold_turns=2), judge=judge)
    assert await rig.route(QUIET) == first
    assert await rig.sources("") == second


async def test_the_judge_is_asked_only_about_turns_that_fall_open():
    rig = Rig(with_fallback(capable_hold_turns=1))
    await rig.probed(QUIET)
    assert await rig.sources("", FAILING, QUIET, QUIET) == "no_signal override capable_hold sticky"
    assert rig.asked == []


async def test_under_user_turn_the_judge_sees_a_window_of_a_human_turn():
    rig = Rig(with_fallback(classifier={"classify_trigger": "user_turn"}, recent_turn_window=2))
    assert await rig.sources("Read", "Read text") == "fall_open llm-classifier"
    [asked] = rig.asked
    shown = [message["content"] for message in asked.json["messages"]]
    assert shown[:-1] == ["Fix the build.", "Answer 1.", "Prompt 1."]


async def test_the_judge_s_tier_restarts_the_dwell():
    rig = Rig(with_fallback(**LOW))
    await rig.sources(QUIET, QUIET, QUIET)
    rig.judge = HARD
    assert await rig.sources(QUIET, *[EDITING] * 3) == "llm-classifier sticky sticky dimensions"


async def test_the_fallback_s_budget_lives_as_long_as_the_pin(autojump_clock):
    config = with_fallback(max_judge_calls=1, session_ttl_seconds=60)
    rig = Rig(config)
    assert await rig.sources(QUIET, QUIET) == "llm-classifier fall_open"
    rig.reload(config)
    for unjudged in ("", "", QUIET):
        await trio.sleep(50)
        await rig.route(unjudged)
    assert len(rig.asked) == 1
    await trio.sleep(61)
    assert await rig.sources(QUIET, QUIET) == "llm-classifier fall_open"
    rig.reload(with_fallback(max_judge_calls=1))
    assert await rig.sources(QUIET) == "llm-classifier"


async def test_only_a_turn_that_would_ask_the_judge_needs_a_token():
    rig = Rig(AUTH + with_fallback())
    assert [(await rig.ask(each)).status for each in ("", QUIET, FAILING)] == [200, 401, 200]
    assert rig.asked == []


async def test_under_new_session_the_judge_is_asked_on_every_open_turn():
    rig = Rig(with_fallback(classifier={"classify_trigger": "new_session"}))
    assert await rig.sources("Read", "Read Read") == "llm-classifier llm-classifier"
