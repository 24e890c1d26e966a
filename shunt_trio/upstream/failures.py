"""The classifier: what an upstream's refusal, or a lost connection, means.

This is the only module that reads a status or an error's text in order to decide something. It
turns each into a `Failure`, which says what kind of failure it is, what it concerns, when to try
again, and what to tell the client. `attempts` decides from that what to try next.

Providers do not agree on statuses. So the first step is to find the status that an error *stands
for*: an empty balance is 402 whether it came as 400, 403, 429 or 500, or inside a 200.
"""

import re
import time
from enum import Enum, StrEnum, auto

import httpx
from msgspec import Struct
from msgspec.structs import replace

from shunt_trio.config.resolved import Backend
from shunt_trio.config.secrets import Secret
from shunt_trio.net.client import Cut, Oversized, TooSlow
from shunt_trio.upstream.error_body import MAX_MESSAGE_CHARS, ErrorBody
from shunt_trio.wire.headers import JSON, UNIFIED, Headers, find, retry_delay
from shunt_trio.wire.message import Message
from shunt_trio.wire.needs import Need, media_in
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import ERROR_TYPES, TOO_LONG, ApiError, OverBudget, Response

SHORT_LIMIT_SECONDS = 60  # a client waits out a rate limit that is no longer than this
UNSTATED_QUOTA_SECONDS = 600  # the wait for a quota that does not say when it resets


class Kind(StrEnum):
    """What went wrong."""

    INVALID = auto()  # the request is at fault, wherever it is sent
    TOO_LONG = auto()  # the prompt does not fit the model's window
    FLAGGED = auto()  # moderation or a firewall objects to this prompt
    NOT_FOUND = auto()  # the upstream has no such path
    UNAVAILABLE = auto()  # the upstream does not offer this model to this caller
    UNAUTHORIZED = auto()  # the key or login is missing, wrong or revoked
    FORBIDDEN = auto()  # the key or login is known, and may not do this
    NO_CREDIT = auto()
    QUOTA = auto()  # a limit that lasts for longer than a client waits
    RATE_LIMIT = auto()  # a limit that passes within a minute, or that the client can get around
    SERVER_ERROR = auto()
    TIMEOUT = auto()  # no response headers came in time, or the upstream says that it gave up
    NO_CONNECTION = auto()  # so nothing was sent
    DISCONNECTED = auto()  # the connection broke before any response
    OVER_BUDGET = auto()  # the gateway's own refusal
    # In these three the model has answered, so the attempt is paid for.
    CUT = auto()
    OVERSIZED = auto()
    GARBLED = auto()


class Concern(Enum):
    """How far a failure reaches: which other requests are likely to fail in the same way."""

    REQUEST = auto()
    CONVERSATION = auto()  # its later turns will have the same history
    ACCOUNT = auto()  # this key or login, on this model
    BACKEND = auto()  # this model at this upstream, whichever account asks
    CREDENTIAL = auto()  # this key or login, on every model


class Gzip(Enum):
    """Whether a request was gzipped, and what is known of its upstream and gzip."""

    NOT_USED = auto()
    ON_TRIAL = auto()  # the upstream has not yet accepted a gzipped request
    ACCEPTED_BEFORE = auto()


_PASSING = {Kind.RATE_LIMIT, Kind.SERVER_ERROR, Kind.TIMEOUT}
_UNREACHED = {Kind.NO_CONNECTION, Kind.DISCONNECTED}
_PAID_FOR = {Kind.CUT, Kind.OVERSIZED, Kind.GARBLED}
_LASTING = {Kind.UNAVAILABLE, Kind.FORBIDDEN, Kind.NO_CREDIT, Kind.QUOTA, Kind.UNAUTHORIZED}


