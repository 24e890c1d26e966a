"""Keeps the tier that each conversation is on, under `stage_router`, `auto` and `adaptive`.

Turns of one conversation can overlap, and one that waits for a judge writes its pin late. So each
takes a sequence number when it is decided, and the highest number wins.
"""

import itertools
import math
from collections import OrderedDict
from typing import Any

from msgspec import Struct, field

from shunt_trio.config.routers import Routing
from shunt_trio.routing.base import Key, Source, Tier
from shunt_trio.routing.state.table import CAPACITY, SessionTable


class Pin(Struct):
    """The tier that a router has put a conversation on, with what it needs to decide the next
    turn.
    """

    tier: Tier
    dwell: int  # turns served on this tier
    capable_turns_left: int  # how many of the `capable_hold_turns` remain
    by_judge: bool  # a judge's verdict put it on this tier
    compacted: bool  # the session has been compacted since it was first pinned
    last_seen: float
    expires: float
    router: Any = field(name="fingerprint")  # its table in the config; in the store, a checksum
    sequence: int  # the order in which turns were decided
    moved_by: Source = Source.NO_SIGNAL  # why it came to this tier
    moved_at: float = 0.0
    has_room: bool = False  # it is on the capable tier because its allowances are on pace
    gave_up_room: bool = False  # it has lost its room, and no call has failed since it came down
    was_guessed: bool = False  # only a guess at who pays has kept it from room, in this prompt
    was_asked: bool = False  # its latest prompt asks for the capable tier
    owed_note: str | None = None  # a handoff note, sent with each turn until one is answered


class Pins(SessionTable[Pin]):
    """The table of every conversation's pin. When it is full, expired pins are dropped first."""

    def __init__(self) -> None:
        super().__init__()
        self.next_sequence = itertools.count().__next__
        self._none_expires_before = math.inf  # spares a full store a sweep at each insert

    def live(self, key: Key | None, router: Routing, now: float) -> Pin | None:
        """Return the conversation's pin, or None if it has expired or its router was edited."""
        pin = self.get(key)
        return pin if pin and now <= pin.expires and pin.router == router else None

    def write(self, key: Key | None, pin: Pin) -> Pin | None:
        """Store `pin`, and return the live pin that it replaced, if any.

        If a turn that was decided later has written already, `pin` is dropped. Either way, a
        compaction that one of the two has seen is remembered.
        """
        stored, live = self.get(key), self.live(key, pin.router, pin.last_seen)
        if live:
            live.compacted = pin.compacted = live.compacted or pin.compacted
        if stored and stored.sequence > pin.sequence:
            return None
        self._none_expires_before = min(self._none_expires_before, pin.expires)
        self.put(key, pin)
        return live

    def _promote(self, entries: OrderedDict[Key, Pin], key: Key) -> None:
        """Keep pins in the order of deciding: a turn that waited for a judge writes late."""
        entries.move_to_end(key)
        newer = []
        for other, pin in reversed(entries.items()):
            if pin.sequence < entries[key].sequence:
                break
            newer.append(other)
        for overtaker in reversed(newer[1:]):
            entries.move_to_end(overtaker)

    def _make_room(self, entries: OrderedDict[Key, Pin], newest: Pin) -> None:
        """Drop the expired pins first, and the oldest pin only if `entries` is still too full."""
        now = newest.last_seen
        if now > self._none_expires_before:
            self.keep_only(lambda key, pin: now <= pin.expires)
            self._none_expires_before = min(pin.expires for pin in self.values())
        if len(entries) > CAPACITY:
            super()._make_room(entries, newest)
