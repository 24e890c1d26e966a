"""A session in one line, for the foot of Claude Code's screen."""

from collections.abc import Iterator

from shunt_trio.insight.ledger import Entry, Session, Totals
from shunt_trio.insight.status import ConfigStatus
from shunt_trio.insight.text import dollars, printable, saving
from shunt_trio.routing.base import Tier

ARROWS = {Tier.CAPABLE: "↑", Tier.EFFICIENT: "↓", None: "→"}


def status_line(session: Session | None, config: ConfigStatus) -> str:
    if session and session.latest:
        parts = [*_turn(session.latest), *_money(session.totals, session.latest)]
    else:
        parts = ["shunt", "no turns yet"]
    if config.error:
        parts.append("config refused (see shunt status)")
    return " · ".join(parts)


def _turn(entry: Entry) -> Iterator[str]:
    model = printable(entry.answerer, 40)
    yield f"{model} {ARROWS[entry.tier]} {entry.source}" if entry.source else model
    if entry.failure:
        yield entry.failure


def _money(totals: Totals, latest: Entry) -> Iterator[str]:
    if totals.spend is None:
        priced = f" ({dollars(totals.priced_spend)} priced)" if totals.priced_spend else ""
        yield f"cost unknown{priced}"
        return
    yield dollars(totals.spend)
    share = saving(totals.spend, totals.baseline)
    if totals.baseline is None:
        yield "saving unknown"
    elif share is not None and (share or latest.tier):
        yield f"saved {round(share * 100)}%"
