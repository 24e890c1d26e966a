"""Converts the tables that outlive a restart to and from rows of the ledger's store.

A row holds digests, counts and times, and no text of a conversation. Where a value refers to the
config, as a pin does to its router's table and a note to its text, the row has a checksum, and it
comes back only if the config still has a match. Its times are Unix times, since each process has a
clock of its own.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from shunt_trio import clock
from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import Adaptive
from shunt_trio.config.tables import Table, keys_of
from shunt_trio.cost.allowances import Allowance
from shunt_trio.cost.prompt_cache import Prefix
from shunt_trio.cost.subscription import Overage, Subscription
from shunt_trio.cost.wallet import LoginKind
from shunt_trio.routing.base import Key, Note, PlacedNote
from shunt_trio.routing.state import Conversation, HandPin, KeptNotes, State
from shunt_trio.routing.state.pins import Pin
from shunt_trio.wire.rawjson import encode, view


class SavedEntry(NamedTuple):
    """One entry of one of routing's tables, in the form in which it is stored."""

    table: str
    key: Key
    value: bytes | None  # JSON; None takes the row out
    clock_was_ahead: float = 0.0  # seconds by which it seems to have been saved in the future


class _SavedNote(Struct):
    length: int
    fingerprint: int
    text: int  # a checksum
    is_for_system: bool
    answer: int | None


class _SavedNotes(Struct):
    placed: list[_SavedNote]
    is_incomplete: bool


# Each name is an attribute of `State`, and is part of the store's format.
_SHAPES: dict[str, Any] = {
    "pins": Pin,
    "conversations": Conversation,
    "hand_pins": HandPin,
    "folders": list[bytes],
    "plan_mode": bool,
    "logins": LoginKind,
    "subscriptions": Subscription,
    "notes": _SavedNotes,
}
_ROW_GOES_WITH_ITS_VALUE = "hand_pins"  # the others expire
# The fields that hold a time, wherever they are in a value.
_TIMES: dict[type, tuple[str, ...]] = {
    Pin: ("last_seen", "expires", "moved_at"),
    HandPin: ("last_turn", "until"),
    Prefix: ("at",),
    Allowance: ("resets_at", "heard_at"),
    Overage: ("heard_at", "until"),
}


def dump(state: State, keys: Iterable[Key]) -> Iterator[SavedEntry]:
    """Yield the rows to save for each of `keys`, from every table that outlives a restart."""
    ahead = clock.ahead()
    for key in keys:
        for table in _SHAPES:
            value = _shifted(getattr(state, table).get(key), -ahead)
            if isinstance(value, Pin):
                value = _saved_pin(value)
            elif isinstance(value, KeptNotes):
                placed = [_saved_note(each) for each in value.placed]
                value = _SavedNotes(placed, value.is_incomplete)
            if value is not None:
                yield SavedEntry(table, key, encode(value))
            elif table == _ROW_GOES_WITH_ITS_VALUE and not (key.model or key.agent):
                yield SavedEntry(table, key, None)


def _saved_pin(pin: Pin) -> Pin | None:
    """Return the pin as it is stored, or None unless it is `adaptive`'s."""
    if not isinstance(pin.router, Adaptive):
        return None
    return replace(pin, router=_checksum(pin.router), owed_note=None)


def _saved_note(placed: PlacedNote) -> _SavedNote:
    """Return the note as it is stored, with a checksum in place of its text."""
    note = placed.note
    text = _checksum(note.text)
    return _SavedNote(placed.length, placed.fingerprint, text, note.is_for_system, placed.answer)


def restore(
    state: State, config: Config, note_texts: Iterable[str], rows: list[SavedEntry]
) -> None:
    """Load saved `rows` into `state`, skipping those that no longer match the config.

    An entry that `state` already has is newer than the saved one, and is kept.
    """
    texts = {_checksum(text): text for text in note_texts}
    for table, key, data, clock_was_ahead in rows:
        shift = clock.ahead() - clock_was_ahead
        value = _shifted(view(data or b"", _SHAPES[table]), shift) if table in _SHAPES else None
        if isinstance(value, Pin):
            router = config.models[key.model].router if key.model in config.models else None
            is_same = value.router == _checksum(router)
            if is_same and not state.pins.get(key):
                state.pins.write(key, replace(value, router=router, sequence=-1))
        elif value is not None and getattr(state, table).get(key) is None:
            is_notes = isinstance(value, _SavedNotes)
            getattr(state, table).put(key, _notes(value, texts) if is_notes else value)


def _shifted(value: Any, seconds: float) -> Any:
    """Return a copy of `value` with every time in it later by `seconds`."""
    if not seconds or isinstance(value, Table):
        return value
    if isinstance(value, list):
        return [_shifted(each, seconds) for each in value]
    if isinstance(value, dict):
        return {key: _shifted(each, seconds) for key, each in value.items()}
    if not isinstance(value, Struct):
        return value
    fields = _shifted(asdict(value), seconds)
    times = {name: fields[name] and fields[name] + seconds for name in _TIMES.get(type(value), ())}
    return replace(value, **fields | times)


def _notes(saved: _SavedNotes, texts: Mapping[int, str]) -> KeptNotes:
    """Rebuild saved notes from their checksums. A note whose text is not in `texts` is lost."""
    placed = [
        PlacedNote(
            each.length, each.fingerprint, Note(texts[each.text], each.is_for_system), each.answer
        )
        for each in saved.placed
        if each.text in texts
    ]
    return KeptNotes(placed, saved.is_incomplete or len(placed) < len(saved.placed))


def _checksum(value: object) -> int:
    """Return a checksum of a note's text or a router's table.

    Only the keys of a table that differ from their defaults count, as a later version may add keys.
    """
    if isinstance(value, Table):
        keys = keys_of(type(value)).items()
        changed = [key for key, field in keys if getattr(value, key) != field.default]
        value = {key: getattr(value, key) for key in changed}
    return zlib.crc32(encode(value))
