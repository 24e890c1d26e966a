"""Builds a judge's request from a short excerpt of the conversation, as plain text."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from shunt_trio.wire.message import REMINDER, Block, History, Message, blocks_in, string
from shunt_trio.wire.request import Request

MESSAGE_CHARS = 16_000

_MARKER = "\n[... cut ...]\n"
_ANSWER_NOW = "Do not continue the conversation above. Answer with the verdict JSON only."

# Anthropic refuses a schema that has these, so they are enforced here instead.
_BOUNDS = {"minimum", "maximum", "minLength", "maxLength"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_VALUES = {"const", "enum", "default", "examples"}


def ends(text: str, head: int, tail: int) -> str:
    """Shorten `text` to its first `head` and last `tail` characters, with a marker between them.

    Text that is no longer than that is returned whole.
    """
    return text if len(text) <= head + tail else text[:head] + _MARKER + text[-tail:]


def cut(text: str, length: int) -> str:
    """Shorten `text` to at most `length` characters, by replacing its middle with a marker."""
    room = length - len(_MARKER)
    return text if len(text) <= length else ends(text, room - room // 3, room // 3)


def words(blocks: list[Block], *, labelled: bool = True) -> Iterator[str]:
    """Yield the text of each block that a judge may see, leaving out thinking and reminders.

    If `labelled`, a tool's result starts with `tool_result:` or `tool_error:`.
    """
    return filter(None, (_words(block, labelled) for block in blocks))


def _words(block: Block, labelled: bool) -> str:
    """Return a block as plain text for a judge, or "" for one left out, such as a reminder.

    With `labelled`, a tool result starts with `tool_result:` or `tool_error:`.
    """
    match block.type:
        case "text":
            text = string(block.text).strip()
            return "" if text.startswith(REMINDER) else text
        case "image" | "document":
            return f"[{block.type}]"
        case "tool_use":
            return f"tool_call {block.name}({bytes(block.input).decode(errors='replace')})"
        case "tool_result":
            inner = [b for b in blocks_in(block.content) if b.type != "tool_result"]
            label = "tool_error: " if block.failed else "tool_result: "
            return (label if labelled else "") + " ".join(words(inner))
    return ""


def task_messages(history: History, window: int | None) -> list[dict[str, str]]:
    """Return the messages that show a judge the task, as plain text.

    They are the first prompt and the last `window` messages. If `window` is None, they are the
    first prompt and the latest one.
    """
    first = history.first("user")
    later = _after(first, history)
    if window is None:
        prompts = islice((message for message in later if message.is_human), 1)
        shown = [Message("user", [b for b in m.blocks if b.type != "tool_result"]) for m in prompts]
    else:
        shown = [*reversed(later[:window]), Message("user", _ANSWER_NOW)]
    return [
        {"role": message.role, "content": _text(message)}
        for message in (Message("user", first.content), *shown)
    ]


def _text(message: Message) -> str:
    """Return a message as plain text, cut to `MESSAGE_CHARS`, or "[no text]" if it has none."""
    return cut("\n".join(words(message.blocks)), MESSAGE_CHARS) or "[no text]"


def _after(first: Message, history: History) -> list[Message]:
    """The user's and the assistant's messages that follow `first`, newest first."""
    spoken = [message for message in history.messages if message.role in ("user", "assistant")]
    start = next((at for at, message in enumerate(spoken) if message is first), len(spoken))
    return spoken[:start:-1]


def question(
    prompt: str, messages: list[dict[str, str]], max_tokens: int, schema: dict[str, Any]
) -> Request:
    """Build a judge's request, with `prompt` as its system prompt, for a reply that fits
    `schema`.
    """
    output = {"format": {"type": "json_schema", "schema": _without_bounds(schema)}}
    return Request.of(
        model="", system=prompt, max_tokens=max_tokens, messages=messages, output_config=output
    )


def _without_bounds(schema: Any) -> Any:
    """Return `schema` without the limits on numbers and lengths, which Anthropic refuses."""
    if isinstance(schema, list):
        return [_without_bounds(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            kept[key] = {name: _without_bounds(each) for name, each in value.items()}
        elif key not in _BOUNDS:
            kept[key] = value if key in _VALUES else _without_bounds(value)
    return kept
