"""Pacing a subscription, and keeping to a budget."""

import time
from datetime import datetime

import pytest
import trio

from shunt_trio.config import checks
from shunt_trio.config.schema import Budget
from shunt_trio.cost.allowances import of_budget
from tests.routing.rig import AUTH, FAILING, QUIET, Rig, capability, parsed
from tests.support.anthropic_streams import limit_headers, reply
from tests.support.configs import CAPABLE, EFFICIENT, table, tiers, upstream
from tests.support.conversation import headers, request

ADAPTIVE = tiers("adaptive")
HOUR = 3600


async def having_heard(config=ADAPTIVE, **windows):
    rig = Rig(config)
    rig.api.headers = limit_headers(**windows)
    await rig.subscriber(session="earlier")
    return rig


@pytest.mark.parametrize(
    ("windows", "source"),
    [
        ({}, "on_pace"),
        ({"h5": (0.24, 5 * HOUR)}, "on_pace"),
        ({"h5": (0.26, 5 * HOUR)}, "off_pace"),
        ({"h5": (0.68, HOUR)}, "on_pace"),
        ({"h5": (0.70, HOUR)}, "off_pace"),
        ({"h5": (0, HOUR), "d7": (0.5, 144 * HOUR)}, "off_pace"),
        ({"h5": (0.9, 60)}, "near_limit"),
        ({"d7": (1.2, 60)}, "near_limit"),
        ({"h5": (0.95, -5)}, "on_pace"),
        *(({"h5": (used, HOUR)}, "on_pace") for used in ("nan", "inf", -1, 95, "", "much")),
        ({"h5": (0.95, 999 * HOUR)}, "on_pace"),
    ],
)
async def test_a_subscriber_starts_on_the_capable_tier_while_every_window_has_room(windows, source):
    assert await (await having_heard(**windows)).subscriber() == source


async def test_a_reading_is_for_its_own_account_and_binds_no_key():
    rig = await having_heard(h5=(0.95, HOUR))
    rig.api.headers = {}
    assert await rig.subscriber(account="another") == "on_pace"
    assert await rig.sources(FAILING, session="with a key") == "override"
    assert await rig.subscriber(FAILING, "third") == "near_limit"


async def test_room_is_given_up_at_a_prompt_and_taken_up_when_the_cache_is_cold(autojump_clock):
    rig = Rig(ADAPTIVE)
    rig.api.headers = limit_headers(h5=(0.85, 1000))
    sources = [await rig.subscriber(each) for each in ("", "Read", "Read text")]
    assert sources == ["on_pace", "on_pace", "off_pace"]
    rig.api.headers = {}
    await trio.sleep(HOUR - 10)  # past the reset, with the cache still warm
    assert await rig.subscriber("Read text Read") == "fall_open"
    await trio.sleep(HOUR + 1)
    assert await rig.subscriber("Read text Read text") == "on_pace"


async def test_at_nine_tenths_room_is_given_up_at_once():
    rig = Rig(ADAPTIVE)
    rig.api.headers = limit_headers(h5=(0.9, HOUR))
    sources = [await rig.subscriber(each) for each in ("", "Read", "Read Bash! Bash!")]
    assert sources == ["on_pace", "near_limit", "near_limit"]
    assert await rig.subscriber("Read text", output_config={"effort": "max"}) == "asked"


@pytest.mark.parametrize(
    ("pace", "subscriber", "key"),
    [
        ("subscription", "on_pace", "no_signal"),
        ("always", "on_pace", "on_pace"),
        ("never", "no_signal", "no_signal"),
    ],
)
async def test_a_budget_gives_room_only_if_the_router_says_so(pace, subscriber, key):
    rig = Rig(table("[budget]", day=100) + tiers("adaptive", pace=pace))
    assert (await rig.subscriber(session="a"), await rig.sources("")) == (subscriber, key)


async def test_a_subscriber_sees_windows_and_no_dollars():
    rig = await having_heard(h5=(0.34, HOUR), d7=(0.12, 99 * HOUR))
    assert await rig.line("earlier") == "Opus 4.8 ↑ on pace · 5h 34% · 7d 12% · 100% on Opus\n"
    status = await rig.status()
    assert (status["paid"], status["subscription"]) == (0, pytest.approx(rig.billing.total))


def costing_30_cents(seen):
    return reply(seen, usage={"input_tokens": 100_000, "output_tokens": 0})


