"""Pools of keys.

A session has a home account, by its id's hash, and keeps to it because its prompt cache is there.
An account that fails is given a *rest*, during which it is tried last. Rests outlive a reload.
"""

import itertools
from collections import defaultdict
from enum import StrEnum, auto
from typing import NamedTuple

from shunt_trio import clock
from shunt_trio.config.upstreams import Account, Upstream
from shunt_trio.wire.headers import Headers, back_in

# A limit may be lifted early, and to find that out costs one refused call.
MAX_REST_SECONDS = 3600


class Rotation(StrEnum):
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


def rotation_for(status: int) -> Rotation | None:
    if status >= 500:
        return Rotation.SERVER_ERROR
    return {429: Rotation.RATE_LIMIT, 402: Rotation.RATE_LIMIT, 401: Rotation.AUTH}.get(status)


def rest_seconds(reason: Rotation, headers: Headers) -> float:
    asked = back_in(headers) if reason is Rotation.RATE_LIMIT else None
    return _REST_SECONDS[reason] if asked is None else min(max(1, asked), MAX_REST_SECONDS)


class _Rest(NamedTuple):
    since: float
    until: float


class AccountPools:
    def __init__(self) -> None:
        self._rests: dict[tuple[str, str], _Rest] = {}
        self._counters: defaultdict[str, itertools.count[int]] = defaultdict(itertools.count)

    def order(self, upstream: Upstream, session: bytes) -> list[Account]:
        """The accounts to try. `session` is a digest of the session's id, or empty."""
        accounts = upstream.accounts
        draw = int.from_bytes(session[:8]) if session else next(self._counters[upstream.name])
        home = draw % len(accounts)
        ring = [account for account in accounts[home:] + accounts[:home] if not account.disabled]
        resting = self.resting()

        def wait(account: Account) -> float:
            return resting.get((upstream.name, account.name), 0)

        if not accounts[home].disabled and not wait(accounts[home]):
            return ring
        return sorted(ring, key=lambda account: (wait(account), account.priority))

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
