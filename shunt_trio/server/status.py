"""The endpoints that tell how the gateway is doing."""

import math
import time
from collections.abc import Iterator
from urllib.parse import parse_qs

import trio
from msgspec.structs import replace

from shunt_trio import __version__, clock
from shunt_trio.attempts.pools import Standing
from shunt_trio.config.secrets import shown
from shunt_trio.config.upstreams import Account
from shunt_trio.cost.allowances import Allowance
from shunt_trio.cost.prices import Payer
from shunt_trio.ledger.rows import session_name
from shunt_trio.ledger.sessions import DAYS, MAX_SESSIONS
from shunt_trio.report import metrics, misses
from shunt_trio.report.page import live_page
from shunt_trio.report.status import (
    AccountState,
    AccountStatus,
    Limit,
    Overview,
    PinStatus,
    RestingAccount,
    Running,
    Window,
    status_json,
    status_line,
)
from shunt_trio.routing.base import Turn
from shunt_trio.server import control
from shunt_trio.server.exchange import Exchange
from shunt_trio.server.gateway import Gateway
from shunt_trio.text import duration, printable, short_id
from shunt_trio.upstream.plan.files import LoginFile
from shunt_trio.wire.headers import JSON
from shunt_trio.wire.rawjson import is_string
from shunt_trio.wire.response import ApiError, Response

MAX_STATUSLINE_BYTES = 64 << 10
MAX_SUBSCRIPTIONS_SHOWN = 4

GUARDS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]
_TEXT = [(b"content-type", b"text/plain; charset=utf-8"), *GUARDS]
_PAGE = [
    (b"content-type", b"text/html; charset=utf-8"),
    # The rest of the policy is in the document, where it holds for a saved report too.
    (b"content-security-policy", b"frame-ancestors 'none'"),
    *GUARDS,
]


async def health(gateway: Gateway, exchange: Exchange) -> None:
    """Answer that the gateway is up, and with its version."""
    await exchange.respond(Response.json({"status": "ok", "version": __version__}))


async def prometheus(gateway: Gateway, exchange: Exchange) -> None:
    """Answer with the metrics, in Prometheus's text format."""
    headers = [(b"content-type", metrics.CONTENT_TYPE)]
    await exchange.respond(Response(200, headers, gateway.metrics.render()))


async def page(gateway: Gateway, exchange: Exchange) -> None:
    """Answer with the status page, which fetches its own data."""
    await exchange.respond(Response(200, _PAGE, live_page().encode()))


async def to_page(gateway: Gateway, exchange: Exchange) -> None:
    """Redirect `/ui/` to `/ui`."""
    await exchange.respond(Response(308, [(b"location", b"../ui")], b""))


async def status(gateway: Gateway, exchange: Exchange) -> None:
    """Answer with the JSON of `/status`: the totals, the accounts and the latest sessions."""
    since, most = _integer(exchange, "since", 0), _integer(exchange, "sessions", MAX_SESSIONS)
    pins = {}
    for key in gateway.ledger.sessions:
        pin = _pin(gateway, key)
        if pin:
            pins[key] = pin
    standings = gateway.pools.standings(gateway.runtime.config, gateway.sender.tokens, clock.now())
    accounts = [_account(standing) for standing in standings]
    overview = replace(_overview(gateway), claude_command=gateway.claude_command, accounts=accounts)
    if gateway.visitor(exchange).is_owner:
        overview.project_pins = gateway.state.project_pins.all()
    await exchange.begin(200, [JSON, *GUARDS])
    for piece in status_json(gateway.ledger, overview, pins, since, max(most, 0)):
        await exchange.write(piece)
        await trio.lowlevel.checkpoint()


async def statusline(gateway: Gateway, exchange: Exchange) -> None:
    """Answer with the line that Claude Code shows for the session that the body names.

    Bad input gets a line of text too, since Claude Code shows whatever comes back.
    """
    try:
        info = await control.read_session_info(exchange, MAX_STATUSLINE_BYTES)
        if not is_string(info.session_id):
            raise ApiError(400, "the input must be a JSON object with a session_id")
        key = control.learn_names(gateway, info)
        session, miss = gateway.ledger.sessions.get(key), gateway.miss_finder.costly_miss(key)
        line = status_line(session, _overview(gateway), _pin(gateway, key))
        if session and miss:
            is_covered = session.latest is not None and session.latest.payer is Payer.SUBSCRIPTION
            line += f" · {misses.briefly(miss, is_paid=not is_covered)}"
        code = 200
    except ApiError as error:
        code, line = error.status, f"shunt · {error.message}"
    await exchange.respond(Response(code, _TEXT, f"{line}\n".encode()))


def _integer(exchange: Exchange, name: str, default: int) -> int:
    """Return the query's parameter `name` as an integer. Raises a 400 if it is not one."""
    try:
        return int(parse_qs(exchange.query).get(name, [default])[0])
    except ValueError:
        raise ApiError(400, f"{name}: an integer is required") from None


