"""`plan_execute`: the capable model studies the task and plans.

From the first edit on, the efficient model carries the work out. Where the planning prompt has to
stay in the history, a note at the handoff takes it back.
"""

from msgspec.structs import replace

from shunt_trio.config.routers import PlanExecute
from shunt_trio.config.vocabulary import Category, vocabularies
from shunt_trio.routing.base import Decision, Note, Plan, Source, Turn
from shunt_trio.routing.judging.judge import packaged_prompt
from shunt_trio.routing.notes import Notes
from shunt_trio.routing.state import Context
from shunt_trio.wire.message import string


class PlanExecuteRouter:
    """Uses the capable model until the first edit, and the efficient model from then on."""

    def __init__(self, table: PlanExecute, context: Context) -> None:
        self.default = Decision(table.capable_target, Source.PLANNING)
        self._table = table
        self._vocabularies = vocabularies(table.tool_semantics)
        self._handoffs = context.own.handoffs
        self._notes = Notes(context.config, context.state)
        self._planning_prompt = table.planning_prompt or packaged_prompt("planning")
        over = packaged_prompt("planning_over")
        self.note_texts = (self._planning_prompt, over, f"{over}\n\n{table.handoff_prompt}")
        self._executor_binds = context.config.binds_thinking(table.efficient_target)

    def plan(self, turn: Turn) -> Plan:
        """Plan the turn as planning, as the handoff or as execution, with the note that it
        needs.
        """
        table, was_answered = self._table, self._handoffs.get(turn.key)
        if was_answered is None and not self._has_edited(turn):
            note = Note(self._planning_prompt, is_for_system=True)
            is_told = self._is_told_to_plan(turn)
            return Plan.fixed(self.default if is_told else replace(self.default, note=note))
        texts = [packaged_prompt("planning_over")] if self._is_told_to_plan(turn) else []
        if was_answered:  # a rewind may have taken the handoff out of the history
            note_again = Note(texts[0]) if texts else None
            decision = Decision(table.efficient_target, Source.EXECUTING, note_again)
        else:
            decision = self._handoff(turn, texts)
        return Plan.fixed(decision, lambda: self._handoffs.touch(turn.key, lambda: False))

    def _has_edited(self, turn: Turn) -> bool:
        """Return whether the conversation has called a tool that counts as editing files."""
        vocabulary = self._vocabularies[turn.hints.client.name]
        return Category.MUTATE in map(vocabulary.category, turn.tools_called)

    def _is_told_to_plan(self, turn: Turn) -> bool:
        """Whether the last note in the history is a planning prompt, even one since edited."""
        notes = self._notes.in_history(turn).placed
        return bool(notes) and notes[-1].note.is_for_system

    def _handoff(self, turn: Turn, texts: list[str]) -> Decision:
        """Return the decision for the executor's first turn, whose note includes `texts`."""
        table = self._table
        # An executor that binds its thinking needs the history unchanged, so it gets a copy.
        if table.planner_reasoning_as_text and self._executor_binds:
            blocks = (block for message in turn.history.messages for block in message.blocks)
            thoughts = (string(block.thinking) for block in blocks)
            thinking = "\n\n".join(filter(None, thoughts))
            if thinking:
                texts = [f"<planner_reasoning>\n{thinking}\n</planner_reasoning>", *texts]
        if table.handoff_prompt:
            texts = [*texts, table.handoff_prompt]
        has_notes = bool(self._notes.in_history(turn).placed)
        is_in_place = has_notes and not self._is_told_to_plan(turn)
        return Decision(
            table.efficient_target,
            Source.HANDOFF,
            Note("\n\n".join(texts)) if texts and not is_in_place else None,
            thinking_as_text=table.planner_reasoning_as_text and not self._executor_binds,
            on_answer=lambda: self._handoffs.put(turn.key, True),
        )
