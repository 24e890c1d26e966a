"""What Anthropic's API refuses with a 400. Written apart from the gateway's own catalog."""

import itertools
import re
from dataclasses import dataclass, replace

from tests.support import anthropic_binding
from tests.support.anthropic_streams import blocks_of, signature_of

MAX_MARKERS = 4
# Opus 4.6 takes the parameter, and ignores it.
_TAKES_FAST = re.compile(r"claude-(opus-(4-6|5|5-5)|(fable|mythos)-5-2)")
_SERVER_ID = re.compile(r"srvtoolu_[A-Za-z0-9_]+")
_ID = re.compile(r"[A-Za-z0-9_-]+")


@dataclass(frozen=True)
class Abilities:
    system_messages: bool = True
    thinking: str = "adaptive enabled disabled"
    efforts: str = "low medium high xhigh max"
    max_tokens: int = 128_000
    message_effort: bool = True
    forced_tools: bool = True
    sampling: bool = True


_TODAYS = Abilities(thinking="adaptive", forced_tools=False, sampling=False)
# A model that is not listed can do everything.
MODELS = {
    "claude-haiku-4-5": Abilities(False, "enabled disabled", "", 64_000),
    "claude-sonnet-4-5": Abilities(False, "enabled disabled", "", 64_000),
    "claude-sonnet-4-6": Abilities(False, efforts="low medium high max"),
    "claude-sonnet-5": Abilities(False, sampling=False),
    "claude-opus-4-8": Abilities(
        thinking="adaptive disabled", sampling=False, message_effort=False
    ),
    "claude-haiku-5-5": Abilities(thinking="adaptive disabled", sampling=False),
    "claude-sonnet-5-5": replace(_TODAYS, thinking="adaptive between_tools"),
    "claude-opus-5-5": _TODAYS,
    "claude-fable-5-2": _TODAYS,
    "claude-sonnet-5-6": _TODAYS,
    "claude-opus-5-6": _TODAYS,
}


def complaints(body, betas=""):
    yield from _parameters(body, MODELS.get(body["model"], Abilities()))
    yield from _blocks(body["messages"])
    yield from _pairing(body["messages"])
    yield from _server_calls(body["messages"])
    yield from anthropic_binding.complaints(body, betas)
    if (found := len(markers(body))) > MAX_MARKERS:
        yield f"At most {MAX_MARKERS} blocks may have cache_control. Found {found}."


def markers(body):
    contents = [
        body.get("system", []),
        *(message.get("content", []) for message in body["messages"]),
    ]
    blocks = [block for content in contents for block in blocks_of(content)]
    inner = [each for block in blocks for each in blocks_of(block.get("content", []))]
    holders = [*body.get("tools", ()), *blocks, *inner, body]
    return [holder["cache_control"] for holder in holders if holder.get("cache_control")]


def _parameters(body, model):
    thinking, effort = body.get("thinking", {}), body.get("output_config", {}).get("effort")
    max_tokens = body.get("max_tokens", model.max_tokens)
    edits = body.get("context_management", {}).get("edits", ())
    if not body["messages"]:
        yield "messages: at least one message is required"
    if not model.system_messages and any(m["role"] == "system" for m in body["messages"]):
        yield 'messages: Unexpected role "system"'
    if thinking and thinking["type"] not in model.thinking.split():
        yield f"{thinking['type']} thinking is not supported on this model"
    if thinking.get("type") == "enabled" and not 1024 <= thinking["budget_tokens"] < max_tokens:
        yield "thinking.budget_tokens must be at least 1024 and less than max_tokens"
    if thinking.get("type") == "between_tools" and "block_binding" in thinking:
        yield "thinking.between_tools.block_binding: Extra inputs are not permitted"
    if not thinking and any(edit["type"].startswith("clear_thinking") for edit in edits):
        yield "context_management: clearing thinking requires thinking to be enabled"
    if effort and effort not in model.efforts.split():
        yield f"This model does not support the effort parameter with the value {effort}"
    if not model.forced_tools and body.get("tool_choice", {}).get("type") in ("any", "tool"):
        yield "tool_choice: this model cannot be forced to use a tool"
    if not model.sampling and (names := body.keys() & {"temperature", "top_p", "top_k"}):
        yield f"{min(names)} is not supported on this model"
    if body.get("speed") == "fast" and not _TAKES_FAST.fullmatch(body["model"]):
        yield "speed: this model has no fast mode"
    if not model.message_effort and any("output_config" in m for m in body["messages"]):
        yield "messages: output_config is not permitted on this model"
    is_forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    needs_output = is_forced or "format" in body.get("output_config", {}) or "compaction" in body
    if max_tokens == 0 and (needs_output or body.get("stream") or "budget_tokens" in thinking):
        yield "max_tokens: 0 cannot go with this request"
    if not 0 <= max_tokens <= model.max_tokens:
        yield f"max_tokens: {max_tokens} is outside 0 to {model.max_tokens}"


