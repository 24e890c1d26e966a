"""`llm_classifier` in `capability` and `custom` mode, and `composite`."""

import json

import pytest

from tests.routing.rig import (
    CUSTOM,
    EASY,
    FAILING,
    HARD,
    QUIET,
    SMALL,
    STRUGGLING,
    Rig,
    after,
    capability,
    composite,
    custom,
    verdict,
)
from tests.support.configs import CAPABLE, EFFICIENT
from tests.support.conversation import history

JUDGE, KEPT, FAILED = "llm-classifier", "classifier_retained", "classifier_fail_open"


@pytest.mark.parametrize(
    ("rules", "boundary", "threshold"),
    [
        ("SUP-1 SUP-2 SUP-3 SUP-4 SUP-5", "supported", 0.1),
        ("UNC-1 UNC-2", "uncertain", 0.3),
        ("LIM-1 LIM-2", "unsupported", 0.5),
        ("none", "unmatched", 0.3),
    ],
)
async def test_each_rule_raises_the_threshold_by_its_steps(rules, boundary, threshold):
    rig = Rig(capability(base_threshold=0.1, threshold_step=0.2))
    for rule in rules.split():
        for chance, target in ((threshold, EFFICIENT), (threshold - 1e-6, CAPABLE)):
            rig.judge = verdict(chance, rule, boundary)
            assert await rig.route(session=rule) == (target, JUDGE)
        assert rule in rig.asked[0].json["system"]


@pytest.mark.parametrize(
    "reply",
    [
        verdict(0.9, "SUP-1", "uncertain"),
        verdict(0.9, "SUP-6"),
        verdict(0.9, crux=" "),
        verdict(0.9, route="weak"),
        *map(verdict, [1.01, -0.01, "0.9", True, None, float("nan"), 10**400]),
        '{"p_solve": 0.9}',
        EASY[:-1],
        f'{{"verdict": {EASY}}}',
        f'{{"verdict": {EASY}, ',
        f"{EASY} or rather {{}}",
    ],
    ids=lambda reply: reply[-30:],
)
async def test_a_verdict_that_breaks_its_rules_fails_open(reply):
    assert await Rig(capability(), judge=reply).route() == (CAPABLE, FAILED)


@pytest.mark.parametrize(
    "reply",
    [
        f"```json\n{EASY}\n```",
        f"At first {HARD}, but {{on reflection}} {EASY}. Done }}",
        f'{EASY} and then {{"cut',
        verdict(1, crux='a "}" in a string'),
        [EASY[:20], EASY[20:]],
    ],
)
async def test_the_last_whole_object_is_the_verdict(reply):
    assert await Rig(capability(), judge=reply).route() == (EFFICIENT, JUDGE)


@pytest.mark.parametrize(
    ("reply", "route"),
    [
        ({"target": "quick"}, (EFFICIENT, JUDGE)),
        ({"target": "any"}, (SMALL, JUDGE)),
        *(({"target": name}, (CAPABLE, FAILED)) for name in ("judge", "empty", "Quick", 1, [])),
        ({"group": "quick"}, (CAPABLE, FAILED)),
    ],
)
async def test_a_custom_verdict_names_a_group_whose_first_model_serves(reply, route):
    assert await Rig(custom(), judge=json.dumps(reply)).route() == route


async def test_a_selector_is_a_json_pointer():
    policy = CUSTOM["policy"] | {"selector": "/target/1/a~1b~01"}
    rig = Rig(custom(policy=policy), judge=json.dumps({"target": [0, {"a/b~1": "quick"}]}))
    assert await rig.route() == (EFFICIENT, JUDGE)


async def test_only_the_first_judge_is_ever_asked():
    rig = Rig(custom(models=CUSTOM["models"] | {"judge": ["judge", "judge[1m]"]}), judge="No.")
    await rig.route()
    assert len(rig.asked) == 1


@pytest.mark.parametrize(
    ("trigger", "sources", "last"),
    [
        ("every_request", [JUDGE, JUDGE, JUDGE, JUDGE], CAPABLE),
        ("user_turn", [JUDGE, KEPT, JUDGE, KEPT], CAPABLE),
        ("new_session", [JUDGE, KEPT, KEPT, KEPT], EFFICIENT),
    ],
)
async def test_the_trigger_says_when_the_judge_is_asked(trigger, sources, last):
    rig = Rig(capability(classify_trigger=trigger))
    routes = [await rig.route("Read")]
    rig.judge = HARD
    routes += [await rig.route(each) for each in ("Read Read", "Read text", "Read text Read")]
    assert [source for _, source in routes] == sources
    assert routes[-1][0] == last
    assert (await rig.outcomes()).get("retained", 0) == sources.count(KEPT)


