"""A read-only view of messages and their blocks.

Whatever can be large stays `Raw`: a view costs one pass over the bytes and copies little.
A field that the block lacks is None, or an empty `Raw`, which is false.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Raw, Struct

from shunt_trio.wire.clients import OPENCODE_REFUSALS
from shunt_trio.wire.rawjson import ABSENT, Json, edit, elements, is_object, is_string, raw, view

THINKING = ("thinking", "redacted_thinking")
# The `block_binding` by which the API drops thinking that no longer fits, with no error.
DROP_BLOCK = {"prefix_mismatch_behavior": "drop_block"}
SERVER_CALLS = ("server_tool_use", "mcp_tool_use")  # of tools that the provider runs
REMINDER = "<system-reminder>"
# How a client opens its result for a call that was refused. The user's remark may follow.
DENIAL_OPENINGS = (
    "The user doesn't want to ",
    "Permission for this tool use was denied",
    "The agent proposed a plan that was rejected",
    *OPENCODE_REFUSALS,
)

# Opens the signature of each thinking block that the gateway made or stamped.
GATEWAY_SIGNATURE = "shunt1."
_ULTRATHINK = re.compile(r"\bultrathink\b", re.IGNORECASE)


class Block(Struct, gc=False):
    """One content block of any type. It has the fields of every type that the gateway reads."""

    type: str = ""
    text: Raw = ABSENT
    cache_control: Raw = ABSENT
    # tool_use
    id: str | None = None
    name: str | None = None
    input: Raw = ABSENT
    # tool_result, tool_reference
    tool_use_id: str | None = None
    content: Raw = ABSENT
    is_error: Any = None
    tool_name: str | None = None
    # tool_addition, tool_removal
    tool: Raw = ABSENT
    # thinking, redacted_thinking
    thinking: Raw = ABSENT
    signature: str | None = None
    data: str | None = None
    # image, document
    source: Raw = ABSENT
    title: str | None = None

    @property
    def failed(self) -> bool:
        """Whether this is a tool result that is flagged as an error."""
        return self.is_error is True

    @property
    def was_denied(self) -> bool:
        """Whether this is the result of a tool call that the user or a permission rule refused."""
        return self.failed and text_of(blocks_in(self.content)[:1]).startswith(DENIAL_OPENINGS)

    @property
    def marked(self) -> bool:
        """Whether the block has a `cache_control` marker."""
        return is_marker(self.cache_control)

    @property
    def says_ultrathink(self) -> bool:
        """Whether the block's text has the word "ultrathink", in any case."""
        text = bytes(self.text).lower()
        return b"ultrathink" in text and bool(_ULTRATHINK.search(string(self.text)))

    @property
    def is_reminder(self) -> bool:
        """Whether this is a `<system-reminder>`, which the client wrote and not the user."""
        return self.type == "text" and string(self.text).lstrip().startswith(REMINDER)


class Message(Struct, gc=False):
    """One message of a conversation, with the role `user`, `assistant` or `system`."""

    role: str = ""
    content: str | list[Block] = ""
    # system
    output_config: Raw = ABSENT
    clear_at: Raw = ABSENT

    @property
    def blocks(self) -> list[Block]:
        """The content as a list of blocks. Content that is a string becomes one text block."""
        if isinstance(self.content, list):
            return self.content
        return [Block("text", raw(self.content))] if self.content else []

    @property
    def calls(self) -> list[Block]:
        """The tool calls in an assistant's message. Any other message has none."""
        if self.role != "assistant" or isinstance(self.content, str):
            return []
        return [
            block
            for block in self.content
            if block.type == "tool_use" and block.id is not None and block.name is not None
        ]

    @property
    def results(self) -> list[Block]:
        """The tool results in a user's message. Any other message has none."""
        if self.role != "user" or isinstance(self.content, str):
            return []
        return [b for b in self.content if b.type == "tool_result" and b.tool_use_id is not None]

    @property
    def is_human(self) -> bool:
        """Whether a person, and not only the client, put something in this message."""
        if self.role != "user":
            return False
        said = [b for b in self.blocks if b.type not in ("tool_result", "") and not b.is_reminder]
        if not said or any(block.type != "text" for block in said):
            return bool(said)
        # The client adds text of its own beside a result that reveals a deferred tool.
        inner = (block for result in self.results for block in blocks_in(result.content))
        return all(block.type != "tool_reference" for block in inner)


def string(value: Raw) -> str:
    """Decode a JSON string. Return "" if the value is absent or of another type."""
    return view(value, str) or ""


def is_marker(cache_control: Raw) -> bool:
    """Return whether a `cache_control` value is present and not `null`."""
    return bool(cache_control) and bytes(cache_control) != b"null"


