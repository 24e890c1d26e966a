"""What `shunt capture` is given of a turn: its request, and each attempt's request and answer.

Any header may hold a secret, so only the values of known harmless ones leave the gateway.
"""

import re

from msgspec import Struct

from shunt_trio.inbound.protocol import Head
from shunt_trio.ledger.record import TurnRecord
from shunt_trio.ledger.rows import session_name
from shunt_trio.upstream.call import Attempted, Caller
from shunt_trio.upstream.credentials import signed
from shunt_trio.wire.headers import Headers
from shunt_trio.wire.request import Buffer

HIDDEN = "(hidden)"
MAX_TURNS = 1000  # for one capture

_is_harmless = re.compile(
    rb"accept|accept-encoding|cache-control|content-(type|length|encoding)|date|user-agent|x-app"
    rb"|anthropic-(version|beta|ratelimit-[a-z0-9_-]+)|openai-(beta|version|processing-ms)"
    rb"|(x-)?request-id|retry-after|x-should-retry|x-ratelimit-(limit|remaining|reset)[a-z_-]*"
    rb"|x-stainless-(arch|lang|os|package-version|retry-count|runtime|runtime-version|timeout)"
    rb"|x-claude-code-(request-class|agent-type|compaction|context-compacted)"
).fullmatch
_HARMLESS_QUERIES = ("", "beta=true")


class HttpMessage(Struct):
    """A request or a response."""

    head: list[str]  # its first line, and then a line for each header
    body: bytes


class CapturedAttempt(Struct):
    """One request to an upstream, and what came back."""

    backend: str
    is_for_judge: bool
    sent: HttpMessage
    answer: HttpMessage


class CapturedTurn(Struct):
    """A client's request, and every attempt that was made for it."""

    session: str
    model: str
    status: int  # that the client got
    is_side: bool
    request: HttpMessage
    attempts: list[CapturedAttempt]


def captured(record: TurnRecord, head: Head, body: Buffer) -> CapturedTurn:
    """Return a finished turn as captured. `head` and `body` are the client's request."""
    turn, method = record.turn, head.method
    return CapturedTurn(
        session=session_name(turn.hints.session_id),
        model=turn.model,
        status=record.status,
        is_side=turn.is_side,
        request=HttpMessage(_head(_request_line(method, head.target()), head.headers), bytes(body)),
        attempts=[_attempt(each, method) for each in record.attempts if each.sent],
    )


def _attempt(attempt: Attempted, method: str) -> CapturedAttempt:
    """Return one attempt as a capture shows it, with its secrets hidden."""
    sent, upstream, failure = attempt.sent, attempt.backend.upstream, attempt.failure
    assert sent
    scheme, host, port = upstream.origin  # The rest of a `base_url` may be a secret too.
    request_line = _request_line(method, f"{scheme}://{host}:{port} {sent.path}")
    # An upstream's own headers are secrets, whatever their names.
    configured = {name for name, _ in upstream.headers}
    sent_head = _head(request_line, signed(sent.headers, upstream, attempt.account), configured)
    status_line = f"status {attempt.status}"
    if failure and failure.cause and not attempt.headers:
        status_line = f"no response: {failure.cause}"
    return CapturedAttempt(
        backend=attempt.backend.id,
        is_for_judge=attempt.caller is Caller.ROUTER,
        sent=HttpMessage(sent_head, b"".join(sent.body)),
        answer=HttpMessage(_head(status_line, attempt.headers), bytes(attempt.received or b"")),
    )


def _request_line(method: str, target: str) -> str:
    """Return a request's method and target, with any query hidden that might hold a secret."""
    path, _, query = target.partition("?")
    return f"{method} {target}" if query in _HARMLESS_QUERIES else f"{method} {path}?{HIDDEN}"


def _head(first_line: str, headers: Headers, secret: set[bytes] | None = None) -> list[str]:
    """Return the lines of a message's head, with the value of each unsafe header hidden."""
    lines = [first_line]
    for name, value in headers:
        is_shown = _is_harmless(name) and name not in (secret or ())
        shown = value.decode("latin-1") if is_shown else HIDDEN
        lines.append(f"{name.decode('latin-1')}: {shown}")
    return lines
