"""Translates a stream of Responses events into a Messages answer.

Servers differ in what they stream, and what they state only once it is complete. So an item's
`done` event supplies whatever its deltas left out, and the response's final `output` supplies any
item that had no events.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from shunt_trio.upstream.translate.answer import AnswerBuilder, Malformed, ToolCall, Unfinished
from shunt_trio.upstream.translate.endings import reason_for
from shunt_trio.upstream.translate.events import StopReason
from shunt_trio.upstream.translate.translator import Translator, arguments_text, decode, usage_in
from shunt_trio.wire.rawjson import ABSENT, raw, view


class _Part(Struct):
    text: str | None = None
    refusal: str | None = None


class _Item(Struct):
    type: str = ""
    id: str | None = None
    status: str | None = None
    phase: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None
    action: dict[str, Any] | None = None
    results: list[Any] | None = None


class _Incomplete(Struct):
    reason: str | None = None


class _Response(Struct):
    id: str | None = None
    status: str | None = None
    error: Any = None
    incomplete_details: _Incomplete | None = None
    output: Raw = ABSENT
    usage: Any = None


class _Annotation(Struct):
    type: str = ""
    url: str = ""
    title: str | None = None
    cited_text: str | None = None


class _Named(Struct, gc=False):
    type: str = ""


class _Event(_Named, gc=False):
    delta: str | None = None
    arguments: Any = None
    item_id: str | None = None
    output_index: int | None = None
    summary_index: int | None = None
    item: _Item | None = None
    annotation: _Annotation | None = None
    response: _Response | None = None
    error: Any = None


_EVENT = Decoder(_Event)


def _text_of(parts: list[_Part] | None, separator: str) -> str:
    """Join the text, or the refusal, of each part."""
    return separator.join(part.text or part.refusal or "" for part in parts or ())


def _link(url: object, title: object) -> dict[str, object]:
    """Return one web search result in Anthropic's form. The URL stands in for a missing title."""
    return {"type": "web_search_result", "url": url, "title": title or url, "encrypted_content": ""}


def _links(item: _Item) -> list[dict[str, object]]:
    """Return the pages that a search found or opened, as Anthropic's search results."""
    action = item.action or {}
    sources = action.get("sources")
    found = [*(item.results or ()), *(sources if isinstance(sources, list) else ()), action]
    titles: dict[str, object] = {}
    for each in found:
        if isinstance(each, dict) and isinstance(each.get("url"), str):
            titles.setdefault(each["url"], each.get("title"))
    return [_link(*pair) for pair in titles.items()]


