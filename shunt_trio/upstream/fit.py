"""Adapts a Messages request to the backend that will get it, as Claude Code itself would have.

If a backend refused a feature with a 400, the client would drop that feature for every tier. So
the gateway removes or converts it first. Each edit depends only on the request and the config,
because a prompt cache needs the same bytes on every turn.
Values that no edit touches keep their bytes and their order.

| The catalog says | Edit |
|---|---|
| `max_output` | `max_tokens` and the thinking budget are lowered to fit |
| `thinking` | Adaptive thinking becomes a budget, or the reverse; `between_tools` becomes either |
| `effort` | The nearest level is used, at most one step up, or none |
| `system_messages = false` | `role: "system"` messages become `<system-reminder>` text |
| `message_effort = false` | An effort on a system message becomes the request's |
| `forced_tools = false` | A forced `tool_choice` becomes `auto`, and a note in a translated turn |
| `sampling = false`, `fast = false` | `temperature`, `top_p` and `top_k`, or `speed`, are dropped |
| `context_window` under a million | The `context-1m` beta is dropped |

Whatever the catalog says, thinking that the backend could not verify is removed. A backend that is
not Claude gets no tool search and no `safeguards`.
"""

import logging
from collections.abc import Sequence
from functools import lru_cache

from msgspec import Raw

from shunt_trio.config.resolved import Backend
from shunt_trio.config.routers import public_id
from shunt_trio.config.schema import CatalogEntry
from shunt_trio.text import printable
from shunt_trio.upstream.history import HistoryFitter, for_claude
from shunt_trio.upstream.translate.names import ToolNames
from shunt_trio.upstream.translate.options import nearest_effort, thinking_type
from shunt_trio.upstream.translate.schemas import mended
from shunt_trio.wire.edits import system_messages_as_reminders, without_thinking_blocks
from shunt_trio.wire.headers import Headers, with_beta, without_betas
from shunt_trio.wire.message import DROP_BLOCK, THINKING, Block, Message, string
from shunt_trio.wire.needs import Need, without_spare_search
from shunt_trio.wire.rawjson import ABSENT, edit, elements, encode, raw, updated, view
from shunt_trio.wire.request import Request, effort_in

MIN_THINKING_BUDGET = 1024

BINDING_BETA = b"thinking-binding-controls-2026-08-01"
_SAMPLING = ("temperature", "top_p", "top_k")

_Object = dict[str, Raw]


def fit(
    request: Request, headers: Headers, backend: Backend, *, is_ours: bool = False
) -> tuple[Request, Headers]:
    """Return the request and headers, changed so that a backend which speaks Messages accepts them.

    Options that Claude Code chose for this very model are left alone. Set `is_ours` for a request
    that the gateway wrote, such as a judge's, so that its options are always fitted.
    """
    dropped_betas: list[bytes] = []
    is_shaped = not is_ours and _is_shaped(request, backend)
    if backend.is_claude:
        request = for_claude(capped(request, backend))
    else:
        request = _for_another_maker(capped(request, backend), backend)
        dropped_betas.append(b"dangerous-tool-use-")
    if not is_shaped and not backend.takes_message_effort:
        request = _with_effort_on_top(request)
        dropped_betas.append(b"per-turn-control-")
    if not is_shaped:
        entry = backend.catalog or CatalogEntry()
        request = _fit_options(request, backend, entry)
        had_effort = bool(_effort(request))
        request = _fit_thinking(request, entry)
        request = _fit_effort(request, backend)
        if backend.efforts == [] or (had_effort and not _effort(request)):
            dropped_betas.append(b"effort-")
        if not entry.fast:
            dropped_betas.append(b"fast-mode-")
        if not backend.takes_system_messages:
            request = system_messages_as_reminders(request)
            dropped_betas.append(b"mid-conversation-")
        if entry.context_window and entry.context_window < 1_000_000:
            dropped_betas.append(b"context-1m-")
    if request.is_translated and backend.binds_thinking:
        request = _with_loose_binding(request, backend)
    if _member(request.raw("thinking"), "block_binding"):
        if backend.binds_thinking and thinking_type(request) == "between_tools":
            # That type takes no `block_binding`, so the blocks that may not fit are dropped here.
            request = _with_member(request, "thinking", "block_binding", None)
            request = without_thinking_blocks(request)
        elif backend.binds_thinking:
            headers = with_beta(headers, BINDING_BETA)
        elif not is_shaped:
            request = _with_member(request, "thinking", "block_binding", None)
    if backend.model != request.model:
        request = request.replace(model=backend.model)
    return request, without_betas(headers, tuple(dropped_betas)) if dropped_betas else headers


