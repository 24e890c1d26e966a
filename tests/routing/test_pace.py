"""How a conversation gives up the room that its subscription had."""

import pytest
import trio

from tests.routing.rig import EASY, FAILING, HARD, NOTES, Rig, with_fallback
from tests.support.anthropic_streams import limit_headers
from tests.support.configs import CAPABLE, tiers
from tests.support.conversation import history, user

ADAPTIVE = tiers("adaptive")
HOUR = 3600
TROUBLE = "Bash! Bash! Bash! Bash"


async def losing_room(used, notation, config=ADAPTIVE):
    """A subscriber who began on pace, and whose last answer reported this much as used."""
    rig = Rig(config)
    assert await rig.subscriber() == "on_pace"
    rig.api.headers = limit_headers(h5=(used, 4 * HOUR))
    assert await rig.subscriber(notation) == "on_pace"
    return rig


async def sources(rig, start, steps):
    """Of one turn for each further step of a history."""
    words = steps.split()
    notations = (" ".join([start, *words[:count]]) for count in range(1, len(words) + 1))
    return " ".join([await rig.subscriber(notation) for notation in notations])


@pytest.mark.parametrize(("used", "source"), [(0.85, "off_pace"), (0.9, "near_limit")])
async def test_failures_from_earlier_prompts_keep_no_conversation_up(used, source):
    rig = await losing_room(used, TROUBLE)
    assert await sources(rig, TROUBLE, "text " * 8 + "Read") == " ".join([source] * 9)


async def test_a_conversation_that_stayed_up_in_mid_prompt_comes_down_at_the_next():
    rig = await losing_room(0.95, TROUBLE)
    assert await sources(rig, TROUBLE, "Edit text") == "sticky near_limit"


async def test_a_batch_that_has_just_failed_keeps_it_up_until_the_prompt_after_a_clean_one():
    rig = await losing_room(0.85, FAILING)
    await sources(rig, FAILING, "text Edit")
    assert [seen.model for seen in rig.sent[-2:]] == [CAPABLE] * 2
    assert await rig.subscriber(f"{FAILING} text Edit text") == "off_pace"


async def test_a_prompt_that_asks_keeps_it_up_for_that_prompt_alone():
    rig = await losing_room(0.85, TROUBLE)
    *earlier, _ = history(f"{TROUBLE} text")
    assert await rig.subscriber([*earlier, user("Now ultrathink.")]) == "asked"
    assert await rig.subscriber(f"{TROUBLE} text text") == "off_pace"


async def test_new_failures_take_it_up_again_and_it_then_settles_as_any_other():
    rig = await losing_room(0.85, "Read")
    found = await sources(rig, "Read", "text Bash! Bash! Edit text")
    assert found == "off_pace off_pace override sticky sticky"


async def test_a_conversation_that_is_still_up_when_room_returns_uses_it(autojump_clock):
    rig = await losing_room(0.95, TROUBLE)
    rig.api.headers = limit_headers(h5=(0.95, 60))
    await rig.subscriber(f"{TROUBLE} Edit")
    await trio.sleep(70)
    assert await rig.subscriber(f"{TROUBLE} Edit text") == "on_pace"


async def test_the_efficient_model_is_told_of_a_move_for_want_of_room():
    rig = await losing_room(0.85, "Read", tiers("adaptive", handoff_notes=NOTES))
    await rig.subscriber("Read text")
    assert b"Down." in rig.sent[-1].body


@pytest.mark.parametrize(
    ("used", "verdict", "source"),
    [(0.85, HARD, "llm-classifier"), (0.85, EASY, "llm-classifier"), (0.95, HARD, "near_limit")],
)
async def test_a_judge_is_still_asked_off_pace_but_not_near_a_limit(used, verdict, source):
    rig = Rig(with_fallback("adaptive"), judge=verdict)
    rig.api.headers = limit_headers(h5=(used, 4 * HOUR))
    await rig.subscriber(session="earlier")
    assert await rig.subscriber("Read text") == source
