"""Key pools. A session keeps to its own key, and so to its prompt cache, unless that one cools."""

import itertools
import time
from collections import defaultdict
from email.utils import mktime_tz, parsedate_tz
from enum import StrEnum, auto

from shunt_trio.config.upstreams import Account, Upstream


class Rotation(StrEnum):
    RATE_LIMIT = auto()
    AUTH = auto()
    SERVER_ERROR = auto()
    TRANSPORT = auto()
    EXHAUSTED = auto()


_COOLDOWNS = {
    Rotation.RATE_LIMIT: 60,
    Rotation.AUTH: 300,
    Rotation.SERVER_ERROR: 30,
    Rotation.TRANSPORT: 30,
}


def rotation_for(status: int) -> Rotation | None:
    if status >= 500:
        return Rotation.SERVER_ERROR
    return {429: Rotation.RATE_LIMIT, 401: Rotation.AUTH}.get(status)


def cooldown(reason: Rotation, retry_after: bytes) -> float:
    asked = _seconds(retry_after.decode("latin-1")) if reason is Rotation.RATE_LIMIT else None
    return _COOLDOWNS[reason] if asked is None else min(max(1, asked), 3600)


def _seconds(retry_after: str) -> float | None:
    try:
        date = parsedate_tz(retry_after)
        return mktime_tz(date) - time.time() if date else float(retry_after)
    except (ValueError, OverflowError):
        return None


class KeyPools:
    """Cooldowns outlive a reload."""

    def __init__(self) -> None:
        self._free_at: dict[tuple[str, str], float] = {}
        self._counters: defaultdict[str, itertools.count[int]] = defaultdict(itertools.count)

    def order(self, upstream: Upstream, session: bytes, now: float) -> list[Account]:
        """`session` is a digest of the session's id, or empty."""
        accounts = upstream.accounts
        draw = int.from_bytes(session[:8]) if session else next(self._counters[upstream.name])
        home = draw % len(accounts)
        ring = [account for account in accounts[home:] + accounts[:home] if not account.disabled]
        cooling = self.cooling(now)

        def wait(account: Account) -> float:
            return cooling.get((upstream.name, account.name), 0)

        if not accounts[home].disabled and not wait(accounts[home]):
            return ring
        return sorted(ring, key=lambda account: (wait(account), account.priority))

    def cooling(self, now: float) -> dict[tuple[str, str], float]:
        """The seconds left, by upstream and account."""
        self._free_at = {key: at for key, at in self._free_at.items() if at > now}
        return {key: at - now for key, at in self._free_at.items()}

    def rest(self, upstream: Upstream, account: Account, until: float) -> None:
        self._free_at[upstream.name, account.name] = until