def _is_shaped(request: Request, backend: Backend) -> bool:
    """Return whether the client has already chosen the request's options for this backend.

    Claude Code does so for the Claude model that it names, and knows no other models.
    """
    is_named = backend.is_claude and backend.model == public_id(request.model)
    return is_named and not request.is_translated


def _with_loose_binding(request: Request, backend: Backend) -> Request:
    """Have the API drop thinking that no longer fits the history, in place of refusing the turn.

    Agents of other protocols edit their own history, and do not recover from that refusal.
    """
    thinking = request.get("thinking", _Object)
    always_thinks = backend.catalog and backend.catalog.thinking == "always"
    if thinking is None and (always_thinks or request.found(_thinking_blocks)):
        thinking = {"type": raw("adaptive")}
    if thinking is None or string(thinking["type"]) == "disabled":
        return request
    return request.replace(thinking=thinking | {"block_binding": DROP_BLOCK})


def _thinking_blocks(messages: Sequence[Message]) -> list[Block]:
    """Return every thinking block in `messages`, redacted ones included."""
    return [block for message in messages for block in message.blocks if block.type in THINKING]


def capped(request: Request, backend: Backend) -> Request:
    """Return the request with `max_tokens` and any thinking budget cut to the backend's limit."""
    entry = (not _is_shaped(request, backend) and backend.catalog) or CatalogEntry()
    usual = None if backend.is_claude else backend.dialect.max_output
    ceiling = min(filter(None, (backend.upstream.max_tokens, entry.max_output or usual)), default=0)
    if not 0 < ceiling < (request.get("max_tokens", int) or 0):
        return request
    request = request.replace(max_tokens=ceiling)
    budget = view(_member(request.raw("thinking"), "budget_tokens"), int) or 0
    is_relayed = backend.upstream.kind == "anthropic"
    return _with_budget(request, ceiling - 1) if is_relayed and budget >= ceiling else request


def with_tools_it_has(request: Request, backend: Backend) -> Request:
    """Leave out a web search that `backend` lacks, if it is only offered beside other tools."""
    if Need.WEB_SEARCH not in backend.lacks:
        return request
    without = without_spare_search(request)
    if without is not request:
        _say_once(f"{printable(backend.id)} has no web search, so the model is not offered one")
    return without


@lru_cache(maxsize=256)
def _say_once(message: str) -> None:
    """Log a warning, unless the cache remembers that the same one was logged already."""
    logging.getLogger("shunt").warning("%s", message)


def with_schema_as_prose(request: Request) -> Request:
    """Move a request's output schema into its system prompt, as an instruction.

    This is for a judge whose backend has no structured output.
    """
    schema = _member(_member(request.raw("output_config"), "format"), "schema")
    if not schema:
        return request
    demand = f"Reply with one JSON object that matches this schema:\n{encode(schema).decode()}"
    return request.replace(system=f"{request.get('system', str)}\n\n{demand}", output_config=None)


def _member(value: Raw, name: str) -> Raw:
    """Return a member of an encoded JSON object, or `ABSENT`."""
    return (view(value, _Object) or {}).get(name, ABSENT)


def _for_another_maker(request: Request, backend: Backend) -> Request:
    """Adapt the history, tool names and tool schemas for a model that is not Claude."""
    names = ToolNames()

    def fitted(tool: Raw) -> Raw:
        schema, name = _member(tool, "input_schema"), string(_member(tool, "name"))
        new = mended(schema, backend.dialect.schemas)
        is_same = not schema or (new is schema and names[name] == name) or not name
        return _undeferred(tool if is_same else edit(tool, name=names[name], input_schema=new))

    request = HistoryFitter(backend, names).fitted(request, is_thinking=_may_think(request))
    if request.raw("safeguards"):
        request = request.replace(safeguards=None)
    forced = string(_member(request.raw("tool_choice"), "name"))
    if forced and names[forced] != forced:
        request = _with_member(request, "tool_choice", "name", names[forced])
    offered = elements(request.raw("tools"))
    tools = [
        fitted(tool)
        for tool in offered
        if not string(_member(tool, "type")).startswith("tool_search_tool")
    ]
    if tools == offered:
        return request
    return request.replace(tools=tools) if tools else request.replace(tools=None, tool_choice=None)


