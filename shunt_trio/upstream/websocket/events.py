"""The messages that answer one `response.create`, put into the forms that HTTP would give them."""

import re
from typing import Any, Self

from msgspec import Raw, Struct

from shunt_trio.upstream.call import MAX_ANSWER_BYTES
from shunt_trio.wire import sse
from shunt_trio.wire.headers import JSON, NAME, legal
from shunt_trio.wire.rawjson import ABSENT, elements, encode, mend_surrogates, updated, view
from shunt_trio.wire.response import Response

_CLEAN_ENDINGS = ("response.completed", "response.incomplete")
_ENDINGS = (*_CLEAN_ENDINGS, "response.failed", "error")

_is_name = re.compile(NAME).fullmatch
_is_about_limits = re.compile("retry-after|x-ratelimit-|x-request-id|x-should-retry").match


class _Error(Struct):
    headers: Any = None


class _Response(Struct):
    id: str = ""
    output: Raw = ABSENT


class Event(Struct):
    """The members of a message that matter here. The rest are left to the answer's reader."""

    type: str = ""
    status: Any = None
    error: Raw = ABSENT
    item: Raw = ABSENT
    response: Raw = ABSENT

    @classmethod
    def parse(cls, message: bytes) -> Self:
        """Return the event in `message`. One that cannot be read has no type."""
        return view(message, cls) or view(mend_surrogates(message), cls) or cls()

    def refusal(self) -> Response | None:
        """Return the HTTP response that this event stands for, if it is an error with a status."""
        if self.type != "error" or type(self.status) is not int or not 400 <= self.status < 600:
            return None
        given = (view(self.error, _Error) or _Error()).headers
        pairs = given.items() if isinstance(given, dict) else ()
        headers = legal(
            (name.lower().encode(), str(value))
            for name, value in pairs
            if _is_name(name) and _is_about_limits(name.lower())
        )
        error = view(self.error, dict[str, Raw]) or {}
        error.pop("headers", None)
        return Response(self.status, [JSON, *headers], encode({"error": error}))


class Progress:
    """Follows the events of one response, to find its end and its output items."""

    def __init__(self) -> None:
        self.opening: Event | None = None  # the first event that belongs to the response
        self.ending: Event | None = None
        self.output: list[Raw] = []
        self._is_overrun = False  # Messages came after the ending.
        self._unfinished_items = 0
        self._output_bytes = 0

    def feed(self, messages: list[bytes]) -> bytes:
        """Take in messages, and return them as server-sent events."""
        frames = []
        for message in messages:
            if self.ending:
                self._is_overrun = True
                break
            event = Event.parse(message)
            self._follow(event)
            # JSON has line breaks only between its tokens, and a `data:` line may have none.
            data = message.replace(b"\n", b" ").replace(b"\r", b" ")
            frames.append(sse.frame(event.type if _is_name(event.type) else "message", data))
        return b"".join(frames)

    def _follow(self, event: Event) -> None:
        """Note whether an event opens or ends the response, and keep any item that it finishes."""
        if not self.opening and event.type.startswith(("response.", "error")):
            self.opening = event
        if event.type in _ENDINGS:
            self.ending = event
        elif event.type == "response.output_item.added":
            self._unfinished_items += 1
        elif event.type == "response.output_item.done":
            self._unfinished_items -= 1
            self._output_bytes += len(event.item)
            if event.item:
                self.output.append(event.item.copy())

    @property
    def is_oversized(self) -> bool:
        """Whether the output has become too large to keep."""
        return self._output_bytes > MAX_ANSWER_BYTES

    @property
    def has_ended_cleanly(self) -> bool:
        """Whether nothing more of this response is to be expected. An error may come in twos."""
        return bool(self.ending and self.ending.type in _CLEAN_ENDINGS and not self._is_overrun)

    def continuable_id(self) -> str | None:
        """Return the response's id, if it was completed and `output` is surely all of its output.

        An item that is missing from `output` would count as new in the next turn, and the model
        would then get it twice.
        """
        if not self.ending or self.ending.type != "response.completed":
            return None
        response = view(self.ending.response, _Response) or _Response()
        stated = len(elements(response.output))  # A ChatGPT plan leaves this list empty.
        if not self.output or self._unfinished_items > 0 or stated not in (0, len(self.output)):
            return None
        return response.id or None

    def whole(self) -> Response:
        """Return the finished response, as HTTP gives it to a request that is not streamed."""
        assert self.ending
        response = view(self.ending.response, dict[str, Raw])
        if response is None:
            error = self.ending.error or {"message": "the upstream's answer ended in an error"}
            return self.ending.refusal() or Response(502, [JSON], encode({"error": error}))
        if not elements(response.get("output", ABSENT)):
            response = updated(response, {"output": self.output})
        return Response(200, [JSON], encode(response))
