"""The real client works through the routers that ask a judge."""

import json

import pytest

from tests.support import configs
from tests.support.anthropic_api import Anthropic, in_order
from tests.support.claude_code import bash, failing, is_turn, playing, turns
from tests.support.configs import CAPABLE, EFFICIENT

TIERS = {"classifier_target": "judge", "strong_target": CAPABLE, "weak_target": EFFICIENT}


@pytest.fixture
def judged(serve, launch):
    async def start(router, script, verdicts):
        answering = await serve(Anthropic(script))
        judging = await serve(Anthropic(in_order(*verdicts)))
        shunt = await launch(configs.upstream(answering.url) + configs.judge(judging.url) + router)
        return shunt, answering, judging

    return start


def chance(p_solve):
    rule = {"primary_rule": "SUP-1", "capability_boundary": "supported"}
    return json.dumps({"crux": "The edit.", **rule, "p_solve": p_solve})


async def test_capability_asks_once_for_each_prompt_and_never_for_a_tool_result(claude, judged):
    plays = {
        "Rename a variable.": [bash("echo 1"), bash("echo 2"), "Renamed."],
        "Now prove it correct.": [bash("echo 3"), "Proved."],
    }
    router = configs.router(
        "llm_classifier",
        mode="capability",
        base_threshold=0.5,
        classify_trigger="user_turn",
        **TIERS,
    )
    shunt, answering, judging = await judged(router, playing(plays), [chance(0.9), chance(0.1)])

    await claude.run(shunt.url, "Rename a variable.")
    assert len(judging.seen) == 1
    report = await claude.run(shunt.url, "Now prove it correct.", "--continue")

    assert report["result"] == "Proved."
    assert [seen.model for seen in turns(answering)] == [EFFICIENT] * 3 + [CAPABLE] * 2
    assert [b"prove it" in seen.body for seen in judging.seen] == [False, True]
    assert {seen.headers["x-api-key"] for seen in judging.seen} == {"judge-key"}
    assert answering.handler.refusals == judging.handler.refusals == []


async def test_escalation_latches_and_the_discarded_turn_never_runs(claude, judged):
    weak = playing({"Fix it.": [failing(), failing(), bash("touch discarded")]})
    strong = playing({"Fix it.": [None, None, bash("touch fixed"), "Fixed."]})
    verdicts = [json.dumps({"escalate": up, "reason": "Seen."}) for up in (False, True, True)]
    shunt, answering, judging = await judged(
        configs.router("llm_classifier", mode="escalation", **TIERS),
        lambda seen: (strong if seen.model == CAPABLE else weak)(seen),
        verdicts,
    )

    report = await claude.run(shunt.url, "Fix it.")

    assert report["result"] == "Fixed."
    assert {path.name for path in claude.project.glob("[!.]*")} == {"fixed"}
    assert [seen.model for seen in turns(answering)] == [EFFICIENT] * 3 + [CAPABLE] * 2
    assert len(judging.seen) == 3
    await shunt.logged("source=escalation_latch")
    assert answering.handler.refusals == judging.handler.refusals == []


async def test_an_advisors_redo_sends_the_executor_back_to_work_unseen(claude, judged):
    script = in_order(bash("echo 1"), "Done too early.", bash("touch checked"), "Really done.")
    shunt, answering, judging = await judged(
        configs.router("advisor", executor_target=EFFICIENT, advisor_target="judge"),
        lambda seen: script(seen) if is_turn(seen) else "A title",
        ["REDO: run the check first."],
    )

    report = await claude.run(shunt.url, "Fix it.")

    assert report["result"] == "Really done."
    assert (claude.project / "checked").exists()
    [review] = judging.seen
    assert b"Done too early." in review.body
    _, _, redone, following = turns(answering)
    assert b"run the check first." in redone.body
    assert b"Done too early." not in following.body
    await shunt.logged("source=advisor_redo")
    assert answering.handler.refusals == judging.handler.refusals == []
