"""What a request may need of its backend, beyond text and calls of the client's own tools."""

from enum import StrEnum

from msgspec import Raw, Struct

from shunt_trio.wire.message import Block, Message, blocks_in
from shunt_trio.wire.rawjson import ABSENT, elements, is_array, view
from shunt_trio.wire.request import Request


class Need(StrEnum):
    """A feature that not every backend has. Each value completes the sentence "it takes no ..."."""

    IMAGE = "images"
    DOCUMENT = "PDFs"
    LINKED_DOCUMENT = "PDFs by URL"
    UPLOAD = "files that were uploaded to Anthropic"
    WEB_SEARCH = "web search"
    BUILT_IN_TOOL = "tools that Anthropic defines"


# Media can be replaced by a note. Tools cannot be left out: the model would make up their results.
TOOLS = frozenset({Need.WEB_SEARCH, Need.BUILT_IN_TOOL})

# The gateway stands in for a tool search, and a turn is whole without an advisor.
_NEEDS_NOTHING = ("custom", "tool_search_tool", "advisor_")


class _Typed(Struct, gc=False):
    """The fields that are read of a tool definition, a `tool_choice` or a block's `source`."""

    type: str | None = None
    name: str | None = None
    input_schema: Raw = ABSENT

    @property
    def is_web_search(self) -> bool:
        """Whether this is Anthropic's web search tool."""
        return (self.type or "").startswith("web_search_")


def need_of(block: Block) -> Need | None:
    """Return the feature that a backend needs to take this image or document, if any."""
    if block.type not in ("image", "document"):
        return None
    source = (view(block.source, _Typed) or _Typed()).type
    if source == "file":
        return Need.UPLOAD
    if block.type == "image":
        return Need.IMAGE
    return {"base64": Need.DOCUMENT, "url": Need.LINKED_DOCUMENT}.get(source or "")


def left_out(block: Block) -> str:
    """Return the note that the model reads in place of a block that it cannot be given."""
    name = f"{block.type} {block.title!r}" if block.title else block.type
    need = need_of(block)
    why = f"this model takes no {need}" if need else "it has no form as text"
    return f"[{name} omitted: {why}]"


def media_in(messages: list[Message]) -> set[Need]:
    """Return the features that the images and documents in `messages` need, in tool results too."""
    blocks = [
        block
        for message in messages
        if message.role == "user" and isinstance(message.content, list)
        for block in message.content
        if block.source or is_array(block.content)
    ]
    blocks += [inner for block in blocks for inner in blocks_in(block.content)]
    return {need for need in map(need_of, blocks) if need}


def tools_in(request: Request) -> set[Need]:
    """Return the provider's own tools that the request cannot do without."""
    needs = {
        Need.WEB_SEARCH if tool.is_web_search else Need.BUILT_IN_TOOL
        for tool in request.get("tools", list[_Typed]) or ()
        if tool.type and not tool.input_schema and not tool.type.startswith(_NEEDS_NOTHING)
    }
    if Need.WEB_SEARCH in needs and without_spare_search(request) is not request:
        needs.remove(Need.WEB_SEARCH)
    return needs


def without_spare_search(request: Request) -> Request:
    """Return the request without a web search that it merely offers beside other tools.

    Codex CLI offers one with every request. If there is none, `request` itself is returned.
    """
    tools = request.get("tools", list[_Typed]) or []
    searches = [tool.name for tool in tools if tool.is_web_search]
    forced = (request.get("tool_choice", _Typed) or _Typed()).name
    if not searches or len(searches) == len(tools) or (forced and forced in searches):
        return request
    pairs = zip(tools, elements(request.raw("tools")), strict=True)
    return request.replace(tools=[original for tool, original in pairs if not tool.is_web_search])
