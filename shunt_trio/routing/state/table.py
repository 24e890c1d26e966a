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
    """A bounded mapping from `Key` to a value, which drops the least recently written entry.

    The key None stands for a request without a session. Nothing is stored or found under it.
    """

    def __init__(self) -> None:
        self._parents: OrderedDict[Key, V] = OrderedDict()
        self._children: OrderedDict[Key, V] = OrderedDict()

    def __len__(self) -> int:
        return len(self._parents) + len(self._children)

    def latest(self, count: int) -> list[tuple[Key, V]]:
        """Return the `count` newest entries of main conversations, then those of sub-agents.

        Each of the two groups is listed oldest first.
        """
        found: list[tuple[Key, V]] = []
        for entries in (self._parents, self._children):
            newest_first = list(islice(reversed(entries.items()), count))
            found += reversed(newest_first)
        return found

    def values(self) -> list[V]:
        """Return all the values, those of main conversations first."""
        return [*self._parents.values(), *self._children.values()]

    def get(self, key: Key | None) -> V | None:
        """Return the value under `key`, or None. Reading does not make an entry more recent."""
        return self._entries_for(key).get(key) if key else None

    def put(self, key: Key | None, value: V) -> V:
        """Store `value` as the most recent entry, dropping the oldest if need be, and return it."""
        if key:
            entries = self._entries_for(key)
            entries[key] = value
            self._promote(entries, key)
            if len(entries) > CAPACITY:
                self._make_room(entries, value)
        return value

    def touch(self, key: Key | None, make: Callable[[], V]) -> V:
        """Return the value under `key`, calling `make` if there is none, and make it the newest."""
        value = self.get(key)
        return self.put(key, make() if value is None else value)

    def drop(self, key: Key | None) -> None:
        """Remove the entry under `key`, if there is one."""
        if key:
            self._entries_for(key).pop(key, None)

    def keep_only(self, is_wanted: Callable[[Key, V], bool]) -> None:
        """Remove every entry for which `is_wanted(key, value)` is false."""
        for entries in (self._parents, self._children):
            for key in [key for key, value in entries.items() if not is_wanted(key, value)]:
                del entries[key]

    def _entries_for(self, key: Key) -> OrderedDict[Key, V]:
        """Return the group that `key` belongs in: sub-agents' entries or main conversations'."""
        return self._children if key.agent else self._parents

    def _promote(self, entries: OrderedDict[Key, V], key: Key) -> None:
        """Make `key` the most recent of `entries`, so that it is the last to be dropped."""
        entries.move_to_end(key)

    def _make_room(self, entries: OrderedDict[Key, V], newest: V) -> None:
        """Drop the oldest of `entries`, which storing `newest` has taken over capacity."""
        entries.popitem(last=False)
