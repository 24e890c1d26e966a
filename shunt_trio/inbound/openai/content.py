"""Text, images and files in either of OpenAI's protocols, as Messages blocks.

Text and base64 data stay JSON strings throughout, so they are never unescaped and escaped again.
"""

import re
from typing import Any, TypeVar

from msgspec import Raw, Struct

from shunt_trio.text import printable
from shunt_trio.wire import rawjson
from shunt_trio.wire.rawjson import ABSENT, is_object, is_string
from shunt_trio.wire.response import ApiError

T = TypeVar("T")
Object = dict[str, Any]

_LARGE_FIELDS = ("input", "messages", "tools")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_IMAGE_PARTS = ("image_url", "input_image")
_FILE_PARTS = ("file", "input_file")

_starts_visibly = re.compile(rb'"(?: |\\[nrt])*+[!#-\[\]-~]').match
_is_null = re.compile(b"null").match
_data_url = re.compile(rb'"data:([^,"]{0,200}?);base64,').match
_is_web_url = re.compile(rb'"https?:', re.IGNORECASE).match

# How each kind of file starts, in base64. Clients often give an image the wrong media type, and
# Claude refuses one whose stated type is not its real one.
_MEDIA_TYPES = {
    b"iVBORw": "image/png",
    b"/9j/": "image/jpeg",
    b"R0lGOD": "image/gif",
    b"UklGR": "image/webp",
    b"JVBER": "application/pdf",
}


class _File(Struct, gc=False):
    file_data: Raw = ABSENT
    file_url: Raw = ABSENT
    filename: str | None = None


class _Part(_File):
    type: str = ""
    text: Raw = ABSENT
    refusal: Raw = ABSENT
    image_url: Raw = ABSENT  # a string in Responses, and an object in Chat Completions
    file: _File | None = None


_Parts: Any = list[_Part] | None


class _Link(Struct):
    url: Raw = ABSENT


def decode_each(items: list[Raw], shape: type[T], name: str, start: int) -> list[T]:
    """Decode the elements of the array `name` from the position `start` on, as `decode` does."""
    try:
        return list(map(rawjson.decoder(shape).decode, items))  # type: ignore[arg-type]
    except rawjson.UNREADABLE:  # The slower way finds the element, and names it.
        return [decode(item, shape, f"{name}[{at}]") for at, item in enumerate(items, start)]


def decode(data: rawjson.Json, shape: type[T], where: str) -> T:
    """Decode `data` as `shape`, or raise a 400 that names the place `where` and the fault."""
    try:
        decoded: T = rawjson.decoder(shape).decode(data)  # type: ignore[arg-type]
    except RecursionError:
        raise ApiError(400, rawjson.TOO_DEEP) from None
    except rawjson.UNREADABLE as error:
        raise ApiError(400, f"{where}: {printable(str(error), 300)}") from None
    return decoded


def require_utf8(fields: dict[str, Raw]) -> None:
    """Raise a 400 for bytes that are not UTF-8, which a string that stays `Raw` may hide."""
    for name, value in fields.items():
        try:
            str(value, "utf-8")
        except UnicodeDecodeError:
            raise ApiError(400, f"`{printable(name)}` is not valid UTF-8") from None


def decode_fields(fields: dict[str, Raw], shape: type[T]) -> T:
    """Decode the fields of a request as `shape`, but for the large ones, which are read apart."""
    small = {name: value for name, value in fields.items() if name not in _LARGE_FIELDS}
    return decode(rawjson.encode(small), shape, "the request body")


def unsupported(what: str, name: str) -> ApiError:
    """Return the 400 for something that has no form in Messages. The client chose `name`."""
    return ApiError(400, f"the gateway cannot translate {what} `{printable(name)}` for this model")


def is_given(value: Raw) -> bool:
    """Return whether a member is present and not null."""
    return bool(value) and not _is_null(value)


def text_blocks(text: Raw) -> list[Object]:
    """Return a JSON string as one text block, or as none if it is blank, which Claude refuses."""
    if _starts_visibly(text) or decode(text, str, "text").strip():
        return [{"type": "text", "text": text}]
    return []


def blocks_of(content: Raw) -> list[Object]:
    """Return the blocks for the content of a message or a tool result: a string, parts or null."""
    if is_string(content):
        return text_blocks(content)
    if not content:
        return []
    blocks: list[Object] = []
    for part in decode(content, _Parts, "content") or ():
        if part.type in _TEXT_PARTS:
            blocks += text_blocks(part.text or part.refusal)
        elif part.type in _IMAGE_PARTS:
            url = part.image_url
            url = decode(url, _Link, "image_url").url if is_object(url) else url
            blocks.append({"type": "image", "source": _source(url, "an image")})
        elif part.type in _FILE_PARTS:
            blocks.append(_document(part.file or part))
        else:
            raise unsupported("content of the type", part.type)
    return blocks


def _document(file: _File) -> Object:
    """Return the block for an attached file, which must be a PDF or an image."""
    source = _source(file.file_data if is_given(file.file_data) else file.file_url, "a file")
    media_type = source.get("media_type", "application/pdf")
    if media_type.startswith("image/"):
        return {"type": "image", "source": source}
    if media_type != "application/pdf":
        raise unsupported("a file of the type", media_type)
    title = {"title": file.filename} if file.filename else {}
    return {"type": "document", "source": source, **title}


def _source(url: Raw, what: str) -> Object:
    """Return a block's `source` for a web URL or a `data:` URL. `what` names it in an error."""
    if _is_web_url(url):
        return {"type": "url", "url": url}
    header = _data_url(url)
    if header is None:
        why = "the gateway stores no files, so a `file_id` cannot be used"
        raise ApiError(400, f"{what} needs an http(s) URL or a base64 `data:` URL; {why}")
    data = memoryview(url)[header.end() :]
    start = bytes(data[:12]).replace(b"\\", b"")
    stated = header[1].replace(b"\\", b"").partition(b";")[0].decode(errors="replace")
    real = (name for opening, name in _MEDIA_TYPES.items() if start.startswith(opening))
    return {"type": "base64", "media_type": next(real, stated), "data": Raw(b'"' + data)}
