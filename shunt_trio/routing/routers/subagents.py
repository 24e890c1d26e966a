"""`[models.subagents]` with `type = "passthrough"`: sub-agents go to a model of their own."""

from shunt_trio.config.routers import FixedOverlay
from shunt_trio.routing.base import Decision, Plan, Source, Turn
from shunt_trio.routing.state import Context


class FixedOverlayRouter:
    """Sends every sub-agent to one target, or to the target that is set for its type of agent."""

    def __init__(self, table: FixedOverlay, context: Context) -> None:
        self.default = Decision(table.target, Source.SUBAGENT)
        self._by_type = table.by_type

    def plan(self, turn: Turn) -> Plan:
        """Plan the turn for the target of its agent's type, or else for the default target."""
        target = self._by_type.get(turn.hints.agent_type)
        return Plan.fixed(Decision(target, Source.SUBAGENT_TYPE) if target else self.default)
