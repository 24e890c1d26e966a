"""Formats names, amounts and times for a log, a terminal or a page, and parses typed times."""

import re
import time
from collections.abc import Iterator, Sequence
from datetime import date, datetime

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_CLAUDE_ID = re.compile(r"claude-(?P<family>[a-z]+)-(?P<version>\d\d?(-\d\d?)?)(-\d{8})?")


def printable(text: str, limit: int = 120) -> str:
    """Return untrusted text cut to `limit` characters, and without any control characters."""
    text = text[:limit]
    return text if text.isprintable() else "".join(filter(str.isprintable, text))


def one_word(text: str) -> str:
    """Return `text` with its spaces, quotes and equals signs written as in a URL, for a log."""
    return text.replace(" ", "%20").replace("=", "%3D").replace('"', "%22")


def dollars(amount: float | None, places: int = 2) -> str:
    """Format an amount as `$1,234.50` or `-$0.20`. None becomes "unknown"."""
    if amount is None:
        return "unknown"
    sign = "-" if round(amount, places) < 0 else ""
    return f"{sign}${abs(amount):,.{places}f}"


def saving(spend: float | None, baseline: float | None) -> float | None:
    """Return the share of the baseline that was not spent, which may be negative.

    None if unknown.
    """
    return None if spend is None or not baseline else 1 - spend / baseline


def model_name(model: str) -> str:
    """Return a name for people, such as "Opus 5.6". Only Claude's ids have one; others stay."""
    match = _CLAUDE_ID.fullmatch(model)
    if match is None:
        return printable(model)
    return f"{match['family'].capitalize()} {match['version'].replace('-', '.')}"


def tier_names(capable: str, efficient: str) -> tuple[str, str]:
    """Return the shortest names that tell a router's two models apart, as "Opus" and "Sonnet"."""
    for name in (_family_name, model_name):
        if name(capable) != name(efficient):
            return name(capable), name(efficient)
    return printable(capable), printable(efficient)


def _family_name(model: str) -> str:
    """Return a Claude model's family, such as `Opus`, or the printable id of any other model."""
    match = _CLAUDE_ID.fullmatch(model)
    return match["family"].capitalize() if match else printable(model)


def short_id(digest: bytes) -> str:
    """Return the first eight hex digits of a digest, as an id to show to people."""
    return digest[:4].hex()


def counted(number: int, noun: str) -> str:
    """Return a number with its noun in the singular or plural, as "1 turn" or "1,200 turns"."""
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def duration(seconds: float) -> str:
    """Format a length of time, such as `90s` or `5h`, in the largest unit that it has two of."""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def parse_duration(text: str) -> float:
    """Return the seconds in a length of time such as `30m` or `7d`. Raises `ValueError`."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text.strip().lower())
    if not match or not float(match[1]):
        raise ValueError("expected a time such as 30m, 12h or 7d")
    return float(match[1]) * _UNITS[match[2]]


def midnight(day: date) -> float:
    """Return the Unix time at which `day` begins in the local time zone."""
    return datetime(day.year, day.month, day.day).timestamp()


def period_start(text: str) -> float:
    """Return the Unix time at which a period began: `today`, or a length of time such as `7d`.

    Raises `ValueError` for any other text.
    """
    if text.strip().lower() == "today":
        return midnight(date.fromtimestamp(time.time()))
    try:
        return time.time() - parse_duration(text)
    except ValueError:
        raise ValueError("expected `today`, or a time such as 30m, 12h or 7d") from None


def aligned(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    """Yield the lines of a padded table. `sides` aligns each column left (`<`) or right (`>`)."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = zip(row, sides, widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in padded).rstrip()
