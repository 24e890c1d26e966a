"""What is kept and shown of a provider's error, and what used a subscription's limit."""

import logging

import pytest

from shunt_trio.server.admission import Visitor
from tests.ledger.reports import ADAPTIVE, SESSION, name, text_of, usage, why
from tests.ledger.stored import running
from tests.routing.rig import Rig
from tests.support.anthropic_streams import error, limit_headers
from tests.support.conversation import history, tool
from tests.support.upstream import CUT, Answer, json_answer

QUOTING = "tools.3.name: PLANTED is not valid"
REFUSAL = error(400, QUOTING, {"request-id": "req_011CX"})


async def test_a_providers_error_is_shown_in_full_but_only_its_type_and_id_are_kept(path, caplog):
    caplog.set_level(logging.INFO, "shunt")
    async with running(path) as rig:
        rig.answer = REFUSAL
        await rig.ask(session=SESSION)
        report = await why(rig)
        assert b"PLANTED" not in (await rig.get("/status")).body
    assert text_of(report).endswith(f'anthropic answered 400: "{QUOTING}" (request req_011CX)')
    assert "status=400 error=invalid_request_error" in caplog.text
    assert "session=f7a554dc request_id=req_011CX" in caplog.text and "PLANTED" not in caplog.text
    assert not any(b"PLANTED" in each.read_bytes() for each in path.parent.iterdir())
    async with running(path) as rig:
        [turn] = (await why(rig))["turns"]
    assert turn["error"] == "anthropic answered 400: invalid_request_error"
    assert (turn["status"], turn["request_id"]) == (400, "req_011CX")


@pytest.mark.parametrize(("who", "answer"), [("is_owner", False), ("is_guest", True)])
async def test_an_errors_text_is_only_for_the_owner_and_never_a_guests(monkeypatch, who, answer):
    monkeypatch.setattr(Visitor, "is_trusted", True)  # as with a token
    monkeypatch.setattr(Visitor, who, answer)
    rig = Rig(ADAPTIVE, answer=REFUSAL)
    await rig.ask(session=SESSION)
    [turn] = (await why(rig))["turns"]
    assert turn["error"] == "anthropic answered 400: invalid_request_error"


async def test_text_in_place_of_a_type_or_an_id_is_not_kept_and_cannot_steer_a_terminal(caplog):
    caplog.set_level(logging.INFO, "shunt")
    said = {"type": "error", "error": {"type": "PLANTED words", "message": "one\x1b[2J\ntwo"}}
    rig = Rig(ADAPTIVE, answer=json_answer(said, 400, {"request-id": "PLANTED words"}))
    await rig.ask(session=SESSION)
    assert text_of(await why(rig)).endswith('anthropic answered 400: "one[2J two"')
    assert "PLANTED" not in caplog.text


async def test_an_error_in_the_middle_of_a_stream_is_shown_too():
    events = (
        b'event: message_start\ndata: {"type":"message_start","message":{"usage":{}}}\n\n',
        b'event: content_block_start\ndata: {"type":"content_block_start","index":0}\n\n',
        b'event: error\ndata: {"type":"error","error":{"type":"api_error","message":"Oops"}}\n\n',
    )
    rig = Rig(ADAPTIVE, answer=Answer(list(events), headers={"content-type": "text/event-stream"}))
    await rig.ask(session=SESSION, body={"stream": True})
    [turn] = (await why(rig))["turns"]
    assert turn["error"] == 'The answer from anthropic ended in an error: "Oops"'


async def test_a_provider_that_gave_no_answer_is_not_said_to_have_answered():
    rig = Rig(ADAPTIVE, answer=CUT)
    await rig.ask(session=SESSION)
    [turn] = (await why(rig))["turns"]
    assert "no connection" in turn["error"] and turn["error_type"] is None


