"""`llm_classifier` in `capability` and `custom` mode: a judge decides before the turn runs.

Whatever the judge does wrong, the default target serves and the client sees no error.
"""

from abc import ABC, abstractmethod

import msgspec

from shunt_trio.config.routers import Capability, Classifying, Custom, ModelId
from shunt_trio.config.verdict_schema import compile_schema
from shunt_trio.routing import briefs
from shunt_trio.routing.base import Decision, Models, Outcome, Plan, Source, Turn
from shunt_trio.routing.capability import CapabilityQuestion
from shunt_trio.routing.facts import Judged
from shunt_trio.routing.judge import Judge
from shunt_trio.routing.memory import Context
from shunt_trio.routing.retention import Retention
from shunt_trio.routing.verdicts import follow, last_object
from shunt_trio.wire.request import Request


class Classifier(ABC):
    def __init__(self, table: Classifying, fail_open: ModelId) -> None:
        self.default = Decision(fail_open, Source.CLASSIFIER_DEFAULT)
        self._judge = Judge(table)
        self._retention: Retention[ModelId] = Retention(
            table.classify_trigger, hash_fallback=table.message_hash_fallback
        )

    @abstractmethod
    async def classify(self, turn: Turn, models: Models) -> ModelId | None: ...

    def plan(self, turn: Turn) -> Plan:
        retained = self._retention.get(turn)

        async def settle(models: Models) -> Decision:
            if retained and not self._retention.is_due(turn):
                turn.facts.append(Judged(Outcome.RETAINED))
                decision = Decision(retained, Source.CLASSIFIER_RETAINED)
            elif target := await self.classify(turn, models):
                decision = Decision(target, Source.JUDGE)
            else:
                decision = Decision(self.default.target, Source.CLASSIFIER_FAIL_OPEN)
            self._retention.keep(turn, decision.target)
            return decision

        return Plan(retained or self.default.target, self._judge.reaches, settle)


class CapabilityClassifier(Classifier):
    def __init__(self, table: Capability, context: Context) -> None:
        super().__init__(table, table.strong_target)
        self._tiers = table.tiers
        self._question = CapabilityQuestion(
            table.base_threshold,
            table.threshold_step,
            table.recent_turn_window,
            table.prompt,
            table.max_output_tokens,
        )

    async def classify(self, turn: Turn, models: Models) -> ModelId | None:
        tier = await self._question.put(self._judge, turn, models)
        return tier and tier.of(self._tiers)


class CustomClassifier(Classifier):
    def __init__(self, table: Custom, context: Context) -> None:
        super().__init__(table, table.groups[table.default_target][0])
        self._table = table
        self._schema = msgspec.json.decode(table.response_schema)
        self._is_valid = compile_schema(table.response_schema)

    async def classify(self, turn: Turn, models: Models) -> ModelId | None:
        table = self._table

        def question() -> Request:
            messages = briefs.task_messages(turn.history, table.recent_turn_window)
            return briefs.question(table.prompt, messages, table.max_output_tokens, self._schema)

        return await self._judge.ask(turn, models, question, self._read)

    def _read(self, reply: str) -> ModelId | None:
        verdict = last_object(reply)
        name = follow(self._table.policy.selector, verdict)
        group = self._table.groups.get(name) if isinstance(name, str) else None
        return group[0] if group and self._is_valid(verdict) else None
