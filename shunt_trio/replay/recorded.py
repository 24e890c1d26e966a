"""What sessions cost as they were recorded, and what keep-warm would have done to that."""

import math

from msgspec import Struct

from shunt_trio.config.resolved import Config
from shunt_trio.cost.pauses import rewrite_cost
from shunt_trio.cost.prices import by_model, price
from shunt_trio.cost.prompt_cache import Prompt, PromptCache
from shunt_trio.replay.keep_warm import SimulatedKeepWarm
from shunt_trio.replay.requests import RecordedTurn


class Recorded(Struct):
    """One session, or the sum of many."""

    cost: float = 0.0
    unpriced_turns: int = 0
    keep_warm_saving: float = 0.0  # less what its refreshes cost
    first_at: float = math.inf
    last_at: float = -math.inf
    caches: dict[bytes, PromptCache] = {}  # of one session, by agent, as keep-warm leaves them

    def take(
        self, turn: RecordedTurn, model: str, config: Config, keep_warm: SimulatedKeepWarm
    ) -> None:
        """Add a turn that `model` answered."""
        costs = [
            price(config.catalog_entry(name), usage, turn.cache_life)
            for name, usage in by_model(model, turn.usage)
        ]
        self.cost += sum(filter(None, costs))
        self.unpriced_turns += None in costs
        self.first_at, self.last_at = min(self.first_at, turn.at), max(self.last_at, turn.at)

        cost_before = keep_warm.cost
        backend, usage = config.backend(config.server.default_provider, model), turn.usage
        cache = self.caches.setdefault(turn.hints.agent, PromptCache())
        ended = keep_warm.before(turn)
        held = 0 if turn.compacted or not ended else cache.last_tokens(backend, turn.at)
        rewritten = max(min(usage.cache_creation, held - usage.cache_read), 0)
        if ended and turn.at - ended.prefix.written_at > ended.prefix.life:
            self.keep_warm_saving += rewrite_cost(backend.prices, rewritten)
        prompt = Prompt(turn.history.messages, turn.at, turn.cache_life, turn.compacted)
        cache.write(backend, prompt, usage)
        keep_warm.after(turn, ended, cache, backend, usage.cache_read + rewritten)
        self.keep_warm_saving -= keep_warm.cost - cost_before

    def end_session(self, keep_warm: SimulatedKeepWarm) -> None:
        """Pay for the refreshes after the last turn, as a transcript does not say when it ended."""
        cost_before = keep_warm.cost
        keep_warm.end_session()
        self.keep_warm_saving -= keep_warm.cost - cost_before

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
