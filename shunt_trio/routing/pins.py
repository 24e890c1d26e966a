"""The tier that each session is on. Pins outlive a reload, but not an edit to their router."""

import itertools
import math
from collections import OrderedDict

from msgspec import Struct

from shunt_trio.config.routers import Routing
from shunt_trio.routing.base import Tier
from shunt_trio.routing.store import CAPACITY, Key, Store


class Pin(Struct):
    tier: Tier
    dwell: int  # turns served on this tier
    hold: int  # turns that must yet stay capable
    by_judge: bool
    compacted: bool
    last_seen: float
    expires: float
    fingerprint: Routing
    sequence: int


class Pins(Store[Pin]):
    def __init__(self) -> None:
        super().__init__()
        self.next_sequence = itertools.count().__next__
        self._none_expires_before = math.inf  # spares a full store a sweep at each insert

    def live(self, key: Key | None, fingerprint: Routing, now: float) -> Pin | None:
        pin = self.get(key)
        return pin if pin and now <= pin.expires and pin.fingerprint == fingerprint else None

    def write(self, key: Key | None, pin: Pin) -> Pin | None:
        """Gives the live pin that was replaced. A turn decided earlier loses, but for its latch."""
        stored, live = self.get(key), self.live(key, pin.fingerprint, pin.last_seen)
        if live:
            live.compacted = pin.compacted = live.compacted or pin.compacted
        if stored and stored.sequence > pin.sequence:
            return None
        self._none_expires_before = min(self._none_expires_before, pin.expires)
        self.put(key, pin)
        return live

    def _promote(self, entries: OrderedDict[Key, Pin], key: Key) -> None:
        """Keeps the order of deciding, although a turn that waited for a judge writes late."""
        entries.move_to_end(key)
        sequence = entries[key].sequence
        newer = itertools.takewhile(lambda k: entries[k].sequence >= sequence, reversed(entries))
        for overtaker in reversed(list(newer)[1:]):
            entries.move_to_end(overtaker)

    def _make_room(self, entries: OrderedDict[Key, Pin], newest: Pin) -> None:
        now = newest.last_seen
        if now > self._none_expires_before:
            self.keep_only(lambda key, pin: now <= pin.expires)
            self._none_expires_before = min(pin.expires for pin in self.values())
        if len(entries) > CAPACITY:
            super()._make_room(entries, newest)
