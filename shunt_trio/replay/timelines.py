"""Gathers the data for the page that `shunt replay --html` writes."""

import heapq
import math
from typing import NamedTuple

from shunt_trio.ledger.rows import Totals
from shunt_trio.ledger.sessions import MAX_SESSIONS, Session
from shunt_trio.replay import results
from shunt_trio.replay.comparison import Comparison
from shunt_trio.replay.options import RouterOption, Tally
from shunt_trio.report.status import session_json
from shunt_trio.report.words import names_by_tier
from shunt_trio.text import short_id
from shunt_trio.wire.hints import digest

MAX_PAGE_TURNS = 40_000  # over all routers


class _Kept(NamedTuple):
    """One session, as each router would have run it. These sort by age."""

    last_at: float
    number: int
    by_router: list[Session]

    @property
    def turns(self) -> int:
        """The number of turns that this session adds to the page, over all routers."""
        return sum(len(session.timeline) for session in self.by_router)


def shown_id(session_id: str) -> str:
    """Return the `id` that `/status` and the page have for a session."""
    return short_id(digest(session_id.encode(errors="replace")))


class Timelines:
    """Keeps the turns of the most recent sessions, as many as a page can hold."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._kept: list[_Kept] = []  # a heap, with the oldest on top
        self._added = self._turns = 0
        self._newest_dropped = -math.inf

    @property
    def left_out(self) -> int:
        """The number of sessions that there was no room for."""
        return self._added - len(self._kept)

    def add(self, session_id: str, folder: str, tallies: list[Tally]) -> None:
        """Keep the session that the comparison has just replayed, and that gave `tallies`."""
        self._added += 1
        routed = self._comparison.routed
        last_at = routed[0].rows[-1].entry.at
        if last_at < self._newest_dropped:
            return
        pairs = zip(routed, tallies, strict=True)
        by_router = [_session(session_id, folder, option, tally) for option, tally in pairs]
        kept = _Kept(last_at, self._added, by_router)
        heapq.heappush(self._kept, kept)
        self._turns += kept.turns
        while len(self._kept) > MAX_SESSIONS or self._turns > MAX_PAGE_TURNS:
            oldest = heapq.heappop(self._kept)
            self._newest_dropped = oldest.last_at
            self._turns -= oldest.turns

    def report(self) -> dict[str, object]:
        """Return all that the page shows, which is what the command prints and the timelines."""
        comparison, newest_first = self._comparison, sorted(self._kept, reverse=True)
        routers = [
            {
                "name": results.routed_name(option),
                "sessions": [_json(kept.by_router[index], option) for kept in newest_first],
            }
            for index, option in enumerate(comparison.routed)
        ]
        return {
            "routers": routers,
            "sessions_left_out": self.left_out,
            "heading": results.heading(comparison.recorded),
            "table": results.table(comparison),
            "costs": [option.cost for option in results.options(comparison)],
            "parts": comparison.recorded.parts,
            "causes": results.cause_rows(comparison.recorded),
            "notes": list(results.notes(comparison)),
            "caveat": results.caveat(comparison),
        }


def _session(session_id: str, folder: str, option: RouterOption, tally: Tally) -> Session:
    """Return the router's last session, with the cost and the baseline that the table has."""
    entries = [row.entry for row in option.rows]
    totals = Totals(
        turns=tally.turns,
        spend=tally.cost,
        baseline=tally.baseline,
        paid=sum(entry.cost or 0.0 for entry in entries) + tally.keep_warm.cost,
        unpriced_turns=sum(entry.cost is None for entry in entries),
        tiered_turns=tally.turns,
        capable_turns=tally.capable_turns,
    )
    latest = next((entry for entry in reversed(entries) if not entry.agent), None)
    session = Session(shown_id(session_id), option.model, totals, latest)
    session.timeline.extend(entries)
    session.know_as(session_id.encode(errors="replace"))
    session.place_in(folder.encode(errors="replace").decode())
    return session


def _json(session: Session, option: RouterOption) -> dict[str, object]:
    """Return a session as `/status` gives it, with the names of the router's models."""
    return session_json(session, 0, session.totals.turns) | {"tiers": names_by_tier(option.tiers)}
