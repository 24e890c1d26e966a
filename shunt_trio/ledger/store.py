"""Writes turns to the ledger's file, loads the latest of them back, and deletes old ones.

`formats.py` describes the tables. Dollars are fixed when a turn is written. Only a turn that had no
price is priced later.
"""

import sqlite3
import time
from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict

from shunt_trio.config.folders import state_folder
from shunt_trio.config.resolved import Config
from shunt_trio.cost.prices import Payer
from shunt_trio.ledger.database import Database
from shunt_trio.ledger.limit_use import Meter
from shunt_trio.ledger.rows import CallBill, LedgerRow, Names, Purpose, Subtotal, TimelineEntry
from shunt_trio.ledger.sessions import MAX_SESSIONS, MAX_UNPRICED, Ledger, show
from shunt_trio.routing.base import Key, Outcome, Tier
from shunt_trio.routing.state.saved import SavedEntry
from shunt_trio.text import midnight
from shunt_trio.wire.rawjson import encode, view
from shunt_trio.wire.usage import Usage

# Only days that have a turn are counted, so a date that is set far ahead erases nothing.
KEPT_DAYS = 400
STATE_DAYS = 8  # longer than anything in it lasts
TURNS_IN_MEMORY = 20_000  # for a store that has no file
TURNS_LOADED = 3000  # for timelines
STATES_LOADED = 3000
BATCH = 500  # rows that are priced or deleted in one go

_DAY = 86_400

# The fields of `Usage` that have a column of the same name in `bills`.
_USAGE_COLUMNS = (
    "input output cache_read cache_creation cache_creation_1h searches is_fast is_in_us is_estimate"
).split()

_SUMS = """
SELECT session, MAX(IIF(is_main, id, NULL)) AS last_main, MAX(id) AS last, COUNT(*) AS count,
    SUM(cost) AS cost, SUM(baseline) AS baseline, TOTAL(paid) AS paid,
    TOTAL(subscription) AS subscription, TOTAL(budgeted) AS budgeted, TOTAL(spared) AS spared,
    tier, judge, bookmark_hit, is_refresh
FROM turns WHERE at >= ? AND at < ?
GROUP BY +session, tier, judge, bookmark_hit, is_refresh, cost IS NULL, baseline IS NULL
"""


class Batch(NamedTuple):
    """All that is written in one transaction."""

    rows: list[LedgerRow]
    names: dict[bytes, Names]
    state: list[SavedEntry]


class LocalDay(NamedTuple):
    """A calendar day, and the Unix times between which its turns are wanted."""

    day: date
    start: float
    end: float


def default_path(environ: Mapping[str, str]) -> Path:
    """Return where the ledger's file belongs."""
    return state_folder(environ) / "ledger.sqlite"


