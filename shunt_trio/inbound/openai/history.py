"""A client's history as Messages, mended so that Claude takes it.

A history is cut into *steps*. A step is one answer of the model with all that follows it up to the
next answer: tool results, the user's words and instructions. The first step has no answer. Each
step is translated by itself, so a history that grows keeps the bytes of its earlier steps. The
prompt cache and Claude's bound thinking both depend on that.

| A step has | It is mended like this |
|---|---|
| A call without a result | A result is added, which says that there was none |
| A result without a call, or a second result | The result becomes text |
| A search that will get no result | A result is added, which says that it failed |
| A search's result without the search | The result is left out |
| An image in a failed result | The image follows the results |
| Other content before or between results | The results go first |
| Text between a call and its result | The text goes before the calls |
| Two calls with one id | The later one gets a new id |
| Arguments that are not a JSON object | They are wrapped in one |
| An answer that ends in thinking | That thinking is left out |
| Nothing after the answer, or before the first one | The user says "Continue." |
| Instructions, after the conversation has begun | They stay in place, as a `<system-reminder>` |

Instructions do not become `system` messages, because Claude takes those only between a user's
message and an answer, and Codex CLI puts them before the user's message.
"""

import re
from collections import deque
from operator import itemgetter

from msgspec import Raw, Struct

from shunt_trio.inbound.openai.content import Object, blocks_of
from shunt_trio.wire.clients import Client
from shunt_trio.wire.edits import as_reminder
from shunt_trio.wire.message import THINKING, string
from shunt_trio.wire.rawjson import UNREADABLE, decoder, encode, raw
from shunt_trio.wire.response import ApiError

_MARKER = b',"cache_control":{"type":"ephemeral"}'
_CONTINUE = {"type": "text", "text": "Continue."}
_NO_RESULT = "The call was interrupted, and has no result."
_SEARCH_FAILED = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
_SEARCH, _SEARCH_RESULT = "server_tool_use", "web_search_tool_result"
_SEARCH_BLOCKS = frozenset((_SEARCH, _SEARCH_RESULT))
_BYTES_A_STEP = 600  # in memory, beside its text
_read_object = decoder(dict[str, Raw]).decode
_type_of = itemgetter("type")
_runs_a_search = re.compile(rb"\b(?:rg|grep)\b").search


class Step(Struct, frozen=True):
    """One translated step, with the client's items that it was made from."""

    text: bytes  # the items, with commas between them
    count: int  # of the items
    messages: list[Raw]
    system: list[Raw]  # only the first step has these blocks
    is_planning: bool | None  # None if the step does not change the mode
    folder: str  # of the project, if this is the first step and it names one
    open_searches: list[str]  # the ids of those whose results open the next answer
    size: int  # in memory


class StepBuilder:
    """Takes the items of one step in the client's order, and gives the mended `Step`."""

    def __init__(self, client: Client, *, is_first: bool) -> None:
        self.items: list[Raw] = []
        self.answer: list[Object] = []
        self.is_answer_over = is_first  # so the model's next item begins another step
        self._client = client
        self._is_first = is_first
        self._system: list[Object] = []
        self._results: list[Object] = []
        self._last_success: Object | None = None  # among the results
        self._said: list[Object] = []
        self._unanswered: dict[str, deque[Object]] = {}  # calls, by the client's id
        self._first_call: int | None = None  # its place in `answer`
        self._is_planning: bool | None = None

    def awaits(self, call_id: str) -> bool:
        """Return whether a call with this id has no result yet."""
        return bool(self._unanswered.get(call_id))

    def add_answer(self, content: Raw) -> None:
        """Add what the model said, before any calls of the same answer."""
        end = len(self.answer) if self._first_call is None else self._first_call
        blocks = _only_text(blocks_of(content), "an assistant message")
        self.answer[end:end] = blocks
        if self._first_call is not None:
            self._first_call += len(blocks)

    def add_call(self, call_id: str, name: str, input: object) -> None:
        """Add a tool call of the model's."""
        same_id = self._unanswered.setdefault(call_id, deque())
        unique_id = f"{call_id}_{len(same_id)}" if same_id else call_id
        call = {"type": "tool_use", "id": unique_id, "name": name, "input": input}
        same_id.append(call)
        if self._first_call is None:
            self._first_call = len(self.answer)
        self.answer.append(call)

    def add_result(self, call_id: str, content: Raw) -> None:
        """Add a tool's result, flagged as an error if it reads like one of this client's."""
        self.is_answer_over = True
        blocks = blocks_of(content)
        if not self.awaits(call_id):
            self._said += [{"type": "text", "text": f"[a result of the call {call_id}]"}, *blocks]
            return
        call = self._unanswered[call_id].popleft()
        result: Object = {"type": "tool_result", "tool_use_id": call["id"]}
        first_text = blocks[0].get("text") if blocks else None
        has_failed = first_text and self._has_failed(call, first_text)
        if has_failed:  # Claude takes only text in a failed result.
            self._said += [block for block in blocks if block["type"] != "text"]
            blocks = [block for block in blocks if block["type"] == "text"]
        if blocks:
            result["content"] = first_text if first_text and len(blocks) == 1 else blocks
        if has_failed:
            result["is_error"] = True
        else:
            self._last_success = result
        self._results.append(result)

    def _has_failed(self, call: Object, text: Raw) -> bool:
        """Return whether a tool's result reads like a failure.

        A search that found nothing is none.
        """
        client = self._client
        if not client.is_failure(text) or client.is_refusal(text):
            return False
        return not (client.is_silent_exit_1(text) and _runs_a_search(raw(call["input"])))

    def add_user(self, content: Raw) -> None:
        """Add a user message. One that only carries a tool's images joins that tool's result."""
        self.is_answer_over = True
        blocks = blocks_of(content)
        self._note_mode(blocks)
        first_text = blocks[0].get("text") if blocks else None
        host = self._last_success  # Claude takes only text in a failed result.
        if host and first_text and self._client.introduces_result_media(first_text):
            host["content"] = _as_blocks(host.get("content", []))
            host["content"] += blocks
        else:
            self._said += blocks

    def add_instructions(self, content: Raw) -> None:
        """Add a `system` or `developer` message."""
        self.is_answer_over = True
        blocks = _only_text(blocks_of(content), "a system or developer message")
        self._note_mode(blocks)
        if self._is_first and not self._said:
            self._system += blocks
        else:
            self._said += [{"type": "text", "text": as_reminder(b["text"])} for b in blocks]

    def _note_mode(self, blocks: list[Object]) -> None:
        """Note whether these blocks enter or leave the client's plan mode."""
        for text in [block["text"] for block in blocks if block["type"] == "text"]:
            if self._client.enters_plan_mode(text):
                self._is_planning = True
            elif self._client.leaves_plan_mode(text):
                self._is_planning = False

    def build(self, earlier: list[Step]) -> Step:
        """Return the step that follows the `earlier` ones, of which only the last matters.

        The step holds copies, so keeping it does not keep the request's body.
        """
        answer = self.answer
        open_searches = earlier[-1].open_searches if earlier else []
        if open_searches or not _SEARCH_BLOCKS.isdisjoint(map(_type_of, answer)):
            may_stay_open = bool(self._unanswered) and not self._said
            answer, open_searches = _with_paired_searches(answer, open_searches, may_stay_open)
        while answer and answer[-1]["type"] in THINKING:
            answer.pop()
        reply = self._results
        for calls in self._unanswered.values():
            for call in calls:
                missing = {"type": "tool_result", "tool_use_id": call["id"], "content": _NO_RESULT}
                reply.append(missing)
        reply += self._said
        if not reply and (answer or self._is_first):
            reply = [_CONTINUE]
        messages = []
        if answer:
            messages.append(Raw(encode({"role": "assistant", "content": answer})))
        if reply:
            messages.append(Raw(encode({"role": "user", "content": reply})))
        text = b",".join(self.items)
        system = list(map(raw, self._system))
        found = self._client.folder.search(text) if self._is_first else None
        folder = string(Raw(b'"%b"' % found[1])) if found else ""
        size = _BYTES_A_STEP + len(text) + sum(map(len, messages + system))
        count, is_planning = len(self.items), self._is_planning
        return Step(text, count, messages, system, is_planning, folder, open_searches, size)


