"""The ways to run Claude Code that replay compares: one model alone, or a router.

Each option is given the turns of one session after another, oldest first, and returns a `Tally` for
each session. It carries over what the gateway would: the user's pauses, and a budget's spend.
"""

from collections import defaultdict
from datetime import date

from msgspec import Struct, field
from msgspec.structs import replace

from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.routers import Adaptive, ModelId, Tiers
from shunt_trio.config.schema import Budget, Model
from shunt_trio.cost.allowances import of_budget
from shunt_trio.cost.prices import Dollars, by_model, plus, price
from shunt_trio.cost.prompt_cache import with_cached
from shunt_trio.ledger.rows import TimelineEntry
from shunt_trio.replay.keep_warm import AddedKeepWarm, Billed, Refreshes, SimulatedKeepWarm
from shunt_trio.replay.requests import RecordedTurn
from shunt_trio.replay.simulation import Replayer
from shunt_trio.routing.base import Tier
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.routing.state import State
from shunt_trio.wire.markers import SHORT_LIFE
from shunt_trio.wire.message import History
from shunt_trio.wire.usage import Usage

_ROUNDING = 1e-9  # dollars


class Tally(Struct):
    """The sums of one option, over one session or over many."""

    turns: int = 0
    capable_turns: int = 0
    flips: int = 0
    over_budget_turns: int = 0  # that came when a budget was used up
    plain_cost: Dollars = 0.0  # without keep-warm
    baseline: Dollars = 0.0  # of the capable model alone, without keep-warm
    keep_warm: Refreshes = field(default_factory=Refreshes)
    unpriced: set[str] = set()  # the models that have no price
    # The sessions whose `cost`, and whose `plain_cost`, is above their baseline.
    costlier_sessions: int = 0
    plainly_costlier_sessions: int = 0

    @property
    def cost(self) -> Dollars:
        """What the turns cost with keep-warm, its refreshes included."""
        return plus(self.plain_cost, self.keep_warm.cost - self.keep_warm.spared)

    def add_session(self, session: "Tally") -> None:
        """Add the sums of one more session to these."""
        self.turns += session.turns
        self.capable_turns += session.capable_turns
        self.flips += session.flips
        self.over_budget_turns += session.over_budget_turns
        self.plain_cost = plus(self.plain_cost, session.plain_cost)
        self.baseline = plus(self.baseline, session.baseline)
        self.keep_warm.add(session.keep_warm)
        self.unpriced |= session.unpriced
        self.costlier_sessions += _is_above(session.cost, session.baseline)
        self.plainly_costlier_sessions += _is_above(session.plain_cost, session.baseline)

    def price(self, backend: Backend, usage: Usage, life: int, config: Config) -> Dollars:
        """Return the price of an answer, and take note of any model in it that has none."""
        if backend.prices and backend.prices.is_priced and not usage.passes:
            return price(backend.prices, usage, life)
        total: Dollars = 0.0
        for model, used in by_model(backend.priced_as, usage):
            dollars = price(config.catalog_entry(model), used, life)
            if dollars is None:
                self.unpriced.add(model)
            total = plus(total, dollars)
        return total


def _is_above(cost: Dollars, baseline: Dollars) -> bool:
    """Return whether both amounts are known, and `cost` is higher by more than a rounding error."""
    return cost is not None and baseline is not None and cost > baseline + _ROUNDING


class ModelAlone:
    """Prices sessions as if one model had served every turn, with keep-warm and without."""

    def __init__(self, config: Config, target: ModelId) -> None:
        self.target = target
        self.backend = config.chain(target)[0]
        self.total = Tally()
        self._config = config
        self._keep_warm = AddedKeepWarm()
        self._session = Tally()

    def take(self, turn: RecordedTurn) -> Dollars:
        """Add a turn, and return what it costs without keep-warm."""
        last, session = self._keep_warm.last.get(turn.hints.agent), self._session
        held = 0
        if last and not turn.compacted:
            held = last.usage.prompt
            if turn.at - last.turn.at > SHORT_LIFE:  # no cache expires sooner
                held = last.cache().last_tokens(self.backend, turn.at)
        usage = with_cached(turn.usage, min(held, turn.usage.prompt), turn.cache_life)
        cost = session.price(self.backend, usage, turn.cache_life, self._config)
        session.turns += 1
        session.plain_cost = plus(session.plain_cost, cost)
        self._keep_warm.take(Billed(turn, self.backend, usage))
        return cost

    def end_session(self) -> Tally:
        """Return the sums of the turns since the last call."""
        session, self._session = self._session, Tally()
        session.capable_turns, session.baseline = session.turns, session.plain_cost
        session.keep_warm = self._keep_warm.end_session()
        return session


class TurnRow(Struct, gc=False):
    """One turn under a router, for a table or a timeline."""

    entry: TimelineEntry
    calls: str  # those whose results the turn brought, with `!` after a failure
    plain_cost: Dollars  # without keep-warm


