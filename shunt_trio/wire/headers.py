"""Helpers for HTTP headers, which are lists of pairs of bytes with lower-case names."""

import re
import time
from collections.abc import Iterable
from email.utils import mktime_tz, parsedate_tz
from functools import lru_cache

Headers = list[tuple[bytes, bytes]]

HOP_BY_HOP = frozenset(
    b"connection host content-length transfer-encoding keep-alive upgrade"
    b" proxy-connection proxy-authenticate proxy-authorization".split()
)
CREDENTIALS = frozenset({b"authorization", b"x-api-key"})

CONTENT_ENCODING = b"content-encoding"

JSON = (b"content-type", b"application/json")
EVENT_STREAM = (b"content-type", b"text/event-stream")

UNIFIED = b"anthropic-ratelimit-unified-"  # opens the names that tell of a subscription's limits

NAME = r"[-!#$%&'*+.^_`|~0-9A-Za-z]+"
VALUE = r"[!-~]+(?:[ \t]+[!-~]+)*"

is_value = re.compile(VALUE).fullmatch


def find(headers: Headers, wanted: bytes) -> bytes:
    """Return the value of the first header named `wanted`, or empty bytes if there is none."""
    for name, value in headers:
        if name == wanted:
            return value
    return b""


def legal(pairs: Iterable[tuple[bytes, str]]) -> Headers:
    """Encode untrusted values as headers, and leave out any value that HTTP does not allow."""
    return [(name, value.encode()) for name, value in pairs if is_value(value)]


def bare_credential(value: bytes) -> bytes:
    """Return the key or token in a credential header's value, without any `Bearer ` before it."""
    return value[7:].strip() if value[:7].lower() == b"bearer " else value


def with_beta(headers: Headers, beta: bytes) -> Headers:
    """Return `headers` with `beta` added to `anthropic-beta`, unless it is there already."""
    others = [pair for pair in headers if pair[0] != b"anthropic-beta"]
    betas = [value for name, value in headers if name == b"anthropic-beta"]
    if any(beta in value for value in betas):
        return headers
    return [*others, (b"anthropic-beta", b",".join([*betas, beta]))]


def without_betas(headers: Headers, prefixes: tuple[bytes, ...]) -> Headers:
    """Drop the `anthropic-beta` values that start with a prefix, and the header if emptied."""
    kept = []
    for name, value in headers:
        if name != b"anthropic-beta":
            kept.append((name, value))
            continue
        others = _other_betas(value, prefixes)
        if others:
            kept.append((name, others))
    return kept


@lru_cache(maxsize=16)
def _other_betas(betas: bytes, prefixes: tuple[bytes, ...]) -> bytes:
    """Return a comma-separated list of betas without those that start with one of `prefixes`."""
    others = [beta for beta in betas.split(b",") if not beta.strip().startswith(prefixes)]
    return b",".join(others).strip()


def retry_delay(headers: Headers) -> float | None:
    """Return the seconds to wait before a refused request is retried, or None if not stated.

    That is `retry-after`, or else the time until a subscription's used-up limit resets.
    """
    said = find(headers, b"retry-after").decode("latin-1")
    try:
        date = parsedate_tz(said)
        if date:
            return mktime_tz(date) - time.time()
        if said or find(headers, UNIFIED + b"status").startswith(b"allowed"):
            return float(said)
        return float(find(headers, UNIFIED + b"reset")) - time.time()
    except (ValueError, OverflowError):
        return None
