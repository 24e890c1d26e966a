"""Refreshing a login. The clock is moved by hand: one that jumps would not wait for the disk."""

import errno
import fcntl
import json
import os
import shutil
import stat
import time
from datetime import UTC, datetime
from pathlib import Path

import httpx
import pytest
import trio
import trio.testing

from shunt_trio import clock
from shunt_trio.upstream.plan.files import LoginFile
from tests.support.chatgpt import SECRET, plan_error
from tests.support.conversation import headers, request
from tests.support.upstream import CUT, Answer, json_answer
from tests.upstream.plan.rig import Plan

SAMPLE = Path(__file__).with_name("format-1.json")
LOG_IN = "run `shunt login chatgpt-plan`"


@pytest.fixture
async def plan(tmp_path, mock_clock):
    return Plan(tmp_path)


def answering(answer):
    async def on_refresh():
        if isinstance(answer, Exception):
            raise answer
        return answer

    return on_refresh


def held(plan):
    """Gives two events: a refresh has reached the issuer, and it may go on."""
    has_come, may_go = trio.Event(), trio.Event()

    async def on_refresh():
        has_come.set()
        await may_go.wait()

    plan.chatgpt.on_refresh = on_refresh
    return has_come, may_go


def is_kept(plan):
    return plan.saved()["refresh_token"] == plan.chatgpt.grants[-1].refresh_token


async def test_a_token_is_refreshed_300_seconds_before_it_expires(plan, mock_clock):
    path = plan.sign_in()
    old, inode = plan.saved(), path.stat().st_ino
    mock_clock.jump(3299)
    assert ((await plan.turn()).status, plan.chatgpt.refreshes) == (200, 0)
    mock_clock.jump(1)
    assert ((await plan.turn()).status, plan.chatgpt.refreshes) == (200, 1)
    await plan.turn()

    sent = [seen.headers["authorization"].removeprefix("Bearer ") for seen in plan.calls]
    assert sent == [old["access_token"], old["access_token"], plan.saved()["access_token"]]
    assert is_kept(plan) and plan.chatgpt.refreshes == 1
    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_ino != inode) == (0o600, True)


async def test_a_turn_with_a_good_token_does_not_wait_for_the_refresh(plan):
    plan.sign_in(seconds=100)
    has_come, may_go = held(plan)
    async with plan.refreshing():
        assert (await plan.send()).status == 200
        await has_come.wait()
        may_go.set()
    assert is_kept(plan)


async def test_a_token_that_expired_while_the_machine_slept_is_not_sent(plan, suspend):
    plan.sign_in()
    suspend(7200)
    assert ((await plan.turn()).status, len(plan.calls)) == (200, 1)


async def test_a_tokens_life_goes_by_the_date_after_the_clock_was_put_right(plan, suspend):
    plan.sign_in(seconds=100)
    suspend(1000)
    suspend(-1000)
    await plan.turn()
    assert plan.saved()["expires_at"] == pytest.approx(time.time() + 3600, abs=60)


async def test_a_refused_token_is_refreshed_and_the_turn_goes_on(plan):
    plan.sign_in()
    plan.chatgpt.access.clear()
    assert ((await plan.turn()).status, len(plan.calls), plan.chatgpt.refreshes) == (200, 2, 1)


async def test_a_fresh_token_that_is_refused_is_not_refreshed_over_and_over(plan):
    plan.sign_in()
    plan.chatgpt.script = lambda seen: json_answer({"error": plan_error("invalid_user")}, 401)
    for _ in range(3):
        status, message = await plan.error()
        assert (status, message.endswith(LOG_IN), plan.chatgpt.refreshes) == (401, True, 1)


@pytest.mark.parametrize("is_refused", [False, True])
async def test_nothing_is_refreshed_before_earliest_refresh_at(plan, mock_clock, is_refused):
    plan.chatgpt.earliest = 3500
    plan.sign_in()
    if is_refused:
        plan.chatgpt.access.clear()
    mock_clock.jump(3490)
    assert ((await plan.turn()).status, plan.chatgpt.refreshes) == (401 if is_refused else 200, 0)
    mock_clock.jump(10)
    assert ((await plan.turn()).status, plan.chatgpt.refreshes) == (200, 1)


@pytest.mark.parametrize(
    ("form", "seconds"),
    [
        (int, 3500),
        (lambda at: datetime.fromtimestamp(at, UTC).isoformat(), 3500),
        (lambda at: at * 1000, 3590),
        (lambda at: None, 60),
        (lambda at: "soon", 60),
    ],
)
async def test_earliest_refresh_at_is_read_in_any_form_and_strands_no_login(plan, form, seconds):
    plan.sign_in(seconds=0)
    plan.chatgpt.changes = {"earliest_refresh_at": form(clock.now() + 3500)}
    await plan.turn()
    assert plan.saved()["earliest_refresh_at"] - clock.now() == pytest.approx(seconds, abs=1)


