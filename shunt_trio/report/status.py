"""The JSON of `/status`, and a session in one line for the foot of Claude Code's screen."""

import time
from collections.abc import Iterator, Mapping
from datetime import date
from enum import StrEnum, auto
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import asdict

from shunt_trio import __version__
from shunt_trio.cost.prices import Payer
from shunt_trio.ledger.rows import Totals
from shunt_trio.ledger.sessions import DAYS, Ledger, Session
from shunt_trio.report import words
from shunt_trio.routing.base import Source, Tier
from shunt_trio.routing.state.projects import ProjectPin
from shunt_trio.text import model_name, printable
from shunt_trio.wire.rawjson import encode

BUDGET_SHOWN_FROM = 0.8


class ConfigStatus(Struct):
    """Which config is in force, and how its latest reload went."""

    path: str
    built_in: bool  # there is no file at `path`
    loaded_at: float
    reloads: int = 0
    error: str | None = None  # why the latest edit was refused
    warnings: list[str] = []
    url: str = ""  # the file's exact name, since `path` leaves out what cannot be printed


class RestingAccount(Struct):
    """A key or a login that is in a cooldown, with the seconds that are left of it."""

    upstream: str
    account: str
    seconds: int


class AccountState(StrEnum):
    """Whether a key or a login of a pool can be used at present."""

    READY = auto()
    NEAR_LIMIT = auto()
    RESTING = auto()
    TROUBLED = auto()  # its key is not set, or its login needs attention
    DISABLED = auto()


class Limit(Struct):
    """A rate limit of an account, with its reset in Unix time."""

    name: str
    used: float
    resets_at: float


class AccountStatus(Struct):
    """A key or a login of a pool."""

    upstream: str
    account: str
    is_login: bool
    state: AccountState
    detail: str  # the state in plain words
    limits: list[Limit]  # the fullest first


class Window(Struct):
    """A subscription's limit or a budget, as `/status` gives it. `resets_at` is a Unix time."""

    name: str
    used: float
    resets_at: float
    has_room: bool
    upstream: str | None = None  # of a subscription
    dollars: float | None = None  # of a budget
    models: tuple[str, ...] = ()  # the only ones that it binds; empty if it binds all

    def __str__(self) -> str:
        if self.models:
            return f"{', '.join(map(model_name, self.models))} limit {self.used:.0%}"
        name = f"{self.name} budget" if self.upstream is None else self.name
        return f"{name} {self.used:.0%}"


class Running(Struct):
    """A turn in progress."""

    session: str  # the `id` of its session
    target: str
    since: float
    name: str = ""  # by which people know that session


class PinStatus(Struct):
    """A pin that the user has set. `until` is a Unix time, or None if it has no end."""

    tier: Tier
    until: float | None


class Overview(Struct, kw_only=True):
    """All of `/status` that is not the ledger's."""

    version: str = __version__
    started_at: float
    days_counted: int = DAYS  # by the totals
    config: ConfigStatus
    claude_command: str = ""  # starts Claude Code through this very gateway
    cooling_keys: list[RestingAccount] = []
    accounts: list[AccountStatus] = []
    allowances: list[Window] = []
    reset_allowances: list[Window] = []  # windows that have reset, and had no turn since
    running: list[Running] = []
    refused_credentials: list[str] = []  # for each key or login of the gateway's, what to do
    refused_turns: int = 0  # for want of a token
    store_problem: str | None = None
    is_budget_incomplete: bool = False  # earlier spend in its window could not be read
    keep_warm_problem: str | None = None
    project_pins: list[ProjectPin] = []  # shown to the gateway's owner alone
    pinnable_models: list[str] = []
    tier_names: dict[str, dict[Tier, str]] = {}  # for each of those, such as "Opus" and "Sonnet"


def status_json(
    ledger: Ledger, overview: Overview, pins: Mapping[bytes, PinStatus], since: int, most: int
) -> Iterator[bytes]:
    """Yield the JSON of `/status` in pieces, so that streams can be served in between.

    It has the `most` newest sessions, and their timelines have only the turns whose `n` is above
    `since`. To get what is new, a poller passes the `turns` of its last answer.
    """
    today = date.fromtimestamp(time.time()).toordinal()
    head = {
        **asdict(overview),
        **_totals_json(ledger.totals),
        "numbered_at": ledger.built_at,
        "unpriced_models": sorted(ledger.unpriced),
        "history": [
            {"day": date.fromordinal(n), "project": project} | asdict(use)
            for n in sorted(ledger.days)
            if abs(today - n) < DAYS
            for project, use in ledger.by_project(n).items()
        ],
    }
    until, sessions = ledger.totals.turns, list(reversed(ledger.sessions.items()))[:most]
    yield encode(head)[:-1] + b',"sessions":['
    for index, (key, session) in enumerate(sessions):
        fields = session_json(session, since, until) | {"pin": pins.get(key)}
        yield (b"," if index else b"") + encode(fields)
    yield b"]}"


