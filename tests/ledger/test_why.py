"""What `/why` and `/usage` tell of a session's money."""

import time

import pytest

from shunt_trio.cost.miss import Cause, Miss
from shunt_trio.cost.prices import Payer
from shunt_trio.ledger.queries import Grouping
from shunt_trio.ledger.rows import CallBill, Purpose, Subtotal
from shunt_trio.report import why as why_module
from shunt_trio.wire.usage import Usage
from tests.ledger.reports import ADAPTIVE, SESSION, name, text_of, usage, why
from tests.report import made_up
from tests.routing.rig import FAILING, Rig, capability
from tests.support.configs import OPUS
from tests.support.conversation import history

M = 1_000_000


def enter(rig, used, miss=None, payer=Payer.KEY, purpose=Purpose.ANSWER, ago=0, spared=0.0):
    """Put a turn of Opus that `used` these tokens into the ledger."""
    row = made_up.row(SESSION, time.time() - ago, 0, 0)
    row.entry.miss = miss
    row.bills = [
        CallBill(purpose, OPUS, "anthropic", "", payer, used).priced(rig.gateway.runtime.config)
    ]
    row.subtotal = Subtotal(is_refresh=purpose is Purpose.REFRESH, spared=spared)
    row.subtotal.take_amounts(row.bills)
    rig.gateway.enter(row)


async def test_the_parts_add_up_to_the_bill_and_agree_with_usage_and_status():
    rig, task = Rig(ADAPTIVE), "A long task. " * 4000
    await rig.sources(*(history(each, task) for each in ("", "Read", FAILING)), session=SESSION)
    report, by_cause, charges = await why(rig), await usage(rig, "cause"), rig.billing.charges
    assert sum(report["parts"].values()) == pytest.approx(rig.billing.total)
    assert report["spend"] == pytest.approx((await rig.status())["spend"])
    assert by_cause["parts"] == pytest.approx(report["parts"])
    assert sum(row["paid"] for row in by_cause["rows"]) == pytest.approx(rig.billing.total)
    shown = [(turn["number"], turn["cache_read"], turn["cost"]) for turn in report["turns"]]
    assert shown == [(n, c.read, pytest.approx(c.dollars)) for n, c in enumerate(charges, 1)]
    assert (report["session"], report["notes"]) == ("f7a554dc", [])


async def test_a_judge_counts_as_other():
    rig = Rig(capability())
    await rig.route(session=SESSION)
    judged, answered = rig.billing.charges
    parts = (await why(rig))["parts"]
    assert sum(parts.values()) - parts["other"] == pytest.approx(answered.dollars)
    assert parts["other"] == pytest.approx(judged.dollars)


