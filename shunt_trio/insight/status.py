"""The JSON of `/status`, which `shunt status` and the page show."""

from collections.abc import Iterator
from itertools import takewhile

import msgspec
from msgspec import Struct

from shunt_trio import __version__
from shunt_trio.insight.ledger import Ledger, Session
from shunt_trio.wire.rawjson import encode


class ConfigStatus(Struct):
    path: str
    built_in: bool  # there is no file at `path`
    loaded_at: float
    reloads: int = 0
    error: str | None = None  # why the latest edit was refused
    warnings: list[str] = []


class CoolingKey(Struct):
    upstream: str
    account: str
    seconds: int


def status_json(
    ledger: Ledger, config: ConfigStatus, cooling: list[CoolingKey], since: int = 0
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
        "cooling_keys": cooling,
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
