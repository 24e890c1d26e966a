"""A Messages request as a Responses request."""

from shunt_trio.upstream.adapters import options
from shunt_trio.upstream.adapters.base import Backend
from shunt_trio.upstream.adapters.names import CallIds
from shunt_trio.upstream.adapters.options import Flavor, present
from shunt_trio.upstream.adapters.parts import joined
from shunt_trio.upstream.adapters.responses.history import input_items
from shunt_trio.upstream.adapters.tools import Tool, Toolbox
from shunt_trio.wire.request import Request

_MIN_OUTPUT_TOKENS = 16
_EFFORT_BY_ENDING = {
    "xhigh": "xhigh",
    "high": "high",
    "medium": "medium",
    "low": "low",
    "spark": "low",
}


def responses_request(
    request: Request, backend: Backend, toolbox: Toolbox, ids: CallIds
) -> dict[str, object]:
    xai = options.flavor_of(backend) is Flavor.XAI
    reasons = backend.effort != options.EFFORT_OFF
    system = options.system_texts(request)
    output = options.output_schema(request)
    text = present(
        format=output and {"type": "json_schema", **output},
        verbosity="medium" if reasons and not xai else None,
    )
    return present(
        model=backend.model,
        instructions=joined(system) if system else None,
        input=input_items(request, backend.upstream, toolbox, ids),
        **_tools(toolbox, web_search=not xai),
        max_output_tokens=output_limit(request),
        reasoning=_reasoning(request, backend, xai=xai) if reasons else None,
        include=["reasoning.encrypted_content"] if reasons and options.thinks(request) else None,
        text=text or None,
        prompt_cache_key=options.cache_key(request),
        service_tier=None if xai else backend.service_tier,
        store=False,
        stream=True,
    )


def output_limit(request: Request) -> int | None:
    max_tokens = request.get("max_tokens", int)
    return None if max_tokens is None else max(max_tokens, _MIN_OUTPUT_TOKENS)


def _reasoning(request: Request, backend: Backend, *, xai: bool) -> dict[str, str] | None:
    effort = backend.effort or options.requested_effort(request, backend)
    if xai:
        return {"effort": effort} if effort else None
    if not effort and options.thinking_type(request) == "enabled":
        effort = "high"
    ending = backend.model.rpartition("-")[2]
    return {"effort": effort or _EFFORT_BY_ENDING.get(ending, "medium"), "summary": "auto"}


def _tools(toolbox: Toolbox, *, web_search: bool) -> dict[str, object]:
    offered = toolbox.offered(web_search=web_search)
    if not offered:
        return {}
    return {
        "tools": [
            _web_search(tool)
            if tool.is_web_search
            else {"type": "function", **toolbox.function(tool), "strict": False}
            for tool in offered
        ],
        "tool_choice": _choice(toolbox, offered),
        "parallel_tool_calls": toolbox.parallel_calls,
    }


def _choice(toolbox: Toolbox, offered: list[Tool]) -> object:
    choice = toolbox.choice(offered)
    if isinstance(choice, str):
        return choice
    if choice.is_web_search:
        only = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}]}
        return only if len(offered) > 1 else "required"
    return {"type": "function", "name": toolbox.names[choice.name]}


def _web_search(tool: Tool) -> dict[str, object]:
    filters = present(
        allowed_domains=tool.allowed_domains or None, blocked_domains=tool.blocked_domains or None
    )
    return present(
        type="web_search",
        external_web_access=False,
        search_content_types=["text", "image"],
        filters=filters or None,
    )
