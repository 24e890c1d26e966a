"""Hooks, the names of sessions, pins by hand, and the words for why."""

import re

import pytest
import trio

from shunt_trio.ledger.rows import TimelineEntry
from shunt_trio.report.words import reason
from shunt_trio.routing.base import Source
from tests.routing.rig import FAILING, QUIET, Rig, after, capability, escalation, overlay
from tests.support.anthropic_streams import error
from tests.support.configs import CAPABLE, EFFICIENT, JUDGE, table, tiers
from tests.support.conversation import history

ADAPTIVE = tiers("adaptive")
FIRST, SECOND = "aaaa1111-0000-4000-8000", "aaaa2222-0000-4000-8000"


async def pin(rig, tier, said=None, **fields):
    received = await rig.request("POST", "/pin", {"tier": tier} | fields, said)
    answer = received.json()
    return answer["message"] if received.status == 200 else f"! {answer['error']['message']}"


async def two_sessions(config=ADAPTIVE):
    rig = Rig(config)
    for session, folder in ((FIRST, "/home/me/api"), (SECOND, "/home/me/site")):
        await rig.request("POST", "/hooks", {"session_id": session, "cwd": folder})
        await rig.route(history("", "word" * 100_000), session)
    return rig


async def test_a_session_is_named_by_its_project_its_id_and_its_title():
    rig = await two_sessions()
    workspace = {"project_dir": "/home/me/<b>\x1b'; DROP TABLE turns"}
    said = {"session_id": FIRST, "session_name": "Fix\nit", "workspace": workspace}
    await rig.request("POST", "/statusline", said)
    await rig.request("POST", "/hooks", {"session_id": SECOND, "cwd": "/home/me/site/src"})
    sessions = (await rig.status())["sessions"]
    assert [(each["project"], each["name"], each["title"]) for each in sessions] == [
        ("site", "aaaa2222", ""),
        ("<b>'; DROP TABLE turns", "aaaa1111", "Fixit"),
    ]


@pytest.mark.parametrize(
    "body",
    [b"", b"[", b"\xff", b"[" * 100_000, b" " * (5 << 20), {"session_id": [], "cwd": 1}, [1]],
    ids=lambda body: str(body)[:20],
)
async def test_a_hook_of_any_shape_lets_the_client_go_on(body):
    received = await Rig(ADAPTIVE).request("POST", "/hooks", body)
    assert (received.status, received.json()) == (200, {})


@pytest.mark.parametrize(
    "which",
    [
        {"session": "AAAA1"},
        {"session": FIRST},
        {"session": "api", "session_id": SECOND},
        {"session_id": FIRST, "folder": "/home/me/site"},
        {"folder": "/home/me/api/src"},
    ],
)
async def test_a_pin_moves_that_session_alone_and_says_what_it_costs(which):
    rig = await two_sessions()
    tokens = rig.billing.charges[0].prompt
    assert await pin(rig, "capable", **which) == (
        f"api aaaa1111 is pinned to Opus. There, the {tokens:,} tokens so far will"
        " cost about $0.63 on the next turn, against $0.03 if it stayed."
    )
    assert "next turn pinned to Opus" in await rig.line(FIRST)
    assert await rig.route(QUIET, FIRST) == (CAPABLE, "pinned")
    assert (await rig.line(FIRST)).startswith("Opus 4.8 ↑ pinned · $")
    assert await rig.route(QUIET, SECOND) == (EFFICIENT, "fall_open")


@pytest.mark.parametrize(
    ("which", "problem"),
    [({"session": "aaaa"}, "2 sessions match `aaaa`"), ({"folder": "/"}, "no session matches")],
)
async def test_without_one_clear_session_the_choices_are_listed(which, problem):
    said = await pin(await two_sessions(), "capable", **which)
    assert said.startswith(f"! {problem}") and said.endswith("\n  site aaaa2222\n  api aaaa1111")


@pytest.mark.parametrize("which", [{"folder": "/home/me/api"}, {"session": "api"}])
@pytest.mark.parametrize("resumed_by", ["/hooks", "/statusline", "turn"])
async def test_a_session_that_has_ended_is_no_choice_until_it_is_resumed(
    autojump_clock, which, resumed_by
):
    async def hook(session, event):
        said = {"session_id": session, "cwd": "/home/me/api", "hook_event_name": event}
        await rig.request("POST", "/hooks", said)

    rig = Rig(ADAPTIVE, answer=after(2, "ok"))
    await hook(SECOND, "UserPromptSubmit")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(rig.route, "", FIRST)
        await trio.sleep(1)
        await hook(FIRST, "SessionEnd")
    assert (await pin(rig, "capable", **which)).startswith("api aaaa2222 is pinned")
    if resumed_by == "turn":
        await rig.route("", FIRST)
    else:
        await rig.request("POST", resumed_by, {"session_id": FIRST})
    assert (await pin(rig, "capable", **which)).startswith("! 2 sessions match")


