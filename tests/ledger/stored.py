"""A gateway in this process that saves its ledger to a file, and what that file holds."""

import sqlite3
from contextlib import asynccontextmanager, closing

import trio

from shunt_trio import clock
from shunt_trio.ledger.queries import Grouping
from shunt_trio.ledger.store import Store
from shunt_trio.report.usage import read_usage
from tests.routing.rig import Rig, parsed
from tests.support.configs import tiers

ADAPTIVE = tiers("adaptive")


@asynccontextmanager
async def running(path, config=ADAPTIVE, api=None):
    """Leaving the block is a clean stop. An `api` that is handed on keeps its caches and bill."""
    rig = Rig(config)
    if api:
        api.script, rig.api = rig.api.script, api
    async with trio.open_nursery() as nursery:
        await nursery.start(rig.gateway.saving.run, path)
        yield rig
        nursery.cancel_scope.cancel()


def a_new_process(path, *options):
    """Its clock starts from the date as it is now."""
    clock._start.set(None)
    return running(path, *options)


async def until(rig, condition):
    with trio.fail_after(10):
        while not condition(status := await rig.status()):  # noqa: ASYNC110
            await trio.sleep(0.01)
    return status


def use(path, by="day"):
    """The rows of `shunt usage`, for all time."""
    config = parsed("")
    return Store.read(path, 1, lambda store: read_usage(store, config, 0, Grouping(by)).rows)


def turns_in(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT COUNT(*) FROM turns WHERE NOT is_refresh").fetchone()[0]
