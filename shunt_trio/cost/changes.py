"""Compares two requests of a conversation, to find the change that lost the prompt cache.

It reads the bodies as they were sent upstream, in Messages, Chat Completions or Responses, so it
also sees what the gateway itself changed. It runs only after a miss.

What a cache ignores is ignored here: markers, the order of an object's members, a string in place
of one text block, and tools that are loaded only on demand.
"""

from itertools import takewhile, zip_longest

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from shunt_trio.cost.causes import Finding, Setting, ToolChanges
from shunt_trio.cost.miss import Cause
from shunt_trio.cost.prompt_cache import LOOKBACK, positions
from shunt_trio.wire.message import content_of, raw_blocks, read_message
from shunt_trio.wire.rawjson import ABSENT, UNREADABLE, edit, elements, is_object, is_string, view
from shunt_trio.wire.request import effort_in
from shunt_trio.wire.response import ApiError

# Claude Code opens the message that replaces a compacted history with these words.
_SUMMARY_OPENING = b"This session is being continued from a previous conversation"
# Claude Code's first system block names the client and the conversation. Anthropic leaves it out of
# the prompt but a proxy may not, so a change of it is named only if nothing else explains the miss.
_ATTRIBUTION = b"x-anthropic-billing-header:"


class _Body(Struct):
    """The members of a request that a cache depends on, in any of the three protocols."""

    tools: Raw = ABSENT
    system: Raw = ABSENT
    instructions: Raw = ABSENT
    messages: Raw = ABSENT
    input: Raw = ABSENT
    cache_control: Raw = ABSENT
    output_config: Raw = ABSENT
    reasoning: Raw = ABSENT
    reasoning_effort: Raw = ABSENT
    thinking: Raw = ABSENT
    tool_choice: Raw = ABSENT
    speed: Raw = ABSENT


class _Function(Struct):
    name: str = ""


class _Tool(Struct):
    name: str = ""
    type: str = ""
    function: _Function | None = None
    defer_loading: bool | None = None


class _Request:
    """A request's parts, in the order in which they make up the prompt."""

    def __init__(self, body: _Body) -> None:
        self.body = body
        messages = [body.input] if is_string(body.input) else elements(body.messages or body.input)
        self.messages = messages
        self.system = raw_blocks(body.system or body.instructions)
        if not self.system:  # Chat Completions puts the system prompt in the first messages.
            self.system = list(takewhile(_is_system_message, messages))
            self.messages = messages[len(self.system) :]

    def tools(self) -> dict[str, object]:
        """Return the definitions that are in the prompt, by name and in order."""
        definitions = {}
        for definition in elements(self.body.tools):
            tool = view(definition, _Tool) or _Tool()
            if not tool.defer_loading:
                name = (tool.function or tool).name or tool.type
                definitions[name] = _plain(definition)
        return definitions

    def settings(self) -> dict[Setting, object]:
        """Return the settings that the cache of the messages depends on."""
        body = self.body
        effort = effort_in(body.output_config or body.reasoning) or _plain(body.reasoning_effort)
        return {
            Setting.EFFORT: effort,
            Setting.THINKING: _plain(body.thinking),
            Setting.TOOL_CHOICE: _plain(body.tool_choice),
            Setting.SPEED: _plain(body.speed) or "standard",
        }

    def marked_messages(self) -> int | None:
        """Return how many messages come up to the last marker, or None if none has a marker."""
        if self.body.cache_control:
            return len(self.messages)
        for index in reversed(range(len(self.messages))):
            if any(block.marked for block in read_message(self.messages[index]).blocks):
                return index + 1
        return None


def first_change(
    miss: Finding,
    before: bytes,
    after: bytes,
    *,
    has_longer_life: bool,
    follows_summary: bool = False,
) -> Finding:
    """Return `miss` with the first cause that shows in the bodies of the two requests.

    `has_longer_life` says that the second was cached for an hour, and the first for five minutes.
    `follows_summary` says that the client had a summary of the history written between the two.
    """
    old_body, new_body = view(before, _Body), view(after, _Body)
    if old_body is None or new_body is None:
        return miss
    try:
        return _compare(
            miss, _Request(old_body), _Request(new_body), has_longer_life, follows_summary
        )
    except (ApiError, RecursionError):  # A request is nested too deeply to compare.
        return miss