class Store(Database):
    """The ledger's file, in terms of turns, sessions and saved state."""

    _seen_version: int | None = None  # SQLite's `data_version` when this process last caught up

    def has_other_writer(self) -> bool:
        """Return whether another process has written since the last `load` or the last call."""
        seen, self._seen_version = self._seen_version, self.one("PRAGMA data_version")
        return seen not in (None, self._seen_version)

    def write(self, batch: Batch, now: float) -> None:
        """Write all of `batch`, or none of it. `now` is the Unix time."""
        with self.writing():
            for row in batch.rows:
                self._write_turn(row)
                self._write_limit_use(row)
            self.execute_many(
                """INSERT INTO sessions VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
                at = excluded.at, name = IIF(excluded.name = '', name, excluded.name),
                project = IIF(excluded.project = '', project, excluded.project),
                folder = IIF(excluded.project = '', folder, excluded.folder)""",
                [(key, now, n.name, n.project, n.folder) for key, n in batch.names.items()],
            )
            self.execute_many(
                "REPLACE INTO state VALUES (?, ?, ?, ?, ?, ?)",
                [(s.table, *s.key, now, s.value.decode()) for s in batch.state if s.value],
            )
            self.execute_many(
                "DELETE FROM state WHERE (name, model, session, agent) = (?, ?, ?, ?)",
                [(s.table, *s.key) for s in batch.state if s.value is None],
            )

    def _write_turn(self, row: LedgerRow) -> None:
        """Insert one turn into `turns`, its bills into `bills`, and their parts into `parts`."""
        subtotal, entry = row.subtotal, row.entry
        columns = {
            "at": entry.at,
            "day": row.day,
            "session": row.session,
            **_amounts(subtotal),
            "spared": subtotal.spared,
            "tier": subtotal.tier,
            "judge": subtotal.judge,
            "bookmark_hit": subtotal.bookmark_hit,
            "is_refresh": subtotal.is_refresh,
            "is_estimate": entry.estimated,
            "is_main": row.is_main,
            "model": row.model,
            "entry": encode(entry).decode(),
        }
        turn = self.insert("turns", columns)
        # A baseline's tokens are needed only until it has a price.
        kept = [b for b in row.bills if b.purpose != Purpose.BASELINE or subtotal.baseline is None]
        is_priced = subtotal.cost is not None
        for n, bill in enumerate(kept):
            shared = {"turn": turn, "n": n, "at": entry.at, "payer": bill.payer}
            self.insert("bills", shared | _bill_columns(bill))
            if bill.parts is not None:
                miss = entry.miss if bill.purpose is Purpose.ANSWER else None
                more = {
                    "cause": miss and miss.cause,
                    "prompt": bill.usage.prompt,
                    "completes_turn": is_priced and n == 0,
                }
                self.insert("parts", shared | asdict(bill.parts) | more)

    def _write_limit_use(self, row: LedgerRow) -> None:
        """Move on the meter of each window that a turn reported, and note whose any rise was."""
        at = row.entry.at
        for reading in row.readings:
            key = reading.account, reading.name
            query = "SELECT MAX(meter) FROM meters WHERE (account, name) = (?, ?)"
            meter = view((self.one(query, *key) or "").encode(), Meter)
            if meter is None:
                meter = Meter.starting_at(reading, at)
            else:
                shares = meter.count(reading, row.session, row.subtotal.subscription, at)
                self.execute_many(
                    "INSERT INTO limit_use VALUES (?, ?, ?, ?)",
                    [(at, share.session, reading.name, share.fraction) for share in shares],
                )
            text = encode(meter).decode()
            self.execute("REPLACE INTO meters VALUES (?, ?, ?, ?)", *key, at, text)

    def days_since(self, since: float) -> Iterator[LocalDay]:
        """Yield each day from Unix time `since` on that has a turn, in the present time zone."""
        query = "SELECT MIN(at) FROM turns WHERE at >= ?"
        start = self.one(query, since)
        while start is not None:
            day = date.fromtimestamp(start)
            # Where clocks go back across midnight, the next day may have begun once already.
            end = max(midnight(day + timedelta(1)), start + 1)
            yield LocalDay(day, start, end)
            start = self.one(query, end)

    def names(self) -> dict[bytes, Names]:
        """Return the names of every session, with the least recently active first."""
        rows = self.execute("SELECT session, name, project, folder FROM sessions ORDER BY at")
        return {key: Names(name=n, project=p, folder=f) for key, n, p, f in rows}

    def load(self, since: float) -> Ledger:
        """Return the sums from Unix time `since` on, with the latest sessions' timelines."""
        ledger = Ledger()
        with self.reading():
            self._seen_version = self.one("PRAGMA data_version")
            groups = [
                (day.toordinal(), sums)
                for day, start, end in self.days_since(since)
                for sums in self.named_rows(_SUMS, start, end)
            ]
            groups.sort(key=lambda group: group[1]["last"])
            names = self.names()
            last = {sums["session"]: sums["last"] for _, sums in groups if sums["session"]}
            for key in sorted(last, key=last.__getitem__)[-MAX_SESSIONS:]:
                ledger.session(key).names = names.get(key, Names())
            last_main: dict[bytes, int] = {}
            for day, sums in groups:
                key = sums["session"]
                session = ledger.sessions.get(key)
                ledger.count(_subtotal(sums), day, key, names.get(key, Names()).project)
                if session and sums["last_main"]:
                    last_main[key] = max(last_main.get(key, 0), sums["last_main"])
            rows = self._latest_rows(since, list(last_main.values()))
            ledger.unpriced = set(self._unpriced_models(since)[:MAX_UNPRICED])
        for number, row in enumerate(rows, ledger.totals.turns - len(rows) + 1):
            row.entry.n = number
            if row.session in ledger.sessions:
                show(ledger.sessions[row.session], row)
        return ledger

    def _latest_rows(self, since: float, wanted: list[int]) -> list[LedgerRow]:
        """Read the latest turns from the time `since` on, and those whose ids are `wanted`.

        They come oldest first. The latest are at most `TURNS_LOADED`, and include no cache refresh.
        """
        found = self.execute(
            """SELECT session, model, is_main, entry, cost, baseline FROM turns
            WHERE id IN (SELECT value FROM json_each(?1)) OR id IN (
                SELECT id FROM turns WHERE +at >= ?2 AND NOT is_refresh ORDER BY id DESC LIMIT ?3
            ) ORDER BY id""",
            *(encode(wanted).decode(), since, TURNS_LOADED),
        )
        rows = []
        for session, model, is_main, text, cost, baseline in found:
            if entry := view(text.encode(), TimelineEntry):
                entry.cost, entry.baseline = cost, baseline
                rows.append(LedgerRow(session, model, bool(is_main), entry, Subtotal()))
        return rows

    def load_state(self, now: float) -> list[SavedEntry]:
        """Return routing's saved state, oldest first. `now` is the Unix time.

        A row from the future was written before the clock was set back. It counts as written now.
        """
        with self.reading():
            found = self.execute(
                """SELECT name, model, session, agent, value, at FROM state
                ORDER BY name IN ('pins', 'conversations', 'notes', 'plan_mode', 'folders'), at DESC
                LIMIT ?""",
                STATES_LOADED,
            ).fetchall()
        return [
            SavedEntry(table, Key(*key), value.encode(), clock_was_ahead=max(at - now, 0))
            for table, *key, value, at in reversed(found)
        ]

    def price_all(self, config: Config) -> None:
        """Price all the turns that had no price and now do. This works in every format."""
        with self.reading():
            has_work = bool(self._unpriced_models(0))
        while has_work:
            has_work = self.price_some(config)

    def price_some(self, config: Config) -> bool:
        """Price a batch of the turns that had no price and now do. False if there were none."""
        entries = {model: config.catalog_entry(model) for model in self._unpriced_models(0)}
        model = next((name for name, entry in entries.items() if entry and entry.is_priced), None)
        if model is None:
            return False
        with self.writing():
            query = "SELECT DISTINCT turn FROM bills WHERE dollars IS NULL AND model = ? LIMIT ?"
            for (turn,) in self.execute(query, model, BATCH).fetchall():
                self._price_turn(turn, config)
        return True

    def _price_turn(self, turn: int, config: Config) -> None:
        """Price the bills of the stored turn with the id `turn`, and update its amounts.

        The stored sums of its day are deleted, since they are now out of date.
        """
        found = self.named_rows("SELECT * FROM bills WHERE turn = ?", turn)
        bills = {row["n"]: _bill(row).priced(config) for row in found}
        subtotal = Subtotal(baseline=self.one("SELECT baseline FROM turns WHERE id = ?", turn))
        subtotal.take_amounts(list(bills.values()))
        self.execute_many(
            "UPDATE bills SET dollars = ? WHERE turn = ? AND n = ?",
            [(bill.dollars, turn, n) for n, bill in bills.items()],
        )
        self.execute("DELETE FROM day_sums WHERE start <= ?1 AND ?1 < end", found[0]["at"])
        amounts = _amounts(subtotal)
        assignments = ", ".join(f"{column} = ?" for column in amounts)
        self.execute(f"UPDATE turns SET {assignments} WHERE id = ?", *amounts.values(), turn)

    def forget_some(self) -> bool:
        """Delete a batch of what is too old. False if there was none."""
        query = "SELECT id FROM turns WHERE at < ? LIMIT ?"
        old = self.execute(query, self._days_back(KEPT_DAYS), BATCH).fetchall()
        if self.path is None:
            query = "SELECT id FROM turns WHERE id <= (SELECT MAX(id) FROM turns) - ? LIMIT ?"
            old += self.execute(query, TURNS_IN_MEMORY, BATCH).fetchall()
        with self.writing():
            self.execute_many("DELETE FROM bills WHERE turn = ?", old)
            self.execute_many("DELETE FROM parts WHERE turn = ?", old)
            self.execute_many("DELETE FROM turns WHERE id = ?", old)
            if not old:
                oldest = self.one("SELECT MIN(at) FROM turns") or time.time()
                self.execute("DELETE FROM limit_use WHERE at < ?", oldest)
                self.execute("DELETE FROM day_sums WHERE start < ?", oldest)
                self.execute("DELETE FROM sessions WHERE at < ?", oldest - STATE_DAYS * _DAY)
                for table in ("state", "meters"):
                    self.execute(f"DELETE FROM {table} WHERE at < ?", self._days_back(STATE_DAYS))
        return bool(old)

    def _days_back(self, days: int) -> float:
        """Return when the last `days` days with a turn began, today aside. 0 if there are fewer."""
        start = time.time() // _DAY * _DAY
        for _ in range(days):
            latest = self.one("SELECT MAX(at) FROM turns WHERE at < ?", start)
            if latest is None:
                return 0
            start = latest // _DAY * _DAY
        return start

    def _unpriced_models(self, since: float) -> list[str]:
        """Return the models that have been called since `since`, and have calls without a price.

        It takes one step through the index for each model, however many rows that model has.
        """
        query = "SELECT MIN(model) FROM bills WHERE dollars IS NULL AND model > ?"
        models = [self.one("SELECT MIN(model) FROM bills WHERE dollars IS NULL")]
        while models[-1] is not None:
            models.append(self.one(query, models[-1]))
        query = "SELECT at FROM bills WHERE dollars IS NULL AND model = ? ORDER BY turn DESC"
        return [model for model in models[:-1] if self.one(query, model) >= since]


