"""A cache in memory that is bounded by the total size of its values."""

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

_BYTES_AN_ENTRY = 300  # for the key and the table's own bookkeeping


class SizedCache(Generic[T]):
    """Holds up to `max_bytes` and `max_entries`, and drops the values that were used longest ago.

    It has a lock because a very large request is translated in a thread.
    """

    def __init__(self, max_bytes: int, max_entries: float = math.inf) -> None:
        self._max_bytes = max_bytes
        self._max_entries = max_entries
        self._bytes = 0
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        """Return the value under `key`, or None if there is none."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: T, size: int) -> None:
        """Keep `value`, which takes `size` bytes. One that could never fit is not kept."""
        size += _BYTES_AN_ENTRY
        with self._lock:
            if key in self._entries:
                self._bytes -= self._entries.pop(key)[1]
            if size > self._max_bytes:
                return
            self._entries[key] = (value, size)
            self._bytes += size
            while self._bytes > self._max_bytes or len(self._entries) > self._max_entries:
                _, (_, freed) = self._entries.popitem(last=False)
                self._bytes -= freed
