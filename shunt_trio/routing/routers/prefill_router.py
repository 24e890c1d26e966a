"""`prefill_router`: a local model reads the prompt, and gives each target a chance of success.

The choice is kept through the tool calls that follow, until the user's next prompt. Whatever goes
wrong with the model, the first target serves and the client sees no error.
"""

from shunt_trio.config.routers import Prefill
from shunt_trio.routing.base import Decision, Models, Plan, Source, Turn
from shunt_trio.routing.facts import PredictionFailed
from shunt_trio.routing.judging.verdict_cache import VerdictCache
from shunt_trio.routing.state import Context
from shunt_trio.wire.message import History, text_of


class PrefillRouter:
    """Sends each prompt to the target that a local model rates as most likely to succeed."""

    def __init__(self, table: Prefill, context: Context) -> None:
        self.default = Decision(table.targets[0], Source.PREFILL_DEFAULT)
        self._targets = table.targets
        self._predictor = context.predictor
        self._choices = VerdictCache(
            context.own.predicted_targets, "user_turn", hash_fallback=True, hashes_probes=True
        )

    def plan(self, turn: Turn) -> Plan:
        """Return a plan that keeps the last choice, or runs the local model if the prompt is
        new.
        """
        retained = self._choices.get(turn)

        async def settle(models: Models) -> Decision:
            if retained and not self._choices.is_due(turn):
                decision = Decision(retained, Source.PREFILL)
            else:
                decision = await self._predict(turn)
            # Claude Code counts the tokens of files and tools under its session's id.
            if not turn.is_probe:
                self._choices.keep(turn, decision.target)
            return decision

        return Plan(retained or self.default.target, self._targets, settle, settles_probes=True)

    async def _predict(self, turn: Turn) -> Decision:
        """Choose the target with the best predicted chance of success on the latest prompt.

        The default is chosen if there is no prompt, or if the prediction fails.
        """
        prompt = _latest_prompt(turn.history)
        if not prompt:
            return self.default
        chances = await self._predictor.predict(prompt) if self._predictor else "it is not loaded"
        if isinstance(chances, str):
            turn.facts.append(PredictionFailed(chances))
            return Decision(self.default.target, Source.PREFILL_FAIL_OPEN)
        _, best = max((chance, at) for at, chance in enumerate(chances))  # the later, on a tie
        return Decision(self._targets[best], Source.PREFILL)


def _latest_prompt(history: History) -> str:
    """Return the text of the user's latest prompt, without the client's reminders.

    Reminders come first, and could fill `max_length` by themselves.
    """
    said = ([b for b in m.blocks if not b.is_reminder] for m in history.latest("user"))
    return next((text for text in map(text_of, said) if text.strip()), "")