class Failure(Struct, frozen=True):
    """Why an attempt gave no answer."""

    kind: Kind
    concern: Concern
    status: int  # the one that it stands for, which `response` may not have
    response: Response  # for the client, should nothing better be found
    message: str  # It may quote the prompt, so it must not reach the log or the disk.
    code: str = ""  # the provider's own name for it, such as `overloaded_error`
    retry_in: float | None = None  # seconds, if the upstream has said when it will be back
    media: frozenset[Need] = frozenset()  # those of the history that the error seems to be about
    cause: str = ""  # why there was no response, in the gateway's words, which are safe to log
    refused_token: Secret | None = None  # of a ChatGPT login, which a refresh could replace
    may_be_about_gzip: bool = False  # The same request may well succeed uncompressed.

    @property
    def may_pass(self) -> bool:
        """Whether the same request may well succeed if it is sent again shortly."""
        return self.kind in _PASSING or self.is_unreached or self.is_paid_for

    @property
    def will_last(self) -> bool:
        """Whether other requests will be refused in the same way for some time."""
        return self.kind in _LASTING

    @property
    def is_unreached(self) -> bool:
        """Whether there was no response at all."""
        return self.kind in _UNREACHED

    @property
    def is_paid_for(self) -> bool:
        """Whether the model had answered, so that to ask again would be to pay twice."""
        return self.kind in _PAID_FOR

    @property
    def is_unsupported(self) -> bool:
        """Whether the upstream seems not to have the endpoint at all."""
        return self.status in (404, 501)

    @property
    def rank(self) -> int:
        """The failure's priority for the client. Of several, the lowest is the one to report."""
        return 4 if self.is_unreached else _RANKS.get(self.status, 3)


_RANKS = {429: 0, 402: 0, 401: 1, 403: 1, 404: 2}


# Failures that the gateway words itself.


def _own(kind: Kind, concern: Concern, error: ApiError, cause: str = "") -> Failure:
    """Return a failure that the gateway has found by itself, and that `error` describes."""
    response = Response(error.status, [JSON], error.body(), error)
    return Failure(kind, concern, error.status, response, error.message, error.type, cause=cause)


def of_connection(error: httpx.TransportError | TooSlow, backend: Backend) -> Failure:
    """Return the failure of a call that got no response headers."""
    if isinstance(error, TooSlow):
        return _own(Kind.TIMEOUT, Concern.REQUEST, ApiError(504, f"{backend} {error}"), str(error))
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
        kind, cause = Kind.NO_CONNECTION, f"no connection: {error}"
    else:  # The error's own text may quote the answer.
        kind = Kind.DISCONNECTED
        cause = f"the connection broke before an answer ({type(error).__name__})"
    return _own(kind, Concern.ACCOUNT, ApiError(502, f"{backend}: {cause}"), cause)


def of_credential(status: int, cause: str, backend: Backend) -> Failure:
    """Return the failure of a call that was not made, because its key or token is missing."""
    error = ApiError(status, f"{backend}: {cause}")
    kind = Kind.UNAUTHORIZED if status == 401 else Kind.SERVER_ERROR
    return _own(kind, Concern.CREDENTIAL, error, cause)


def of_budget(why: str) -> Failure:
    """Return the failure of a call that was not made, because a budget is used up."""
    failure = _own(Kind.OVER_BUDGET, Concern.REQUEST, OverBudget(why))
    return replace(failure, response=failure.response.with_headers([(b"x-should-retry", b"false")]))


def of_cut(cut: Cut, backend: Backend) -> Failure:
    """Return the failure of an answer that did not reach its end."""
    kind = Kind.OVERSIZED if isinstance(cut, Oversized) else Kind.CUT
    return _own(kind, Concern.REQUEST, ApiError(502, f"{backend}: {cut}"))


def of_broken_stream(error: bytes) -> Failure:
    """Return the failure of a cut or garbled stream, which the gateway ended with `error`."""
    return _own(Kind.SERVER_ERROR, Concern.ACCOUNT, ApiError(502, error_message(error)))


def of_broken_answer(error: bytes, *, is_garbled: bool = False) -> Failure:
    """Return the failure of an answer that began, and that the gateway ended with `error`."""
    if TOO_LONG.encode() in error:
        kind, concern, status = Kind.TOO_LONG, Concern.CONVERSATION, 400
    else:
        kind, concern, status = Kind.GARBLED if is_garbled else Kind.CUT, Concern.REQUEST, 502
    return Failure(kind, concern, status, Response(status, [JSON], error), error_message(error))