async def test_a_failure_is_retained_like_a_verdict_until_a_reload():
    rig = Rig(config := capability(classify_trigger="new_session"), judge="No.")
    await rig.route()
    rig.judge = EASY
    assert await rig.route() == (CAPABLE, KEPT)
    assert await rig.route(agent="child") == (EFFICIENT, JUDGE)
    rig.reload(config)
    assert await rig.route() == (EFFICIENT, JUDGE)


async def test_under_new_session_the_first_of_two_racing_verdicts_stays(autojump_clock):
    rig = Rig(capability(classify_trigger="new_session"))
    rig.judge = lambda seen: (after(1, EASY) if seen is rig.asked[0] else after(2, HARD))(seen)
    assert await rig.at_once(2) == {JUDGE: 2}
    assert await rig.route() == (EFFICIENT, KEPT)


async def test_a_retained_turn_needs_no_budget():
    rig = Rig(capability(classify_trigger="user_turn", max_judge_calls=1))
    assert await rig.sources("", "Read", "Read text") == f"{JUDGE} {KEPT} {FAILED}"


@pytest.mark.parametrize(
    ("fallback", "who", "second"),
    [
        (False, {"session": None}, JUDGE),
        (False, {"request_class": "subagent"}, JUDGE),
        (True, {"session": None}, KEPT),
        (True, {"session": None, "agent": "child"}, JUDGE),
    ],
)
async def test_a_request_without_ids_retains_only_by_its_first_message(fallback, who, second):
    rig = Rig(capability(classify_trigger="new_session", message_hash_fallback=fallback))
    assert await rig.sources("", "Read", history(prompt="New."), **who) == (
        f"{JUDGE} {second} {JUDGE}"
    )
    assert await rig.probed("Read", **who) == CAPABLE


@pytest.mark.parametrize(
    ("trigger", "model"), [("user_turn", EFFICIENT), ("every_request", CAPABLE)]
)
async def test_a_probe_uses_the_retained_target_or_else_the_default(trigger, model):
    rig = Rig(capability(classify_trigger=trigger))
    assert await rig.probed() == CAPABLE
    await rig.route()
    assert await rig.probed("text") == model


async def test_composite_serves_the_judge_s_tier_unless_the_signals_have_evidence():
    rig = Rig(composite())
    assert await rig.route(QUIET) == (EFFICIENT, "fall_open")
    assert await rig.sources("", STRUGGLING, QUIET) == f"{JUDGE} dimensions {KEPT}"
    rig.judge = HARD
    assert await rig.sources("Bash! Bash! text") == "override"
    assert await rig.route(QUIET) == (CAPABLE, KEPT)
    rig.judge = "No."
    assert await rig.route("text") == (CAPABLE, FAILED)
    assert await rig.metric("shunt_stage_router_decisions_total") == 3


async def test_composite_retains_no_failure_and_so_asks_again():
    rig = Rig(composite("new_session"), judge="No.")
    assert await rig.route() == (EFFICIENT, FAILED)
    rig.judge = HARD
    assert await rig.probed(FAILING) == EFFICIENT
    assert await rig.sources(QUIET, "text") == f"{JUDGE} {KEPT}"
    assert await rig.probed() == CAPABLE


async def test_composite_counts_a_hold_down_and_has_no_pin():
    rig = Rig(composite(stage={"capable_hold_turns": 2}))
    assert await rig.sources(FAILING, FAILING, "", QUIET) == (
        f"override capable_hold capable_hold {KEPT}"
    )


async def test_a_compaction_overrides_one_composite_turn():
    rig = Rig(composite())
    assert await rig.route(context_compacted="auto") == (CAPABLE, "override")
    assert await rig.route(QUIET) == (EFFICIENT, KEPT)


async def test_composite_can_retain_by_first_message_under_user_turn():
    rig = Rig(composite(classifier={"message_hash_fallback": True}))
    assert await rig.sources("", QUIET, session=None) == f"{JUDGE} {KEPT}"