def session_json(session: Session, since: int, until: int) -> dict[str, object]:
    """Return a session as `/status` gives it, with the turns after `since` and up to `until`.

    Many turns share a reason. So `reasons` lists each once, and `reason_of` has an index into it
    for each turn.
    """
    fresh = list(takewhile(lambda entry: entry.n > since, reversed(session.timeline)))
    timeline = [entry for entry in reversed(fresh) if entry.n <= until]
    reasons: dict[words.Reason, int] = {}
    reason_of = [reasons.setdefault(words.reason(entry), len(reasons)) for entry in timeline]
    return {
        "id": session.id,
        "name": session.names.name or session.id,
        "project": session.names.project,
        "title": session.title,
        "model": session.model,
        **_totals_json(session.totals),
        "latest": session.latest,
        "latest_reason": session.latest and words.reason(session.latest),
        "timeline": timeline,
        "reasons": list(reasons),
        "reason_of": reason_of,
    }


def _totals_json(totals: Totals) -> dict[str, object]:
    """Return the fields of `totals` for the JSON of `/status`, with the estimated saving added."""
    return asdict(totals) | {"estimated_saving": words.estimated_saving(totals)}


def status_line(session: Session | None, overview: Overview, pin: PinStatus | None) -> str:
    """Return the line that Claude Code shows for a session, which may be one we have not seen."""
    latest = session.latest if session else None
    parts = list(_session(session, overview)) if session and latest else ["shunt", "no turns yet"]
    has_tiers = not (session and latest) or session.model in overview.tier_names
    is_in_force = pin and latest and latest.source is Source.PINNED and latest.tier is pin.tier
    if pin and has_tiers and not is_in_force:
        names = words.common_names(overview.tier_names, session.model if session else "")
        parts.insert(1, f"next turn pinned to {names[pin.tier]}")
    parts += overview.refused_credentials[:1]
    budgets = [window for window in overview.allowances if window.upstream is None]
    parts += [str(window) for window in budgets if window.used >= BUDGET_SHOWN_FROM]
    problems = {
        "config refused": overview.config.error,
        "budget incomplete": overview.is_budget_incomplete,
        "ledger not saved": overview.store_problem,
        "keep-warm off": overview.keep_warm_problem,
    }
    parts += [f"{brief} (see shunt status)" for brief, problem in problems.items() if problem]
    return " · ".join(parts)


def _session(session: Session, overview: Overview) -> Iterator[str]:
    """Yield the parts of the line that tell of the session's last main turn and its sums."""
    totals, latest = session.totals, session.latest
    assert latest
    model, why = printable(latest.answerer, 40), words.reason(latest).brief
    if latest.source:
        yield f"{model} {words.ARROWS[latest.tier]} {why}"
    else:
        yield model
        if latest.has_failed or latest.failures or latest.spilled:
            yield why
        if _was_routed(session):
            routers = overview.pinnable_models
            way_back = f" (/model {printable(routers[0])} goes back)" if len(routers) == 1 else ""
            yield f"no longer routed{way_back}"
    is_subscriber = latest.payer in (Payer.SUBSCRIPTION, Payer.OVERAGE) or totals.subscription
    if is_subscriber:
        yield from (str(window) for window in overview.allowances if window.upstream)
    if latest.payer is Payer.OVERAGE:
        yield "on overage"
    if totals.paid or not is_subscriber:
        yield words.spent(totals.paid, totals.unpriced_turns)
    names = words.common_names(overview.tier_names, session.model)
    yield from words.savings(totals, names[Tier.CAPABLE])


def _was_routed(session: Session) -> bool:
    """Return whether a router has chosen a turn of the session's main conversation.

    Claude Code leaves the router by itself after two safety refusals, and does not come back.
    """
    main_turns = (entry for entry in session.timeline if not entry.agent and not entry.side)
    if any(entry.source for entry in main_turns):
        return True
    # Turns that the timeline no longer holds are still in the sums.
    in_timeline = sum(entry.tier is not None and not entry.side for entry in session.timeline)
    return session.totals.tiered_turns > in_timeline
