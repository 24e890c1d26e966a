"""A bounded table of sessions.

Main conversations and sub-agents have a capacity each, so that sub-agents, however many, never push
a parent out.
"""

from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from typing import Generic, TypeVar

from shunt_trio.routing.base import Key

V = TypeVar("V")

CAPACITY = 4096  # for parents, and again for children


class SessionTable(Generic[V]):
    """Forgets what was written least recently. Under the key None, it keeps nothing."""

    def __init__(self) -> None:
        self._parents: OrderedDict[Key, V] = OrderedDict()
        self._children: OrderedDict[Key, V] = OrderedDict()

    def __len__(self) -> int:
        return len(self._parents) + len(self._children)

    def latest(self, count: int) -> list[tuple[Key, V]]:
        """At most `count` main conversations and as many sub-agents, each oldest first."""
        classes = (self._parents, self._children)
        return [item for each in classes for item in [*islice(reversed(each.items()), count)][::-1]]

    def values(self) -> list[V]:
        return [*self._parents.values(), *self._children.values()]

    def get(self, key: Key | None) -> V | None:
        return self._class_of(key).get(key) if key else None

    def put(self, key: Key | None, value: V) -> V:
        if key:
            entries = self._class_of(key)
            entries[key] = value
            self._promote(entries, key)
            if len(entries) > CAPACITY:
                self._make_room(entries, value)
        return value

    def touch(self, key: Key | None, make: Callable[[], V]) -> V:
        """The value, made if there is none, and now the most recent."""
        value = self.get(key)
        return self.put(key, make() if value is None else value)

    def drop(self, key: Key | None) -> None:
        if key:
            self._class_of(key).pop(key, None)

    def keep_only(self, is_wanted: Callable[[Key, V], bool]) -> None:
        for entries in (self._parents, self._children):
            for key in [key for key, value in entries.items() if not is_wanted(key, value)]:
                del entries[key]

    def _class_of(self, key: Key) -> OrderedDict[Key, V]:
        return self._children if key.agent else self._parents

    def _promote(self, entries: OrderedDict[Key, V], key: Key) -> None:
        entries.move_to_end(key)

    def _make_room(self, entries: OrderedDict[Key, V], newest: V) -> None:
        entries.popitem(last=False)
