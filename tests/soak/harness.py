"""The soak, from top to bottom.

Clients send mixed turns through a real gateway while upstreams misbehave and the config is
rewritten. For the first half one process serves them all, and must stay flat. In the second it is
killed and restarted. At the end its store is compared with what the mocks billed.
"""

import math
import random
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import trio

from tests.soak import at_rest, captures, flatness, world
from tests.soak.audit import Audit
from tests.soak.books import Books
from tests.soak.client import Client
from tests.soak.gateway import PATIENCE, Gateway, until
from tests.soak.launcher import MEMORY_CAP
from tests.soak.providers import Providers
from tests.soak.sockets import Server
from tests.soak.traffic import Traffic
from tests.soak.troubles import Troubles

CLIENTS = 32
TURNS_BETWEEN_TROUBLES = 50  # at the least
PROGRESS_SECONDS = 30


@dataclass(frozen=True)
class Plan:
    turns: int = 1_000_000
    reloads: int = 2000
    kills: int = 100
    restarts: int = 20
    suspends: int = 20
    store_faults: int = 20
    budgets: int = 20
    seed: int = 1
    fault_share: float = 0.1
    skipped_fault: str = ""  # one of `providers.FAULTS`

    @property
    def stretch(self):
        """The turns before the first restart or kill."""
        return self.turns // 2


class Soak:
    def __init__(self, plan, folder, findings):
        self.plan, self.folder, self.findings = plan, folder, findings
        self.done = 0  # turns
        self.is_over = False
        self.samples = []
        self.traffic = Traffic(plan.seed, plan.fault_share, plan.skipped_fault)
        self._rng = random.Random(f"{plan.seed} troubles")

    async def run(self):
        (home := self.folder / "home").mkdir()
        scale = min(max(self.plan.turns / Plan.turns, 0.05), 1)
        with closing(Books(self.folder / "books.sqlite")) as self.books:
            async with trio.open_nursery() as nursery:
                with closing(Gateway(home, scale, nursery, self.findings)) as self.gateway:
                    await self._set_up(nursery)
                    files_at_start = self.gateway.open_files()
                    await self._load()
                    await at_rest.check_nothing_is_stuck(self, files_at_start)
                    await at_rest.check_pages(self.gateway, self.findings)
                    await self._settle_up()
                nursery.cancel_scope.cancel()

    async def _set_up(self, nursery):
        self.providers = Providers(self.plan.seed, self.books, self.findings, self.gateway.now)
        self.servers = {
            name: await nursery.start(Server(partial(self.providers.answer, name)).serve)
            for name in world.UPSTREAMS
        }
        self.providers.logins.sign_in(self.gateway.home, self.servers["chatgpt"].url)
        self.troubles = Troubles(self)
        self.troubles.save_config()
        await self.gateway.start()

    async def _load(self):
        """It goes on past the planned turns if the troubles take longer."""
        began = time.monotonic()
        async with trio.open_nursery() as reporting:
            reporting.start_soon(self._report_progress, began)
            reporting.start_soon(captures.capture_often, self, random.Random(self.plan.seed))
            async with trio.open_nursery() as clients:
                for number in range(CLIENTS):
                    rng = random.Random(f"{self.plan.seed} client {number}")
                    clients.start_soon(Client(self, rng).work)
                async with trio.open_nursery() as planned:
                    planned.start_soon(self._reload_often)
                    planned.start_soon(self._make_trouble)
                    await self._reach(self.plan.turns)
                self.is_over = True
            reporting.cancel_scope.cancel()
        self.seconds = time.monotonic() - began

    async def _reach(self, turns):
        while (before := self.done) < turns:
            await until(lambda: self.done > before, "any turn to end")

    async def more_turns(self, count):
        await self._reach(self.done + count)

    async def _reload_often(self):
        for number in range(self.plan.reloads):
            await self._reach(number * self.plan.turns / self.plan.reloads)
            await self.troubles.reload()

    async def _make_trouble(self):
        plan, troubles = self.plan, self.troubles
        of_store = [troubles.lock_store, troubles.fill_disk] * plan.store_faults
        mild = [troubles.suspend] * plan.suspends + [troubles.use_up_budget] * plan.budgets
        mild += of_store[: plan.store_faults]
        self._rng.shuffle(mild)
        harsh = [troubles.kill] * plan.kills + [troubles.restart] * plan.restarts
        async with trio.open_nursery() as stretch:
            stretch.start_soon(self._watch_stretch)
            await self._spread(mild[::2], 0, plan.stretch)
        await self._spread(harsh + mild[1::2], plan.stretch, plan.turns)

    async def _spread(self, troubles, start, end):
        """One at a time, so that each has a known effect. Reloads come in the middle of them."""
        self._rng.shuffle(troubles)
        for number, trouble in enumerate(troubles):
            await self.more_turns(TURNS_BETWEEN_TROUBLES)
            await self._reach(start + (end - start) * (number + 0.5) / len(troubles))
            await trouble()

    async def _watch_stretch(self):
        gateway, stretch = self.gateway, self.plan.stretch
        for number in range(flatness.SAMPLES):
            await self._reach((number + 1) * stretch / flatness.SAMPLES)
            sample = flatness.Sample(self.done, gateway.memory() / 1e6, gateway.open_files())
            self.samples.append(sample)
        if stretch >= flatness.SHORTEST_STRETCH:
            flatness.check(self.samples, self.findings)
        else:
            self.findings.say("the run is too short to tell whether memory and files are flat")

    async def _report_progress(self, began):
        gateway, counts = self.gateway, self.findings.counts
        while True:
            await trio.sleep(PROGRESS_SECONDS)
            await until(lambda: not gateway.is_ending, "the gateway to be back")
            seconds = time.monotonic() - began
            self.findings.say(
                f"{seconds:5.0f} s {self.done:>9,} turns, {self.done / seconds:.0f} a second;"
                f" {counts['reloads']:,} reloads, {counts['kills']} kills;"
                f" {gateway.memory() / 1e6:.0f} MB, {gateway.open_files()} files;"
                f" {self.findings.faults.total()} faults"
            )

    async def _settle_up(self):
        """The store must agree with the books, and the gateway's sums with the store."""
        gateway, findings = self.gateway, self.findings
        turns_shown = (await gateway.status())["turns"]
        await gateway.stop()
        self.providers.logins.check(gateway.home)
        at_rest.check_files(gateway, findings)
        findings.say("comparing the store with the mocks' bill")
        self.audit = audit = Audit(gateway.kills, findings).run(self.books, gateway.store_path)

        await gateway.start()  # on the whole store, and under the same cap
        with trio.fail_after(PATIENCE):
            while not (status := await gateway.status())["turns"]:  # noqa: ASYNC110
                await trio.sleep(0.1)
        await gateway.stop()
        shown = (turns_shown, status["turns"], status["spend"])
        stored = (audit.turns, audit.turns, audit.stored_dollars)
        if not all(map(math.isclose, shown, stored)):
            findings.fault("/status differs from the store", f"{shown}, not {stored}")
        if gateway.peak_bytes > MEMORY_CAP:
            findings.fault("memory passed the cap", f"{gateway.peak_bytes:,} bytes")
