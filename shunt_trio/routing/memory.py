"""What routing remembers across a reload. All else is rebuilt with the routers."""

import random

from msgspec import Struct

from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import ModelId
from shunt_trio.routing.judge import Budget
from shunt_trio.routing.pins import Pins
from shunt_trio.routing.store import Key, Store
from shunt_trio.routing.trails import Trail


class Dice:
    """The next draw is made ahead, so that a plan can read it without a write."""

    def __init__(self, seed: int | None, fingerprint: object) -> None:
        self.fingerprint = fingerprint
        self._generator = random.Random(seed)
        self.roll()

    def roll(self) -> None:
        self.upcoming = self._generator.getrandbits(64)


class Memory:
    def __init__(self) -> None:
        self.pins = Pins()
        self.stage_budgets: Store[Budget] = Store()
        self.trails: Store[Trail] = Store()
        self.dice: dict[ModelId, Dice] = {}

    def adopt(self, config: Config) -> None:
        """Forget what belongs to routers that were edited or removed."""
        tables = {model.id: model.router for model in config.models.values()}

        def is_current(key: Key, fingerprint: object) -> bool:
            return fingerprint == tables.get(key.model)

        self.pins.keep_only(lambda key, pin: is_current(key, pin.fingerprint))
        self.stage_budgets.keep_only(lambda key, budget: is_current(key, budget.fingerprint))
        self.dice = {model: dice for model, dice in self.dice.items() if tables.get(model)}


class Context(Struct, frozen=True):
    """What a router is built with, beside its table."""

    model: ModelId
    config: Config
    memory: Memory
