"""`noop`: an empty answer, and no upstream. It shows that a client reaches the gateway."""

import secrets

from shunt_trio.config.routers import Noop
from shunt_trio.routing.base import Decision, Plan, Source, Turn
from shunt_trio.routing.state import Context
from shunt_trio.wire import sse
from shunt_trio.wire.headers import EVENT_STREAM
from shunt_trio.wire.rawjson import encode
from shunt_trio.wire.response import Response


class NoopRouter:
    """Answers every turn with an empty message, without calling any upstream."""

    def __init__(self, table: Noop, context: Context) -> None:
        self.default = Decision(context.model, Source.NOOP)

    def plan(self, turn: Turn) -> Plan:
        """Return a plan that already holds the empty answer."""
        return Plan.fixed(Decision(turn.model, Source.NOOP, answer=empty_answer(turn)))


def empty_answer(turn: Turn) -> Response:
    """Build a successful response with no content: a stream, a message or a count of zero
    tokens.
    """
    if turn.is_probe:
        return Response.json({"input_tokens": 0})
    ending = {"stop_reason": "end_turn", "stop_sequence": None}
    message: dict[str, object] = {
        "id": f"msg_noop_{secrets.token_hex(8)}",
        "type": "message",
        "role": "assistant",
        "model": turn.request.model,
        "content": [],
        **ending,
        "usage": {"input_tokens": 0, "output_tokens": 0},
    }
    if not turn.request.stream:
        return Response.json(message)
    events: dict[str, dict[str, object]] = {
        "message_start": {"message": message | {"stop_reason": None}},
        "message_delta": {"delta": ending, "usage": {"output_tokens": 0}},
        "message_stop": {},
    }
    frames = (sse.frame(name, encode({"type": name, **data})) for name, data in events.items())
    return Response(200, [EVENT_STREAM], b"".join(frames))
