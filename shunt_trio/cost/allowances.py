"""Allowances: how much may be used in a window of time, and whether use is on pace.

A subscription reports its windows in response headers, as a key does its rate limits. A `[budget]`
has up to three windows, which the ledger fills. All become the same type.

There is *room* while use stays under a line that rises from a quarter of the allowance, at the
window's start, to four fifths at its end. The rest is kept for the efficient model and for trouble.
"""

import re
import time
from collections.abc import Callable, Iterator
from datetime import date, datetime, timedelta
from typing import Annotated

from msgspec import Meta, Struct

from shunt_trio.config.schema import Budget
from shunt_trio.text import midnight
from shunt_trio.wire.headers import UNIFIED, Headers, find

ROOM_AT_START, ROOM_GAINED = 0.25, 0.55
NEAR_LIMIT = 0.9

USUAL_WINDOWS = ("5h", "7d")  # every subscription has these, and they bind all its models

# The header that says how much of a subscription's window is used, with that window's name in it.
# The one about overage tells of the credits that pay beyond the limits, and is no limit itself.
_UTILIZATION = re.compile(re.escape(UNIFIED) + rb"(?!overage)([a-z0-9_-]{1,40})-utilization")
_LENGTH = re.compile(r"([1-9]\d?)([hd])(?![a-z])")  # at the start of such a name
_WEEK_SECONDS = 7 * 86_400  # for a window whose name gives no length
_OVERAGE_SECONDS = 3600  # for overage whose answer names no reset
_MOST_USED = 5  # use may pass 1, but not by this much
_CLOCK_SKEW_SECONDS = 3600

# The header that says what remains of a key's limit, with that limit's name in it. Two others, with
# `limit` and `reset` for `remaining`, say the rest. OpenRouter has just one limit, with no name.
_REMAINING = re.compile(
    rb"anthropic-ratelimit-([a-z-]{1,40})-remaining|x-ratelimit-remaining(?:-([a-z_-]{1,40}))?"
)
_DURATION = re.compile(r"(\d+\.?\d*)(ms|[dhms]|$)")
_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1, "": 1, "ms": 0.001}
_USUAL_SECONDS = 60  # most of those limits are by the minute
_LONGEST_SECONDS = 32 * 86_400
_MAX_LIMITS = 8


class Allowance(Struct, frozen=True):
    """One window of time, and how much of what it allows has been used."""

    # A subscription's window such as `5h`, a rate limit such as `tokens`, or the key of a budget.
    name: Annotated[str, Meta(pattern=r"\A[\w-]+\Z")]
    used: float  # a fraction, which may pass 1
    seconds: Annotated[float, Meta(ge=1)]
    resets_at: float
    dollars: float | None = None  # of a budget
    models: tuple[str, ...] = ()  # the only models that it binds; empty if it binds all
    heard_at: float = 0.0  # when the request began whose answer reported it

    @property
    def is_budget(self) -> bool:
        """Whether it comes from `[budget]`, and not from a provider."""
        return self.dollars is not None

    def has_room(self, now: float) -> bool:
        """Return whether there is quota to spare, given how much of the window has passed."""
        elapsed = max(1 - (self.resets_at - now) / self.seconds, 0)
        return self.used < ROOM_AT_START + ROOM_GAINED * elapsed

    @property
    def room_at(self) -> float:
        """When there will be room if nothing more is used: at the latest, at the reset."""
        elapsed = min((self.used - ROOM_AT_START) / ROOM_GAINED, 1)
        return self.resets_at - (1 - elapsed) * self.seconds


def has_usual_window(headers: Headers) -> bool:
    """Return whether a response reports a five-hour or seven-day window, whatever its figures."""
    return any(name in USUAL_WINDOWS for name, _ in _utilizations(headers))


def of_subscription(headers: Headers, now: float) -> Iterator[Allowance]:
    """Yield every window that a response reports. One that makes no sense is left out."""
    for name, utilization in _utilizations(headers):
        try:
            used = float(utilization)
            left = float(find(headers, b"%b%b-reset" % (UNIFIED, name.encode()))) - time.time()
        except ValueError:
            continue
        length = _LENGTH.match(name)
        seconds = int(length[1]) * _UNITS[length[2]] if length else _WEEK_SECONDS
        if 0 <= used <= _MOST_USED and -seconds <= left <= seconds + _CLOCK_SKEW_SECONDS:
            yield Allowance(name, used, seconds, now + left)


