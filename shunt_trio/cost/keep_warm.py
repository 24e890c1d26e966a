"""The policy of keep-warm: which prompt caches get a refresh during a pause, when, and how often.

This module does no I/O and reads no clock. The server drives it with real requests, and replay
drives it with a transcript's times. Both follow the same steps:

1. After a turn, `why_not_kept` says whether the conversation is one to keep warm.
2. If it is, a `Warming` stands for its cached prefix until the next turn.
3. Whenever that is `due`, `Policy.why_stop` says whether to go on. The driver reports how each
   refresh went, with `Policy.hit` or `Policy.missed`.
4. `Policy.resumed` or `Policy.abandoned` learns from the pause, for the sake of later ones.

The times are those of the prefix, in the model of the prompt cache.
"""

from msgspec import Struct
from msgspec.structs import replace

from shunt_trio.config.resolved import Backend
from shunt_trio.cost.pauses import ENDLESS, INTERVAL, Pause, Pauses, can_pay, rewrite_cost
from shunt_trio.cost.prompt_cache import NotKept, Prefix, PromptCache
from shunt_trio.wire.clients import OTHER
from shunt_trio.wire.hints import Hints
from shunt_trio.wire.markers import SHORT_LIFE

MARGIN_SECONDS = 15  # for a refresh to reach the provider before the cache expires
MISSES_IN_A_ROW = 2  # after this many, a backend gets no refreshes for a while
FIRST_SUSPENSION = 3600  # seconds; each further miss doubles it
LONGEST_SUSPENSION = 7 * 86_400
_MAX_BACKENDS = 256  # whose misses are counted; clients can name any model


def why_not_kept(
    hints: Hints, backend: Backend, prefix: Prefix, *, awaits_tool: bool
) -> NotKept | None:
    """Return why the prefix that a turn has left is not worth a refresh, or None if it is.

    `awaits_tool` says that the answer called a tool, so that another turn is sure to follow. Whose
    credential would pay is for the caller to check.
    """
    # Other agents never say that a session has ended, so only a pending call shows that it lives.
    is_agent_at_work = hints.client is not OTHER and awaits_tool
    if not hints.from_claude_code and not is_agent_at_work:
        return NotKept.OTHER_CLIENT
    if not backend.is_claude:
        return NotKept.NOT_CLAUDE
    if not prefix.cached:
        return NotKept.NOTHING_CACHED
    if prefix.life != SHORT_LIFE:
        return NotKept.LONG_LIFE
    if not can_pay(backend.prices):
        return NotKept.UNPRICED
    if (hints.is_unattended or hints.delegated) and not awaits_tool:
        return NotKept.UNATTENDED
    return None


class Warming(Struct, eq=False):
    """A prefix that is being kept warm while its conversation pauses."""

    cache: PromptCache
    backend: Backend
    prefix: Prefix
    horizon: int | None = None  # worked out when the first refresh is due

    @property
    def due(self) -> float:
        """The time at which the next refresh should be sent."""
        return self.prefix.at + INTERVAL

    @property
    def deadline(self) -> float:
        """The last time at which a refresh may start. A later one risks paying for a write."""
        return self.prefix.at + self.prefix.life - MARGIN_SECONDS

    @property
    def abandoned_at(self) -> float:
        """The time from which no number of refreshes could have bridged the pause."""
        return self.prefix.written_at + ENDLESS


class MissedRefreshes(Struct):
    """The refreshes in a row that have missed on one backend."""

    count: int = 0
    suspended_until: float = 0.0
    last: str = ""  # how the last one missed, in words


class Policy:
    """Decides whether to send each refresh, from the user's pauses and each backend's misses."""

    def __init__(self) -> None:
        self.pauses = Pauses()
        self._misses: dict[str, MissedRefreshes] = {}  # by backend

    def why_stop(self, warming: Warming, now: float) -> NotKept | None:
        """Return why the refresh that is due should not be sent, or None if it should."""
        if warming.backend.id in self.suspended(now):
            return NotKept.SUSPENDED
        if warming.horizon is None:
            warming.horizon = self.pauses.horizon(warming.backend.prices)
        if warming.prefix.refreshes >= warming.horizon:
            return NotKept.HORIZON
        if now > warming.deadline:
            return NotKept.TOO_LATE
        return None

    def hit(self, warming: Warming, began: float) -> None:
        """Note that a refresh, which started at `began`, has read the cache and so renewed it."""
        warming.prefix = warming.cache.renew(warming.prefix, began)
        self._misses.pop(warming.backend.id, None)

    def missed(self, backend: Backend, how: str, now: float) -> bool:
        """Note that a refresh did not just read the cache. Return whether a suspension begins."""
        misses = self._misses.setdefault(backend.id, MissedRefreshes())
        if len(self._misses) > _MAX_BACKENDS:
            del self._misses[next(iter(self._misses))]
        if now < misses.suspended_until:
            return False  # It was already under way when the suspension began.
        misses.count += 1
        misses.last = how
        if misses.count < MISSES_IN_A_ROW:
            return False
        seconds = FIRST_SUSPENSION * 2 ** (misses.count - MISSES_IN_A_ROW)
        misses.suspended_until = now + min(seconds, LONGEST_SUSPENSION)
        return True

    def suspended(self, now: float) -> dict[str, MissedRefreshes]:
        """Return the backends that get no refreshes at present, by name."""
        return {name: each for name, each in self._misses.items() if now < each.suspended_until}

    def forget_misses(self) -> None:
        """Forget all missed refreshes, which ends every suspension. A reload does this."""
        self._misses.clear()

    def resumed(self, warming: Warming, at: float, backend: Backend, cache_read: int) -> float:
        """Learn from a pause that a turn has ended, and return the dollars that refreshes spared.

        That turn began `at`, went to `backend`, and read `cache_read` tokens from its cache.
        """
        prefix = warming.prefix
        pause = Pause(min(at - prefix.written_at, ENDLESS), prefix.cached)
        read = 0
        if pause.seconds > prefix.life and prefix.is_warm(at):
            if backend.id == warming.backend.id:
                read = min(cache_read, prefix.cached)
            pause = replace(pause, share_read=read / prefix.cached)
        self.pauses.add(pause)
        return rewrite_cost(warming.backend.prices, read) if read else 0.0

    def abandoned(self, warming: Warming) -> None:
        """Learn from a pause that no turn has ended in time."""
        self.pauses.add(Pause(ENDLESS, warming.prefix.cached))