# Failures that an upstream has worded.


def of_refusal(
    refusal: Response, backend: Backend, request: Request, *, is_verbatim: bool = False
) -> Failure:
    """Return the failure that a response with an error status stands for.

    The client gets an error in Anthropic's shape as it came, and any other in that shape. One that
    `is_verbatim` is never reworded, since the client speaks the upstream's own protocol.
    """
    body = refusal.body
    meant = meant_status(refusal.status, body)
    is_obscure = _hidden_cause(ErrorBody(body)) or (not backend.is_claude and overflow(body))
    if is_verbatim:
        response = refusal
    elif backend.kind == "anthropic" and not is_obscure:
        response = replace(refusal, status=429) if meant == 429 else refusal
    else:
        error = translate_error(refusal.status, body)
        retry_after = [pair for pair in refusal.headers if pair[0] == b"retry-after"]
        response = Response(error.status, [JSON, *retry_after], error.body(), error)
    return _classify(Response(meant, refusal.headers, body), response, backend, request)


# What a server says that has read a gzipped body as if it were plain, or could not inflate it.
_UNREADABLE_WORDS = re.compile(
    r"gzip|content.encoding|decompress|(invalid|not valid|malformed) (json|utf-?8)"
    r"|parse the json body",
    re.IGNORECASE,
)


def may_be_about_gzip(refusal: Response, gzip: Gzip) -> bool:
    """Return whether a refusal may have been caused by the request being gzipped."""
    if gzip is Gzip.NOT_USED or refusal.status not in (400, 411, 415):
        return False
    if gzip is Gzip.ON_TRIAL or refusal.status != 400:
        return True
    said = ErrorBody(refusal.body)
    is_providers_own = isinstance(said.at(("error", "message")), str)
    return not is_providers_own or bool(_UNREADABLE_WORDS.search(said.message))


def of_hidden_error(
    body: bytes, backend: Backend, request: Request, *, is_translated: bool = False
) -> Failure:
    """Return the failure that an error inside a 200 stands for."""
    said, meant = ErrorBody(body), meant_status(None, body)
    as_meant = response = Response(meant, [JSON], body)
    if is_translated or _hidden_cause(said) or not said.has_error_member:
        response = Response.error(translate_error(meant, body))
    return _classify(as_meant, response, backend, request)


_LOST_SOCKET_CODES = {"previous_response_not_found", "websocket_connection_limit_reached"}


def needs_new_socket(error: bytes, refusal: Response | None, *, is_continued: bool) -> bool:
    """Return whether a WebSocket's `error` calls for sending the whole request on a new one.

    That is so if the server may have lost its state, or the socket has become too old.

    Servers have more than one way to say that they cannot continue. If the fault is the request's
    own, sending it whole costs nothing and brings the same refusal.
    """
    may_be_stale = is_continued and refusal is not None and refusal.status in (400, 404)
    return may_be_stale or bool(_LOST_SOCKET_CODES.intersection(ErrorBody(error).codes))


def _classify(
    refusal: Response, for_client: Response, backend: Backend, request: Request
) -> Failure:
    """Return the `Failure` for an upstream's error.

    `refusal` is the upstream's response, with the status that it stands for. `for_client` is what
    the client gets if nothing better is found.
    """
    status, said = refusal.status, ErrorBody(refusal.body)
    message, retry_in = error_message(refusal.body), retry_delay(refusal.headers)
    media: frozenset[Need] = frozenset()
    if for_client.status in (400, 413) and overflow(for_client.body):
        kind, concern = Kind.TOO_LONG, Concern.CONVERSATION
    elif status == 429:
        kind, concern, retry_in = _limit(said, refusal.headers, is_fast=_is_fast(request, backend))
    else:
        kind, concern = _kind_of(status, said, backend)
        media = _media_refused(status, message, request.messages)
    if media:  # The model is there for any other history.
        kind = Kind.NOT_FOUND if kind is Kind.UNAVAILABLE else kind
        concern = Concern.CONVERSATION
    code = next((code for code in said.codes if _is_code(code) and code != "error"), "")
    return Failure(kind, concern, status, for_client, message, code, retry_in, media)


