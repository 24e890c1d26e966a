"""The steps that are the same under every router, for the server and for replay alike.

`plan` finds the router, or the overlay, and steers side requests and sessions that are pinned by
hand around it. `carry_out` settles the plan, adds a bookmark and notes, has the request sent, tries
the other tier if need be, and commits what the answer taught.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from msgspec import Raw, Struct
from msgspec.structs import replace

from shunt_trio.config import routers as tables
from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.routers import ModelId, Tiers
from shunt_trio.cost.prompt_cache import Prompt
from shunt_trio.routing.base import (
    Decision,
    Key,
    Models,
    Plan,
    Predictor,
    Refusal,
    Router,
    Source,
    Turn,
)
from shunt_trio.routing.bookmarks import Bookmark
from shunt_trio.routing.facts import Baseline, Bookmarked
from shunt_trio.routing.fallback import Fallback
from shunt_trio.routing.notes import Notes
from shunt_trio.routing.routers.adaptive import AdaptiveRouter
from shunt_trio.routing.routers.advisor import AdvisorRouter
from shunt_trio.routing.routers.composite import CompositeRouter
from shunt_trio.routing.routers.conditional import ConditionalRouter
from shunt_trio.routing.routers.llm_classifier import (
    CapabilityClassifier,
    CustomClassifier,
    EscalationRouter,
)
from shunt_trio.routing.routers.noop import NoopRouter
from shunt_trio.routing.routers.plan_execute import PlanExecuteRouter
from shunt_trio.routing.routers.prefill_router import PrefillRouter
from shunt_trio.routing.routers.random import RandomRouter
from shunt_trio.routing.routers.stage_router import StageRouter
from shunt_trio.routing.routers.subagents import FixedOverlayRouter
from shunt_trio.routing.state import Context, Conversation, State
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import ApiError, Response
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
    tables.Conditional: ConditionalRouter,
    tables.Prefill: PrefillRouter,
    tables.Noop: NoopRouter,
    tables.FixedOverlay: FixedOverlayRouter,
    tables.JudgedOverlay: CustomClassifier,
}


def _thread_refused(model: ModelId) -> ApiError:
    """The SDKs know this code, and go on without a thread."""
    why = f"{model} picks a model for each turn, and a thread fixes one; send the whole history"
    return ApiError(400, why, code="thread_unsupported_request")


class Answer(Struct, frozen=True):
    """A 2xx, as far as it came."""

    backend: Backend
    usage: Usage
    is_whole: bool


class Delivery(Models, Protocol):
    """The outside world of one turn: the network for the server, a simulation for replay."""

    def admits(self, target: ModelId) -> bool:
        """Whether the caller may use it."""

    def affords(self, target: ModelId) -> bool:
        """False if every backend of it costs money, and a budget is used up."""

    async def serve(
        self,
        decision: Decision,
        request: Request,
        commit: Callable[[Answer], None],
        *,
        has_other_tier: bool,
    ) -> Refusal | None:
        """Send `request` and relay a 2xx. `commit` is called before the client has its end."""

    async def refuse(self, response: Response) -> None: ...


class Dispatcher:
    """The routers of one config, and the state that they work on."""

    def __init__(
        self, config: Config, state: State, predictors: Mapping[ModelId, Predictor] | None = None
    ) -> None:
        self.state = state
        self.routers: dict[ModelId, Router] = {}
        self.fallback = Fallback(config, state)
        self._config = config
        self._notes = Notes(config, state)
        self._overlays: dict[ModelId, Router] = {}
        for model in config.models.values():
            context = Context(model.id, config, state, (predictors or {}).get(model.id))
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

    @property
    def note_texts(self) -> list[str]:
        """The notes that these routers add from their config alone."""
        return [text for r in self.routers.values() for text in getattr(r, "note_texts", ())]

    def current_targets(self, session: bytes) -> Iterator[ModelId]:
        """The target that last served the session's main conversation, under each router."""
        for model in self.routers:
            conversation = self.state.conversations.get(Key(model, session))
            if conversation and conversation.last_target:
                yield conversation.last_target

    def next_targets(self, key: Key, now: float) -> Sequence[ModelId]:
        """All that could serve a conversation's next turn."""
        entry = self._config.models.get(key.model)
        if entry and entry.subagents and key.agent:
            return entry.subagents.answerers
        tiers, pin = self.tiers(key.model), self.state.hand_pin(key.session, now)
        if tiers and pin:
            return [pin.tier.of(tiers)]
        return entry.router.answerers if entry and entry.router else [key.model]

    def plan(self, turn: Turn) -> Plan:
        """Where the turn would go, and all that it may call. Nothing is written yet."""
        router = (self._overlays if self._is_diverted(turn) else self.routers).get(turn.model)
        if router and turn.request.get("thread", dict[str, Raw]) is not None:
            raise _thread_refused(turn.model)
        self._notes.find(turn)
        is_routed = turn.model in self.routers or turn.model in self._overlays
        if is_routed and turn.is_side and not isinstance(router, NoopRouter):
            return self._plan_side_request(turn, router)
        if router is None:
            return Plan.fixed(Decision(turn.model, None))
        tiers, pin = self.tiers(turn.model), self.state.hand_pin(turn.hints.session, turn.now)
        if tiers and pin and not self._is_diverted(turn):
            plan = Plan.fixed(Decision(pin.tier.of(tiers), Source.PINNED))
        else:
            plan = router.plan(turn)
        return _for_probe(plan) if turn.is_probe else plan

    async def carry_out(self, turn: Turn, plan: Plan, delivery: Delivery) -> None:
        """Settle, send, relay and commit. The server and replay both run this."""
        self._notes.remember(turn)
        pin = self.state.hand_pin(turn.hints.session, turn.now)
        if pin and not turn.is_probe:
            pin.last_turn = turn.now
        decision = await plan.settle(delivery)
        tiers = None if pin else self._alternatives(turn, decision)
        if tiers is None or not delivery.admits(tiers.other(decision.target)):
            refusal = await self._serve(turn, decision, delivery)
        else:
            refusal = await self._serve_either(turn, tiers, decision, delivery)
        if refusal:
            await delivery.refuse(refusal.response)

    def _alternatives(self, turn: Turn, decision: Decision) -> Tiers | None:
        """The router's tiers, if the decision is for one of them and the other could stand in."""
        tiers = self.tiers(turn.model) if decision.source and not self._is_diverted(turn) else None
        is_open = not decision.answer or decision.refusal
        is_choice = tiers and tiers.capable != tiers.efficient and decision.target in tiers
        return tiers if is_open and is_choice else None

    async def _serve_either(
        self, turn: Turn, tiers: Tiers, decision: Decision, delivery: Delivery
    ) -> Refusal | None:
        """If both tiers refuse, the client gets the first error."""
        fallback, other = self.fallback, tiers.other(decision.target)
        reason = fallback.avoids(turn, tiers, decision.target)
        is_avoided = reason and delivery.affords(other) and not fallback.avoids(turn, tiers, other)
        if is_avoided or (not delivery.affords(decision.target) and delivery.affords(other)):
            reason = reason or Source.FALLBACK
            decision, other = _stand_in(decision, other, reason), decision.target
        refusal = await self._serve(turn, decision, delivery, has_other_tier=True)
        if refusal is None or not delivery.affords(other):
            return refusal
        if reason := fallback.refused(turn, tiers, decision.target, refusal):
            second = _stand_in(decision, other, reason)
            if await self._serve(turn, second, delivery, has_other_tier=True) is None:
                return None
            fallback.both_refused(turn)
            turn.decision = decision
        return refusal

    async def _serve(
        self, turn: Turn, decision: Decision, delivery: Delivery, *, has_other_tier: bool = False
    ) -> Refusal | None:
        turn.decision = decision if decision.source else None
        if decision.refusal and has_other_tier:
            return decision.refusal
        request, bookmark = turn.request, self.bookmark(turn, decision)
        if bookmark:
            request = bookmark.placed_in(request)
        if not decision.answer:
            request = self._notes.added(request, turn, decision)
        commit = partial(self._commit, turn, decision, bookmark)
        return await delivery.serve(decision, request, commit, has_other_tier=has_other_tier)

    def prompt(self, turn: Turn, decision: Decision) -> Prompt:
        """The turn's prompt as its target gets it."""
        note = self._notes.system_note(turn, decision)
        return replace(turn.prompt, system_note=note) if note else turn.prompt

    def bookmark(self, turn: Turn, decision: Decision) -> Bookmark | None:
        """Where the target left off, if a marker there would let it find its prompt cache."""
        is_work = decision.source and not turn.is_side and not decision.answer
        if not is_work or not self._config.server.cache_bookmarks:
            return None
        cache, prompt = self.state.conversation(turn).cache, self.prompt(turn, decision)
        return Bookmark.find(cache, self._config.chain(decision.target), prompt)

    def _commit(
        self, turn: Turn, decision: Decision, bookmark: Bookmark | None, answer: Answer
    ) -> None:
        """Learn what the answer teaches. One that did not come whole teaches nothing."""
        if decision.source is None:
            return
        backend, usage, prompt = answer.backend, answer.usage, self.prompt(turn, decision)
        conversation = Conversation() if turn.is_side else self.state.conversation(turn)
        # Without the gateway, a job that has no tools, such as a title, goes to a small model.
        is_small_job = turn.is_side and not turn.request.get("tools", list[Raw])
        if not is_small_job and (tiers := self.tiers(turn.model)):
            capable, baseline = self._config.chain(tiers.capable)[0], usage
            if turn.key and not turn.is_side:
                baseline = conversation.cache.baseline(capable, backend, prompt, usage)
            turn.facts.append(Baseline(capable, baseline))
        if turn.is_side or not answer.is_whole:
            return
        self.state.conversations.put(turn.conversation_key, conversation)
        conversation.last_target, conversation.size = decision.target, turn.size
        conversation.cache.write(backend, prompt, usage)
        # A client that marks nothing has no cache for a bookmark to miss.
        has_cache = usage.prompt > usage.input and not usage.is_estimate
        if bookmark and bookmark.backend == backend and has_cache:
            turn.facts.append(Bookmarked(bookmark.check(conversation, prompt, usage)))
        self.fallback.answered(turn, decision.target)
        if decision.on_answer:
            decision.on_answer()

    def _is_diverted(self, turn: Turn) -> bool:
        return turn.model in self._overlays and turn.hints.delegated

    def _plan_side_request(self, turn: Turn, router: Router | None) -> Plan:
        """It goes where the last turn went, since the prompt cache is there."""
        entry = self._config.models[turn.model]
        offered = [t for table in (entry.router, entry.subagents) if table for t in table.answerers]
        last = self.state.conversation(turn).last_target
        if last in offered and (router or turn.hints.agent):
            return Plan.fixed(Decision(last, Source.SIDE_REQUEST))
        if router is None:
            return Plan.fixed(Decision(turn.model, None))
        return Plan.fixed(Decision(router.plan(turn.as_probe()).target, Source.SIDE_REQUEST))


def _for_probe(plan: Plan) -> Plan:
    """A probe's decision has no source, so it gets no route headers and teaches nothing."""
    if not plan.settles_probes:
        return Plan.fixed(Decision(plan.target, None, answer=plan.answer))

    async def settle(models: Models) -> Decision:
        return Decision((await plan.settle(models)).target, None)

    return replace(plan, settle=settle)


def _stand_in(decision: Decision, other: ModelId, reason: Source) -> Decision:
    """The other tier takes the turn over, with what its router had to say."""
    return Decision(other, reason, decision.note, on_answer=decision.on_answer)
