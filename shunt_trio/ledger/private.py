"""Keeps, in memory only, the details of a turn that may quote its request.

A provider's error text may quote the prompt, and the names of tools tell of the user's work. So
neither is stored or logged, and only the gateway's owner is shown them.
"""

import secrets

from msgspec import Struct
from msgspec.structs import replace

from shunt_trio.ledger.rows import LedgerRow, TimelineEntry
from shunt_trio.text import printable

MAX_TURNS = 2000
MAX_ERROR_LENGTH = 1000
MAX_NAMES = 20


class Private(Struct, frozen=True):
    """The private details of one turn."""

    error_text: str = ""
    names: tuple[str, ...] = ()  # those of its `Miss`


class PrivateDetails:
    """The private details of the latest turns that had any."""

    def __init__(self) -> None:
        self._by_id: dict[int, Private] = {}

    def take_from(self, row: LedgerRow) -> None:
        """Move a turn's private details out of `row`, which keeps only an id to find them by."""
        entry = row.entry
        names = entry.miss.names if entry.miss else ()
        if not (names or row.error_text):
            return
        # The id is random, because the ledger outlives this process and may be shared with another.
        entry.private_id = secrets.randbits(48)
        self._by_id[entry.private_id] = Private(
            printable(" ".join(row.error_text[:MAX_ERROR_LENGTH].split()), MAX_ERROR_LENGTH),
            tuple(printable(name) for name in names[:MAX_NAMES]),
        )
        row.error_text = ""
        entry.miss = entry.miss and replace(entry.miss, names=())
        if len(self._by_id) > MAX_TURNS:
            del self._by_id[next(iter(self._by_id))]

    def of(self, entry: TimelineEntry) -> Private:
        """Return a turn's private details, which are empty if they are not kept."""
        return self._by_id.get(entry.private_id, Private())