@pytest.mark.parametrize("ahead", [1800, 5 * 3600])
async def test_a_login_refreshed_while_the_clock_was_ahead_goes_on_once_it_is_put_right(
    plan, suspend, ahead
):
    plan.sign_in(seconds=0)
    suspend(ahead)
    plan.chatgpt.changes = {"earliest_refresh_at": clock.now() - ahead}  # by the issuer's clock
    assert (await plan.turn()).status == 200
    suspend(-ahead)
    plan.chatgpt.changes = {}
    plan.chatgpt.access.clear()  # the token has run out
    assert ((await plan.turn()).status, plan.chatgpt.refreshes) == (200, 2)
    assert ((await plan.turn()).status, plan.chatgpt.refreshes) == (200, 2)


async def test_turns_of_two_gateways_share_one_refresh(plan, mock_clock):
    other = Plan(plan.home)
    other.chatgpt = plan.chatgpt
    plan.sign_in(seconds=0)
    has_come, may_go = held(plan)
    async with plan.refreshing(), other.refreshing(), trio.open_nursery() as turns:
        for each in [plan, other] * 5:
            turns.start_soon(each.send)
        await has_come.wait()
        await trio.testing.wait_all_tasks_blocked()
        may_go.set()
        mock_clock.rate = 1  # for the gateway that polls the lock
    assert [seen.answer.status for seen in plan.calls + other.calls] == [200] * 10
    assert plan.chatgpt.refreshes == 1


async def test_a_refresh_is_saved_though_the_client_leaves_and_the_gateway_stops(plan):
    plan.sign_in(seconds=0)
    has_come, may_go = held(plan)
    with trio.CancelScope() as everything:
        async with plan.refreshing():
            async with plan.shunt.open("POST", "/v1/messages", request(model="plan"), headers()):
                await has_come.wait()
            everything.cancel()
            may_go.set()
    assert is_kept(plan) and plan.saved()["expires_at"] > clock.now() and plan.calls == []


@pytest.mark.parametrize(
    "answer", [None, json_answer({"error": {"code": "refresh_token_reused"}}, 401)]
)
async def test_a_revoked_login_loses_its_tokens_and_the_error_says_how_to_sign_in(plan, answer):
    plan.sign_in("work")
    plan.chatgpt.grants[0].is_revoked = True
    plan.chatgpt.on_refresh = answering(answer)
    for cause in ("answered 40", "was signed out or revoked"):
        status, message = await plan.error()
        assert (status, cause in message) == (401, True)
        assert message.endswith("run `shunt login chatgpt-plan --name work`")
    assert (plan.chatgpt.refreshes, plan.saved("work")["client_id"]) == (1, "oaiapp_work")
    assert SECRET not in str(plan.saved("work"))

    plan.sign_in("work")
    assert (await plan.turn()).status == 200


async def test_any_other_refusal_says_how_to_sign_in_but_keeps_the_tokens(plan):
    plan.sign_in(seconds=0)
    plan.chatgpt.on_refresh = answering(json_answer({"error": "invalid_client"}, 401))
    status, message = await plan.error()
    assert (status, message.endswith(f"invalid_client; {LOG_IN}"), is_kept(plan)) == (
        401,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "there is no ChatGPT login in"),
        (lambda path: shutil.rmtree(path.parent), "there is no ChatGPT login in"),
        (lambda path: (path.unlink(), path.mkdir()), "Is a directory"),
        (lambda path: path.write_text(path.read_text()[:-9]), "is damaged"),
        ({"format": 2, "issuer": {}}, "from a newer shunt"),
        ({"access_token": f"{SECRET}\r\nx: y"}, "is damaged"),
        ({"issuer": "https://auth.openai.com.example.com"}, "is damaged"),
        ({"issuer": "http://auth.openai.com"}, "is damaged"),
    ],
)
async def test_without_a_usable_file_nothing_is_sent_and_the_error_says_why(plan, spoil, cause):
    path = plan.sign_in(seconds=0)
    spoil(path) if callable(spoil) else path.write_text(json.dumps(plan.saved() | spoil))
    status, message = await plan.error()
    assert (status, cause in message, message.endswith(LOG_IN)) == (401, True, True)
    assert plan.mock.seen == []


