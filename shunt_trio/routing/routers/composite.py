"""`composite`: a judge sets a session's default tier.

Tool signals still decide each turn on which they have evidence. There is no pin.
"""

from shunt_trio.config.routers import Composite
from shunt_trio.config.vocabulary import vocabularies
from shunt_trio.routing.base import Decision, Models, Outcome, Plan, Source, Tier, Turn
from shunt_trio.routing.facts import Judged, Scored
from shunt_trio.routing.judging.capability import CapabilityQuestion
from shunt_trio.routing.judging.judge import Judge
from shunt_trio.routing.judging.verdict_cache import VerdictCache
from shunt_trio.routing.signals import Signals, estimate, extract
from shunt_trio.routing.state import Context


class CompositeRouter:
    """Picks the tier from the tool signals if they are strong, and otherwise by a judge's
    verdict.
    """

    def __init__(self, table: Composite, context: Context) -> None:
        self.default = Decision(table.tiers.efficient, Source.CLASSIFIER_DEFAULT)
        self._table = table
        self._vocabularies = vocabularies(table.stage.tool_semantics)
        self._judge = Judge(table, context.own.judge_calls)
        self._question = CapabilityQuestion(table.classifier.base_threshold)
        self._verdicts = VerdictCache(
            context.own.judged_tiers,
            table.classifier.classify_trigger,
            hash_fallback=table.classifier.message_hash_fallback,
        )
        self._turns_left = context.own.capable_turns_left

    def plan(self, turn: Turn) -> Plan:
        """Return a plan that asks the judge if a verdict is due, and lets the signals overrule
        it.
        """
        tiers, stage = self._table.tiers, self._table.stage

        async def settle(models: Models) -> Decision:
            by_judge = await self._consult(turn, models)
            vocabulary = self._vocabularies[turn.hints.client.name]
            signals = extract(turn.history, stage.recent_turn_window, vocabulary)
            tier, source = self._by_signals(turn, signals) or by_judge
            if source is Source.CLASSIFIER_RETAINED:
                turn.facts.append(Judged(Outcome.RETAINED))
            elif source not in (Source.JUDGE, Source.CLASSIFIER_FAIL_OPEN):
                turn.facts.append(Scored(tier, source, signals))
            return Decision(tier.of(tiers), source)

        retained = self._verdicts.get(turn) or Tier.EFFICIENT
        return Plan(retained.of(tiers), self._judge.reaches, settle)

    async def _consult(self, turn: Turn, models: Models) -> tuple[Tier, Source]:
        """Return the tier by the judge's verdict, kept or new, and the reason for it."""
        tier = self._verdicts.get(turn)
        source = Source.CLASSIFIER_RETAINED if tier else Source.FALL_OPEN
        is_new = tier is None and self._table.classifier.classify_trigger == "new_session"
        if is_new or self._verdicts.is_due(turn):
            verdict = await self._question.ask(self._judge, turn, models)
            tier = verdict or self._verdicts.get(turn)
            source = Source.JUDGE if verdict else Source.CLASSIFIER_FAIL_OPEN
        if tier:
            self._verdicts.keep(turn, tier)
        return tier or Tier.EFFICIENT, source

    def _by_signals(self, turn: Turn, signals: Signals | None) -> tuple[Tier, Source] | None:
        """Return the tier and reason that the signals or a hold demand, or None if neither does."""
        stage = self._table.stage
        left = self._turns_left.get(turn.key)
        if left:
            self._turns_left.put(turn.key, left - 1)
            return Tier.CAPABLE, Source.CAPABLE_HOLD
        new = estimate(signals, stage.confidence_threshold, compacted=turn.hints.compacted)
        if new.demands_capable:
            self._turns_left.put(turn.key, stage.capable_hold_turns)
        return (new.tier, new.source) if new.source.is_evidence else None
