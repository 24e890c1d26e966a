"""A strict mock of each provider: what it refuses, and how its answers look.

The rules are from the providers' manuals and SDKs, and from bug reports against other gateways.
They are written apart from the gateway's table of dialects.
"""

import copy
import itertools
import json
import re
import uuid
from dataclasses import dataclass

from tests.support import anthropic_streams, configs, openai_rules, schema_rules
from tests.support.anthropic_streams import blocks_of
from tests.support.openai_api import error
from tests.support.openai_rules import Refused, require
from tests.support.openai_streams import DONE, chunk, data, pieces, reasoning_of, responses_stream
from tests.support.upstream import Answer, sse_answer

CHAT, RESPONSES, MESSAGES = "openai_chat", "responses", "anthropic"
LINK = "https://example.com/found"


@dataclass(frozen=True)
class Provider:
    dialect: str
    kind: str
    model: str
    media: str = "image"  # what it takes
    searches: bool = False
    refused: str = ""  # members of the request
    efforts: str = "low medium high"
    max_tokens: int = 131_072
    schemas: tuple = ()
    reasoning: str = "reasoning_content"  # where Chat has it
    id: str = "call_{random}"

    def __str__(self):
        return f"{self.dialect}-{self.kind}"

    def config(self, url, name="other", **keys):
        """An upstream, and a route of the same name to its model."""
        route = configs.table("[[routes]]", model=name, provider=name, upstream_model=self.model)
        return configs.upstream(url, name, self.kind, "none", dialect=self.dialect, **keys) + route


_ALL, _FIVE, _THREE = "image document", "low medium high xhigh max", "low high max"
_GPT = {"media": _ALL, "refused": "max_tokens temperature top_p", "max_tokens": 128_000}
_KIMI = {"efforts": _THREE, "refused": "temperature top_p", "schemas": (schema_rules.moonshot,)}
_GLM = {"media": "", "efforts": _THREE, "schemas": (schema_rules.no_references,)}
PROVIDERS = [
    Provider("openai", RESPONSES, "gpt-6-luna", searches=True, efforts=_FIVE, **_GPT),
    Provider(
        "openai", CHAT, "gpt-6-luna", efforts="none low medium high xhigh", reasoning="", **_GPT
    ),
    Provider("azure", RESPONSES, "gpt-6-astra", searches=True, efforts=_FIVE, **_GPT),
    Provider(
        "azure", CHAT, "gpt-5.6-terra", efforts="none low medium high xhigh", reasoning="", **_GPT
    ),
    Provider("openrouter", CHAT, "qwen/qwen3-coder", _ALL, efforts=_FIVE, reasoning="reasoning"),
    Provider(
        "openrouter",
        MESSAGES,
        "moonshotai/kimi-k3",
        _ALL,
        True,
        efforts=_FIVE,
        schemas=(schema_rules.moonshot,),
    ),
    Provider("deepseek", CHAT, "deepseek-flash", efforts=_THREE),
    Provider("deepseek", MESSAGES, "deepseek-v4-pro", "", True, efforts=_THREE),
    Provider("kimi", CHAT, "kimi-k3", id="functions.{name}:0", **_KIMI),
    Provider("kimi", MESSAGES, "kimi-k3", id="{name}:0", **_KIMI),
    Provider("glm", CHAT, "glm-5.3", **_GLM),
    Provider("glm", MESSAGES, "glm-5.3", **_GLM),
    Provider("minimax", CHAT, "MiniMax-M3", reasoning="<think>"),
    Provider("minimax", MESSAGES, "MiniMax-M2.7", "", efforts=_FIVE),
    Provider(
        "mistral",
        CHAT,
        "mistral-medium-latest",
        _ALL,
        refused="stream_options max_completion_tokens",
        efforts="none high",
        reasoning="content",
        id="{random:.9}",
    ),
    Provider(
        "gemini",
        CHAT,
        "gemini-3.8-flash",
        refused="prompt_cache_key",
        max_tokens=65_536,
        schemas=(schema_rules.gemini,),
        reasoning="",
        id="",
    ),
    Provider(
        "groq",
        CHAT,
        "openai/gpt-oss-120b",
        "",
        refused="prompt_cache_key",
        max_tokens=65_536,
        reasoning="reasoning",
    ),
    Provider("xai", RESPONSES, "grok-4.7", _ALL, True, "service_tier", schemas=(schema_rules.xai,)),
    Provider("xai", CHAT, "grok-4.7", schemas=(schema_rules.xai,)),
    Provider(
        "ollama", CHAT, "qwen3-coder", schemas=(schema_rules.no_references,), reasoning="reasoning"
    ),
    Provider("vllm", CHAT, "Qwen/Qwen3.8-27B", max_tokens=16_000, reasoning="reasoning"),
    Provider("llama.cpp", CHAT, "local", schemas=(schema_rules.llama_cpp,)),
]


