"""Whole HTTP responses, and errors in the shapes that clients expect."""

from typing import Self

import msgspec
from msgspec import Struct

from shunt_trio.wire import headers as http
from shunt_trio.wire import sse

# Claude Code compacts the conversation when an error holds these words.
TOO_LONG = "prompt is too long"

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    408: "timeout_error",
    413: "request_too_large",
    415: "invalid_request_error",
    426: "invalid_request_error",
    429: "rate_limit_error",
    501: "not_supported",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class ApiError(Exception):
    """An error for the client. Its type follows from its status unless one is given."""

    def __init__(
        self, status: int, message: str, type: str | None = None, *, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code  # for a client that acts on it
        self.type = type or ERROR_TYPES.get(status, "api_error")

    def body(self) -> bytes:
        """Return the error as the JSON body that Anthropic's API would send."""
        error: dict[str, object] = {"type": self.type, "message": self.message}
        if self.code:
            error["details"] = {"error_code": self.code}
        return msgspec.json.encode({"type": "error", "error": error})

    def frame(self) -> bytes:
        """Return the error as an `error` event, for a stream that has already begun."""
        return sse.frame("error", self.body())

    def openai_body(self) -> bytes:
        """Return the error as the JSON body that OpenAI's API would send."""
        error = {"message": self.message, "type": self.type, "code": self.code}
        return msgspec.json.encode({"error": error})


class OverBudget(ApiError):
    """The gateway's refusal to spend more. Each protocol has a status that stops its clients."""

    def __init__(self, message: str) -> None:
        super().__init__(402, message)


def broken_stream(message: str, *, after_content: bool) -> ApiError:
    """Return the error with which to end a stream that broke off.

    Before any content its type is `overloaded_error`, which makes Claude Code simply stream again.
    """
    return ApiError(502, message, "api_error" if after_content else "overloaded_error")


class Response(Struct, frozen=True):
    """An HTTP response whose whole body is in memory."""

    status: int
    headers: http.Headers
    body: bytes
    own_error: ApiError | None = None  # what `body` says, if the gateway wrote it

    @classmethod
    def json(cls, value: object) -> Self:
        """Return a 200 response whose body is `value` as JSON."""
        return cls(200, [http.JSON], msgspec.json.encode(value))

    @classmethod
    def error(cls, error: ApiError) -> Self:
        """Return the response that reports `error` to the client, in Anthropic's shape."""
        retry = [(b"retry-after", b"1")] if error.status == 503 else []
        return cls(error.status, [http.JSON, *retry], error.body(), error)

    def with_headers(self, headers: http.Headers) -> Self:
        """Return a copy with `headers` added. They replace any headers of the same names."""
        names = dict(headers)
        kept = [pair for pair in self.headers if pair[0] not in names]
        return type(self)(self.status, kept + headers, self.body, self.own_error)
