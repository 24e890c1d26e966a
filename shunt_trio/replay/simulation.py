"""Takes recorded turns through the server's own steps, with a simulation in place of the network.

The simulated backend answers at once with the recorded token counts, and the model of the prompt
cache says how many of them it would have read.

Every recorded turn is routed, whichever model it asked for, and a target's first backend answers.
A Claude model whose prefix is out of reach, or follows a changed system prompt, reads at most
`PREAMBLE_TOKENS`.
"""

from collections.abc import Sequence
from typing import NoReturn

from msgspec import Struct

from shunt_trio.attempts.machine import Attempts
from shunt_trio.attempts.pools import Pools
from shunt_trio.attempts.tiers import has_roomier
from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.routers import ModelId
from shunt_trio.config.schema import Model
from shunt_trio.config.upstreams import Account
from shunt_trio.cost.allowances import Allowance
from shunt_trio.cost.prompt_cache import Prompt, with_cached
from shunt_trio.cost.wallet import Wallet
from shunt_trio.ledger.record import TurnRecord
from shunt_trio.ledger.rows import TimelineEntry
from shunt_trio.replay.keep_warm import SimulatedKeepWarm
from shunt_trio.replay.requests import RecordedTurn
from shunt_trio.routing.base import Decision, Tier, Turn
from shunt_trio.routing.dispatch import Dispatcher, RoutedRequest
from shunt_trio.routing.facts import Flipped, Scored
from shunt_trio.routing.state import State
from shunt_trio.upstream import failures
from shunt_trio.upstream.call import Attempted, Caller
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import TOO_LONG, ApiError
from shunt_trio.wire.usage import Usage

PREAMBLE_TOKENS = 15_000  # the system prompt and the tools, which have markers of their own

_NO_REQUEST = Request({}, b"{}")


def why_not_replayable(model: Model) -> str | None:
    """Return why replay cannot simulate this entry of `[[models]]`, or None if it can."""
    tables = [table for table in (model.router, model.subagents) if table]
    if any(table.judges for table in tables):
        return "it needs a judge"
    return None if model.router and model.router.tiers else "it is not a router with two tiers"


class Served(Struct, gc=False):
    """How a router served one recorded turn."""

    record: TurnRecord
    backend: Backend
    usage: Usage  # as that backend would have billed it
    tier: Tier | None
    is_flip: bool  # the conversation changed its tier
    was_kept_warm: bool  # without keep-warm, it would have read nothing from the cache

    def entry(self) -> TimelineEntry:
        """Return the turn as a timeline shows it. This is slow, and the sums do not need it."""
        return self.record.row(self.record.turn.unix_time).entry


class _NoJudge:
    """The `Models` of a replay, which takes only routers that never call one."""

    def is_unusable(self, *arguments: object) -> NoReturn:
        """Fail, since no router in a replay may call a model."""
        raise AssertionError("replay has no judge to ask")

    ask = hold = is_unusable


class _TurnOfTranscript(Turn):
    """A turn whose history, size and cache life come from a transcript, and not from a request."""

    def __init__(
        self, model: ModelId, recorded: RecordedTurn, state: State, budget: Sequence[Allowance]
    ) -> None:
        # The turn did take place, so a used-up budget steers the router but refuses nothing.
        wallet = Wallet(state, recorded.hints, _NO_REQUEST, recorded.at, budget, may_spend=False)
        super().__init__(model, recorded.hints, _NO_REQUEST, recorded.at, wallet, is_side=False)
        self.history = recorded.history
        self.tools_called = recorded.history.tools_called
        self.cache_life = recorded.cache_life
        self.size = recorded.usage.prompt
        self.prompt = Prompt(self.history.messages, self.now, self.cache_life, recorded.compacted)


async def _serve(
    record: TurnRecord, dispatcher: Dispatcher, pools: Pools, recorded: Usage
) -> tuple[Backend, Usage]:
    """Answer a turn with its recorded token counts. Return who answered, and what was billed."""
    turn = record.turn
    chosen = await dispatcher.settle(turn, dispatcher.plan(turn), _NoJudge())
    record.decision, backend = _answerer(turn, chosen, dispatcher, pools)
    routed = dispatcher.prepare(turn, record.decision)
    cached = min(_cached(turn, routed, backend, dispatcher), recorded.prompt)
    usage = with_cached(recorded, cached, turn.cache_life)
    turn.facts.append(
        Attempted(backend, None, turn.model, Caller.CLIENT, turn.now, 0, 200, [], usage=usage)
    )
    dispatcher.commit(turn, routed, backend, usage, is_whole=True)
    return backend, usage


