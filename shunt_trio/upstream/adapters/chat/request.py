"""A Messages request as a Chat Completions request."""

from shunt_trio.upstream.adapters import options
from shunt_trio.upstream.adapters.base import Backend
from shunt_trio.upstream.adapters.chat.history import ChatHistory
from shunt_trio.upstream.adapters.names import CallIds
from shunt_trio.upstream.adapters.options import Flavor, present
from shunt_trio.upstream.adapters.parts import joined
from shunt_trio.upstream.adapters.tools import Tool, Toolbox
from shunt_trio.wire.rawjson import raw
from shunt_trio.wire.request import Request

_ANSWER_IN_JSON = "Answer with one JSON object, and nothing else, that matches this JSON Schema:\n"


def chat_request(
    request: Request, backend: Backend, toolbox: Toolbox, ids: CallIds
) -> dict[str, object]:
    flavor = options.flavor_of(backend)
    system = options.system_texts(request)
    response_format: dict[str, object] | None = None
    if output := options.output_schema(request):
        response_format = {"type": "json_schema", "json_schema": output}
        if flavor is Flavor.DEEPSEEK:
            response_format = {"type": "json_object"}
            system.append(raw(_ANSWER_IN_JSON + str(output["schema"], "utf-8")))
    messages = ChatHistory(request, backend, toolbox, ids).messages()
    if system:
        messages.insert(0, {"role": "system", "content": joined(system)})
    return present(
        model=backend.model,
        messages=messages,
        **_tools(toolbox),
        **_sampling(request, flavor),
        **_reasoning(request, backend, flavor),
        response_format=response_format,
        service_tier=backend.service_tier,
        stream=True,
        stream_options={"include_usage": True},
    )


def _tools(toolbox: Toolbox) -> dict[str, object]:
    offered = toolbox.offered(web_search=False)
    if not offered:
        return {}
    choice = toolbox.choice(offered)
    return {
        "tools": [{"type": "function", "function": toolbox.function(tool)} for tool in offered],
        "tool_choice": {"type": "function", "function": {"name": toolbox.names[choice.name]}}
        if isinstance(choice, Tool)
        else choice,
        "parallel_tool_calls": toolbox.parallel_calls,
    }


def _sampling(request: Request, flavor: Flavor) -> dict[str, object]:
    max_tokens = request.get("max_tokens", int)
    if flavor is Flavor.OPENAI:
        return {"max_completion_tokens": max_tokens, "prompt_cache_key": options.cache_key(request)}
    return {
        "max_tokens": max_tokens,
        "temperature": request.get("temperature", float),
        "top_p": request.get("top_p", float),
    }


def _reasoning(request: Request, backend: Backend, flavor: Flavor) -> dict[str, object]:
    fields: dict[str, object] = {}
    if flavor is Flavor.DEEPSEEK:
        fields["thinking"] = {"type": "enabled" if options.thinks(request) else "disabled"}
    effort = backend.effort
    if not effort and flavor is not Flavor.GENERIC:
        effort = options.requested_effort(request, backend)
    if not effort or effort == options.EFFORT_OFF:
        return fields
    if flavor is Flavor.OPENROUTER:
        return {**fields, "reasoning": {"effort": effort}}
    return {**fields, "reasoning_effort": effort}
