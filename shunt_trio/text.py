"""Names and figures as people see them, in a log, a terminal or a page."""

from collections.abc import Iterator, Sequence


def printable(text: str, limit: int = 120) -> str:
    """Text that anyone may have written, with nothing in it that a terminal would act on."""
    text = text[:limit]
    return text if text.isprintable() else "".join(filter(str.isprintable, text))


def dollars(amount: float | None, places: int = 2) -> str:
    if amount is None:
        return "unknown"
    return f"{'-' if round(amount, places) < 0 else ''}${abs(amount):,.{places}f}"


def saving(spend: float | None, baseline: float | None) -> float | None:
    """The share of the baseline that was not spent. It may be negative."""
    return None if spend is None or not baseline else 1 - spend / baseline


def short_id(digest: bytes) -> str:
    return digest[:4].hex()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def aligned(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    """The lines of a table. `sides` has a `<` or a `>` for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = zip(row, sides, widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in padded).rstrip()
