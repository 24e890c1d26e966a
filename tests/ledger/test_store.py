"""The ledger on disk: what outlives a restart, and what no trouble with the file may cost."""

import shutil
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
import trio
import trio.testing

from shunt_trio.ledger.formats import FORMAT
from shunt_trio.ledger.store import Store, default_path
from shunt_trio.server import saving
from shunt_trio.wire.usage import Usage
from tests.ledger.stored import ADAPTIVE, a_new_process, running, turns_in, until, use
from tests.report import made_up
from tests.routing.rig import FAILING, NOTES, QUIET
from tests.support.anthropic_streams import limit_headers
from tests.support.configs import CAPABLE, EFFICIENT, TODAYS, table, tiers
from tests.support.conversation import history

SAMPLE = Path(__file__).with_name("format-1.sqlite")
HOMEMADE = {"model": "homemade"}
PRICED = table("[catalog.homemade]", input_price=1, output_price=2)


async def test_after_a_restart_the_sessions_are_listed_as_they_were(path):
    async with running(path) as rig:
        await rig.request("POST", "/hooks", {"session_id": "session-1", "cwd": "/work/api"})
        await rig.sources("", FAILING, f"{FAILING} Edit")
        await rig.route(agent="child")
        await rig.subscriber(session="session-2")
        before = await rig.status()
    async with running(path) as rig:
        after = await rig.status()
    for old, new in zip(before["sessions"], after["sessions"], strict=True):
        sums = {name: value for name, value in old.items() if isinstance(value, float)}
        assert {name: new[name] for name in sums} == pytest.approx(sums)
        assert new | sums == old
    assert (after["turns"], after["sessions"][1]["project"]) == (5, "api")
    assert [oct(each.stat().st_mode)[-3:] for each in (path, path.parent)] == ["600", "700"]


@pytest.mark.parametrize(
    "keys", [{}, {"handoff_notes": NOTES} | TODAYS], ids=["plain", "with bound notes"]
)
async def test_after_a_restart_adaptive_goes_on_with_its_tier_and_its_bookmarks(path, keys):
    config, task = tiers("adaptive", settle_turns=12, **keys), "A long task. " * 4000
    up = f"Read {FAILING}"
    async with running(path, config) as rig:
        await rig.sources(*(history(each, task) for each in ("Read", up, up + " Edit" * 9)))
    async with running(path, config, rig.api) as rig:
        later = (history(up + " Edit" * count, task) for count in (11, 12))
        assert await rig.sources(*later) == "sticky settled"
    assert all(charge.read > len(task) // 4 for charge in rig.billing.charges[-2:])
    assert sum(row.paid for row in use(path)) == pytest.approx(rig.billing.total)


@pytest.mark.parametrize(
    ("before", "after"), [(tiers(), tiers()), (ADAPTIVE, tiers("adaptive", settle_turns=9))]
)
async def test_the_pin_of_a_stage_router_or_of_an_edited_one_does_not_come_back(
    path, before, after
):
    async with running(path, before) as rig:
        await rig.route(FAILING)
    async with running(path, after) as rig:
        assert await rig.route(QUIET) == (EFFICIENT, "fall_open")


async def test_pins_by_hand_allowances_and_budgets_outlive_a_restart(path):
    async with running(path) as rig:
        for session, tier in (("kept", "capable"), ("freed", "capable"), ("freed", "auto")):
            await rig.request("POST", "/pin", {"tier": tier, "session_id": session})
            await trio.sleep(0.05)
        rig.api.headers = limit_headers(h5=(0.95, 3600))
        await rig.subscriber()
        await rig.route(session="paid")
    async with running(path) as rig:
        assert await rig.route(session="kept") == (CAPABLE, "pinned")
        assert await rig.sources("", session="freed") == "no_signal"
        assert await rig.subscriber(session="new") == "near_limit"
    async with running(path, table("[budget]", day=0.001) + ADAPTIVE) as rig:
        assert (await rig.ask()).status == 402


@pytest.mark.parametrize("has_file", [True, False])
async def test_a_turn_that_had_no_price_gets_one_when_the_catalog_does(path, has_file):
    async with running(path if has_file else None) as rig:
        await rig.ask(body=HOMEMADE)
        assert "1 unpriced turn" in await rig.line()
        rig.reload(ADAPTIVE + PRICED)
        status = await until(rig, lambda status: not status["unpriced_models"])
    [charge] = rig.billing.charges
    [turn] = status["sessions"][0]["timeline"]
    cost = pytest.approx((charge.prompt + 2 * charge.output) / 1e6)
    assert status["spend"] == status["baseline"] == turn["cost"] == cost
    assert path.exists() == has_file


def forget(path):
    with closing(Store(path, 1)) as store:
        while store.forget_some():
            pass


def test_the_last_400_days_that_have_turns_are_kept(tmp_path):
    rows = [made_up.row("s", time.time() - 2 * days * made_up.DAY, 1, 1) for days in range(410)]
    made_up.write(tmp_path, [("s", "api", rows)])
    forget(path := default_path({"HOME": str(tmp_path)}))
    assert turns_in(path) == 1 + 400


async def test_a_date_far_ahead_erases_no_turn_no_pin_and_no_part_of_a_budget(path, suspend):
    config, years = table("[budget]", month=100) + ADAPTIVE, 2 * 365 * 86_400
    async with running(path, config) as rig:
        await rig.route()
        await rig.request("POST", "/pin", {"tier": "capable", "session_id": "session-1"})
        [budget] = (await rig.status())["allowances"]

    def is_as_before(status):
        return status["allowances"][-1]["used"] == pytest.approx(budget["used"])

    suspend(years)
    async with running(path, config) as rig:
        await rig.route(session="under the wrong date")
        forget(path)
        suspend(-years)
        await rig.subscriber(session="under the right date")
        await until(rig, is_as_before)
    async with a_new_process(path, config) as rig:
        assert is_as_before(status := await rig.status())
        assert (status["turns"], len(status["history"])) == (3, 1)
        assert await rig.route(QUIET) == (CAPABLE, "pinned")


async def test_a_locked_store_stops_no_turn_and_catches_up(path):
    async with running(path) as rig:
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN EXCLUSIVE")
            await rig.sources("", QUIET)
            await until(rig, lambda status: "locked" in (status["store_problem"] or ""))
            assert "ledger not saved" in await rig.line()
        await until(rig, lambda status: not status["store_problem"])
    assert turns_in(path) == 2


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"not SQLite " * 100, lambda data: data[:4096] + b"\xff" * (len(data) - 4096)],
    ids=["another kind of file", "ruined pages"],
)
async def test_a_damaged_store_is_set_aside_and_a_new_one_begun(path, damage):
    async with running(path) as rig:
        await rig.route()
    path.write_bytes(damaged := damage(path.read_bytes()))
    async with running(path) as rig:
        await rig.route()
        assert "a damaged ledger" in (await rig.status())["config"]["warnings"][-1]
    assert damaged in [each.read_bytes() for each in path.parent.glob("*.damaged-*")]
    assert turns_in(path) == 1


