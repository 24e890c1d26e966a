"""The ledger's SQLite file: opening it, migrating it, and coping when it is in trouble.

Several processes may share the file. Everything here blocks, and raises `sqlite3.Error` or
`OSError`. `server/saving.py` keeps this work off the event loop, and decides what a failure means.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from enum import Enum
from pathlib import Path
from typing import Any, Self, TypeVar

from shunt_trio.ledger import formats
from shunt_trio.ledger.formats import FORMAT

T = TypeVar("T")

TROUBLE = (sqlite3.Error, OSError)  # with the file; any other exception is a fault of ours


class NewerFormat(sqlite3.Error):
    """The file was written by a later release, and must be left alone."""


class Damaged(sqlite3.DatabaseError):
    """The file is a database, but not a ledger."""


class Mode(Enum):
    """The ways to open the file. Each value is the query of an SQLite URI."""

    CREATE = "mode=rwc"
    EXISTING = "mode=rw"
    # Even a reader usually writes to an index beside the file. This keeps that index in memory.
    NO_WRITES = "mode=ro&readonly_shm=1"
    # This ignores other processes' locks, and also any writes that are still in SQLite's log.
    MAIN_FILE_ONLY = "mode=ro&immutable=1"


def is_damage(error: Exception) -> bool:
    """Return whether `error` shows that the file is ruined, or is no ledger at all."""
    is_ruined = _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
    return is_ruined or isinstance(error, Damaged)


def is_lock(error: Exception) -> bool:
    """Return whether `error` means only that another process has the file locked."""
    return _code(error) == sqlite3.SQLITE_BUSY


def _code(error: Exception) -> int:
    """Return SQLite's primary result code for `error`, or 0 if the error has none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class Database:
    """A connection to the file, or without a path to a ledger in memory.

    Use it from one thread at a time. Call `prepare` before writing; reading needs no preparation.
    """

    def __init__(self, path: Path | None, patience: float, mode: Mode = Mode.CREATE) -> None:
        """`patience` is how many seconds to wait for another process's lock."""
        if path and mode is Mode.CREATE:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Never open a file that is there: closing that descriptor would drop SQLite's locks.
            with suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        self.path = path
        self._mode = mode
        self._inode = path.stat().st_ino if path else 0
        self._is_prepared = False
        uri = f"{path.absolute().as_uri()}?{mode.value}" if path else ":memory:"
        self._db = sqlite3.connect(
            uri, patience, isolation_level=None, check_same_thread=False, uri=True
        )
        self._db.execute("PRAGMA temp_store = MEMORY")  # so that reading works on a full disk

    @classmethod
    def read(cls, path: Path, patience: float, work: Callable[[Self], T]) -> T:
        """Return what `work` reads from the file, even if that is locked or cannot be written.

        The file is never migrated, because a gateway of an earlier release may be using it.
        """

        def read_in(mode: Mode, seconds: float) -> T:
            with closing(cls(path, seconds, mode)) as database:
                return work(database)

        try:
            return read_in(Mode.EXISTING, patience)
        except sqlite3.OperationalError:
            for mode in (Mode.NO_WRITES, Mode.MAIN_FILE_ONLY):
                with suppress(*TROUBLE):
                    return read_in(mode, 0)
            raise

    def prepare(self) -> None:
        """Make the file ready for writing: create its tables, or migrate it to this format.

        A migration is one transaction, so a kill leaves the file wholly in one format or the other.
        """
        if self._is_prepared:
            return
        if self._format() < FORMAT:
            self._db.execute("PRAGMA journal_mode = WAL")
            with self._locked():
                # The format is read again under the lock, as another process may have been quicker.
                for statement in formats.steps_from(self._format()):
                    self._db.execute(statement)
                self._db.execute(f"PRAGMA user_version = {FORMAT}")
        # With a write-ahead log this outlives a kill, and only a power cut loses the last writes.
        self._db.execute("PRAGMA synchronous = NORMAL")
        self._is_prepared = True

    @property
    def is_in_place(self) -> bool:
        """False once the file has been renamed or deleted."""
        with suppress(OSError):
            return self.path is None or self.path.stat().st_ino == self._inode
        return False

    @property
    def may_lack_turns(self) -> bool:
        """Whether this connection ignores a write-ahead log that may hold the latest turns."""
        log = Path(f"{self.path}-wal")
        return self._mode is Mode.MAIN_FILE_ONLY and log.exists() and log.stat().st_size > 0

    def checkpoint(self) -> None:
        """Copy what is in the write-ahead log into the file itself, if that is possible now.

        The log is a second file, which stays behind if someone renames or copies the first.
        """
        with suppress(sqlite3.OperationalError):  # the log is safe meanwhile
            self._db.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def empty_the_log(self) -> None:
        """Move all of the write-ahead log into a file that has been renamed, before closing it.

        SQLite itself would leave the log under the old name, to be discarded, or mistaken for the
        log of the next file that is put there.
        """
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def set_aside(self) -> Path | None:
        """Rename a damaged file and return its new path, unless another process has done so."""
        if self.path is None or not self.is_in_place:
            return None
        aside = self.path.with_name(f"{self.path.name}.damaged-{time.time_ns()}")
        for suffix in ("-wal", "-shm", ""):
            with suppress(FileNotFoundError):
                Path(f"{self.path}{suffix}").rename(f"{aside}{suffix}")
        return aside

    def close(self) -> None:
        """Close the connection."""
        self._db.close()

    def execute(self, query: str, *values: object) -> sqlite3.Cursor:
        """Run one statement."""
        return self._db.execute(query, values)

    def execute_many(self, query: str, rows: Iterable[Sequence[object]]) -> None:
        """Run one statement for each of `rows`."""
        self._db.executemany(query, rows)

    def one(self, query: str, *values: object) -> Any:
        """Return the first value of a query's first row."""
        return self._db.execute(query, values).fetchone()[0]

    def named_rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        """Return a query's rows, with their values looked up by the names of their columns."""
        cursor = self._db.execute(query, values)
        cursor.row_factory = sqlite3.Row
        return cursor.fetchall()

    def insert(self, table: str, columns: Mapping[str, object]) -> int:
        """Add one row to `table`, and return its id if that table has ids."""
        query = f"INSERT INTO {table} ({', '.join(columns)}) VALUES (?{', ?' * (len(columns) - 1)})"
        return self._db.execute(query, tuple(columns.values())).lastrowid or 0

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Hold one snapshot of the file, in which every table of the present format exists."""
        self._db.execute("BEGIN")
        try:
            with self._with_every_table():
                yield
        finally:
            self._db.rollback()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the write lock. All that the block writes is committed, or none of it.

        Without `prepare`, what is written to a table that the file's format lacks is dropped.
        """
        with self._locked(), self._with_every_table():
            yield

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Run the block as one transaction that holds SQLite's write lock from its start."""
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:  # it commits, or rolls back
            yield

    @contextmanager
    def _with_every_table(self) -> Iterator[None]:
        """Within a transaction, let empty tables stand in for those that the file's format lacks.

        The format is read each time, since another process may have migrated the file.
        """
        stand_ins = formats.stand_ins_for(self._format())
        for statement in stand_ins.values():
            self._db.execute(statement)
        yield
        for table in stand_ins:
            self._db.execute(f"DROP TABLE temp.{table}")

    def _format(self) -> int:
        """Return the file's format, after checking that it is a ledger that we can read."""
        query = "SELECT user_version, (SELECT COUNT(*) FROM sqlite_master) FROM pragma_user_version"
        found, tables = self._db.execute(query).fetchone()
        if found > FORMAT:
            raise NewerFormat(f"it has format {found}, and this version of shunt reads {FORMAT}")
        if found < 0 or (found == 0 and tables):
            raise Damaged("it is not a ledger")
        return int(found)
