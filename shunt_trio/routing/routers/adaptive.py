"""`adaptive`: the best model that the user can afford.

The capable tier serves when the user asks for it, and for as long as a subscription is on pace,
since an allowance that is not used expires. Otherwise it serves only while tool calls fail.

Every change of tier rewrites the prompt cache. So one failure moves a conversation up only if that
is cheap, and after failures it comes down only where the efficient tier will find its cache or has
none to find. `routing/pace.py` says when a conversation starts and stops using spare quota.
"""

from itertools import islice

from msgspec.structs import replace

from shunt_trio.config.routers import Adaptive
from shunt_trio.cost.prompt_cache import input_cost
from shunt_trio.routing.base import Release, Source, Tier, Turn, whole_session
from shunt_trio.routing.facts import Detail
from shunt_trio.routing.pace import Room, pace_of
from shunt_trio.routing.pinned import Choice, PinnedRouter
from shunt_trio.routing.signals import Signals, batch_failed, estimate
from shunt_trio.routing.state import Context
from shunt_trio.routing.state.pins import Pin
from shunt_trio.wire.markers import is_full
from shunt_trio.wire.message import Message

RECENT_BATCHES = 5  # two failures among these move a conversation up at any price
_HIGH_EFFORTS = ("xhigh", "max")
_PLAN_MODE_AFTER = {"EnterPlanMode": True, "ExitPlanMode": False}


