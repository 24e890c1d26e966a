"""The endpoints `/why` and `/usage`, which give the JSON of the commands of the same names."""

from collections.abc import Callable
from typing import TypeVar
from urllib.parse import parse_qsl

from shunt_trio.ledger.database import TROUBLE
from shunt_trio.ledger.private import PrivateDetails
from shunt_trio.ledger.queries import Grouping
from shunt_trio.ledger.store import Store
from shunt_trio.report.usage import UsageReport, read_usage
from shunt_trio.report.why import NoSuchSession, Question, SeveralSessions, Why, read_why
from shunt_trio.server import control
from shunt_trio.server.exchange import Exchange
from shunt_trio.server.gateway import Gateway
from shunt_trio.server.status import GUARDS
from shunt_trio.text import counted, period_start
from shunt_trio.wire.headers import JSON
from shunt_trio.wire.rawjson import encode
from shunt_trio.wire.response import ApiError, Response

Report = TypeVar("Report", Why, UsageReport)


async def why(gateway: Gateway, exchange: Exchange) -> None:
    """Answer with one session's report. Only the owner is shown what may quote a request."""
    asked = dict(parse_qsl(exchange.query))
    question = Question(*(asked.get(name, "") for name in ("session", "session_id", "folder")))
    config, in_use = gateway.runtime.config, control.sessions_in_use(gateway)
    private = gateway.saving.private if gateway.visitor(exchange).is_owner else PrivateDetails()
    try:
        await _respond(
            gateway, exchange, lambda store: read_why(store, config, question, in_use, private.of)
        )
    except NoSuchSession as error:
        raise ApiError(404, str(error)) from None
    except SeveralSessions as error:
        raise ApiError(409, str(error)) from None


async def usage(gateway: Gateway, exchange: Exchange) -> None:
    """Answer with what was used in a period."""
    asked, config = dict(parse_qsl(exchange.query)), gateway.runtime.config
    try:
        since = period_start(asked.get("since", "7d"))
    except ValueError as error:
        raise ApiError(400, f"since: {error}") from None
    try:
        by = Grouping(asked.get("by", Grouping.DAY))
    except ValueError:
        raise ApiError(400, f"by: expected one of {', '.join(Grouping)}") from None
    await _respond(gateway, exchange, lambda store: read_usage(store, config, since, by))


async def _respond(gateway: Gateway, exchange: Exchange, read: Callable[[Store], Report]) -> None:
    """Answer with the report that `read` makes from the store, or with a 503 if it cannot."""
    saving = gateway.saving
    try:
        report = await saving.read(read)
    except TROUBLE as error:
        why_not = getattr(error, "strerror", None) or error
        raise ApiError(503, f"cannot read the ledger: {why_not}") from None
    if saving.problem and saving.unsaved_turns:
        unsaved = counted(saving.unsaved_turns, "turn")
        report.notes.append(f"This leaves out {unsaved} that could not be saved yet.")
    await exchange.respond(Response(200, [JSON, *GUARDS], encode(report)))
