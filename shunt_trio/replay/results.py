"""What a replay found: as a table, turn by turn, as JSON, and for the page."""

import heapq
from collections.abc import Iterator, Sequence

from msgspec import Struct, field
from msgspec.structs import asdict

from shunt_trio.cost.prices import plus
from shunt_trio.ledger.totals import MAX_SESSIONS, Session, Totals, short_id
from shunt_trio.replay.simulation import Replayed, Row
from shunt_trio.report.status import session_json
from shunt_trio.text import dollars, printable, saving
from shunt_trio.wire.hints import digest

MAX_PAGE_TURNS = 40_000  # over all routers

CAVEAT = (
    "These are estimates, at list prices, of the recorded conversations under another routing.\n"
    "They say nothing of how well the efficient model would have answered."
)


def shown_id(session_id: str) -> str:
    """As the log, `/status` and the page name a session."""
    return short_id(digest(session_id.encode(errors="replace")))


class Tally(Struct):
    """One router, over all sessions."""

    model: str
    totals: Totals = field(default_factory=Totals)
    sessions: int = 0
    capable_turns: int = 0
    cheaper_turns: int = 0
    flips: int = 0
    dearer_sessions: int | None = 0
    unpriced: set[str] = set()

    def add(self, replayed: Replayed) -> None:
        ours, theirs = self.totals, replayed.totals
        ours.turns += theirs.turns
        ours.spend = plus(ours.spend, theirs.spend)
        ours.baseline = plus(ours.baseline, theirs.baseline)
        ours.priced_spend += theirs.priced_spend
        ours.priced_baseline += theirs.priced_baseline
        self.sessions += 1
        self.capable_turns += replayed.capable_turns
        self.cheaper_turns += replayed.cheaper_turns
        self.flips += replayed.flips
        self.unpriced |= replayed.unpriced
        if self.dearer_sessions is None or theirs.spend is None or theirs.baseline is None:
            self.dearer_sessions = None
        else:
            self.dearer_sessions += theirs.spend > theirs.baseline

    def as_json(self) -> dict[str, object]:
        return {
            "model": self.model,
            "sessions": self.sessions,
            "turns": self.totals.turns,
            "capable_turns": self.capable_turns,
            "flips": self.flips,
            "cost": self.totals.spend,
            "baseline_cost": self.totals.baseline,
            "dearer_sessions": self.dearer_sessions,
        }


class Timelines:
    """The most recent sessions, as many as a page can hold."""

    def __init__(self) -> None:
        self._kept: list[tuple[float, int, list[Session]]] = []  # a heap, the oldest on top
        self._added = self._turns = 0
        self._horizon = float("-inf")

    @property
    def left_out(self) -> int:
        return self._added - len(self._kept)

    def add(self, session_id: str, tallies: list[Tally], replays: list[Replayed]) -> None:
        self._added += 1
        if replays[0].last_at < self._horizon:
            return
        sessions = []
        for tally, replayed in zip(tallies, replays, strict=True):
            entries = [row.entry for row in replayed.rows]
            latest = next((entry for entry in reversed(entries) if not entry.agent), None)
            sessions.append(Session(shown_id(session_id), tally.model, replayed.totals, latest))
            sessions[-1].timeline.extend(entries)
        heapq.heappush(self._kept, (replays[0].last_at, self._added, sessions))
        self._turns += sum(len(session.timeline) for session in sessions)
        while len(self._kept) > MAX_SESSIONS or self._turns > MAX_PAGE_TURNS:
            self._horizon, _, oldest = heapq.heappop(self._kept)
            self._turns -= sum(len(session.timeline) for session in oldest)

    def report(self, tallies: list[Tally]) -> dict[str, object]:
        newest_first = [sessions for _, _, sessions in sorted(self._kept, reverse=True)]
        routers = [
            {
                "model": tally.model,
                **asdict(tally.totals),
                "unpriced_models": sorted(tally.unpriced),
                "sessions_left_out": self.left_out,
                "sessions": [session_json(s[at], 0, s[at].totals.turns) for s in newest_first],
            }
            for at, tally in enumerate(tallies)
        ]
        return {"routers": routers}


def summary_table(tallies: list[Tally]) -> Iterator[str]:
    rows = ["router sessions turns capable flips cost baseline saving dearer".split()]
    for tally in tallies:
        totals, dearer = tally.totals, tally.dearer_sessions
        share = saving(totals.spend, totals.baseline)
        rows.append(
            [
                tally.model,
                f"{tally.sessions:,}",
                f"{totals.turns:,}",
                f"{tally.capable_turns / totals.turns:.0%}",
                f"{tally.flips:,}",
                dollars(totals.spend),
                dollars(totals.baseline),
                "unknown" if share is None else f"{share:.1%}",
                "unknown" if dearer is None else f"{dearer:,}",
            ]
        )
    yield from _aligned(rows, "<>>>>>>>>")
    yield "\nbaseline: every turn on the capable model. dearer: sessions that cost more than that."
    for tally in tallies:
        if percent := round(100 * tally.cheaper_turns / tally.totals.turns):
            yield (
                f"{printable(tally.model)}: {percent}% of the turns ran on a model cheaper than"
                " its capable one, so their baseline is above what you paid."
            )
    for backend in sorted({backend for tally in tallies for backend in tally.unpriced}):
        name = printable(backend)
        yield f'{name} has no price: set input_price and output_price under [catalog."{name}"].'


def turn_table(rows: list[Row]) -> Iterator[str]:
    table = ["turn time agent signals score tier source cost calls".split()]
    for row in rows:
        entry, signals = row.entry, row.entry.signals
        minutes, seconds = divmod(round(entry.at - rows[0].entry.at), 60)
        strengths = asdict(signals) | {"depth": 0} if signals else {}
        named = [name if x is True else f"{name}={x:.2g}" for name, x in strengths.items() if x]
        table.append(
            [
                str(entry.n),
                f"{minutes}:{seconds:02}",
                entry.agent or "main",
                " ".join(named) or "-",
                f"{signals.score:+.2f}" if signals else "-",
                entry.tier or entry.target,
                entry.source or "",
                dollars(entry.cost, 4),
                row.calls,
            ]
        )
    return _aligned(table, ">><<><<><")


def _aligned(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = zip(row, sides, widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in padded).rstrip()
