"""Keeps the ledger's store up to date, without ever keeping a turn waiting.

Rows and changed state gather in memory, and one task writes them in batches, from a thread. If the
store cannot be written, they go on gathering, within a bound, and the task tries again.

The ledger in memory is built from the store at the start, even from one that cannot be written. It
is built again whenever the store may know better: when rows have been given a price, another
gateway has written, the date has been put right, or the time zone has changed.
"""

import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import trio
from msgspec.structs import replace

from shunt_trio import clock
from shunt_trio.config.resolved import Config
from shunt_trio.config.schema import Budget
from shunt_trio.cost.pauses import Pause, Pauses
from shunt_trio.ledger.database import TROUBLE, is_damage, is_lock
from shunt_trio.ledger.private import PrivateDetails
from shunt_trio.ledger.queries import sum_some_days
from shunt_trio.ledger.rows import LedgerRow
from shunt_trio.ledger.sessions import DAYS, Ledger
from shunt_trio.ledger.store import Batch, Store
from shunt_trio.report.log import log
from shunt_trio.routing.base import Key
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.routing.state import saved
from shunt_trio.routing.state.saved import SavedEntry
from shunt_trio.server import faults
from shunt_trio.text import counted, printable
from shunt_trio.wire.rawjson import encode, view

T = TypeVar("T")

START_SECONDS, BUDGET_SECONDS = 0.2, 5  # how long a start waits for the store
GATHER_SECONDS = 0.3
RETRY_SECONDS = 2
LOCK_SECONDS = 0.25  # the wait for another process's write
LAST_TRIES = 3  # at shutdown, however little time is left
SHARED_SECONDS = 60  # between looks at what another gateway has written
FORGET_SECONDS = 3600
MAX_UNSAVED = 20_000  # rows, and keys of state

_PAUSES = "pauses"


