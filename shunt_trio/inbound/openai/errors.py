"""Errors in OpenAI's shape, worded so that each client does the right thing about them."""

import re

from shunt_trio.upstream.failures import error_message, overflow
from shunt_trio.wire.headers import JSON, find
from shunt_trio.wire.response import ApiError, Response

OVERFLOW_CODE = "context_length_exceeded"

_WAIT_SECONDS = b"2"  # for a rate limit that names no time
_maximum_in = re.compile(r"> (\d+) maximum").search


def for_openai(status: int, body: bytes) -> ApiError:
    """Return a Messages error as the error that a client of OpenAI's protocols should get.

    An overflow has Anthropic's words for opencode, OpenAI's words for aider, and OpenAI's code
    for Codex CLI. A lack of money becomes a 400, because Codex CLI and aider retry a 402.
    """
    too_long = overflow(body) if status in (400, 413) else None
    if too_long:
        maximum = _maximum_in(too_long.message)
        limit = f"{maximum[1]} tokens" if maximum else "exceeded"
        message = f"{too_long.message}. This model's maximum context length is {limit}."
        return ApiError(400, message, code=OVERFLOW_CODE)
    message = error_message(body) or f"the upstream answered with status {status}"
    if status == 402:
        return ApiError(400, message, "billing_error")
    if status < 400:
        return ApiError(502, message)
    return ApiError(503 if status == 529 else status, message)


def error_response(error: ApiError, original: Response) -> Response:
    """Return `original` with `error` in its place, and with its headers."""
    headers = [JSON]
    if error.status == 429 and not find(original.headers, b"retry-after"):
        headers.append((b"retry-after", _WAIT_SECONDS))  # or Codex CLI stops and hides the cause
    return Response(error.status, original.headers, error.openai_body()).with_headers(headers)
