"""Locks, renames, time zones and wrong clocks, and what they must not cost the ledger."""

import shutil
import sqlite3
import threading
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime

import pytest
import trio

from shunt_trio.ledger.store import Store
from shunt_trio.server import saving
from tests.ledger.stored import ADAPTIVE, a_new_process, running, turns_in, until, use
from tests.routing.rig import FAILING, QUIET
from tests.support.anthropic_streams import limit_headers
from tests.support.configs import CAPABLE, table

TINY_BUDGET = table("[budget]", day=0.0001) + ADAPTIVE
WEST, EAST = "WEST+10", "EAST-10"  # ten hours behind UTC, and ten ahead


@contextmanager
def locked(path):
    """Another connection keeps out readers as well as writers."""
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("PRAGMA locking_mode = EXCLUSIVE")
        other.execute("BEGIN EXCLUSIVE")
        yield other


@pytest.fixture
def move_to(monkeypatch):
    """`move_to(zone)` changes the local time zone."""

    def move(zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()

    yield move
    monkeypatch.undo()
    time.tzset()


def at_utc(suspend, day, hour):
    suspend(datetime(2031, 3, day, hour, tzinfo=UTC).timestamp() - time.time())


async def test_a_restart_while_the_ledger_is_locked_keeps_the_budget_and_the_pins(path):
    async with running(path) as rig:
        await rig.route()
        await rig.request("POST", "/pin", {"tier": "capable", "session_id": "session-1"})
    with locked(path) as other:
        assert [row.turns for row in use(path)] == [1]
        async with running(path, TINY_BUDGET) as rig:
            assert (await rig.ask()).status == 402
            assert "incomplete" not in await rig.line()
            assert (await rig.status())["sessions"][0]["pin"]["tier"] == "capable"
            other.close()
    assert turns_in(path) == 2


async def test_a_ledger_that_can_be_read_only_in_part_makes_the_budget_incomplete_for_a_time(path):
    async with running(path) as rig:
        await rig.route()
    with locked(path) as other:
        other.execute("UPDATE turns SET budgeted = 50")
        other.execute("COMMIT")
        async with running(path, table("[budget]", day=100) + ADAPTIVE) as rig:
            assert "budget incomplete" in await rig.line()
            other.close()
            status = await until(rig, lambda status: not status["is_budget_incomplete"])
    assert status["allowances"][0]["used"] == 0.5


def of_a_newer_format(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize(
    "make",
    [of_a_newer_format, lambda path: path.write_text("junk " * 99), lambda path: path.mkdir()],
)
@pytest.mark.parametrize("config", [TINY_BUDGET, ADAPTIVE], ids=["a budget", "no budget"])
async def test_if_nothing_can_be_read_the_status_line_says_that_the_budget_is_incomplete(
    path, make, config
):
    path.parent.mkdir()
    make(path)
    async with running(path, config) as rig:
        assert ("budget incomplete" in await rig.line()) == (config == TINY_BUDGET)


async def test_a_budget_is_whole_again_in_its_first_window_after_the_damage(path, suspend):
    path.parent.mkdir()
    path.write_text("junk " * 99)
    async with running(path, TINY_BUDGET) as rig:
        suspend(86_400)
        assert "incomplete" not in await rig.line()


async def test_turns_that_are_dropped_while_the_ledger_is_locked_are_counted_in_the_log(
    path, monkeypatch, caplog
):
    monkeypatch.setattr(saving, "MAX_UNSAVED", 2)
    async with running(path) as rig:
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN EXCLUSIVE")
            await rig.sources(*[QUIET] * 5)
            await until(rig, lambda status: status["store_problem"])
    assert f"the ledger has lost {5 - turns_in(path)} turn" in caplog.text


@pytest.mark.parametrize("later_turns", [0, 1])
async def test_each_turn_is_in_one_file_or_the_other_after_a_rename(path, later_turns):
    renamed = path.with_name("old.sqlite")
    async with running(path) as rig:
        await rig.sources(*[QUIET] * 20)
        await until(rig, lambda _: turns_in(path) == 20)
        path.rename(renamed)
        await rig.sources(*[QUIET] * later_turns)
    assert turns_in(renamed) + (turns_in(path) if path.exists() else 0) == 20 + later_turns


async def test_a_budget_that_is_read_again_from_a_new_file_is_said_to_be_incomplete(path, move_to):
    async with running(path, table("[budget]", month=100) + ADAPTIVE) as rig:
        await rig.route()
        await until(rig, lambda _: turns_in(path) == 1)
        path.rename(path.with_name("old.sqlite"))
        await rig.route()
        assert "incomplete" not in await rig.line()
        move_to("ODD-0:07")
        await rig.route()
        await until(rig, lambda status: status["is_budget_incomplete"])


async def test_a_turn_that_ends_while_the_store_is_busy_is_counted_and_saved(path, monkeypatch):
    def slow_load(store, since, load=Store.load):
        has_begun.wait(10)
        return load(store, since)

    def failing_write(store, *batch, write=Store.write):
        monkeypatch.setattr(Store, "write", write)
        trio.from_thread.run(rig.route)
        raise sqlite3.OperationalError("disk I/O error")

    has_begun = threading.Event()
    monkeypatch.setattr(saving, "START_SECONDS", 0)
    monkeypatch.setattr(Store, "load", slow_load)
    monkeypatch.setattr(Store, "write", failing_write)
    async with running(path) as rig:
        await rig.route()
        has_begun.set()
        await until(rig, lambda status: status["turns"] == 2)
    assert turns_in(path) == 2


async def test_the_file_alone_holds_every_saved_turn_while_the_gateway_runs(path):
    async def copied():
        await trio.run_process(["cp", path, copy := path.with_name(f"{time.time_ns()}.sqlite")])
        return copy

    async with running(path) as rig:
        await rig.sources(*[QUIET] * 3)
        await rig.get("/usage")
        assert turns_in(await copied()) == 3


async def test_a_backup_that_is_put_in_place_of_the_ledger_is_not_harmed(path):
    async with running(path) as rig:
        await rig.route()
    backup = shutil.copy(path, path.with_name("backup.sqlite"))
    async with running(path) as rig:
        await rig.sources(*[QUIET] * 5)
        await until(rig, lambda _: turns_in(path) == 6)
        backup.replace(path)
        await rig.route()
    assert turns_in(path) == 2


async def test_a_days_budget_cannot_be_spent_again_in_another_time_zone(path, suspend, move_to):
    move_to(EAST)
    at_utc(suspend, 10, 15)  # 01:00 on the 11th in the east, and 05:00 on the 10th in the west
    async with a_new_process(path, TINY_BUDGET) as rig:
        await rig.route()
    move_to(WEST)
    async with a_new_process(path, TINY_BUDGET) as rig:
        assert (await rig.ask()).status == 402
        assert [day["day"] for day in (await rig.status())["history"]] == ["2031-03-10"]
        at_utc(suspend, 11, 15)
        assert (await rig.ask()).status == 200
    assert [(row.key, row.turns) for row in use(path)] == [("2031-03-10", 2), ("2031-03-11", 1)]


async def test_a_running_gateway_follows_a_change_of_time_zone(path, suspend, move_to):
    move_to(EAST)
    at_utc(suspend, 10, 15)
    async with a_new_process(path, TINY_BUDGET) as rig:
        await rig.route()
        move_to(WEST)
        await rig.subscriber()
        await until(rig, lambda status: status["allowances"][-1]["used"] > 1)


@pytest.mark.parametrize("behind", [120, 5 * 3600])
async def test_a_clock_that_is_behind_at_a_restart_loses_no_pin_and_no_limit(path, suspend, behind):
    async with running(path) as rig:
        await rig.request("POST", "/pin", {"tier": "capable", "session_id": "b", "seconds": 600})
        await rig.route(FAILING)
        rig.api.headers = limit_headers(h5=(0.3, 600))
        await rig.subscriber(session="subscriber")
    suspend(-behind)
    async with a_new_process(path, ADAPTIVE, rig.api) as rig:
        assert await rig.route(QUIET, "b") == (CAPABLE, "pinned")
        assert await rig.route(f"{FAILING} Edit") == (CAPABLE, "sticky")
        rig.api.headers = limit_headers(h5=(0.4, 600))
        await rig.subscriber(session="subscriber")
        assert [window["used"] for window in (await rig.status())["allowances"]] == [0.4]
        suspend(601)
        assert (await rig.route(QUIET, "b"))[1] != "pinned"
