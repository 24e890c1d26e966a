"""The real client, behind a tier that is not Claude."""

import base64

import pytest

from tests.support import configs
from tests.support.anthropic_api import Anthropic, in_order
from tests.support.anthropic_streams import frame, frames, message, thinking, tool_use
from tests.support.openai_api import OpenAI, error
from tests.support.openai_streams import chat_stream, responses_stream
from tests.support.upstream import sse_answer

pytestmark = pytest.mark.parametrize("kind", ["openai_chat", "responses"])

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="  # noqa: E501


@pytest.fixture
def stage(serve, launch, kind):
    """Both tiers take their lines from one script. Gives the gateway and the two upstreams."""

    async def stage(*plays):
        script = in_order(*plays)
        claude, other = await serve(Anthropic(script)), await serve(OpenAI(script))
        shunt = await launch(
            configs.upstream(claude.url)
            + configs.upstream(other.url, "other", kind, auth="none")
            + configs.table("[[routes]]", model="cheap", provider="other")
            + configs.tiers("adaptive", efficient_target="cheap", settle_turns=1)
        )
        return shunt, claude, other

    return stage


def bash(command, id=None):
    return tool_use("Bash", id, command=command)


async def test_a_task_moves_to_claude_and_back(claude, stage, kind):
    picture, report = claude.project / "dot.png", claude.project / "report.txt"
    picture.write_bytes(base64.b64decode(PIXEL))
    look = tool_use("Read", "functions.Read:0", file_path=str(picture))
    shunt, capable, cheap = await stage(
        [thinking("cheap thought"), "Looking.", look, bash("echo é > one", "functions.Bash:1")],
        ["\n\n", bash("exit 1", "functions.Bash:1")],
        bash("exit 2", "i" * 70),
        [thinking("dear thought"), tool_use("Write", file_path=str(report), content="fixed")],
        tool_use("Agent", description="Count", prompt="Count.", subagent_type="general-purpose"),
        [thinking("child's thought"), bash("echo child > two")],
        "The child counted.",
        tool_use("ToolSearch", query="select:NotebookEdit"),
        "All done.",
    )

    outcome = await claude.run(shunt.url, "Do the task.")

    assert outcome["result"] == "All done."
    written = [(claude.project / name).read_text() for name in ("one", "two", "report.txt")]
    assert written == ["é\n", "child\n", "fixed"]
    assert capable.handler.refusals == cheap.handler.refusals == []
    turns = sorted(capable.seen + cheap.seen, key=lambda seen: seen.at)
    assert [seen.model for seen in turns] == ["cheap"] * 3 + [configs.CAPABLE] + ["cheap"] * 5

    on_claude, last = capable.seen[0].body, cheap.seen[-1].body
    assert b'"image"' in on_claude
    assert b"cheap thought" not in on_claude
    assert b"dear thought" not in last
    for kept in b"cheap thought", b"functions.Read:0", b"data:image/", b"The child counted.":
        assert kept in last
    offered = [b'"name":"NotebookEdit"' in seen.body for seen in cheap.seen[-2:]]
    assert offered == [False, True]

    history = "messages" if kind == "openai_chat" else "input"
    before, after = cheap.seen[2].json[history], cheap.seen[3].json[history]
    assert after[: len(before)] == before


async def test_a_call_whose_stream_was_cut_is_not_run(claude, stage, kind):
    stream = chat_stream if kind == "openai_chat" else responses_stream
    every_argument = stream([bash("touch cut")])[:-3]
    shunt, _, cheap = await stage(sse_answer(every_argument), bash("touch whole"), "Done.")

    assert (await claude.run(shunt.url, "Go.", model="cheap"))["result"] == "Done."
    assert [path.name for path in claude.project.iterdir()] == ["whole"]
    assert cheap.handler.refusals == []


async def test_an_overflow_makes_the_client_compact(claude, stage):
    too_long = error(400, "That is too much.", code="context_length_exceeded")
    steps = [bash(f"echo {step}") for step in range(3)]
    shunt, _, cheap = await stage(*steps, too_long, "<summary>Echoed.</summary>", "Done.")

    assert (await claude.run(shunt.url, "Go.", model="cheap"))["result"] == "Done."
    assert b"Echoed." in cheap.seen[-1].body
    assert cheap.handler.refusals == []


def approved(call):
    """An answer of Anthropic's, whose safety check has passed the call."""
    verdicts = {call["id"]: {"type": "evaluated", "outcome": "not_flagged"}}
    check = {"type": "dangerous_tool_use", "status": {"type": "available", "tool_uses": verdicts}}
    delta = {"stop_reason": "tool_use", "stop_sequence": None, "safeguard_results": [check]}
    *blocks, _, stop = frames(message(call))
    return sse_answer(
        [*blocks, frame("message_delta", delta=delta, usage={"output_tokens": 9}), stop]
    )


async def test_in_auto_mode_only_claude_can_get_a_command_approved(claude, stage):
    def create(name):
        return bash(f"python3 -c \"open('{name}', 'w')\"")

    edit = tool_use("Write", file_path=str(claude.project / "edited"), content="x")
    plays = edit, create("first"), create("second"), approved(create("checked")), "Done."
    shunt, capable, cheap = await stage(*plays)

    outcome = await claude.run(shunt.url, "Go.", "--permission-mode", "auto")

    assert sorted(path.name for path in claude.project.iterdir()) == ["checked", "edited"]
    assert len(outcome["permission_denials"]) == 2
    assert "safeguards" in capable.seen[0].json
    assert not any("safeguards" in seen.json for seen in cheap.seen)