async def test_a_store_of_a_newer_format_is_left_alone(path):
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA user_version = {FORMAT + 1}")
    before = path.read_bytes()
    async with running(path) as rig:
        await rig.route()
        status = await rig.status()
    assert status["turns"] == 1 and f"format {FORMAT + 1}" in status["store_problem"]
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


async def test_a_store_that_is_deleted_is_begun_again(path):
    async with running(path) as rig:
        await trio.sleep(0.05)
        shutil.rmtree(path.parent)
        await rig.route()
    assert turns_in(path) == 1


async def test_a_gateway_with_all_its_prices_sees_what_another_wrote(path, monkeypatch):
    monkeypatch.setattr(saving, "SHARED_SECONDS", 0)
    async with running(path) as first:
        await first.route(session="warming up")
        await trio.sleep(0.2)
        async with running(path) as second:
            await second.route()
        await first.route()
        await until(first, lambda status: status["turns"] == 3)


async def test_the_pauses_that_keep_warm_goes_by_outlive_a_restart(path, suspend):
    async with running(path) as rig:
        await rig.route()
        suspend(500)
        await rig.route("text")
    [pause] = rig.gateway.keep_warm.policy.pauses.past
    async with running(path) as rig:
        assert rig.gateway.keep_warm.policy.pauses.past == [pause]


async def test_with_a_budget_the_start_waits_for_a_slow_store(path, monkeypatch):
    def slow_load(store, since, load=Store.load):
        time.sleep(0.2)
        return load(store, since)

    async with running(path) as rig:
        await rig.route()
    monkeypatch.setattr(saving, "START_SECONDS", 0)
    monkeypatch.setattr(Store, "load", slow_load)
    async with running(path, table("[budget]", day=0.0001) + ADAPTIVE) as rig:
        assert (await rig.ask()).status == 402


async def test_rows_that_gathered_during_a_slow_write_wait_no_longer(path, monkeypatch, mock_clock):
    async def meanwhile():
        await rig.route()
        mock_clock.jump(saving.GATHER_SECONDS)
        has_stalled.set()

    def slow_write(store, *batch, write=Store.write):
        if not has_stalled.is_set():
            trio.from_thread.run(meanwhile)
        write(store, *batch)

    has_stalled, mock_clock.rate = trio.Event(), 1
    monkeypatch.setattr(saving, "GATHER_SECONDS", 100)
    async with running(path) as rig:
        await trio.sleep(0.05)
        monkeypatch.setattr(Store, "write", slow_write)
        await rig.route()
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(saving.GATHER_SECONDS)
        await has_stalled.wait()
        await until(rig, lambda _: turns_in(path) == 2)