class ResponsesTranslator(Translator):
    """Reads a Responses stream, and writes the same answer as Messages events."""

    def __init__(self, answer: AnswerBuilder, output_limit: int | None) -> None:
        super().__init__(answer)
        self._output_limit = output_limit
        self._streams_text = False
        self._streams_thinking = False
        self._summary_index: int | None = None
        self._calls: dict[object, ToolCall] = {}  # under each key by which an event may refer to it
        self._latest: ToolCall | None = None
        self._by_call_id: dict[str | None, list[ToolCall]] = {}
        self._names: dict[ToolCall, str] = {}
        self._characters_sent = 0  # characters of text
        self._has_searched = False
        self._phase: str | None = None  # of the message that is being read
        self._cited: dict[str, str | None] | None = {}  # None once a search has given links

    def read(self, name: bytes, data: bytes) -> None:
        """Translate one event. An event of an unknown type is ignored."""
        try:
            event = decode(_EVENT, data)
        except Malformed:
            # An event that we do not know may use a familiar member for something else.
            kind = (view(data, _Named) or _Named()).type or name.decode(errors="replace")
            if not kind or kind in _HANDLERS or kind in _FAILURES:
                raise
            return
        kind = event.type = event.type or name.decode(errors="replace")
        response = event.response
        if response and response.usage:
            self.answer.count(usage_in(response.usage))
        if kind in _FAILURES or event.error or (response and response.error):
            self.report(data)
            return
        if not self.answer.events.started:
            self.answer.start(response.id if response else None)
        handler = _HANDLERS.get(kind)
        if handler:
            handler(self, event)

    def _text(self, event: _Event) -> None:
        """Add a delta of text or of a refusal to the answer, and note that text is streamed."""
        if event.delta:
            self._streams_text = True
            self._add_text(event.delta)

    def _add_text(self, text: str) -> None:
        """Add text to the answer, and count it so that the final output does not repeat it."""
        self._characters_sent += len(text)
        self.answer.text(text)

    def _text_done(self, event: _Event) -> None:
        """Close the answer's open text block, as the upstream has finished that part."""
        self.answer.end_text()

    def _thinking(self, event: _Event) -> None:
        """Add a delta of reasoning to the answer. Each new summary starts a paragraph."""
        if event.delta:
            new_paragraph = self._summary_index not in (None, event.summary_index)
            self._streams_thinking, self._summary_index = True, event.summary_index
            self.answer.thinking("\n\n" + event.delta if new_paragraph else event.delta)

    def _annotation(self, event: _Event) -> None:
        """Add a URL citation to the answer's text. Other kinds of annotation are ignored.

        The link is also kept, in case no search reports its sources.
        """
        note = event.annotation
        if note and note.type == "url_citation":
            citation = {
                "type": "web_search_result_location",
                "url": note.url,
                "title": note.title,
                "cited_text": note.cited_text or "",
                "encrypted_index": "",
            }
            self.answer.cite(raw(citation))
            if self._cited is not None:
                self._cited[note.url] = note.title
                self.answer.kept += len(note.url) + len(note.title or "")

    def _item_added(self, event: _Event) -> None:
        """Start a tool call or a new message, when the upstream announces that output item."""
        if event.item and event.item.type == "function_call":
            self._open_call(event.item, event.output_index)
        elif event.item and event.item.type == "message":
            self.answer.end_text()
            self._streams_text, self._phase = False, event.item.phase
            if self._phase:
                self.answer.phase(self._phase, is_late=False)

    def _open_call(self, item: _Item, index: int | None) -> ToolCall:
        """Start a tool call in the answer, and return it.

        It is filed under each id and index by which later events may refer to it. Raises
        `Malformed` if it has no name.
        """
        if not item.name:
            raise Malformed("sent a tool call without a name")
        call = self._latest = self.answer.call(item.call_id, item.name)
        self.answer.kept += len(item.id or "") + len(item.call_id or "")
        keys = (item.id or item.call_id, index, (item.call_id, index))
        self._calls |= {key: call for key in keys if key is not None}
        self._by_call_id.setdefault(item.call_id, []).append(call)
        self._names[call] = item.name
        return call

    def _call_of(self, event: _Event) -> ToolCall:
        """Return the tool call that an event's arguments belong to."""
        call = self._calls.get(event.item_id) or self._calls.get(event.output_index)
        if not call and event.output_index is None:
            call = self._latest
        if not call:
            raise Malformed("sent arguments for a tool call that it had not begun")
        return call

    def _arguments(self, event: _Event) -> None:
        """Add a piece of JSON arguments to the tool call that the event refers to."""
        self.answer.arguments(self._call_of(event), event.delta or "")

    def _arguments_done(self, event: _Event) -> None:
        """Close the event's tool call, unless it has no arguments yet: its item may bring them."""
        call = self._call_of(event)
        if event.arguments or call.has_arguments:
            self._end_call(call, event.arguments)

    def _end_call(self, call: ToolCall, arguments: Any) -> None:
        """Close a call, giving it `arguments` if none were streamed."""
        if not call.has_arguments and not call.block.closed:
            self.answer.arguments(call, arguments_text(arguments))
        self.answer.end_call(call)

    def _item_done(self, event: _Event) -> None:
        """Finish a tool call, message, reasoning or search, adding what was not streamed.

        Raises `Malformed` for a kind of call that the client cannot run.
        """
        item, answer, index = event.item or _Item(), self.answer, event.output_index
        match item.type:
            case "function_call":
                call = self._calls.get(item.id) or self._calls.get((item.call_id, index))
                self._end_call(call or self._open_call(item, index), item.arguments)
            case "message":
                self._message_done(item)
            case "reasoning":
                stated = _text_of(item.summary or item.content, "\n\n")
                text = "" if self._streams_thinking else stated
                if text or item.encrypted_content:
                    answer.thinking(text)
                answer.end_thinking(item.id or "", item.encrypted_content or "")
                self._summary_index = None
            case "web_search_call":
                self._search_done(item)
            case "custom_tool_call" | "local_shell_call" | "shell_call" | "apply_patch_call":
                raise Malformed(f"sent a call that the client cannot run: {item.type}")

    def _message_done(self, item: _Item) -> None:
        """Close a message's text, and add its text and phase if no earlier event gave them."""
        answer = self.answer
        new_phase = None if self._phase else item.phase
        if not self._streams_text:
            if new_phase:
                answer.phase(new_phase, is_late=False)
            self._add_text(_text_of(item.content, ""))
        answer.end_text()
        if self._streams_text and new_phase:
            answer.phase(new_phase, is_late=True)
        self._phase = None

    def _search_done(self, item: _Item) -> None:
        """Add a finished web search to the answer, with its links or with an error if it failed."""
        action = {key: value for key, value in (item.action or {}).items() if key != "sources"}
        failure = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
        self._has_searched = True
        links = _links(item)
        if links:
            self._cited = None
        self.answer.web_search(item.id, action, failure if item.status == "failed" else links)

    def _read_output(self, items: list[_Item]) -> None:
        """Add whatever the final `output` holds that no earlier event gave.

        Its items need not have the same ids or positions as they had in the events.
        """
        answer, unmatched = self.answer, self._characters_sent
        calls = sum(item.type == "function_call" for item in items)
        is_past = {"reasoning": bool(answer.events.blocks), "web_search_call": self._has_searched}
        ids = {item.call_id for item in items}
        renamed = [c for id, calls in self._by_call_id.items() if id not in ids for c in calls]
        for item in items:
            size = len(_text_of(item.content, ""))
            if item.type == "function_call":
                begun = self._by_call_id.get(item.call_id)
                if begun:
                    self._end_call(begun.pop(0), item.arguments)
                    continue
                namesake = next((call for call in renamed if self._names[call] == item.name), None)
                if namesake:
                    renamed.remove(namesake)
                    self._end_call(namesake, item.arguments)
                elif len(answer.calls) < calls:
                    self._end_call(self._open_call(item, None), item.arguments)
                    self._by_call_id[item.call_id].clear()  # some servers give all calls one id
            elif item.type == "message" and (unmatched or not size):
                # A message is new only once the earlier ones account for all the text sent.
                unmatched -= size
            elif not is_past.get(item.type):
                self._streams_text = False
                self._item_done(_Event(item=item))

    def _finish(self, event: _Event) -> None:
        """End the answer at the response's last event, adding any output that was not streamed.

        Raises `Unfinished` if the response's status says that the upstream gave up.
        """
        response, answer = event.response or _Response(), self.answer
        why = (response.incomplete_details or _Incomplete()).reason
        status = "incomplete" if event.type == "response.incomplete" else response.status
        reason = reason_for(why or status or "completed")
        if reason is None:
            raise Unfinished(f"gave up on the answer: {why or status}")
        answer.end_text()
        self._read_output(view(response.output, list[_Item]) or [])
        if self._cited:  # a server that names no sources has its links only in the citations
            answer.web_search(
                None, {}, [_link(*pair) for pair in self._cited.items()], is_new=False
            )
        if not why and answer.usage.output == self._output_limit:
            reason = StopReason.MAX_TOKENS  # llama.cpp calls such an answer completed
        answer.finish(reason)


_FAILURES = {"error", "response.error", "response.failed"}
_HANDLERS: dict[str, Callable[[ResponsesTranslator, _Event], None]] = {
    "response.output_text.delta": ResponsesTranslator._text,
    "response.refusal.delta": ResponsesTranslator._text,
    "response.output_text.done": ResponsesTranslator._text_done,
    "response.content_part.done": ResponsesTranslator._text_done,
    "response.output_text.annotation.added": ResponsesTranslator._annotation,
    "response.reasoning_summary_text.delta": ResponsesTranslator._thinking,
    "response.reasoning_text.delta": ResponsesTranslator._thinking,
    "response.function_call_arguments.delta": ResponsesTranslator._arguments,
    "response.function_call_arguments.done": ResponsesTranslator._arguments_done,
    "response.output_item.added": ResponsesTranslator._item_added,
    "response.output_item.done": ResponsesTranslator._item_done,
    "response.completed": ResponsesTranslator._finish,
    "response.done": ResponsesTranslator._finish,
    "response.incomplete": ResponsesTranslator._finish,
}
