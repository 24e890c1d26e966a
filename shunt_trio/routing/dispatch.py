"""The steps that are the same under every router, for the server and for replay alike.

`plan` finds the router, or the overlay, and steers side requests around both. `carry_out` settles
the plan, places a bookmark, has the request sent, tries the other tier if the prompt is too long,
and commits what the answer taught.
"""

from collections.abc import Callable
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from shunt_trio.config import routers as tables
from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.routers import ModelId, Tiers
from shunt_trio.cost.prompt_cache import Prefix, Prompt
from shunt_trio.routing.base import Decision, Models, Plan, Router, Source, Turn
from shunt_trio.routing.facts import Baseline, Bookmarked
from shunt_trio.routing.routers.adaptive import AdaptiveRouter
from shunt_trio.routing.routers.advisor import AdvisorRouter
from shunt_trio.routing.routers.composite import CompositeRouter
from shunt_trio.routing.routers.llm_classifier import (
    CapabilityClassifier,
    CustomClassifier,
    EscalationRouter,
)
from shunt_trio.routing.routers.noop import NoopRouter
from shunt_trio.routing.routers.plan_execute import PlanExecuteRouter
from shunt_trio.routing.routers.random import RandomRouter
from shunt_trio.routing.routers.stage_router import StageRouter
from shunt_trio.routing.routers.subagents import FixedOverlayRouter
from shunt_trio.routing.state import Context, Conversation, Overflow, State
from shunt_trio.wire.markers import with_bookmark
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import Response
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


class Answer(Struct, frozen=True):
    """A 2xx, as far as it came."""

    backend: Backend
    usage: Usage
    is_whole: bool


class Refusal(Struct, frozen=True):
    """An error that the client has not seen yet."""

    response: Response
    is_overflow: bool = False


class Bookmark(Struct, frozen=True):
    backend: Backend
    prefix: Prefix


class Delivery(Models, Protocol):
    """The outside world of one turn: the network for the server, a simulation for replay."""

    def admits(self, target: ModelId) -> bool: ...

    async def serve(
        self, decision: Decision, request: Request, commit: Callable[[Answer], None]
    ) -> Refusal | None:
        """Send `request` and relay a 2xx. `commit` is called before the client has its end."""

    async def refuse(self, response: Response) -> None: ...