def _kind_of(status: int, said: ErrorBody, backend: Backend) -> tuple[Kind, Concern]:
    """Return the kind and the reach of an error whose status is not 429."""
    words = _own_words(said)
    if status >= 500:
        return Kind.SERVER_ERROR, Concern.ACCOUNT
    if status == 401:
        return Kind.UNAUTHORIZED, Concern.CREDENTIAL
    if status == 408:
        return Kind.TIMEOUT, Concern.REQUEST
    if status == 402:
        return Kind.NO_CREDIT, Concern.CREDENTIAL
    if status == 403 and _is_flagged(said):
        return Kind.FLAGGED, Concern.REQUEST
    if status in (400, 403) and "data retention" in words.lower():
        return Kind.UNAVAILABLE, Concern.BACKEND
    if status in (403, 404) and backend.model and backend.model in words:
        return Kind.UNAVAILABLE, Concern.BACKEND
    if status == 403:
        # The keys of one pool are taken to have the same permissions. Logins are different people.
        is_pool_of_keys = backend.upstream.is_pool and not backend.upstream.logins
        return Kind.FORBIDDEN, Concern.BACKEND if is_pool_of_keys else Concern.CREDENTIAL
    return Kind.NOT_FOUND if status == 404 else Kind.INVALID, Concern.REQUEST


_FLAGGED_WORDS = re.compile(
    r"flagged|moderation|guardrail|content.(filter|policy|violat|safety)|safety.check"
    r"|usage (guidelines|polic)|prompt.injection|request (was )?blocked",
    re.IGNORECASE,
)


def _is_flagged(said: ErrorBody) -> bool:
    """Return whether a 403 objects to the prompt's content, as moderation or a firewall does."""
    quotes_the_prompt = said.at(("error", "metadata", "flagged_input")) is not None
    words = " ".join([_own_words(said), *said.codes])
    return quotes_the_prompt or said.is_web_page or bool(_FLAGGED_WORDS.search(words))


_SUBSCRIPTION_WINDOWS = (b"five_hour", b"seven_day")  # One model's window has a longer name.
_SUBSCRIPTION_WIDE = (*_SUBSCRIPTION_WINDOWS, b"overage")
_PLAN_LIMITS = {"subscription_sharing_usage_limit_exceeded", "usage_limit_reached"}
_QUOTA_WORDS = re.compile(r"usage limit|per.day|daily (limit|quota)|weekly.*limit", re.IGNORECASE)


def _is_fast(request: Request, backend: Backend) -> bool:
    """Return whether the request asks for fast mode, on a backend that may have it."""
    has_fast_mode = backend.is_claude and (backend.catalog is None or backend.catalog.fast)
    return bool(has_fast_mode) and request.get("speed", str) == "fast"


def _limit(
    said: ErrorBody, headers: Headers, *, is_fast: bool
) -> tuple[Kind, Concern, float | None]:
    """Return the kind and the reach of a 429, and the seconds until its limit is lifted.

    Fast mode and a long context have limits of their own, and the model is there for any other
    request. A client that is told so goes on at the standard speed, or compacts.
    """
    retry_in = retry_delay(headers)
    has_rejected = not find(headers, UNIFIED + b"status").startswith(b"allowed")
    claim = find(headers, UNIFIED + b"representative-claim") if has_rejected else b""
    if "required for long context" in _own_words(said):
        return Kind.RATE_LIMIT, Concern.CONVERSATION, retry_in
    if is_fast and not claim.startswith(_SUBSCRIPTION_WINDOWS):
        return Kind.RATE_LIMIT, Concern.REQUEST, retry_in
    is_plans = bool(_PLAN_LIMITS.intersection(said.codes))
    if retry_in is None and (is_plans or _QUOTA_WORDS.search(_own_words(said))):
        retry_in = _resets_in(said)
    concern = Concern.CREDENTIAL if is_plans or claim in _SUBSCRIPTION_WIDE else Concern.ACCOUNT
    is_long = retry_in is not None and retry_in > SHORT_LIMIT_SECONDS
    return Kind.QUOTA if is_long else Kind.RATE_LIMIT, concern, retry_in


