"""Other providers' errors, put as Anthropic would put them."""

import re
from typing import Any

from shunt_trio.wire.rawjson import encode, view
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
# The account has no money left. Anthropic says so with a 400, xAI with a 403, most others with a
# 429, and MiniMax with a 500.
_SPENT_CODES = {"insufficient_quota", "billing_hard_limit_reached", "exceeded_current_quota_error"}
_SPENT_WORDS = re.compile(
    "credit balance is too low|reached your specified .*usage limits|insufficient.balance"
    "|used all available credits|余额不足",
    re.IGNORECASE,
)
_BAD_KEY_WORDS = re.compile(
    "API key not valid|pass a valid API key|Incorrect API key"
)  # with a 400
_MINIMAX_CODES = {1002: 429, 1039: 429, 1004: 401, 2049: 401, 1008: 402, 2056: 429, 2013: 400}
_ALIASES = {422: 400, 498: 429}  # a request that does not validate; Groq's full flex tier

_ERROR_PATHS = (("error",), ("response", "error"), ())
_MESSAGE_PATHS = (
    *((*path, "message") for path in _ERROR_PATHS),
    ("detail",),
    ("error",),
    ("base_resp", "status_msg"),
    ("x_groq", "error"),
    ("msg",),
)
# Where an error keeps its cause, if its message says only that there was one.
_CAUSE_PATHS = (
    ("error", "metadata", "raw"),
    ("error", "metadata", "reasons"),
    ("metadata", "raw"),
    ("error", "innererror"),
    ("error", "inner_error"),
    ("error", "failed_generation"),
)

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
    ("context size", "exceeded"),
    ("configured context size",),
    ("context_window_exceeded",),
    ("exceed", "context length"),
    ("greater than the context length",),
    ("longer than the maximum model length",),
    ("exceeded model token limit",),
    ("input tokens exceed",),
    ("input is too long",),
    ("prompt too long",),
    ("prompt exceeds max length",),
    ("prompt 超长",),
    ("range of input length should be",),
    ("reduce the length of the messages",),
    ("`inputs` tokens + `max_new_tokens`",),
)
_OVERFLOW_CODES = {"context_length_exceeded", "exceed_context_size_error", "1261"}
_RATE_WORDS = re.compile("per min|rate.limit|tpm")
_NUMBER = re.compile(r"(?<![\w\[-])\d{1,8}\b")  # and not a code or a part of an id
_STATED_MAXIMUM = re.compile(r"maximum context length is (\d+)")
_DIGIT_SEPARATOR = re.compile(r"(?<=\d)[,_](?=\d{3})")


def meant_status(status: int | None, body: bytes) -> int:
    """The status that an error stands for. `status` is None for one that came inside a 200."""
    document, message = _document(body), error_message(body)
    names = _codes(document)
    if status in (None, 400, 403, 429, 500) and (
        _SPENT_CODES.intersection(names) or _SPENT_WORDS.search(message)
    ):
        return 402
    if status in (None, 400) and _BAD_KEY_WORDS.search(message):
        return 401
    if status == 413 and "rate_limit_exceeded" in names:
        return 429
    if status:
        return _ALIASES.get(status, status)
    codes = (_STATUSES.get(code, 0) if not code.isdecimal() else int(code[:9]) for code in names)
    stated = next((_ALIASES.get(code, code) for code in codes if 400 <= code < 600), None)
    minimax = member_at(document, ("base_resp", "status_code"))
    stated = stated or (_MINIMAX_CODES.get(minimax) if type(minimax) is int else None)
    return 400 if stated != 429 and overflow(body) else stated or 502


def translate_error(status: int, body: bytes) -> ApiError:
    # On a 413 the client would compact, which cures no rate limit.
    status = meant_status(status, body) if status == 413 else _ALIASES.get(status, status)
    if status not in _NEVER_OVERFLOW and (too_long := overflow(body)):
        return too_long
    message = error_message(body) or f"the upstream answered with status {status}"
    if status in _OWN_TYPE:
        return ApiError(status, message, ERROR_TYPES[status])
    return ApiError(status if status in _SERVER_FAULTS else 502, message, "api_error")


def _own_message(body: bytes) -> str:
    document = _document(body)
    found = filter(None, (_text_at(document, path) for path in _MESSAGE_PATHS))
    return next(found, body[:_MAX_MESSAGE].decode(errors="replace").strip())


def error_message(body: bytes) -> str:
    message, cause = _own_message(body), hidden_cause(body)
    return f"{message}: {cause}"[:_MAX_MESSAGE] if cause and cause not in message else message


def hidden_cause(body: bytes) -> str:
    """The reason for an error, where a client that shows only the message would miss it."""
    document = _document(body)
    cause = next(filter(None, (member_at(document, path) for path in _CAUSE_PATHS)), "")
    inner = cause.encode() if isinstance(cause, str) else encode(cause)
    # The cause is often another provider's whole error.
    words = _own_message(inner) if inner else ""
    provider = _text_at(document, ("error", "metadata", "provider_name"))
    return f"{words} ({provider})" if words and provider else words


def overflow(body: bytes) -> ApiError | None:
    """The error that makes Claude Code compact, if `body` says that the prompt did not fit."""
    message = error_message(body)
    if message.startswith(TOO_LONG):
        return ApiError(400, message)
    lowered = message.lower()
    is_said = any(all(phrase in lowered for phrase in row) for row in _OVERFLOW_PHRASES)
    is_coded = _OVERFLOW_CODES.intersection(_codes(_document(body)))
    return _too_long(lowered) if is_coded or (is_said and not _RATE_WORDS.search(lowered)) else None


def _codes(document: Any) -> list[str]:
    said = [member_at(document, (*path, key)) for path in _ERROR_PATHS for key in ("code", "type")]
    return [str(code) for code in said if isinstance(code, str | int)]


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
