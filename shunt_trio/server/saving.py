"""Keeping the ledger's store up to date, without ever keeping a turn waiting.

Rows and changed state gather in memory, and one task writes them in batches, from a thread. If the
store cannot be written, they go on gathering, within a bound, and the task tries again.

The ledger in memory is built from the store at the start. It is built again whenever the store may
know better: when rows have been given a price, another gateway has written, or the date has been
put right.
"""

import sqlite3
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import trio
from msgspec.structs import replace

from shunt_trio import clock
from shunt_trio.config.resolved import Config
from shunt_trio.config.schema import Budget
from shunt_trio.cost.pauses import Pause, Pauses
from shunt_trio.ledger.rows import Row
from shunt_trio.ledger.sessions import DAYS, Ledger
from shunt_trio.ledger.store import Batch, Store, is_damage
from shunt_trio.report.log import log
from shunt_trio.routing.base import Key
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.routing.state import saved
from shunt_trio.routing.state.saved import Saved
from shunt_trio.server import faults
from shunt_trio.text import printable
from shunt_trio.wire.rawjson import encode, view

T = TypeVar("T")

START_SECONDS, BUDGET_SECONDS = 0.2, 5  # how long a start waits for the store
GATHER_SECONDS = 0.3
RETRY_SECONDS = 2
LOCK_SECONDS = 0.25  # the wait for another process's write
LAST_TRIES = 5  # at shutdown
SHARED_SECONDS = 60  # between looks at what another gateway has written
FORGET_SECONDS = 3600
MAX_UNSAVED = 20_000  # rows, and keys of state

_PAUSES = "pauses"
_TROUBLE = (sqlite3.Error, OSError)  # with the file; any other exception is a fault of ours


