"""Runs keep-warm on a transcript's clock: the server's own policy, with every refresh a hit."""

import math
from collections import Counter
from typing import NamedTuple

from msgspec import Struct, field

from shunt_trio.config.resolved import Backend
from shunt_trio.cost.keep_warm import Policy, Warming, why_not_kept
from shunt_trio.cost.parts import cost_above_read
from shunt_trio.cost.pauses import read_cost
from shunt_trio.cost.prompt_cache import NotKept, Prompt, PromptCache
from shunt_trio.replay.requests import RecordedTurn
from shunt_trio.wire.hints import Hints
from shunt_trio.wire.usage import Usage


class Refreshes(Struct):
    """What keep-warm cost and spared, in one session or in many."""

    cost: float = 0.0
    idle_cost: float = 0.0  # the part of `cost` that came after a session's last turn
    spared: float = 0.0  # the price of the writes that became reads; whoever prices turns sets it
    # The number of sessions that keep-warm does not cover, by the reason.
    not_kept: Counter[NotKept] = field(default_factory=Counter)

    def add(self, more: "Refreshes") -> None:
        """Add the sums of further sessions to these."""
        self.cost += more.cost
        self.idle_cost += more.idle_cost
        self.spared += more.spared
        self.not_kept += more.not_kept


class _Paused(NamedTuple):
    """A conversation between two turns."""

    hints: Hints
    warming: Warming


class SimulatedKeepWarm:
    """Keeps the caches of one user's sessions warm. It learns from them, so give them in order.

    Call `before` and `after` around each turn, and `end_session` after a session's last one.
    """

    def __init__(self) -> None:
        self._session = Refreshes()
        self._policy = Policy()
        self._paused: dict[bytes, _Paused] = {}  # by agent

    def before(self, turn: RecordedTurn) -> Warming | None:
        """Make the refreshes of the pause that `turn` ends. Return its prefix, if any were due."""
        paused = self._paused.pop(turn.hints.agent, None)
        if paused is None or turn.at <= paused.warming.due:
            return None
        if _why_not_kept(paused, awaits_tool=not turn.history.is_human_turn):
            return None
        self._refresh(paused.warming, turn.at)
        return paused.warming

    def after(
        self,
        turn: RecordedTurn,
        ended: Warming | None,
        cache: PromptCache,
        backend: Backend,
        cache_read: int,
    ) -> bool:
        """Start on the next pause. Return whether `turn` read the cache only thanks to refreshes.

        `ended` is what `before` returned, and `cache` already holds the turn's prompt.
        """
        spared = self._policy.resumed(ended, turn.at, backend, cache_read) if ended else 0.0
        last = cache.last_turn
        if last:
            warming = Warming(cache, backend, last.prefix)
            self._paused[turn.hints.agent] = _Paused(turn.hints, warming)
        return spared > 0

    def end_session(self) -> Refreshes:
        """Return what the session's refreshes cost.

        A transcript does not say when its client was closed. So the session is taken to be left
        open, and refreshes go on in vain until keep-warm gives up. Their price is `idle_cost`.
        """
        session, main = self._session, self._paused.get(b"")
        reason = main and _why_not_kept(main, awaits_tool=False)
        if reason:
            session.not_kept[reason] += 1
        elif main:
            session.idle_cost = self._refresh(main.warming, math.inf)
            self._policy.abandoned(main.warming)
        return self.close_session()

    def close_session(self) -> Refreshes:
        """Return the sums of a session that was closed right after its last turn."""
        session, self._session = self._session, Refreshes()
        self._paused.clear()
        return session

    def _refresh(self, warming: Warming, until: float) -> float:
        """Make each refresh that is due before `until`, and return what they cost."""
        cost = 0.0
        while warming.due < until and self._policy.why_stop(warming, warming.due) is None:
            cost += read_cost(warming.backend.prices, warming.prefix.cached)
            self._policy.hit(warming, warming.due)
        self._session.cost += cost
        return cost


def _why_not_kept(paused: _Paused, *, awaits_tool: bool) -> NotKept | None:
    hints, warming = paused
    return why_not_kept(hints, warming.backend, warming.prefix, awaits_tool=awaits_tool)


class AddedKeepWarm:
    """Works out what keep-warm would add to turns that ran without it.

    That needs no second simulation where no router chooses, since a warm cache then changes nothing
    but the price of the turn that follows the pause.
    """

    def __init__(self) -> None:
        self._keep_warm = SimulatedKeepWarm()
        self._caches: dict[bytes, PromptCache] = {}  # by agent
        self._spared = 0.0

    def cache_before(self, turn: RecordedTurn) -> PromptCache:
        """Return what the last turn of this conversation left cached, before any refresh."""
        return self._caches.get(turn.hints.agent) or PromptCache()

    def take(self, turn: RecordedTurn, backend: Backend, usage: Usage) -> None:
        """Add a turn for which `backend` billed `usage` without keep-warm."""
        ended = self._keep_warm.before(turn)
        spared_tokens = 0
        if ended and not turn.compacted and turn.at - ended.prefix.written_at > ended.prefix.life:
            unread = ended.cache.last_tokens(backend, turn.at) - usage.cache_read
            spared_tokens = max(min(usage.cache_creation, unread), 0)
            self._spared += cost_above_read(backend.prices, usage, spared_tokens) or 0.0
        # Only the last turn matters here, and a transcript's history changes only by compaction.
        cache = self._caches[turn.hints.agent] = PromptCache()
        cache.write(backend, Prompt((), turn.at, turn.cache_life), usage)
        self._keep_warm.after(turn, ended, cache, backend, usage.cache_read + spared_tokens)

    def end_session(self) -> Refreshes:
        """Return the sums of a session that is left open, and get ready for the next."""
        session = self._keep_warm.end_session()
        session.spared, self._spared = self._spared, 0.0
        self._caches.clear()
        return session
