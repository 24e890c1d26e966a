"""The JSON of `/status`, and a session in one line for the foot of Claude Code's screen."""

from collections.abc import Iterator
from itertools import takewhile

import msgspec
from msgspec import Struct

from shunt_trio import __version__
from shunt_trio.ledger.totals import Entry, Ledger, Session, Totals
from shunt_trio.routing.base import Tier
from shunt_trio.text import dollars, printable, saving
from shunt_trio.wire.rawjson import encode


class ConfigStatus(Struct):
    path: str
    built_in: bool  # there is no file at `path`
    loaded_at: float
    reloads: int = 0
    error: str | None = None  # why the latest edit was refused
    warnings: list[str] = []


class RestingAccount(Struct):
    upstream: str
    account: str
    seconds: int


def status_json(
    ledger: Ledger, config: ConfigStatus, resting: list[RestingAccount], since: int = 0
) -> Iterator[bytes]:
    """In pieces, a session each, so that the server can attend to streams in between.

    Timelines have only the turns whose `n` is above `since`. To get what is new, a poller passes
    the `turns` of its last answer.
    """
    head = {
        "version": __version__,
        "started_at": ledger.started_at,
        "config": config,
        **msgspec.structs.asdict(ledger.totals),
        "unpriced_models": list(ledger.unpriced),
        "cooling_keys": resting,
    }
    until, sessions = ledger.totals.turns, list(reversed(ledger.sessions.values()))
    yield encode(head)[:-1] + b',"sessions":['
    for index, session in enumerate(sessions):
        yield (b"," if index else b"") + encode(session_json(session, since, until))
    yield b"]}"


def session_json(session: Session, since: int, until: int) -> dict[str, object]:
    fresh = list(takewhile(lambda entry: entry.n > since, reversed(session.timeline)))
    return {
        "id": session.id,
        "model": session.model,
        **msgspec.structs.asdict(session.totals),
        "latest": session.latest,
        "timeline": [entry for entry in reversed(fresh) if entry.n <= until],
    }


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