class AdaptiveRouter(PinnedRouter):
    """Chooses a tier by what the user asks for, what they can afford, and how tool calls go."""

    counts_batches = True

    def __init__(self, table: Adaptive, context: Context) -> None:
        super().__init__(table, context)
        self._rules = table
        self._state = context.state
        self._has_bookmarks = context.config.server.cache_bookmarks
        self._capable, self._efficient = map(context.config.chain, table.tiers)

    def choose(self, turn: Turn, signals: Signals | None, pin: Pin | None) -> Choice:
        """Return the turn's tier, and why. A turn that is pinned by hand never gets here."""
        is_prompt = turn.history.is_human_turn
        pace = pace_of(turn, pin, self._capable[0], self._rules, self._state)
        was_asked = self._prompt_asks(turn, pin, is_prompt=is_prompt)
        ask = Detail.ULTRATHINK if was_asked else self._mode_that_asks(turn)
        is_up = bool(pin and pin.tier is Tier.CAPABLE)
        gave_up_room = bool(pin and (pin.has_room or pin.gave_up_room)) and not pace.room.is_used
        # Once a conversation has lost its room, failures from before then do not keep it up.
        is_let_go = gave_up_room and (is_prompt or not is_up) and not _has_just_failed(turn)

        if self._rules.follow_asks and ask:
            choice = Choice(Tier.CAPABLE, Source.ASKED, was_asked=was_asked, detail=ask)
        elif pace.room.is_used:
            choice = Choice(Tier.CAPABLE, Source.ON_PACE)
        elif pace.room is Room.NEAR_LIMIT and not is_up:
            choice = Choice(Tier.EFFICIENT, Source.NEAR_LIMIT)
        elif is_let_go:
            choice = Choice(Tier.EFFICIENT, Source.SETTLED if is_up else Source.FALL_OPEN)
        else:
            choice = self._by_tool_calls(turn, signals, pin if is_up else None)
            gave_up_room = gave_up_room and is_up
            if gave_up_room and choice.source is Source.STICKY:
                choice = replace(choice, release=Release.CLEAN_PROMPT, batches_left=0)

        if choice.tier is Tier.EFFICIENT and pace.room.is_lacking:
            source = Source.NEAR_LIMIT if pace.room is Room.NEAR_LIMIT else Source.OFF_PACE
            choice = replace(choice, source=source, is_open=choice.source is Source.FALL_OPEN)
        is_guess = pace.room is Room.NOT_PACED and turn.wallet.is_guess(self._capable[0])
        return replace(
            choice,
            has_room=pace.room.is_used,
            gave_up_room=gave_up_room,
            was_guessed=is_guess or bool(pin and pin.was_guessed and not is_prompt),
            pace=pace,
        )

    def _by_tool_calls(self, turn: Turn, signals: Signals | None, up: Pin | None) -> Choice:
        """Choose by failures alone. `up` is the pin of a conversation on the capable tier."""
        new = estimate(signals, self._rules.confidence_threshold)
        if new.demands_capable:
            if up or new.source is Source.OVERRIDE or _fails_often(turn) or self._is_cheap(turn):
                return Choice(new.tier, new.source, by_judge=bool(up and up.by_judge))
            return Choice(Tier.EFFICIENT, Source.FALL_OPEN, detail=Detail.MOVE_TOO_COSTLY)
        if not up:
            return Choice(new.tier, new.source)
        if up.by_judge and not turn.history.is_human_turn:
            return Choice(Tier.CAPABLE, Source.STICKY, by_judge=True, release=Release.NEXT_PROMPT)
        batches_left = self._batches_to_settle(turn)
        if not batches_left and self._can_return(turn):
            return Choice(Tier.EFFICIENT, Source.SETTLED)
        if self._state.conversation(turn).cache.has_expired(turn.now):
            return Choice(Tier.EFFICIENT, Source.CACHE_COLD)
        return Choice(
            Tier.CAPABLE,
            Source.STICKY,
            by_judge=up.by_judge,
            release=Release.CLEAN_BATCHES if batches_left else Release.COLD_CACHE,
            batches_left=batches_left,
        )

    def settling(self, turn: Turn) -> None:
        """Remember whether the session is in plan mode, which a tool may just have changed."""
        is_planning = self._is_planning(turn)
        if is_planning is not None:
            self._state.plan_mode.put(whole_session(turn.hints.session), is_planning)

    def _prompt_asks(self, turn: Turn, pin: Pin | None, *, is_prompt: bool) -> bool:
        """Return whether the current prompt says `ultrathink`.

        The pin remembers that, since a compaction replaces the prompt with a summary. Without a
        pin, as after an idle hour, the prompt is looked up in the history.
        """
        if turn.hints.compacted or (pin and not is_prompt):
            return bool(pin and pin.was_asked)
        prompts = (message for message in turn.history.latest("user") if message.is_human)
        said = (block for block in next(prompts, Message()).blocks if not block.is_reminder)
        return any(block.says_ultrathink for block in said)

    def _mode_that_asks(self, turn: Turn) -> Detail | None:
        """Return the client's setting that asks for the capable tier, if there is one."""
        if turn.hints.agent_type == "Plan":
            return Detail.PLAN_AGENT
        if turn.hints.is_planning or self._is_planning(turn):
            return Detail.PLAN_MODE
        return Detail.HIGH_EFFORT if turn.request.effort in _HIGH_EFFORTS else None

    def _is_planning(self, turn: Turn) -> bool | None:
        """Return whether the session is in plan mode, or None without hooks or for a sub-agent.

        Hooks report the mode at each prompt, and tool calls can change it between prompts.
        """
        is_planning = self._state.plan_mode.get(whole_session(turn.hints.session))
        if is_planning is None or turn.hints.delegated:
            return None
        last = next(turn.history.latest("user"), None)
        done = {result.tool_use_id for result in last.results if not result.failed} if last else ()
        for call in next(turn.history.latest("assistant"), Message()).calls:
            if call.id in done:
                is_planning = _PLAN_MODE_AFTER.get(call.name or "", is_planning)
        return is_planning

    def _is_cheap(self, turn: Turn) -> bool:
        """Return whether this turn's input costs at most `cheap_move_dollars` more if it moves up.

        A move counts as cheap if either tier has no price.
        """
        conversation = self._state.conversation(turn)
        cache, tokens = conversation.cache, turn.size
        if cache.size:  # a reported size is better than a guess
            tokens = max(cache.size + turn.size - conversation.size, 0)
        costs = []
        for backend in (self._capable[0], self._efficient[0]):
            prefix = cache.find(backend, turn.prompt)
            if prefix and cache.left_behind(backend, turn.prompt) and not self._can_bookmark(turn):
                prefix = None
            costs.append(
                input_cost(backend, tokens, prefix.tokens if prefix else 0, turn.cache_life)
            )
        up, down = costs
        return up is None or down is None or up - down <= self._rules.cheap_move_dollars

    def _batches_to_settle(self, turn: Turn) -> int:
        """Return how many more batches must pass before the latest failure is far enough back."""
        count = min(self._rules.settle_turns, turn.history.depth)
        for clean, batch in enumerate(islice(turn.history.latest_batches(), count)):
            if batch_failed(batch):
                return self._rules.settle_turns - clean
        return 0

    def _can_return(self, turn: Turn) -> bool:
        """Whether coming down would keep the cache in reach, or there is none to lose."""
        # Other providers find a prefix without a marker.
        if not self._efficient[0].is_claude or self._can_bookmark(turn):
            return True
        cache = self._state.conversation(turn).cache
        is_held = any(cache.find(backend, turn.prompt) for backend in self._efficient)
        return not is_held or cache.is_cold(turn.prompt)

    def _can_bookmark(self, turn: Turn) -> bool:
        """Return whether bookmarks are on, work in this conversation, and fit in this request."""
        is_trusted = self._has_bookmarks and self._state.conversation(turn).bookmarks_work
        return is_trusted and not is_full(turn.request)


def _has_just_failed(turn: Turn) -> bool:
    """Return whether the latest batch of tool results includes a real failure."""
    return any(map(batch_failed, islice(turn.history.latest_batches(), 1)))


def _fails_often(turn: Turn) -> bool:
    """Return whether two or more of the last `RECENT_BATCHES` batches of tool results failed."""
    return sum(map(batch_failed, islice(turn.history.latest_batches(), RECENT_BATCHES))) >= 2
