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

from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.routers import ModelId, public_id
from shunt_trio.config.schema import Model
from shunt_trio.cost.prompt_cache import Prompt, with_cached
from shunt_trio.cost.wallet import Wallet
from shunt_trio.ledger.record import Record
from shunt_trio.ledger.rows import Entry, Totals
from shunt_trio.replay.keep_warm import SimulatedKeepWarm
from shunt_trio.replay.requests import RecordedTurn
from shunt_trio.routing.base import Decision, Refusal, Tier, Turn
from shunt_trio.routing.dispatch import Answer, Dispatcher
from shunt_trio.routing.facts import Flipped, Scored
from shunt_trio.routing.state import State
from shunt_trio.upstream.call import Answered, Caller
from shunt_trio.wire.message import History
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import TOO_LONG, ApiError, Response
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


class _SimulatedDelivery:
    """Answers one turn with its recorded token counts, read or written as the cache model says."""

    def __init__(self, record: Record, dispatcher: Dispatcher, usage: Usage) -> None:
        self._record, self._dispatcher, self._usage = record, dispatcher, usage

    async def ask(self, *arguments: object) -> NoReturn:
        raise AssertionError("replay has no judge to ask, and answers every turn")

    hold = refuse = ask

    def admits(self, target: ModelId) -> bool:
        return True

    affords = admits

    async def serve(
        self,
        decision: Decision,
        request: Request,
        commit: Callable[[Answer], None],
        *,
        has_other_tier: bool,
    ) -> Refusal | None:
        turn, backend = self._record.turn, self._record.config.chain(decision.target)[0]
        window = backend.catalog and backend.catalog.context_window
        is_too_long = window and self._usage.prompt > window
        # The turn did take place, so where no tier has room it is priced all the same.
        tiers, fallback = self._record.tiers, self._dispatcher.fallback
        if (
            is_too_long
            and has_other_tier
            and tiers
            and fallback.has_roomier(tiers, decision.target)
        ):
            return Refusal(Response.error(ApiError(400, TOO_LONG)), 400, backend, is_overflow=True)
        cached = min(self._cached(backend, decision), self._usage.prompt)
        usage = with_cached(self._usage, cached, turn.cache_life)
        turn.facts.append(Answered(backend, turn.model, Caller.CLIENT, usage, None))
        commit(Answer(backend, usage, is_whole=True))
        return None

    def _cached(self, backend: Backend, decision: Decision) -> int:
        turn = self._record.turn
        cache, prompt = (
            self._dispatcher.state.conversation(turn).cache,
            self._dispatcher.prompt(turn, decision),
        )
        prefix = cache.find(backend, prompt)
        if prefix is None:
            return min(
                cache.last_tokens(backend, turn.now), 0 if prompt.is_compacted else PREAMBLE_TOKENS
            )
        is_in_reach = (
            not backend.is_claude
            or cache.left_behind(backend, prompt) is None
            or prefix.is_within_lookback(prompt)
            or self._dispatcher.bookmark(turn, decision)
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
        self._last_tiers: dict[bytes, Tier | None] = {}  # by agent

    async def take(self, recorded: RecordedTurn) -> Entry:
        turn = _turn(self._model, recorded, self._dispatcher.state)
        record = Record(self._config, turn, tiers=self._tiers, status=200)
        delivery = _SimulatedDelivery(record, self._dispatcher, recorded.usage)
        ended = self._keep_warm.before(recorded) if self._keep_warm else None
        await self._dispatcher.carry_out(turn, self._dispatcher.plan(turn), delivery)
        served = record.served
        if self._keep_warm and served:
            cache = self._dispatcher.state.conversation(turn).cache
            self._keep_warm.after(recorded, ended, cache, served.backend, served.usage.cache_read)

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


def _turn(model: ModelId, recorded: RecordedTurn, state: State) -> Turn:
    """A transcript holds no request, so what a turn would work out from one is set here."""
    wallet = Wallet(state, recorded.hints, _NO_REQUEST, recorded.at)
    turn = Turn(model, recorded.hints, _NO_REQUEST, recorded.at, wallet)
    turn.history, turn.tools_called = recorded.history, recorded.history.tools_called
    turn.cache_life, turn.size, turn.is_side = recorded.cache_life, recorded.usage.prompt, False
    turn.prompt = Prompt(turn.history.messages, turn.now, turn.cache_life, recorded.compacted)
    return turn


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
