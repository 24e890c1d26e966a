"""Shaping a request for the backend that will get it, as Claude Code itself would have.

The client answers a 400 about a feature by dropping that feature for every tier. Each edit is
a pure function of request and config, because prompt caches need the same bytes every turn.
"""

from msgspec import Raw

from shunt_trio.config.resolved import Backend
from shunt_trio.config.routers import public_id
from shunt_trio.config.schema import CatalogEntry
from shunt_trio.wire.edits import rewrite_blocks, system_messages_as_reminders
from shunt_trio.wire.headers import Headers, with_beta, without_betas
from shunt_trio.wire.message import GATEWAY_SIGNATURE, THINKING, Block, string
from shunt_trio.wire.rawjson import ABSENT, edit, elements, encode, updated, view
from shunt_trio.wire.request import Request, effort_in

MIN_THINKING_BUDGET = 1024
EFFORTS = ("low", "medium", "high", "xhigh", "max")

BINDING_BETA = b"thinking-binding-controls-2026-08-01"
_SAMPLING = ("temperature", "top_p", "top_k")

_Object = dict[str, Raw]


def fit(
    request: Request, headers: Headers, backend: Backend, *, is_ours: bool = False
) -> tuple[Request, Headers]:
    """For an upstream of kind `anthropic`. A request that `is_ours` was shaped by no client."""
    betas: list[bytes] = []
    is_shaped = not is_ours and backend.model == public_id(request.model)
    request = capped(_without_unreadable_thinking(request, backend), backend)
    if not backend.is_claude:
        request = _without_claude_features(request)
        betas.append(b"dangerous-tool-use-")
    if not is_shaped and not backend.takes_message_effort:
        request = _with_effort_on_top(request)
        betas.append(b"per-turn-control-")
    if not is_shaped and (entry := backend.catalog):
        had_effort = bool(_effort(request))
        request = _fit_effort(_fit_thinking(_fit_options(request, entry), entry), entry)
        if _levels(entry) == [] or (had_effort and not _effort(request)):
            betas.append(b"effort-")
        if not entry.fast:
            betas.append(b"fast-mode-")
        if not entry.system_messages:
            request = system_messages_as_reminders(request)
            betas.append(b"mid-conversation-")
        if entry.context_window and entry.context_window < 1_000_000:
            betas.append(b"context-1m-")
    if _member(request.raw("thinking"), "block_binding"):
        if backend.binds_thinking:
            headers = with_beta(headers, BINDING_BETA)
        elif not is_shaped:
            request = _with_member(request, "thinking", "block_binding", None)
    if backend.model != request.model:
        request = request.replace(model=backend.model)
    return request, without_betas(headers, tuple(betas)) if betas else headers


def capped(request: Request, backend: Backend) -> Request:
    """With `max_tokens`, and any thinking budget, within what the upstream and backend take."""
    # The client has already shaped the request for the id that it asked for.
    entry = (backend.model != public_id(request.model) and backend.catalog) or CatalogEntry()
    ceiling = min(filter(None, (backend.upstream.max_tokens, entry.max_output)), default=0)
    if not 0 < ceiling < (request.get("max_tokens", int) or 0):
        return request
    request = request.replace(max_tokens=ceiling)
    budget = view(_member(request.raw("thinking"), "budget_tokens"), int) or 0
    is_relayed = backend.upstream.kind == "anthropic"
    return _with_budget(request, ceiling - 1) if is_relayed and budget >= ceiling else request


def with_schema_as_prose(request: Request) -> Request:
    """For a judge whose backend has no structured output."""
    schema = _member(_member(request.raw("output_config"), "format"), "schema")
    if not schema:
        return request
    demand = f"Reply with one JSON object that matches this schema:\n{encode(schema).decode()}"
    return request.replace(system=f"{request.get('system', str)}\n\n{demand}", output_config=None)


def _member(value: Raw, name: str) -> Raw:
    return (view(value, _Object) or {}).get(name, ABSENT)


def _without_unreadable_thinking(request: Request, backend: Backend) -> Request:
    needs_signature = backend.is_claude

    def is_unreadable(block: Block) -> bool:
        seal = block.signature or block.data
        return seal.startswith(GATEWAY_SIGNATURE) if seal else needs_signature

    def rewrite(block: Block, original: Raw) -> Raw | None:
        return None if block.type in THINKING and is_unreadable(block) else original

    tainted = {
        at
        for at, message in enumerate(request.messages)
        if message.role == "assistant" and isinstance(message.content, list)
        for block in message.content
        if block.type in THINKING and is_unreadable(block)
    }
    return rewrite_blocks(request, tainted, rewrite)


