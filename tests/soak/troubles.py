"""What the soak does to the gateway while it is under load. Each method returns when it is over."""

import resource
import sqlite3
from contextlib import closing

import trio

from shunt_trio.upstream.plan.files import MAX_FILE_BYTES
from tests.soak import world
from tests.soak.gateway import (
    NOT_SAVING,
    PATIENCE,
    REFUSED,
    RELOADED,
    SAVING_AGAIN,
    until,
)

TURNS_PAST_THE_BUDGET = 100


class Troubles:
    def __init__(self, soak):
        self.budget_changes = 0  # odd while it is tight
        self._soak, self._gateway, self._count = soak, soak.gateway, soak.findings.count
        self._edition, self._budget = 0, world.AMPLE_BUDGET
        self._has_process = trio.Lock()  # a reload needs the same one from start to end

    def _config(self):
        urls = {name: server.url for name, server in self._soak.servers.items()}
        return world.config(urls, self._edition, self._budget)

    def save_config(self):
        self._edition += 1
        draft = self._gateway.config_path.with_name("draft")
        draft.write_text(self._config())
        draft.replace(self._gateway.config_path)

    async def reload(self):
        """Every fifth follows an edit that must be refused."""
        async with self._has_process:
            if self._edition % 5 == 1:
                spoiled = self._config().replace('"api_key"', f'"{world.MARK}"')
                self._gateway.config_path.write_text(spoiled)
                await self._gateway.logs(REFUSED)
                self._count("refused edits")
            self.save_config()
            await self._gateway.logs(RELOADED)
        self._count("reloads")

    async def kill(self):
        async with self._has_process:
            await self._gateway.kill()
            await self._start_again(killed_at=self._gateway.kills[-1][0])
        self._count("kills")

    async def restart(self):
        async with self._has_process:
            await self._gateway.stop()
            await self._start_again()
        self._count("graceful restarts")

    async def _start_again(self, killed_at=None):
        issuer = self._soak.servers["chatgpt"]
        await trio.sleep(0.05)  # for it to accept what the last process left in its backlog
        await until(lambda: not issuer.connections, "the issuer to finish")
        self._soak.providers.logins.check(self._gateway.home, killed_at)
        await self._gateway.start()

    async def suspend(self):
        """For longer than an upstream may be silent. Every other time, the date jumps as well."""
        with_jump = self._soak.findings.counts["suspends"] % 2 == 0
        await self._gateway.suspend(world.SILENCE_MS / 1000 + 0.2, with_jump=with_jump)
        self._count("suspends")
        self._count("jumps of the wall clock", with_jump)

    async def lock_store(self):
        with closing(sqlite3.connect(self._gateway.store_path, 0, isolation_level=None)) as store:
            await until(lambda: _try_to_lock(store), "the store's lock")
            await self._while_unsaved()
        await self._gateway.logs(SAVING_AGAIN)
        self._count("times the store was locked")

    async def fill_disk(self):
        """The gateway can write only to the start of any file, which is enough for a login."""
        pid, limit = self._gateway.process.pid, resource.RLIMIT_FSIZE
        usual = resource.prlimit(pid, limit)
        resource.prlimit(pid, limit, (MAX_FILE_BYTES, usual[1]))
        await self._while_unsaved()
        resource.prlimit(pid, limit, usual)
        await self._gateway.logs(SAVING_AGAIN)
        self._count("times the store could not be written")

    async def _while_unsaved(self):
        await self._gateway.logs(NOT_SAVING)
        await self._soak.more_turns(self._soak.plan.turns // 500)

    async def use_up_budget(self):
        """It is lowered to a little more than has been spent, runs out, and is raised again."""
        providers = self._soak.providers
        self.budget_changes += 1
        self._budget = await self._budget_used() * world.AMPLE_BUDGET + 0.5
        await self.reload()
        with trio.fail_after(PATIENCE):
            while await self._budget_used() < 1:  # noqa: ASYNC110
                await trio.sleep(0.05)
        providers.penniless_from = self._soak.traffic.begun
        await self._soak.more_turns(TURNS_PAST_THE_BUDGET)
        providers.penniless_from, self._budget = None, world.AMPLE_BUDGET
        await self.reload()
        self.budget_changes += 1
        self._count("budgets used up")

    async def _budget_used(self):
        windows = (await self._gateway.status())["allowances"]
        return next(window["used"] for window in windows if window["name"] == "month")


def _try_to_lock(store):
    try:
        store.execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError:
        return False
    return True
