"""What `stage_router` and `adaptive` share: pins, the judge fallback and handoff notes.

They differ only in `choose`, which takes the session's pin and names this turn's tier.
"""

from abc import ABC, abstractmethod

from msgspec import Struct

from shunt_trio.config.routers import Pinning, Routing
from shunt_trio.config.vocabulary import Vocabulary
from shunt_trio.routing.base import Decision, Models, Plan, Source, Tier, Turn
from shunt_trio.routing.capability import CapabilityQuestion
from shunt_trio.routing.facts import Flipped, Staged
from shunt_trio.routing.judge import Judge
from shunt_trio.routing.memory import Context
from shunt_trio.routing.pins import Pin
from shunt_trio.routing.signals import Signals, extract

_DESCENTS = (Source.DIMENSIONS, Source.SETTLED, Source.CACHE_COLD)


class Choice(Struct, frozen=True):
    tier: Tier
    source: Source
    dwell: int = 1
    hold: int = 0
    by_judge: bool = False


class PinningRouter(ABC):
    default_tier = Tier.EFFICIENT
    counts_batches = False

    def __init__(self, table: Pinning, context: Context) -> None:
        self._table = table
        self._tiers = table.tiers
        self._fingerprint: Routing = context.config.models[context.model].router or table
        self._pins = context.memory.pins
        self._vocabulary = Vocabulary(table.tool_semantics)
        self._judge = Judge(table, context.memory.stage_budgets, table.session_ttl_seconds)

    @abstractmethod
    def choose(self, turn: Turn, signals: Signals | None, pin: Pin | None) -> Choice: ...

    @property
    def default(self) -> Decision:
        return Decision(self.default_tier.of(self._tiers), Source.NO_SIGNAL)

    def plan(self, turn: Turn) -> Plan:
        table = self._table
        signals = extract(
            turn.history, table.recent_turn_window, self._vocabulary, by_batch=self.counts_batches
        )
        pin = self._pins.live(turn.key, self._fingerprint, turn.now)
        choice = self.choose(turn, signals, pin)
        question = self._question(turn) if choice.source is Source.FALL_OPEN else None

        async def settle(models: Models) -> Decision:
            sequence, final = self._pins.next_sequence(), choice
            if table.classifier:
                self._judge.budget(turn)  # it lives as long as the pin, so each turn renews it
            if question and (tier := await question.put(self._judge, turn, models)):
                dwell = choice.dwell if tier is choice.tier else 1
                final = Choice(tier, Source.JUDGE, dwell, by_judge=True)
            turn.facts.append(Staged(final.tier, final.source, signals))
            return self._commit(turn, final, sequence)

        target = choice.tier.of(self._tiers)
        return Plan(target, self._judge.reaches if question else (target,), settle)

    def _question(self, turn: Turn) -> CapabilityQuestion | None:
        fallback = self._table.classifier
        if fallback and (fallback.classify_trigger != "user_turn" or turn.history.is_human_turn):
            window = self._table.recent_turn_window
            return CapabilityQuestion(fallback.base_threshold, window=window)
        return None

    def _commit(self, turn: Turn, choice: Choice, sequence: int) -> Decision:
        pin = Pin(
            choice.tier,
            choice.dwell,
            choice.hold,
            choice.by_judge,
            compacted=turn.hints.compacted,
            last_seen=turn.now,
            expires=turn.now + self._table.session_ttl_seconds,
            fingerprint=self._fingerprint,
            sequence=sequence,
        )
        replaced = self._pins.write(turn.key, pin)
        note = None
        if replaced and replaced.tier is not choice.tier:
            turn.facts.append(Flipped(replaced.tier, choice.tier))
            note = self._note_for(choice)
        request = turn.request.with_system_note(note) if note else None
        return Decision(choice.tier.of(self._tiers), choice.source, request)

    def _note_for(self, flip: Choice) -> str | None:
        notes = self._table.handoff_notes
        if notes is None:
            return None
        if flip.tier is Tier.EFFICIENT:
            return notes.deescalation_note if flip.source in _DESCENTS else None
        is_wanted = flip.source is Source.JUDGE and not notes.only_on_wrong_signal_escalation
        return notes.escalation_note if flip.source.is_evidence or is_wanted else None