@pytest.mark.parametrize(
    ("answer", "cause", "pause"),
    [
        (httpx.ConnectError("refused"), "no connection to auth.openai.com", 5),
        (CUT, "broke", 5),
        (json_answer({"error": "invalid_grant"}, 500), "answered 500", 5),
        (json_answer({"error": SECRET}, 429, {"retry-after": "90"}), "answered 429;", 90),
        (Answer(b"<html>", 403), "answered 403", 5),
        (Answer(b"<html>"), "without a token", 5),
        (Answer(b"", 307, {"location": "https://example.com"}), "answered 307", 5),
        (ValueError(SECRET), "a fault in the gateway (ValueError)", 5),
    ],
)
async def test_trouble_that_may_pass_rests_the_account(plan, mock_clock, answer, cause, pause):
    plan.sign_in(seconds=0)
    plan.chatgpt.on_refresh = answering(answer)
    status, message = await plan.error()
    assert (status, cause in message, is_kept(plan)) == (503, True, True)
    assert plan.standings()["default"].rest_seconds == 30

    plan.chatgpt.on_refresh = None
    mock_clock.jump(pause - 1)
    assert ((await plan.turn()).status, plan.chatgpt.refreshes) == (503, 1)
    mock_clock.jump(1)
    assert ((await plan.turn()).status, plan.standings()["default"].problem) == (200, None)


async def test_an_issuer_that_hangs_is_given_30_seconds(plan, mock_clock):
    async def hang():
        mock_clock.jump(30)
        await trio.sleep_forever()

    plan.sign_in(seconds=0)
    plan.chatgpt.on_refresh = hang
    assert "did not answer in 30 s" in (await plan.error())[1]


async def test_a_lock_that_is_never_given_up_ends_in_an_error(plan, autojump_clock):
    with plan.sign_in(seconds=0).with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another shunt keeps the ChatGPT login 'default' locked" in (await plan.error())[1]


async def test_a_failed_refresh_breaks_no_turn_while_the_token_lasts(plan):
    plan.sign_in(seconds=100)
    plan.chatgpt.on_refresh = answering(Answer(b"", 503))
    assert [(await plan.turn()).status for _ in range(2)] == [200, 200]
    assert "answered 503" in plan.standings()["default"].problem


async def test_a_new_refresh_token_is_kept_even_from_an_answer_that_lacks_the_rest(plan):
    plan.sign_in(seconds=0)
    plan.chatgpt.changes = {"access_token": None, "expires_in": "long"}
    assert ((await plan.turn()).status, is_kept(plan)) == (401, True)


def disk_full(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


async def test_on_a_full_disk_the_refresh_token_is_not_spent(plan, monkeypatch):
    plan.sign_in(seconds=0)
    monkeypatch.setattr(os, "fsync", disk_full)
    status, message = await plan.error()
    assert (status, "No space left" in message, plan.chatgpt.refreshes) == (503, True, 0)


async def test_tokens_that_cannot_be_saved_are_used_and_saved_later(plan, monkeypatch, mock_clock):
    async def break_the_disk():
        monkeypatch.setattr(os, "fdopen", disk_full)

    plan.sign_in(seconds=0)
    plan.chatgpt.on_refresh = break_the_disk
    for _ in range(2):
        assert ((await plan.turn()).status, is_kept(plan)) == (200, False)
        assert "cannot write" in plan.standings()["default"].problem
        mock_clock.jump(5)
    monkeypatch.undo()
    assert ((await plan.turn()).status, is_kept(plan), plan.chatgpt.refreshes) == (200, True, 1)


async def test_a_crash_just_before_the_rename_loses_nothing(plan, monkeypatch):
    plan.sign_in(seconds=0)
    with monkeypatch.context() as crash:
        crash.setattr(Path, "replace", disk_full)
        await plan.turn()
    assert not is_kept(plan)

    restarted = Plan(plan.home)
    restarted.chatgpt = plan.chatgpt
    assert ((await restarted.turn()).status, is_kept(plan), plan.chatgpt.refreshes) == (
        200,
        True,
        1,
    )


async def test_half_a_draft_is_ignored(plan):
    path = plan.sign_in(seconds=0)
    path.with_suffix(".draft").write_text(path.read_text()[:-20])
    assert ((await plan.turn()).status, is_kept(plan)) == (200, True)


def test_a_login_of_format_1_is_read_and_written_as_it_is(tmp_path):
    login = LoginFile(SAMPLE.parent, SAMPLE.stem).read()
    LoginFile(tmp_path, "copy").write(login)
    assert (tmp_path / "copy.json").read_text() == SAMPLE.read_text()
    assert (login.access_token, "dummy" in repr(login)) == ("dummy-access", False)
