"""The ledger on disk: one SQLite file, which several processes may share.

Everything here blocks, and raises `sqlite3.Error` or `OSError`. `server/saving.py` keeps it off the
event loop, and decides what a failure means.

A turn is a row of `turns`, with the amounts that are summed in columns of their own, and each call
that it was billed for is a row of `bills`. Dollars are fixed when a row is written. Only a row that
had no price is priced later.
"""

import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from shunt_trio.config.folders import state_folder
from shunt_trio.config.resolved import Config
from shunt_trio.cost.prices import Payer
from shunt_trio.ledger.rows import Bill, Entry, Figures, Names, Purpose, Row
from shunt_trio.ledger.sessions import MAX_SESSIONS, MAX_UNPRICED, Ledger, show
from shunt_trio.routing.base import Key, Outcome, Tier
from shunt_trio.routing.state.saved import Saved
from shunt_trio.text import short_id
from shunt_trio.wire.rawjson import encode, view
from shunt_trio.wire.usage import Usage

FORMAT = 1
# Only days that have a turn are counted, so a date that is set far ahead erases nothing.
KEPT_DAYS = 400
STATE_DAYS = 8  # longer than anything in it lasts
TURNS_IN_MEMORY = 20_000  # for a store that has no file
TURNS_LOADED = 3000  # for timelines
STATES_LOADED = 3000
BATCH = 500  # rows that are priced or deleted in one go

_DAY = 86_400

_SCHEMA = """
CREATE TABLE turns (
    id INTEGER PRIMARY KEY, at REAL NOT NULL, day INTEGER NOT NULL, session BLOB NOT NULL,
    cost REAL, baseline REAL, paid REAL, subscription REAL, budgeted REAL, spared REAL,
    tier TEXT, judge TEXT, bookmark_hit INTEGER, is_refresh INTEGER,
    is_estimate INTEGER, is_main INTEGER, model TEXT, entry TEXT
);
CREATE INDEX turns_by_time ON turns (at);
CREATE TABLE bills (
    turn INTEGER NOT NULL, n INTEGER NOT NULL, at REAL NOT NULL, dollars REAL,
    purpose TEXT, model TEXT, upstream TEXT, account TEXT, payer TEXT,
    input INTEGER, output INTEGER, cache_read INTEGER, cache_creation INTEGER,
    cache_creation_1h INTEGER, searches INTEGER, is_fast INTEGER, is_in_us INTEGER,
    is_estimate INTEGER,
    PRIMARY KEY (turn, n)
) WITHOUT ROWID;
CREATE INDEX unpriced_bills ON bills (model) WHERE dollars IS NULL;
CREATE TABLE sessions (
    session BLOB PRIMARY KEY, at REAL NOT NULL, name TEXT, project TEXT, folder BLOB
) WITHOUT ROWID;
CREATE TABLE state (
    name TEXT, model TEXT, session BLOB, agent BLOB, at REAL NOT NULL, value TEXT,
    PRIMARY KEY (name, model, session, agent)
)
"""
_SUMS = """
SELECT day, session, MAX(id), MAX(IIF(is_main, id, NULL)),
    SUM(cost), SUM(baseline), TOTAL(paid), TOTAL(subscription), TOTAL(budgeted), TOTAL(spared),
    tier, judge, bookmark_hit, is_refresh, COUNT(*)
FROM turns WHERE at >= ?
GROUP BY day, session, tier, judge, bookmark_hit, is_refresh, cost IS NULL, baseline IS NULL
"""
_USE_OF_TURNS = """
SELECT {key}, SUM(NOT is_refresh), TOTAL(paid), TOTAL(subscription), SUM(cost IS NULL),
    TOTAL(IIF(is_refresh, cost, 0)), TOTAL(spared), SUM(is_estimate)
FROM turns WHERE {at} >= ? GROUP BY {key}
"""
_USE_OF_MODELS = """
SELECT model, SUM(purpose = 'answer'),
    TOTAL(IIF(payer IN ('subscription', 'nobody'), 0, dollars)),
    TOTAL(IIF(payer = 'subscription', dollars, 0)),
    COUNT(DISTINCT IIF(dollars IS NULL, turn, NULL)),
    TOTAL(IIF(purpose = 'refresh', dollars, 0)), NULL,
    COUNT(DISTINCT IIF(is_estimate, turn, NULL))
FROM bills WHERE at >= ? AND purpose != 'baseline' GROUP BY model
"""

