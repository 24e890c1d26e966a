"""Reading what an error's body says, wherever its provider has put that.

Nothing here decides anything. `failures` says what an error means.
"""

from typing import Any

from shunt_trio.wire.rawjson import encode, view

MAX_MESSAGE_CHARS = 4000

_Path = tuple[str, ...]

_ERROR_PATHS = (("error",), ("response", "error"), ())
_MESSAGE_PATHS = (
    *((*path, "message") for path in _ERROR_PATHS),
    ("detail",),
    ("error",),
    ("base_resp", "status_msg"),
    ("x_groq", "error"),
    ("msg",),
)
# Where an error keeps its cause, if its message says only that there was one.
_CAUSE_PATHS = (
    ("error", "metadata", "raw"),
    ("error", "metadata", "reasons"),
    ("metadata", "raw"),
    ("error", "innererror"),
    ("error", "inner_error"),
)


def member_at(value: Any, path: _Path) -> Any:
    """Return the value at `path` in nested JSON objects, or None if there is none."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


class ErrorBody:
    """The body of a provider's error, which may be JSON of any shape, or plain text."""

    def __init__(self, body: bytes) -> None:
        self._body = body
        # Google wraps its error in an array.
        self._document = view(body, dict[str, Any]) or next(iter(view(body, list[Any]) or []), None)

    @property
    def is_web_page(self) -> bool:
        """Whether it is HTML, which comes from something in front of the provider's API."""
        return self._body.lstrip().startswith(b"<")

    @property
    def has_error_member(self) -> bool:
        """Whether it has the member `error`, where clients look for the message."""
        return isinstance(self._document, dict) and "error" in self._document

    @property
    def message(self) -> str:
        """The error's own message, or the start of the body if it has none."""
        found = filter(None, (self._text_at(path) for path in _MESSAGE_PATHS))
        return next(found, self._body[:MAX_MESSAGE_CHARS].decode(errors="replace").strip())

    @property
    def cause(self) -> str:
        """The reason that the error gives apart from its message, often another provider's."""
        causes = filter(None, (self.at(path) for path in _CAUSE_PATHS))
        words = _in_words(next(causes, ""))
        provider = self._text_at(("error", "metadata", "provider_name"))
        return f"{words} ({provider})" if words and provider else words

    @property
    def failed_generation(self) -> str:
        """What the model wrote, if the provider could not read that as a tool call."""
        return _in_words(self.at(("error", "failed_generation")) or "")

    @property
    def codes(self) -> list[str]:
        """Every `code` and `type` that the error has, the innermost first."""
        said = [self.at((*path, key)) for path in _ERROR_PATHS for key in ("code", "type")]
        return [str(code) for code in said if isinstance(code, str | int)]

    def detail(self, name: str) -> object:
        """Return the member `name` beside the error's message, such as `param`, or None."""
        return next(filter(None, (self.at((*path, name)) for path in _ERROR_PATHS)), None)

    def at(self, path: _Path) -> object:
        """Return the value at `path`, or None."""
        return member_at(self._document, path)

    def _text_at(self, path: _Path) -> str:
        """Return the string at `path` in the body, cut to `MAX_MESSAGE_CHARS`, or else ""."""
        value = self.at(path)
        return value[:MAX_MESSAGE_CHARS] if isinstance(value, str) else ""


def _in_words(value: object) -> str:
    """Return the message in a value that is text, or is another whole error."""
    return ErrorBody(value.encode() if isinstance(value, str) else encode(value)).message
