"""Odd bodies for `/hooks`, `/statusline` and `/pin`."""

from tests.fuzz.checks import assert_it_still_reports
from tests.fuzz.damage import odd_json, rounds
from tests.routing.rig import Rig
from tests.support.configs import tiers

SESSION = "session-1"


def said(dice):
    return {
        "session_id": dice.choice([SESSION, "another-session"]),
        "session_name": "Fix it",
        "cwd": "/work/api/src",
        "workspace": {"project_dir": "/work/api"},
        "hook_event_name": dice.choice(["UserPromptSubmit", "SessionEnd"]),
        "permission_mode": dice.choice(["plan", "default"]),
    }


async def rig_with_a_turn():
    rig = Rig(tiers("adaptive"))
    await rig.route()
    return rig


async def test_any_hook_lets_the_client_go_on():
    rig = await rig_with_a_turn()
    for dice in rounds(300):
        received = await rig.request("POST", "/hooks", odd_json(said(dice), dice))
        assert (received.status, received.json()) == (200, {})
        await assert_it_still_reports(rig)


async def test_any_input_gets_one_status_line_that_is_safe_for_a_terminal():
    rig, statuses = await rig_with_a_turn(), set()
    for dice in rounds(300):
        received = await rig.request("POST", "/statusline", odd_json(said(dice), dice))
        statuses.add(received.status)
        assert received.body.decode().removesuffix("\n").isprintable()
        await assert_it_still_reports(rig)
    assert statuses == {200, 400}


async def test_any_request_to_pin_is_obeyed_or_refused_and_turns_go_on():
    rig, statuses = await rig_with_a_turn(), set()
    await rig.request("POST", "/hooks", {"session_id": SESSION, "cwd": "/work/api"})
    for dice in rounds(300):
        which = [("session", "api"), ("session_id", SESSION), ("folder", "/work/api/src")]
        asked = {"tier": dice.choice(["capable", "efficient", "auto"]), "seconds": 60}
        asked |= dice.sample(which, dice.randrange(3))
        statuses.add((await rig.request("POST", "/pin", odd_json(asked, dice))).status)
        await rig.route()
        rig.sent.clear()
        await assert_it_still_reports(rig)
    assert statuses == {200, 400, 404}