def _blocks(messages):
    ids = set()
    for at, message in enumerate(messages):
        if "clear_at" in message and markers({"messages": [message]}):
            yield f"messages.{at}: cache_control cannot be set on a message with clear_at"
        if not message.get("content") and not message.get("output_config"):
            yield f"messages.{at}: all messages must have non-empty content"
        for block in blocks_of(message.get("content", [])):
            match block:
                case {"type": "text", "text": text} if not text.strip():
                    yield f"messages.{at}: text content blocks must contain non-whitespace text"
                case {"type": "thinking", "cache_control": _}:
                    yield f"messages.{at}: cache_control cannot be set on a thinking block"
                case {"type": "thinking", "thinking": thought}:
                    if block.get("signature", "").partition(" ")[0] != signature_of(thought):
                        yield f"messages.{at}: Invalid `signature` in `thinking` block"
                case {"type": "redacted_thinking", "data": data} if data.startswith("shunt"):
                    yield f"messages.{at}: Invalid `data` in `redacted_thinking` block"
                case {"type": "server_tool_use", "id": id} if not _SERVER_ID.fullmatch(id):
                    yield f"messages.{at}: server_tool_use.id should match '{_SERVER_ID.pattern}'"
                case {"type": "web_search_tool_result", "content": [{"encrypted_content": ""}, *_]}:
                    yield f"messages.{at}: Invalid `encrypted_content` in a search result"
                case {"type": "text", "citations": [{"encrypted_index": ""}, *_]}:
                    yield f"messages.{at}: Invalid `encrypted_index` in a citation"
                case {"type": "tool_use", "id": id}:
                    if not _ID.fullmatch(id):
                        yield f"messages.{at}: tool_use.id should match pattern '^{_ID.pattern}$'"
                    if id in ids:
                        yield f"messages.{at}: `tool_use` ids must be unique"
                    ids.add(id)


def _server_calls(messages):
    """While a server tool's call has no result, the user may send nothing but tool results."""
    pending = set()
    for at, message in enumerate(messages):
        for block in blocks_of(message.get("content", [])):
            if block["type"] in ("server_tool_use", "mcp_tool_use"):
                pending.add(block["id"])
            elif message["role"] == "assistant":
                pending.discard(block.get("tool_use_id"))
            elif message["role"] == "user" and pending and block["type"] != "tool_result":
                yield f"messages.{at}: the server tool call {min(pending)} has no result"


def _pairing(messages):
    """Neighbours of one role count as one message. Results open the one after their calls."""
    waiting = []
    for _, group in itertools.groupby(messages, key=lambda message: message["role"]):
        blocks = [block for message in group for block in blocks_of(message.get("content", []))]
        for at, block in enumerate(blocks):
            if block["type"] != "tool_result":
                continue
            if block["tool_use_id"] not in waiting:
                yield f"unexpected `tool_use_id` found in `tool_result`: {block['tool_use_id']}"
            elif at == 0 or blocks[at - 1]["type"] == "tool_result":
                waiting.remove(block["tool_use_id"])
        if waiting:
            break
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
    if waiting:
        yield f"`tool_use` ids were found without `tool_result` blocks immediately after: {waiting}"
