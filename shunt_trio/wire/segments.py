"""A history in segments, so that what an earlier turn has decoded need not be decoded again.

A conversation's requests share all but their last few messages. A `Segment` holds some messages
that follow one another, with all that has been worked out about them.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from msgspec import Raw

from shunt_trio.wire.message import Message, read_messages
from shunt_trio.wire.rawjson import Json, elements

T = TypeVar("T")
Finder = Callable[[Sequence[Message]], list[T]]


class Segment:
    """A run of consecutive messages, which is decoded at most once."""

    def __init__(self, array: Json) -> None:
        self.array = array  # the messages, as JSON
        self._found: dict[Finder[Any], list[Any]] = {}

    @cached_property
    def messages(self) -> list[Message]:
        """The decoded messages."""
        return read_messages(self.array)

    @cached_property
    def raw_messages(self) -> list[Raw]:
        """The JSON of each message, undecoded."""
        return elements(self.array)

    def found(self, finder: Finder[T]) -> list[T]:
        """Return what `finder` finds in these messages. The result is cached for each finder."""
        if finder not in self._found:
            self._found[finder] = finder(self.messages)
        return self._found[finder]

    def find_as_in(self, other: "Segment") -> None:
        """Run every finder that has been run on `other`, to be ready for the next turn."""
        for finder in other._found:
            self.found(finder)


def joined(lists: list[list[T]]) -> list[T]:
    """Concatenate `lists` into one new list."""
    whole: list[T] = []
    for each in lists:
        whole += each
    return whole