def _may_think(request: Request) -> bool:
    """Return whether a model that is not Claude may think. It does unless it is told not to."""
    return "thinking" not in request.fields or thinking_type(request) != "disabled"


def _undeferred(value: Raw, *, is_tool: bool = True) -> Raw:
    """Remove `defer_loading` from a tool, and from the configs inside a set of tools."""
    fields = view(value, _Object)
    if not fields or b"defer_loading" not in bytes(value):
        return value
    changes: dict[str, object] = {"defer_loading": None}
    if is_tool and "default_config" in fields:
        changes["default_config"] = _undeferred(fields["default_config"], is_tool=False)
    configs = view(fields.get("configs", ABSENT), _Object) if is_tool else None
    if configs:
        changes["configs"] = {name: _undeferred(c, is_tool=False) for name, c in configs.items()}
    return Raw(encode(updated(fields, changes)))


def _fit_options(request: Request, backend: Backend, entry: CatalogEntry) -> Request:
    """Drop the sampling options, fast mode and forced tool choice that the backend refuses."""
    refused = [] if backend.takes_sampling else list(_SAMPLING)
    if not entry.fast:
        refused.append("speed")
    changes: dict[str, object] = {name: None for name in refused if name in request.fields}
    choice = request.raw("tool_choice")
    is_forced = string(_member(choice, "type")) in ("any", "tool")
    if is_forced and not backend.takes_forced_tools(is_thinking=_may_think(request)):
        changes["tool_choice"] = edit(choice, type="auto", name=None)
        if request.is_translated:  # Its client counts on the call, and knows no such models.
            name = string(_member(choice, "name"))
            wanted = f"the tool `{name}`" if name else "one of the tools"
            request = request.with_system_note(f"You must answer by calling {wanted}.")
    return request.replace(**changes) if changes else request


def _with_effort_on_top(request: Request) -> Request:
    """Move the effort from system messages to the request's own `output_config`.

    A message that held nothing else is dropped.
    """
    places = [at for at, message in enumerate(request.messages) if message.output_config]
    if not places:
        return request
    originals = request.raw_messages()
    messages: list[Raw | None] = list(originals)
    for at in places:
        has_content = bool(request.messages[at].content)
        messages[at] = edit(originals[at], output_config=None) if has_content else None
    request = _with_member(request, "output_config", "effort", request.effort or None)
    return request.replace(messages=[message for message in messages if message])


def _fit_thinking(request: Request, entry: CatalogEntry) -> Request:
    """Convert the request's type of thinking into one that the model has."""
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
    """Set the thinking budget, or turn thinking off if `budget` is below the API's minimum."""
    if budget < MIN_THINKING_BUDGET:
        return _without_thinking(request)
    thinking = edit(request.raw("thinking"), type="enabled", budget_tokens=budget)
    return request.replace(thinking=thinking)


def _without_thinking(request: Request) -> Request:
    """Turn thinking off, and drop the context edits that are valid only with thinking."""
    edits = elements(_member(request.raw("context_management"), "edits"))
    kept = [e for e in edits if not string(_member(e, "type")).startswith("clear_thinking_")]
    if kept != edits:
        request = _with_member(request, "context_management", "edits", kept or None)
    return request.replace(thinking=None)


def _effort(request: Request) -> str:
    """Return the effort in the request's top-level `output_config`, or "" if it sets none."""
    return effort_in(request.raw("output_config"))


def _fit_effort(request: Request, backend: Backend) -> Request:
    """Replace an effort that `backend` does not accept with the nearest one that it does.

    If no level will do, the effort is removed. If the backend's levels are unknown, it is kept.
    """
    wanted, levels = _effort(request), backend.efforts
    if not wanted or levels is None or wanted in levels:
        return request
    nearest = nearest_effort(wanted, levels)
    return _with_member(request, "output_config", "effort", nearest)


def _with_member(request: Request, field: str, name: str, value: object) -> Request:
    """Set or remove a member of an object, and remove the object if that empties it."""
    members = updated(request.get(field, _Object) or {}, {name: value})
    return request.replace(**{field: members or None})
