"""Recorded turns through the server's own sequence, with a simulation in place of the network.

The simulated backend answers at once with the recorded token counts, and the model of the prompt
cache says how many of them it would have read.

Every recorded turn is routed, whichever model it asked for, and a target is priced at its first
backend. A Claude model whose prefix is out of reach, or follows a changed system
prompt, reads at most `PREAMBLE_TOKENS`. An answer is paid for once, however many transcripts hold a
copy, and one without usage is skipped and counted.
"""

from collections.abc import Callable, Iterable
from typing import NoReturn

from msgspec import Struct, field

from shunt_trio.attempts.machine import Attempts
from shunt_trio.attempts.pools import Pools
from shunt_trio.attempts.tiers import has_roomier
from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.routers import ModelId, public_id
from shunt_trio.config.schema import Model
from shunt_trio.config.upstreams import Account
from shunt_trio.cost.prompt_cache import Prompt, with_cached
from shunt_trio.cost.wallet import Wallet
from shunt_trio.ledger.record import Record
from shunt_trio.ledger.rows import Entry, Totals
from shunt_trio.replay.keep_warm import SimulatedKeepWarm
from shunt_trio.replay.requests import RecordedTurn
from shunt_trio.routing.base import Tier, Turn
from shunt_trio.routing.dispatch import Dispatcher, Routed
from shunt_trio.routing.facts import Flipped, Scored
from shunt_trio.routing.state import State
from shunt_trio.upstream import failures
from shunt_trio.upstream.call import Attempted, Caller
from shunt_trio.wire.message import History
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import TOO_LONG, ApiError
from shunt_trio.wire.usage import Usage

PREAMBLE_TOKENS = 15_000  # the system prompt and the tools, which have markers of their own

_NO_REQUEST = Request({}, b"{}")


def why_not_replayable(model: Model) -> str | None:
    tables = [table for table in (model.router, model.subagents) if table]
    if any(table.judges for table in tables):
        return "it needs a judge"
    return None if model.router and model.router.tiers else "it is not a router with two tiers"


class TurnRow(Struct, gc=False):
    entry: Entry
    calls: str  # those whose results the turn brought, with `!` after a failure


class Replayed(Struct):
    """What one router made of one session."""

    totals: Totals = field(default_factory=Totals)
    flips: int = 0
    last_at: float = float("-inf")
    unpriced: set[str] = set()
    rows: list[TurnRow] = []  # in the order of time, if they were asked for


class _NoJudge:
    """The `Models` of a replay, which takes only routers that never call one."""

    def is_unusable(self, *arguments: object) -> NoReturn:
        raise AssertionError("replay has no judge to ask")

    ask = hold = is_unusable


class _TurnOfTranscript(Turn):
    """A transcript holds no request, so this turn is given what another would read from one."""

    def __init__(self, model: ModelId, recorded: RecordedTurn, state: State) -> None:
        wallet = Wallet(state, recorded.hints, _NO_REQUEST, recorded.at)
        super().__init__(model, recorded.hints, _NO_REQUEST, recorded.at, wallet, is_side=False)
        self.history = recorded.history
        self.tools_called = recorded.history.tools_called
        self.cache_life = recorded.cache_life
        self.size = recorded.usage.prompt
        self.prompt = Prompt(self.history.messages, self.now, self.cache_life, recorded.compacted)


async def _serve(record: Record, dispatcher: Dispatcher, pools: Pools, recorded: Usage) -> None:
    """Take a turn through the server's steps, and answer it with its recorded token counts."""
    turn, config = record.turn, record.config
    decision = await dispatcher.settle(turn, dispatcher.plan(turn), _NoJudge())
    tiers = dispatcher.alternatives(turn, decision)
    attempts = Attempts(turn, config, dispatcher.state, pools, lambda: turn.now, teaches=False)
    for attempt in attempts.of_turn(decision, tiers):
        backend = attempt.backend
        decision = record.decision = attempts.decision
        window = backend.catalog and backend.catalog.context_window
        is_too_long = window and recorded.prompt > window
        # The turn did take place, so where no tier has room it is priced all the same.
        if is_too_long and tiers and has_roomier(config, tiers, decision.target):
            attempts.ended(failures.of_broken_answer(ApiError(400, TOO_LONG).body()), [])
            continue
        attempts.ended(None, [])
        routed = dispatcher.prepare(turn, decision)
        cached = min(_cached(turn, routed, backend, dispatcher), recorded.prompt)
        usage = with_cached(recorded, cached, turn.cache_life)
        turn.facts.append(
            Attempted(backend, None, turn.model, Caller.CLIENT, turn.now, 0, 200, [], usage=usage)
        )
        dispatcher.commit(turn, routed, backend, usage, is_whole=True)


