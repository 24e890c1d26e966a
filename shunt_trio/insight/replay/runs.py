"""Recorded requests through the server's own routers, priced by a model of the prompt cache."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NoReturn

from msgspec import Struct, field

from shunt_trio.config.resolved import Config, Hop
from shunt_trio.config.routers import ModelId
from shunt_trio.config.schema import CatalogEntry, Model
from shunt_trio.insight.ledger import Entry, Totals, agent_name
from shunt_trio.insight.prices import Dollars, PromptCache, modelled, price
from shunt_trio.insight.replay.steps import Step
from shunt_trio.routing.base import Decision, Tier, Turn
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.routing.facts import Flipped, Staged
from shunt_trio.wire.history import History
from shunt_trio.wire.request import Request
from shunt_trio.wire.usage import Usage

LOOKBACK_BLOCKS = 20  # how far before a marker Anthropic looks for a cached prefix
PREAMBLE_TOKENS = 15_000  # the system prompt and the tools, which have markers of their own

_NO_REQUEST = Request({}, b"{}")


def why_not_replayable(model: Model) -> str | None:
    tables = [table for table in (model.router, model.subagents) if table]
    if any(table.judges for table in tables):
        return "it needs a judge"
    return None if model.router and model.router.tiers else "it is not a router with two tiers"


class Row(Struct, gc=False):
    entry: Entry
    calls: str  # those whose results the turn brought, with `!` after a failure


class Run(Struct):
    """What one router made of one session."""

    totals: Totals = field(default_factory=Totals)
    capable_turns: int = 0
    cheaper_turns: int = 0  # that really ran on a model cheaper than the capable one
    flips: int = 0
    last_at: float = float("-inf")
    unpriced: set[str] = set()
    rows: list[Row] = []  # in the order of time, if they were asked for


class _Cache(PromptCache):
    blocks: int = 0
    note: bytes = b""  # what the router added to the system prompt


class _Agent(Struct):
    """The prompt caches of one conversation under one router."""

    caches: dict[tuple[str, str], _Cache] = {}
    baseline: PromptCache = field(default_factory=PromptCache)
    last_cache: _Cache | None = None
    last_tier: Tier | None = None

    def serve(self, step: Step, hop: Hop, note: bytes, *, is_bookmarked: bool) -> Usage:
        if step.compacted:
            self.caches.clear()
        cache = self.caches.setdefault((hop.upstream.name, hop.backend), _Cache())
        cached = cache.serve(step.usage.prompt, step.at, step.cache_life)
        is_far = cache is not self.last_cache and step.blocks - cache.blocks > LOOKBACK_BLOCKS
        if note != cache.note or (is_far and not is_bookmarked and hop.is_claude):
            cached = min(cached, PREAMBLE_TOKENS)
        cache.blocks, cache.note, self.last_cache = step.blocks, note, cache
        return modelled(step.usage.prompt, cached, step.usage.output)

    def serve_baseline(self, step: Step) -> Usage:
        prompt = step.usage.prompt
        cached = self.baseline.serve(prompt, step.at, step.cache_life, compacted=step.compacted)
        return modelled(prompt, cached, step.usage.output)


class _Offline:
    """The `Models` of routers that ask nobody."""

    async def ask(self, *arguments: object) -> NoReturn:
        raise AssertionError("a router without a judge has called a model")

    hold = ask


class _Lane:
    """One router's way through one session."""

    def __init__(self, config: Config, dispatcher: Dispatcher, model: ModelId) -> None:
        self.run = Run()
        self._config, self._dispatcher, self._model = config, dispatcher, model
        tiers, entry = dispatcher.tiers(model), config.models[model]
        assert tiers
        self._tiers = {tier.of(tiers): tier for tier in reversed(Tier)}
        targets = (*tiers, *(entry.subagents.answerers if entry.subagents else ()))
        self._hops = {target: config.chain(target)[0] for target in targets}
        self._capable = self._hops[tiers.capable]
        self._agents: defaultdict[bytes, _Agent] = defaultdict(_Agent)

    async def take(self, step: Step) -> Entry:
        turn = Turn(self._model, step.hints, _NO_REQUEST, step.at)
        turn.history, turn.cache_life, turn.is_side = step.history, step.cache_life, False
        turn.tools_called = step.history.tools_called
        decision = await self._decide(turn, step.usage.prompt)
        target, agent = decision.target, self._agents[step.hints.agent]
        bookmark = self._dispatcher.bookmark(turn, target)
        note = bytes(decision.request.raw("system")) if decision.request else b""
        usage = agent.serve(step, self._hops[target], note, is_bookmarked=bookmark is not None)
        self._dispatcher.served(turn, target, bookmark)(usage)

        run, tier, facts = self.run, self._tiers.get(target), turn.facts
        staged = next((fact for fact in facts if type(fact) is Staged), None)
        entry = Entry(
            n=run.totals.turns + 1,
            at=step.at,
            target=target,
            status=200,
            prompt=usage.prompt,
            output=usage.output,
            cost=self._price(self._hops[target], usage, step),
            baseline=self._price(self._capable, agent.serve_baseline(step), step),
            tier=tier,
            source=decision.source,
            signals=staged.signals if staged else None,
        )
        run.totals.add(entry)
        run.capable_turns += tier is Tier.CAPABLE
        run.cheaper_turns += _is_cheaper(self._config.catalog_entry(step.model), self._capable)
        if agent.last_tier not in (None, tier):
            # A router with pins says so itself: a change after its pin expired is no flip.
            run.flips += not staged or any(type(fact) is Flipped for fact in facts)
        run.last_at, agent.last_tier = max(run.last_at, step.at), tier
        return entry

    async def _decide(self, turn: Turn, prompt: int) -> Decision:
        plan = self._dispatcher.plan(turn)
        assert plan
        decision = await plan.settle(_Offline())
        catalog = self._hops[decision.target].catalog
        if catalog and catalog.context_window and prompt > catalog.context_window:
            return self._dispatcher.roomier(turn, decision.target) or decision
        return decision

    def _price(self, hop: Hop, usage: Usage, step: Step) -> Dollars:
        cost = price(hop.catalog, usage, step.cache_life)
        if cost is None:
            self.run.unpriced.add(hop.backend)
        return cost


def _is_cheaper(entry: CatalogEntry | None, than: Hop) -> bool:
    ours, theirs = (each.input_price if each else None for each in (entry, than.catalog))
    return ours is not None and theirs is not None and ours < theirs


async def replay_session(
    config: Config,
    dispatcher: Dispatcher,
    models: list[ModelId],
    steps: Iterable[Step],
    *,
    keep_rows: bool = False,
) -> list[Run]:
    """A run for each of `models`. The dispatcher must not have seen the session before."""
    lanes = [_Lane(config, dispatcher, model) for model in models]
    for step in steps:
        calls = _calls(step.history) if keep_rows else ""
        for lane in lanes:
            entry = await lane.take(step)
            if keep_rows:
                entry.agent = agent_name(step.hints)
                lane.run.rows.append(Row(entry, calls))
    for lane in lanes:
        lane.run.rows.sort(key=lambda row: row.entry.at)
        for number, row in enumerate(lane.run.rows, 1):
            row.entry.n = number
    return [lane.run for lane in lanes]


def _calls(history: History) -> str:
    last = history.messages[-2:]
    names = {call.id: call.name for message in last for call in message.calls}
    results = last[-1].results if last else []
    words = [f"{names.get(result.tool_use_id, '?')}{'!' * result.failed}" for result in results]
    return " ".join(words + ["(prompt)"] * history.is_human_turn)
