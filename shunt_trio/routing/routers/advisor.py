"""`advisor`: the executor writes every answer, and an advisor reviews the ones that would stop.

It approves, or sends the executor back to work with a plan.
"""

import re

import msgspec
from msgspec import Struct

from shunt_trio.config.routers import Advisor
from shunt_trio.cost.prompt_cache import fingerprint
from shunt_trio.routing.base import Decision, HeldAnswer, Key, Models, Note, Plan, Source, Turn
from shunt_trio.routing.judging import judge_input
from shunt_trio.routing.judging.judge import Judge, packaged_prompt
from shunt_trio.routing.state import Context, Redo, Reviews
from shunt_trio.wire.hints import digest
from shunt_trio.wire.message import Message, string, text_of
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import ApiError, Response

MAX_FAILED_REVIEWS = 3

_DECORATION = r"""[\s*_#>"'(\[`]*+"""
_VERDICT = re.compile(
    rf"{_DECORATION}(?:(?:final\s+)?verdict[*_]*:{_DECORATION})?(APPROVE|REDO)(?![^\W_])", re.I
)


class _Review(Struct):
    plan: str | None  # None approves


class AdvisorRouter:
    """Holds back the executor's answers, and has an advisor review those that would end the
    work.
    """

    def __init__(self, table: Advisor, context: Context) -> None:
        self.default = Decision(table.executor_target, Source.CLASSIFIER_DEFAULT)
        self._table = table
        self._judge = Judge(table, context.own.judge_calls)
        self._reviews = context.own.reviews
        self._checkpoints = context.own.checkpoints
        self._redos = context.own.redos

    def plan(self, turn: Turn) -> Plan:
        """Return a plan that gets the executor's answer, and has it reviewed if that is due."""
        executor = self._table.executor_target
        return Plan(executor, self._judge.reaches, lambda models: self._settle(turn, models))

    async def _settle(self, turn: Turn, models: Models) -> Decision:
        """Get the executor's answer, have it reviewed if need be, and decide to send or redo it.

        If it is clear beforehand that there will be no review, the executor is chosen without being
        called here, so that its answer can stream.
        """
        executor = self._table.executor_target
        reviews = self._reviews.touch(turn.session_key, Reviews)
        redo = self._redos.get(turn.conversation_key)
        if redo:
            if redo.history == _history(turn):  # the client is trying again
                return self._redo(turn, redo)
            self._redos.drop(turn.conversation_key)
            reviews.taken = max(reviews.taken - 1, 0)  # nothing came of that review
        if self._is_exhausted(reviews):
            return Decision(executor, Source.ADVISOR_EXHAUSTED)
        if self._judge.refuses(turn):
            return Decision(executor, Source.ADVISOR_FAIL_OPEN)
        if turn.history.awaits_server_tool:  # A redo would throw that tool's result away.
            return Decision(executor, Source.ADVISOR_PASS)
        held = await self._judge.hold(models, executor)
        if held is None:
            return self._failure("the executor's answer was cut short or passed a `gated_*` bound")
        answer = held.message
        if answer is None:
            return Decision(executor, Source.GATED_ERROR, answer=held.response)
        if self._is_exhausted(reviews) or not (
            self._needs_review(turn, held) or self._is_stalled(turn)
        ):
            return Decision(executor, Source.ADVISOR_PASS, answer=held.response)

        reviews.taken += 1
        review = None
        try:
            review = await self._judge.ask(
                turn, models, lambda: self._question(turn, answer), _read
            )
        finally:
            if review is None:
                reviews.taken -= 1
        if review is None:
            reviews.failed += 1
            if not self._table.fail_open:
                return self._failure("the advisor's review failed, and `fail_open` is off")
            return Decision(executor, Source.ADVISOR_FAIL_OPEN, answer=held.response)
        if review.plan is None:
            return Decision(executor, Source.ADVISOR_APPROVE, answer=held.response)
        prefix = self._table.redo_feedback_prefix
        if prefix is None:
            prefix = packaged_prompt("redo") + "\n\n"
        redo = Redo(_history(turn), Note(prefix + review.plan, discarded=_said(answer)))
        self._redos.put(turn.conversation_key, redo)
        return self._redo(turn, redo)

    def _failure(self, why: str) -> Decision:
        """Return a decision that answers the client with a 502 error whose message is `why`."""
        error = Response.error(ApiError(502, why))
        return Decision(self._table.executor_target, Source.GATED_ERROR, answer=error)

    def _is_exhausted(self, reviews: Reviews) -> bool:
        """Return whether a session has used up its reviews, or too many of them have failed."""
        return reviews.taken >= self._table.max_reviews or reviews.failed >= MAX_FAILED_REVIEWS

    def _needs_review(self, turn: Turn, held: HeldAnswer) -> bool:
        """Return whether an answer calls for a review.

        It does if it matches `gate_trigger_pattern`, or without a pattern, if it calls no more
        tools.
        """
        blocks = held.message.blocks if held.message else []
        pattern = self._table.gate_trigger_pattern
        if pattern:
            return bool(re.search(pattern, text_of(blocks)))
        goes_on = held.stop_reason == "tool_use" or any(b.type == "tool_use" for b in blocks)
        results = turn.history.result_counts.total()
        return not goes_on and results >= self._table.gate_min_tool_results

    def _is_stalled(self, turn: Turn) -> bool:
        """Return True the first time that a conversation has reached `gate_stall_turns` answers."""
        answers = sum(message.role == "assistant" for message in turn.history.messages)
        if not 0 < self._table.gate_stall_turns <= answers:
            return False
        conversation = digest(text_of(turn.history.first("user").blocks).encode())
        key = Key(turn.model, turn.hints.session, conversation)
        if self._checkpoints.get(key):
            return False
        self._checkpoints.put(key, True)
        return True

    def _question(self, turn: Turn, answer: Message) -> Request:
        """Return the request that asks the advisor to review `answer`, given the transcript.

        A transcript that is too long keeps its start and its end.
        """
        table, fields = self._table, turn.request.fields
        seen = Request({name: fields[name] for name in ("system", "messages") if name in fields})
        transcript = msgspec.json.format(seen.body, indent=-1).decode(errors="replace")
        head = table.transcript_max_chars // 4
        transcript = judge_input.ends(transcript, head, table.transcript_max_chars - head)
        content = (
            f"<transcript>\n{transcript}\n</transcript>\n\n"
            f"<latest_answer>\n{_said(answer, '[thinking only] ')}\n</latest_answer>"
        )
        return Request.of(
            model="",
            system=table.reviewer_system_prompt or packaged_prompt("advisor"),
            max_tokens=table.advisor_max_tokens,
            messages=[{"role": "user", "content": content}],
            temperature=table.advisor_temperature,
        )

    def _redo(self, turn: Turn, redo: Redo) -> Decision:
        """Return the decision that sends the executor back to work with the advisor's feedback."""
        return Decision(
            self._table.executor_target,
            Source.ADVISOR_REDO,
            redo.note,
            on_answer=lambda: self._redos.drop(turn.conversation_key),
        )


def _history(turn: Turn) -> tuple[int, int]:
    """Return the length and fingerprint of a turn's messages, by which a retry is recognised."""
    messages = turn.history.messages
    return len(messages), fingerprint(messages, len(messages))


def _said(answer: Message, thinking_label: str = "") -> str:
    """Return an answer's text, or if it has none, its thinking after `thinking_label`."""
    text = text_of(answer.blocks)
    if text.strip():
        return text
    thinking = "\n".join(string(block.thinking) for block in answer.blocks).strip()
    return thinking_label + thinking if thinking else "[no text]"


def _read(reply: str) -> _Review | None:
    """Parse the advisor's reply, which must start with APPROVE or REDO. Return None otherwise."""
    verdict = _VERDICT.match(reply)
    if verdict is None:
        return None
    if verdict[1].upper() == "APPROVE":
        return _Review(plan=None)
    return _Review(reply[verdict.end() :].lstrip(" \r\n*_:-") or reply)