def _cached(turn: Turn, routed: Routed, backend: Backend, dispatcher: Dispatcher) -> int:
    """How many tokens of the turn's prompt `backend` would read from its cache."""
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
    """One router's way through one session."""

    def __init__(
        self,
        config: Config,
        dispatcher: Dispatcher,
        model: ModelId,
        keep_warm: SimulatedKeepWarm | None = None,
    ) -> None:
        """With `keep_warm`, caches are refreshed in pauses, and that object sums up the cost."""
        self.replayed = Replayed()
        self._keep_warm = keep_warm
        self._config, self._dispatcher, self._model = config, dispatcher, model
        self._tiers = dispatcher.tiers(model)
        self._pools = Pools(lambda upstream: [Account("replay")])  # It needs no real account.
        self._last_tiers: dict[bytes, Tier | None] = {}  # by agent

    async def take(self, recorded: RecordedTurn) -> Entry:
        turn = _TurnOfTranscript(self._model, recorded, self._dispatcher.state)
        record = Record(self._config, turn, tiers=self._tiers, status=200)
        ended = self._keep_warm.before(recorded) if self._keep_warm else None
        await _serve(record, self._dispatcher, self._pools, recorded.usage)
        served = record.served
        if self._keep_warm and served:
            cache = self._dispatcher.state.conversation(turn).cache
            self._keep_warm.after(recorded, ended, cache, served.backend, served.used.cache_read)

        replayed, agent = self.replayed, recorded.hints.agent
        row = record.row(recorded.at)
        entry = row.entry
        replayed.totals.add(row.figures)
        replayed.unpriced.update(bill.model for bill in row.bills if bill.dollars is None)
        if self._last_tiers.get(agent) not in (None, entry.tier):
            # A router with pins says so itself: a change after its pin expired is no flip.
            replayed.flips += not record.facts(Scored) or bool(record.facts(Flipped))
        replayed.last_at, self._last_tiers[agent] = max(replayed.last_at, recorded.at), entry.tier
        return entry


async def replay_session(
    config: Config,
    dispatcher: Dispatcher,
    models: list[ModelId],
    turns: Iterable[RecordedTurn],
    *,
    keep_rows: bool = False,
    on_turn: Callable[[RecordedTurn, str], object] = lambda turn, model: None,
) -> list[Replayed]:
    """A result for each of `models`. The dispatcher must not have seen the session before.

    `on_turn` gets each turn with the model that answered it. A session that went through a gateway
    names only the router, so that router's choice in this replay stands in.
    """
    replayers = [Replayer(config, dispatcher, model) for model in models]
    for turn in turns:
        calls = _calls(turn.history) if keep_rows else ""
        answerer = turn.model
        for model, replayer in zip(models, replayers, strict=True):
            entry = await replayer.take(turn)
            if model == public_id(turn.model):
                answerer = entry.backend or entry.target
            if keep_rows:
                replayer.replayed.rows.append(TurnRow(entry, calls))
        on_turn(turn, answerer)
    for replayer in replayers:
        replayer.replayed.rows.sort(key=lambda row: row.entry.at)
        for number, row in enumerate(replayer.replayed.rows, 1):
            row.entry.n = number
    return [replayer.replayed for replayer in replayers]


def _calls(history: History) -> str:
    last = history.messages[-2:]
    names = {call.id: call.name for message in last for call in message.calls}
    results = last[-1].results if last else []
    words = [f"{names.get(result.tool_use_id, '?')}{'!' * result.failed}" for result in results]
    return " ".join(words + ["(prompt)"] * history.is_human_turn)