def _compare(
    miss: Finding, old: _Request, new: _Request, has_longer_life: bool, follows_summary: bool
) -> Finding:
    """Return `miss` with the first difference between the requests, if any, as its cause."""
    cached = old.marked_messages()  # A provider that needs no markers caches all messages.
    message = _first_other_message(old.messages[:cached], new.messages)
    if (follows_summary and message) or _was_compacted(old, new, message):
        return replace(miss, cause=Cause.COMPACTED)
    tools = _tool_changes(old.tools(), new.tools())
    if tools:
        return replace(miss, cause=Cause.TOOLS_CHANGED, tools=tools)
    block = _first_other_block(old.system, new.system)
    if block:
        return replace(miss, cause=Cause.SYSTEM_CHANGED, position=block)
    old_settings, new_settings = old.settings(), new.settings()
    settings = [name for name in old_settings if old_settings[name] != new_settings[name]]
    if has_longer_life:
        settings.append(Setting.CACHE_LIFE)
    if settings:
        return replace(miss, cause=Cause.SETTINGS_CHANGED, settings=tuple(settings))
    if message:
        return replace(miss, cause=Cause.HISTORY_CHANGED, position=message)
    if cached and _is_out_of_reach(old, new, cached):
        return replace(miss, cause=Cause.OUT_OF_REACH)
    if list(map(_plain, old.system[:1])) != list(map(_plain, new.system[:1])):
        return replace(miss, cause=Cause.SYSTEM_CHANGED, position=1)
    return replace(miss, was_compared=True)


def _was_compacted(old: _Request, new: _Request, first_other: int | None) -> bool:
    """Return whether the client has put a new summary first, or the provider has added one."""
    for message in new.messages[len(old.messages) :]:
        if any(block.type == "compaction" for block in read_message(message).blocks):
            return True
    if first_other != 1 or not new.messages or _SUMMARY_OPENING not in bytes(new.messages[0]):
        return False
    had_summary = _SUMMARY_OPENING in bytes(old.messages[0])
    return not had_summary or len(new.messages) <= len(old.messages)


def _tool_changes(old: dict[str, object], new: dict[str, object]) -> ToolChanges | None:
    """Return how two sets of tool definitions differ, or None if they and their order are equal."""
    if list(old.items()) == list(new.items()):
        return None
    return ToolChanges(
        added=tuple(name for name in new if name not in old),
        removed=tuple(name for name in old if name not in new),
        edited=tuple(name for name in new if name in old and new[name] != old[name]),
    )


def _first_other_block(old: list[Raw], new: list[Raw]) -> int | None:
    """Return the number, from 1, of the first system block that differs, attribution aside."""
    for number, (before, after) in enumerate(zip_longest(old, new, fillvalue=ABSENT), 1):
        if number == 1 and _ATTRIBUTION in bytes(before) and _ATTRIBUTION in bytes(after):
            continue
        if _plain(before) != _plain(after):
            return number
    return None


def _first_other_message(old: list[Raw], new: list[Raw]) -> int | None:
    """Return the number, from 1, of the first of the `old` messages that `new` does not repeat."""
    for number, (before, after) in enumerate(zip(old, new, strict=False), 1):
        if before == after:
            continue
        old_parts, new_parts = _parts(before), _parts(after)
        if number == len(old):  # The last may have gained blocks, as after Esc.
            new_parts = new_parts[: len(old_parts)]
        if old_parts != new_parts:
            return number
    return len(new) + 1 if len(new) < len(old) else None


def _is_out_of_reach(old: _Request, new: _Request, cached: int) -> bool:
    """Return whether every marker of `new` is too far from the `cached` messages to find them."""
    last_cached = len(content_of(old.messages[cached - 1])) - 1
    later = [block for each in new.messages[cached - 1 :] for block in read_message(each).blocks]
    later = later[last_cached:]
    marked = [index for index, block in enumerate(later) if block.marked]
    if new.body.cache_control:
        marked.append(len(later) - 1)
    return not marked or positions(block.type for block in later[1 : marked[0] + 1]) >= LOOKBACK


def _is_system_message(message: Raw) -> bool:
    """Return whether a message's role is `system`, or OpenAI's equivalent, `developer`."""
    return read_message(message).role in ("system", "developer")


def _parts(message: Raw) -> list[object]:
    """Return a message as a cache sees it: its other members first, and then each block."""
    if not is_object(message):
        return [_plain(message)]
    return [_plain(edit(message, content=None)), *map(_plain, content_of(message))]


def _plain(value: Raw) -> object:
    """Return a JSON value without the cache markers on it, and on the blocks of its `content`."""
    try:
        decoded = msgspec.json.decode(value) if value else None
    except UNREADABLE:
        return bytes(value)
    if isinstance(decoded, dict):
        content = decoded.get("content")
        for each in (decoded, *(content if isinstance(content, list) else ())):
            if isinstance(each, dict):
                each.pop("cache_control", None)
    return decoded
