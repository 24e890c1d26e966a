"""JSON taken apart one level at a time, so that what is not edited keeps its bytes."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from shunt_trio.wire.response import ApiError

T = TypeVar("T")
Json = Raw | bytes | bytearray

ABSENT = Raw()
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
TOO_DEEP = "the request body is nested too deeply"

_ENCODER = msgspec.json.Encoder()
encode = _ENCODER.encode

_STEP_BYTES = 4 << 20

# A value is counted by the comma or opening bracket before it.
_NO_MARKS = bytes(set(range(256)) - set(b",[{"))
_STEP_VALUES = 5000
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_STEP = re.compile(rb'(?:(?:[^",\[{]++|%b)*+[,\[{]){%d}+' % (_STRING, _STEP_VALUES))
_SURROGATE = re.compile(rb"(?i)\\ud[89ab][0-9a-f]{2}(\\ud[c-f][0-9a-f]{2})?|\\ud[c-f][0-9a-f]{2}")


@cache
def decoder(shape: Any) -> msgspec.json.Decoder[Any]:
    """Return the one decoder for `shape`."""
    return msgspec.json.Decoder(shape)


def view(data: Json, shape: type[T]) -> T | None:
    """Decode `data` as `shape`, or give None if it is absent or anything else."""
    try:
        return decoder(shape).decode(data) if data else None  # type: ignore[arg-type]
    except UNREADABLE:
        return None


def members(data: Json) -> dict[str, Raw]:
    """The members of an object that is about to be edited, in order."""
    try:
        found: dict[str, Raw] = decoder(dict[str, Raw]).decode(data)
    except RecursionError:
        raise ApiError(400, TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"the request body is not a JSON object: {error}") from None
    return found


def elements(data: Json) -> list[Raw]:
    """The elements of an array. Any other value has none."""
    return view(data, list[Raw]) or []


def encode_large(value: object, about: int) -> bytearray:
    """The encoder lets no other thread run, and most of its time would go on touching new pages.

    So those of a result of `about` this many bytes are touched beforehand, in steps.
    """
    buffer = bytearray()
    for _ in range(about // _STEP_BYTES):
        buffer += bytes(_STEP_BYTES)
    _ENCODER.encode_into(value, buffer)
    return buffer


# These run once for each block of a history, and a pattern reads a `Raw` without a copy.
is_string = re.compile(b'"').match
is_object = re.compile(rb"\{").match
is_array = re.compile(rb"\[").match


def raw(value: object) -> Raw:
    return value if isinstance(value, Raw) else Raw(encode(value))


def updated(fields: Mapping[str, Raw], changes: Mapping[str, object]) -> dict[str, Raw]:
    """`fields` with `changes` made in place or at the end. None removes a member."""
    merged = dict(fields)
    for name, value in changes.items():
        if value is None:
            merged.pop(name, None)
        else:
            merged[name] = raw(value)
    return merged


def edit(data: Json, /, **changes: object) -> Raw:
    """The object `data` with some members changed."""
    return raw(updated(members(data), changes))


def most_values(data: bytes | bytearray) -> int:
    """A quick upper bound, which takes punctuation in strings for values too."""
    return len(data.translate(None, _NO_MARKS))


def has_values(data: bytes | bytearray, count: int) -> bool:
    """Whether it has that many, to the nearest `_STEP_VALUES`. Other threads run between steps."""
    if len(data) < count or most_values(data) < count:
        return False
    at = 0
    for _ in range(count // _STEP_VALUES):
        if not (step := _STEP.match(data, at)):
            return False
        at = step.end()
    return True


def mend_surrogates(data: bytes | bytearray) -> bytes:
    """Turn each lone surrogate escape, which providers refuse, into U+FFFD."""
    mended = bytearray(data)
    # With escaped backslashes masked, every backslash that is left starts an escape.
    for match in _SURROGATE.finditer(data.replace(b"\\\\", b"__")):
        if not match[1]:
            mended[match.start() : match.end()] = b"\\ufffd"
    return bytes(mended)