async def test_a_budget_warns_then_holds_back_then_refuses_until_it_is_raised():
    rig = Rig(table("[budget]", week=0.65) + ADAPTIVE, answer=costing_30_cents)
    await rig.sources("")
    assert "budget" not in await rig.line()
    await rig.sources("")
    assert "week budget 92%" in await rig.line()
    assert await rig.sources(FAILING) == "near_limit"
    refused = await rig.ask()
    assert (refused.status, refused.headers["x-should-retry"], len(rig.sent)) == (402, "false", 3)
    assert all(each in refused.body for each in (b"$0.65", b"resets on Mon", b"`budget.week`"))
    assert "budget used up" in await rig.line()
    assert (await rig.probe(request(), headers())).status == 200
    assert await rig.subscriber(session="subscriber") == "on_pace"
    rig.reload(table("[budget]", week=10) + ADAPTIVE)
    assert await rig.route(QUIET) == (EFFICIENT, "fall_open")


async def test_past_the_budget_a_tier_that_costs_nothing_serves_and_no_judge_is_paid():
    free = upstream("http://local", "local", auth="none")
    free += table("[[routes]]", model=EFFICIENT, provider="local")
    rig = Rig(table("[budget]", day=0) + free + capability())
    assert (await rig.route(), rig.asked) == ((EFFICIENT, "fallback"), [])


async def test_a_paid_model_without_a_price_counts_as_opus():
    rig = Rig(table("[budget]", month=0.4), answer=costing_30_cents)
    statuses = [(await rig.ask(body={"model": m})).status for m in ("homemade", CAPABLE)]
    assert statuses == [200, 402]


def test_budgets_go_by_local_days_with_weeks_from_monday(monkeypatch):
    noon = datetime(2027, 12, 30, 12).timestamp()  # a Thursday
    monkeypatch.setattr(time, "time", lambda: noon)
    windows = of_budget(Budget(day=1, week=1, month=1), lambda start, end: start.day, now=0)
    assert [(window.used, window.resets_at / HOUR) for window in windows] == [
        (30, 12),
        (27, 12 + 3 * 24),
        (1, 12 + 24),
    ]


def test_check_says_how_a_budget_counts_a_model_without_a_price():
    config = parsed(table("[budget]", day=1) + tiers("adaptive", efficient_target="homemade"))
    assert "a budget counts it as claude-opus-5-6" in next(checks.notes(config))


async def test_a_budget_resets_at_midnight_also_after_the_clock_was_put_right(suspend):
    rig = Rig(table("[budget]", day=0) + ADAPTIVE)
    await rig.ask()
    suspend(7200)
    suspend(-7200)
    assert b" 00:00." in (await rig.ask()).body


async def test_of_two_used_up_budgets_the_refusal_gives_the_later_reset_and_both_keys(suspend):
    suspend(datetime(2037, 3, 10, 12).timestamp() - time.time())
    refused = await Rig(table("[budget]", day=0, week=1, month=0) + ADAPTIVE).ask()
    said = refused.json()["error"]["message"]
    assert "month's budget" in said and "01 Apr" in said
    assert "raise `budget.day` and `budget.month` in" in said


async def test_a_guests_own_key_neither_uses_up_the_budget_nor_is_stopped_by_it():
    rig = Rig(AUTH + table("[budget]", day=0.2), answer=costing_30_cents)
    token = {"x-shunt-token": "gateway-token"}
    statuses = [
        (await rig.turn(request(model=CAPABLE), headers() | who)).status
        for who in ({}, token, token, {})
    ]
    assert statuses == [200, 200, 402, 200]


async def test_an_old_token_does_not_get_past_the_budget():
    rig = Rig(AUTH + table("[budget]", day=0))
    old = headers() | {"x-shunt-token": "last-weeks-token"}
    assert (await rig.turn(request(model=CAPABLE), old)).status == 402


@pytest.mark.parametrize("auth", [{"mode": "api_key", "key": "k"}, "none"])
@pytest.mark.parametrize(
    ("way", "count"),
    [
        (table("[[routes]]", model="cheap", provider="other"), 1),
        (table("[[routes]]", model="cheap", provider="other", upstream_model=CAPABLE), 0),
        (table("[[routes]]", model=EFFICIENT, provider="other", upstream_model="m") + ADAPTIVE, 1),
        (table("[[models]]", id="cheap", upstream_model={"other": "m"}), 1),
        (table("[[route_prefixes]]", prefix="gpt-", provider="other"), 1),
        (table("[server]", default_provider="other"), 1),
        (
            table("[server.codex_endpoint]", provider="other")
            + table("[[server.codex_endpoint.routes]]", model="m", provider="other"),
            2,
        ),
    ],
)
def test_check_names_each_way_to_a_paid_model_without_a_price(way, count, auth):
    config = upstream("http://other/v1", "other", "responses", auth) + way
    notes = checks.notes(parsed(config + table("[budget]", day=1)))
    assert sum("a budget counts" in note for note in notes) == (auth != "none") * count
