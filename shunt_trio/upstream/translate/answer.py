"""An answer as a translator dictates it: where blocks begin and end, and why it stops."""

import re

from msgspec import Raw

from shunt_trio.upstream.translate.estimate import estimate_tokens
from shunt_trio.upstream.translate.events import Delta, EventWriter, OpenBlock, StopReason
from shunt_trio.upstream.translate.names import CallIds, random_id
from shunt_trio.upstream.translate.options import thinks
from shunt_trio.upstream.translate.signature import Reasoning
from shunt_trio.upstream.translate.tools import Toolbox
from shunt_trio.wire.rawjson import encode, view
from shunt_trio.wire.request import Request
from shunt_trio.wire.usage import Usage


class Stops:
    """Stop sequences, matched here because OpenAI's protocols never say which one was hit."""

    def __init__(self, sequences: list[str]) -> None:
        self._sequences = [sequence for sequence in sequences if sequence]
        self.pending = ""

    def feed(self, text: str, *, last: bool = False) -> tuple[str, str | None]:
        """The text that is safe to send, and the sequence that follows it, if one does."""
        if not self._sequences:
            return text, None
        text = self.pending + text
        undecided = len(text) if last else min(_unfinished(text, s) for s in self._sequences)
        matches = [(at, s) for s in self._sequences if 0 <= (at := text.find(s)) < undecided]
        cut, matched = min(matches, key=lambda match: match[0], default=(undecided, None))
        self.pending = "" if matched else text[cut:]
        return text[:cut], matched


def _unfinished(text: str, sequence: str) -> int:
    """Where the longest tail of `text` starts that more text could make into `sequence`."""
    at = text.find(sequence[0], max(len(text) - len(sequence) + 1, 0))
    while at >= 0 and not sequence.startswith(text[at:]):
        at = text.find(sequence[0], at + 1)
    return at if at >= 0 else len(text)


CALL_OVERHEAD = 256  # about the bytes that remembering a call costs

# Ollama has a thousand message ids, and Claude Code merges messages that share one.
_is_reused_id = re.compile(r"chatcmpl-\d{1,3}").fullmatch


class Malformed(Exception):
    """The upstream's stream makes no sense. The message completes "the upstream ..."."""


class Unfinished(Malformed):
    """It made sense as far as it went."""


class StopSequenceMet(Exception):
    """The answer has been finished, and the rest of the stream is not wanted."""


class ToolCall:
    def __init__(self, block: OpenBlock) -> None:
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


class Answer:
    """Keeps nothing of the request's body, which may be freed while the answer streams."""

    def __init__(self, request: Request, toolbox: Toolbox, ids: CallIds, upstream: str) -> None:
        self.events = EventWriter()
        self.thinks = thinks(request)
        self.usage = Usage()
        self.kept = 0  # bytes remembered here and by the translator
        self.reasoning = Reasoning(upstream)
        self._model = request.model
        self._estimate = estimate_tokens(request, toolbox.tools)
        self._names = toolbox.names.originals()
        self._ids = ids
        self._stops = Stops(request.get("stop_sequences", list[str]) or [])
        self._text: OpenBlock | None = None
        self._thinking: OpenBlock | None = None
        self._blank: list[str] = []
        self._citations: list[Raw] = []
        self._called = False

    @property
    def pending(self) -> int:
        return self.kept + self.events.pending + self.reasoning.size + len(self._stops.pending)

    def start(self, id: str | None) -> None:
        if not id or _is_reused_id(id):
            id = random_id("msg_")
        self.events.start(id, self._model, self._estimate)

    def count(self, prompt: int, cached: int, written: int, output: int) -> None:
        """OpenAI's prompt figure includes the cached tokens; Anthropic's three add up to it."""
        cached = min(cached, prompt)
        written = min(written, prompt - cached)
        self.usage = Usage(prompt - cached - written, output, cached, written)

    def text(self, text: str, *, last: bool = False) -> None:
        text, matched = self._stops.feed(text, last=last)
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
        self.end_thinking()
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

    def thinking(self, text: str) -> None:
        """Empty text still opens a block, for a signature to go in."""
        if not self.thinks:
            return
        if not self._thinking:
            self.end_text()
            self._thinking = self.events.open(type="thinking", thinking="", signature="")
        if text:
            self.events.delta(self._thinking, Delta.THINKING, text)

    def end_thinking(self, id: str = "", encrypted: str = "") -> None:
        if self._thinking:
            self.events.delta(self._thinking, Delta.SIGNATURE, self.reasoning.sign(id, encrypted))
            self.events.close(self._thinking)
            self._thinking = None

    def _open(self, **content: object) -> OpenBlock:
        self.end_text()
        self.end_thinking()
        return self.events.open(**content)

    def call(self, id: str | None, name: str) -> ToolCall:
        id = self._ids.admit(id)
        self._called = True
        self.kept += CALL_OVERHEAD + len(id)
        return ToolCall(
            self._open(type="tool_use", id=id, name=self._names.get(name, name), input={})
        )

    def arguments(self, call: ToolCall, piece: str) -> None:
        if call.block.closed:
            if piece.strip():
                raise Malformed("sent more arguments for a tool call that was complete")
        elif piece if call.has_arguments else piece.strip() not in ("", "null"):
            call.has_arguments = True
            call.arguments.append(piece)
            self.kept += len(piece)
            self.events.delta(call.block, Delta.INPUT, piece)

    def end_call(self, call: ToolCall) -> None:
        if not call.block.closed:
            self.events.close(call.block)
            self.kept -= sum(map(len, call.arguments))
            call.arguments.clear()

    def web_search(self, id: str | None, action: object, results: object) -> None:
        id = self._ids.admit(id and f"srvtoolu_{id}")
        self.kept += CALL_OVERHEAD + len(id)
        use = self._open(type="server_tool_use", id=id, name="web_search", input={})
        self.events.delta(use, Delta.INPUT, encode(action).decode())
        self.events.close(use)
        found = self._open(type="web_search_tool_result", tool_use_id=id, content=results)
        self.events.close(found)

    def finish(self, reason: StopReason | None) -> None:
        """`reason` is None if the model stopped of its own accord."""
        self.end_text()
        self._finish(reason or (StopReason.TOOL_USE if self._called else StopReason.END_TURN), None)

    def _finish(self, reason: StopReason, sequence: str | None) -> None:
        self.end_thinking()
        usage = self.usage if self.usage.prompt else Usage(self._estimate, self.usage.output)
        self.events.finish(reason, sequence, usage)
