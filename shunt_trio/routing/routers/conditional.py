"""`conditional`: rules over the clock, the headers and the requested id.

It keeps nothing, so a session changes target when the clock crosses a rule's boundary.
"""

import time
from collections.abc import Iterator

from shunt_trio.config.routers import DAYS, Conditional, HeaderMatch, When
from shunt_trio.routing.base import Decision, Plan, Source, Turn
from shunt_trio.routing.state import Context
from shunt_trio.wire.headers import Headers, find


class ConditionalRouter:
    """Picks the target of the first rule, by priority, whose conditions all hold."""

    def __init__(self, table: Conditional, context: Context) -> None:
        self._table = table
        self._model = context.model
        self._rules = sorted(table.rules, key=lambda rule: rule.priority)  # ties keep their order

    @property
    def default(self) -> Decision:
        """The decision that a request without headers would get at this moment."""
        return self._decide(time.time(), [])

    def plan(self, turn: Turn) -> Plan:
        """Plan the turn for the target that the rules give for its time and headers."""
        return Plan.fixed(self._decide(turn.unix_time, turn.headers))

    def _decide(self, unix_time: float, headers: Headers) -> Decision:
        """Choose the target of the first rule that the time and headers meet, or the default."""
        now = time.gmtime(unix_time + round(self._table.utc_offset_hours * 3600))
        for rule in self._rules:
            if all(self._outcomes(rule.when, now, headers)):
                return Decision(rule.target, Source.CONDITIONAL)
        return Decision(self._table.default_target, Source.CONDITIONAL_DEFAULT)

    def _outcomes(self, when: When, now: time.struct_time, headers: Headers) -> Iterator[bool]:
        """Yield, for each condition that a rule sets, whether it holds."""
        window = when.time_between
        if window:
            # Times of the form HH:MM sort as text does.
            start, at, end = window.start, time.strftime("%H:%M", now), window.end
            yield start <= at < end if start < end else at >= start or at < end
        if when.days:
            yield DAYS[now.tm_wday] in when.days
        if when.header:
            yield _matches(when.header, headers)
        if when.model_starts_with:
            yield self._model.startswith(when.model_starts_with)


def _matches(wanted: HeaderMatch, headers: Headers) -> bool:
    """Return whether a header matches `wanted`, ignoring the case of ASCII letters only."""
    value, text = find(headers, wanted.name.encode().lower()).lower(), wanted.value.encode().lower()
    if wanted.mode == "contains":
        return text in value
    return value.startswith(text) if wanted.mode == "starts_with" else value == text
