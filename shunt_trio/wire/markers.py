"""The `cache_control` markers of a request, which ask the provider to cache the prompt up to them.

Claude Code marks its system prompt and its last message. A *bookmark* is one more marker, which
the gateway puts on an earlier message.
"""

from collections.abc import Iterator, Sequence

from msgspec import Raw, Struct

from shunt_trio.wire.message import (
    THINKING,
    Block,
    Message,
    blocks_in,
    content_of,
    is_marker,
    string,
    with_blocks,
)
from shunt_trio.wire.rawjson import edit, is_array, view
from shunt_trio.wire.request import Request

MAX_MARKERS = 4
SHORT_LIFE = 300
LONG_LIFE = 3600


class _Marker(Struct):
    ttl: str = ""


def _life(marker: Raw) -> int:
    """Return the seconds for which a `cache_control` marker asks that the prompt be cached."""
    return LONG_LIFE if (view(marker, _Marker) or _Marker()).ttl == "1h" else SHORT_LIFE


def markers(request: Request) -> list[Raw]:
    """Return every `cache_control` marker of the request, in the order of the prompt."""
    opening = blocks_in(request.raw("tools")) + request.system
    found = [*(block.cache_control for block in opening), *request.found(_in_messages)]
    return [marker for marker in (*found, request.raw("cache_control")) if is_marker(marker)]


def _in_messages(messages: Sequence[Message]) -> list[Raw]:
    """Return the `cache_control` values in `messages`, those inside tool results included."""
    blocks: list[Block] = []
    for message in messages:
        for block in message.blocks:
            if block.type == "tool_result" and is_array(block.content):
                blocks += blocks_in(block.content)
            blocks.append(block)
    return [block.cache_control for block in blocks if block.cache_control]


def cache_life(request: Request) -> int:
    """Return the seconds for which the request asks to be cached, going by its last marker."""
    last = request.messages[-1].blocks[-1:] if request.messages else []
    if last and last[0].marked and not request.raw("cache_control"):
        return _life(last[0].cache_control)
    found = markers(request)
    return _life(found[-1]) if found else SHORT_LIFE


def is_full(request: Request) -> bool:
    """Return whether the request has as many markers as the API allows, so none can be added."""
    return len(markers(request)) >= MAX_MARKERS


def with_bookmark(request: Request, index: int) -> Request:
    """Return `request` with one more cache marker, on message `index` or the nearest before it.

    The new marker is a copy of one of the request's own. If none can be added, `request` itself is
    returned.
    """
    own = markers(request)
    place = next(_places(request, index), None)
    if not 0 < len(own) < MAX_MARKERS or place is None:
        return request
    index, at = place
    if request.messages[index].blocks[at].marked:
        return request
    # The API refuses a short-lived marker before a long-lived one.
    later = [b for message in request.messages[index:] for b in message.blocks if b.marked]
    marker = max([own[-1], *(block.cache_control for block in later)], key=_life)
    messages = request.raw_messages()
    content = content_of(messages[index])
    content[at] = edit(content[at], cache_control=marker)
    messages[index] = with_blocks(messages[index], content)
    return request.replace(messages=messages)


def _places(request: Request, last: int) -> Iterator[tuple[int, int]]:
    """Yield the message index and block index of each place for a marker, from `last` backwards."""
    for index in range(last, -1, -1):
        message = request.messages[index]
        blocks = [] if string(message.clear_at) else message.blocks
        for at, block in reversed(list(enumerate(blocks))):
            if block.type not in (*THINKING, "") and bytes(block.text) != b'""':
                yield index, at
