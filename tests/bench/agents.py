"""Times the translated endpoints beside Switchyard, with a Claude upstream.

The sessions are those of the other rows, written as Codex CLI and opencode would send them.
Thinking becomes text, since each gateway has its own form for it. The delay is the time to the
answer's first word, less the same for the Messages request sent straight to the mock.
"""

import itertools
import json
import re
import time
from contextlib import ExitStack, closing
from statistics import median

from tests.bench.client import Answer, Client, Wrong
from tests.bench.gateways import running
from tests.bench.mock import PIECE, WORDS
from tests.support.anthropic_streams import blocks_of, compact

HEAD = (
    "Translated turn | Request | shunt delay, ms | Switchyard delay, ms | Times lower"
    " | shunt CPU, ms | Switchyard CPU, ms | Turns timed"
)
_WARM_UP_TURNS, _MIN_TURNS = 5, 10
_TEXT = re.compile(rb'"(?:delta|content)":"([^"]*)"')


def _parts(body):
    """Yield the role and the block for each block of a Messages request."""
    for block in blocks_of(body["system"]):
        yield "system", block
    for message in body["messages"]:
        for block in blocks_of(message["content"]):
            yield message["role"], block


def _words(block):
    return block.get("text") or block["thinking"]


def _function(tool):
    return {key: tool[key] for key in ("name", "description")} | {
        "parameters": tool["input_schema"]
    }


def _call(block):
    return {"name": block["name"], "arguments": compact(block["input"]).decode()}


def as_responses(body):
    """Return the path, the session's header and the fields that Codex CLI would send."""
    items = []
    for role, block in _parts(body):
        if block["type"] == "tool_use":
            items.append({"type": "function_call", "call_id": block["id"], **_call(block)})
        elif block["type"] == "tool_result":
            result = {"call_id": block["tool_use_id"], "output": block["content"]}
            items.append({"type": "function_call_output", **result})
        else:
            type = "output_text" if role == "assistant" else "input_text"
            role = "developer" if role == "system" else role
            content = [{"type": type, "text": _words(block)}]
            items.append({"type": "message", "role": role, "content": content})
    tools = [{"type": "function", **_function(tool)} for tool in body["tools"]]
    return "/v1/responses", "session-id", {"input": items, "tools": tools, "store": False}


def as_chat(body):
    """The same for opencode, which moves a cache marker along with its last two messages."""
    messages = []
    for role, block in _parts(body):
        if block["type"] == "tool_use":
            call = {"id": block["id"], "type": "function", "function": _call(block)}
            messages[-1]["tool_calls"] = [call]
        elif block["type"] == "tool_result":
            result = {"tool_call_id": block["tool_use_id"], "content": block["content"]}
            messages.append({"role": "tool", **result})
        else:
            messages.append({"role": role, "content": _words(block)})
    for message in messages[-2:]:
        message["cache_control"] = {"type": "ephemeral"}
    tools = [{"type": "function", "function": _function(tool)} for tool in body["tools"]]
    fields = {"max_tokens": 32_000, "messages": messages, "tools": tools}
    return "/v1/chat/completions", "x-opencode-session-id", fields


def _request(turn, written_as):
    path, session_header, fields = written_as(json.loads(turn.body))
    body = compact({"model": "claude-auto", "stream": True, **fields})
    head = (
        f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
        f"authorization: Bearer sk-ant-api03-dummy\r\n{session_header}: {turn.session}\r\n"
        f"content-length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def _ask(client, request):
    client.answer = Answer()
    client.sock.sendall(request)
    while not client.answer.is_whole:
        client.receive()
    return client.answer


def _first_word_ms(answer):
    at = next(at for at, data in answer.reads if WORDS[:PIECE].encode() in data)
    return (at - answer.sent_at) / 1e6


def _check(answer, turn, request, setup):
    """The answer must be the mock's, which ends with a receipt for the request that it got."""
    said = b"".join(_TEXT.findall(b"".join(data for _, data in answer.reads))).decode()
    model, ticket, size = said.removeprefix(WORDS).split()[:3]
    if (model, ticket) != (setup.efficient, turn.ticket) or int(size) < 0.9 * len(request):
        raise Wrong(f"{setup.name} sent {model} {size} of {len(request)} bytes, up to {ticket}")


def row(mock_port, setups, workload, written_as, seconds):
    """Return the cells of one row, from the delays on. `setups` are shunt's and Switchyard's."""
    with ExitStack() as stack:
        gateways = [stack.enter_context(running(setup)) for setup in setups]
        direct = stack.enter_context(closing(Client(mock_port)))
        orders = itertools.cycle(itertools.permutations(gateways))
        samples, deadline = [], time.monotonic() + seconds
        for turn in itertools.chain.from_iterable(workload):
            request, measured = _request(turn, written_as), {}
            for gateway in next(orders):
                before = gateway.cpu_ms()
                answer = _ask(gateway.client, request)
                time.sleep(0.002)  # for the gateway to finish its bookkeeping
                measured[gateway.setup.name] = _first_word_ms(answer), gateway.cpu_ms() - before
                _check(answer, turn, request, gateway.setup)
            if turn.is_timed:
                waits, cpu = zip(*(measured[setup.name] for setup in setups), strict=True)
                samples.append((*waits, _first_word_ms(direct.ask(turn)), *cpu))
            if time.monotonic() > deadline and len(samples) >= _WARM_UP_TURNS + _MIN_TURNS:
                break
    samples = samples[_WARM_UP_TURNS:]
    ours, theirs, direct, our_cpu, their_cpu = map(median, zip(*samples, strict=True))
    ours, theirs = ours - direct, theirs - direct
    return (
        f"{ours:.2f} | {theirs:.2f} | {theirs / ours:.1f}"
        f" | {our_cpu:.2f} | {their_cpu:.2f} | {len(samples)}"
    )
