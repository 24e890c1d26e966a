"""Parsing only what a turn has added to its conversation.

After a turn, its messages are kept as segments, all but the last few: the client will move its
cache marker off those. If the next body holds the same bytes in the same place, a stand-in takes
their place, and the little that is left is parsed as usual. The stand-in is a number that no client
can know, so finding it first in `messages` proves that the place was the right one.

The members after `messages`, such as the system prompt and the tools, seldom change either. If the
next body ends in the same bytes, they are not read again.

Whatever is odd is left to `Request.parse`, so the result is always the same as its.
"""

import secrets
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import Raw

from shunt_trio.wire import rawjson
from shunt_trio.wire.request import MAX_VALUES, Buffer, Request
from shunt_trio.wire.response import ApiError
from shunt_trio.wire.segments import Segment

MAX_BYTES = 32 << 20  # for all conversations; the one that has waited longest goes first
SMALLEST_BODY = 16 << 10  # a smaller one is as quickly parsed afresh
LARGEST_BODY = 8 << 20  # to keep a larger one would hold up other streams

_BYTES_A_BLOCK = 400  # in memory, once decoded
_MARKED_MESSAGES = 8  # a marker further back than this is taken to stay where it is
_OPENING = b'"messages":['
_STAND_IN = b"1%d," % secrets.randbits(56)


class _Kept(NamedTuple):
    """A run of messages that has been decoded, and is kept for the conversation's next turn."""

    segment: Segment
    text: memoryview  # its messages, without the brackets
    values: int  # an upper bound on its JSON values
    size: int  # in memory


class _Tail(NamedTuple):
    """The end of a body, from the comma after its `messages`."""

    text: bytes
    fields: dict[str, Raw]
    values: int  # an upper bound on its JSON values


_NO_TAIL = _Tail(b"", {}, 0)


class _Conversation(NamedTuple):
    history: list[_Kept]
    tail: _Tail

    @property
    def size(self) -> int:
        """About how many bytes it takes in memory. The tail's fields are a copy of its text."""
        tail_size = 2 * len(self.tail.text) + _BYTES_A_BLOCK * len(self.tail.fields)
        return sum([each.size for each in self.history]) + tail_size


class ParseCache:
    """Keeps each conversation's decoded messages, so that its next request parses quickly."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, _Conversation] = OrderedDict()
        self._size = 0

    def parse(self, key: Hashable, body: Buffer) -> Request:
        """Parse `body` as `Request.parse` does, reusing the messages that are kept under `key`.

        It does not change the cache, so it may run in a thread.
        """
        kept = self._kept.get(key)
        if kept:
            with suppress(ApiError):
                request = _parse_after(kept, body)
                if request:
                    return request
        return Request.parse(body)

    def keep(self, key: Hashable, request: Request) -> None:
        """Keep the messages of a request that `parse` returned, for the next turn of `key`."""
        earlier = self._forget(key)
        if not SMALLEST_BODY <= request.size <= LARGEST_BODY or _OPENING not in request.body:
            return
        *reused, last = request.segments
        kept = [each for each in earlier.history if each.segment in reused]
        if len(kept) < len(reused):  # a turn beside this one has been kept meanwhile
            return
        new = last.raw_messages[: _settled(last)]
        # Each segment is to be twice the next, so there are few, and few are ever decoded again.
        while kept and len(kept[-1].text) < 2 * sum(map(len, new)):
            new = kept.pop().segment.raw_messages + new
        if new:
            kept.append(_copied(new))
            kept[-1].segment.find_as_in(last)
        if kept:
            self._kept[key] = _Conversation(kept, _tail_of(request, earlier.tail))
            self._size += self._kept[key].size
        while self._size > MAX_BYTES:
            self._forget(next(iter(self._kept)))

    def _forget(self, key: Hashable) -> _Conversation:
        """Remove what is kept under `key`, and return it."""
        kept = self._kept.pop(key, None)
        if kept is None:
            return _Conversation([], _NO_TAIL)
        self._size -= kept.size
        return kept


def _settled(segment: Segment) -> int:
    """Return how many messages of the last segment the next request will repeat unchanged."""
    messages = segment.messages
    latest = range(max(len(messages) - _MARKED_MESSAGES, 0), len(messages))
    marked = (at for at in latest if any(block.cache_control for block in messages[at].blocks))
    return next(marked, len(messages) - 1)


def _copied(messages: list[Raw]) -> _Kept:
    """Decode a copy of `messages` to keep. The originals would keep their whole body in memory."""
    array = rawjson.encode(messages)
    segment = Segment(array)
    blocks = sum([len(m.content) if isinstance(m.content, list) else 1 for m in segment.messages])
    size = len(array) + _BYTES_A_BLOCK * (len(messages) + blocks)
    return _Kept(segment, memoryview(array)[1:-1], rawjson.most_values(array), size)


def _tail_of(request: Request, earlier: _Tail) -> _Tail:
    """Return the members that follow the request's `messages`, which may be those of `earlier`."""
    body = request.body
    end = _array_start(body, "messages") - 1 + len(request.raw("messages"))
    if len(body) - end == len(earlier.text) and body.endswith(earlier.text):
        return earlier
    text = bytes(body[end:])
    fields = rawjson.view(b"{" + text[1:], dict[str, Raw])
    if not fields or "messages" in fields or not text.startswith(b","):
        return _NO_TAIL
    return _Tail(text, fields, rawjson.most_values(text))


