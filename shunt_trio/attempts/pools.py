"""The order in which a chain's backends, and a pool's accounts, are tried.

A chain is tried from the top, but a backend that has said when it will be back is last until then.

A session has a *seat* on the account that last answered it, because its prompt cache and its
reasoning are there. A session without a seat starts from its id's hash, but passes over an account
that has nearly reached a rate limit. An account with a cooldown is tried last, so its sessions move
on, and they stay where they are answered.

All that is here outlives a reload, and none of it a restart. After a restart, a session that never
moved finds its account again by the hash.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from msgspec import Struct

from shunt_trio.attempts.cooldowns import Cooldown, Cooldowns
from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.upstreams import Account, Upstream
from shunt_trio.cost.allowances import Allowance, of_key
from shunt_trio.upstream.accounts import accounts_of
from shunt_trio.upstream.plan.files import LoginFile
from shunt_trio.upstream.plan.tokens import Tokens
from shunt_trio.wire.headers import Headers

K = TypeVar("K")
V = TypeVar("V", "_Seat", "_Reading")

MAX_ENTRIES = 4096  # of seats, and again of readings; the least recent go first


class Standing(Struct, frozen=True):
    """What may be shown of an account."""

    upstream: str
    name: str
    is_login: bool
    is_disabled: bool
    problem: str | None
    rest_seconds: float  # that are left of its longest cooldown
    is_near_limit: bool
    allowances: list[Allowance]  # of each limit, the reading of the model that has used the most


class _Seat(NamedTuple):
    began: float  # when the attempt that was answered began
    account: str


class _Reading(NamedTuple):
    began: float
    upstream: str
    allowances: list[Allowance]


def _keep_later(table: dict[K, V], key: K, new: V) -> None:
    """Store `new`, unless the table has news from an attempt that began later."""
    old = table.pop(key, new)
    table[key] = new if new.began >= old.began else old
    if len(table) > MAX_ENTRIES:
        del table[next(iter(table))]


def _is_stated(cooldown: Cooldown, backend: Backend) -> bool:
    """Return whether `backend` itself met the failure, and the upstream said when it will end."""
    return cooldown.is_stated and backend.id in cooldown.refused


def _moves_turns(cooldown: Cooldown, backend: Backend) -> bool:
    """Return whether `backend` itself met the failure, and it is worth changing tier for."""
    return cooldown.moves_turns and backend.id in cooldown.refused


def _is_likely_to_refuse(cooldown: Cooldown, backend: Backend) -> bool:
    """Return whether the cooldown is worth changing tier for, whichever backend met the failure."""
    return cooldown.moves_turns


class Pools:
    """What is known of all upstreams' accounts: their cooldowns, sessions and rate limits."""

    def __init__(self, list_accounts: Callable[[Upstream], Sequence[Account]] = accounts_of):
        self.cooldowns = Cooldowns()
        self.list_accounts = list_accounts
        self._seats: dict[tuple[str, bytes], _Seat] = {}  # by upstream and session
        self._readings: dict[tuple[str, str], _Reading] = {}  # by backend and account
        self._draws: Counter[str] = Counter()  # by upstream; calls without a session take turns

    def in_order(self, chain: Sequence[Backend], caller: bytes, now: float) -> Sequence[Backend]:
        """Return a chain's backends, with those last that have said when they will be back.

        `caller` is a digest of the caller's credential, whose limits are its own.
        """
        if not self.cooldowns:
            return chain
        return sorted(chain, key=lambda each: self._is_covered(each, caller, now, _is_stated))

    def is_better_left(
        self, chain: Sequence[Backend], other: Sequence[Backend], caller: bytes, now: float
    ) -> bool:
        """Whether a turn should start on the `other` tier's chain, because `chain` is cooling down.

        That is so if every account of every backend in `chain` has lately failed in a way that
        lasts, and `other` is not likely to fail for the same reason.
        """
        if not self.cooldowns:
            return False
        if not all(self._is_covered(each, caller, now, _moves_turns) for each in chain):
            return False
        return not all(self._is_covered(each, caller, now, _is_likely_to_refuse) for each in other)

    def _is_covered(
        self,
        backend: Backend,
        caller: bytes,
        now: float,
        counts: Callable[[Cooldown, Backend], bool],
    ) -> bool:
        """Whether each enabled account of `backend` has a cooldown that `counts`."""
        accounts = self.list_accounts(backend.upstream)
        enabled: list[Account | None] = [each for each in accounts if not each.disabled]
        for account in enabled or [None]:
            covering = self.cooldowns.covering(backend, account, caller, now)
            if not any(counts(cooldown, backend) for cooldown in covering):
                return False
        return True

    def accounts(
        self, backend: Backend, session: bytes, threshold: float, now: float
    ) -> Sequence[Account | None]:
        """A backend's enabled accounts in the order to try them, or `[None]` if it needs none.

        `session` is a digest of the session's id, or empty. An account is near its limit from
        the share `threshold` on.
        """
        upstream = backend.upstream
        if not upstream.is_pool:
            return upstream.accounts or (None,)
        accounts, seat = self.list_accounts(upstream), self._seats.get((upstream.name, session))
        seated = next((each for each in accounts if seat and each.name == seat.account), None)
        if not session:
            draw = self._draws[upstream.name]
            self._draws[upstream.name] += 1
        else:
            draw = accounts.index(seated) if seated else int.from_bytes(session[:8])
        start = draw % len(accounts)

        def rank(account: Account) -> tuple[float, bool, bool, int]:
            reading = self._readings.get((backend.id, account.name))
            limits = reading.allowances if reading and account is not seated else ()
            is_full = any(each.used >= threshold and now < each.resets_at for each in limits)
            cooldowns = self.cooldowns.covering(backend, account, b"", now)
            back_at = max((cooldown.until for cooldown in cooldowns), default=now)
            return back_at, is_full, account is not accounts[start], account.priority

        ring = [*accounts[start:], *accounts[:start]]
        return sorted((account for account in ring if not account.disabled), key=rank)

    def seat(self, upstream: Upstream, account: Account, session: bytes, began: float) -> None:
        """Keep a session on the account that has answered it."""
        if session:
            _keep_later(self._seats, (upstream.name, session), _Seat(began, account.name))

    def hear(
        self, backend: Backend, account: Account, headers: Headers, began: float, now: float
    ) -> None:
        """Remember the rate limits that a response reports. Each model has its own."""
        allowances = of_key(headers, now)
        if allowances:
            reading = _Reading(began, backend.upstream.name, allowances)
            _keep_later(self._readings, (backend.id, account.name), reading)

    def cooling(self, now: float) -> dict[tuple[str, str], float]:
        """The seconds of cooldown that pooled accounts have left, by upstream and account."""
        left: dict[tuple[str, str], float] = {}
        for subject, cooldown in self.cooldowns.in_force(now):
            if subject.account:
                who = subject.upstream, subject.account
                left[who] = max(left.get(who, 0), cooldown.until - now)
        return left

    def standings(self, config: Config, tokens: Tokens, now: float) -> Iterator[Standing]:
        """How each account of each pool is doing."""
        cooling = self.cooling(now)
        heard: defaultdict[tuple[str, str], list[Allowance]] = defaultdict(list)
        for (_, name), reading in self._readings.items():
            current = [each for each in reading.allowances if now < each.resets_at]
            heard[reading.upstream, name] += current
        for upstream in config.upstreams.values():
            for account in self.list_accounts(upstream) if upstream.is_pool else ():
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
                    rest_seconds=cooling.get(who, 0),
                    is_near_limit=any(e.used >= config.server.pool.hard_threshold for e in limits),
                    allowances=list({limit.name: limit for limit in limits}.values()),
                )
