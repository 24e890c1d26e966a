"""Thinking that is bound to its conversation: a signature covers all that came before the block."""

import hashlib
import json

from tests.support.anthropic_streams import blocks_of

BETA = "thinking-binding-controls-2026-08-01"
_BINDING = ("5-5", "5-6", "fable-5-1", "fable-5-2")


def _binds(model):
    return model.startswith("claude-") and model.endswith(_BINDING)


def _reads(reader, writer):
    """Sonnet does not read its own generation's Opus. Haiku is taken to read only itself."""
    is_own_opus = "sonnet" in reader and writer == reader.replace("sonnet", "opus")
    return _binds(reader) and not is_own_opus and ("haiku" not in reader or reader == writer)


def _bare(content):
    """Neither markers, nor a string for a block, nor the attribution line make a difference."""
    return [
        {key: value for key, value in block.items() if key != "cache_control"}
        for block in blocks_of(content)
        if block["type"] != "thinking"
        and not block.get("text", "").startswith("x-anthropic-billing-header")
    ]


def _digest(body, length):
    loaded = [tool for tool in body.get("tools", ()) if not tool.get("defer_loading")]
    tools = sorted(
        json.dumps({k: v for k, v in tool.items() if k != "cache_control"}) for tool in loaded
    )
    messages = [(m["role"], _bare(m.get("content", []))) for m in body["messages"][:length]]
    whole = json.dumps([_bare(body.get("system", [])), tools, messages], sort_keys=True)
    return hashlib.sha256(whole.encode()).hexdigest()[:16]


def signed(body, content):
    """The blocks of an answer to `body`."""
    blocks = blocks_of(content)
    if not _binds(body["model"]) or all(block["type"] != "thinking" for block in blocks):
        return blocks
    seal = f" {body['model']} {_digest(body, len(body['messages']))}"
    return [
        block | {"signature": block["signature"] + seal} if block["type"] == "thinking" else block
        for block in blocks
    ]


def misfits(body):
    """The places of the messages with thinking that the model can read, and that no longer fits."""
    for at, message in enumerate(body["messages"]):
        for block in blocks_of(message.get("content", [])):
            _, *seal = block.get("signature", "").split(" ")
            if seal and _reads(body["model"], seal[0]) and seal[1] != _digest(body, at):
                yield at


def complaints(body, betas):
    binding = body.get("thinking", {}).get("block_binding", {})
    if binding and BETA not in betas:
        yield "thinking.block_binding: Extra inputs are not permitted"
    if binding.get("prefix_mismatch_behavior") != "drop_block":
        for at in misfits(body):
            yield f"messages.{at}: Invalid `signature` in `thinking` block: its prefix has changed"
