"""Writes a Messages answer as a response of OpenAI's Responses API.

Items come in the order of the blocks, so a client that sends them back restores that order.
Neighbouring text blocks, which Claude makes around each citation, become one message.
"""

from shunt_trio.inbound.carried import to_carry
from shunt_trio.inbound.openai.answer import (
    CUT_SHORT,
    PAUSED,
    AnswerBlock,
    AnswerWriter,
    cited_pages,
)
from shunt_trio.inbound.openai.content import Object
from shunt_trio.inbound.openai.options import Asked
from shunt_trio.inbound.openai.reasoning import AnswerMemory
from shunt_trio.inbound.openai.tools import WEB_SEARCH, free_form_text
from shunt_trio.upstream.translate.events import StopReason
from shunt_trio.upstream.translate.options import present
from shunt_trio.wire import sse
from shunt_trio.wire.rawjson import encode
from shunt_trio.wire.response import ApiError

_INCOMPLETE: dict[str | None, str] = {
    **dict.fromkeys(CUT_SHORT, "max_output_tokens"),
    StopReason.REFUSAL: "content_filter",
}


class ResponsesWriter(AnswerWriter):
    """Writes one response, as events or whole."""

    def __init__(self, asked: Asked, memory: AnswerMemory, advice_on_keys: str) -> None:
        super().__init__(asked, memory, advice_on_keys)
        self._incomplete = _INCOMPLETE
        if not asked.goes_on_after_pause:
            self._incomplete = _INCOMPLETE | {PAUSED: "max_output_tokens"}
        self._sequence = 0
        self._output: list[Object] = []  # the items that are done
        self._item: Object = {}  # the one that is open
        self._texts: list[AnswerBlock] = []  # of the open message
        self._hidden: list[Object] = []  # blocks that wait for a reasoning item to carry them

    def _emit(self, type: str, **fields: object) -> None:
        """Write one event of this `type` to the stream, with the next sequence number."""
        event = {"type": type, "sequence_number": self._sequence, **fields}
        self._frames.append(sse.frame(type, encode(event)))
        self._sequence += 1

    def _emit_in_item(self, type: str, **fields: object) -> None:
        """Write an event about the open output item, with that item's id and index."""
        self._emit(type, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _open(self, prefix: str, **item: object) -> None:
        """Begin an output item, whose id starts with `prefix`."""
        self._item = {"id": f"{prefix}_{self._token}_{len(self._output)}", **item}
        self._emit("response.output_item.added", output_index=len(self._output), item=self._item)

    def _close(self, **changes: object) -> None:
        """Finish the open item, with `changes` made to it."""
        item, self._item = self._item | changes, {}
        self._emit("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _begin_answer(self) -> None:
        """Write the events `response.created` and `response.in_progress`."""
        response = self._response("in_progress")
        self._emit("response.created", response=response)
        self._emit("response.in_progress", response=response)

    def _begin_block(self, block: AnswerBlock) -> None:
        """Finish what must come before `block`, and open an item for thinking or a tool call.

        A message is opened only when its first piece of text comes.
        """
        if block.type != "text":
            self._close_message()
        if block.type in ("text", "thinking", "tool_use"):
            self._write_hidden()
        if block.type == "thinking":
            self._open("rs", type="reasoning", summary=[])
        elif block.type == "tool_use":
            tool = self._tools.called(block.name)
            call = present(call_id=block.id, name=tool.name, namespace=tool.namespace)
            if tool.is_free_form:
                self._open("ctc", type="custom_tool_call", status="in_progress", input="", **call)
            else:
                self._open("fc", type="function_call", status="in_progress", arguments="", **call)

    def _add_piece(self, block: AnswerBlock, piece: str) -> None:
        """Write a piece as a delta of a message, a reasoning summary or a function's arguments.

        The first piece also opens the message or the summary that it belongs to.
        """
        is_first = len(block.pieces) == 1
        if block.type == "text":
            if not self._texts:
                self._open(
                    "msg", type="message", role="assistant", status="in_progress", content=[]
                )
                part = {"type": "output_text", "text": "", "annotations": []}
                self._emit_in_item("response.content_part.added", content_index=0, part=part)
            if is_first:
                self._texts.append(block)
            self._emit_in_item(
                "response.output_text.delta", content_index=0, delta=piece, logprobs=()
            )
        elif block.type == "thinking":
            if is_first:
                part = {"type": "summary_text", "text": ""}
                self._emit_in_summary("part.added", part=part)
            self._emit_in_summary("text.delta", delta=piece)
        elif self._item.get("type") == "function_call":
            self._emit_in_item("response.function_call_arguments.delta", delta=piece)

    def _emit_in_summary(self, ending: str, **fields: object) -> None:
        """Write the event `response.reasoning_summary_<ending>` for the open reasoning item."""
        self._emit_in_item(f"response.reasoning_summary_{ending}", summary_index=0, **fields)

    def _end_block(self, block: AnswerBlock) -> None:
        """Finish the item of a thinking block or a tool call.

        A message stays open for more text. Any other block is kept for `_write_hidden`.
        """
        if block.type == "thinking":
            summary = [{"type": "summary_text", "text": block.text}] if block.pieces else []
            for part in summary:
                self._emit_in_summary("text.done", text=part["text"])
                self._emit_in_summary("part.done", part=part)
            self._close(summary=summary, encrypted_content=to_carry([block.whole()]))
        elif block.type == "tool_use":
            self._close_call(block)
        elif block.type != "text":
            self._hidden.append(block.whole())

    def _close_call(self, block: AnswerBlock) -> None:
        """Write the complete input of the open tool call, and finish its item."""
        if self._item["type"] == "custom_tool_call":
            text = free_form_text(block.arguments)
            self._emit_in_item("response.custom_tool_call_input.delta", delta=text)
            self._emit_in_item("response.custom_tool_call_input.done", input=text)
            self._close(status="completed", input=text)
            return
        arguments, name = block.arguments, self._item["name"]
        if not block.pieces:
            self._emit_in_item("response.function_call_arguments.delta", delta=arguments)
        self._emit_in_item("response.function_call_arguments.done", name=name, arguments=arguments)
        self._close(status="completed", arguments=arguments)

    def _close_message(self, status: str = "completed") -> None:
        """Finish the open message, if there is one, with its whole text and its citations."""
        if not self._texts:
            return
        blocks, self._texts = self._texts, []
        text = "".join([block.text for block in blocks])
        annotations = [{"type": "url_citation", **page} for page in cited_pages(blocks)]
        part = {"type": "output_text", "text": text, "annotations": annotations}
        self._emit_in_item("response.output_text.done", content_index=0, text=text, logprobs=())
        self._emit_in_item("response.content_part.done", content_index=0, part=part)
        self._close(status=status, content=[part])

    def _write_hidden(self) -> None:
        """Write the blocks that Responses has no form for, such as searches and their results.

        Each search gets an item for show, and one reasoning item carries all the blocks.
        """
        if not self._hidden:
            return
        blocks, self._hidden = self._hidden, []
        for block in blocks:
            if block["type"] == "server_tool_use" and block.get("name") == WEB_SEARCH["name"]:
                action = {"type": "search", "query": str(block.get("input", {}).get("query", ""))}
                self._open("ws", type="web_search_call", status="in_progress", action=action)
                self._close(status="completed")
        self._open("rs", type="reasoning", summary=[])
        self._close(encrypted_content=to_carry(blocks))

    def _end_answer(self) -> None:
        """Write the last items, and then `response.completed` or `response.incomplete`."""
        status = "incomplete" if self._stop_reason in self._incomplete else "completed"
        self._close_message(status)
        if self._stop_reason != StopReason.TOOL_USE:
            # Claude refuses a history in which the user speaks after a search that has no result.
            while self._hidden and self._hidden[-1]["type"] == "server_tool_use":
                self._hidden.pop()
        self._write_hidden()
        self._emit(f"response.{status}", response=self._document())

    def _fail(self, error: ApiError) -> None:
        """Write the event `response.failed`.

        Codex CLI retries, unless the code is that of an overflow or an invalid prompt.
        """
        if not self._has_begun:
            self._begin_answer()
        is_final = error.status < 500 and error.status not in (408, 429)
        code = error.code or ("invalid_prompt" if is_final else "server_error")
        response = self._response("failed") | {"error": {"code": code, "message": error.message}}
        self._emit("response.failed", response=response)

    def _document(self) -> Object:
        """Return the final response object, with its usage and any reason it is incomplete."""
        reason, usage = self._incomplete.get(self._stop_reason), self._usage
        response = self._response("incomplete" if reason else "completed")
        response["incomplete_details"] = {"reason": reason} if reason else None
        response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {
                "cached_tokens": usage.cache_read,
                "cache_write_tokens": usage.cache_creation,
            },
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.prompt + usage.output,
        }
        if self._stop_reason == PAUSED:
            response["end_turn"] = False  # Codex CLI then asks again
        return response

    def _response(self, status: str) -> Object:
        """Return the response object with this `status`, and the items that are done so far."""
        return {
            "id": f"resp_{self._token}",
            "object": "response",
            "created_at": self._created,
            "status": status,
            "error": None,
            "model": self._model,
            "output": self._output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "store": False,
        }
