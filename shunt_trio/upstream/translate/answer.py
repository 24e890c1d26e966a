"""An answer as a translator dictates it: where blocks begin and end, and why it stops."""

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


class Stops:
    """Stop sequences, matched here because OpenAI's protocols never say which one was hit."""

    def __init__(self, sequences: list[str]) -> None:
        self._sequences = sequences
        self.pending = ""

    def feed(self, text: str, *, last: bool = False) -> tuple[str, str | None]:
        """The text that is safe to send, and the sequence that follows it, if one does."""
        text = self.pending + text
        undecided = len(text) if last else min(unfinished(text, s) for s in self._sequences)
        matches = [(at, s) for s in self._sequences if 0 <= (at := text.find(s)) < undecided]
        cut, matched = min(matches, key=lambda match: match[0], default=(undecided, None))
        self.pending = "" if matched else text[cut:]
        return text[:cut], matched


CALL_OVERHEAD = 256  # about the bytes that remembering a call costs

# Ollama has a thousand message ids, and Claude Code merges messages that share one.
_is_reused_id = re.compile(r"chatcmpl-\d{1,3}").fullmatch


class Malformed(Exception):
    """The upstream's stream makes no sense. The message completes "the upstream ..."."""


class Unfinished(Malformed):
    """It made sense as far as it went."""


class Overflowed(Exception):
    """The prompt left no room for an answer."""


class StopSequenceMet(Exception):
    """The answer has been finished, and the rest of the stream is not wanted."""


class ToolCall:
    def __init__(self, id: str, block: OpenBlock) -> None:
        self.id = id
        self.block = block
        self.arguments: list[str] = []
        self.has_arguments = False

    @property
    def is_whole(self) -> bool:
        if self.block.closed:
            return True
        if not self.arguments or not self.arguments[-1].rstrip().endswith("}"):
            return False
        return view("".join(self.arguments).encode(), dict[str, Raw]) is not None

    @property
    def is_broken(self) -> bool:
        return self.has_arguments and not self.is_whole


class Answer:
    """Keeps nothing of the request's body, which may be freed while the answer streams."""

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
        self._stops = Stops(sequences) if sequences else None
        self._text: OpenBlock | None = None
        self._thinking: OpenBlock | None = None
        self._blank: list[str] = []
        self._citations: list[Raw] = []
        self._tags = ThinkTags()
        self._written = 0  # characters, for an answer whose tokens nobody counts
        self._has_text = False
        self._searches = 0
        self._owes_search = must_search(request, toolbox.tools)
        self._is_of_an_agent = bool(toolbox.tools)
        self.calls: list[ToolCall] = []

    @property
    def pending(self) -> int:
        undecided = len(self._stops.pending) if self._stops else 0
        return self.kept + self.events.pending + self.reasoning.size + undecided

    @property
    def used(self) -> Usage:
        """What the upstream has reported, or for want of that, the output so far."""
        usage = replace(self.usage, searches=self._searches)
        if usage.output or not self._written:
            return usage
        return usage.with_output_of(-(-self._written // BYTES_PER_TOKEN))

    def start(self, id: str | None) -> None:
        if not id or _is_reused_id(id):
            id = random_id("msg_")
        self.events.start(id, self._model, self._estimate)

    def count(self, usage: Usage) -> None:
        """Some servers send zeros on each chunk, also after the real figures."""
        if usage.prompt or usage.output:
            self.usage = usage

    def text(self, text: str, *, last: bool = False) -> None:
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
        # Anthropic refuses a history with a blank text block, so blanks wait for a word.
        if text.isspace():
            self._blank.append(text)
            self.kept += len(text)
            return
        self._carry()
        self._has_text = True
        self._text = self.events.open(type="text", text="")
        self.events.delta(self._text, Delta.TEXT, self._take_blank() + text)
        for citation in self._citations:
            self.events.delta(self._text, Delta.CITATION, citation)
            self.kept -= len(citation)
        self._citations.clear()

    def _take_blank(self) -> str:
        blank, self._blank = "".join(self._blank), []
        self.kept -= len(blank)
        return blank

    def cite(self, citation: Raw) -> None:
        if self._text:
            self.events.delta(self._text, Delta.CITATION, citation)
        else:
            self._citations.append(citation)
            self.kept += len(citation)

    def end_text(self) -> None:
        self.text("", last=True)
        self._take_blank()
        if self._text:
            self.events.close(self._text)
            self._text = None

    def thinking(self, text: str, *, ends_text: bool = True) -> None:
        """Empty text still opens a block, for a signature to go in."""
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
        if self._thinking:
            self.events.delta(self._thinking, Delta.SIGNATURE, self.reasoning.sign(id, encrypted))
            self.events.close(self._thinking)
            self._thinking = None

    def phase(self, phase: str, *, is_late: bool) -> None:
        """A plain answer to a client that wants no thinking gets no block just for this."""
        if self.thinks or self._is_of_an_agent or phase != "final_answer":
            self.reasoning.next.phase, self.reasoning.next.is_late = phase, is_late
            if is_late:
                self._carry()

    def _carry(self) -> None:
        """End the thinking. What must come back gets a block if it has none to go in."""
        if self._thinking or not self.reasoning.is_owed:
            self.end_thinking()
        elif self.thinks:
            self.thinking("", ends_text=False)
            self.end_thinking()
        else:
            sealed = self.reasoning.sign("", "")
            self.events.close(self.events.open(type="redacted_thinking", data=sealed))

    def _open(self, **content: object) -> OpenBlock:
        self.end_text()
        self._carry()
        return self.events.open(**content)

    def call(self, id: str | None, name: str, extra_content: Raw = ABSENT) -> ToolCall:
        id = self._ids.admit(id)
        self.kept += CALL_OVERHEAD + len(id)
        self.end_text()
        if extra_content:
            self.reasoning.add_call(id, extra_content)
        name = self._names.get(name, name)
        self.calls.append(ToolCall(id, self._open(type="tool_use", id=id, name=name, input={})))
        return self.calls[-1]

    def arguments(self, call: ToolCall, piece: str) -> None:
        if call.block.closed:
            if piece.strip():
                raise Malformed("sent more arguments for a tool call that was complete")
        elif piece if call.has_arguments else piece.strip() not in ("", "null"):
            call.has_arguments = True
            call.arguments.append(piece)
            self.kept += len(piece)
            self._written += len(piece)
            self.events.delta(call.block, Delta.INPUT, piece)

    def end_call(self, call: ToolCall) -> None:
        """A broken one stays open, until it is known why the answer ended."""
        if not call.block.closed and not call.is_broken:
            self.events.close(call.block)
            self.kept -= sum(map(len, call.arguments))
            call.arguments.clear()

    def web_search(
        self, id: str | None, action: object, results: object, *, is_new: bool = True
    ) -> None:
        self._searches, self._owes_search = self._searches + is_new, False
        id = server_id(id or random_id(""))
        use = self._open(type="server_tool_use", id=id, name="web_search", input={})
        self.events.delta(use, Delta.INPUT, encode(action).decode())
        self.events.close(use)
        found = self._open(type="web_search_tool_result", tool_use_id=id, content=results)
        self.events.close(found)

    def finish(self, reason: StopReason) -> None:
        """Only the calls that were really made decide between `end_turn` and `tool_use`."""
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
        self._carry()
        used = self.used
        self.events.finish(
            reason, sequence, used if used.prompt else replace(used, input=self._estimate)
        )
