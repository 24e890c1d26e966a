"""Works out what sessions cost as they were recorded, and what that money went on."""

import math
from functools import lru_cache, partial

from msgspec import Struct, field
from msgspec.structs import replace

from shunt_trio.config.resolved import Backend, Config
from shunt_trio.cost.causes import Finding, find_miss
from shunt_trio.cost.miss import Cause, Miss
from shunt_trio.cost.parts import Parts, split
from shunt_trio.cost.prices import Dollars, by_model, price
from shunt_trio.cost.prompt_cache import Prompt, input_cost
from shunt_trio.replay.keep_warm import AddedKeepWarm, Billed, Refreshes
from shunt_trio.replay.requests import RecordedTurn
from shunt_trio.wire.markers import LONG_LIFE
from shunt_trio.wire.usage import Usage


class Rewrites(Struct):
    """The cache misses that had one cause."""

    misses: int = 0
    tokens: int = 0
    dollars: float = 0.0


class Recorded(Struct):
    """The sums of one session as it was recorded, or of many."""

    sessions: int = 0
    turns: int = 0
    unpriced_turns: int = 0
    estimated_turns: int = 0  # whose output is an estimate
    guessed_turns: int = 0  # that name only a router, and not the model that answered
    head_start: float = 0.0  # the dollars that first turns saved by reading an earlier cache
    unpriced: set[str] = set()  # the models that have no price
    parts: Parts = field(default_factory=Parts)
    causes: dict[Cause, Rewrites] = {}
    keep_warm: Refreshes = field(default_factory=Refreshes)  # had it been running
    first_at: float = math.inf
    last_at: float = -math.inf

    @property
    def cost(self) -> Dollars:
        """What the turns cost. It is unknown if any of them has no price."""
        return None if self.unpriced_turns else self.parts.total

    def add(self, more: "Recorded") -> None:
        """Add the sums of further sessions to these."""
        self.sessions += more.sessions
        self.turns += more.turns
        self.unpriced_turns += more.unpriced_turns
        self.estimated_turns += more.estimated_turns
        self.guessed_turns += more.guessed_turns
        self.head_start += more.head_start
        self.unpriced |= more.unpriced
        self.parts += more.parts
        for cause, rewrites in more.causes.items():
            self.add_rewrites(cause, rewrites)
        self.keep_warm.add(more.keep_warm)
        self.first_at = min(self.first_at, more.first_at)
        self.last_at = max(self.last_at, more.last_at)

    def add_rewrites(self, cause: Cause, more: Rewrites) -> None:
        """Count further cache misses under their cause."""
        sums = self.causes.setdefault(cause, Rewrites())
        sums.misses += more.misses
        sums.tokens += more.tokens
        sums.dollars += more.dollars


class AsRecorded:
    """Prices each turn at the model that answered it, with the tokens that it reported."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._backend = lru_cache(64)(partial(config.backend, config.server.default_provider))
        self._keep_warm = AddedKeepWarm()
        self._session = Recorded(sessions=1)

    def take(self, turn: RecordedTurn, model: str) -> None:
        """Add a turn that `model` answered. That is a guess if the turn names only a router."""
        session, backend, usage = self._session, self._backend(model), turn.usage
        if usage.cache_creation_1h is None and turn.cache_life == LONG_LIFE:
            usage = replace(usage, cache_creation_1h=usage.cache_creation)
        miss = self._miss(turn, backend, usage)
        if miss:
            session.add_rewrites(miss.cause, Rewrites(1, miss.tokens, miss.dollars or 0.0))
        if turn.hints.agent not in self._keep_warm.last:
            session.head_start += _saved_by_reading(backend, usage.cache_read, turn.cache_life)
        unpriced = set()
        for index, (name, used) in enumerate(by_model(model, usage)):
            entry = self._config.catalog_entry(name)
            dollars = price(entry, used, turn.cache_life)
            if dollars is None:
                unpriced.add(name)
            elif index == 0:
                session.parts += split(entry, used, dollars, miss)
            else:  # a pass that the provider made on the side
                session.parts += Parts(other=dollars)
        session.turns += 1
        session.unpriced |= unpriced
        session.unpriced_turns += bool(unpriced)
        session.estimated_turns += usage.is_estimate
        session.guessed_turns += model != turn.model
        session.first_at = min(session.first_at, turn.at)
        session.last_at = max(session.last_at, turn.at)
        self._keep_warm.take(Billed(turn, backend, usage))

    def end_session(self) -> Recorded:
        """Return the sums of the turns since the last call."""
        session, self._session = self._session, Recorded(sessions=1)
        session.keep_warm = self._keep_warm.end_session()
        return session

    def _miss(self, turn: RecordedTurn, backend: Backend, usage: Usage) -> Miss | None:
        """Return the turn's cache miss, if it had one, with the cause that the transcript shows."""
        billed = self._keep_warm.last.get(turn.hints.agent)
        if billed is None or usage.cache_read >= billed.usage.prompt - billed.usage.input > 0:
            return None  # It has read all that was cached, as most turns do.
        before, last = billed.turn, billed.cache().last_turn
        if last and before.model == turn.model:
            # Behind a router, a transcript does not show whether another model answered.
            last = replace(last, holder=backend.id)
        prompt = Prompt((), turn.at, turn.cache_life, turn.compacted)
        found = find_miss(last, backend, prompt, usage, compare=partial(_compare, before, turn))
        return Miss(found.cause, found.tokens, found.dollars) if found else None


def _saved_by_reading(backend: Backend, tokens: int, life: int) -> float:
    """Return how much less it costs to read `tokens` from the cache than to write them there."""
    written, read = (input_cost(backend, tokens, cached, life) for cached in (0, tokens))
    return (written or 0.0) - (read or 0.0)


def _compare(before: RecordedTurn, turn: RecordedTurn, unexplained: Finding) -> Finding:
    """Blame a miss on the effort or the speed if that changed. A transcript shows no more."""
    has_new_effort = bool(before.effort and turn.effort) and before.effort != turn.effort
    if has_new_effort or before.usage.is_fast != turn.usage.is_fast:
        return replace(unexplained, cause=Cause.SETTINGS_CHANGED)
    return unexplained
