"""Requests shaped like Claude Code's."""

import json

from tests.support.anthropic_streams import blocks_of, text, tool_use

MARKER = {"type": "ephemeral"}
LONG_MARKER = MARKER | {"ttl": "1h"}
BETAS = (
    "claude-code-20250219,interleaved-thinking-2025-05-14,context-management-2025-06-27,"
    "mid-conversation-tool-changes-2026-07-01,effort-2025-11-24"
)
# The error result of a call that the user turned down with a remark.
DECLINED = "The user doesn't want to proceed with this tool use. [...] the user said:\nNot there."


def user(*content):
    return {"role": "user", "content": blocks_of(content)}


def assistant(*content):
    return {"role": "assistant", "content": blocks_of(content)}


def system(content):
    return {"role": "system", "content": content}


def tool_result(id, content="ok", *, failed=False):
    result = {"tool_use_id": id, "type": "tool_result", "content": content}
    return result | {"is_error": True} if failed else result


def tool(name, description="A tool."):
    return {"name": name, "description": description, "input_schema": {"type": "object"}}


def history(notation="", prompt="Fix the build."):
    """A prompt, then an exchange for each word of a notation like "Read Bash! Read+Grep text".

    `!` fails a call, `+` joins parallel calls, and `text` is an answer and the human's next prompt.
    A longer notation extends the history of a shorter one.
    """
    messages = [user(prompt)]
    for step, word in enumerate(notation.split()):
        if word == "text":
            messages += [assistant(f"Answer {step}."), user(f"Prompt {step}.")]
            continue
        calls = {f"toolu_{step}_{at}": name for at, name in enumerate(word.split("+"))}
        messages += [
            assistant(*(tool_use(name.rstrip("!"), id) for id, name in calls.items())),
            user(*(tool_result(id, failed=name.endswith("!")) for id, name in calls.items())),
        ]
    return messages


def marked(message, marker=MARKER):
    *blocks, last = blocks_of(message["content"])
    return message | {"content": [*blocks, last | {"cache_control": marker}]}


def request(messages="", model="claude-auto", *, marker=MARKER, **fields):
    """A turn's body, from messages or their notation. A field that is None is left out."""
    *earlier, last = history(messages) if isinstance(messages, str) else messages
    cached = {"cache_control": marker} if marker else {}
    body = {
        "model": model,
        "messages": [*earlier, marked(last, marker) if marker else last],
        "system": [
            text("x-anthropic-billing-header: cc_version=2.1.358.b47; cc_entrypoint=cli;"),
            text("You are a coding agent.") | cached,
            text("Work in the user's project.") | cached,
        ],
        "tools": [tool(name) for name in ("Agent", "Bash", "Edit", "Read", "Write")],
        "metadata": {"user_id": json.dumps({"device_id": "0" * 64})},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "stream": True,
    }
    return {key: value for key, value in (body | fields).items() if value is not None}


def login(account="account-1", token="dummy-login", marker=LONG_MARKER):
    """The headers, and the arguments of `request`, that a Claude login has in place of a key's.

    A subscriber's requests usually have one-hour markers, and a Console sign-in's have `MARKER`.
    """
    said = {"authorization": f"Bearer {token}", "x-api-key": None}
    fields = {"metadata": {"user_id": json.dumps({"account_uuid": account})}, "marker": marker}
    return said | {"anthropic-beta": f"{BETAS},oauth-2025-04-20"}, fields


def headers(session="session-1", agent=None, **hints):
    """A hint such as `request_class="auxiliary"` is named without its `x-claude-code-`."""
    hints = {"session_id": session, "agent_id": agent} | hints
    return {
        "accept": "application/json",
        "content-type": "application/json",
        "user-agent": "claude-cli/2.1.358 (external, cli)",
        "anthropic-beta": BETAS,
        "anthropic-version": "2023-06-01",
        "x-api-key": "dummy-key",
        "x-app": "cli",
    } | {f"x-claude-code-{k.replace('_', '-')}": v for k, v in hints.items() if v is not None}