async def test_two_gateways_share_a_store_and_see_each_others_turns(path, monkeypatch):
    monkeypatch.setattr(saving, "SHARED_SECONDS", 0)
    async with running(path) as first, running(path) as second:
        for session in map(str, range(20)):
            await first.route(session=f"first {session}")
            await second.route(session=f"second {session}")
            await trio.sleep(0.005)
        await trio.sleep(0.2)
        await first.route()
        await until(first, lambda status: status["turns"] == 41)
    assert turns_in(path) == 41


async def test_a_store_of_format_1_opens_whole(path, suspend):
    """The sample is never made again: every later version must read this very file."""
    path.parent.mkdir()
    shutil.copy(SAMPLE, path)
    suspend(datetime(2027, 1, 4, 12, 2, tzinfo=UTC).timestamp() - time.time())
    by_project = {row.key: (row.turns, row.unpriced_turns) for row in use(path, "project")}
    assert by_project == {"api": (3, 0), "site": (2, 1)}
    async with running(path) as rig:
        status = await rig.status()
        assert await rig.route(f"{FAILING} Edit", "aaaa1111-0000") == (CAPABLE, "sticky")
        assert await rig.route("", "bbbb2222-0000") == (EFFICIENT, "pinned")
    assert [len(session["timeline"]) for session in status["sessions"]] == [2, 3]
    assert status["paid"] == pytest.approx(0.00285430) and status["subscription"] == pytest.approx(
        0.00036525
    )
    assert [(each["name"], each["used"]) for each in status["allowances"]] == [("5h", 0.4)]


async def test_after_the_clock_is_put_right_times_are_shown_and_stored_by_the_date(path, suspend):
    config = table("[budget]", day=100) + ADAPTIVE
    async with running(path, config) as rig:
        suspend(7200)
        suspend(-7200)
        rig.api.headers = limit_headers(h5=(0.3, 600))
        await rig.subscriber(session="subscriber")
        await rig.sources(FAILING, f"{FAILING} Edit")
        await rig.request("POST", "/pin", {"tier": "capable", "session_id": "b", "seconds": 600})
        await rig.route(session="b")
        shown = [await rig.status()]
    async with a_new_process(path, config, rig.api) as rig:
        assert await rig.sources(f"{FAILING} Edit Edit") == "sticky"
        shown.append(await rig.status())
        suspend(301)
        assert await rig.sources(f"{FAILING} Edit Edit Edit") == "cache_cold"
        suspend(-301)
    now = time.time()
    for status in shown:
        (window, budget), sessions = status["allowances"], status["sessions"]
        [pin] = filter(None, (each["pin"] for each in sessions))
        [stay] = filter(None, (each["latest"].get("stay") for each in sessions))
        times = [window["resets_at"], pin["until"], stay["moved_at"]]
        assert times == pytest.approx([now + 600, now + 600, now], abs=60)
        assert time.localtime(budget["resets_at"] + 30)[3:5] == (0, 0)


async def test_a_row_that_cannot_be_written_stops_neither_the_gateway_nor_later_rows(path, caplog):
    async with running(path) as rig:
        row = made_up.row("s", time.time(), 1, 1)
        row.bills[0].usage = Usage(output=2**64)
        rig.gateway.enter(row)
        await until(rig, lambda status: "a fault in the gateway: OverflowError" in caplog.text)
        await rig.route()
    assert turns_in(path) == 1


async def test_the_stored_sums_of_a_day_follow_its_turns_and_their_prices(path, suspend):
    def paid(by):
        return sum(row.paid for row in use(path, by))

    async with running(path) as rig:
        await rig.route()
        await rig.ask(body=HOMEMADE)
    suspend(made_up.DAY)
    async with running(path) as rig:
        with closing(sqlite3.connect(path)) as db:
            await until(rig, lambda _: db.execute("SELECT * FROM day_sums").fetchall())
        assert paid("cause") == pytest.approx(before := paid("day"))
        rig.reload(ADAPTIVE + PRICED)
        await until(rig, lambda status: not status["unpriced_models"])
        assert paid("cause") == pytest.approx(paid("day")) != before
    async with running(path) as rig:
        with closing(sqlite3.connect(path)) as db:
            await until(rig, lambda _: db.execute("SELECT * FROM day_sums").fetchall())
        suspend(-made_up.DAY)
        await rig.route()
    assert paid("cause") == pytest.approx(paid("day"))
