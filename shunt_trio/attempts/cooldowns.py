"""The one table of cooldowns: what has failed lately, and for how long it is tried last.

A cooldown is put on just what its failure concerns, so a failure that concerns one request or one
conversation leaves none. Nothing is ever ruled out by a cooldown. It only changes the order:

| While a cooldown covers | This comes first |
|---|---|
| An account of a pool | The pool's other accounts |
| All accounts of a backend, and the upstream named the time | The chain's other backends |
| All backends of a tier, and the failures are of a kind that lasts | The router's other tier |

A refusal that seems to be about a credential may be about one model only: a costly one, say, for
which the balance is too low. To leave a backend or a tier costs money or quality, so the last two
rows apply only to a model that was itself refused. To find that out costs one refused call.

An answer ends the cooldowns that covered it. One more kind is put on an upstream that has refused
gzip: its requests go uncompressed until that cooldown runs out. All of them outlive a reload, but
not a restart.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from shunt_trio.config.resolved import Backend
from shunt_trio.config.upstreams import Account, Upstream
from shunt_trio.upstream.failures import Concern, Failure, Kind

MAX_COOLDOWNS = 4096  # The oldest go first.
MAX_REFUSED_BACKENDS = 16  # that one cooldown names
# A limit may be lifted early, and to find that out costs only one refused call.
MAX_SECONDS = 3600
NO_GZIP_SECONDS = 3600  # By then the machine may be on another network.

# How long a cooldown is where the upstream names no time.
_USUAL_SECONDS = {
    Kind.NO_CONNECTION: 30,
    Kind.DISCONNECTED: 30,
    Kind.SERVER_ERROR: 30,
    Kind.RATE_LIMIT: 60,
    Kind.UNAUTHORIZED: 300,
    Kind.FORBIDDEN: 600,
    Kind.UNAVAILABLE: 600,
    Kind.NO_CREDIT: 600,
    Kind.QUOTA: 600,
}


class Subject(NamedTuple):
    """What a cooldown is put on. None stands for all."""

    upstream: str
    backend: str | None  # its id
    account: str | None  # its name, which is empty outside a pool
    caller: bytes  # the digest of the caller's credential, if that is the one that was sent
    only_gzip: bool = False  # It covers nothing but the compression of requests.


class Cooldown(Struct, frozen=True):
    """The time for which something is tried last."""

    since: float
    until: float
    is_stated: bool  # The upstream has said when it will be back.
    moves_turns: bool  # It is worth changing tier for.
    is_unauthorized: bool = False  # The key or login was refused, which the user must mend.
    refused: tuple[str, ...] = ()  # the ids of the backends on which the failure was met


def subjects(backend: Backend, account: Account | None, caller: bytes) -> dict[Concern, Subject]:
    """All that an attempt on this backend and account depends on, by what a failure concerns."""
    upstream, name = backend.upstream.name, account.name if account else ""
    caller = caller if backend.gets_callers_credential else b""
    return {
        Concern.ACCOUNT: Subject(upstream, backend.id, name, caller),
        Concern.BACKEND: Subject(upstream, backend.id, None, caller),
        Concern.CREDENTIAL: Subject(upstream, None, name, caller),
    }


def _gzip_at(upstream: Upstream) -> Subject:
    """Return the key of the cooldown during which requests to `upstream` are not compressed."""
    return Subject(upstream.name, None, None, b"", only_gzip=True)


def seconds_after(failure: Failure) -> float:
    """How long the cooldown after `failure` is. It is 0 for a failure that leaves none."""
    usual = _USUAL_SECONDS.get(failure.kind, 0)
    if failure.retry_in is None or not usual:
        return usual
    # A server in trouble is no judge of when it will be well again.
    shortest = usual if failure.kind is Kind.SERVER_ERROR else 1
    return min(max(shortest, failure.retry_in), MAX_SECONDS)


class Cooldowns:
    """The cooldowns in force. `caller` is always the digest of the caller's credential."""

    def __init__(self) -> None:
        self._table: dict[Subject, Cooldown] = {}

    def __bool__(self) -> bool:
        return bool(self._table)

    def covering(
        self, backend: Backend, account: Account | None, caller: bytes, now: float
    ) -> list[Cooldown]:
        """The cooldowns that an attempt on this backend and account would meet now."""
        if not self._table:
            return []
        found = map(self._table.get, subjects(backend, account, caller).values())
        return [cooldown for cooldown in found if cooldown and cooldown.until > now]

    def in_force(self, now: float) -> Iterator[tuple[Subject, Cooldown]]:
        """Every cooldown that has not run out."""
        return (entry for entry in self._table.items() if entry[1].until > now)

    def begin(
        self, subject: Subject, backend: Backend, failure: Failure, now: float, *, moves_turns: bool
    ) -> None:
        """Put a cooldown on `subject`, after `failure` on `backend`.

        An earlier one that has longer to run is not cut short, unless only the new one moves turns.
        """
        earlier = self._table.pop(subject, None)
        if earlier and earlier.until <= now:
            earlier = None
        # A limit goes on moving turns when a judge or a background job meets it again.
        moves_turns = moves_turns or bool(earlier and earlier.moves_turns and failure.will_last)
        cooldown = Cooldown(
            since=now,
            until=now + seconds_after(failure),
            is_stated=failure.retry_in is not None,
            moves_turns=moves_turns,
            is_unauthorized=failure.kind is Kind.UNAUTHORIZED,
        )
        if earlier and earlier.until > cooldown.until and (earlier.moves_turns or not moves_turns):
            cooldown = replace(earlier, since=now)
        others = [each for each in earlier.refused if each != backend.id] if earlier else []
        refused = (*others, backend.id)[-MAX_REFUSED_BACKENDS:]
        self._table[subject] = replace(cooldown, refused=refused)
        if len(self._table) > MAX_COOLDOWNS:
            del self._table[next(iter(self._table))]

    def allows_gzip(self, upstream: Upstream, now: float) -> bool:
        """Whether the config has requests to `upstream` gzipped, and no cooldown stops that."""
        cooldown = self._table.get(_gzip_at(upstream)) if self._table else None
        return upstream.compresses_requests and not (cooldown and cooldown.until > now)

    def gzip_refused(self, upstream: Upstream, now: float) -> None:
        """Have the requests to `upstream` go uncompressed for `NO_GZIP_SECONDS`."""
        cooldown = Cooldown(now, now + NO_GZIP_SECONDS, is_stated=False, moves_turns=False)
        self._table[_gzip_at(upstream)] = cooldown

    def answered(
        self, backend: Backend, account: Account | None, caller: bytes, began: float
    ) -> None:
        """End the cooldowns that an answer disproves: those that are older than its attempt."""
        if not self._table:
            return
        for subject in subjects(backend, account, caller).values():
            if subject in self._table and self._table[subject].since <= began:
                del self._table[subject]
        oldest = next(iter(self._table), None)
        if oldest and self._table[oldest].until <= began:  # So the table empties in good times.
            del self._table[oldest]

    def reloaded(self) -> None:
        """Let every tier be tried again, since the edit may have mended what was wrong."""
        for subject, cooldown in self._table.items():
            self._table[subject] = replace(cooldown, moves_turns=False, is_unauthorized=False)