def _utilizations(headers: Headers) -> Iterator[tuple[str, bytes]]:
    """Yield the name of each window in `headers`, and the fraction used as it is written."""
    for header, value in headers:
        match = _UTILIZATION.fullmatch(header)
        if match:
            yield match[1].decode(), value


def end_of_overage(headers: Headers, now: float) -> float | None:
    """Return when a subscription's overage ends, or None if this answer reports no overage."""
    if not is_overage(headers):
        return None
    try:
        left = float(find(headers, UNIFIED + b"reset")) - time.time()
    except ValueError:
        left = 0
    if 0 < left <= _LONGEST_SECONDS:
        return now + left
    used_up = [window for window in of_subscription(headers, now) if window.used >= 1]
    return max((window.resets_at for window in used_up), default=now + _OVERAGE_SECONDS)


def is_overage(headers: Headers) -> bool:
    """Return whether a subscription's answer was served beyond its limits, and so is paid for."""
    status, overage = (find(headers, UNIFIED + name) for name in (b"status", b"overage-status"))
    is_beyond = status == b"rejected" and overage.startswith(b"allowed")
    return is_beyond or find(headers, UNIFIED + b"overage-in-use") == b"true"


def of_key(headers: Headers, now: float) -> list[Allowance]:
    """Return the rate limits that a response reports. One that makes no sense is left out."""
    found = []
    for header, remaining in headers:
        match = _REMAINING.fullmatch(header)
        if not match:
            continue
        try:
            limit = float(find(headers, header.replace(b"remaining", b"limit")))
            used = 1 - float(remaining) / limit
            left = _seconds_until(find(headers, header.replace(b"remaining", b"reset")).decode())
        except (ValueError, ZeroDivisionError, OverflowError):
            continue
        if limit > 0 and 0 <= used <= _MOST_USED and left <= _LONGEST_SECONDS:
            name = (match[1] or match[2] or b"requests").decode()
            found.append(Allowance(name, used, max(left, _USUAL_SECONDS), now + left))
    return found[:_MAX_LIMITS]


def _seconds_until(reset: str) -> float:
    """Return the seconds until a rate limit resets, from the value of its `reset` header.

    Anthropic gives a date, OpenAI a length such as `6m0s`, and OpenRouter a Unix time.
    """
    if not reset:
        return _USUAL_SECONDS
    if "T" in reset:
        return datetime.fromisoformat(reset).timestamp() - time.time()
    if len(reset) > 40 or _DURATION.sub("", reset):
        raise ValueError(reset)
    seconds = sum(float(count) * _UNITS[unit] for count, unit in _DURATION.findall(reset))
    if seconds < 1e9:
        return seconds
    return (seconds if seconds < 1e12 else seconds / 1000) - time.time()


def of_budget(
    budget: Budget, spent: Callable[[date, date], float], now: float, unix: float | None = None
) -> list[Allowance]:
    """Return the budget's windows at the present, or at the Unix time `unix` in a replay.

    `spent` gives the dollars from one day up to another, which it leaves out.
    """
    if budget.day is budget.week is budget.month is None:
        return []
    unix = time.time() if unix is None else unix
    today = date.fromtimestamp(unix)
    monday, first = today - timedelta(today.weekday()), today.replace(day=1)
    windows = {
        "day": (budget.day, today, today + timedelta(1)),
        "week": (budget.week, monday, monday + timedelta(7)),
        "month": (budget.month, first, (first + timedelta(31)).replace(day=1)),
    }
    found = []
    for name, (dollars, start, end) in windows.items():
        if dollars is not None:
            opens, closes = midnight(start), midnight(end)
            used = spent(start, end) / dollars if dollars else 1.0
            found.append(Allowance(name, used, closes - opens, now + closes - unix, dollars))
    return found
