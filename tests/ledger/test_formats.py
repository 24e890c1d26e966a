"""Ledgers that releases wrote. Each sample file is kept as it is, and never made again."""

import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import astuple

from shunt_trio.ledger import formats
from shunt_trio.ledger.store import Store
from shunt_trio.report.why import Question, read_why
from tests.ledger.stored import running, turns_in, use
from tests.routing.rig import parsed

FORMAT_1 = Path(__file__).with_name("format-1.sqlite")
FORMAT_2 = Path(__file__).with_name("format-2.sqlite")
GROUPINGS = ("day", "project", "model", "session", "cause")

# Migrates the file, and kills itself just before the nth statement of the migration, or its commit.
_KILLED = """
import os, signal, sys
from pathlib import Path
from shunt_trio.ledger import formats
from shunt_trio.ledger.database import Database

def steps_until_killed(found, steps_from=formats.steps_from):
    yield from steps_from(found)[: int(sys.argv[2])]
    os.kill(os.getpid(), signal.SIGKILL)

formats.steps_from = steps_until_killed
database = Database(Path(sys.argv[1]), 1)
database.execute("PRAGMA cache_size = 1")  # so that half-done work reaches the disk
database.prepare()
"""


@pytest.fixture
def old(path):
    path.parent.mkdir()
    return shutil.copy(FORMAT_1, path)


def format_of(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


def migrate(path):
    with closing(Store(path, 1)) as store:
        store.prepare()


def all_sums(path):
    return [use(path, by) for by in GROUPINGS]


def why(path, session):
    question = Question(session)
    return Store.read(path, 1, lambda store: read_why(store, parsed(""), question, {}))


def test_format_1_is_read_without_being_changed_and_has_parts_but_no_causes(old):
    report, [by_project, _] = why(old, "api"), use(old, "project")
    assert report.spend == pytest.approx(by_project.paid)
    assert report.parts.output > 0 and report.parts.new_input > 0
    assert (report.parts.rewrites, report.parts.other) == (0, 0)
    assert [turn.miss for turn in report.turns] == [None] * 3
    assert report.notes[0].startswith("No causes were recorded for 3 turns")
    assert old.read_bytes() == FORMAT_1.read_bytes()


def test_a_command_prices_turns_in_format_1_without_migrating_it(old):
    with closing(sqlite3.connect(old)) as db:
        [model] = db.execute("SELECT model FROM bills WHERE dollars IS NULL").fetchone()
    with closing(Store(old, 1)) as store:
        store.price_all(parsed(f"[catalog.{model}]\ninput_price = 1\noutput_price = 1\n"))
    assert (format_of(old), sum(row.unpriced_turns for row in use(old))) == (1, 0)


def test_the_migration_keeps_every_sum(old):
    before = all_sums(old)
    migrate(old)
    assert (format_of(old), all_sums(old)) == (formats.FORMAT, before)
    for rows in before:
        assert sum(row.paid for row in rows) == pytest.approx(0.00285430)
        assert sum(row.subscription for row in rows) == pytest.approx(0.00036525)


@pytest.mark.parametrize("steps", [1, len(formats.steps_from(1))])
def test_a_migration_that_is_killed_halfway_loses_nothing_and_is_made_again(old, steps):
    before = all_sums(old)
    killed = subprocess.run([sys.executable, "-c", _KILLED, old, str(steps)], env={})
    assert killed.returncode == -signal.SIGKILL
    assert (format_of(old), all_sums(old)) == (1, before)
    migrate(old)
    assert (format_of(old), all_sums(old)) == (formats.FORMAT, before)


def test_a_gateway_of_format_1_that_has_the_file_open_can_write_on_after_the_migration(old):
    paid = sum(row.paid for row in use(old))
    with closing(sqlite3.connect(old)) as earlier:
        _, *turn = earlier.execute("SELECT * FROM turns WHERE id = 1").fetchone()
        _, *bill = earlier.execute("SELECT * FROM bills WHERE turn = 1").fetchone()
        migrate(old)
        # These are that release's own statements, which count on the number of columns.
        new = earlier.execute(f"INSERT INTO turns VALUES (NULL{', ?' * 17})", turn).lastrowid
        earlier.execute(f"INSERT INTO bills VALUES (?{', ?' * 17})", (new, *bill))
        earlier.commit()
    assert sum(row.paid for row in use(old, "cause")) == pytest.approx(paid + bill[2])


async def test_old_and_new_turns_of_one_session_add_up_together(old):
    before = why(old, "api").spend
    async with running(old) as rig:
        await rig.route(session="aaaa1111-0000")
    report = why(old, "api")
    assert report.spend == pytest.approx(before + rig.billing.total)
    assert report.notes[0].startswith("No causes were recorded for 3 turns")


async def test_a_lock_puts_off_the_migration_but_not_the_reading(old):
    with closing(sqlite3.connect(old, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        async with running(old) as rig:
            assert (await rig.get("/why?session=api")).json()["turn_count"] == 3
            await rig.route()
            other.close()
    assert (format_of(old), turns_in(old)) == (formats.FORMAT, 6)


async def test_a_file_that_a_later_release_migrates_meanwhile_is_no_longer_written(old):
    async with running(old) as rig:
        with closing(sqlite3.connect(old)) as later:
            later.execute(f"PRAGMA user_version = {formats.FORMAT + 1}")
        await rig.route()
    assert turns_in(old) == 5


async def test_a_store_of_format_2_opens_whole(path, suspend):
    path.parent.mkdir()
    shutil.copy(FORMAT_2, path)
    suspend(1_799_088_300 - time.time())  # a minute after it was written
    async with running(path) as rig:
        assert (await rig.status())["paid"] == pytest.approx(0.0623)
        assert (await rig.route("", "bbbb2222-0000"))[1] == "pinned"
    paid, subscribed = why(path, "api"), why(path, "site")
    assert astuple(paid.parts) == pytest.approx((0, 0.0226232, 0.0394368, 0.00024, 0, 0))
    _, moved, failed = paid.turns
    assert (moved.miss.cause, moved.miss.tokens) == ("model_changed", 8216)
    assert (failed.error_type, failed.request_id) == ("invalid_request_error", "req_1")
    assert subscribed.subscription == pytest.approx(0.0018042)
    assert subscribed.limit_words == "about 9% of the week"