@pytest.mark.parametrize(
    ("which", "named"), [({"folder": "/home/me/api"}, "this folder"), ({"session": "api"}, "`api`")]
)
async def test_a_project_whose_sessions_have_all_ended_is_not_said_to_have_none(which, named):
    rig = Rig(ADAPTIVE)
    await rig.route("", FIRST)
    ending = {"session_id": FIRST, "cwd": "/home/me/api", "hook_event_name": "SessionEnd"}
    await rig.request("POST", "/hooks", ending)
    said = await pin(rig, "capable", **which)
    assert said == f"! every session of {named} has ended, or has been idle for a day"


@pytest.mark.parametrize("config", [ADAPTIVE, tiers(), capability(), escalation()])
async def test_a_pin_covers_sub_agents_and_outlives_a_reload_until_auto(config):
    rig = Rig(config)
    await pin(rig, "efficient", session_id="session-1")
    rig.reload(config)
    assert await rig.route(FAILING) == await rig.route(agent="a") == (EFFICIENT, "pinned")
    assert rig.asked == []
    await pin(rig, "auto", session_id="session-1")
    assert await rig.sources(FAILING) != "pinned"


async def test_an_overlay_keeps_its_sub_agents_and_no_fallback_overrules_a_pin():
    rig = Rig(ADAPTIVE + overlay(type="passthrough", target=JUDGE))
    await pin(rig, "capable", session_id="session-1")
    assert await rig.route(agent="a") == (JUDGE, "subagent")
    rig.answer = lambda seen: error(404, CAPABLE) if seen.model == CAPABLE else "ok"
    assert (await rig.ask()).status == 404


@pytest.mark.parametrize(
    ("lasting", "waits"), [({"seconds": 1800}, (1000, 799, 2)), ({}, (86_000, 86_000, 86_401))]
)
async def test_a_pin_ends_at_its_time_or_after_an_idle_day(lasting, waits, autojump_clock):
    rig, sources = Rig(ADAPTIVE), []
    await pin(rig, "capable", session_id="session-1", **lasting)
    for wait in waits:
        await trio.sleep(wait)
        sources.append(await rig.sources(""))
    assert sources == ["pinned", "pinned", "no_signal"]


@pytest.mark.parametrize(
    ("origin", "is_taken"),
    [("http://localhost", True), ("http://localhost:81", False), ("null", False)],
)
async def test_only_the_gateways_own_page_may_pin(origin, is_taken):
    rig = Rig(ADAPTIVE)
    said = await pin(rig, "capable", {"origin": origin}, session_id="session-1")
    assert ("is pinned" in said) is is_taken
    assert (await rig.request("POST", "/hooks", {}, {"origin": origin})).status == 403


async def why(rig):
    return (await rig.status())["sessions"][0]["latest_reason"]


def test_every_source_has_words():
    fields = {"n": 1, "at": 0, "target": "", "status": 200, "prompt": 0, "output": 0}
    for source in Source:
        brief, sentence = reason(TimelineEntry(**fields, cost=0, baseline=0, source=source))
        assert not set("_{}") & set(brief + sentence) and sentence.endswith(".")


async def test_staying_up_says_what_sent_it_up_and_what_brings_it_down():
    rig = Rig(ADAPTIVE)
    await rig.sources(FAILING, f"{FAILING} Edit")
    assert re.fullmatch(
        r"since \d\d:\d\d \(tools failing\), for 4 more tool rounds", (await why(rig))[0]
    )


async def test_a_judges_failure_is_not_passed_off_as_its_choice():
    rig = Rig(capability(classify_trigger="new_session"), judge=error(500))
    await rig.sources("", QUIET)
    assert await why(rig) == ["judge failed", "The judge failed earlier, so the default answers."]


async def test_a_failover_says_who_failed_how_and_that_a_key_paid():
    both = {"anthropic": CAPABLE, "judge": CAPABLE}
    rig = Rig(ADAPTIVE + table("[[models]]", id=CAPABLE, upstream_model=both))
    await rig.subscriber(session="earlier")
    rig.answer = error(429)
    await rig.subscriber()
    assert await why(rig) == [
        "failover: rate limit, paid by key",
        f"{CAPABLE} at anthropic: rate limit. Then {CAPABLE} at judge answered. A key paid, not"
        " your subscription.",
    ]


async def test_a_turn_is_listed_while_it_runs(autojump_clock):
    rig = Rig(ADAPTIVE, answer=after(5, "ok"))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(rig.route)
        await trio.sleep(1)
        assert [each["target"] for each in (await rig.status())["running"]] == [EFFICIENT]
    assert (await rig.status())["running"] == []


async def test_a_mistyped_pin_lists_titles_for_its_caller_but_not_in_the_log(caplog):
    rig = await two_sessions()
    await rig.request("POST", "/statusline", {"session_id": FIRST, "session_name": "A secret plan"})
    assert "A secret plan" in await pin(rig, "capable", session="typo")
    assert "no session matches" in caplog.text and "secret plan" not in caplog.text


async def test_text_from_a_caller_cannot_add_fields_to_the_log(caplog):
    caplog.set_level("INFO", "shunt")
    rig = Rig(ADAPTIVE, strict=False)
    await rig.ask(session="a cost=0 and more", body={"model": "x status=418 client=admin"})
    await pin(rig, "capable", session="x status=418")
    assert re.findall(r"status=(\d+)", caplog.text) == ["200", "404"]
    assert (caplog.text.count("cost="), caplog.text.count("client=")) == (1, 0)