def provider(name):
    return next(each for each in PROVIDERS if str(each) == name)


def is_search(seen):
    return any(tool.get("type", "").startswith("web_search") for tool in seen.json.get("tools", ()))


def search_results():
    """As Anthropic's API gives them."""
    id = f"srvtoolu_{uuid.uuid4().hex}"
    link = {"type": "web_search_result", "url": LINK, "title": "Found", "encrypted_content": "x"}
    return [
        {"type": "server_tool_use", "id": id, "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": id, "content": [link]},
        "One page.",
    ]


class Strict:
    """The handler. `script(seen)` gives Anthropic's blocks, as for the other mocks."""

    def __init__(self, provider, script=lambda seen: "ok"):
        self.provider, self.script = provider, script
        self.refusals = []
        self.call_members = {}  # what it adds to each of its tool calls
        self._thoughts = set()  # what it has said, which is all that it takes back
        self._signatures = set()

    async def __call__(self, seen):
        check, answer = {
            "/chat/completions": (self._check_chat, self._chat),
            "/responses": (self._check_responses, self._responses),
            "/v1/messages": (self._check_messages, self._messages),
        }[seen.path]
        try:
            self._check_any(seen)
            check(copy.deepcopy(seen.json))
        except Refused as refusal:
            self.refusals.append(str(refusal))
            return error(400, str(refusal))
        played = search_results() if is_search(seen) else self.script(seen)
        if isinstance(played, Answer):
            return played
        return answer(seen, [self._own(block, seen) for block in blocks_of(played)])

    def _own(self, block, seen):
        """A model calls a tool by the name that it was offered under."""
        if block["type"] == "thinking":
            block = block | {"signature": uuid.uuid4().hex}
            self._thoughts |= {block["thinking"], reasoning_of(block)}
            self._signatures.add(block["signature"])
        if block["type"] != "tool_use":
            return block
        offered = [tool.get("function", tool)["name"] for tool in seen.json["tools"]]
        [name] = [name for name in offered if name[:50] == block["name"][:50]]
        return block | {
            **self.call_members,
            "name": name,
            "id": self.provider.id.format(random=uuid.uuid4().hex, name=name),
        }

    def _check_any(self, seen):
        body, rules = seen.json, self.provider
        require(not (odd := body.keys() & rules.refused.split()), f"Unsupported parameter {odd}")
        limits = [body.get(f"max_{each}tokens", 0) for each in ("", "completion_", "output_")]
        require(max(limits) <= rules.max_tokens, f"the limit is at most {rules.max_tokens} tokens")
        nested = body.get("reasoning") or body.get("output_config") or {}
        effort = body.get("reasoning_effort") or nested.get("effort")
        require(effort in (None, *rules.efforts.split()), f"Unsupported effort {effort}")
        require(rules.searches or not is_search(seen), "it has no web search")
        types = set(re.findall(rb'"type": ?"(\w+)"', seen.body))
        images, documents = {b"image", b"image_url", b"input_image"}, {b"document", b"document_url"}
        require("image" in rules.media or not types & images, "it takes no image")
        documents |= {b"file", b"input_file"}
        require("document" in rules.media or not types & documents, "it takes no document")
        for tool in body.get("tools", ()):
            function = tool.get("function", tool)
            if schema := function.get("parameters") or function.get("input_schema"):
                require(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", function["name"]), "a bad tool name")
                for rule in schema_rules.common, *rules.schemas:
                    rule(schema)
        if rules.dialect in ("deepseek", "kimi", "glm") and self._thinks(body):
            choice = body.get("tool_choice", "auto")
            require(choice in ("auto", "none", {"type": "auto"}), "tool_choice is not supported")

    def _thinks(self, body):
        is_off = body.get("thinking", {}).get("type") == "disabled"
        return not is_off or self.provider.dialect != "deepseek"

    def _needs_thought(self, body):
        return self.provider.dialect in ("deepseek", "kimi") and self._thinks(body)

    def _check_chat(self, body):
        """Each provider's own members are checked and taken out. The rest must suit OpenAI."""
        dialect, messages = self.provider.dialect, body["messages"]
        is_openai = dialect in ("openai", "azure")
        if is_openai and body.get("tools"):
            require(body.get("reasoning_effort") == "none", "Function tools with reasoning_effort")
        if dialect in ("deepseek", "glm", "minimax"):
            wanted = body.get("response_format", {}).get("type")
            require(wanted != "json_schema", "This response_format type is unavailable")
        for before, message in itertools.pairwise([{"role": ""}, *messages]):
            roles = before["role"], message["role"]
            require(is_openai or roles[1] != "developer", "unknown variant `developer`")
            if dialect in ("mistral", "vllm", "llama.cpp"):
                require(roles != ("user", "user"), "Conversation roles must alternate")
            if dialect == "mistral":
                require(roles != ("tool", "user"), "Unexpected role 'user' after role 'tool'")
            if roles[1] == "assistant":
                self._check_assistant(message, self._needs_thought(body))
            elif dialect == "mistral" and isinstance(message["content"], list):
                require(all(part["type"] != "file" for part in message["content"]), "no file_id")
                message["content"] = [p for p in message["content"] if p["type"] != "document_url"]
        body.pop({"deepseek": "thinking", "openrouter": "reasoning"}.get(dialect), None)
        openai_rules.check_chat(body, max_id=40 if is_openai else 128)

    def _check_assistant(self, message, needs_thought):
        dialect, field = self.provider.dialect, self.provider.reasoning
        require(not needs_thought or message.get(field), f"{field} is missing")
        if field.startswith("reasoning"):
            require(message.pop(field, " ") in {*self._thoughts, " "}, "another model's reasoning")
        if field == "content" and isinstance(message["content"], list):
            message["content"] = [part for part in message["content"] if part["type"] == "text"]
        if dialect == "openrouter":
            for detail in message.pop("reasoning_details", ()):
                require(detail["signature"] in self._signatures, "Corrupted thought signature")
        for at, call in enumerate(message.get("tool_calls", ())):
            if dialect == "mistral":
                require(re.fullmatch("[A-Za-z0-9]{9}", call["id"]), "an id must have a length of 9")
            if dialect == "gemini":
                seal = call.pop("extra_content", {}).get("google", {}).get("thought_signature")
                known = {*self._signatures, "skip_thought_signature_validator"}
                require(seal in known or (at and not seal), "missing a thought_signature")

    def _check_responses(self, body):
        for tool in body.get("tools", ()):
            if self.provider.dialect == "xai" and tool["type"] == "web_search":
                require(tool.keys() <= {"type", "filters"}, "Argument not supported")
        openai_rules.check_responses(body, self._thoughts)

    def _check_messages(self, body):
        require("safeguards" not in body, "safeguards: Extra inputs are not permitted")
        require(all("defer_loading" not in tool for tool in body.get("tools", ())), "defer_loading")
        calls = openai_rules.Calls(max_id=256)
        for message in body["messages"]:
            require(message.keys() == {"role", "content"}, "Extra inputs are not permitted")
            require(message["role"] != "system", "unknown variant `system`")
            blocks = blocks_of(message["content"])
            types = [block["type"] for block in blocks]
            if self._needs_thought(body) and "tool_use" in types:
                require("thinking" in types, "The `content[].thinking` must be passed back")
            for block in blocks:
                self._check_block(block, calls)
        calls.settled()

    def _check_block(self, block, calls):
        known = "text image document thinking tool_use tool_result".split()
        require(block["type"] in known, f"unknown variant `{block['type']}`")
        if block["type"] == "thinking":
            require(block["signature"] in {*self._signatures, ""}, "Invalid signature")
        elif block["type"] == "tool_use":
            is_own = self.provider.dialect == "kimi"
            require(is_own or re.fullmatch(r"[\w-]+", block["id"]), "a bad tool_use.id")
            calls.call(block["id"], block["name"], "{}")
        elif block["type"] == "tool_result":
            calls.result(block["tool_use_id"])
            for inner in blocks_of(block.get("content", [])):
                self._check_block(inner, calls)

    def _messages(self, seen, blocks):
        return anthropic_streams.reply(seen, blocks)

    def _responses(self, seen, blocks):
        if is_search(seen):
            action = {"type": "search", "query": "q"}
            if "web_search_call.action.sources" in seen.json.get("include", ()):
                action["sources"] = [{"type": "url", "url": LINK}]
            blocks[:2] = [{"type": "web_search_call", "id": "ws_1", "action": action}]
        phase = {"phase": "commentary" if blocks[-1]["type"] == "tool_use" else "final_answer"}
        phase = {} if self.provider.dialect == "xai" else phase
        return sse_answer(responses_stream([block | phase for block in blocks]))

    def _chat(self, seen, blocks):
        frames, calls = [], [block for block in blocks if block["type"] == "tool_use"]
        for block in blocks:
            if block["type"] == "thinking":
                frames += self._chat_thought(block)
            elif block["type"] == "text":
                frames += [chunk(content=piece) for piece in pieces(block["text"])]
        for index, block in enumerate(calls):
            function = {"name": block["name"], "arguments": json.dumps(block["input"])}
            call = {"index": index, "id": block["id"], "function": function}
            if self.provider.dialect == "gemini":
                del call["index"]
                if not index:
                    self._signatures.add(seal := uuid.uuid4().hex)
                    call["extra_content"] = {"google": {"thought_signature": seal}}
            frames.append(chunk(tool_calls=[call]))
        usage = {"usage": {"prompt_tokens": 1000, "completion_tokens": 20}}
        usage = {"x_groq": usage} if self.provider.dialect == "groq" else usage
        finish = "tool_calls" if calls and self.provider.dialect != "gemini" else "stop"
        stream = b"".join([*frames, chunk(finish), data({"choices": [], **usage}), DONE])
        return sse_answer([stream.replace(b"chatcmpl-abc123", uuid.uuid4().hex.encode())])

    def _chat_thought(self, block):
        thought, field = block["thinking"], self.provider.reasoning
        if field == "<think>":
            return [chunk(content=piece) for piece in pieces(f"<think>{thought}</think>\n\n")]
        if field == "content":
            return [chunk(content=[{"type": "thinking", "thinking": blocks_of(thought)}])]
        if self.provider.dialect == "openrouter":
            detail = {"type": "reasoning.text", "text": thought, "signature": block["signature"]}
            return [chunk(reasoning=thought, reasoning_details=[detail])]
        return [chunk(**{field: thought})] if field else []
