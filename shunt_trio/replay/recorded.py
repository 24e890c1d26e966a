"""What sessions cost as they were recorded, and what keep-warm would have done to that."""

import math
from typing import NamedTuple

from msgspec import Struct, field

from shunt_trio.config.resolved import Config
from shunt_trio.config.schema import CatalogEntry
from shunt_trio.cost.pauses import ENDLESS, INTERVAL, Pause, Pauses, read_cost, rewrite_cost
from shunt_trio.cost.prices import by_model, price
from shunt_trio.replay.requests import RecordedTurn
from shunt_trio.wire.markers import SHORT_LIFE


class _LastTurn(NamedTuple):
    at: float
    tokens: int
    entry: CatalogEntry | None
    is_attended: bool  # if not, it is kept warm only while a tool call is pending


class Warming(Struct):
    """The server's keep-warm, on a transcript's clock."""

    pauses: Pauses = field(default_factory=Pauses)
    cost: float = 0.0
    last: dict[bytes, _LastTurn] = {}  # by agent

    def resume(self, turn: RecordedTurn) -> tuple[float, int] | None:
        """If refreshes kept the cache for this turn: when the last was, and how many tokens."""
        last = self.last.pop(turn.hints.agent, None)
        if last is None or (turn.history.is_human_turn and not last.is_attended):
            return None
        pause = Pause(min(turn.at - last.at, ENDLESS), last.tokens)
        refreshes = self._refresh(pause, last)
        return (
            (last.at + refreshes * INTERVAL, last.tokens) if pause.is_bridged(refreshes) else None
        )

    def pause(self, turn: RecordedTurn, entry: CatalogEntry | None) -> None:
        if turn.cache_life == SHORT_LIFE:
            is_attended = not (turn.hints.agent or turn.hints.is_unattended)
            self.last[turn.hints.agent] = _LastTurn(turn.at, turn.usage.prompt, entry, is_attended)

    def end_session(self, *, is_known: bool = False) -> None:
        """A transcript does not say when its client was closed, so refreshes go on in vain."""
        if (last := self.last.get(b"")) and last.is_attended and not is_known:
            self._refresh(Pause(ENDLESS, last.tokens), last)
        self.last.clear()

    def _refresh(self, pause: Pause, last: _LastTurn) -> int:
        if pause.seconds <= INTERVAL:
            return 0
        refreshes = pause.refreshes(self.pauses.horizon(last.entry))
        self.cost += refreshes * read_cost(last.entry, last.tokens)
        self.pauses.add(pause)
        return refreshes


class Recorded(Struct):
    """One session, or the sum of many."""

    cost: float = 0.0
    unpriced_turns: int = 0
    keep_warm_saving: float = 0.0  # less what its refreshes cost
    first_at: float = math.inf
    last_at: float = -math.inf

    def take(self, turn: RecordedTurn, model: str, config: Config, warming: Warming) -> None:
        """`model` is the one that answered."""
        entry, before = config.catalog_entry(model), warming.cost
        costs = [
            price(config.catalog_entry(name), usage, turn.cache_life)
            for name, usage in by_model(model, turn.usage)
        ]
        self.cost += sum(filter(None, costs))
        self.unpriced_turns += None in costs
        last = warming.last.get(turn.hints.agent)
        is_read = last and last.entry is entry and not turn.compacted
        if (kept := warming.resume(turn)) and is_read:
            rewritten = min(turn.usage.cache_creation, kept[1] - turn.usage.cache_read)
            self.keep_warm_saving += rewrite_cost(entry, max(rewritten, 0))
        if turn.usage.prompt > turn.usage.input:
            warming.pause(turn, entry)
        self.keep_warm_saving -= warming.cost - before
        self.first_at, self.last_at = min(self.first_at, turn.at), max(self.last_at, turn.at)

    def end_session(self, warming: Warming) -> None:
        before = warming.cost
        warming.end_session()
        self.keep_warm_saving -= warming.cost - before

    def add(self, other: "Recorded") -> None:
        self.cost += other.cost
        self.unpriced_turns += other.unpriced_turns
        self.keep_warm_saving += other.keep_warm_saving
        self.first_at = min(self.first_at, other.first_at)
        self.last_at = max(self.last_at, other.last_at)

    def as_json(self) -> dict[str, float | None]:
        """Nothing is drawn from a part of the turns."""
        if self.unpriced_turns:
            return {"recorded_cost": None, "keep_warm_cost": None}
        return {"recorded_cost": self.cost, "keep_warm_cost": self.cost - self.keep_warm_saving}
