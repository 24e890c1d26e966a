"""Builds a Messages answer, block by block, from what a translator reads in another protocol."""

import re

from msgspec import Raw
from msgspec.structs import replace

from shunt_trio.upstream.translate.events import Delta, EventWriter, OpenBlock, StopReason
from shunt_trio.upstream.translate.names import CallIds, random_id, server_id
from shunt_trio.upstream.translate.options import thinks
from shunt_trio.upstream.translate.signature import Reasoning
from shunt_trio.upstream.translate.think_tags import ThinkTags, unfinished
from shunt_trio.upstream.translate.tools import NO_SEARCH, Toolbox, must_search
from shunt_trio.wire.rawjson import ABSENT, encode, view
from shunt_trio.wire.request import Request
from shunt_trio.wire.usage import BYTES_PER_TOKEN, Usage


class StopSequences:
    """Finds the request's stop sequences in text that arrives in pieces.

    The gateway matches them itself, because OpenAI's protocols never say which one was hit.
    """

    def __init__(self, sequences: list[str]) -> None:
        self._sequences = sequences
        self.pending = ""

    def feed(self, text: str, *, last: bool = False) -> tuple[str, str | None]:
        """Return the text that is safe to send, and the stop sequence that follows it, if any.

        An ending that might begin a stop sequence is held back, unless this piece is the `last`.
        """
        text = self.pending + text
        undecided = len(text) if last else min(unfinished(text, s) for s in self._sequences)
        cut, matched = undecided, None
        for sequence in self._sequences:
            at = text.find(sequence)
            if 0 <= at < cut:
                cut, matched = at, sequence
        self.pending = "" if matched else text[cut:]
        return text[:cut], matched


CALL_OVERHEAD = 256  # about the bytes that remembering a call costs

# Ollama has a thousand message ids, and Claude Code merges messages that share one.
_is_reused_id = re.compile(r"chatcmpl-\d{1,3}").fullmatch


class Malformed(Exception):
    """Raised when the upstream's stream makes no sense.

    The message completes the sentence "the upstream ...".
    """


class Unfinished(Malformed):
    """Raised when the stream was well formed, but did not hold a complete answer."""


class Overflowed(Exception):
    """Raised when the prompt left no room in the context window for an answer."""


class StopSequenceMet(Exception):
    """Raised when a stop sequence has ended the answer, so the rest is not wanted."""


class ToolCall:
    """A tool call in the answer, with the pieces of its arguments that have arrived so far."""

    def __init__(self, id: str, block: OpenBlock) -> None:
        self.id = id
        self.block = block
        self.arguments: list[str] = []
        self.has_arguments = False

    @property
    def is_whole(self) -> bool:
        """Whether the call has been closed, or its arguments form a complete JSON object."""
        if self.block.closed:
            return True
        if not self.arguments or not self.arguments[-1].rstrip().endswith("}"):
            return False
        return view("".join(self.arguments).encode(), dict[str, Raw]) is not None

    @property
    def is_broken(self) -> bool:
        """Whether some arguments have arrived, but do not form a complete JSON object."""
        return self.has_arguments and not self.is_whole