class Saving:
    """Owns the ledger in memory, and keeps it and the store in step."""

    def __init__(
        self, config: Callable[[], Config], dispatcher: Callable[[], Dispatcher], pauses: Pauses
    ) -> None:
        """`config` and `dispatcher` return the ones in force, which a reload replaces.

        The dispatcher's state and keep-warm's `pauses` are saved along with the turns.
        """
        self.ledger = Ledger()
        self.problem: str | None = None  # why the store cannot be written
        self.notice: str | None = None  # that a damaged one was set aside
        self._config = config
        self._dispatcher = dispatcher
        self._pauses = pauses
        self._path: Path | None = None
        self._store: Store | None = None
        self._since = time.time() - DAYS * 86_400
        self._rows: deque[Row] = deque(maxlen=MAX_UNSAVED)
        self._keys: dict[Key, None] = {}
        self._named: set[bytes] = set()
        self._saved_pauses: list[Pause] = []
        self._is_loaded = False
        self._may_have_prices = True
        self._forgot_at = self._loaded_at = 0.0
        self._has_work = trio.Event()

    def add(self, row: Row) -> None:
        self._rows.append(row)
        self.named(row.session)

    def named(self, session: bytes) -> None:
        if session and len(self._named) < MAX_UNSAVED:
            self._named.add(session)
        self._has_work.set()

    def changed(self, *keys: Key | None) -> None:
        if len(self._keys) < MAX_UNSAVED:
            self._keys |= dict.fromkeys(filter(None, keys))
        self._has_work.set()

    def reloaded(self) -> None:
        self._may_have_prices = True
        self._has_work.set()

    async def run(self, path: Path | None, task_status: trio.TaskStatus[None]) -> None:
        """It saves all that is left when it is cancelled."""
        self._path = path
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._load_first, loaded := trio.Event())
                # A budget needs the sums. Otherwise turns may begin, and are added to them later.
                has_budget = self._config().file.budget != Budget()
                with trio.move_on_after(BUDGET_SECONDS if has_budget else START_SECONDS):
                    await loaded.wait()
                task_status.started()
            while True:
                self._has_work, gathering_since = trio.Event(), trio.current_time()
                if not await self._attempt(self._catch_up):
                    await trio.sleep(RETRY_SECONDS)
                    continue
                if not self._has_work.is_set():
                    await self._has_work.wait()
                    gathering_since = trio.current_time()
                await trio.sleep_until(gathering_since + GATHER_SECONDS)
        finally:
            with trio.CancelScope(shield=True):
                for _ in range(LAST_TRIES):
                    if await self._attempt(self._write):
                        break
                self._close()

    async def _load_first(self, done: trio.Event) -> None:
        if not await self._attempt(self._load):
            await self._attempt(self._load)  # a damaged file has now been set aside
        done.set()

    async def _attempt(self, work: Callable[[], Awaitable[None]]) -> bool:
        try:
            await work()
        except Exception as error:
            self._fail(error)
            return False
        if self.problem:
            log.info("the ledger is being saved again")
        self.problem = None
        return True

    def _fail(self, error: Exception) -> None:
        is_fault = not isinstance(error, _TROUBLE)
        why = faults.FAULT.message if is_fault else getattr(error, "strerror", None) or str(error)
        with suppress(OSError):
            if is_damage(error) and self._store and (aside := self._store.set_aside()):
                self.notice = printable(f"a damaged ledger ({why}) was moved to {aside}", 1000)
                log.warning("%s", self.notice)
                self._close()
                return
        self._close()
        problem = printable(f"cannot use {self._path}: {why}; the ledger is in memory only", 1000)
        if problem != self.problem:
            log.warning("%s", problem)
            if is_fault:
                faults.log_fault(error)
        self.problem = problem

    def _close(self) -> None:
        if self._store and self._path:  # one in memory would be lost
            with suppress(*_TROUBLE):
                self._store.close()
            self._store = None

    async def _in_store(self, work: Callable[[Store], T]) -> T:
        """A thread is never abandoned, or what it was writing could be written twice."""

        def in_thread() -> T:
            if self._store and not self._store.is_in_place:
                self._close()
            if self._store is None:
                self._store = Store(self._path, LOCK_SECONDS)
                self._store.prepare()
            return work(self._store)

        return await trio.to_thread.run_sync(in_thread)

    async def _catch_up(self) -> None:
        if not self._is_loaded:
            await self._load()
        await self._write()
        now, config = clock.now(), self._config()
        is_stale = False
        if self._may_have_prices:
            self._may_have_prices = False
            while await self._in_store(lambda store: store.price_some(config)):
                is_stale = True
                await self._write()
            entries = map(config.catalog_entry, self.ledger.unpriced)
            is_stale |= any(entry and entry.is_priced for entry in entries)
        if now - self._loaded_at > SHARED_SECONDS:
            self._loaded_at = now
            is_stale |= await self._in_store(lambda store: store.has_other_writer)
        if (since := time.time() - DAYS * 86_400) < self._since - 86_400:
            self._since, is_stale = since, True  # the date was ahead at the start
        if is_stale:
            self._adopt(await self._in_store(lambda store: store.load(self._since)))
        if now - self._forgot_at > (FORGET_SECONDS if self._path else RETRY_SECONDS):
            self._forgot_at = now
            while await self._in_store(Store.forget_some):
                await self._write()

    async def _load(self) -> None:
        now = clock.now()
        rows = await self._in_store(lambda store: store.load_state(time.time()))
        dispatcher = self._dispatcher()
        saved.restore(dispatcher.state, self._config(), dispatcher.note_texts, rows)
        for table, _, value in rows:
            if table == _PAUSES and (pauses := view(value or b"", Pauses)):
                self._pauses.past = self._saved_pauses = pauses.past
        self._adopt(await self._in_store(lambda store: store.load(self._since)))
        self._is_loaded, self._loaded_at = True, now

    def _adopt(self, ledger: Ledger) -> None:
        """Put `ledger` in place of the gateway's, with what only that one knows."""
        for key, old in self.ledger.sessions.items():
            if key in ledger.sessions or key in self._named or not old.totals.turns:
                new = ledger.session(key)
                new.title, new.names = old.title, old.names if old.names.project else new.names
                new.names.name = new.names.name or old.names.name
                new.ended_at = old.ended_at
        for row in self._rows:
            ledger.add(row)
        self.ledger = ledger

    async def _write(self) -> None:
        rows, keys, named = list(self._rows), self._keys, self._named
        self._keys, self._named = {}, set()
        state = list(saved.dump(self._dispatcher().state, keys))
        if self._pauses.past != self._saved_pauses:
            state.append(Saved(_PAUSES, Key("", b""), encode(self._pauses)))
        if not (rows or state or named):
            return
        sessions = self.ledger.sessions
        names = {key: replace(sessions[key].names) for key in named if key in sessions}
        batch, past = Batch(rows, names, state if self._path else []), self._pauses.past
        self._rows.clear()
        try:
            await self._in_store(lambda store: store.write(batch, time.time()))
        except (*_TROUBLE, trio.Cancelled):  # a batch that causes a fault would do so for ever
            self._rows = deque([*rows, *self._rows], MAX_UNSAVED)
            self._keys, self._named = keys | self._keys, named | self._named
            raise
        self._saved_pauses = past
