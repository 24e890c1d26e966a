"""What a failed turn, a sleep and a reload do to the state of sessions."""

import pytest
import trio

from tests.routing.rig import (
    FAILING,
    HARD,
    NOTES,
    QUIET,
    SMALL,
    TOO_LONG,
    Rig,
    advisor,
    after,
    capability,
)
from tests.support.anthropic_api import in_order
from tests.support.anthropic_streams import error, frames, message
from tests.support.configs import CAPABLE, EFFICIENT, table, tiers
from tests.support.upstream import CUT, sse_answer

failures = pytest.mark.parametrize(
    "failure", [error(529), sse_answer([frames(message())[0], CUT])], ids=["529", "cut"]
)


def carrying(rig, words):
    return [words.encode() in seen.body for seen in rig.sent]


@failures
@pytest.mark.parametrize(
    ("config", "notation", "words"),
    [
        (tiers(handoff_notes=NOTES), FAILING, "Up."),
        (tiers("adaptive", handoff_notes=NOTES), FAILING, "Up."),
        (tiers("plan_execute", handoff_prompt="Go on."), "Read Edit", "Go on."),
    ],
)
async def test_a_note_stays_owed_until_an_answer_comes(config, notation, words, failure):
    rig = Rig(config, answer=in_order("ok", failure, failure, "ok"))
    for each in (QUIET, notation, notation, notation, f"{notation} Read"):
        await rig.ask(each)
    assert carrying(rig, words) == [False, True, True, True, False]


@failures
async def test_a_redo_is_delivered_to_the_retry_without_a_second_review(failure):
    rig = Rig(advisor(), judge="REDO Run the tests.", answer=in_order("Done.", failure, "ok"))
    await rig.ask()
    assert await rig.sources("", "text") == "advisor_redo advisor_exhausted"
    assert (carrying(rig, "Run the tests."), len(rig.asked)) == ([False, True, True, False], 1)


async def test_a_redo_that_was_never_answered_gives_its_review_back():
    rig = Rig(advisor(), judge="REDO More.", answer=in_order("Done.", error(529), "ok"))
    await rig.ask()
    rig.judge = "APPROVE"
    assert await rig.sources("text") == "advisor_approve"


async def test_a_pin_expires_while_the_machine_sleeps(suspend):
    rig = Rig(tiers())
    await rig.route(FAILING)
    suspend(8 * 3600)
    assert await rig.route(QUIET) == (EFFICIENT, "fall_open")


async def test_a_clock_that_is_set_back_changes_nothing(suspend, autojump_clock):
    rig = Rig(tiers())
    await rig.route(FAILING)
    suspend(-86_400)
    await trio.sleep(3601)
    assert await rig.route(QUIET) == (EFFICIENT, "fall_open")


async def test_a_tier_that_overflowed_is_tried_again_after_a_reload():
    def config(model):
        route = table("[[routes]]", model="small", provider="anthropic", upstream_model=model)
        return tiers("adaptive", efficient_target="small") + route

    rig = Rig(config(SMALL), answer=lambda seen: TOO_LONG if seen.model == SMALL else "ok")
    assert await rig.route(QUIET) == (CAPABLE, "context_window")
    rig.reload(config("roomy"))
    assert await rig.route("Read Read") == ("small", "fall_open")


async def test_a_verdict_that_comes_after_a_reload_does_not_reach_the_new_router(autojump_clock):
    rig = Rig(capability(classify_trigger="new_session"), judge=after(5, HARD))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(rig.route)
        await trio.sleep(1)
        rig.reload(capability(classify_trigger="new_session", strong_target="claude-opus-5"))
    assert await rig.route() == ("claude-opus-5", "llm-classifier")


async def test_a_reload_keeps_pins_and_forgets_verdicts():
    config = tiers(id="claude-pinned") + capability(classify_trigger="new_session")
    rig, pinned = Rig(config), {"model": "claude-pinned"}
    await rig.route(FAILING, body=pinned)
    await rig.route()
    rig.reload(config)
    assert await rig.sources(QUIET, body=pinned) == "sticky"
    assert await rig.sources(QUIET) == "llm-classifier"