def _resets_in(said: ErrorBody) -> float:
    """Return the seconds until a quota resets, going by its error's body."""
    seconds, moment = said.detail("resets_in_seconds"), said.detail("resets_at")
    if isinstance(seconds, int | float) and 0 < seconds < 1e10:
        return seconds
    if isinstance(moment, int | float) and time.time() < moment < 1e10:
        return moment - time.time()
    return UNSTATED_QUOTA_SECONDS


_ONLY_TEXT = r"multi-?modal|content\S* (must be a string|is invalid)|invalid (message|content) "
_MEDIA_WORDS = {
    Need.IMAGE: re.compile(rf"image|\bvision|{_ONLY_TEXT}", re.IGNORECASE),
    Need.DOCUMENT: re.compile(
        rf"\bdocuments?\b|pdf|\bfiles?\b|_file|file_(data|url)|{_ONLY_TEXT}", re.IGNORECASE
    ),
}


def _media_refused(status: int, message: str, messages: list[Message]) -> frozenset[Need]:
    """Return the kinds of media in `messages` that an error seems to be about."""
    if status not in (400, 404, 415, 422, 500):
        return frozenset()
    named = {need for need, words in _MEDIA_WORDS.items() if words.search(message)}
    if Need.DOCUMENT in named:
        named.add(Need.LINKED_DOCUMENT)
    return frozenset(named and named & media_in(messages))


# The status that an error stands for.

