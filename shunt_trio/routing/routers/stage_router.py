"""`stage_router` and `auto`: failures and unproductive work push a session up.

A change of tier loses the prompt cache, so a conversation is *pinned* to its tier, and going down
is harder than going up.
"""

from abc import ABC, abstractmethod

from msgspec import Struct

from shunt_trio.config.routers import Auto, Pinned, Routing, Stage
from shunt_trio.config.vocabulary import Vocabulary
from shunt_trio.routing.base import Decision, Models, Note, Plan, Release, Source, Tier, Turn
from shunt_trio.routing.facts import Flipped, Staged, Stayed
from shunt_trio.routing.judging.capability import CapabilityQuestion
from shunt_trio.routing.judging.judge import Judge
from shunt_trio.routing.signals import Signals, estimate, extract
from shunt_trio.routing.state import Context
from shunt_trio.routing.state.pins import Pin

_DESCENTS = (Source.DIMENSIONS, Source.SETTLED, Source.CACHE_COLD)


class Choice(Struct, frozen=True):
    tier: Tier
    source: Source
    dwell: int = 1
    capable_turns_left: int = 0
    by_judge: bool = False
    has_room: bool = False
    was_asked: bool = False
    release: Release = Release.EVIDENCE  # if the tier is only kept


class PinnedRouter(ABC):
    """What `stage_router` and `adaptive` share: pins, the judge fallback and handoff notes.

    They differ only in `choose`, which takes the conversation's pin and names this turn's tier.
    """

    default_tier = Tier.EFFICIENT
    counts_batches = False  # whether calls that fail together are one failure

    def __init__(self, table: Pinned, context: Context) -> None:
        self._table = table
        self._tiers = table.tiers
        notes = table.handoff_notes
        self.note_texts = (notes.escalation_note, notes.deescalation_note or "") if notes else ()
        self._fingerprint: Routing = context.config.models[context.model].router or table
        self._pins = context.state.pins
        self._vocabulary = Vocabulary(table.tool_semantics)
        self._judge = Judge(table, context.state.pin_judge_calls, table.session_ttl_seconds)

    @abstractmethod
    def choose(self, turn: Turn, signals: Signals | None, pin: Pin | None) -> Choice: ...

    def settling(self, turn: Turn) -> None:  # noqa: B027
        """The turn has been admitted, so the router may now write what it has seen."""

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
            self.settling(turn)
            if table.classifier:
                self._judge.calls(
                    turn
                )  # the count lives as long as the pin, so each turn renews it
            if question and (tier := await question.put(self._judge, turn, models)):
                dwell = choice.dwell if tier is choice.tier else 1
                final = Choice(tier, Source.JUDGE, dwell, by_judge=True)
            turn.facts.append(Staged(final.tier, final.source, signals))
            return self._pin(turn, final, sequence)

        target = choice.tier.of(self._tiers)
        return Plan(target, self._judge.reaches if question else (target,), settle)

    def _question(self, turn: Turn) -> CapabilityQuestion | None:
        fallback = self._table.classifier
        if fallback and (fallback.classify_trigger != "user_turn" or turn.history.is_human_turn):
            window = self._table.recent_turn_window
            return CapabilityQuestion(fallback.base_threshold, window=window)
        return None

    def _pin(self, turn: Turn, choice: Choice, sequence: int) -> Decision:
        pin = Pin(
            choice.tier,
            choice.dwell,
            choice.capable_turns_left,
            choice.by_judge,
            compacted=turn.hints.compacted,
            last_seen=turn.now,
            expires=turn.now + self._table.session_ttl_seconds,
            fingerprint=self._fingerprint,
            sequence=sequence,
            moved_by=choice.source,
            moved_at=turn.now,
            has_room=choice.has_room,
            was_asked=choice.was_asked,
        )
        replaced = self._pins.write(turn.key, pin)
        if replaced and replaced.tier is not choice.tier:
            turn.facts.append(Flipped(replaced.tier, choice.tier))
            pin.owed_note = self._note_for(choice)
        elif replaced:
            pin.owed_note = replaced.owed_note
            pin.moved_by, pin.moved_at = replaced.moved_by, replaced.moved_at
            if choice.source is Source.STICKY:
                turn.facts.append(Stayed(pin.moved_by, pin.moved_at, choice.release))

        def delivered() -> None:
            """A turn that ran meanwhile may have taken the note over."""
            if (live := self._pins.get(turn.key)) and live.tier is pin.tier:
                live.owed_note = None

        return Decision(
            choice.tier.of(self._tiers),
            choice.source,
            Note(pin.owed_note, is_for_system=True) if pin.owed_note else None,
            on_answer=delivered if pin.owed_note else None,
        )

    def _note_for(self, flip: Choice) -> str | None:
        notes = self._table.handoff_notes
        if notes is None:
            return None
        if flip.tier is Tier.EFFICIENT:
            return notes.deescalation_note if flip.source in _DESCENTS else None
        is_wanted = flip.source is Source.JUDGE and not notes.only_on_wrong_signal_escalation
        return notes.escalation_note if flip.source.is_evidence or is_wanted else None


class StageRouter(PinnedRouter):
    def __init__(self, table: Stage | Auto, context: Context) -> None:
        self._rules = table.stage if isinstance(table, Auto) else table
        super().__init__(self._rules, context)
        if self._rules.picker == "capable_first":
            self.default_tier = Tier.CAPABLE

    def choose(self, turn: Turn, signals: Signals | None, pin: Pin | None) -> Choice:
        """The hysteresis table: the first row that applies."""
        rules = self._rules
        compacted = turn.hints.compacted or bool(pin and pin.compacted)
        new = estimate(signals, rules.confidence_threshold, self.default_tier, compacted=compacted)
        stay = rules.capable_hold_turns if new.demands_capable else 0

        if pin is None:
            return Choice(new.tier, new.source, 1, stay)
        if pin.tier is Tier.CAPABLE and pin.capable_turns_left > 0:
            return Choice(pin.tier, Source.CAPABLE_HOLD, pin.dwell + 1, pin.capable_turns_left - 1)
        if new.tier is pin.tier:
            return Choice(new.tier, new.source, pin.dwell + 1, stay)
        if not new.source.is_evidence:
            return Choice(pin.tier, Source.STICKY, pin.dwell + 1)
        if new.tier is Tier.CAPABLE:
            return Choice(new.tier, new.source, 1, stay)
        if pin.dwell >= rules.min_dwell_turns and new.confidence >= rules.deescalate_threshold:
            return Choice(new.tier, new.source, 1)
        return Choice(pin.tier, Source.STICKY, pin.dwell + 1)
