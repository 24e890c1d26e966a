"""The real client does one task against a strict mock of each provider, with Claude above it."""

import base64
import itertools
import json
import sys

import pytest

from tests.e2e.test_translated_client import PIXEL
from tests.support import configs, mcp_server
from tests.support.anthropic_api import Anthropic, in_order
from tests.support.anthropic_streams import thinking, tool_use
from tests.support.claude_code import bash, failing
from tests.support.providers import LINK, PROVIDERS, Strict, is_search, provider, search_results

TICKETS = f"mcp__tracker__{mcp_server.NAME}"
PDF = (
    b"%PDF-1.1\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
    b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
    b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n"
)
_SERVERS = {"tracker": {"command": sys.executable, "args": ["-P", mcp_server.__file__]}}
_ROW = {"model": "claude-auto", "label": "Auto", "behavesAs": configs.OPUS}
_SETTINGS = {
    "permissions": {"allow": ["WebSearch", "mcp__tracker"]},
    "modelPicker": {"options": [_ROW]},
}
OPTIONS = "--mcp-config", json.dumps({"mcpServers": _SERVERS}), "--settings", json.dumps(_SETTINGS)


def task(project):
    """Two failures send three turns to Claude. The last two turns have media in their past."""
    (project / "dot.png").write_bytes(base64.b64decode(PIXEL))
    (project / "page.pdf").write_bytes(PDF)
    steps = [
        [tool_use("ToolSearch", query=f"select:WebSearch,{TICKETS}")],
        [tool_use(TICKETS, title="Slow"), bash("echo one > one"), bash("echo two > two")],
        [failing()],
        [failing()],
        [bash("echo fixed > fixed")],
        [bash("true")],
        [bash("true")],
        [tool_use("WebSearch", query="trio")],
        [tool_use("Read", file_path=str(project / "dot.png"))],
        [tool_use("Read", file_path=str(project / "page.pdf"))],
    ]
    plays = [[thinking(f"Thought {at}."), "Next.", *calls] for at, calls in enumerate(steps)]
    return in_order(*plays, "All done.")


def history_of(seen):
    """Less the markers, and the two spellings of a lone text."""
    text = json.dumps(seen.json.get("messages") or seen.json["input"])
    messages = json.loads(text.replace(', "cache_control": {"type": "ephemeral"}', ""))
    for message in messages:
        match message.get("content"):
            case [{"type": "text", "text": said}]:
                message["content"] = said
    return messages


@pytest.mark.parametrize("other", PROVIDERS, ids=str)
async def test_a_task_goes_up_to_claude_and_down_again_unrefused(claude, serve, launch, other):
    script = task(claude.project)
    above = await serve(Anthropic(lambda s: search_results() if is_search(s) else script(s)))
    below = await serve(Strict(other, script))
    router = configs.tiers(
        "adaptive", capable_target=configs.OPUS, efficient_target="other", settle_turns=1
    )
    shunt = await launch(configs.upstream(above.url) + other.config(below.url) + router)

    outcome = await claude.run(shunt.url, "Do the task.", *OPTIONS)

    assert (above.handler.refusals, below.handler.refusals) == ([], [])
    assert outcome["result"] == "All done."
    assert {"one", "two", "fixed"} <= {path.name for path in claude.project.iterdir()}
    everything = sorted(above.seen + below.seen, key=lambda seen: seen.at)
    work = [seen for seen in everything if not is_search(seen)]
    with_media = "".join("e" if each in other.media else "C" for each in ("image", "document"))
    assert "".join("C" if seen in above.seen else "e" for seen in work) == "eeeeCCCee" + with_media
    assert [seen in below.seen for seen in everything if is_search(seen)] == [other.searches]
    for said in "Ticket 7: Slow", LINK, PIXEL[:20], base64.b64encode(PDF).decode():
        assert said.encode() in work[-1].body
    for upstream in above, below:
        pasts = [history_of(seen) for seen in work if seen in upstream.seen]
        assert all(after[: len(past)] == past for past, after in itertools.pairwise(pasts))


async def test_a_lone_model_is_told_what_it_cannot_be_given(claude, serve, launch):
    other = provider("groq-openai_chat")
    below = await serve(Strict(other, task(claude.project)))
    shunt = await launch(configs.upstream(below.url) + other.config(below.url))

    assert (await claude.run(shunt.url, "Go.", *OPTIONS, model="other"))["result"] == "All done."

    assert below.handler.refusals == []
    for said in b"has no web search", b"takes no images", b"takes no PDFs":
        assert said in below.seen[-1].body