_STATUSES = {type: status for status, type in reversed(ERROR_TYPES.items())} | {
    "overloaded_error": 529,
    "timeout_error": 504,
    "api_error": 500,
    "server_error": 500,
    "rate_limit_exceeded": 429,
    "usage_limit_reached": 429,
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
# Google and xAI refuse a key with a 400.
_BAD_KEY_WORDS = re.compile("API key not valid|pass a valid API key|Incorrect API key")
# Anthropic may refuse a revoked login with a 403, on which Claude Code renews it as on a 401.
_REVOKED_WORDS = re.compile("OAuth (access )?token has been revoked")
_MINIMAX_CODES = {1002: 429, 1039: 429, 1004: 401, 2049: 401, 1008: 402, 2056: 429, 2013: 400}
_ALIASES = {422: 400, 498: 429}  # a request that does not validate; Groq's full flex tier
_is_code = re.compile(r"[\w.-]{1,64}", re.ASCII).fullmatch

# A ChatGPT plan's codes -> the status that each stands for, and what the user can do
_PLAN_CODES = {
    f"subscription_sharing_{code}": row
    for code, row in {
        "usage_limit_exceeded": (429, "Manage usage at https://chatgpt.com/settings/usage"),
        "usage_unavailable": (503, ""),
        "user_unavailable": (503, ""),
        "invalid_user": (401, ""),
        "user_not_eligible": (403, "Sign in with another account, or use an API key"),
        "route_not_supported": (403, "Check the upstream's `base_url`"),
        "unsupported_capability": (400, "Use another model, or an API key"),
    }.items()
}


def meant_status(status: int | None, body: bytes) -> int:
    """Return the status that Anthropic would have given for an error, such as 402 for no credit.

    `status` is the one that came, or None for an error inside a 200.
    """
    said = ErrorBody(body)
    words, codes, plan_code = _own_words(said), said.codes, _plan_code(said)
    if plan_code:
        return _PLAN_CODES[plan_code][0]
    is_spent = _SPENT_CODES.intersection(codes) or _SPENT_WORDS.search(words)
    if is_spent and status in (None, 400, 403, 429, 500):
        return 402
    if status in (None, 400) and _BAD_KEY_WORDS.search(words):
        return 401
    if status == 403 and _REVOKED_WORDS.search(words):
        return 401
    if status == 413 and "rate_limit_exceeded" in codes:
        return 429
    if status:
        return _ALIASES.get(status, status)
    stated = _stated_status(said)
    return 400 if stated != 429 and overflow(body) else stated or 502


def _stated_status(said: ErrorBody) -> int | None:
    """Return the status that an error's own codes name, if they name one."""
    for code in said.codes:
        status = int(code[:9]) if code.isdecimal() else _STATUSES.get(code, 0)
        if 400 <= status < 600:
            return _ALIASES.get(status, status)
    minimax = said.at(("base_resp", "status_code"))
    return _MINIMAX_CODES.get(minimax) if type(minimax) is int else None


def _plan_code(said: ErrorBody) -> str | None:
    """Return the body's first error code that is one of a ChatGPT plan's, or None."""
    return next((code for code in said.codes if code in _PLAN_CODES), None)


def _own_words(said: ErrorBody) -> str:
    """Return the provider's message and cause, without anything that it quotes of the model."""
    return f"{said.message} {said.cause}"


# Other providers' errors, put as Anthropic would put them.

_OWN_TYPE = {400, 401, 402, 403, 413, 429, 501, 529}
_SERVER_FAULTS = {500, 502, 503, 504}


def translate_error(status: int, body: bytes) -> ApiError:
    """Return another provider's error with a status and wording that Claude Code understands."""
    # On a 413 the client would compact, which cures no rate limit.
    is_misleading = status == 413 or _plan_code(ErrorBody(body))
    status = meant_status(status, body) if is_misleading else _ALIASES.get(status, status)
    # A limit on tokens per minute can sound like an overflow, but compacting would not cure it.
    too_long = None if status == 429 else overflow(body)
    if too_long:
        return too_long
    message = error_message(body) or f"the upstream answered with status {status}"
    if status in _OWN_TYPE:
        return ApiError(status, message, ERROR_TYPES[status])
    return ApiError(status if status in _SERVER_FAULTS else 502, message, "api_error")


def reworded_event(body: bytes) -> ApiError | None:
    """Return the error to send in place of an `error` event that the client would misread.

    Returns None if the event can be passed on as it is.
    """
    if overflow(body) or _hidden_cause(ErrorBody(body)):
        return translate_error(meant_status(None, body), body)
    return None


def error_message(body: bytes) -> str:
    """Return an error's message, followed by its cause if the message does not give that."""
    said = ErrorBody(body)
    message, cause = said.message, _hidden_cause(said)
    return f"{message}: {cause}"[:MAX_MESSAGE_CHARS] if cause not in message else message


def _hidden_cause(said: ErrorBody) -> str:
    """Return the reason for an error, where a client that shows only the message would miss it."""
    plan_code = _plan_code(said)
    if plan_code is None:
        return said.cause or said.failed_generation
    parameter, remedy = said.detail("param"), _PLAN_CODES[plan_code][1]
    cause = f"{plan_code} in {parameter}" if isinstance(parameter, str) else plan_code
    return f"{cause}. {remedy}" if remedy else cause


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


def overflow(body: bytes) -> ApiError | None:
    """Return the error that makes Claude Code compact, if `body` says that the prompt is too long.

    Returns None for any other error.
    """
    said = ErrorBody(body)
    if said.message.startswith(TOO_LONG):
        return ApiError(400, error_message(body))
    words = _own_words(said).lower()
    is_said = any(all(phrase in words for phrase in row) for row in _OVERFLOW_PHRASES)
    is_coded = _OVERFLOW_CODES.intersection(said.codes)
    return _too_long(words) if is_coded or (is_said and not _RATE_WORDS.search(words)) else None


def _too_long(message: str) -> ApiError:
    """Return anthropic's wording of an overflow, with the token counts that `message` gives."""
    message = _DIGIT_SEPARATOR.sub("", message)
    counts = [count for count in map(int, _NUMBER.findall(message)) if count >= 1000] or [0]
    stated = _STATED_MAXIMUM.search(message)
    asked, maximum = max(counts), int(stated[1]) if stated else min(counts)
    figures = f": {asked} tokens > {maximum} maximum" if asked > maximum else ""
    return ApiError(400, TOO_LONG + figures)
