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
    """Decode `data` as `shape`. Return None if it is empty, invalid or of another shape."""
    try:
        return decoder(shape).decode(data) if data else None  # type: ignore[arg-type]
    except UNREADABLE:
        return None


def members(data: Json) -> dict[str, Raw]:
    """Return the members of a JSON object, in order and undecoded. Raises `ApiError` for others."""
    try:
        found: dict[str, Raw] = decoder(dict[str, Raw]).decode(data)
    except RecursionError:
        raise ApiError(400, TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"the request body is not a JSON object: {error}") from None
    return found


def elements(data: Json) -> list[Raw]:
    """Return the elements of a JSON array, undecoded. Any other value gives an empty list."""
    return view(data, list[Raw]) or []


def encode_large(value: object, about: int) -> bytearray:
    """Encode a value whose JSON has `about` this many bytes, without stalling other threads.

    No other thread runs while the encoder does, and most of its time would go on touching new pages
    of memory. So those pages are touched beforehand, in steps.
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
    """Return `value` as JSON. A value that is `Raw` already is returned as it is."""
    return value if isinstance(value, Raw) else Raw(encode(value))


def updated(fields: Mapping[str, Raw], changes: Mapping[str, object]) -> dict[str, Raw]:
    """Return a copy of `fields` with `changes` applied. A change to None removes the member.

    A changed member keeps its position, and a new one goes at the end.
    """
    merged = dict(fields)
    for name, value in changes.items():
        if value is None:
            merged.pop(name, None)
        else:
            merged[name] = raw(value)
    return merged


def edit(data: Json, /, **changes: object) -> Raw:
    """Return the JSON object `data` with these members set. A value of None removes the member."""
    return raw(updated(members(data), changes))


def most_values(data: bytes | bytearray) -> int:
    """Return an upper bound on the number of JSON values in `data`, by counting punctuation."""
    return len(data.translate(None, _NO_MARKS))


def has_values(data: bytes | bytearray, count: int) -> bool:
    """Return whether the JSON in `data` has at least `count` values, to within `_STEP_VALUES`.

    It counts in steps, between which other threads can run.
    """
    if len(data) < count or most_values(data) < count:
        return False
    at = 0
    for _ in range(count // _STEP_VALUES):
        step = _STEP.match(data, at)
        if not step:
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