class Dispatcher:
    """The routers of one config, and the state that they work on."""

    def __init__(self, config: Config, state: State) -> None:
        self.state = state
        self.routers: dict[ModelId, Router] = {}
        self._config = config
        self._overlays: dict[ModelId, Router] = {}
        for model in config.models.values():
            context = Context(model.id, config, state)
            for table, built in ((model.router, self.routers), (model.subagents, self._overlays)):
                if table:
                    built[model.id] = ROUTERS[type(table)](table, context)

    def algorithm(self, turn: Turn) -> str:
        entry = self._config.models.get(turn.model)
        table = entry.router if entry and not self._is_diverted(turn) else None
        return table.type if table else "subagents"

    def tiers(self, model: ModelId) -> Tiers | None:
        entry = self._config.models.get(model)
        return entry.router.tiers if entry and entry.router else None

    def plan(self, turn: Turn) -> Plan:
        """Where the turn would go, and all that it may call. Nothing is written yet."""
        router = (self._overlays if self._is_diverted(turn) else self.routers).get(turn.model)
        is_routed = turn.model in self.routers or turn.model in self._overlays
        if is_routed and turn.is_side and not isinstance(router, NoopRouter):
            return self._plan_side_request(turn, router)
        if router is None:
            return Plan.fixed(Decision(turn.model, None))
        plan = router.plan(turn)
        if turn.is_probe:
            return Plan.fixed(Decision(plan.target, None, answer=plan.answer))
        return self._skipping_overflow(turn, plan)

    async def carry_out(self, turn: Turn, plan: Plan, delivery: Delivery) -> None:
        """Settle, send, relay and commit. The server and replay both run this."""
        decision = await plan.settle(delivery)
        refusal = await self._serve(turn, decision, delivery)
        if refusal and refusal.is_overflow:
            roomier = self.roomier(turn, decision.target)
            if roomier and delivery.admits(roomier.target):
                if not turn.is_side:
                    overflow = Overflow(decision.target, turn.size)
                    self.state.overflows.put(turn.conversation_key, overflow)
                refusal = await self._serve(turn, roomier, delivery)
        if refusal:
            await delivery.refuse(refusal.response)

    async def _serve(self, turn: Turn, decision: Decision, delivery: Delivery) -> Refusal | None:
        request = decision.request or turn.request
        if decision.source is None:
            return await delivery.serve(decision, request, lambda answer: None)
        turn.decision = decision
        if decision.system_note:
            request = request.with_system_note(decision.system_note)
        bookmark = self.bookmark(turn, decision)
        if bookmark and bookmark.prefix.length <= len(request.messages):
            request = with_bookmark(request, bookmark.prefix.length - 1)
        return await delivery.serve(
            decision, request, lambda answer: self._commit(turn, decision, bookmark, answer)
        )

    def bookmark(self, turn: Turn, decision: Decision) -> Bookmark | None:
        """Where the target left off, if a marker there would let it find its prompt cache."""
        if turn.is_side or decision.answer or not self._config.server.cache_bookmarks:
            return None
        cache, prompt = self.state.conversation(turn).cache, prompt_of(turn, decision)
        for backend in self._config.chain(decision.target):
            prefix = cache.left_behind(backend, prompt) if backend.is_claude else None
            if prefix and 0 < prefix.length < len(prompt.messages):
                return Bookmark(backend, prefix)
        return None

    def _commit(
        self, turn: Turn, decision: Decision, bookmark: Bookmark | None, answer: Answer
    ) -> None:
        """Learn what the answer teaches. One that did not come whole teaches nothing."""
        backend, usage, prompt = answer.backend, answer.usage, prompt_of(turn, decision)
        conversation = Conversation() if turn.is_side else self.state.conversation(turn)
        if tiers := self.tiers(turn.model):
            capable, baseline = self._config.chain(tiers.capable)[0], usage
            if turn.key and not turn.is_side:
                baseline = conversation.cache.baseline(capable, backend, prompt, usage)
            turn.facts.append(Baseline(capable, baseline))
        if turn.is_side or not answer.is_whole:
            return
        self.state.conversations.put(turn.conversation_key, conversation)
        conversation.last_target = decision.target
        conversation.cache.write(backend, prompt, usage)
        # A client that marks nothing has no cache for a bookmark to miss.
        if bookmark and bookmark.backend == backend and usage.prompt > usage.input:
            is_hit = usage.cache_read * 2 >= bookmark.prefix.tokens
            if not is_hit:
                conversation.misses += 1
            elif not bookmark.prefix.is_within_lookback(prompt):  # or it proves nothing
                conversation.misses = 0
            turn.facts.append(Bookmarked(is_hit))
        if not self.state.too_small_for(turn):
            self.state.overflows.drop(turn.conversation_key)
        if decision.on_answer:
            decision.on_answer()

    def _is_diverted(self, turn: Turn) -> bool:
        return turn.model in self._overlays and turn.hints.delegated

    def _plan_side_request(self, turn: Turn, router: Router | None) -> Plan:
        """It follows the work, whose prompt cache is warm."""
        entry = self._config.models[turn.model]
        offered = [t for table in (entry.router, entry.subagents) if table for t in table.answerers]
        last = self.state.conversation(turn).last_target
        if last in offered and (router or turn.hints.agent):
            return Plan.fixed(Decision(last, Source.SIDE_REQUEST))
        if router is None:
            return Plan.fixed(Decision(turn.model, None))
        probe = Turn(turn.model, turn.hints, turn.request, turn.now, is_probe=True)
        return Plan.fixed(Decision(router.plan(probe).target, Source.SIDE_REQUEST))

    def _skipping_overflow(self, turn: Turn, plan: Plan) -> Plan:
        """Spare the call to a target that has already refused a request this large."""
        target = self.state.too_small_for(turn)
        roomier = self.roomier(turn, target) if target else None
        if roomier is None:
            return plan

        async def settle(models: Models) -> Decision:
            decision = await plan.settle(models)
            return roomier if decision.target == target and not decision.answer else decision

        return Plan(plan.target, (*plan.reaches, roomier.target), settle)

    def roomier(self, turn: Turn, tried: ModelId) -> Decision | None:
        """The capable tier, if a prompt that was too long for the efficient one might fit there."""
        tiers = None if self._is_diverted(turn) or turn.is_probe else self.tiers(turn.model)
        if tiers is None or tried != tiers.efficient or tried == tiers.capable:
            return None
        entries = (self._config.chain(tier)[0].catalog for tier in tiers)
        larger, smaller = (entry and entry.context_window for entry in entries)
        if larger and smaller and larger <= smaller:
            return None
        return Decision(tiers.capable, Source.CONTEXT_WINDOW)


def prompt_of(turn: Turn, decision: Decision) -> Prompt:
    """The turn's prompt as its target gets it."""
    note = decision.system_note
    return replace(turn.prompt, system_note=note) if note else turn.prompt
