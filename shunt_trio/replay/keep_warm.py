"""Simulates keep-warm on a transcript's times, with the server's policy. Every refresh hits."""

import math
from collections import Counter

from msgspec import Struct, field

from shunt_trio.config.resolved import Backend
from shunt_trio.cost.keep_warm import Policy, Warming, why_not_kept
from shunt_trio.cost.parts import cost_above_read
from shunt_trio.cost.pauses import INTERVAL, read_cost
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


class _Paused(Struct, gc=False):
    """A conversation between two turns."""

    hints: Hints
    warming: Warming


class SimulatedKeepWarm:
    """Keeps the caches of one user's sessions warm. It learns from them, so give them in order.

    Call `pause` after a turn, and `refresh_until` before the next. If that returns a prefix, call
    `resumed` once the turn is answered. After a session's last turn, call `end_session`.
    """

    def __init__(self) -> None:
        self._session = Refreshes()
        self._policy = Policy()
        self._paused: dict[bytes, _Paused] = {}  # by agent

    def pause(self, turn: RecordedTurn, cache: PromptCache, backend: Backend) -> None:
        """Begin the pause after `turn`, whose prompt `backend` has just put in `cache`."""
        last = cache.last_turn
        if last:
            warming = Warming(cache, backend, last.prefix)
            self._paused[turn.hints.agent] = _Paused(turn.hints, warming)

    def refresh_until(self, turn: RecordedTurn) -> Warming | None:
        """Make the refreshes of the pause that `turn` ends. Return its prefix, if any were due."""
        paused = self._paused.pop(turn.hints.agent, None)
        if paused is None or turn.at <= paused.warming.due:
            return None
        if _why_not_kept(paused, awaits_tool=not turn.history.is_human_turn):
            return None
        self._refresh(paused.warming, turn.at)
        return paused.warming

    def resumed(self, ended: Warming, turn: RecordedTurn, backend: Backend, read: int) -> bool:
        """Learn from a pause after which `backend` read `read` tokens of `turn` from its cache.

        Returns whether it could do so only thanks to the refreshes.
        """
        return self._policy.resumed(ended, turn.at, backend, read) > 0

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
    """Return why the server would not keep this paused cache warm, or None if it would."""
    hints, warming = paused.hints, paused.warming
    return why_not_kept(hints, warming.backend, warming.prefix, awaits_tool=awaits_tool)


class Billed(Struct, gc=False):
    """A turn, with what a backend billed for it when there was no keep-warm."""

    turn: RecordedTurn
    backend: Backend
    usage: Usage

    def cache(self) -> PromptCache:
        """Return the cache as this turn left it.

        It knows no messages, since a transcript's history only grows until it is compacted.
        """
        cache = PromptCache()
        cache.write(self.backend, Prompt((), self.turn.at, self.turn.cache_life), self.usage)
        return cache


class AddedKeepWarm:
    """Works out what keep-warm would add to turns that ran without it.

    That needs no second simulation where no router chooses, since a warm cache then changes nothing
    but the price of the turn that follows the pause.
    """

    def __init__(self) -> None:
        self.last: dict[bytes, Billed] = {}  # each agent's latest turn in the present session
        self._keep_warm = SimulatedKeepWarm()
        self._spared = 0.0

    def take(self, billed: Billed) -> None:
        """Add the session's next turn."""
        last = self.last.get(billed.turn.hints.agent)
        self.last[billed.turn.hints.agent] = billed
        if last and billed.turn.at - last.turn.at > INTERVAL:  # most pauses get no refresh
            self._bridge(last, billed)

    def end_session(self) -> Refreshes:
        """Return the sums of a session that is left open, and get ready for the next."""
        main = self.last.get(b"")
        if main:
            self._keep_warm.pause(main.turn, main.cache(), main.backend)
        session = self._keep_warm.end_session()
        session.spared, self._spared = self._spared, 0.0
        self.last.clear()
        return session

    def _bridge(self, last: Billed, billed: Billed) -> None:
        """Make the refreshes between two turns, and count the writes that they spare the second."""
        turn, backend, usage = billed.turn, billed.backend, billed.usage
        self._keep_warm.pause(last.turn, last.cache(), last.backend)
        ended = self._keep_warm.refresh_until(turn)
        if ended is None:
            return
        tokens = 0
        if not turn.compacted and turn.at - last.turn.at > ended.prefix.life:
            unread = ended.cache.last_tokens(backend, turn.at) - usage.cache_read
            tokens = max(min(usage.cache_creation, unread), 0)
            self._spared += cost_above_read(backend.prices, usage, tokens) or 0.0
        self._keep_warm.resumed(ended, turn, backend, usage.cache_read + tokens)
