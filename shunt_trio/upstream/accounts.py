"""Pools of accounts. An account is a key, or the login of a ChatGPT plan.

A session has a *seat* on the account that last answered it, because its prompt cache and its
reasoning are there. One without a seat starts from its id's hash, but passes over an account that
has nearly reached a rate limit. An account that fails is given a *rest*, during which it is tried
last. Its sessions move on, and stay where they are answered.

Seats are per session, yet they are kept here and not in `routing/state`: only the pool reads them,
and it also serves calls that no router sees. All that is here outlives a reload, and none of it a
restart, after which a session that never moved finds its account again by the hash.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from enum import StrEnum, auto
from typing import NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from shunt_trio import clock
from shunt_trio.config.dialects import MAX_ID
from shunt_trio.config.plan import DEFAULT_LOGIN
from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.upstreams import Account, Upstream
from shunt_trio.cost.allowances import Allowance, of_key
from shunt_trio.upstream.plan.files import LoginFile, names_in
from shunt_trio.upstream.plan.tokens import Tokens
from shunt_trio.wire.headers import Headers, back_in

K = TypeVar("K")
V = TypeVar("V", "_Seat", "_Reading")

MAX_ENTRIES = 4096  # of seats, and again of readings; the least recent go first
# A limit may be lifted early, and to find that out costs one refused call.
MAX_REST_SECONDS = 3600


class Rotation(StrEnum):
    """Why a call moved on from an account. `EXHAUSTED` is for when none is left."""

    RATE_LIMIT = auto()
    AUTH = auto()
    SERVER_ERROR = auto()
    TRANSPORT = auto()
    EXHAUSTED = auto()


_REST_SECONDS = {
    Rotation.RATE_LIMIT: 60,
    Rotation.AUTH: 300,
    Rotation.SERVER_ERROR: 30,
    Rotation.TRANSPORT: 30,
}


def rotation_for(status: int, upstream: Upstream) -> Rotation | None:
    if status >= 500:
        return Rotation.SERVER_ERROR
    if status == 401 or (status == 403 and upstream.logins):  # that account's plan is not eligible
        return Rotation.AUTH
    return Rotation.RATE_LIMIT if status in (402, 429) else None


def rest_seconds(reason: Rotation, headers: Headers) -> float:
    asked = back_in(headers) if reason is Rotation.RATE_LIMIT else None
    return _REST_SECONDS[reason] if asked is None else min(max(1, asked), MAX_REST_SECONDS)


def accounts_of(upstream: Upstream) -> tuple[Account, ...]:
    """A login that the config does not list counts as disabled while it is signed out."""
    if not upstream.logins:
        return upstream.accounts
    if upstream.logins.listed:
        return upstream.logins.listed
    folder = upstream.logins.folder
    found = tuple(map(Account, names_in(folder) or [DEFAULT_LOGIN]))
    if len(found) == 1:
        return found
    out = [each for each in found if LoginFile(folder, each.name).problem()]
    if len(out) == len(found):  # to try one gives the error that says how to sign in
        return found
    return tuple(replace(account, disabled=account in out) for account in found)


class Standing(Struct, frozen=True):
    """What may be shown of an account."""

    upstream: str
    name: str
    is_login: bool
    is_disabled: bool
    problem: str | None
    rest_seconds: float
    is_near_limit: bool
    allowances: list[Allowance]  # of each limit, the reading of the model that has used the most


class _Rest(NamedTuple):
    since: float
    until: float


class _Seat(NamedTuple):
    began: float  # when the call that was answered began
    account: str


class _Reading(NamedTuple):
    began: float
    allowances: list[Allowance]


def _keep_later(table: dict[K, V], key: K, new: V) -> None:
    """A slow call may end after one that began later, and then has nothing new to tell."""
    old = table.pop(key, new)
    table[key] = new if new.began >= old.began else old
    if len(table) > MAX_ENTRIES:
        del table[next(iter(table))]


class AccountPools:
    def __init__(self) -> None:
        self._rests: dict[tuple[str, str], _Rest] = {}  # by upstream and account
        self._seats: dict[tuple[str, bytes], _Seat] = {}  # by upstream and session
        self._readings: dict[tuple[str, str, str], _Reading] = {}  # each model has its own limits
        self._counters: defaultdict[str, itertools.count[int]] = defaultdict(itertools.count)

    def order(self, backend: Backend, session: bytes, threshold: float) -> list[Account]:
        """The accounts to try. `session` is a digest of the session's id, or empty."""
        name, accounts = backend.upstream.name, accounts_of(backend.upstream)
        seat, resting, now = self._seats.get((name, session)), self.resting(), clock.now()
        seated = next((each for each in accounts if seat and each.name == seat.account), None)
        draw = int.from_bytes(session[:8]) if session else next(self._counters[name])
        start = accounts.index(seated) if seated else draw % len(accounts)

        def rank(account: Account) -> tuple[float, bool, bool, int]:
            reading = self._readings.get(_place(backend, account))
            limits = reading.allowances if reading and account is not seated else ()
            is_full = any(each.used >= threshold and now < each.resets_at for each in limits)
            wait = resting.get((name, account.name), 0)
            return wait, is_full, account is not accounts[start], account.priority

        ring = accounts[start:] + accounts[:start]
        return sorted((account for account in ring if not account.disabled), key=rank)

    def resting(self) -> dict[tuple[str, str], float]:
        """The seconds left, by upstream and account."""
        now = clock.now()
        self._rests = {key: rest for key, rest in self._rests.items() if rest.until > now}
        return {key: rest.until - now for key, rest in self._rests.items()}

    def rest(self, upstream: Upstream, account: Account, seconds: float) -> None:
        """A rest that has longer to run is not cut short."""
        key, now = (upstream.name, account.name), clock.now()
        earlier = self._rests.get(key, _Rest(now, now))
        self._rests[key] = _Rest(now, max(earlier.until, now + seconds))

    def answered(self, upstream: Upstream, account: Account, began: float) -> None:
        """End the account's rest, unless that is newer than the call which has now succeeded."""
        key = (upstream.name, account.name)
        if key in self._rests and self._rests[key].since <= began:
            del self._rests[key]

    def seat(self, upstream: Upstream, account: Account, session: bytes, began: float) -> None:
        if session:
            _keep_later(self._seats, (upstream.name, session), _Seat(began, account.name))

    def hear(self, backend: Backend, account: Account, headers: Headers, began: float) -> None:
        if allowances := of_key(headers, clock.now()):
            _keep_later(self._readings, _place(backend, account), _Reading(began, allowances))

    def standings(self, config: Config, tokens: Tokens) -> Iterator[Standing]:
        resting, now = self.resting(), clock.now()
        heard: defaultdict[tuple[str, str], list[Allowance]] = defaultdict(list)
        for key, reading in self._readings.items():
            heard[key[:2]] += [each for each in reading.allowances if now < each.resets_at]
        for upstream in config.upstreams.values():
            for account in accounts_of(upstream) if upstream.is_pool else ():
                who = upstream.name, account.name
                limits = sorted(heard[who], key=lambda limit: limit.used)
                if upstream.logins:
                    problem = tokens.problem(LoginFile(upstream.logins.folder, account.name))
                else:
                    problem = None if account.key else account.missing
                yield Standing(
                    *who,
                    is_login=bool(upstream.logins),
                    is_disabled=account.disabled,
                    problem=problem,
                    rest_seconds=resting.get(who, 0),
                    is_near_limit=any(e.used >= config.server.pool.hard_threshold for e in limits),
                    allowances=list({limit.name: limit for limit in limits}.values()),
                )


def _place(backend: Backend, account: Account) -> tuple[str, str, str]:
    return backend.upstream.name, account.name, backend.model[:MAX_ID]