def _amounts(subtotal: Subtotal) -> dict[str, object]:
    """Return the columns of `turns` that change when a turn is given a price."""
    return {
        "cost": subtotal.cost,
        "baseline": subtotal.baseline,
        "paid": subtotal.paid,
        "subscription": subtotal.subscription,
        "budgeted": subtotal.budgeted,
    }


def _subtotal(sums: sqlite3.Row) -> Subtotal:
    """Return the `Subtotal` of a group of turns, from the row in which a query added them up."""
    hit = sums["bookmark_hit"]
    return Subtotal(
        cost=sums["cost"],
        baseline=sums["baseline"],
        paid=sums["paid"],
        subscription=sums["subscription"],
        budgeted=sums["budgeted"],
        spared=sums["spared"],
        tier=sums["tier"] and Tier(sums["tier"]),
        judge=sums["judge"] and Outcome(sums["judge"]),
        bookmark_hit=None if hit is None else bool(hit),
        is_refresh=bool(sums["is_refresh"]),
        count=sums["count"],
    )


def _bill_columns(bill: CallBill) -> dict[str, object]:
    """Return a bill's price, purpose, backend and tokens as columns of the table `bills`."""
    return {
        "dollars": bill.dollars,
        "purpose": bill.purpose,
        "model": bill.model,
        "upstream": bill.upstream,
        "account": bill.account,
        **{name: getattr(bill.usage, name) for name in _USAGE_COLUMNS},
    }


def _bill(row: sqlite3.Row) -> CallBill:
    """Return the `CallBill` that a row of the table `bills` holds."""
    usage = Usage(**{name: row[name] for name in _USAGE_COLUMNS})
    purpose, payer = Purpose(row["purpose"]), Payer(row["payer"])
    return CallBill(
        purpose, row["model"], row["upstream"], row["account"], payer, usage, row["dollars"]
    )