def _parse_after(kept: _Conversation, body: Buffer) -> Request | None:
    """Parse a body whose history begins as the `kept` one did. Return None if it does not."""
    texts = [each.text for each in kept.history]
    count = count_known(body, "messages", texts)
    tail = kept.tail if body.endswith(kept.tail.text) else _NO_TAIL
    segments, room = [], MAX_VALUES - tail.values
    for each in kept.history[:count]:
        segments.append(each.segment)
        room -= each.values
    split = split_after(body, "messages", texts[:count], room, tail.text)
    if split is None:
        return None
    return Request(split.fields | tail.fields, body, [*segments, Segment(split.new)]).checked()


class Split(NamedTuple):
    """A body whose history begins with known elements."""

    fields: dict[str, Raw]  # all of the body's
    new: Raw  # an array of the history's other elements


def count_known(body: Buffer, name: str, texts: Sequence[bytes | memoryview]) -> int:
    """Return how many of `texts` seem to open the array `name`, each with a comma after it."""
    position = _array_start(body, name)
    for count, text in enumerate(texts):
        if not body.startswith(text, position) or not body.startswith(b",", position + len(text)):
            return count
        position += len(text) + 1
    return len(texts)


def split_after(
    body: Buffer,
    name: str,
    known: Sequence[bytes | memoryview],
    max_values: int = MAX_VALUES,
    tail: bytes = b"",
) -> Split | None:
    """Parse a body without reading the `known` texts, which `count_known` has found in it.

    `tail` is the body's end from the comma before a member. Those members are left out.

    Returns None if there are no known texts, if they were not in the real array `name` after all,
    or if the rest may have `max_values` values. Raises `ApiError` if the rest is not JSON.
    """
    if not known:
        return None
    start, whole = _array_start(body, name), memoryview(body)
    end = start + sum(map(len, known)) + len(known)
    short = b"".join((whole[:start], _STAND_IN, whole[end : len(body) - len(tail)], tail and b"}"))
    if len(short) >= max_values and rawjson.most_values(short) >= max_values:
        return None
    fields = rawjson.members(short)
    array = memoryview(fields.get(name, rawjson.ABSENT))
    if array[1 : 1 + len(_STAND_IN)] != _STAND_IN:
        return None
    rest = array[1 + len(_STAND_IN) :]
    fields[name] = Raw(whole[start - 1 : end + len(rest)])
    return Split(fields, Raw(b"[" + rest))


def _array_start(body: Buffer, name: str) -> int:
    """Return the position just after the first `"name":[` in `body`."""
    opening = b'"%b":[' % name.encode()
    return body.find(opening) + len(opening)