def _pin(gateway: Gateway, session: bytes) -> PinStatus | None:
    """Return the pin that the user has set for a session, as `/status` gives it, if any."""
    pin = gateway.state.hand_pin(session, clock.now())
    return PinStatus(pin.tier, pin.until and clock.unix(pin.until)) if pin else None


def _reset(allowance: Allowance) -> int:
    """Return the Unix time at which an allowance resets."""
    return round(clock.unix(allowance.resets_at))


def _account(standing: Standing) -> AccountStatus:
    """Return the state of a pool's key or login, as `/status` gives it."""
    if standing.problem:
        state, detail = AccountState.TROUBLED, printable(standing.problem, 500)
    elif standing.is_disabled:
        state, detail = AccountState.DISABLED, "disabled"
    elif standing.rest_seconds:
        state, detail = AccountState.RESTING, f"resting for {duration(standing.rest_seconds)} more"
    elif standing.is_near_limit:
        state, detail = AccountState.NEAR_LIMIT, "near a limit, so new sessions avoid it"
    else:
        state, detail = AccountState.READY, "ready"
    limits = [Limit(each.name, each.used, _reset(each)) for each in standing.allowances]
    limits.sort(key=lambda limit: -limit.used)
    return AccountStatus(standing.upstream, standing.name, standing.is_login, state, detail, limits)


def _refused_credentials(gateway: Gateway, now: float) -> Iterator[str]:
    """Yield what to do about each key or login of the gateway's that has just been refused.

    The other tier or another account may be serving in its place, so no turn need have failed.
    """
    for subject, cooldown in gateway.pools.cooldowns.in_force(now):
        upstream = gateway.runtime.config.upstreams.get(subject.upstream)
        if not cooldown.is_unauthorized or upstream is None:
            continue
        if upstream.logins and subject.account:
            remedy = LoginFile(upstream.logins.folder, subject.account).remedy
            yield printable(f"{upstream.name} needs a login: {remedy}")
        for account in upstream.accounts:
            if account.name == subject.account:
                yield printable(_refused_key(upstream.name, account))


def _refused_key(upstream: str, account: Account) -> str:
    """Return the message that an account's key is missing, or that its upstream refused it."""
    if not account.key:
        return f"{upstream} has no key: {account.missing}"
    if account.variable:
        return f"{upstream} refused the key in {shown(account.variable)}"
    return f"{upstream} refused its key {account.name}".strip()


def _running(turn: Turn, target: str) -> Running:
    """Return a turn that is in progress, as `/status` gives it."""
    hints = turn.hints
    name = session_name(hints.session_id) if hints.session else ""
    return Running(short_id(hints.session), printable(target), turn.unix_time, name)


def _overview(gateway: Gateway) -> Overview:
    """Return all that `/status` and the status line show besides the ledger."""
    now, state = clock.now(), gateway.state
    windows: list[tuple[str | None, Allowance]] = [
        (key.model, window)
        for key, subscription in state.subscriptions.latest(MAX_SUBSCRIPTIONS_SHOWN)
        for window in subscription.windows
        if now < window.resets_at and not key.agent
    ]
    windows += [(None, window) for window in gateway.budget()]
    names = gateway.tier_names()
    config = gateway.config_status
    notices = filter(None, [gateway.saving.notice, gateway.project_pins.problem])
    return Overview(
        started_at=gateway.started_at,
        # The totals were loaded at the start, and have only been added to since.
        days_counted=DAYS + int(max(time.time() - gateway.started_at, 0) // 86_400),
        config=replace(config, warnings=[*config.warnings, *notices]),
        cooling_keys=[
            RestingAccount(upstream, account, math.ceil(seconds))
            for (upstream, account), seconds in gateway.pools.cooling(now).items()
        ],
        allowances=[
            Window(w.name, w.used, _reset(w), w.has_room(now), upstream, w.dollars, w.models)
            for upstream, w in windows
        ],
        reset_allowances=[
            Window(window.name, 0.0, _reset(window), True, key.model, models=window.models)
            for key, subscription in state.subscriptions.latest(MAX_SUBSCRIPTIONS_SHOWN)
            for window in subscription.windows
            if now >= window.resets_at and not key.agent
        ],
        running=[
            _running(each.turn, each.target)
            for each in gateway.running.values()
            if not each.turn.is_probe
        ],
        refused_credentials=list(_refused_credentials(gateway, now)),
        refused_turns=gateway.refused_turns,
        store_problem=gateway.saving.problem,
        is_budget_incomplete=any(
            window.resets_at - window.seconds < gateway.saving.complete_since
            for window in gateway.budget()
        ),
        keep_warm_problem=gateway.keep_warm.problem,
        pinnable_models=list(names),
        tier_names=names,
    )
