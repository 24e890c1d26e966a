"""The capability verdict: how likely is the cheaper model to finish this task?"""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from shunt_trio.routing.base import Models, Tier, Turn
from shunt_trio.routing.judging import judge_input
from shunt_trio.routing.judging.judge import Judge, packaged_prompt
from shunt_trio.routing.judging.verdicts import last_object, object_schema
from shunt_trio.wire.request import Request

# rule -> its boundary
_RULES = {
    **dict.fromkeys(("SUP-1", "SUP-2", "SUP-3", "SUP-4", "SUP-5"), "supported"),
    **dict.fromkeys(("UNC-1", "UNC-2"), "uncertain"),
    **dict.fromkeys(("LIM-1", "LIM-2"), "unsupported"),
    "none": "unmatched",
}
# boundary -> how many steps it raises the threshold
_STEPS = {"supported": 0, "uncertain": 1, "unsupported": 2, "unmatched": 1}

_SCHEMA = object_schema(
    crux={"type": "string"},
    primary_rule={"type": "string", "enum": list(_RULES)},
    capability_boundary={"type": "string", "enum": list(_STEPS)},
    p_solve={"type": "number"},
)


class _Verdict(Struct, forbid_unknown_fields=True):
    crux: Annotated[str, Meta(pattern=r"\S")]
    primary_rule: str
    capability_boundary: str
    p_solve: Annotated[float, Meta(ge=0, le=1)]


class CapabilityQuestion(Struct, frozen=True):
    """Asks a judge how likely the cheaper model is to finish the task, and picks a tier by that.

    The efficient tier is picked if the chance reaches `base_threshold`. The threshold rises by
    `threshold_step` for a task that the judge is unsure of, and by twice that for an unsupported
    one.
    """

    base_threshold: float
    threshold_step: float = 0.0
    window: int | None = None
    prompt: str | None = None
    max_tokens: int = 4096

    async def ask(self, judge: Judge, turn: Turn, models: Models) -> Tier | None:
        """Ask the judge about this turn, and return the tier, or None if no valid verdict came."""
        prompt = self.prompt or packaged_prompt("capability")

        def question() -> Request:
            messages = judge_input.task_messages(turn.history, self.window)
            return judge_input.question(prompt, messages, self.max_tokens, _SCHEMA)

        return await judge.ask(turn, models, question, self._read)

    def _read(self, reply: str) -> Tier | None:
        """Return the tier that a reply calls for, or None if it is invalid or contradicts
        itself.
        """
        try:
            verdict = msgspec.convert(last_object(reply), _Verdict)
        except (msgspec.ValidationError, UnicodeError):
            return None
        if _RULES.get(verdict.primary_rule) != verdict.capability_boundary:
            return None
        threshold = self.base_threshold + _STEPS[verdict.capability_boundary] * self.threshold_step
        return Tier.EFFICIENT if verdict.p_solve >= threshold - 1e-9 else Tier.CAPABLE
