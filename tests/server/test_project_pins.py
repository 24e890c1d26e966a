"""A tier for every session in a folder."""

import shutil
from pathlib import Path

import pytest

from shunt_trio.routing.base import whole_session
from shunt_trio.routing.state import saved
from shunt_trio.wire.hints import digest
from tests.routing.rig import QUIET, Rig
from tests.support.configs import CAPABLE, EFFICIENT, tiers

ADAPTIVE = tiers("adaptive")
SAMPLE = Path(__file__).with_name("project-pins-1.json")


async def pin(rig, tier, **fields):
    answer = (await rig.request("POST", "/pin", {"tier": tier} | fields)).json()
    return answer.get("message") or answer["error"]["message"]


async def first_turn_in(rig, folder):
    """The target of a new session's first turn. The folder is the session's id too."""
    said = {"session_id": folder, "cwd": folder, "hook_event_name": "UserPromptSubmit"}
    await rig.request("POST", "/hooks", said)
    return (await rig.route(QUIET, folder))[0]


async def test_it_holds_from_the_first_turn_in_the_folder_and_below_but_not_beside_it():
    rig = Rig(ADAPTIVE)
    await pin(rig, "capable", folder="/home/me/api", project=True)
    rig.reload(ADAPTIVE + "# edited")
    cases = {
        "/home/me/api": CAPABLE,
        "/home/me/api/src/deep": CAPABLE,
        "/home/me/api-two": EFFICIENT,
        "/home/me": EFFICIENT,
    }
    assert {folder: await first_turn_in(rig, folder) for folder in cases} == cases


async def test_the_nearest_folder_decides_and_auto_ends_a_pin():
    rig = Rig(ADAPTIVE)
    await pin(rig, "capable", folder="/work", project=True)
    await pin(rig, "auto", folder="/work/docs", project=True)
    assert await first_turn_in(rig, "/work/docs/api") == EFFICIENT
    assert await first_turn_in(rig, "/work/src") == CAPABLE
    for folder in ("/work", "/work/docs"):
        await pin(rig, "auto", folder=folder, project=True)
    assert await first_turn_in(rig, "/work/src") == EFFICIENT
    assert (await rig.status())["project_pins"] == []


async def test_a_sessions_own_pin_beats_it_and_ending_that_says_what_still_holds():
    rig = Rig(ADAPTIVE)
    await pin(rig, "capable", folder="/work", project=True)
    await pin(rig, "efficient", session_id="/work")
    assert await first_turn_in(rig, "/work") == EFFICIENT
    assert "/work is pinned to capable" in await pin(rig, "auto", session_id="/work")
    assert await rig.route(QUIET, "/work") == (CAPABLE, "pinned")


async def test_a_session_stays_in_its_project_when_the_agent_leaves_it_and_after_a_restart():
    before, after = Rig(ADAPTIVE), Rig(ADAPTIVE)
    for cwd in ("/work/src", "/tmp"):
        await before.request("POST", "/hooks", {"session_id": "session-1", "cwd": cwd})
    rows = list(saved.dump(before.gateway.state, [whole_session(digest(b"session-1"))]))
    assert "work" not in str(rows)
    saved.restore(after.gateway.state, after.gateway.runtime.config, [], rows)
    await pin(after, "capable", folder="/work", project=True)
    assert await after.route(QUIET) == (CAPABLE, "pinned")


async def test_pins_that_were_saved_in_the_first_format_are_kept_when_another_is_added(tmp_path):
    shutil.copy(SAMPLE, tmp_path / "project-pins.json")
    first, second = Rig(ADAPTIVE), Rig(ADAPTIVE)
    first.gateway.project_pins.open(tmp_path)
    await pin(first, "capable", folder="/other", project=True)
    second.gateway.project_pins.open(tmp_path)
    cases = {"/home/me/api": CAPABLE, "/home/me/api/docs": EFFICIENT, "/other": CAPABLE}
    assert {folder: await first_turn_in(second, folder) for folder in cases} == cases


async def test_a_file_may_be_edited_by_hand_or_deleted(tmp_path):
    rig, path = Rig(ADAPTIVE), tmp_path / "project-pins.json"
    text = '\ufeff{"format": 1,\r\n"pins": [{"folder": "/work/", "tier": "capable"}]}\r\n'
    path.write_bytes(text.encode())
    rig.gateway.project_pins.open(tmp_path)
    assert await first_turn_in(rig, "/work") == CAPABLE
    path.unlink()
    await pin(rig, "capable", folder="/other", project=True)
    assert await first_turn_in(rig, "/work/src") == EFFICIENT


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{ half", "mend or delete it"),
        ('{"format": 2, "folders": {}}', "a newer version"),
        ('{"format": 1, "pins": [{"folder": "~/work", "tier": "capable"}]}', "not an absolute"),
    ],
)
async def test_a_file_that_cannot_be_read_is_named_and_not_overwritten(tmp_path, text, cause):
    rig, path = Rig(ADAPTIVE), tmp_path / "project-pins.json"
    path.write_text(text)
    rig.gateway.project_pins.open(tmp_path)
    warning = (await rig.status())["config"]["warnings"][-1]
    assert str(path) in warning and cause in warning
    assert str(path) in await pin(rig, "capable", folder="/work", project=True)
    assert path.read_text() == text


@pytest.mark.parametrize("folder", ["", "work", "/a" * 100])
async def test_what_is_no_folder_is_refused(folder):
    assert "absolute path" in await pin(Rig(ADAPTIVE), "capable", folder=folder, project=True)