async def test_the_report_gives_the_parts_and_the_costliest_misses_first():
    rig = Rig(ADAPTIVE)
    await name(rig)
    enter(rig, Usage(cache_read=M // 4, output=10_000))
    enter(rig, Usage(cache_read=M // 4), purpose=Purpose.REFRESH)
    enter(rig, Usage(cache_creation=50_000), Miss(Cause.EXPIRED, 50_000, 0.24, "It expired."))
    changed = Miss(Cause.TOOLS_CHANGED, 100_000, 0.48, "A tool was added.", ("mcp__db__query",))
    enter(rig, Usage(cache_creation=100_000), changed, spared=0.46)
    now = time.strftime("%H:%M", time.localtime((await why(rig))["turns"][-1]["at"]))
    assert text_of(await why(rig)).splitlines()[:10] == [
        "webshop f7a554dc   3 turns   $1.05",
        "",
        "  $0.72  69%  writing the cache again, 2 times",
        "  $0.20  19%  output",
        "  $0.05   5%  reading the cache",
        "  $0.05   5%  keep-warm, which spared $0.46",
        "  $0.03   3%  new input",
        "",
        "Costliest misses",
        f"  turn 3  {now}  +$0.48  A tool was added (mcp__db__query).",
    ]
    assert b"mcp__db" not in (await rig.get("/status")).body


async def test_by_cause_splits_rewrites_and_keeps_a_subscriptions_use_apart():
    rig, written = Rig(ADAPTIVE), Usage(cache_creation=100_000)
    for cause, payer in [
        (Cause.EXPIRED, Payer.KEY),
        (Cause.EXPIRED, Payer.OVERAGE),
        (Cause.EXPIRED, Payer.SUBSCRIPTION),
        (Cause.COMPACTED, Payer.KEY),
    ]:
        enter(rig, written, Miss(cause, 100_000, 0.48), payer)
    enter(rig, written, payer=Payer.NOBODY)
    enter(rig, written, Miss(Cause.UNKNOWN, 100_000, 0.48), ago=8 * made_up.DAY)
    report = await usage(rig, "cause")
    assert [
        [row[k] for k in ("key", "turns", "paid", "subscription")] for row in report["rows"]
    ] == [
        ["expired", 3, pytest.approx(0.96), pytest.approx(0.48)],
        ["compacted", 1, pytest.approx(0.48), 0],
        ["new_input", 0, pytest.approx(0.06), pytest.approx(0.02)],
    ]
    first = " ".join(text_of(report, "cause").splitlines()[1].split())
    assert first == "writing the cache again: expired in a pause, 3 times $0.96 64% $0.48 96%"
    assert "$2.00 paid, and $0.50 of subscription use" in text_of(await why(rig))


async def test_a_miss_never_costs_more_than_its_turn_was_billed():
    rig = Rig(ADAPTIVE)
    enter(rig, Usage(cache_creation=10_000), Miss(Cause.EXPIRED, 100_000, 0.48))
    report = await why(rig)
    assert report["turns"][0]["miss"]["dollars"] == report["parts"]["rewrites"] == report["spend"]


@pytest.mark.parametrize(
    ("prompt", "small_turns", "is_advised"),
    [(300_001, 4, True), (300_001, 5, False), (300_000, 0, False)],
)
async def test_the_advice_on_large_prompts_comes_when_they_took_a_fifth_of_the_spend(
    prompt, small_turns, is_advised
):
    rig = Rig(ADAPTIVE)
    for tokens in [prompt, *[300_000] * small_turns]:
        enter(rig, Usage(cache_read=tokens))
    text = " ".join(text_of(await usage(rig, "cause"), "cause").split())
    assert ("`autoCompactWindow`" in text and "loses detail" in text) == is_advised


async def test_a_turn_without_a_price_is_listed_and_said_to_be_left_out():
    rig = Rig(ADAPTIVE)
    await rig.route(session=SESSION)
    await rig.ask(session=SESSION, body={"model": "homemade"})
    report = await why(rig)
    assert [turn["cost"] for turn in report["turns"]] == [pytest.approx(report["spend"]), None]
    assert report["notes"] == [
        "This leaves out the calls of 1 turn that have no price in [catalog]."
    ]


async def test_a_long_session_lists_its_latest_turns_and_sums_them_all(monkeypatch):
    monkeypatch.setattr(why_module, "MAX_TURNS", 2)
    rig = Rig(ADAPTIVE)
    for _ in range(3):
        enter(rig, Usage(output=50_000))
    report = await why(rig)
    assert ([turn["number"] for turn in report["turns"]], report["spend"]) == ([2, 3], 3)
    assert "only the last 2" in report["notes"][0]


async def test_every_grouping_counts_the_same_period():
    rig = Rig(ADAPTIVE)
    for days in (0, 0, 3, 6.99, 7.01, 29, 31):
        enter(rig, Usage(output=50_000), ago=days * made_up.DAY)
    for since, dollars in {"today": 2, "7d": 4, "30d": 6}.items():
        for by in Grouping:
            report = await usage(rig, by, since)
            assert sum(row["paid"] for row in report["rows"]) == report["total"]["paid"] == dollars


async def test_turns_from_before_a_session_was_named_count_for_its_project():
    rig = Rig(ADAPTIVE)
    await rig.route(session=SESSION)
    await usage(rig, "project")
    await name(rig, folder="C:\\Users\\me\\webshop")
    assert [row["key"] for row in (await usage(rig, "project"))["rows"]] == ["webshop"]


@pytest.mark.parametrize("query", ["since=soon", "by=colour"])
async def test_a_bad_query_is_refused_with_what_was_expected(query):
    received = await Rig(ADAPTIVE).get(f"/usage?{query}")
    assert received.status == 400 and "expected" in received.json()["error"]["message"]


async def two_sessions():
    rig = Rig(ADAPTIVE)
    for session in ("aaaa1111-0", "aaaa2222-0"):
        await name(rig, session)
        await rig.route(session=session)
    return rig


@pytest.mark.parametrize("query", ["session=webshop", "folder=/work/webshop/src"])
async def test_a_project_or_folder_means_its_session_in_use_or_else_its_latest(query):
    rig = await two_sessions()
    assert (await rig.get(f"/why?{query}")).status == 409
    await name(rig, "aaaa2222-0", event="SessionEnd")
    assert (await why(rig, query))["session"] == "aaaa1111"
    await name(rig, "aaaa1111-0", event="SessionEnd")
    await name(rig, "no-turns-at-all", event="SessionEnd")
    report = await why(rig, query)
    assert report["session"] == "aaaa2222" and "latest of 3" in report["notes"][0]


async def test_a_session_is_found_by_any_of_its_names_even_after_its_end():
    rig = await two_sessions()
    await name(rig, "aaaa1111-0", event="SessionEnd")
    status_id = (await rig.status())["sessions"][1]["id"]
    for query in ("session=AAAA1", f"session={status_id}", "session_id=aaaa1111-0&folder=/work"):
        assert (await why(rig, query))["session"] == "aaaa1111"
    statuses = [(await rig.get(f"/why?{each}")).status for each in ("session=aaaa", "session=zz")]
    assert statuses == [409, 404]


async def test_turns_from_before_a_session_was_named_join_its_project_in_the_history():
    rig = Rig(ADAPTIVE)

    async def turns_by_project():
        return {day["project"]: day["turns"] for day in (await rig.status())["history"]}

    await rig.ask(session=SESSION)
    await name(rig)
    assert await turns_by_project() == {"webshop": 1}
    await rig.ask(session=SESSION)
    await rig.ask(session="nameless")
    moved = {"session_id": SESSION, "workspace": {"project_dir": "/work/api"}}
    await rig.request("POST", "/statusline", moved)
    assert await turns_by_project() == {"api": 2, "": 1}
