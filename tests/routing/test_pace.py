"""How a conversation gives up the room that its subscription had."""

import time

import pytest
import trio

from tests.cost.logins import overage, signed_in
from tests.routing.rig import EASY, FAILING, HARD, NOTES, Rig, with_fallback
from tests.support.anthropic_streams import limit_headers
from tests.support.configs import CAPABLE, table, tiers
from tests.support.conversation import MARKER, history, user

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


async def test_failures_from_before_it_came_down_do_not_take_it_up_again():
    config = tiers("adaptive", recent_turn_window=8)
    rig = await losing_room(0.85, "Read Read Read Bash! Bash! Read", config)
    assert await sources(rig, "Read Read Read Bash! Bash! Read", "text Read") == "off_pace off_pace"


@pytest.mark.parametrize("marker", [MARKER, MARKER | {"ttl": "1h"}], ids=["wrong", "right"])
async def test_a_guess_at_who_pays_is_no_ground_to_move_up_with_a_warm_cache_later(marker):
    rig = Rig(ADAPTIVE)
    rig.api.subscriptions.add("new")
    rig.api.headers = limit_headers(h5=(0.85, 4 * HOUR))
    await signed_in(rig, session="earlier")
    steps = ["", "text"] if marker == MARKER else [""]
    for step in steps:
        await signed_in(rig, step, token="new", marker=marker)
    rig.api.headers = limit_headers(h5=(0.1, 4 * HOUR))
    await signed_in(rig, session="earlier")
    later = await signed_in(rig, f"{steps[-1]} text", token="new", marker=marker)
    assert later.route[1] == "no_signal"


async def test_without_pacing_a_budget_still_holds_back_and_a_subscription_does_not():
    rig = Rig(table("[budget]", day=0) + tiers("adaptive", pace="never"))
    rig.api.headers = limit_headers(h5=(0.95, HOUR))
    await rig.subscriber(session="earlier")
    assert await rig.subscriber(FAILING) == "override"
    new_login = await signed_in(rig, FAILING, "another", token="console", marker=MARKER)
    assert new_login.route[1] == "near_limit"


@pytest.mark.parametrize(
    ("windows", "limit", "hours"),
    [
        ({"h5": (0.525, 4 * HOUR)}, "5h", 1.5),  # the line reaches that halfway through
        ({"h5": (0.85, 4 * HOUR)}, "5h", 4),  # and never reaches that
        ({"h5": (0.85, 4 * HOUR), "d7": (0.525, 100 * HOUR)}, "7d", 16),
    ],
)
async def test_room_is_back_when_the_last_window_has_it(windows, limit, hours):
    rig = Rig(ADAPTIVE)
    rig.api.headers = limit_headers(**windows)
    for step in ("", "text"):
        await rig.subscriber(step)
    pace = (await rig.status())["sessions"][0]["latest"]["pace"]
    assert (pace["limit"], (pace["back_at"] - time.time()) / HOUR) == (
        limit,
        pytest.approx(hours, abs=0.05),
    )


async def test_after_overage_room_is_back_at_the_reset_whatever_the_budget():
    rig = Rig(table("[budget]", month=1e-6) + ADAPTIVE)
    rig.api.headers = overage(seconds=2 * HOUR)
    for step in ("", "text"):
        await rig.subscriber(step)
    pace = (await rig.status())["sessions"][0]["latest"]["pace"]
    assert (pace["back_at"] - time.time()) / HOUR == pytest.approx(2, abs=0.05)