def text_of(blocks: list[Block], separator: str = "\n") -> str:
    """Return the text of the text blocks among `blocks`, joined by `separator`."""
    return separator.join(string(block.text) for block in blocks if block.type == "text")


def text_block(text: str | Raw) -> Raw:
    """Return the JSON of a text block that holds `text`."""
    return raw({"type": "text", "text": text})


def blocks_in(content: Raw) -> list[Block]:
    """Decode a `system` or `content` value as blocks. A malformed block becomes an empty one."""
    if is_string(content):
        return [Block("text", content)] if len(content) > len('""') else []
    blocks = view(content, list[Block])
    if blocks is None:
        odd = Block()
        return [(is_object(each) and view(each, Block)) or odd for each in elements(content)]
    return blocks


def raw_blocks(content: Raw) -> list[Raw]:
    """Return the JSON of each block in a `system` or `content` value, to be edited."""
    if is_string(content):
        return [text_block(block.text) for block in blocks_in(content)]
    return elements(content)


class _Shell(Struct):
    """A message whose content is left undecoded."""

    role: str = ""
    content: Raw = ABSENT
    output_config: Raw = ABSENT
    clear_at: Raw = ABSENT


def content_of(message: Json) -> list[Raw]:
    """Return the JSON of each block of a message, given the message's JSON."""
    return raw_blocks((view(message, _Shell) or _Shell()).content)


def with_blocks(message: Raw, blocks: list[Raw]) -> Raw:
    """Return the JSON of `message` with `blocks` as its content."""
    return edit(message, content=blocks)


def read_message(data: Json) -> Message:
    """Decode one message leniently: whatever is malformed in it becomes empty."""
    shell = view(data, _Shell) or _Shell()
    return Message(shell.role, blocks_in(shell.content), shell.output_config, shell.clear_at)


def read_messages(data: Json) -> list[Message]:
    """Decode a JSON array of messages. A malformed message keeps its place in the list.

    One odd field makes the quick decode of the whole array fail. Each message is then read alone.
    """
    messages = view(data, list[Message])
    if messages is None:
        odd = Message(content=[])
        return [
            (view(each, Message) or read_message(each)) if is_object(each) else odd
            for each in elements(data)
        ]
    return messages


def result_ids(messages: Sequence[Message]) -> list[str]:
    """Return the `tool_use_id` of every tool result in `messages`, in order.

    It does not use `Message.results`, for speed: it runs over every block of a new history.
    """
    return [
        block.tool_use_id
        for message in messages
        if message.role == "user" and isinstance(message.content, list)
        for block in message.content
        if block.type == "tool_result" and block.tool_use_id is not None
    ]


class History:
    """A conversation's messages, with the counts that routers ask for.

    The server builds one for each request. Replay extends one turn by turn.
    """

    def __init__(self, messages: Sequence[Message] = (), ids: list[str] | None = None) -> None:
        self.messages: list[Message] = []
        self.depth = 0
        self.result_counts: Counter[str | None] = Counter()
        self.extend(messages, ids)

    def extend(self, messages: Sequence[Message], ids: list[str] | None = None) -> None:
        """Append messages. Pass their `result_ids` as `ids` if those are known already."""
        self.messages += messages
        roles = [message.role for message in messages]
        self.depth += roles.count("user") + roles.count("assistant")
        self.result_counts.update(result_ids(messages) if ids is None else ids)

    def latest(self, role: str) -> Iterator[Message]:
        """Return the messages that have this role, newest first."""
        return (message for message in reversed(self.messages) if message.role == role)

    def latest_batches(self) -> Iterator[Message]:
        """Return the messages that hold tool results, newest first."""
        return (message for message in self.latest("user") if message.results)

    def first(self, role: str) -> Message:
        """Return the first message that has this role, or an empty message if none has."""
        return next((message for message in self.messages if message.role == role), Message())

    @property
    def awaits_server_tool(self) -> bool:
        """Whether a call to one of the provider's own tools has no result yet.

        That happens when an answer also calls a tool of the client's. Until the provider has given
        its result, the user's messages may hold nothing but tool results.
        """
        answered = set()
        for message in reversed(self.messages):
            if message.is_human:
                break
            for block in reversed(message.blocks):
                if block.type in SERVER_CALLS and block.id not in answered:
                    return True
                answered.add(block.tool_use_id)
        return False

    @property
    def is_human_turn(self) -> bool:
        """Whether a person wrote in the last message, leaving system messages aside."""
        spoken = (message for message in reversed(self.messages) if message.role != "system")
        return next(spoken, Message()).is_human
