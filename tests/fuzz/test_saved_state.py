"""Odd rows of saved state. At worst one is forgotten: it must not break its session's turns."""

import json

from shunt_trio.routing.base import Key, whole_session
from shunt_trio.routing.state import saved
from shunt_trio.wire.hints import digest
from tests.fuzz.checks import assert_it_still_reports
from tests.fuzz.damage import odd_json, rounds
from tests.routing.rig import FAILING, NOTES, QUIET, Rig
from tests.support.anthropic_streams import limit_headers
from tests.support.configs import TODAYS, tiers
from tests.support.conversation import headers, login, request

CONFIG = tiers("adaptive", handoff_notes=NOTES, **TODAYS)
SESSION = digest(b"session-1")


async def rows_of_every_table():
    rig = Rig(CONFIG)
    rig.api.headers = limit_headers(h5=(0.95, 3600), d7=(0.5, 86_400))
    await rig.subscriber(session="session-2")
    await rig.sources(QUIET, f"{QUIET} {FAILING}")
    hook = {"session_id": "session-1", "hook_event_name": "UserPromptSubmit", "cwd": "/work/shop"}
    await rig.request("POST", "/hooks", hook)
    await rig.request("POST", "/pin", {"session_id": "session-1", "tier": "capable", "seconds": 60})
    state = rig.gateway.state
    keys = [Key("claude-auto", SESSION), whole_session(SESSION)]
    tables = (state.logins, state.subscriptions, state.notes)
    keys += [key for table in tables for key, _ in table.latest(1)]
    rows = [row for row in saved.dump(state, dict.fromkeys(keys)) if row.value]
    assert {row.table for row in rows} == saved._SHAPES.keys()
    return rows


async def test_no_saved_row_breaks_a_turn_or_a_page():
    rows = await rows_of_every_table()
    for dice in rounds(150):
        rig = Rig(CONFIG, strict=False)
        odd = [
            row._replace(value=odd_json(json.loads(row.value), dice))
            for row in rows
            if row.table != "hand_pins" or dice.random() < 0.3  # with one, no router runs
        ]
        runtime = rig.gateway.runtime
        saved.restore(rig.gateway.state, runtime.config, runtime.dispatcher.note_texts, odd)
        await assert_it_still_reports(rig)
        if dice.random() < 0.3:
            pin = {"session_id": "session-1", "tier": "efficient"}
            assert (await rig.request("POST", "/pin", pin)).status == 200, odd
        for more in ("Read", "Read text"):
            said, fields = login() if dice.random() < 0.3 else ({}, {})
            body = request(f"{QUIET} {FAILING} {more}", **fields)
            assert (await rig.turn(body, headers() | said)).status == 200, odd
        await assert_it_still_reports(rig)
