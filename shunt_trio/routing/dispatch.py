"""What is common to all routers, for the server and for replay alike.

That is the overlay, side requests, cache bookmarks, and the other tier when a prompt is too long.
"""

from collections.abc import Callable
from typing import Any

from shunt_trio.config import routers as tables
from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import ModelId, Tiers
from shunt_trio.routing.adaptive import AdaptiveRouter
from shunt_trio.routing.advisor import AdvisorRouter
from shunt_trio.routing.base import Decision, Models, Plan, Router, Source, Turn
from shunt_trio.routing.classifier import CapabilityClassifier, CustomClassifier
from shunt_trio.routing.composite import CompositeRouter
from shunt_trio.routing.escalation import EscalationRouter
from shunt_trio.routing.facts import Bookmarked
from shunt_trio.routing.memory import Context, Memory
from shunt_trio.routing.noop import NoopRouter
from shunt_trio.routing.overlay import FixedOverlayRouter
from shunt_trio.routing.plan_execute import PlanExecuteRouter
from shunt_trio.routing.split import RandomRouter
from shunt_trio.routing.stage import StageRouter
from shunt_trio.routing.trails import Trail, Visit
from shunt_trio.wire.caching import with_bookmark
from shunt_trio.wire.request import Request
from shunt_trio.wire.usage import Usage

ROUTERS: dict[type, Callable[[Any, Context], Router]] = {
    tables.Adaptive: AdaptiveRouter,
    tables.Stage: StageRouter,
    tables.Auto: StageRouter,
    tables.Capability: CapabilityClassifier,
    tables.Custom: CustomClassifier,
    tables.Escalation: EscalationRouter,
    tables.Composite: CompositeRouter,
    tables.Advisor: AdvisorRouter,
    tables.PlanExecute: PlanExecuteRouter,
    tables.Random: RandomRouter,
    tables.Noop: NoopRouter,
    tables.FixedOverlay: FixedOverlayRouter,
    tables.JudgedOverlay: CustomClassifier,
}


class Dispatcher:
    """The routers of one config. Building it is what a reload does to `memory`."""

    def __init__(self, config: Config, memory: Memory) -> None:
        memory.adopt(config)
        self._config = config
        self._trails = memory.trails
        self.routers: dict[ModelId, Router] = {}
        self._overlays: dict[ModelId, Router] = {}
        for model in config.models.values():
            context = Context(model.id, config, memory)
            for table, built in ((model.router, self.routers), (model.subagents, self._overlays)):
                if table:
                    built[model.id] = ROUTERS[type(table)](table, context)

    def _is_diverted(self, turn: Turn) -> bool:
        return turn.model in self._overlays and turn.hints.delegated

    def algorithm(self, turn: Turn) -> str:
        table = self._config.models[turn.model].router
        return table.type if table and not self._is_diverted(turn) else "subagents"

    def tiers(self, model: ModelId) -> Tiers | None:
        entry = self._config.models.get(model)
        return entry.router.tiers if entry and entry.router else None

    def plan(self, turn: Turn) -> Plan | None:
        """None for a request that goes by its id alone."""
        if turn.model not in self.routers and turn.model not in self._overlays:
            return None
        router = (self._overlays if self._is_diverted(turn) else self.routers).get(turn.model)
        if turn.is_side and not isinstance(router, NoopRouter):
            return self._plan_side_request(turn, router)
        plan = router.plan(turn) if router else None
        return plan and self._skipping_overflow(turn, plan)

    def _plan_side_request(self, turn: Turn, router: Router | None) -> Plan | None:
        """It follows the work, whose prompt cache is warm."""
        entry = self._config.models[turn.model]
        offered = [t for table in (entry.router, entry.subagents) if table for t in table.answerers]
        trail = self._trails.get(turn.conversation_key)
        if trail and trail.last in offered and (router or turn.hints.agent):
            return Plan.fixed(Decision(trail.last, Source.SIDE_REQUEST))
        probe = Turn(turn.model, turn.hints, turn.request, turn.now, is_probe=True)
        target = router.plan(probe).target if router else None
        return Plan.fixed(Decision(target, Source.SIDE_REQUEST)) if target else None

    def _skipping_overflow(self, turn: Turn, plan: Plan) -> Plan:
        trail = self._trails.get(turn.conversation_key)
        target = trail.too_small_for(turn) if trail and not turn.is_probe else None
        roomier = self.roomier(turn, target) if target else None
        if roomier is None:
            return plan

        async def settle(models: Models) -> Decision:
            decision = await plan.settle(models)
            return roomier if decision.target == target and not decision.answer else decision

        return Plan(plan.target, (*plan.reaches, roomier.target), settle)

    def roomier(self, turn: Turn, target: ModelId) -> Decision | None:
        """The other tier, if a prompt that is too long for `target` might fit there."""
        tiers = None if self._is_diverted(turn) else self.tiers(turn.model)
        if tiers is None or target != tiers.efficient or target == tiers.capable:
            return None
        entries = (self._config.chain(tier)[0].catalog for tier in tiers)
        larger, smaller = (entry and entry.context_window for entry in entries)
        if larger and smaller and larger <= smaller:
            return None
        return Decision(tiers.capable, Source.CONTEXT_WINDOW)

    def overflowed(self, turn: Turn, target: ModelId) -> None:
        if not turn.is_side:
            self._trails.touch(turn.conversation_key, Trail).overflowed(target, turn)

    def bookmark(self, turn: Turn, target: ModelId) -> Visit | None:
        """Where `target` left off, if a marker there would let it find its prompt cache."""
        trail = self._trails.get(turn.conversation_key)
        if not trail or turn.is_side or not self._config.server.cache_bookmarks:
            return None
        visit = trail.return_to(target, turn)
        return visit if visit and self._config.chain(target)[0].is_claude else None

    def outbound(self, turn: Turn, decision: Decision) -> tuple[Request, Visit | None]:
        """The request to send, and the bookmark that was placed in it."""
        request = decision.request or turn.request
        visit = self.bookmark(turn, decision.target)
        if visit is None or visit.messages > len(request.messages):
            return request, None
        marked = with_bookmark(request, visit.messages - 1)
        return marked, None if marked is request else visit

    def served(
        self, turn: Turn, target: ModelId, bookmark: Visit | None = None
    ) -> Callable[[Usage], None]:
        """Note that `target` answered with a 2xx. Call the result with the answer's usage."""
        trail = Trail() if turn.is_side else self._trails.touch(turn.conversation_key, Trail)
        visit = trail.arrive(target, turn)

        def billed(usage: Usage) -> None:
            visit.prompt = usage.prompt
            if bookmark and usage.prompt:
                turn.facts.append(Bookmarked(trail.check_bookmark(bookmark, usage)))

        return billed