Grouping = Literal["day", "project", "model", "session"]


class NewerFormat(sqlite3.Error):
    pass


class Damaged(sqlite3.DatabaseError):
    pass


class Use(Struct):
    key: str
    turns: int = 0
    paid: float = 0.0
    subscription: float = 0.0
    unpriced_turns: int = 0
    refresh_cost: float = 0.0
    refresh_spared: float = 0.0
    estimated_turns: int = 0

    def add(self, amounts: Sequence[Any]) -> None:
        for name, amount in zip(self.__struct_fields__[1:], amounts, strict=True):
            setattr(self, name, getattr(self, name) + (amount or 0))


class Batch(NamedTuple):
    rows: list[Row]
    names: dict[bytes, Names]
    state: list[Saved]


def default_path(environ: Mapping[str, str]) -> Path:
    return state_folder(environ) / "ledger.sqlite"


def is_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, Damaged) or code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Store:
    """Without a path it is in memory. Use it from one thread at a time."""

    def __init__(self, path: Path | None, patience: float) -> None:
        """`patience` is how many seconds to wait for another process's lock."""
        self._path, self._inode = path, 0
        if path:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Not a second descriptor on a file that is there: to close one drops SQLite's locks.
            with suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            self._inode = path.stat().st_ino
        self._db = sqlite3.connect(
            path or ":memory:", patience, isolation_level=None, check_same_thread=False
        )
        self._seen_version = 0

    def prepare(self) -> None:
        """Check the format before anything is written, and make the tables of a new file."""
        if (found := self._format()) > FORMAT:
            raise NewerFormat(f"it has format {found}, and this version of shunt reads {FORMAT}")
        if found == 0 and self._one("SELECT COUNT(*) FROM sqlite_master") and not self._format():
            raise Damaged("it is not a ledger")
        if found == 0:
            self._db.execute("PRAGMA journal_mode = WAL")
            with self._writing():
                if self._format() == 0:  # another process may have been quicker
                    for statement in _SCHEMA.split(";"):
                        self._db.execute(statement)
                    self._db.execute(f"PRAGMA user_version = {FORMAT}")
        # With a write-ahead log this outlives a kill, and only a power cut loses the last writes.
        self._db.execute("PRAGMA synchronous = NORMAL")
        self._seen_version = self._one("PRAGMA data_version")

    @property
    def is_in_place(self) -> bool:
        """False once the file has been moved or deleted."""
        with suppress(OSError):
            return self._path is None or self._path.stat().st_ino == self._inode
        return False

    @property
    def has_other_writer(self) -> bool:
        """Whether another process has written since the last `load`."""
        return bool(self._one("PRAGMA data_version") != self._seen_version)

    def set_aside(self) -> Path | None:
        """Give a damaged file another name, unless another process has done so."""
        if self._path is None or not self.is_in_place:
            return None
        aside = self._path.with_name(f"{self._path.name}.damaged-{time.time_ns()}")
        for suffix in ("-wal", "-shm", ""):
            with suppress(FileNotFoundError):
                Path(f"{self._path}{suffix}").rename(f"{aside}{suffix}")
        return aside

    def close(self) -> None:
        self._db.close()

    def write(self, batch: Batch, now: float) -> None:
        """All of it or none. `now` is the Unix time."""
        db = self._db
        with self._writing():
            for row in batch.rows:
                f, entry = row.figures, row.entry
                turn = db.execute(
                    f"INSERT INTO turns VALUES (NULL{', ?' * 17})",
                    (
                        *(entry.at, row.day, row.session, *_amounts(f), f.spared),
                        *(f.tier, f.judge, f.bookmark_hit, f.is_refresh, entry.estimated),
                        *(row.is_main, row.model, encode(entry).decode()),
                    ),
                ).lastrowid
                # A baseline's tokens are needed only until it has a price.
                kept = [b for b in row.bills if b.purpose != Purpose.BASELINE or f.baseline is None]
                db.executemany(
                    f"INSERT INTO bills VALUES (?{', ?' * 17})",
                    [(turn, n, entry.at, *_columns(bill)) for n, bill in enumerate(kept)],
                )
            db.executemany(
                """INSERT INTO sessions VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
                at = excluded.at, name = MAX(name, excluded.name),
                project = IIF(excluded.project = '', project, excluded.project),
                folder = IIF(excluded.project = '', folder, excluded.folder)""",
                [(key, time.time(), n.name, n.project, n.folder) for key, n in batch.names.items()],
            )
            db.executemany(
                "REPLACE INTO state VALUES (?, ?, ?, ?, ?, ?)",
                [(name, *key, now, value.decode()) for name, key, value in batch.state if value],
            )
            db.executemany(
                "DELETE FROM state WHERE (name, model, session, agent) = (?, ?, ?, ?)",
                [(name, *key) for name, key, value in batch.state if value is None],
            )

    def load(self, since: float) -> Ledger:
        """The sums from Unix time `since` on, and the latest sessions."""
        ledger, db = Ledger(), self._db
        with self._reading():
            self._seen_version = self._one("PRAGMA data_version")
            groups = db.execute(_SUMS, (since,)).fetchall()
            query = "SELECT session, name, project, folder FROM sessions WHERE at >= ?"
            names = {key: row for key, *row in db.execute(query, (since,))}
            last = {key: id for _, key, id, *_ in sorted(groups, key=lambda g: g[2]) if key}
            for key in sorted(last, key=last.__getitem__)[-MAX_SESSIONS:]:
                name, project, folder = names.get(key, ("", "", b""))
                ledger.session(key).names = Names(name=name, project=project, folder=folder)
            latest: dict[bytes, int] = {}
            for day, key, _, main, *columns in groups:
                session = ledger.sessions.get(key)
                ledger.count(_figures(columns), day, names.get(key, ("", ""))[1], session)
                if session and main:
                    latest[key] = max(latest.get(key, 0), main)
            rows = self._latest_rows(since, list(latest.values()))
            ledger.unpriced = set(self._unpriced_models(since)[:MAX_UNPRICED])
        for number, row in enumerate(rows, ledger.totals.turns - len(rows) + 1):
            row.entry.n = number
            if row.session in ledger.sessions:
                show(ledger.sessions[row.session], row)
        return ledger

    def _latest_rows(self, since: float, wanted: list[int]) -> list[Row]:
        found = self._db.execute(
            """SELECT session, model, is_main, entry, cost, baseline FROM turns
            WHERE id IN (SELECT value FROM json_each(?1)) OR id IN (
                SELECT id FROM turns WHERE +at >= ?2 AND NOT is_refresh ORDER BY id DESC LIMIT ?3
            ) ORDER BY id""",
            (encode(wanted).decode(), since, TURNS_LOADED),
        )
        rows = []
        for session, model, is_main, text, cost, baseline in found:
            if entry := view(text.encode(), Entry):
                entry.cost, entry.baseline = cost, baseline
                rows.append(Row(session, model, bool(is_main), entry, Figures()))
        return rows

    def load_state(self, now: float) -> list[Saved]:
        """Oldest first. A row from the future was written by a clock that has been set back."""
        found = self._db.execute(
            """SELECT name, model, session, agent, value FROM state WHERE at <= ?
            ORDER BY name IN ('pins', 'conversations', 'notes', 'plan_mode'), at DESC LIMIT ?""",
            (now + 60, STATES_LOADED),
        )
        return [Saved(name, Key(*key), value.encode()) for name, *key, value in found][::-1]

    def price_some(self, config: Config) -> bool:
        """Price a batch of the rows that had no price and now do. False if there were none."""
        entries = {model: config.catalog_entry(model) for model in self._unpriced_models(0)}
        model = next((name for name, entry in entries.items() if entry and entry.is_priced), None)
        if model is None:
            return False
        db = self._db
        with self._writing():
            query = "SELECT DISTINCT turn FROM bills WHERE dollars IS NULL AND model = ? LIMIT ?"
            for (turn,) in db.execute(query, (model, BATCH)).fetchall():
                found = db.execute("SELECT * FROM bills WHERE turn = ?", (turn,)).fetchall()
                bills = {row[1]: _bill(row[3:]).priced(config) for row in found}
                figures = Figures(
                    baseline=self._one("SELECT baseline FROM turns WHERE id = ?", turn)
                )
                figures.take_amounts(list(bills.values()))
                db.executemany(
                    "UPDATE bills SET dollars = ? WHERE turn = ? AND n = ?",
                    [(bill.dollars, turn, n) for n, bill in bills.items()],
                )
                db.execute(
                    """UPDATE turns SET (cost, baseline, paid, subscription, budgeted)
                    = (?, ?, ?, ?, ?) WHERE id = ?""",
                    (*_amounts(figures), turn),
                )
        return True

    def forget_some(self) -> bool:
        """Delete a batch of what is too old. False if there was none."""
        db = self._db
        query = "SELECT id FROM turns WHERE at < ? LIMIT ?"
        old = db.execute(query, (self._days_back(KEPT_DAYS), BATCH)).fetchall()
        if self._path is None:
            query = "SELECT id FROM turns WHERE id <= (SELECT MAX(id) FROM turns) - ? LIMIT ?"
            old += db.execute(query, (TURNS_IN_MEMORY, BATCH)).fetchall()
        with self._writing():
            db.executemany("DELETE FROM bills WHERE turn = ?", old)
            db.executemany("DELETE FROM turns WHERE id = ?", old)
            if not old:
                oldest = self._one("SELECT MIN(at) FROM turns") or time.time()
                db.execute("DELETE FROM sessions WHERE at < ?", (oldest - STATE_DAYS * _DAY,))
                db.execute("DELETE FROM state WHERE at < ?", (self._days_back(STATE_DAYS),))
        return bool(old)

    def _days_back(self, days: int) -> float:
        """When the last `days` days with a turn began, today aside. 0 if there are fewer."""
        start = time.time() // _DAY * _DAY
        for _ in range(days):
            latest = self._one("SELECT MAX(at) FROM turns WHERE at < ?", start)
            if latest is None:
                return 0
            start = latest // _DAY * _DAY
        return start

    def use(self, since: float, by: Grouping) -> list[Use]:
        db, rows = self._db, dict[str, Use]()
        with self._reading():
            # To read most of the table in its own order is quicker than through the index.
            at = "at" if since > time.time() - KEPT_DAYS * _DAY / 8 else "+at"
            query = _USE_OF_TURNS.format(key="day" if by == "day" else "session", at=at)
            groups = db.execute(_USE_OF_MODELS if by == "model" else query, (since,)).fetchall()
            query = "SELECT session, name, project FROM sessions"
            names = {key: row for key, *row in db.execute(query)}
        for key, *amounts in groups:
            name, project = names.get(key, ("", ""))
            if by == "day":
                label = date.fromordinal(key).isoformat()
            elif by == "session":
                label = f"{project} {name or short_id(key)}".strip()
            else:
                label = key if by == "model" else project
            rows.setdefault(label, Use(label)).add(amounts)
        order = (
            (lambda use: use.key) if by == "day" else (lambda use: (-use.paid, -use.subscription))
        )
        return sorted(rows.values(), key=order)

    def _unpriced_models(self, since: float) -> list[str]:
        """One step through the index for each model, however many rows it has."""
        query = "SELECT MIN(model) FROM bills WHERE dollars IS NULL AND model > ?"
        models = [self._one("SELECT MIN(model) FROM bills WHERE dollars IS NULL")]
        while models[-1] is not None:
            models.append(self._one(query, models[-1]))
        query = "SELECT at FROM bills WHERE dollars IS NULL AND model = ? ORDER BY turn DESC"
        return [model for model in models[:-1] if self._one(query, model) >= since]

    def _format(self) -> int:
        return int(self._one("PRAGMA user_version"))

    def _one(self, query: str, *values: object) -> Any:
        return self._db.execute(query, values).fetchone()[0]

    def _reading(self) -> AbstractContextManager[None]:
        return self._transaction("BEGIN")

    def _writing(self) -> AbstractContextManager[None]:
        return self._transaction("BEGIN IMMEDIATE")

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[None]:
        self._db.execute(begin)
        with self._db:  # it commits, or rolls back
            yield


def _amounts(figures: Figures) -> tuple[object, ...]:
    return figures.cost, figures.baseline, figures.paid, figures.subscription, figures.budgeted


def _figures(columns: Sequence[Any]) -> Figures:
    *amounts, tier, judge, hit, is_refresh, count = columns
    figures = Figures(*amounts)
    figures.tier, figures.judge = tier and Tier(tier), judge and Outcome(judge)
    figures.bookmark_hit = None if hit is None else bool(hit)
    figures.is_refresh, figures.count = bool(is_refresh), count
    return figures


def _columns(bill: Bill) -> tuple[object, ...]:
    used = astuple(bill.usage)[:-1]  # its passes have bills of their own
    return bill.dollars, bill.purpose, bill.model, bill.upstream, bill.account, bill.payer, *used


def _bill(columns: Sequence[Any]) -> Bill:
    dollars, purpose, model, upstream, account, payer, *used = columns
    return Bill(Purpose(purpose), model, upstream, account, Payer(payer), Usage(*used), dollars)
