"""What `stage_router`, `auto` and `adaptive` share: pins, the judge fallback and handoff notes.

A change of tier loses the prompt cache, so a conversation is *pinned* to its tier. For each turn,
the router's own `choose` takes the pin and the tool signals, and names a tier. Where that leaves
the turn open, a judge may decide. The result is the new pin. If the tier has changed, the pin owes
the model a handoff note until a turn has been answered.
"""

from abc import ABC, abstractmethod

from msgspec import Struct

from shunt_trio.config.routers import Pinned, Routing
from shunt_trio.config.vocabulary import vocabularies
from shunt_trio.routing.base import Decision, Models, Note, Plan, Release, Source, Tier, Turn
from shunt_trio.routing.facts import Detail, Flipped, Scored, Stayed
from shunt_trio.routing.judging.capability import CapabilityQuestion
from shunt_trio.routing.judging.judge import Judge
from shunt_trio.routing.pace import Pace
from shunt_trio.routing.signals import Signals, extract
from shunt_trio.routing.state import Context
from shunt_trio.routing.state.pins import Pin

_DESCENTS = (
    Source.DIMENSIONS,
    Source.SETTLED,
    Source.CACHE_COLD,
    Source.OFF_PACE,
    Source.NEAR_LIMIT,
)


class Choice(Struct, frozen=True):
    """The tier that a router has chosen for one turn, with the values for the next `Pin`."""

    tier: Tier
    source: Source
    dwell: int = 1
    capable_turns_left: int = 0  # `Pin` explains this field, `dwell`, and the flags below
    by_judge: bool = False
    has_room: bool = False
    gave_up_room: bool = False
    was_guessed: bool = False
    was_asked: bool = False
    release: Release = Release.EVIDENCE  # what would move a conversation that is only staying
    batches_left: int = 0  # how many more batches without a failure that release needs
    detail: Detail | None = None
    is_open: bool = False  # a judge may decide, even though the source is not `FALL_OPEN`
    pace: Pace | None = None


class PinnedRouter(ABC):
    """The base of routers that keep a conversation on one tier until there is reason to move.

    A subclass supplies the rules, in `choose`.
    """

    default_tier = Tier.EFFICIENT
    counts_batches = False  # whether calls that fail together are one failure

    def __init__(self, table: Pinned, context: Context) -> None:
        self._table = table
        self._tiers = table.tiers
        notes = table.handoff_notes
        self.note_texts = (notes.escalation_note, notes.deescalation_note or "") if notes else ()
        # As the config has it: for `auto`, `table` is the `stage_router` that it stands for.
        self._router: Routing = context.config.models[context.model].router or table
        self._pins = context.state.pins
        self._vocabularies = vocabularies(table.tool_semantics)
        self._judge = Judge(table, context.state.pin_judge_calls, table.session_ttl_seconds)

    @abstractmethod
    def choose(self, turn: Turn, signals: Signals | None, pin: Pin | None) -> Choice:
        """Return the turn's tier, given its tool signals and the conversation's pin, if it has
        one.
        """

    def settling(self, turn: Turn) -> None:  # noqa: B027
        """Let a subclass store what it has seen in a turn, once the turn has been admitted."""

    @property
    def default(self) -> Decision:
        """The decision for the default tier, which a conversation without signals gets."""
        return Decision(self.default_tier.of(self._tiers), Source.NO_SIGNAL)

    def plan(self, turn: Turn) -> Plan:
        """Choose a tier from the signals and the pin, and return the plan for it.

        Settling the plan asks the judge if the choice was left open, and stores the new pin.
        """
        table = self._table
        vocabulary = self._vocabularies[turn.hints.client.name]
        signals = extract(
            turn.history, table.recent_turn_window, vocabulary, by_batch=self.counts_batches
        )
        pin = self._pins.live(turn.key, self._router, turn.now)
        choice = self.choose(turn, signals, pin)
        is_open = choice.is_open or choice.source is Source.FALL_OPEN
        question = self._question(turn) if is_open else None

        async def settle(models: Models) -> Decision:
            sequence, final = self._pins.next_sequence(), choice
            self.settling(turn)
            if table.classifier:
                self._judge.calls(turn)  # renews the count, which lives as long as the pin
            tier = await question.ask(self._judge, turn, models) if question else None
            if tier:
                dwell = choice.dwell if tier is choice.tier else 1
                final = Choice(
                    tier, Source.JUDGE, dwell, by_judge=True, was_guessed=choice.was_guessed
                )
            turn.facts.append(Scored(final.tier, final.source, signals, final.pace, final.detail))
            return self._pin(turn, final, sequence)

        target = choice.tier.of(self._tiers)
        return Plan(target, self._judge.reaches if question else (target,), settle)

    def _question(self, turn: Turn) -> CapabilityQuestion | None:
        """Return the question for the judge, or None if none is to be asked on this turn."""
        fallback = self._table.classifier
        if fallback and (fallback.classify_trigger != "user_turn" or turn.history.is_human_turn):
            window = self._table.recent_turn_window
            return CapabilityQuestion(fallback.base_threshold, window=window)
        return None

    def _pin(self, turn: Turn, choice: Choice, sequence: int) -> Decision:
        """Store `choice` as the conversation's pin, and return the decision with any note it
        owes.
        """
        pin = Pin(
            choice.tier,
            choice.dwell,
            choice.capable_turns_left,
            choice.by_judge,
            compacted=turn.hints.compacted,
            last_seen=turn.now,
            expires=turn.now + self._table.session_ttl_seconds,
            router=self._router,
            sequence=sequence,
            moved_by=choice.source,
            moved_at=turn.now,
            has_room=choice.has_room,
            gave_up_room=choice.gave_up_room,
            was_guessed=choice.was_guessed,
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
                stayed = Stayed(pin.moved_by, pin.moved_at, choice.release, choice.batches_left)
                turn.facts.append(stayed)

        def delivered() -> None:
            """Mark the note as sent, unless another turn has changed the tier meanwhile."""
            live = self._pins.get(turn.key)
            if live and live.tier is pin.tier:
                live.owed_note = None

        return Decision(
            choice.tier.of(self._tiers),
            choice.source,
            Note(pin.owed_note, is_for_system=True) if pin.owed_note else None,
            on_answer=delivered if pin.owed_note else None,
        )

    def _note_for(self, flip: Choice) -> str | None:
        """Return the configured handoff note for this change of tier, or None if it gets none."""
        notes = self._table.handoff_notes
        if notes is None:
            return None
        if flip.tier is Tier.EFFICIENT:
            return notes.deescalation_note if flip.source in _DESCENTS else None
        is_wanted = flip.source is Source.JUDGE and not notes.only_on_wrong_signal_escalation
        return notes.escalation_note if flip.source.is_evidence or is_wanted else None
