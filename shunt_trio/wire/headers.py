"""HTTP headers as they travel here: pairs of bytes, with lower-case names."""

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
    for name, value in headers:
        if name == wanted:
            return value
    return b""


def legal(pairs: Iterable[tuple[bytes, str]]) -> Headers:
    """Headers from text that anyone may have written, less those that cannot carry it."""
    return [(name, value.encode()) for name, value in pairs if is_value(value)]


def bare_credential(value: bytes) -> bytes:
    return value[7:].strip() if value[:7].lower() == b"bearer " else value


def with_beta(headers: Headers, beta: bytes) -> Headers:
    others = [pair for pair in headers if pair[0] != b"anthropic-beta"]
    betas = [value for name, value in headers if name == b"anthropic-beta"]
    is_there = any(beta in value for value in betas)
    return headers if is_there else [*others, (b"anthropic-beta", b",".join([*betas, beta]))]


def without_betas(headers: Headers, prefixes: tuple[bytes, ...]) -> Headers:
    """Drop the `anthropic-beta` values that start with a prefix, and the header if emptied."""
    kept = []
    for name, value in headers:
        if name != b"anthropic-beta":
            kept.append((name, value))
        elif others := _other_betas(value, prefixes):
            kept.append((name, others))
    return kept


@lru_cache(maxsize=16)
def _other_betas(betas: bytes, prefixes: tuple[bytes, ...]) -> bytes:
    others = [beta for beta in betas.split(b",") if not beta.strip().startswith(prefixes)]
    return b",".join(others).strip()


def back_in(headers: Headers) -> float | None:
    """In how many seconds a server that has refused says that it will take requests again."""
    said = find(headers, b"retry-after").decode("latin-1")
    try:
        if date := parsedate_tz(said):
            return mktime_tz(date) - time.time()
        if said or find(headers, UNIFIED + b"status").startswith(b"allowed"):
            return float(said)
        return float(find(headers, UNIFIED + b"reset")) - time.time()
    except (ValueError, OverflowError):
        return None
