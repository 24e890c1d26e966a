"""Content as text and media. Text stays a JSON string throughout, so it is never unescaped."""

from collections.abc import Sequence

from msgspec import Raw, Struct

from shunt_trio.wire.message import Block, blocks_in
from shunt_trio.wire.rawjson import ABSENT, is_string, raw, view

MEDIA_TYPES = {"image": "image/png", "document": "application/pdf"}
OMITTED = {kind: raw(f"[{kind} omitted]") for kind in MEDIA_TYPES}


class Image(Struct):
    url: Raw


class Document(Struct):
    url: Raw
    filename: str | None  # only a `data:` URL has one


Part = Raw | Image | Document


class _Source(Struct):
    type: str = ""
    media_type: str | None = None
    data: Raw = ABSENT
    url: Raw = ABSENT
    content: Raw = ABSENT


def has_text(value: Raw) -> bool:
    return len(value) > len('""') and is_string(value)


def joined(texts: Sequence[Raw], separator: bytes = rb"\n") -> Raw:
    if len(texts) == 1:
        return texts[0]
    return Raw(b'"%b"' % separator.join([memoryview(text)[1:-1] for text in texts]))


def texts_in(blocks: list[Block]) -> list[Raw]:
    return [block.text for block in blocks if block.type == "text" and has_text(block.text)]


def arguments(call: Block) -> str:
    return str(call.input, "utf-8", "replace") or "{}"


def part_of(block: Block) -> Part | None:
    """None for a block that is empty, or neither text nor media."""
    if block.type == "text":
        return block.text if has_text(block.text) else None
    return _media(block) if block.type in MEDIA_TYPES else None


def _media(block: Block) -> Part:
    source = view(block.source, _Source) or _Source()
    filename = None
    match source.type:
        case "base64" if has_text(source.data):
            scheme = raw(f"data:{source.media_type or MEDIA_TYPES[block.type]};base64,")
            url, filename = joined([scheme, source.data], b""), block.title or "document.pdf"
        case "url" if has_text(source.url):
            url = source.url
        case "text" if has_text(source.data):
            return source.data
        case "content" if texts := texts_in(blocks_in(source.content)):
            return joined(texts)
        case _:
            return OMITTED[block.type]
    return Image(url) if block.type == "image" else Document(url, filename)