def _with_paired_searches(
    answer: list[Object], inherited: list[str], may_stay_open: bool
) -> tuple[list[Object], list[str]]:
    """Return an answer whose searches and results match, and the searches that it leaves open.

    Claude puts off a search that it asks for beside a tool of the client's, and opens its next
    answer with the result. Until then the user's message may hold nothing but tool results.
    `inherited` are the searches that the answer before this one has left open.
    """
    found = {str(block.get("tool_use_id")) for block in answer if block["type"] == _SEARCH_RESULT}
    paired = [_failed_search(id) for id in inherited if id not in found]
    asked, left_open = set(inherited), []
    for block in answer:
        if block["type"] == _SEARCH_RESULT and str(block.get("tool_use_id")) not in asked:
            continue
        paired.append(block)
        if block["type"] != _SEARCH:
            continue
        id = str(block.get("id"))
        asked.add(id)
        if id not in found and may_stay_open:
            left_open.append(id)
        elif id not in found:
            paired.append(_failed_search(id))
    return paired, left_open


def _failed_search(id: str) -> Object:
    """Return an error result for the web search `id`, to stand in for a result that is missing."""
    return {"type": _SEARCH_RESULT, "tool_use_id": id, "content": _SEARCH_FAILED}


def _as_blocks(content: Raw | list[Object]) -> list[Object]:
    """Return `content` as a list of blocks. A plain string becomes one text block."""
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _only_text(blocks: list[Object], where: str) -> list[Object]:
    """Return `blocks` if all are text, or else raise a 400 `ApiError` that names `where`."""
    for block in blocks:
        if block["type"] != "text":
            raise ApiError(400, f"{where} can hold only text")
    return blocks


def call_input(arguments: str) -> object:
    """Return a function call's arguments as the JSON object that Messages needs."""
    text = arguments.strip().encode() or b"{}"
    try:
        _read_object(text)
    except UNREADABLE:
        return {"invalid_arguments": arguments}
    return Raw(text)


def marked(value: Raw, closing: bytes = b"}") -> Raw:
    """Return a block with a cache marker, which goes before the `closing` that ends `value`.

    This is only for JSON that was written here, whose spacing is known.
    """
    return Raw(b"".join((memoryview(value)[: -len(closing)], _MARKER, closing)))


def messages_of(steps: list[Step], *, is_cached: bool) -> list[Raw]:
    """Return the messages of a history, with markers for the prompt cache if it `is_cached`.

    The marker on the last step writes the cache for the next turn. The one on the step before
    finds what the last turn wrote, however many blocks have been added since.
    """
    messages = [message for step in steps for message in step.messages]
    end = len(messages)
    for step in reversed(steps[-2:] if is_cached else []):
        if step.messages:
            messages[end - 1] = marked(messages[end - 1], closing=b"}]}")
        end -= len(step.messages)
    return messages
