"""What a replay found: as a table, turn by turn, as JSON, and for the page."""

import heapq
import time
from collections.abc import Iterator

from msgspec import Struct, field
from msgspec.structs import asdict

from shunt_trio.cost.prices import Dollars, plus
from shunt_trio.ledger.rows import Totals
from shunt_trio.ledger.sessions import MAX_SESSIONS, Session
from shunt_trio.replay.recorded import Recorded
from shunt_trio.replay.simulation import Replayed, TurnRow
from shunt_trio.report.status import session_json
from shunt_trio.report.words import spent
from shunt_trio.text import aligned, counted, dollars, printable, saving, short_id
from shunt_trio.wire.hints import digest

_SUMMED = (
    "turns unpriced_turns paid priced_spend priced_baseline tiered_turns capable_turns".split()
)
_ROUNDING = 1e-9  # dollars
MAX_PAGE_TURNS = 40_000  # over all routers

CAVEAT = (
    "These are estimates, at list prices. Keep-warm changes no answer, and needs an API key.\n"
    "A router's figure is without it, and takes the efficient model to need no more tokens.\n"
    "It says nothing of how well that model would have answered."
)


def shown_id(session_id: str) -> str:
    """As the log, `/status` and the page name a session."""
    return short_id(digest(session_id.encode(errors="replace")))


class Tally(Struct):
    """One router, over all sessions."""

    model: str
    totals: Totals = field(default_factory=Totals)
    sessions: int = 0
    flips: int = 0
    dearer_sessions: int | None = 0
    unpriced: set[str] = set()

    def add(self, replayed: Replayed) -> None:
        ours, theirs = self.totals, replayed.totals
        ours.spend = plus(ours.spend, theirs.spend)
        ours.baseline = plus(ours.baseline, theirs.baseline)
        for name in _SUMMED:
            setattr(ours, name, getattr(ours, name) + getattr(theirs, name))
        self.sessions += 1
        self.flips += replayed.flips
        self.unpriced |= replayed.unpriced
        if self.dearer_sessions is None or theirs.spend is None or theirs.baseline is None:
            self.dearer_sessions = None
        else:
            self.dearer_sessions += theirs.spend > theirs.baseline + _ROUNDING

    def as_json(self) -> dict[str, object]:
        return {
            "model": self.model,
            "sessions": self.sessions,
            "turns": self.totals.turns,
            "capable_turns": self.totals.capable_turns,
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

    def add(
        self, session_id: str, folder: str, tallies: list[Tally], replays: list[Replayed]
    ) -> None:
        self._added += 1
        if replays[0].last_at < self._horizon:
            return
        sessions = []
        for tally, replayed in zip(tallies, replays, strict=True):
            entries = [row.entry for row in replayed.rows]
            latest = next((entry for entry in reversed(entries) if not entry.agent), None)
            sessions.append(Session(shown_id(session_id), tally.model, replayed.totals, latest))
            sessions[-1].timeline.extend(entries)
            sessions[-1].know_as(session_id.encode(errors="replace"))
            sessions[-1].place_in(folder.encode(errors="replace").decode())
        heapq.heappush(self._kept, (replays[0].last_at, self._added, sessions))
        self._turns += sum(len(session.timeline) for session in sessions)
        while len(self._kept) > MAX_SESSIONS or self._turns > MAX_PAGE_TURNS:
            self._horizon, _, oldest = heapq.heappop(self._kept)
            self._turns -= sum(len(session.timeline) for session in oldest)

    def report(
        self, tallies: list[Tally], recorded: Recorded, skipped_lines: int
    ) -> dict[str, object]:
        newest_first = [sessions for _, _, sessions in sorted(self._kept, reverse=True)]
        routers = [
            {
                **tally.as_json(),
                **asdict(tally.totals),
                "session_count": tally.sessions,
                "unpriced_models": sorted(tally.unpriced),
                "sessions_left_out": self.left_out,
                "sessions": [session_json(s[at], 0, s[at].totals.turns) for s in newest_first],
            }
            for at, tally in enumerate(tallies)
        ]
        return {
            "routers": routers,
            **recorded.as_json(),
            "first_at": recorded.first_at,
            "last_at": recorded.last_at,
            "skipped_lines": skipped_lines,
            "heading": _heading(tallies[0], recorded),
            "options": _options(tallies, recorded),
            "notes": list(_notes(tallies)),
            "caveat": CAVEAT,
        }


def summary_table(tallies: list[Tally], recorded: Recorded) -> Iterator[str]:
    yield f"{_heading(tallies[0], recorded)}\n"
    yield from aligned(_options(tallies, recorded), "<>>>>>>")
    yield ""
    yield from _notes(tallies)


def _heading(tally: Tally, recorded: Recorded) -> str:
    period = " to ".join(_day(at) for at in (recorded.first_at, recorded.last_at))
    return f"{counted(tally.sessions, 'session')}, {counted(tally.totals.turns, 'turn')}, {period}"


def _options(tallies: list[Tally], recorded: Recorded) -> list[list[str]]:
    """Each option, as more or less than what the sessions cost as they were recorded."""
    costs = recorded.as_json()
    paid = costs["recorded_cost"]
    rows = [
        ["option", "cost", "vs recorded", "capable", "flips", "vs all capable", "dearer"],
        ["as recorded", spent(recorded.cost, recorded.unpriced_turns), "", "", "", "", ""],
        ["keep-warm alone", *_against(costs["keep_warm_cost"], paid), "", "", "", ""],
    ]
    for tally in tallies:
        totals, dearer = tally.totals, tally.dearer_sessions
        rows.append(
            [
                tally.model,
                *_against(totals.spend, paid),
                f"{totals.capable_turns / totals.turns:.0%}",
                f"{tally.flips:,}",
                _against(totals.spend, totals.baseline)[1],
                "unknown" if dearer is None else f"{dearer:,}",
            ]
        )
    return rows


def _notes(tallies: list[Tally]) -> Iterator[str]:
    yield "capable: that tier's share of the turns. dearer: sessions above all capable."
    for backend in sorted({backend for tally in tallies for backend in tally.unpriced}):
        name = printable(backend)
        yield f'{name} has no price: set input_price and output_price under [catalog."{name}"].'


def _against(cost: Dollars, other: Dollars) -> tuple[str, str]:
    share = saving(cost, other)
    if share is None:
        return dollars(cost), "unknown"
    change = f"{abs(share):.1%} {'less' if share > 0 else 'more'}"
    return dollars(cost), change if round(share, 3) else "the same"


def _day(at: float) -> str:
    return time.strftime("%F", time.localtime(at))


def turn_table(rows: list[TurnRow]) -> Iterator[str]:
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
    return aligned(table, ">><<><<><")
