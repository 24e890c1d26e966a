"""The real client does a task through the stage router."""

from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import thinking, tool_use
from tests.support.claude_code import bash, failing, playing, turns
from tests.support.configs import CAPABLE, EFFICIENT


async def test_failures_move_a_session_up_but_not_its_sub_agent_and_it_can_be_continued(
    claude, serve, launch
):
    notes = claude.project / "notes.txt"
    delegation = tool_use(
        "Agent", description="Look around", prompt="List the files.", subagent_type="Explore"
    )
    plays = {
        "Fix the build.": [
            [thinking("Notes first."), tool_use("Write", file_path=str(notes), content="naïve\n")],
            failing(),
            [thinking("Once more."), "Trying again.", failing()],
            [thinking("This needs a look around."), delegation],
            "The build is fixed.",
        ],
        "List the files.": [bash("ls"), "There is one file."],
        "Anything else?": ["No."],
    }
    api = Anthropic(playing(plays))
    upstream = await serve(api)
    shunt = await launch(configs.upstream(upstream.url) + configs.tiers())

    first = await claude.run(shunt.url, "Fix the build.")
    assert first["result"] == "The build is fixed."
    assert notes.read_text() == "naïve\n"
    assert [(s.headers["x-claude-code-request-class"], s.model) for s in turns(upstream)] == [
        *[("main", EFFICIENT)] * 3,
        ("main", CAPABLE),
        *[("subagent", EFFICIENT)] * 2,
        ("main", CAPABLE),
    ]

    # With no --model, the client asks for the id that the last answer carried.
    second = await claude.run(shunt.url, "Anything else?", "--continue", model=None)
    assert (second["result"], second["session_id"]) == ("No.", first["session_id"])
    assert list(second["modelUsage"]) == ["claude-auto"]
    assert [seen.model for seen in turns(upstream)[7:]] == [CAPABLE]
    assert [session["model"] for session in (await shunt.status())["sessions"]] == ["claude-auto"]
    assert api.refusals == []
    # The move up is the only cache miss, also with a sub-agent and across the two runs.
    [session] = (await shunt.status())["sessions"]
    misses = [turn["miss"]["cause"] for turn in session["timeline"] if turn.get("miss")]
    assert misses == ["model_changed"]


async def test_the_clients_requests_are_fitted_to_an_older_model_without_hint_headers(
    claude, serve, launch
):
    answers = iter([[thinking("A command."), bash("echo hello")], "It printed hello."])
    api = Anthropic(lambda seen: next(answers) if seen.json.get("tools") else "A title")
    upstream = await serve(api)
    older = configs.tiers(efficient_target="claude-haiku-4-5")
    shunt = await launch(configs.upstream(upstream.url) + older)

    report = await claude.run(shunt.url, "Greet.", env={"CLAUDE_CODE_GATEWAY_HINT_HEADERS": "0"})
    assert (report["result"], api.refusals) == ("It printed hello.", [])
    assert set(upstream.models) == {"claude-haiku-4-5"}
    assert turns(upstream) == []
