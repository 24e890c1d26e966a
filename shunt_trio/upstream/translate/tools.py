"""The tools of a request: which are offered, which is forced, and what their results say."""

import re
from typing import Any

from msgspec import Raw, Struct

from shunt_trio.config.resolved import Backend
from shunt_trio.upstream.translate.content import Part, changed_tool, has_text, part_of
from shunt_trio.upstream.translate.names import ToolNames
from shunt_trio.upstream.translate.options import is_from_claude_code, thinks
from shunt_trio.upstream.translate.schemas import as_parameters
from shunt_trio.wire.message import Block, blocks_in, string
from shunt_trio.wire.needs import Need
from shunt_trio.wire.rawjson import ABSENT, elements, raw, view
from shunt_trio.wire.request import Request

NO_SEARCH = "answered without searching the web"

_FAILED = raw("Tool execution failed")
_is_versioned = re.compile(r".*_\d{8}").fullmatch


class Tool(Struct, gc=False):
    name: str = ""
    type: str | None = None
    description: Raw = ABSENT
    input_schema: Raw = ABSENT
    defer_loading: bool | None = None
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None

    @property
    def is_web_search(self) -> bool:
        return (self.type or "").startswith("web_search_")

    @property
    def is_function(self) -> bool:
        """Anthropic's own tools have a dated type in place of a schema."""
        if not self.name or self.is_web_search:
            return False
        return bool(self.input_schema) or not _is_versioned(self.type or "")


class _Choice(Struct):
    type: str = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


def tools_of(request: Request) -> list[Tool]:
    tools = request.get("tools", list[Tool])
    if tools is None:
        return [tool for each in elements(request.raw("tools")) if (tool := view(each, Tool))]
    return tools


def must_search(request: Request, tools: list[Tool]) -> bool:
    """Claude Code shows the answer to its WebSearch as results, whether there were any or not."""
    if len(tools) != 1 or not tools[0].is_web_search:
        return False
    choice = request.get("tool_choice", _Choice) or _Choice()
    return choice.type in ("any", "tool") or is_from_claude_code(request)


class Toolbox:
    def __init__(self, request: Request, backend: Backend) -> None:
        self._lacks = backend.lacks
        self.tools = tools_of(request)
        self.names = ToolNames()
        self._by_name = {tool.name: tool for tool in self.tools}
        self._choice = request.get("tool_choice", _Choice) or _Choice()
        self._can_force = backend.takes_forced_tools(is_thinking=thinks(request))
        self._mends = backend.dialect.schemas
        # Only Anthropic can run its own search for tools, so there is nothing to wait for.
        has_search = any((tool.type or "").startswith("tool_search_tool") for tool in self.tools)
        self._revealed = set(self._by_name if has_search else ())

    def part(self, block: Block) -> Part | None:
        """What a block says. A deferred tool that it refers to is offered from now on."""
        if block.type == "tool_reference":
            return self._reveal(block)
        if block.type == "tool_addition":
            self._revealed.add(changed_tool(block))
        return part_of(block, self._lacks)

    def result(self, block: Block) -> list[Part]:
        """What a `tool_result` says, if that is more than a string."""
        parts = [part for inner in blocks_in(block.content) if (part := self.part(inner))]
        if block.failed and not any(isinstance(part, Raw) for part in parts):
            return [_FAILED, *parts]
        return parts

    def _reveal(self, reference: Block) -> Raw:
        name = reference.tool_name or ""
        self._revealed.add(name)
        lines = [f"Tool: {self.names[name]}"]
        if tool := self._by_name.get(name):
            schema = str(tool.input_schema, "utf-8", "replace")
            lines += [f"Description: {string(tool.description)}", f"Parameters: {schema}"]
        return raw("\n".join(lines))

    def offered(self) -> list[Tool]:
        """Ask once every result has been read."""
        return [
            tool
            for tool in self.tools
            if (tool.is_function or (tool.is_web_search and Need.WEB_SEARCH not in self._lacks))
            and (not tool.defer_loading or tool.name in self._revealed)
        ]

    def function(self, tool: Tool) -> dict[str, Any]:
        described = {"description": tool.description} if has_text(tool.description) else {}
        parameters = as_parameters(tool.input_schema, self._mends)
        return {"name": self.names[tool.name], **described, "parameters": parameters}

    def choice(self, offered: list[Tool]) -> Tool | str:
        """The tool that is forced, or else OpenAI's word for the choice."""
        if self._choice.type != "none" and not self._can_force:
            return "auto"
        if self._choice.type == "tool":
            return next((tool for tool in offered if tool.name == self._choice.name), "auto")
        return {"any": "required", "none": "none"}.get(self._choice.type, "auto")

    @property
    def parallel_calls(self) -> bool | None:
        return False if self._choice.disable_parallel_tool_use else None
