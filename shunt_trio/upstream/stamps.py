"""Makes a Messages answer from a model that is not Claude safe to keep in a history.

The client will send this answer back to whichever model serves a later turn. Nothing in a thinking
block's signature says who made it, and Claude refuses any signature but its own. So each signature
gets a prefix, the *stamp*, that names its owner. On later turns, `history` removes the stamp for
the owner, and drops the block for every other model.

Call ids are also made legal and unique. A stop reason that Claude's API does not have is converted
to one that it has, or to an error.
"""

import re

from msgspec import Raw, Struct

from shunt_trio.config.resolved import Backend
from shunt_trio.upstream.failures import reworded_event
from shunt_trio.upstream.translate.answer import Unfinished
from shunt_trio.upstream.translate.endings import reason_for
from shunt_trio.upstream.translate.events import StopReason
from shunt_trio.upstream.translate.names import CallIds, ToolNames, server_id, short_hash
from shunt_trio.upstream.translate.tools import NO_SEARCH, must_search, tools_of
from shunt_trio.wire import sse
from shunt_trio.wire.message import GATEWAY_SIGNATURE, SERVER_CALLS, Block
from shunt_trio.wire.rawjson import ABSENT, edit, elements, view
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import TOO_LONG, ApiError, broken_stream

# A run of frames with none of these is passed on as it is.
_NOTABLE = re.compile(rb"content_block_start|signature_delta|message_delta|error")
_CLAUDES_OWN = ("end_turn", "stop_sequence", "pause_turn", "compaction")


def stamp_of(backend: Backend) -> str:
    """Return the prefix that marks a thinking signature as made by `backend`."""
    return f"{GATEWAY_SIGNATURE}{short_hash(backend.owner, 8)}."


class _Members(Struct):
    """The members that are read from a delta, or from a whole message."""

    signature: str | None = None
    stop_reason: str | None = None
    content: Raw = ABSENT


class _Event(Struct):
    type: str = ""
    content_block: Raw = ABSENT
    delta: Raw = ABSENT


class Stamper:
    """Rewrites one answer, streamed or whole: its signatures, ids, tool names and stop reason.

    It keeps nothing of the request's body, which may therefore be freed while the answer streams.
    """

    def __init__(self, request: Request, backend: Backend) -> None:
        tools, names = tools_of(request), ToolNames()
        self._stamp = stamp_of(backend)
        self._names = {names[tool.name]: tool.name for tool in tools}
        self._ids = CallIds(backend)
        self._ids.update((c.id or "", "") for message in request.messages for c in message.calls)
        self._owes_search = must_search(request, tools)
        self._has_blocks = self._has_answer = False
        self.hung_up = False  # the answer has failed, though the upstream may go on
        self._framer = sse.Framer()

    @property
    def pending(self) -> int:
        """How many bytes are held back because their frame is not complete yet."""
        return len(self._framer)

    def feed(self, chunk: bytes) -> bytes:
        """Take the next bytes of the stream, and return the complete frames, rewritten.

        Raises `sse.FrameTooLarge` if a frame grows past the limit.
        """
        return self._frames(self._framer.feed(chunk))

    def end(self) -> bytes:
        """Return what is left of the stream, rewritten, once the upstream's body has ended."""
        return self._frames(self._framer.end())

    def whole(self, body: bytes) -> bytes:
        """Rewrite an answer that was not streamed. Raises `ApiError` if it ended badly."""
        message = view(body, _Members)
        if message is None or not message.content:
            return body
        blocks = elements(message.content)
        stamped = [self._block(block) for block in blocks]
        rewritten = Raw(body) if stamped == blocks else edit(body, content=stamped)
        try:
            return bytes(self._with_known_stop_reason(rewritten))
        except Unfinished as why:
            raise ApiError(502, f"the upstream {why}") from None

    def _frames(self, frames: bytes) -> bytes:
        """Return whole frames with their events rewritten for the client.

        An event that fails the answer becomes an error frame, and nothing is returned after it.
        """
        if self.hung_up:
            return b""
        if not _NOTABLE.search(frames):
            return frames
        result = []
        for name, data in sse.parse(frames):
            try:
                data = self._event(name, data)
            except (ApiError, Unfinished) as why:
                broken = broken_stream(f"the upstream {why}", after_content=self._has_blocks)
                result.append((why if isinstance(why, ApiError) else broken).frame())
                self.hung_up = True
                break
            result.append(b"event: %b\n" % name if name else b"")
            result.append(b"data: %b\n\n" % data.replace(b"\n", b" "))
        return b"".join(result)

    def _event(self, name: bytes, data: bytes) -> bytes:
        """Return one event's data with its block, signature or stop reason rewritten as needed.

        Raises `ApiError` for an upstream error that must be reworded, and `Unfinished` if the stop
        reason shows that the answer failed.
        """
        reworded = reworded_event(data) if name == b"error" else None
        if reworded:
            raise reworded
        event = view(data, _Event) or _Event()
        if event.content_block:
            block = self._block(event.content_block)
            return data if block is event.content_block else bytes(edit(data, content_block=block))
        delta = view(event.delta, _Members) or _Members()
        if delta.signature:
            stamped = edit(event.delta, signature=self._stamp + delta.signature)
            return bytes(edit(data, delta=stamped))
        if delta.stop_reason:
            ended = self._with_known_stop_reason(event.delta)
            if ended is not event.delta:
                return bytes(edit(data, delta=ended))
        return data

    def _block(self, original: Raw) -> Raw:
        """Return a content block that is safe to keep in a history, and note that it was seen.

        Thinking gets the stamp. A tool call gets a valid, unique id and the client's name for the
        tool. A server tool's call and result get an id in Anthropic's form.
        """
        block = view(original, Block) or Block()
        self._has_blocks = True
        self._has_answer |= block.type in ("text", "tool_use")
        if block.signature:
            return edit(original, signature=self._stamp + block.signature)
        if block.type == "redacted_thinking" and block.data:
            return edit(original, data=self._stamp + block.data)
        if block.type == "tool_use":
            id, name = self._ids.admit(block.id), self._names.get(block.name or "", block.name)
            is_same = (id, name) == (block.id, block.name)
            return original if is_same else edit(original, id=id, name=name)
        if block.type in SERVER_CALLS:
            self._owes_search = False
            return edit(original, id=server_id(block.id))
        if block.tool_use_id:
            return edit(original, tool_use_id=server_id(block.tool_use_id))
        return original

    def _with_known_stop_reason(self, holder: Raw) -> Raw:
        """Convert the `stop_reason` in `holder`, a delta or a message, to one of Anthropic's.

        Raises `Unfinished` or `ApiError` if the reason shows that the answer failed.
        """
        word = (view(holder, _Members) or _Members()).stop_reason
        if self._owes_search and word in (StopReason.END_TURN, StopReason.TOOL_USE):
            raise Unfinished(NO_SEARCH)
        if not word or word in _CLAUDES_OWN:
            return holder
        reason = reason_for(word)
        if reason is None:
            raise Unfinished(f"gave up on the answer: {word}")
        if reason is StopReason.WINDOW_FULL and not self._has_answer:
            raise ApiError(400, TOO_LONG)
        return holder if reason == word else edit(holder, stop_reason=reason)
