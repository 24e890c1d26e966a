"""The tools that a client offers in either of OpenAI's protocols, as Messages tools.

Messages has only functions in one flat list. So a tool in a namespace gets a joined name, and a
free-form tool becomes a function with one string argument. `Tools` remembers both, so that a call
can be given back to the client in the form that it expects.
"""

from functools import lru_cache
from typing import Annotated, NamedTuple

from msgspec import Meta, Raw, Struct

from shunt_trio.config.dialects import Mend
from shunt_trio.inbound.openai.content import Object, decode, is_given, unsupported
from shunt_trio.text import printable
from shunt_trio.upstream.translate.names import ToolNames, is_legal_name
from shunt_trio.upstream.translate.options import present
from shunt_trio.upstream.translate.schemas import as_parameters
from shunt_trio.wire.rawjson import ABSENT, is_string, raw, view
from shunt_trio.wire.response import ApiError

WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}

_MAX_CACHED_BYTES = 512 << 10
_MAX_NAME = 1024
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}


class _Grammar(Struct):
    syntax: str = ""
    definition: str = ""
    grammar: "_Grammar | None" = None  # Chat Completions nests it


class _Filters(Struct):
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None


class _Place(Struct):
    city: str | None = None
    region: str | None = None
    country: str | None = None
    timezone: str | None = None
    approximate: "_Place | None" = None  # Chat Completions nests it


class _Offer(Struct):
    """A tool, or the choice of one. Chat Completions nests the details, and Responses does not."""

    type: str = "function"
    name: Annotated[str, Meta(max_length=_MAX_NAME)] = ""
    namespace: str | None = None
    description: str | None = None
    parameters: Raw = ABSENT
    format: _Grammar | None = None
    function: "_Offer | None" = None
    custom: "_Offer | None" = None
    tools: "list[_Offer]" = []
    filters: _Filters | None = None
    user_location: _Place | None = None

    @property
    def details(self) -> "_Offer":
        """The object that has the tool's name and parameters, in either protocol."""
        return self.function or self.custom or self


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_free_form: bool = False


class Tools(NamedTuple):
    """The tools of one request."""

    definitions: Raw | None  # the Messages `tools`, if there are any
    by_name: dict[str, ClientTool]  # by the name that the model sees

    def called(self, name: str) -> ClientTool:
        """Return the client's tool for a call. A name that the model made up stays as it is."""
        return self.by_name.get(name) or ClientTool(name)


class _FreeForm(Struct):
    input: str


def name_for_model(name: str, namespace: str | None = None) -> str:
    """Return the name under which the model sees a tool: legal, and at most 64 characters."""
    joined = f"{namespace}__{name}" if namespace else name
    return joined if is_legal_name(joined) else ToolNames()[joined]


def free_form_text(arguments: str) -> str:
    """Return the text of a call to a free-form tool, or all its arguments if they have none."""
    call = view(arguments.encode(), _FreeForm)
    return call.input if call else arguments


def read_tools(offered: Raw, *, search_options: Raw = ABSENT) -> Tools:
    """Translate a request's `tools`. They seldom change, so the latest results are kept.

    Chat Completions asks for a web search apart from its tools, by giving `search_options`.
    """
    search = bytes(search_options) if is_given(search_options) else b""
    text = bytes(offered) if is_given(offered) else b"[]"
    translate = (
        _translate if len(text) + len(search) <= _MAX_CACHED_BYTES else _translate.__wrapped__
    )
    return translate(text, search)


@lru_cache(maxsize=16)
def _translate(text: bytes, search_options: bytes) -> Tools:
    """Return the tools in the JSON `text`, plus a web search if there are `search_options`."""
    definitions: dict[str, Object] = {}
    by_name: dict[str, ClientTool] = {}
    search = None
    if search_options:
        search = _web_search(decode(search_options, _Offer, "web_search_options"))
    for offer in decode(text, list[_Offer], "tools"):
        if offer.type.startswith("web_search"):
            search = _web_search(offer)
            continue
        group = offer if offer.type == "namespace" else _Offer(tools=[offer])
        for member in group.tools:
            tool = ClientTool(member.details.name, group.name or None, member.type == "custom")
            definition = _function(member, group)
            name = definition["name"]
            if definitions.setdefault(name, definition) != definition:
                raise ApiError(400, f"tools: two different tools are named `{printable(name)}`")
            by_name[name] = tool
    if search:  # a function of the client's own that has the same name is the one it wants
        definitions.setdefault(search["name"], search)
    return Tools(raw(list(definitions.values())) if definitions else None, by_name)


def _function(offer: _Offer, group: _Offer) -> Object:
    """Return the Messages definition of a tool, which belongs to the namespace `group`."""
    if offer.type not in ("function", "custom"):
        raise unsupported("a tool of the type", offer.type)
    details = offer.details
    if not details.name:
        raise ApiError(400, "tools: each tool needs a `name`")
    # What a namespace says of itself is given once, with its first tool.
    introduction = group.description if offer is group.tools[0] else None
    descriptions = filter(None, (introduction, details.description))
    is_free_form = offer.type == "custom"
    schema = _free_form(details) if is_free_form else as_parameters(details.parameters, Mend.NONE)
    if not schema:
        raise ApiError(400, "tools: a tool's `parameters` cannot be read")
    return present(
        name=name_for_model(details.name, group.name),
        description="\n\n".join(descriptions) or None,
        input_schema=schema,
    )


def _free_form(tool: _Offer) -> Object:
    """Return the input schema of a free-form tool: one string, described with its grammar."""
    about = "The whole input of the tool, as plain text."
    grammar = tool.format and (tool.format.grammar or tool.format)
    if grammar and grammar.definition:
        about += f" It must match this {grammar.syntax} grammar:\n{grammar.definition}"
    text = {"type": "string", "description": about}
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}


def _web_search(offer: _Offer) -> Object:
    """Return Claude's web search tool, with the domain filters and location that a client gave."""
    filters, given = offer.filters or _Filters(), offer.user_location or _Place()
    given = given.approximate or given
    place = present(
        city=given.city, region=given.region, country=given.country, timezone=given.timezone
    )
    return present(
        **WEB_SEARCH,
        allowed_domains=filters.allowed_domains or None,
        blocked_domains=filters.blocked_domains or None,
        user_location={"type": "approximate", **place} if place else None,
    )


def tool_choice(choice: Raw, tools: Tools, *, is_parallel: bool | None) -> Object | None:
    """Return the Messages `tool_choice`, or None where the default says the same."""
    translated: Object = {"type": "auto"}
    if is_string(choice):
        word = decode(choice, str, "tool_choice")
        if word not in _CHOICES:
            raise unsupported("the tool_choice", word)
        translated = {"type": _CHOICES[word]}
    elif is_given(choice):
        translated = {"type": "tool", "name": _forced_name(decode(choice, _Offer, "tool_choice"))}
    if is_parallel is False and translated["type"] != "none":
        translated["disable_parallel_tool_use"] = True
    return translated if tools.definitions and translated != {"type": "auto"} else None


def _forced_name(choice: _Offer) -> str:
    """Return the name, as the model knows it, of the tool that a `tool_choice` forces."""
    if choice.type.startswith("web_search"):
        return WEB_SEARCH["name"]
    if choice.type not in ("function", "custom"):
        raise unsupported("a tool_choice of the type", choice.type)
    return name_for_model(choice.details.name, choice.namespace)
