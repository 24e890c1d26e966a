"""Works out which of a request's tools a backend is offered, and which it must call."""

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
    """One entry of a Messages request's `tools`."""

    name: str = ""
    type: str | None = None
    description: Raw = ABSENT
    input_schema: Raw = ABSENT
    defer_loading: bool | None = None
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None

    @property
    def is_web_search(self) -> bool:
        """Whether this is Anthropic's web search tool, which the provider runs."""
        return (self.type or "").startswith("web_search_")

    @property
    def is_function(self) -> bool:
        """Whether this tool can be offered to another provider as a function.

        Anthropic's own tools cannot, since they have a dated type in place of a schema.
        """
        if not self.name or self.is_web_search:
            return False
        return bool(self.input_schema) or not _is_versioned(self.type or "")


class _Choice(Struct):
    type: str = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


def tools_of(request: Request) -> list[Tool]:
    """Return the request's tools, skipping any entry that cannot be decoded."""
    tools = request.get("tools", list[Tool])
    if tools is None:
        decoded = [view(each, Tool) for each in elements(request.raw("tools"))]
        return [tool for tool in decoded if tool]
    return tools


def must_search(request: Request, tools: list[Tool]) -> bool:
    """Return whether the request is a web search, so that an answer without one is an error.

    Claude Code shows the answer to its WebSearch as search results, even if the model made it up.
    """
    if len(tools) != 1 or not tools[0].is_web_search:
        return False
    choice = request.get("tool_choice", _Choice) or _Choice()
    return choice.type in ("any", "tool") or is_from_claude_code(request)


class Toolbox:
    """The tools of one request, as one backend will be offered them.

    A deferred tool is offered only once the history refers to it. So the history's blocks are
    converted through `part` and `result`, which note such references.
    """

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
        """Convert a block into text or media, and note any deferred tool that it refers to."""
        if block.type == "tool_reference":
            return self._reveal(block)
        if block.type == "tool_addition":
            self._revealed.add(changed_tool(block))
        return part_of(block, self._lacks)

    def result(self, block: Block) -> list[Part]:
        """Convert the blocks inside a `tool_result`. A failure that has no text is given some."""
        parts = [part for part in map(self.part, blocks_in(block.content)) if part]
        if block.failed and not any(isinstance(part, Raw) for part in parts):
            return [_FAILED, *parts]
        return parts

    def _reveal(self, reference: Block) -> Raw:
        """Mark a deferred tool as offered, and return a description of it for the model."""
        name = reference.tool_name or ""
        self._revealed.add(name)
        lines = [f"Tool: {self.names[name]}"]
        tool = self._by_name.get(name)
        if tool:
            schema = str(tool.input_schema, "utf-8", "replace")
            lines += [f"Description: {string(tool.description)}", f"Parameters: {schema}"]
        return raw("\n".join(lines))

    def offered(self) -> list[Tool]:
        """Return the tools to offer. Call this only after the whole history has been converted."""
        return [
            tool
            for tool in self.tools
            if (tool.is_function or (tool.is_web_search and Need.WEB_SEARCH not in self._lacks))
            and (not tool.defer_loading or tool.name in self._revealed)
        ]

    def function(self, tool: Tool) -> dict[str, Any]:
        """Return a tool's name, description and parameters as OpenAI's protocols write them."""
        described = {"description": tool.description} if has_text(tool.description) else {}
        parameters = as_parameters(tool.input_schema, self._mends)
        return {"name": self.names[tool.name], **described, "parameters": parameters}

    def choice(self, offered: list[Tool]) -> Tool | str:
        """Return the tool that the model must call, or else "auto", "required" or "none"."""
        if self._choice.type != "none" and not self._can_force:
            return "auto"
        if self._choice.type == "tool":
            return next((tool for tool in offered if tool.name == self._choice.name), "auto")
        return {"any": "required", "none": "none"}.get(self._choice.type, "auto")

    @property
    def parallel_calls(self) -> bool | None:
        """The value for `parallel_tool_calls`: False if the request forbids them, or else None."""
        return False if self._choice.disable_parallel_tool_use else None