class Saving:
    """Owns the ledger in memory, and keeps it and the store in step."""

    def __init__(
        self, config: Callable[[], Config], dispatcher: Callable[[], Dispatcher], pauses: Pauses
    ) -> None:
        """Begin with an empty ledger, until `run` has loaded the store.

        `config` and `dispatcher` return the ones in force, which a reload replaces. The
        dispatcher's state and keep-warm's `pauses` are saved along with the turns.
        """
        self.ledger = Ledger()
        self.private = PrivateDetails()
        self.problem: str | None = None  # why the store cannot be written
        self.notice: str | None = None  # that a damaged one was set aside
        # The ledger in memory may lack turns from before this time of `clock.now`.
        self.complete_since = -math.inf
        self._config = config
        self._dispatcher = dispatcher
        self._pauses = pauses

        self._path: Path | None = None
        self._store: Store | None = None
        self._lock = trio.Lock()  # held by the one task that is using the store
        self._replaced_at = -math.inf  # when the file was last renamed, deleted or set aside

        # What has yet to be written.
        self._rows: deque[LedgerRow] = deque(maxlen=MAX_UNSAVED)
        self._keys: dict[Key, None] = {}
        self._named: set[bytes] = set()
        self._saved_pauses: list[Pause] = []
        self._lost_turns = 0  # that will never be written, and that the log has yet to tell of
        self._has_work = trio.Event()

        # What decides when the ledger in memory is built again, and when old rows are deleted.
        self._since = time.time() - DAYS * 86_400
        self._zone = clock.zone()
        self._is_loaded = self._is_stale = False
        self._may_have_prices = True
        self._forgot_at = self._looked_at = 0.0
        self._stop_by: float | None = None

    @property
    def unsaved_turns(self) -> int:
        """How many turns are waiting to be written."""
        return sum(not row.subtotal.is_refresh for row in self._rows)

    def add(self, row: LedgerRow) -> None:
        """Save a turn or a refresh soon. Its private details are taken out of it at once."""
        row.split_bills(self._config())
        self.private.take_from(row)
        self._queue(row)
        self.named(row.session)

    def named(self, session: bytes) -> None:
        """Save a session's names soon."""
        if session and len(self._named) < MAX_UNSAVED:
            self._named.add(session)
        self._has_work.set()

    def changed(self, *keys: Key | None) -> None:
        """Save routing's state under these keys soon."""
        if len(self._keys) < MAX_UNSAVED:
            self._keys |= dict.fromkeys(filter(None, keys))
        self._has_work.set()

    def reloaded(self) -> None:
        """Look soon whether the new config has a price for turns that had none."""
        self._may_have_prices = True
        self._has_work.set()

    def stopping(self, seconds: float) -> None:
        """Note that the gateway has begun to stop, and has this long to save what is left."""
        self._stop_by = trio.current_time() + seconds

    async def read(self, work: Callable[[Store], T]) -> T:
        """Return what `work` reads from the store, after saving all that can be saved.

        `work` runs in a thread. Raises one of `TROUBLE` if the store cannot be read.
        """
        async with self._lock:
            with suppress(*TROUBLE):  # `run` meets the same trouble, and reports it
                await self._write()
            return await self._read(work)

    async def run(self, path: Path | None, task_status: trio.TaskStatus[None]) -> None:
        """Load the store, and then keep it up to date. When cancelled, save all that is left."""
        self._path = path
        self.complete_since = math.inf
        try:
            async with trio.open_nursery() as nursery:
                loaded = trio.Event()
                nursery.start_soon(self._load_first, loaded)
                # A budget needs the sums. Otherwise turns may begin, and are added to them later.
                has_budget = self._config().file.budget != Budget()
                with trio.move_on_after(BUDGET_SECONDS if has_budget else START_SECONDS):
                    await loaded.wait()
                task_status.started()
            while True:
                self._has_work, gathering_since = trio.Event(), trio.current_time()
                if await self._attempt(self._catch_up):
                    await trio.sleep(RETRY_SECONDS)
                    continue
                if not self._has_work.is_set():
                    await self._has_work.wait()
                    gathering_since = trio.current_time()
                await trio.sleep_until(gathering_since + GATHER_SECONDS)
        finally:
            with trio.CancelScope(shield=True):
                await self._save_the_rest()

    async def _load_first(self, done: trio.Event) -> None:
        """Load the store at the start, and set `done` whether or not that worked."""
        error = await self._attempt(self._load)
        if error and is_damage(error):
            await self._attempt(self._load)  # the damaged file has now been set aside
        done.set()

    async def _save_the_rest(self) -> None:
        """Write what is left. A lock may end at any moment, so it is waited out if time allows."""
        stop_by = self._stop_by or trio.current_time()
        tries = 0
        while error := await self._attempt(self._write):
            tries += 1
            may_wait = is_lock(error) and trio.current_time() < stop_by
            if tries >= LAST_TRIES and not may_wait:
                break
            await trio.sleep(LOCK_SECONDS if may_wait else 0)
        self._lost_turns += self.unsaved_turns
        self._report_lost_turns()
        async with self._lock:
            await trio.to_thread.run_sync(self._close)

    async def _attempt(self, work: Callable[[], Awaitable[None]]) -> Exception | None:
        """Do `work` with the store. If it fails, report that and return the error."""
        async with self._lock:
            try:
                await work()
            except Exception as error:
                self._fail(error)
                return error
        if self.problem:
            log.info("the ledger is being saved again")
        self.problem = None
        self._report_lost_turns()
        return None

    def _fail(self, error: Exception) -> None:
        """Report an error of the store. A damaged file is set aside, so that a new one is begun."""
        is_fault = not isinstance(error, TROUBLE)
        why = faults.FAULT.message if is_fault else getattr(error, "strerror", None) or str(error)
        with suppress(OSError):
            aside = self._store.set_aside() if is_damage(error) and self._store else None
            if aside:
                self.notice = printable(f"a damaged ledger ({why}) was moved to {aside}", 1000)
                log.warning("%s", self.notice)
                self._replaced_at = clock.now()
                self._close()
                return
        if not is_lock(error):
            self._close()
        problem = printable(f"cannot use {self._path}: {why}; the ledger is in memory only", 1000)
        if problem != self.problem:
            log.warning("%s", problem)
            if is_fault:
                faults.log_fault(error)
        self.problem = problem

    def _report_lost_turns(self) -> None:
        """Log how many turns could not be written and were lost since the last report, if any."""
        if self._lost_turns:
            lost = counted(self._lost_turns, "turn")
            log.warning("the ledger has lost %s that could not be written to %s", lost, self._path)
        self._lost_turns = 0

    def _close(self) -> None:
        """Close the store's file and ignore any errors. A store in memory stays open."""
        if self._store and self._path:  # one in memory would be lost
            if not self._store.is_in_place:
                with suppress(*TROUBLE):
                    self._store.empty_the_log()
            with suppress(*TROUBLE):
                self._store.close()
            self._store = None

    async def _in_store(self, work: Callable[[Store], T]) -> T:
        """Run `work` in a thread, on a store that is ready for writing.

        A thread is never abandoned, or what it was writing could be written twice.
        """
        now = clock.now()

        def in_thread() -> T:
            if self._store and not self._store.is_in_place:
                self._replaced_at = now
                self._close()
            if self._store is None:
                self._store = Store(self._path, LOCK_SECONDS)
            self._store.prepare()
            return work(self._store)

        return await trio.to_thread.run_sync(in_thread)

    async def _read(self, work: Callable[[Store], T]) -> T:
        """Run `work`, which only reads, even on a store that is locked or cannot be written."""
        try:
            return await self._in_store(work)
        except TROUBLE as error:
            if self._path is None or is_damage(error) or not self._path.exists():
                raise
        self._close()
        self._is_stale = True  # another process may write while we have no connection to see it
        return await trio.to_thread.run_sync(Store.read, self._path, 0, work)

    async def _catch_up(self) -> None:
        """Write what has gathered, and do the store's chores."""
        if not self._is_loaded:
            await self._load()
        await self._write()
        now = clock.now()
        if self._may_have_prices:
            await self._price_old_turns()
        if now - self._looked_at > SHARED_SECONDS:
            self._looked_at = now
            self._is_stale |= await self._in_store(Store.has_other_writer)
        since, zone = time.time() - DAYS * 86_400, clock.zone()
        if since < self._since - 86_400:  # the date was ahead at the start
            self._since, self._is_stale = since, True
        if zone != self._zone:  # days now begin at other moments
            self._zone, self._is_stale = zone, True
        if self._is_stale:
            self._adopt(await self._in_store(lambda store: store.load(self._since)))
            self._is_stale = False
        if now - self._forgot_at > (FORGET_SECONDS if self._path else RETRY_SECONDS):
            self._forgot_at = now
            await self._tidy()

    async def _tidy(self) -> None:
        """Delete what is too old, and sum up finished days. New turns are saved in between."""
        while await self._in_store(Store.forget_some):
            await self._write()
        since: float | None = 0.0
        while since is not None:
            since = await self._in_store(partial(sum_some_days, config=self._config(), since=since))
            await self._write()

    async def _price_old_turns(self) -> None:
        """Price the stored turns that lacked a price, as far as the present config has one.

        The work is done in batches, and new turns are written between them.
        """
        config = self._config()
        while await self._in_store(lambda store: store.price_some(config)):
            self._is_stale = True
            await self._write()
        self._may_have_prices = config is not self._config()
        # Another process may have priced them first.
        entries = map(config.catalog_entry, self.ledger.unpriced)
        self._is_stale |= any(entry and entry.is_priced for entry in entries)

    async def _load(self) -> None:
        """Restore routing's state, keep-warm's pauses and the ledger from the store."""
        rows = await self._read(lambda store: store.load_state(time.time()))
        dispatcher = self._dispatcher()
        saved.restore(dispatcher.state, self._config(), dispatcher.note_texts, rows)
        for row in rows:
            pauses = view(row.value or b"", Pauses) if row.table == _PAUSES else None
            if pauses:
                self._pauses.past = self._saved_pauses = pauses.past
        ledger, may_lack_turns = await self._read(
            lambda store: (store.load(self._since), store.may_lack_turns)
        )
        self._adopt(ledger)
        if may_lack_turns:
            self.complete_since = math.inf
        self._is_loaded, self._looked_at = True, clock.now()

    def _adopt(self, ledger: Ledger) -> None:
        """Put `ledger` in place of the one in memory, with what only that one knows."""
        for key, old in self.ledger.sessions.items():
            if key in ledger.sessions or key in self._named or not old.totals.turns:
                new = ledger.session(key)
                new.title, new.names = old.title, old.names if old.names.project else new.names
                new.names.name = new.names.name or old.names.name
                new.ended_at = old.ended_at
        for row in self._rows:
            ledger.add(row)
        self.ledger = ledger
        self.complete_since = self._replaced_at

    def _queue(self, row: LedgerRow) -> None:
        """Add a row to those that wait to be written. If too many wait, the oldest is lost."""
        if len(self._rows) == self._rows.maxlen:
            self._lost_turns += not self._rows[0].subtotal.is_refresh
        self._rows.append(row)

    async def _write(self) -> None:
        """Write all that has gathered. If the store is in trouble, it is kept for the next try."""
        rows, keys, named = list(self._rows), self._keys, self._named
        self._keys, self._named = {}, set()
        state, pauses = list(saved.dump(self._dispatcher().state, keys)), self._pauses.past
        if pauses != self._saved_pauses:
            state.append(SavedEntry(_PAUSES, Key("", b""), encode(self._pauses)))
        if not (rows or state or named):
            return
        sessions = self.ledger.sessions
        names = {key: replace(sessions[key].names) for key in named if key in sessions}
        batch = Batch(rows, names, state if self._path else [])

        def write(store: Store) -> None:
            store.write(batch, time.time())
            store.checkpoint()

        self._rows.clear()
        try:
            await self._in_store(write)
        except (*TROUBLE, trio.Cancelled):
            rows += self._rows
            self._rows.clear()
            for row in rows:
                self._queue(row)
            self._keys, self._named = keys | self._keys, named | self._named
            raise
        except Exception:  # a batch that causes a fault would do so for ever
            self._lost_turns += sum(not row.subtotal.is_refresh for row in rows)
            raise
        self._saved_pauses = pauses
