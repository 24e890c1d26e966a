"""What OpenAI's APIs refuse: whatever the official SDK has no type for, and broken histories."""

import json
import re
import types
import typing
from functools import cache

from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from typing_extensions import get_type_hints, is_typeddict

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Refused(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise Refused(complaint)


@cache
def _members(shape):
    """The SDK's annotations are strings, so `__required_keys__` does not see `Required`."""
    marked = get_type_hints(shape, include_extras=True)
    required = {key for key, hint in marked.items() if typing.get_origin(hint) is typing.Required}
    return get_type_hints(shape), required


def _fault(value, shape, path):
    """Pydantic would do, but it skips unknown keys and checks an `Iterable` only when read."""
    if shape is object or type(value) is shape:
        return None
    origin, arguments = typing.get_origin(shape), typing.get_args(shape)
    if origin in (typing.Union, types.UnionType):
        faults = []
        for option in arguments:
            faults.append(_fault(value, option, path))
            if faults[-1] is None:
                return None
        return max(faults, key=len)
    if origin is typing.Literal:
        return None if value in arguments else f"{path} is not allowed"
    if is_typeddict(shape) and isinstance(value, dict):
        members, required = _members(shape)
        if odd := (value.keys() - members.keys()) | (required - value.keys()):
            return f"{path} has unknown or missing keys {sorted(odd)}"
        inner = (_fault(member, members[key], f"{path}.{key}") for key, member in value.items())
    elif origin is dict and isinstance(value, dict):
        inner = (_fault(member, arguments[1], f"{path}.{key}") for key, member in value.items())
    elif origin and origin is not dict and hasattr(origin, "__iter__") and type(value) is list:
        inner = (_fault(item, arguments[0], f"{path}[{at}]") for at, item in enumerate(value))
    else:
        fits = (shape, type(value)) == (float, int)
        return None if fits else f"{path} has the wrong type"
    return next(filter(None, inner), None)


def check_types(body, shape):
    fault = _fault(body, shape, "body")
    require(not fault, fault)


class Calls:
    """Each call needs a fresh id and one result."""

    def __init__(self, max_id):
        self.max_id, self.seen, self.open = max_id, set(), set()

    def call(self, id, name, arguments):
        require(0 < len(id) <= self.max_id and id not in self.seen, f"bad or repeated id {id}")
        require(NAME.fullmatch(name), f"bad function name {name}")
        require(isinstance(json.loads(arguments), dict), "arguments are no object")
        self.seen.add(id)
        self.open.add(id)

    def result(self, id):
        require(id in self.open, f"no call is waiting for the result {id}")
        self.open.remove(id)

    def settled(self):
        require(not self.open, f"no result for {sorted(self.open)}")


def _check_tools(body, functions, forced):
    names = [function["name"] for function in functions]
    require(all(map(NAME.fullmatch, names)) and len({*names}) == len(names), "bad tool names")
    require(all(f["parameters"]["type"] == "object" for f in functions), "bad parameters")
    require(body.get("tools") or not {"tools", "tool_choice"} & body.keys(), "no tools")
    require(forced is None or forced in names, f"tool_choice names {forced}, which is not a tool")


def _choice(body):
    return body["tool_choice"] if isinstance(body.get("tool_choice"), dict) else {}


def check_chat(body, thoughts=(), max_id=40):
    """`thoughts` are what the server has given as `reasoning_content`, which OpenAI's lacks."""
    messages = [dict(message) for message in body["messages"]]
    for message in messages:
        if "reasoning_content" in message:
            require(message.pop("reasoning_content") in thoughts, "reasoning of another server")
    check_types(body | {"messages": messages}, CompletionCreateParamsStreaming)
    calls = Calls(max_id)
    for at, message in enumerate(messages):
        if message["role"] == "tool":
            calls.result(message["tool_call_id"])
            continue
        calls.settled()
        require(message["role"] != "system" or at == 0, "a system message must come first")
        require(message.get("content") or message.get("tool_calls"), "an empty message")
        for call in message.get("tool_calls", ()):
            calls.call(call["id"], **call["function"])
    calls.settled()
    functions = [tool["function"] for tool in body.get("tools", ())]
    _check_tools(body, functions, _choice(body).get("function", {}).get("name"))


def check_responses(body, thoughts=()):
    """`thoughts` are the (id, encrypted content) pairs that the server has given."""
    check_types(body, ResponseCreateParamsStreaming)
    require(body.get("max_output_tokens", 16) >= 16, "max_output_tokens is below 16")
    require(len(body.get("prompt_cache_key", "")) <= 64, "prompt_cache_key is too long")
    calls, items = Calls(max_id=64), body["input"]
    for item, following in zip(items, [*items[1:], {}], strict=False):
        if item["type"] == "function_call":
            calls.call(item["call_id"], item["name"], item["arguments"])
        elif item["type"] == "function_call_output":
            calls.result(item["call_id"])
        elif item["type"] == "reasoning":
            require((item["id"], item["encrypted_content"]) in thoughts, "foreign reasoning")
            kind = following.get("role") or following.get("type")
            require(kind in ("assistant", "function_call", "reasoning"), "reasoning leads nowhere")
    calls.settled()
    functions = [tool for tool in body.get("tools", ()) if tool["type"] == "function"]
    _check_tools(body, functions, _choice(body).get("name"))
