"""Reduces content blocks to the text, images and documents that other protocols can carry.

Text stays an encoded JSON string throughout, so that it never has to be unescaped.
"""

import re
from collections.abc import Sequence

from msgspec import Raw, Struct

from shunt_trio.wire.message import SERVER_CALLS, THINKING, Block, blocks_in, string, text_of
from shunt_trio.wire.needs import Need, left_out, need_of
from shunt_trio.wire.rawjson import ABSENT, elements, raw, view

MEDIA_TYPES = {"image": "image/png", "document": "application/pdf"}


class Image(Struct):
    """An image, given by a web address or a `data:` URL."""

    url: Raw


class Document(Struct):
    """A file such as a PDF, given by a web address or a `data:` URL."""

    url: Raw
    filename: str | None  # only a `data:` URL has one


Part = Raw | Image | Document


class _Source(Struct):
    type: str = ""
    media_type: str | None = None
    data: Raw = ABSENT
    url: Raw = ABSENT
    content: Raw = ABSENT


class _SearchResult(Struct):
    title: str = ""
    url: str = ""


class _ToolChange(Struct):
    name: str = ""


has_text = re.compile(b'"[^"]').match  # a JSON string that is not empty


def joined(texts: Sequence[Raw], separator: bytes = rb"\n") -> Raw:
    """Join encoded JSON strings into one, without decoding them. `separator` must be escaped."""
    if len(texts) == 1:
        return texts[0]
    return Raw(b'"%b"' % separator.join([memoryview(text)[1:-1] for text in texts]))


def texts_in(blocks: list[Block]) -> list[Raw]:
    """Return the text of each text block that is not empty, as encoded JSON strings."""
    return [block.text for block in blocks if block.type == "text" and has_text(block.text)]


def arguments(call: Block) -> str:
    """Return a tool call's input as JSON text, which is `{}` if it has none."""
    return str(call.input, "utf-8", "replace") or "{}"


def part_of(block: Block, lacks: frozenset[Need]) -> Part | None:
    """Convert a block into text, an image or a document. Return None for thinking or empty text.

    Media that the backend `lacks` support for become a note saying that they were left out.
    """
    if block.type == "text":
        return block.text if has_text(block.text) else None
    if block.type in MEDIA_TYPES:
        return raw(left_out(block)) if need_of(block) in lacks else _media(block)
    return raw(in_words(block)) if block.type and block.type not in THINKING else None


def changed_tool(block: Block) -> str:
    """Return the name of the tool that a block adds or removes, or "" for any other block."""
    return (view(block.tool, _ToolChange) or _ToolChange()).name


def in_words(block: Block) -> str:
    """Describe in plain text a block that only the provider which defined it understands."""
    if block.type in SERVER_CALLS:
        return f"[called {block.name} with {arguments(block)}]"
    name = changed_tool(block)
    if name:
        when = "now" if block.type == "tool_addition" else "no longer"
        return f"[the tool {name} is {when} offered]"
    if block.type == "web_search_tool_result":
        found = [view(each, _SearchResult) or _SearchResult() for each in elements(block.content)]
        return "\n".join(["[search results]", *(f"{each.title} {each.url}" for each in found)])
    if block.type == "search_result":
        heading = f"[{block.title}: {string(block.source)}]"
        return f"{heading}\n{text_of(blocks_in(block.content))}"
    if block.content:
        content = text_of(blocks_in(block.content)) or str(block.content, "utf-8", "replace")
        return f"[{block.type}]\n{content}"
    return left_out(block)


def _media(block: Block) -> Part:
    """Convert an image or document block. A document whose source is text becomes that text."""
    source = view(block.source, _Source) or _Source()
    filename = None
    match source.type:
        case "base64" if has_text(source.data):
            scheme = raw(f"data:{source.media_type or MEDIA_TYPES[block.type]};base64,")
            url = joined([scheme, source.data], b"")
            filename = block.title or "document.pdf"
        case "url" if has_text(source.url):
            url = source.url
        case "text" if has_text(source.data):
            return source.data
        case "content":
            texts = texts_in(blocks_in(source.content))
            return joined(texts) if texts else raw(left_out(block))
        case _:
            return raw(left_out(block))
    return Image(url) if block.type == "image" else Document(url, filename)
