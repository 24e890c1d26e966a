"""Runs the steps of routing that all routers share, for the server and for replay alike.

| Step | What it does |
|---|---|
| `plan` | Finds the router or the overlay, and steers side requests and pinned sessions around it |
| `settle` | Lets the router ask its judge, and gives its decision |
| `prepare` | Adds a bookmark and notes to the request, for the target that is to get it |
| `commit` | Remembers what an answer has taught |
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from shunt_trio.config import routers as tables
from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.routers import ModelId, Tiers
from shunt_trio.cost.prompt_cache import Prompt
from shunt_trio.routing import caching
from shunt_trio.routing.base import (
    Decision,
    Key,
    Models,
    Plan,
    Predictor,
    Router,
    Source,
    Turn,
)
from shunt_trio.routing.bookmarks import Bookmark
from shunt_trio.routing.facts import Baseline, Bookmarked
from shunt_trio.routing.notes import Notes, postponed_if_refused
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
from shunt_trio.routing.state import Context, State
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import ApiError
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
    """Return the error for a request that uses a server-side thread with a routed model id.

    The SDKs know this error's code, and go on without a thread.
    """
    why = f"{model} picks a model for each turn, and a thread fixes one; send the whole history"
    return ApiError(400, why, code="thread_unsupported_request")


class RoutedRequest(Struct, frozen=True):
    """A turn's request, with what routing has added for one decision."""

    decision: Decision
    request: Request
    bookmark: Bookmark | None = None


