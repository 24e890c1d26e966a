"""Which targets served a session, and when: where its prompt caches are warm."""

from msgspec import Struct

from shunt_trio.config.routers import ModelId
from shunt_trio.routing.base import Turn
from shunt_trio.wire.caching import LONG_LIFE
from shunt_trio.wire.usage import Usage

TOLERATED_MISSES = 1


class Visit(Struct):
    messages: int
    at: float
    prompt: int = 0  # tokens, once the answer has said


class Trail(Struct):
    last: ModelId | None = None
    visits: dict[ModelId, Visit] = {}
    misses: int = 0  # bookmarks in a row that did not find their cache
    too_long: tuple[ModelId, int] | None = None  # a target, and a body size that it refused

    @property
    def bookmarks_work(self) -> bool:
        return self.misses <= TOLERATED_MISSES

    def is_compacted(self, turn: Turn) -> bool:
        """Without hint headers, only a history that shrank shows it."""
        before = self.visits[self.last].messages if self.last else 0
        return turn.hints.compacted or len(turn.history.messages) < before

    def overflowed(self, target: ModelId, turn: Turn) -> None:
        self.too_long = (target, len(turn.request.body))

    def too_small_for(self, turn: Turn) -> ModelId | None:
        """The target that has refused a request no larger than this one."""
        if self.too_long and len(turn.request.body) >= self.too_long[1]:
            return self.too_long[0]
        return None

    def return_to(self, target: ModelId, turn: Turn) -> Visit | None:
        """The target's last visit, if it has been away since and its cache may still be warm."""
        visit = self.visits.get(target)
        if not visit or self.last == target or self.is_compacted(turn):
            return None
        has_grown = 0 < visit.messages < len(turn.history.messages)
        return visit if has_grown and turn.now - visit.at <= turn.cache_life else None

    def arrive(self, target: ModelId, turn: Turn) -> Visit:
        since = turn.now if self.is_compacted(turn) else turn.now - LONG_LIFE
        self.visits = {model: v for model, v in self.visits.items() if v.at > since}
        self.visits[target] = visit = Visit(len(turn.history.messages), turn.now)
        self.last = target
        if self.too_long and not self.too_small_for(turn):
            self.too_long = None
        return visit

    def check_bookmark(self, earlier: Visit, usage: Usage) -> bool:
        hit = usage.cache_read * 2 >= earlier.prompt
        self.misses = 0 if hit else self.misses + 1
        return hit