class AnswerBuilder:
    """Turns the text, thinking and tool calls that a translator reports into Messages events.

    It opens and closes the content blocks, counts tokens and chooses the stop reason. The events
    gather in `events`. It keeps nothing of the request's body, which may therefore be freed while
    the answer streams.
    """

    def __init__(
        self, request: Request, toolbox: Toolbox, ids: CallIds, owner: str, estimate: int
    ) -> None:
        self.events = EventWriter()
        self.thinks = thinks(request)
        self.usage = Usage()
        self.kept = 0  # bytes remembered here and by the translator
        self.reasoning = Reasoning(owner)
        self._model = request.model
        self._estimate = estimate
        self._names = toolbox.names.originals()
        self._ids = ids
        sequences = list(filter(None, request.get("stop_sequences", list[str]) or ()))
        self._stops = StopSequences(sequences) if sequences else None
        self._text: OpenBlock | None = None
        self._thinking: OpenBlock | None = None
        self._blank: list[str] = []
        self._citations: list[Raw] = []
        self._tags = ThinkTags()
        self._written = 0  # characters, for an answer whose tokens nobody counts
        self._has_text = False
        self._searches = 0
        self._owes_search = must_search(request, toolbox.tools)
        self._has_tools = bool(toolbox.tools)
        self.calls: list[ToolCall] = []

    @property
    def pending(self) -> int:
        """About how many bytes of the answer are being held in memory."""
        undecided = len(self._stops.pending) if self._stops else 0
        return self.kept + self.events.pending + self.reasoning.size + undecided

    @property
    def used(self) -> Usage:
        """The tokens used so far. If the upstream has reported no output, that is estimated."""
        usage = replace(self.usage, searches=self._searches)
        if usage.output or not self._written:
            return usage
        return usage.with_output_of(-(-self._written // BYTES_PER_TOKEN))

    def start(self, id: str | None) -> None:
        """Begin the message, under the upstream's `id` unless that is missing or not unique."""
        if not id or _is_reused_id(id):
            id = random_id("msg_")
        self.events.start(id, self._model, self._estimate)

    def count(self, usage: Usage) -> None:
        """Record the usage that the upstream reports.

        A report of all zeros is ignored, since some servers send one even after the real figures.
        """
        if usage.prompt or usage.output:
            self.usage = usage

    def text(self, text: str, *, last: bool = False) -> None:
        """Add a piece of text. Reasoning between tags at its start becomes thinking.

        With `last`, nothing is held back for a tag or stop sequence that might follow. If the text
        reaches a stop sequence, this finishes the answer and raises `StopSequenceMet`.
        """
        if not self._tags.is_over:
            thought, text = self._tags.feed(text, last=last)
            if thought:
                self.reasoning.next.field, self.reasoning.next.tag = "content", self._tags.tag
                self.thinking(thought, ends_text=False)
        self._written += len(text)
        text, matched = self._stops.feed(text, last=last) if self._stops else (text, None)
        if text and self._text:
            self.events.delta(self._text, Delta.TEXT, text)
        elif text:
            self._begin_text(text)
        if matched:
            self._finish(StopReason.STOP_SEQUENCE, matched)
            raise StopSequenceMet

    def _begin_text(self, text: str) -> None:
        """Open a text block with `text`, and with the whitespace and citations held back for it.

        If `text` is only whitespace, it is held back too, and no block is opened.
        """
        # Anthropic refuses a history with a blank text block, so blanks wait for a word.
        if text.isspace():
            self._blank.append(text)
            self.kept += len(text)
            return
        self._flush_reasoning()
        self._has_text = True
        self._text = self.events.open(type="text", text="")
        self.events.delta(self._text, Delta.TEXT, self._take_blank() + text)
        for citation in self._citations:
            self.events.delta(self._text, Delta.CITATION, citation)
            self.kept -= len(citation)
        self._citations.clear()

    def _take_blank(self) -> str:
        """Return the whitespace that was held back for the next text block, and forget it."""
        blank, self._blank = "".join(self._blank), []
        self.kept -= len(blank)
        return blank

    def cite(self, citation: Raw) -> None:
        """Attach a citation to the open text block, or to the next one if none is open."""
        if self._text:
            self.events.delta(self._text, Delta.CITATION, citation)
        else:
            self._citations.append(citation)
            self.kept += len(citation)

    def end_text(self) -> None:
        """Send any text that was held back, and close the open text block."""
        self.text("", last=True)
        self._take_blank()
        if self._text:
            self.events.close(self._text)
            self._text = None

    def thinking(self, text: str, *, ends_text: bool = True) -> None:
        """Add a piece of reasoning, which is sent only if the client asked for thinking.

        Empty text still opens a thinking block, so that a signature has a place to go. Opening one
        closes the text block, unless `ends_text` is false.
        """
        self._written += len(text)
        if not self.thinks:
            return
        if not self._thinking:
            if ends_text:
                self.end_text()
            self._thinking = self.events.open(type="thinking", thinking="", signature="")
        if text:
            self.events.delta(self._thinking, Delta.THINKING, text)

    def end_thinking(self, id: str = "", encrypted: str = "") -> None:
        """Sign and close the open thinking block, if there is one.

        The signature carries the upstream's `id` and `encrypted` reasoning to the next turn.
        """
        if self._thinking:
            self.events.delta(self._thinking, Delta.SIGNATURE, self.reasoning.sign(id, encrypted))
            self.events.close(self._thinking)
            self._thinking = None

    def phase(self, phase: str, *, is_late: bool) -> None:
        """Record a Responses message's `phase` in a signature, so that later turns send it back.

        `is_late` means that the message's text has been sent already. The phase of a final answer
        is dropped if the client has neither thinking nor tools, and so expects only text.
        """
        if self.thinks or self._has_tools or phase != "final_answer":
            self.reasoning.next.phase, self.reasoning.next.is_late = phase, is_late
            if is_late:
                self._flush_reasoning()

    def _flush_reasoning(self) -> None:
        """Close the thinking block, and send any reasoning state that the next turn needs.

        If no thinking block is open to carry that state, an empty one is made for it.
        """
        if self._thinking or not self.reasoning.is_owed:
            self.end_thinking()
        elif self.thinks:
            self.thinking("", ends_text=False)
            self.end_thinking()
        else:
            sealed = self.reasoning.sign("", "")
            self.events.close(self.events.open(type="redacted_thinking", data=sealed))

    def _open(self, **content: object) -> OpenBlock:
        """Close any text and thinking, and open a block with the given members."""
        self.end_text()
        self._flush_reasoning()
        return self.events.open(**content)

    def call(self, id: str | None, name: str, extra_content: Raw = ABSENT) -> ToolCall:
        """Begin a tool call and return it. The client sees its own name for the tool.

        `extra_content` is the provider's state for the call, which is kept in a signature.
        """
        id = self._ids.admit(id)
        self.kept += CALL_OVERHEAD + len(id)
        self.end_text()
        if extra_content:
            self.reasoning.add_call(id, extra_content)
        name = self._names.get(name, name)
        block = self._open(type="tool_use", id=id, name=name, input={})
        call = ToolCall(id, block)
        self.calls.append(call)
        return call

    def arguments(self, call: ToolCall, piece: str) -> None:
        """Add a piece of JSON text to a call's arguments. Leading blanks or `null` are skipped."""
        if call.block.closed:
            if piece.strip():
                raise Malformed("sent more arguments for a tool call that was complete")
            return
        if not piece or (not call.has_arguments and piece.strip() in ("", "null")):
            return
        call.has_arguments = True
        call.arguments.append(piece)
        self.kept += len(piece)
        self._written += len(piece)
        self.events.delta(call.block, Delta.INPUT, piece)

    def end_call(self, call: ToolCall) -> None:
        """Close a tool call's block, unless its arguments are incomplete.

        An incomplete call stays open until it is known why the answer ended.
        """
        if not call.block.closed and not call.is_broken:
            self.events.close(call.block)
            self.kept -= sum(map(len, call.arguments))
            call.arguments.clear()

    def web_search(
        self, id: str | None, action: object, results: object, *, is_new: bool = True
    ) -> None:
        """Add the two blocks that show a web search by the upstream and its results.

        The search is counted in the usage only if it `is_new`.
        """
        if is_new:
            self._searches += 1
        self._owes_search = False
        id = server_id(id or random_id(""))
        use = self._open(type="server_tool_use", id=id, name="web_search", input={})
        self.events.delta(use, Delta.INPUT, encode(action).decode())
        self.events.close(use)
        found = self._open(type="web_search_tool_result", tool_use_id=id, content=results)
        self.events.close(found)

    def finish(self, reason: StopReason) -> None:
        """End the answer for the upstream's `reason`, or raise `Overflowed` or `Unfinished`.

        Whether it ends in `end_turn` or `tool_use` depends on the calls that were really made,
        whichever of the two the upstream said.
        """
        self.end_text()
        is_empty = not self._has_text and not self.calls
        had_no_room = self.usage.prompt and not self.usage.output and not self._written
        if is_empty and reason is StopReason.WINDOW_FULL:
            raise Overflowed
        if is_empty and reason is StopReason.MAX_TOKENS and had_no_room:
            raise Overflowed
        if reason in (StopReason.END_TURN, StopReason.TOOL_USE):
            if is_empty and reason is StopReason.TOOL_USE:
                raise Unfinished("said that it had called a tool, but sent no call")
            if is_empty and self._tags.is_open and not self.thinks:
                raise Unfinished(f"ended its answer inside {self._tags.tag}")
            if any(call.is_broken for call in self.calls):
                raise Unfinished("sent a tool call whose arguments are not a whole JSON object")
            if self._owes_search:
                raise Unfinished(NO_SEARCH)
            reason = StopReason.TOOL_USE if self.calls else StopReason.END_TURN
        self._finish(reason, None)

    def _finish(self, reason: StopReason, sequence: str | None) -> None:
        """Write any pending reasoning, and then the events that end the message.

        If the upstream reported no input tokens, the usage has the estimate instead.
        """
        self._flush_reasoning()
        used = self.used
        if not used.prompt:
            used = replace(used, input=self._estimate)
        self.events.finish(reason, sequence, used)
