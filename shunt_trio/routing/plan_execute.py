"""`plan_execute`: the capable model studies the task and plans.

From the first edit on, the efficient model carries the work out.
"""

from shunt_trio.config.routers import PlanExecute
from shunt_trio.config.vocabulary import Category, Vocabulary
from shunt_trio.routing.base import Decision, Plan, Source, Turn
from shunt_trio.routing.judge import packaged_prompt
from shunt_trio.routing.memory import Context
from shunt_trio.routing.store import Store
from shunt_trio.wire.edits import thinking_as_text, with_user_text


class PlanExecuteRouter:
    def __init__(self, table: PlanExecute, context: Context) -> None:
        self.default = Decision(table.capable_target, Source.PLANNING)
        self._table = table
        self._vocabulary = Vocabulary(table.tool_semantics)
        self._latches: Store[bool] = Store()

    def plan(self, turn: Turn) -> Plan:
        table, request = self._table, turn.request
        if self._latches.get(turn.key):
            decision = Decision(table.efficient_target, Source.EXECUTING)
        elif Category.MUTATE in map(self._vocabulary.category, turn.tools_called):
            if table.planner_reasoning_as_text:
                request = thinking_as_text(request)
            if table.handoff_prompt:
                request = with_user_text(request, table.handoff_prompt)
            decision = Decision(table.efficient_target, Source.HANDOFF, request)
        else:
            request = request.with_system_note(table.planning_prompt or packaged_prompt("planning"))
            return Plan.fixed(Decision(table.capable_target, Source.PLANNING, request))
        return Plan.fixed(decision, lambda: self._latches.put(turn.key, True))