def _without_claude_features(request: Request) -> Request:
    if request.raw("safeguards"):
        request = request.replace(safeguards=None)
    offered = elements(request.raw("tools"))
    tools = [
        _undeferred(tool)
        for tool in offered
        if not string(_member(tool, "type")).startswith("tool_search_tool")
    ]
    if tools == offered:
        return request
    return request.replace(tools=tools) if tools else request.replace(tools=None, tool_choice=None)


def _undeferred(value: Raw, *, is_tool: bool = True) -> Raw:
    fields = view(value, _Object)
    if not fields or b"defer_loading" not in bytes(value):
        return value
    changes: dict[str, object] = {"defer_loading": None}
    if is_tool and "default_config" in fields:
        changes["default_config"] = _undeferred(fields["default_config"], is_tool=False)
    if is_tool and (configs := view(fields.get("configs", ABSENT), _Object)):
        changes["configs"] = {name: _undeferred(c, is_tool=False) for name, c in configs.items()}
    return Raw(encode(updated(fields, changes)))


def _fit_options(request: Request, entry: CatalogEntry) -> Request:
    refused = [*(() if entry.sampling else _SAMPLING), *(() if entry.fast else ("speed",))]
    changes: dict[str, object] = {name: None for name in refused if name in request.fields}
    choice = request.raw("tool_choice")
    if not entry.forced_tools and string(_member(choice, "type")) in ("any", "tool"):
        changes["tool_choice"] = edit(choice, type="auto", name=None)
    return request.replace(**changes) if changes else request


def _with_effort_on_top(request: Request) -> Request:
    """For a backend that takes no effort on a system message. One that says no more goes."""
    places = [at for at, message in enumerate(request.messages) if message.output_config]
    if not places:
        return request
    messages: list[Raw | None] = list(originals := request.raw_messages())
    for at in places:
        has_content = bool(request.messages[at].content)
        messages[at] = edit(originals[at], output_config=None) if has_content else None
    request = _with_member(request, "output_config", "effort", request.effort or None)
    return request.replace(messages=[message for message in messages if message])


def _fit_thinking(request: Request, entry: CatalogEntry) -> Request:
    thinking = request.raw("thinking")
    match entry.thinking, string(_member(thinking, "type")):
        case _, "between_tools" if entry.thinking and not entry.between_tools:
            return _fit_thinking(request.replace(thinking=edit(thinking, type="adaptive")), entry)
        case "budget", "adaptive":
            max_tokens = request.get("max_tokens", int)  # a request to count tokens has none
            return _with_budget(request, max_tokens - 1 if max_tokens else MIN_THINKING_BUDGET)
        case "adaptive" | "always", "enabled":
            return request.replace(thinking=edit(thinking, type="adaptive", budget_tokens=None))
        case "always", "disabled":
            return _without_thinking(request)
    return request


def _with_budget(request: Request, budget: int) -> Request:
    if budget < MIN_THINKING_BUDGET:
        return _without_thinking(request)
    thinking = edit(request.raw("thinking"), type="enabled", budget_tokens=budget)
    return request.replace(thinking=thinking)


def _without_thinking(request: Request) -> Request:
    edits = elements(_member(request.raw("context_management"), "edits"))
    kept = [e for e in edits if not string(_member(e, "type")).startswith("clear_thinking_")]
    if kept != edits:
        request = _with_member(request, "context_management", "edits", kept or None)
    return request.replace(thinking=None)


def _levels(entry: CatalogEntry) -> list[str] | None:
    if entry.effort is None:
        return None
    return entry.effort.split() if isinstance(entry.effort, str) else list(entry.effort)


def _effort(request: Request) -> str:
    return effort_in(request.raw("output_config"))


def _fit_effort(request: Request, entry: CatalogEntry) -> Request:
    wanted, levels = _effort(request), _levels(entry)
    if not wanted or levels is None or wanted in levels:
        return request
    lower = EFFORTS[: EFFORTS.index(wanted)] if wanted in EFFORTS else ()
    nearest = next((level for level in reversed(lower) if level in levels), None)
    return _with_member(request, "output_config", "effort", nearest)


def _with_member(request: Request, field: str, name: str, value: object) -> Request:
    """Set or remove a member of an object, and remove the object if that empties it."""
    return request.replace(
        **{field: updated(request.get(field, _Object) or {}, {name: value}) or None}
    )