def _answerer(
    turn: Turn, chosen: Decision, dispatcher: Dispatcher, pools: Pools
) -> tuple[Decision, Backend]:
    """Return the decision that stands after the server's attempts, and the backend that answers.

    A simulated backend refuses only a prompt that is too long for it.
    """
    config = dispatcher.config
    first = chosen.chain(config)[0]
    if not first.lacks and not _is_too_long(turn, first):
        return chosen, first  # This is the usual case, in which the first attempt succeeds.
    tiers = dispatcher.alternatives(turn, chosen)
    attempts = Attempts(turn, config, dispatcher.state, pools, lambda: turn.now, teaches=False)
    for attempt in attempts.of_turn(chosen, tiers):
        has_other = tiers and has_roomier(config, tiers, attempts.decision.target)
        # The turn did take place, so where no tier has room it is priced all the same.
        if not (has_other and _is_too_long(turn, attempt.backend)):
            return attempts.decision, attempt.backend
        attempts.ended(failures.of_broken_answer(ApiError(400, TOO_LONG).body()), [])
    return chosen, first


def _is_too_long(turn: Turn, backend: Backend) -> bool:
    """Return whether the turn is larger than the backend's context window, if that is known."""
    window = backend.catalog and backend.catalog.context_window
    return bool(window and turn.size > window)


def _cached(turn: Turn, routed: RoutedRequest, backend: Backend, dispatcher: Dispatcher) -> int:
    """Return how many tokens of the turn's prompt `backend` would read from its cache."""
    cache = dispatcher.state.conversation(turn).cache
    prompt = dispatcher.prompt(turn, routed.decision)
    prefix = cache.find(backend, prompt)
    if prefix is None:
        preamble = 0 if prompt.is_compacted else PREAMBLE_TOKENS
        return min(cache.last_tokens(backend, turn.now), preamble)
    is_in_reach = (
        not backend.is_claude
        or cache.left_behind(backend, prompt) is None
        or prefix.is_within_lookback(prompt)
        or routed.bookmark
    )
    return prefix.tokens if is_in_reach else min(prefix.tokens, PREAMBLE_TOKENS)


class Replayer:
    """Takes the turns of one session through one router."""

    def __init__(
        self,
        config: Config,
        dispatcher: Dispatcher,
        model: ModelId,
        keep_warm: SimulatedKeepWarm | None = None,
    ) -> None:
        """Replay the router `model`. If `keep_warm` is given, it refreshes caches in pauses."""
        self._keep_warm = keep_warm
        self._config, self._dispatcher, self._model = config, dispatcher, model
        self._tiers = dispatcher.tiers(model)
        self._pools = Pools(lambda upstream: [Account("replay")])  # It needs no real account.
        self._last_tiers: dict[bytes, Tier | None] = {}  # by agent

    async def take(self, recorded: RecordedTurn, budget: Sequence[Allowance] = ()) -> Served:
        """Route the session's next turn, and return how it was served.

        `budget` is the windows of the budget as they stand at the time of the turn.
        """
        state, keep_warm = self._dispatcher.state, self._keep_warm
        turn = _TurnOfTranscript(self._model, recorded, state, budget)
        record = TurnRecord(self._config, turn, tiers=self._tiers, status=200)
        ended = keep_warm.refresh_until(recorded) if keep_warm else None
        backend, usage = await _serve(record, self._dispatcher, self._pools, recorded.usage)
        was_kept_warm = False
        if keep_warm:
            if ended:
                was_kept_warm = keep_warm.resumed(ended, recorded, backend, usage.cache_read)
            keep_warm.pause(recorded, state.conversation(turn).cache, backend)

        tier = record.tier
        has_changed = self._last_tiers.get(recorded.hints.agent) not in (None, tier)
        self._last_tiers[recorded.hints.agent] = tier
        # A router with pins says so itself: a change after its pin expired is no flip.
        is_flip = has_changed and (not record.facts(Scored) or bool(record.facts(Flipped)))
        return Served(record, backend, usage, tier, is_flip, was_kept_warm)
