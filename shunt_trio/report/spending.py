"""Words for what money or a limit was spent on, which `why`, `usage` and replay share."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import asdict

from shunt_trio.cost.parts import Parts
from shunt_trio.ledger.queries import LARGE_PROMPT, Breakdown
from shunt_trio.text import aligned, counted, dollars, printable

LARGE_SHARE = 0.2  # of the spend, from which the user is told of large prompts
WIDTH = 100

LABELS = {
    "cache_reads": "reading the cache",
    "new_input": "new input",
    "rewrites": "writing the cache again",
    "output": "output",
    "keep_warm": "keep-warm",
    "other": "judges, discarded answers and searches",
}
AT_LIST_PRICES = "Subscription use is at list prices. You do not pay it."
MAY_LACK_TURNS = "The ledger could be read only in part, so the latest turns may be missing."

_WINDOWS = {"7d": "the week", "5h": "a five-hour limit"}  # the first one that was used is named


def parts_lines(parts: Parts, *, rewrites: int = 0, spared: float = 0.0) -> Iterator[str]:
    """Yield a line for each part that is not zero, with the costliest first.

    `rewrites` is the number of cache misses, and `spared` the dollars that keep-warm spared.
    """
    labels = dict(LABELS)
    if rewrites:
        labels["rewrites"] += f", {counted(rewrites, 'time')}"
    if spared:
        labels["keep_warm"] += f", which spared {dollars(spared)}"
    amounts = sorted(asdict(parts).items(), key=lambda item: -item[1])
    table = [
        [dollars(amount), f"{amount / parts.total:.0%}", labels[part]]
        for part, amount in amounts
        if amount
    ]
    return (f"  {line}" for line in aligned(table, ">><")) if table else iter(())


def limit_words(limit_use: Mapping[str, float]) -> str:
    """Return a share of a subscription's limits, such as "about 9% of the week", or nothing."""
    for window, name in _WINDOWS.items():
        if window in limit_use:
            percent = round(limit_use[window] * 100)
            return f"about {percent}% of {name}" if percent else f"under 1% of {name}"
    return ""


def notes(breakdown: Breakdown) -> Iterator[str]:
    """Yield what the reader should know of a breakdown: what it lacks, and what could be saved."""
    if breakdown.turns_without_causes:
        yield (
            f"No causes were recorded for {counted(breakdown.turns_without_causes, 'turn')}, from"
            " before version 0.3.0 or without a price at the time. Their cache misses count as new"
            " input."
        )
    total = breakdown.parts.total
    large = sum(each.parts.total for each in breakdown.spendings if each.is_large)
    if total and large / total >= LARGE_SHARE:
        yield (
            f"{large / total:.0%} of this went on prompts above {LARGE_PROMPT:,} tokens. Claude"
            " Code's setting `autoCompactWindow` makes it compact a conversation sooner, which"
            " keeps prompts smaller. The price is that compaction loses detail."
        )


def unpriced_note(turns: int) -> str:
    """Return the note that some turns are missing from the sums."""
    return f"This leaves out the calls of {counted(turns, 'turn')} that have no price in [catalog]."


def estimated_note(turns: int) -> str:
    """Return the note that some turns' tokens were estimated."""
    return (
        f"The tokens of {counted(turns, 'turn')} are an estimate: the answer was cut short, or did"
        " not report them."
    )


def note_lines(sentences: Iterable[str]) -> Iterator[str]:
    """Yield each note as a paragraph, after an empty line."""
    for note in sentences:
        yield ""
        yield from textwrap.wrap(printable(note, 2000), WIDTH, break_on_hyphens=False)
