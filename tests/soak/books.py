"""The soak's own record of every turn and of every call to a mock. It is kept on disk."""

import sqlite3
from enum import StrEnum, auto
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import msgspec

from shunt_trio.wire.hints import digest
from tests.soak import world

KILL_SECONDS = 1  # before a kill, of which the store may know nothing


class Fate(StrEnum):
    """What a mock did with a call."""

    WHOLE = auto()
    BEGUN = auto()  # it reported the prompt's tokens, and broke off
    SPOILED = auto()  # it said 200, and never reported any
    REFUSED = auto()


class Line(NamedTuple):
    """All that a bill says of a call, but for its tokens."""

    upstream: str
    model: str
    account: str
    payer: str
    is_refresh: bool


class Tokens(NamedTuple):
    input: int
    read: int
    written: int
    output: int

    def dollars(self, model):
        return sum(n * price for n, price in zip(self, world.PRICES[model], strict=True)) / 1e6


class Call(msgspec.Struct, array_like=True, tag=True):
    turn: int
    at: float
    line: Line
    tokens: Tokens
    fate: Fate
    request_bytes: int


class Sent(msgspec.Struct, array_like=True, tag=True):
    """A turn as its client knows it."""

    turn: int
    began: float
    ended: float
    was_answered: bool  # the head of a response came
    was_left: bool  # the client did not wait for its end


def session_id(session):
    return f"{session:08}-{world.MARK}-session"


class Books:
    def __init__(self, path):
        self._db = sqlite3.connect(path)
        self._db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
            "CREATE TABLE IF NOT EXISTS entries (session BLOB, entry BLOB)"
        )

    def add(self, session, entry):
        row = digest(session_id(session).encode()), msgspec.msgpack.encode(entry)
        self._db.execute("INSERT INTO entries VALUES (?, ?)", row)

    def by_session(self):
        """Each session's digest with its entries, in the order of the digests."""
        decode = msgspec.msgpack.Decoder(Call | Sent).decode
        rows = self._db.execute("SELECT session, entry FROM entries ORDER BY session")
        for session, entries in groupby(rows, itemgetter(0)):
            yield session, [decode(entry) for _, entry in entries]

    def close(self):
        self._db.commit()
        self._db.close()
