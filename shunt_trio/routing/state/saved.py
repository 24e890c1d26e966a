"""The tables that outlive a restart, as rows for the ledger's store.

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


class Saved(NamedTuple):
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


def dump(state: State, keys: Iterable[Key]) -> Iterator[Saved]:
    ahead = clock.ahead()
    for key in keys:
        for table in _SHAPES:
            value = _moved(getattr(state, table).get(key), -ahead)
            if isinstance(value, Pin):
                is_kept, checksum = isinstance(value.router, Adaptive), _sum(value.router)
                value = replace(value, router=checksum, owed_note=None) if is_kept else None
            elif isinstance(value, KeptNotes):
                placed = [
                    _SavedNote(
                        p.length, p.fingerprint, _sum(p.note.text), p.note.is_for_system, p.answer
                    )
                    for p in value.placed
                ]
                value = _SavedNotes(placed, value.is_incomplete)
            if value is not None:
                yield Saved(table, key, encode(value))
            elif table == _ROW_GOES_WITH_ITS_VALUE and not (key.model or key.agent):
                yield Saved(table, key, None)


def restore(state: State, config: Config, note_texts: Iterable[str], rows: list[Saved]) -> None:
    """What `state` has learnt meanwhile is newer, and stays."""
    texts = {_sum(text): text for text in note_texts}
    for table, key, data, clock_was_ahead in rows:
        shift = clock.ahead() - clock_was_ahead
        value = _moved(view(data or b"", _SHAPES[table]), shift) if table in _SHAPES else None
        if isinstance(value, Pin):
            router = config.models[key.model].router if key.model in config.models else None
            is_same = value.router == _sum(router)
            if is_same and not state.pins.get(key):
                state.pins.write(key, replace(value, router=router, sequence=-1))
        elif value is not None and getattr(state, table).get(key) is None:
            is_notes = isinstance(value, _SavedNotes)
            getattr(state, table).put(key, _notes(value, texts) if is_notes else value)


def _moved(value: Any, seconds: float) -> Any:
    """With each time in it later by `seconds`."""
    if not seconds or isinstance(value, Table):
        return value
    if isinstance(value, list):
        return [_moved(each, seconds) for each in value]
    if isinstance(value, dict):
        return {key: _moved(each, seconds) for key, each in value.items()}
    if not isinstance(value, Struct):
        return value
    fields = _moved(asdict(value), seconds)
    times = {name: fields[name] and fields[name] + seconds for name in _TIMES.get(type(value), ())}
    return replace(value, **fields | times)


def _notes(saved: _SavedNotes, texts: Mapping[int, str]) -> KeptNotes:
    placed = [
        PlacedNote(
            each.length, each.fingerprint, Note(texts[each.text], each.is_for_system), each.answer
        )
        for each in saved.placed
        if each.text in texts
    ]
    return KeptNotes(placed, saved.is_incomplete or len(placed) < len(saved.placed))


def _sum(value: object) -> int:
    """Of a table, only what differs from its defaults counts: a later version may add keys."""
    if isinstance(value, Table):
        keys = keys_of(type(value)).items()
        value = {key: v for key, field in keys if (v := getattr(value, key)) != field.default}
    return zlib.crc32(encode(value))
