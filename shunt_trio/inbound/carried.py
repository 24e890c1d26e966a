"""Hides Messages blocks inside a reasoning item, so that a Responses client sends them back.

Codex CLI stores these with its sessions, so the format has a version, and later releases read it.
"""

import re
from typing import Any

from msgspec import Struct

from shunt_trio.upstream.translate.names import pack, unpack
from shunt_trio.wire.rawjson import elements, encode, has_values, view
from shunt_trio.wire.request import MAX_VALUES, Request

VISIBLE = ("text", "tool_use", "tool_result")  # OpenAI's protocols have their own forms for these

_CARRIED = "shunt-blocks1."
_carries = re.compile(re.escape(_CARRIED).encode()).search

_Block = dict[str, Any]


class _Sealed(Struct):
    encrypted_content: str | None = None


def to_carry(blocks: list[_Block]) -> str:
    """Return `blocks` as the text of an `encrypted_content`. It is encoded, not encrypted."""
    return _CARRIED + pack(encode(blocks))


def carried_in(text: str) -> list[_Block]:
    """Return the blocks in an `encrypted_content`, or none if it is OpenAI's own or damaged."""
    if not text.startswith(_CARRIED):
        return []
    data = unpack(text.removeprefix(_CARRIED))
    if has_values(data, MAX_VALUES):  # Base64 has hidden them from the check of the whole body.
        return []
    blocks = view(data, list[_Block]) or []
    types = [block.get("type") for block in blocks]
    is_sound = all(isinstance(type, str) and type not in VISIBLE for type in types)
    return blocks if is_sound else []


def without_carried(request: Request) -> Request:
    """Return a Responses request without the reasoning items that the gateway wrote.

    A session has some once it has been on a translated model, and OpenAI would refuse them.
    """
    if not _carries(request.raw("input")):
        return request
    items = elements(request.raw("input"))
    seals = [(view(item, _Sealed) or _Sealed()).encrypted_content or "" for item in items]
    kept = [item for item, seal in zip(items, seals, strict=True) if not seal.startswith(_CARRIED)]
    return request if len(kept) == len(items) else request.replace(input=kept)