class Dispatcher:
    """Builds the routers of one config, and takes each turn through the right one."""

    def __init__(
        self,
        config: Config,
        state: State,
        predictors: Mapping[ModelId, Predictor] | None = None,
        *,
        notes_baselines: bool = True,
    ) -> None:
        """Replay works out its own baselines, and saves time by turning `notes_baselines` off."""
        self._notes_baselines = notes_baselines
        self.state = state
        self.routers: dict[ModelId, Router] = {}
        self.config = config
        self._notes = Notes(config, state)
        self._overlays: dict[ModelId, Router] = {}
        for model in config.models.values():
            context = Context(model.id, config, state, (predictors or {}).get(model.id))
            for table, built in ((model.router, self.routers), (model.subagents, self._overlays)):
                if table:
                    built[model.id] = ROUTERS[type(table)](table, context)

    def algorithm(self, turn: Turn) -> str:
        """Return the `type` of the turn's router, or "subagents" if no router applies to it."""
        entry = self.config.models.get(turn.model)
        table = entry.router if entry and not self._uses_overlay(turn) else None
        return table.type if table else "subagents"

    def tiers(self, model: ModelId) -> Tiers | None:
        """Return the capable and efficient targets of a model id's router, or None if it has
        none.
        """
        entry = self.config.models.get(model)
        return entry.router.tiers if entry and entry.router else None

    @property
    def note_texts(self) -> list[str]:
        """The texts of all the notes that the routers can add without reading a conversation."""
        return [text for r in self.routers.values() for text in getattr(r, "note_texts", ())]

    def current_targets(self, session: bytes) -> Iterator[ModelId]:
        """Yield, for each router, the target that last served the session's main conversation."""
        for model in self.routers:
            conversation = self.state.conversations.get(Key(model, session))
            if conversation and conversation.last_target:
                yield conversation.last_target

    def next_targets(self, key: Key, now: float) -> Sequence[ModelId]:
        """Return every target that could serve the next turn of the conversation `key`."""
        entry = self.config.models.get(key.model)
        if entry and entry.subagents and key.agent:
            return entry.subagents.answerers
        tiers, pin = self.tiers(key.model), self.state.hand_pin(key.session, now)
        if tiers and pin:
            return [pin.tier.of(tiers)]
        return entry.router.answerers if entry and entry.router else [key.model]

    def plan(self, turn: Turn) -> Plan:
        """Return the plan for a turn: its likely target, and every model that it may call.

        This changes no state. A side request, or a session that the user has pinned, bypasses the
        router's own choice.
        """
        router = (self._overlays if self._uses_overlay(turn) else self.routers).get(turn.model)
        if router and turn.request.get("thread", dict[str, Raw]) is not None:
            raise _thread_refused(turn.model)
        is_routed = turn.model in self.routers or turn.model in self._overlays
        if is_routed and turn.is_side and not isinstance(router, NoopRouter):
            return self._plan_side_request(turn, router)
        if router is None:
            return Plan.fixed(Decision(turn.model, None))
        tiers, pin = self.tiers(turn.model), self.state.hand_pin(turn.hints.session, turn.now)
        if tiers and pin and not self._uses_overlay(turn):
            plan = Plan.fixed(Decision(pin.tier.of(tiers), Source.PINNED))
        else:
            plan = router.plan(turn)
        return _for_probe(plan) if turn.is_probe else plan

    async def settle(self, turn: Turn, plan: Plan, models: Models) -> Decision:
        """Return the final decision for an admitted turn. The router may call `models` for it."""
        self._notes.remember(turn)
        pin = self.state.hand_pin(turn.hints.session, turn.now)
        if pin and not turn.is_probe:
            pin.last_turn = turn.now
        decision = await plan.settle(models)
        return postponed_if_refused(turn, decision)

    def alternatives(self, turn: Turn, decision: Decision) -> Tiers | None:
        """Return the router's two tiers if the other one may take over from `decision`, or None.

        It may not if the user has pinned the session, or a good answer is already in hand.
        """
        tiers = self.tiers(turn.model) if decision.source and not self._uses_overlay(turn) else None
        is_choice = tiers and tiers.capable != tiers.efficient and decision.target in tiers
        is_open = not decision.answer or decision.has_failed
        is_pinned = self.state.hand_pin(turn.hints.session, turn.now)
        return tiers if is_choice and is_open and not is_pinned else None

    def prepare(self, turn: Turn, decision: Decision) -> RoutedRequest:
        """Return the request for the decision's target, with any bookmark and notes added."""
        bookmark = self.bookmark(turn, decision)
        request = bookmark.placed_in(turn.request) if bookmark else turn.request
        return RoutedRequest(decision, self._notes.added(request, turn, decision), bookmark)

    def with_earlier_notes(self, turn: Turn) -> Request:
        """Return the turn's request with the notes of earlier turns back in their places."""
        return self._notes.with_earlier(turn.request, turn)

    def prompt(self, turn: Turn, decision: Decision) -> Prompt:
        """Return the turn's prompt as its target will cache it, including any system note."""
        note = self._notes.system_note(turn, decision)
        return replace(turn.prompt, system_note=note) if note else turn.prompt

    def bookmark(self, turn: Turn, decision: Decision) -> Bookmark | None:
        """Return the extra cache marker that the target needs to find its prompt cache, if any."""
        is_work = decision.source and not turn.is_side and not decision.answer
        if not is_work or not self.config.server.cache_bookmarks:
            return None
        cache, prompt = self.state.conversation(turn).cache, self.prompt(turn, decision)
        return Bookmark.find(cache, self.config.chain(decision.target), prompt)

    def commit(
        self, turn: Turn, routed: RoutedRequest, backend: Backend, usage: Usage, *, is_whole: bool
    ) -> None:
        """Update routing's state now that `backend` has answered the turn.

        This records the cached prefix, the last target and the baseline. Only an answer that
        `is_whole` also checks the bookmark, clears old refusals and calls the router's `on_answer`.
        """
        decision, bookmark = routed.decision, routed.bookmark
        prompt = self.prompt(turn, decision)
        if decision.source and self._notes_baselines:
            self._note_baseline(turn, backend, prompt, usage)
        conversation = caching.note_answer(
            self.state, turn, backend, prompt, usage, is_whole=is_whole
        )
        if conversation is None or decision.source is None:
            return
        conversation.last_target = decision.target
        if not is_whole:
            return
        # A client that marks nothing has no cache for a bookmark to miss.
        has_cache = usage.prompt > usage.input and not usage.is_estimate
        if bookmark and bookmark.backend == backend and has_cache:
            turn.facts.append(Bookmarked(bookmark.check(conversation, prompt, usage)))
        self.state.forget_refusals(turn, decision.target)
        if decision.on_answer:
            decision.on_answer()

    def _note_baseline(self, turn: Turn, backend: Backend, prompt: Prompt, usage: Usage) -> None:
        """Add the fact of what a routed turn would have used on the capable tier."""
        tiers = self.tiers(turn.model)
        # Without the gateway, a job that has no tools, such as a title, goes to a small model.
        is_small_job = turn.is_side and not turn.request.get("tools", list[Raw])
        if is_small_job or tiers is None:
            return
        capable, baseline = self.config.chain(tiers.capable)[0], usage
        if turn.key and not turn.is_side:
            baseline = self.state.conversation(turn).cache.baseline(capable, backend, prompt, usage)
        turn.facts.append(Baseline(capable, baseline))

    def _uses_overlay(self, turn: Turn) -> bool:
        """Return whether the turn is a sub-agent's, and `[models.subagents]` routes it."""
        return turn.model in self._overlays and turn.hints.delegated

    def _plan_side_request(self, turn: Turn, router: Router | None) -> Plan:
        """Plan a side request, such as a summary, for the target that served the last turn.

        That is where the conversation's prompt cache is.
        """
        entry = self.config.models[turn.model]
        offered = [t for table in (entry.router, entry.subagents) if table for t in table.answerers]
        last = self.state.conversation(turn).last_target
        if last in offered and (router or turn.hints.agent):
            return Plan.fixed(Decision(last, Source.SIDE_REQUEST))
        if router is None:
            return Plan.fixed(Decision(turn.model, None))
        return Plan.fixed(Decision(router.plan(turn.as_probe()).target, Source.SIDE_REQUEST))


def _for_probe(plan: Plan) -> Plan:
    """Convert a plan into one for a request that only counts tokens.

    Its decision has no source, so it gets no route headers and changes no state.
    """
    if not plan.settles_probes:
        return Plan.fixed(Decision(plan.target, None, answer=plan.answer))

    async def settle(models: Models) -> Decision:
        return Decision((await plan.settle(models)).target, None)

    return replace(plan, settle=settle)
