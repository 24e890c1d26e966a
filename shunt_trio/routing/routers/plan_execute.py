"""`plan_execute`: the capable model studies the task and plans.

From the first edit on, the efficient model carries the work out.
"""

from shunt_trio.config.routers import PlanExecute
from shunt_trio.config.vocabulary import Category, Vocabulary
from shunt_trio.routing.base import Decision, Plan, Source, Turn
from shunt_trio.routing.judging.judge import packaged_prompt
from shunt_trio.routing.state import Context
from shunt_trio.wire.edits import thinking_as_text, with_user_text


class PlanExecuteRouter:
    def __init__(self, table: PlanExecute, context: Context) -> None:
        self.default = Decision(table.capable_target, Source.PLANNING)
        self._table = table
        self._vocabulary = Vocabulary(table.tool_semantics)
        self._handoffs = context.own.handoffs

    def plan(self, turn: Turn) -> Plan:
        table, was_answered = self._table, self._handoffs.get(turn.key)
        if was_answered:
            decision = Decision(table.efficient_target, Source.EXECUTING)
        elif was_answered is not None or self._has_edited(turn):
            decision = self._handoff(turn)
        else:
            prompt = table.planning_prompt or packaged_prompt("planning")
            return Plan.fixed(Decision(table.capable_target, Source.PLANNING, system_note=prompt))
        return Plan.fixed(decision, lambda: self._handoffs.touch(turn.key, lambda: False))

    def _has_edited(self, turn: Turn) -> bool:
        return Category.MUTATE in map(self._vocabulary.category, turn.tools_called)

    def _handoff(self, turn: Turn) -> Decision:
        table, request = self._table, turn.request
        if table.planner_reasoning_as_text:
            request = thinking_as_text(request)
        if table.handoff_prompt:
            request = with_user_text(request, table.handoff_prompt)
        return Decision(
            table.efficient_target,
            Source.HANDOFF,
            request,
            on_answer=lambda: self._handoffs.put(turn.key, True),
        )
