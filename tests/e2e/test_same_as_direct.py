"""One script, run by the real client directly on Opus and through `shunt claude`.

The upstream must get the same requests both ways, with a key and with a subscription's login, and
for sub-agents, searches, hooks and compaction too. The exceptions are the choice of tier and these,
which `without_known_losses` takes out. docs/workstation.md says what they cost.

- The client does not ask for the shared cache of its system prompt.
- The model is told that it is `claude-auto`, and is not given a paragraph about Opus 5.6's
  training.
- A prompt hook's request has no thinking blocks.
- The betas in `ONLY_FOR_ANTHROPIC` are missing, as are `diagnostics` and some attribution fields
  and headers. The API then does not explain a cache miss; no other effect is known.
- Answers are fetched uncompressed.
"""

import json
import re

import pytest

from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import blocks_of, thinking, tool_use
from tests.support.claude_code import LOGIN, bash, playing

OPUS, SONNET, HAIKU = "claude-opus-5-6", "claude-sonnet-5-6", "claude-haiku-5-5"

# Without this, the client would take the mock for one more gateway.
AS_IF_ANTHROPIC = {"_CLAUDE_CODE_ASSUME_FIRST_PARTY_BASE_URL": "1"}
SETTINGS = {
    "hooks": {"Stop": [{"hooks": [{"type": "prompt", "prompt": "Is the work done?"}]}]},
    "permissions": {"allow": ["WebSearch"]},
}
PLAYS = {
    "Fix the build.": [
        [thinking("A long output first."), bash("seq 3000")],
        tool_use("Agent", description="Look", prompt="List the files.", subagent_type="Explore"),
        tool_use("Agent", description="Count", prompt="Count the files.", model="haiku"),
        tool_use("ToolSearch", query="select:WebSearch"),
        tool_use("WebSearch", query="build errors"),
        "The build is fixed.",
    ],
    "List the files.": [[thinking("With ls."), bash("ls")], "There are none."],
    "Count the files.": ["None."],
    "Anything else?": ["No."],
}
STEPS = [["Fix the build."], ["Anything else?", "--continue"], ["/compact", "--continue"]]

ONLY_FOR_ANTHROPIC = (
    "cache-diagnosis-",
    "claude-code-side-query-",
    "prompt-caching-scope-",
    "thinking-binding-controls-",
    "tool-provenance-",
)
HEADERS_ONLY_FOR_ANTHROPIC = (
    "x-cc-compaction-request",
    "x-claude-code-sandy-plover",
    "x-client-request-id",
)
HEADERS_OF_THE_RUN = ("host", "content-length", "x-claude-code-prev-tool-durations")
HEADERS_OF_THE_HOP = ("connection", "accept-encoding")  # the gateway reads answers uncompressed

# Each is (pattern, replacement), for the request as JSON.
OF_THE_RUN = [
    (r'("signature": ")[^"]+', r"\1SIGNED"),  # it covers the model, and the prompt before it
    (r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{64}|\ba[0-9a-f]{16}\b", "ID"),
    (r"(duration_ms|subagent_tokens): \d+", r"\1"),
]
NAMES_OF_THE_MODEL = [
    (r"Co-Authored-By: Claude (Opus 5\.6|Code)", "Co-Authored-By"),
    (r"the model (named Opus 5\.6\. The exact model ID is claude-opus-5-6|claude-auto)", "it"),
    (r"\\n\\nThe training of Opus 5\.6 [^\\\"]*", ""),
    (rf"{OPUS}|{SONNET}|claude-auto", "TIER"),
]


def kind(seen):
    return seen.headers["x-claude-code-request-class"]


def without_known_losses(seen):
    body, headers = json.loads(seen.body), dict(seen.headers)
    betas = headers["anthropic-beta"].split(",")
    headers["anthropic-beta"] = sorted(b for b in betas if not b.startswith(ONLY_FOR_ANTHROPIC))
    for name in (*HEADERS_ONLY_FOR_ANTHROPIC, *HEADERS_OF_THE_RUN, *HEADERS_OF_THE_HOP):
        headers.pop(name, None)
    body.pop("diagnostics", None)

    # Directly, the first block has more fields, and the rest is cut where the shared cache ends.
    attribution, *prompt = body["system"]
    body["system"] = {
        "attribution": re.sub(r" (cch|cc_(prompt|turn|prev)_\w+)=[^;]*;", "", attribution["text"]),
        "text": "\n\n".join(block["text"] for block in prompt),
        "last marker": prompt[-1].get("cache_control"),
    }
    if seen.model == HAIKU and kind(seen) == "auxiliary":  # a hook is not sent the thinking
        for message in body["messages"]:
            blocks = blocks_of(message["content"])
            message["content"] = [block for block in blocks if block["type"] != "thinking"]

    text = json.dumps({"url": seen.url.raw_path.decode(), "headers": headers, "body": body})
    for pattern, replacement in (*OF_THE_RUN, *NAMES_OF_THE_MODEL):
        text = re.sub(pattern, replacement, text)
    return json.dumps(json.loads(text), indent=1, sort_keys=True).replace("\\n", "\n").splitlines()


@pytest.mark.parametrize("credential", [{}, LOGIN], ids=["key", "login"])
async def test_the_upstream_gets_the_same_as_without_the_gateway(claude, serve, launch, credential):
    def script(seen):
        is_hook = "format" in seen.json.get("output_config", {})
        return '{"ok": true}' if is_hook else playing(PLAYS)(seen)

    apis = [Anthropic(script), Anthropic(script)]
    direct, behind = [await serve(api) for api in apis]
    router = configs.tiers("adaptive", capable_target=OPUS, efficient_target=SONNET)
    shunt = await launch(configs.upstream(behind.url) + router)

    claude.start_afresh(SETTINGS)
    for step in STEPS:
        await claude.run(direct.url, *step, model=OPUS, env=credential | AS_IF_ANTHROPIC)
    claude.start_afresh(SETTINGS)
    for step in STEPS:
        await claude.run_through(shunt, *step, env=credential)

    wanted, got = ([seen for seen in each.seen if seen.body] for each in (direct, behind))
    assert {(kind(seen), seen.model) for seen in wanted} == {
        *((name, OPUS) for name in ("main", "subagent", "auxiliary", "compaction")),
        *((name, HAIKU) for name in ("subagent", "auxiliary")),
    }
    assert ("oauth" in wanted[0].headers["anthropic-beta"]) == bool(credential)
    assert got[0].model == (OPUS if credential else SONNET)
    assert [api.refusals for api in apis] == [[], []]
    assert [kind(seen) for seen in got] == [kind(seen) for seen in wanted]
    for ours, theirs in zip(got, wanted, strict=True):
        assert without_known_losses(ours) == without_known_losses(theirs), kind(ours)