async def test_a_sessions_title_stays_out_of_the_log_when_a_command_lists_it(caplog):
    rig = Rig(ADAPTIVE)
    await rig.request("POST", "/statusline", {"session_id": SESSION, "session_name": "PLANTED"})
    listed = await rig.request("POST", "/pin", {"tier": "auto", "session": "other"})
    assert b"PLANTED" in listed.body and "PLANTED" not in caplog.text


async def subscribers_turn(rig, session, week, account="account-1", words=1):
    rig.api.headers = limit_headers(h5=(week * 3, 3600), d7=(week, 86_400))
    await rig.subscriber(history("", f"{session} {week} " * words), session, account)


async def test_a_rise_of_the_limit_is_shared_by_list_price_even_across_a_restart(path):
    async with running(path) as rig:
        await name(rig)
        await subscribers_turn(rig, "other-session", 0.10)
        await subscribers_turn(rig, SESSION, 0.10, words=3000)
    async with running(path, api=rig.api) as rig:
        await subscribers_turn(rig, "other-session", 0.22, words=1000)
        report, by_project = await why(rig), await usage(rig, "project")
    _, ours, theirs = (charge.dollars for charge in rig.billing.charges)
    share = 0.12 * ours / (ours + theirs)
    assert report["limit_use"] == pytest.approx({"7d": share, "5h": 3 * share})
    words = f"about {share:.0%} of the week"
    assert text_of(report).splitlines()[0].endswith(f"of subscription use   {words}")
    assert text_of(by_project, "project").splitlines()[1].endswith(words)
    assert by_project["total"]["limit_words"] == "about 12% of the week"


async def test_what_was_used_in_a_pause_or_on_another_account_is_no_sessions(suspend):
    rig = Rig(ADAPTIVE)
    await subscribers_turn(rig, SESSION, 0.10)
    await subscribers_turn(rig, SESSION, 0.30, account="account-2")
    suspend(601)
    rig.api.headers = limit_headers(d7=(0.15, 86_400 - 601))
    await rig.subscriber(session=SESSION)
    assert (await why(rig))["limit_use"] == {}
    assert "about 5% of the week was used elsewhere" in (await usage(rig, "day"))["notes"][1]


async def test_a_period_counts_only_its_own_share_of_the_limit(suspend):
    rig = Rig(ADAPTIVE)
    for week in (0.10, 0.15):
        await subscribers_turn(rig, SESSION, week)
    suspend(300)
    await subscribers_turn(rig, SESSION, 0.16)
    assert (await usage(rig, "session", "1m"))["total"]["limit_use"]["7d"] == pytest.approx(0.01)


@pytest.mark.parametrize("is_guest", [True, False], ids=["a guest's", "overage"])
async def test_a_guests_turns_and_overage_use_none_of_the_owners_limit(monkeypatch, is_guest):
    monkeypatch.setattr(Visitor, "is_guest", is_guest)
    rig = Rig(ADAPTIVE)
    overage = {} if is_guest else {"anthropic-ratelimit-unified-overage-in-use": "true"}
    for week in (0.10, 0.15):
        rig.api.headers = limit_headers(d7=(week, 86_400)) | overage
        await rig.subscriber(session=SESSION)
    assert (await why(rig))["limit_use"] == {}


@pytest.mark.parametrize("is_guest", [False, True])
async def test_the_name_of_a_new_tool_is_never_stored_and_a_guests_is_not_kept(
    path, monkeypatch, caplog, is_guest
):
    caplog.set_level(logging.INFO, "shunt")
    monkeypatch.setattr(Visitor, "is_guest", is_guest)
    async with running(path) as rig:
        for notation, tools in (("", [tool("Read")]), ("Read", [tool("Read"), tool("PLANTED")])):
            await rig.route(history(notation, "A task. " * 4000), SESSION, body={"tools": tools})
        miss = (await why(rig))["turns"][1]["miss"]
    assert (miss["cause"], "PLANTED" in miss["detail"]) == ("tools_changed", not is_guest)
    assert "miss=tools_changed" in caplog.text and "PLANTED" not in caplog.text
    assert not any(b"PLANTED" in each.read_bytes() for each in path.parent.iterdir())