class RouterOption:
    """Prices sessions as a router would serve them on an API key, with keep-warm and the budget."""

    def __init__(self, config: Config, model: ModelId, *, is_paced: bool = False) -> None:
        """Simulate the router `model`. With `is_paced`, it is given `pace = "always"`."""
        self.model, self.is_paced = model, is_paced
        self.total = Tally()
        self.rows: list[TurnRow] = []  # of the present session, if they are wanted
        self._config = _with_pacing(config, model) if is_paced else config
        self.tiers = _tiers(config.models[model])
        self._keep_warm = SimulatedKeepWarm() if config.server.keep_warm else None
        self._budget = config.file.budget if has_budget(config) else None
        self._spent: defaultdict[date, float] = defaultdict(float)
        self._last_at = 0.0
        self.begin_session()

    def begin_session(self) -> None:
        """Get ready for a session that the router has not seen."""
        dispatcher = Dispatcher(self._config, State(), notes_baselines=False)
        self._replayer = Replayer(self._config, dispatcher, self.model, self._keep_warm)
        self._session, self.rows = Tally(), []

    async def take(self, turn: RecordedTurn, baseline: Dollars, *, keeps_row: bool) -> str:
        """Route a turn, add it to the session's sums, and return the id of the model that answered.

        `baseline` is the turn's cost on the capable model. With `keeps_row`, the turn is added to
        `rows`.
        """
        session, budget = self._session, self._budget
        windows = of_budget(budget, self._spent_between, turn.at, turn.at) if budget else []
        served = await self._replayer.take(turn, windows)
        cost = session.price(served.backend, served.usage, turn.cache_life, self._config)
        plain_cost = cost
        if served.was_kept_warm:
            unread = with_cached(served.usage, 0, turn.cache_life)
            plain_cost = session.price(served.backend, unread, turn.cache_life, self._config)
            session.keep_warm.spared += (plain_cost or 0.0) - (cost or 0.0)
        session.turns += 1
        session.capable_turns += served.tier is Tier.CAPABLE
        session.flips += served.is_flip
        session.over_budget_turns += any(window.used >= 1 for window in windows)
        session.plain_cost = plus(session.plain_cost, plain_cost)
        session.baseline = plus(session.baseline, baseline)
        if budget:
            self._spent[date.fromtimestamp(turn.at)] += cost or 0.0
        if keeps_row:
            entry = served.entry()
            entry.baseline = baseline
            self.rows.append(TurnRow(entry, _calls(turn.history), plain_cost))
        self._last_at = turn.at
        return served.backend.model

    def end_session(self) -> Tally:
        """Return the session's sums, and number its `rows` in the order of time."""
        session = self._session
        if self._keep_warm:
            session.keep_warm.add(self._keep_warm.end_session())
        if self._budget and session.turns:
            self._spent[date.fromtimestamp(self._last_at)] += session.keep_warm.cost
        self.rows.sort(key=lambda row: row.entry.at)
        for number, row in enumerate(self.rows, 1):
            row.entry.n = number
        return session

    def _spent_between(self, start: date, end: date) -> float:
        """Return the dollars spent so far from one day up to another, which is left out."""
        days = map(date.fromordinal, range(start.toordinal(), end.toordinal()))
        return sum([self._spent.get(day, 0.0) for day in days])


def has_budget(config: Config) -> bool:
    """Return whether the config's `[budget]` sets any amount."""
    return config.file.budget != Budget()


def routed_options(config: Config, models: list[ModelId]) -> list[RouterOption]:
    """Return an option for each router, and under a budget a second for each that can be paced."""
    options = []
    for model in models:
        options.append(RouterOption(config, model))
        router = config.models[model].router
        if has_budget(config) and isinstance(router, Adaptive) and router.pace != "always":
            options.append(RouterOption(config, model, is_paced=True))
    return options


def _tiers(model: Model) -> Tiers:
    """Return the two tiers between which a model's router chooses. It must have such a router."""
    assert model.router and model.router.tiers
    return model.router.tiers


def _with_pacing(config: Config, model: ModelId) -> Config:
    """Return the config with `pace = "always"` for this `adaptive` router."""
    entry = config.models[model]
    assert isinstance(entry.router, Adaptive)
    paced = replace(entry, router=replace(entry.router, pace="always"))
    return replace(config, models=config.models | {model: paced})


def _calls(history: History) -> str:
    """Name the tool calls whose results a turn brings, and say if a person's prompt is in it."""
    last = history.messages[-2:]
    names = {call.id: call.name for message in last for call in message.calls}
    results = last[-1].results if last else []
    words = []
    for result in results:
        name = str(names.get(result.tool_use_id, "?"))
        words.append(f"{name}!" if result.failed else name)
    if history.is_human_turn:
        words.append("(prompt)")
    return " ".join(words)
