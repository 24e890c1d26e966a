"""Other providers' errors, put as Anthropic would put them."""

import re
from typing import Any

from shunt_trio.wire.rawjson import view
from shunt_trio.wire.response import ERROR_TYPES, TOO_LONG, ApiError

_MAX_MESSAGE = 4000

_OWN_TYPE = {400, 401, 402, 403, 413, 429, 501, 529}
_SERVER_FAULTS = {500, 502, 503, 504}
# A limit on tokens per minute can sound like an overflow, but compacting would not cure it.
_NEVER_OVERFLOW = {429}

_STATUSES = {type: status for status, type in reversed(ERROR_TYPES.items())} | {
    "overloaded_error": 529,
    "timeout_error": 504,
    "api_error": 500,
    "server_error": 500,
    "rate_limit_exceeded": 429,
    "invalid_api_key": 401,
    "model_not_found": 404,
}
# The account has no money left. Anthropic says so with a 400, and OpenAI with a 429.
_SPENT_CODES = {"insufficient_quota", "billing_hard_limit_reached"}
_SPENT_WORDS = re.compile("credit balance is too low|reached your specified .*usage limits")

_ERROR_PATHS = (("error",), ("response", "error"), ())
_MESSAGE_PATHS = (*((*path, "message") for path in _ERROR_PATHS), ("detail",), ("error",))
_PROVIDERS_OWN_WORDS = ("error", "metadata", "raw")  # OpenRouter

# A message tells of an overflow if it has all the phrases of one row.
_OVERFLOW_PHRASES = (
    (TOO_LONG,),
    ("maximum context length",),
    ("maximum prompt length",),
    ("context window", "exceed"),
    ("exceeds the limit", "prompt"),
    ("exceeds the limit", "token count"),
    ("exceeds the maximum", "input token count"),
    ("exceeds the available context size",),
    ("context length exceeded",),
    ("context length is only",),
    ("longer than the model's context length",),
    ("exceeds the maximum allowed input length",),
)
_NUMBER = re.compile(r"\d+")
_STATED_MAXIMUM = re.compile(r"maximum context length is (\d+)")
_DIGIT_SEPARATOR = re.compile(r"(?<=\d)[,_](?=\d{3})")


def meant_status(status: int | None, body: bytes) -> int:
    """The status that an error stands for. `status` is None for one that came inside a 200."""
    document = _document(body)
    said = [member_at(document, (*path, key)) for path in _ERROR_PATHS for key in ("code", "type")]
    names = [name for name in said if isinstance(name, str)]
    if status in (None, 400, 403, 429) and (
        _SPENT_CODES.intersection(names) or _SPENT_WORDS.search(error_message(body))
    ):
        return 402
    if status == 413 and "rate_limit_exceeded" in names:
        return 429
    if status:
        return status
    codes = (code if isinstance(code, int) else _STATUSES.get(str(code), 0) for code in said)
    stated = next((code for code in codes if 400 <= code < 600), None)
    return 400 if stated != 429 and overflow(body) else stated or 502


def translate_error(status: int, body: bytes) -> ApiError:
    if status == 413:  # the client would compact, which cures no rate limit
        status = meant_status(status, body)
    if status not in _NEVER_OVERFLOW and (too_long := overflow(body)):
        return too_long
    message = error_message(body) or f"the upstream answered with status {status}"
    if status in _OWN_TYPE:
        return ApiError(status, message, ERROR_TYPES[status])
    return ApiError(status if status in _SERVER_FAULTS else 502, message, "api_error")


def error_message(body: bytes) -> str:
    document = _document(body)
    found = filter(None, (_text_at(document, path) for path in _MESSAGE_PATHS))
    return next(found, body[:_MAX_MESSAGE].decode(errors="replace").strip())


def overflow(body: bytes) -> ApiError | None:
    """The error that makes Claude Code compact, if `body` says that the prompt did not fit."""
    document = _document(body)
    for message in (error_message(body), _text_at(document, _PROVIDERS_OWN_WORDS)):
        if message.startswith(TOO_LONG):
            return ApiError(400, message)
        lowered = message.lower()
        if any(all(phrase in lowered for phrase in row) for row in _OVERFLOW_PHRASES):
            return _too_long(lowered)
    if any(
        _text_at(document, (*path, "code")) == "context_length_exceeded"
        or _text_at(document, (*path, "type")) == "exceed_context_size_error"
        for path in _ERROR_PATHS
    ):
        return _too_long(error_message(body))
    return None


def _too_long(message: str) -> ApiError:
    message = _DIGIT_SEPARATOR.sub("", message)
    counts = [count for count in map(int, _NUMBER.findall(message)) if count >= 1000] or [0]
    stated = _STATED_MAXIMUM.search(message)
    asked, maximum = max(counts), int(stated[1]) if stated else min(counts)
    figures = f": {asked} tokens > {maximum} maximum" if asked > maximum else ""
    return ApiError(400, TOO_LONG + figures)


def _document(body: bytes) -> Any:
    """Google wraps its error in an array."""
    return view(body, dict[str, Any]) or next(iter(view(body, list[Any]) or []), None)


def member_at(value: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _text_at(document: Any, path: tuple[str, ...]) -> str:
    value = member_at(document, path)
    return value[:_MAX_MESSAGE] if isinstance(value, str) else ""
