"""The real clients, through a real gateway, to an upstream that has WebSockets."""

import re

from tests.cli.commands import User
from tests.e2e.test_codex import codex
from tests.support import configs
from tests.support.anthropic_api import Anthropic, in_order
from tests.support.anthropic_streams import blocks_of, thinking, tool_use
from tests.support.chatgpt import ChatGPT, plan_config
from tests.support.claude_code import bash, failing
from tests.support.openai_api import OpenAI
from tests.support.openai_streams import responses_stream
from tests.support.responses_socket import SocketMode, as_the_model_sees
from tests.support.upstream import CUT, sse_answer
from tests.upstream.websocket.rig import config

STEPS = 20


def task(project, failures=()):
    """Twenty steps that write, read, edit and run things, and then a last word."""
    plays = []
    for at in range(STEPS):
        path = str(project / f"file-{at // 4}")
        call = [
            tool_use("Write", file_path=path, content="old é\n"),
            tool_use("Read", file_path=path),
            tool_use("Edit", file_path=path, old_string="old", new_string="new"),
            bash(f"echo {at} >> steps"),
        ][at % 4]
        call = failing() if at in failures else call
        plays.append([thinking(f"Thought {at}."), "Next.", call | {"id": f"call_{at}"}])
    return [*plays, "All done."]


def check_the_work(project):
    assert (project / "file-4").read_text() == "new é\n"
    assert (project / "steps").read_text().split()[-1] == "19"


async def test_claude_code_continues_every_turn_but_the_first_and_the_model_sees_no_difference(
    claude, serve, launch
):
    asked = []
    for websocket in True, False:
        claude.start_afresh({})
        for path in claude.project.iterdir():
            path.unlink()
        api = SocketMode(OpenAI(in_order(*task(claude.project))))
        shunt = await launch(config(f"{(await serve(api)).url}/v1", websocket=websocket))
        session = "--session-id", "00000000-0000-4000-8000-000000000001"

        outcome = await claude.run(shunt.url, "Do the task.", *session, model="gpt")

        assert (outcome["result"], api.refusals, api.handler.refusals) == ("All done.", [], [])
        check_the_work(claude.project)
        asked.append(api.asked)
        if websocket:
            metrics = (await shunt.http.get("/metrics")).text
            continued = float(re.search(r'sent="continued"} (\S+)', metrics)[1])
            assert continued == api.hows.count("continued") == STEPS
            shunt.process.terminate()  # An idle socket must not hold up a shutdown.
            assert await shunt.process.wait() == 0

    on_socket, on_http = ([as_the_model_sees(each.body) for each in run] for run in asked)
    assert len(on_socket) == STEPS + 1
    assert on_socket == on_http


async def test_dropped_sockets_a_change_of_tier_and_a_refreshed_login_lose_no_turn(
    claude, serve, launch
):
    plays, played = task(claude.project, failures=(7, 8, 9, 10)), []

    def script(seen):
        at = len(played)
        if at == 2 and "cut" not in troubles:  # in mid-answer, so the client has to retry
            troubles.append("cut")
            return sse_answer([*responses_stream(blocks_of("Half an answer."))[:3], 0.05, CUT])
        if at == 5:
            api.sockets[-1].drops_on_next_read = True
        if at == 17:
            chatgpt.access.clear()
        played.append("plan" if "input" in seen.json else "claude")
        return plays[at]

    troubles, chatgpt = [], ChatGPT(script)
    api = SocketMode(chatgpt)
    above, chatgpt.url = await serve(Anthropic(script)), (await serve(api)).url
    chatgpt.sign_in(User(claude.home).home)
    text = configs.upstream(above.url) + plan_config(f"{chatgpt.url}/v1", websocket=True)
    text += configs.tiers(
        "adaptive", capable_target=configs.OPUS, efficient_target="plan", settle_turns=1
    )
    shunt = await launch(text, env={"HOME": str(claude.home)})

    outcome = await claude.run(shunt.url, "Do the task.")

    assert (outcome["result"], len(played)) == ("All done.", STEPS + 1)
    assert api.refusals == chatgpt.refusals == above.handler.refusals == []
    check_the_work(claude.project)
    assert ("claude" in played, played[-1], chatgpt.refreshes) == (True, "plan", 1)
    assert (api.hows.count("http"), api.hows[-1]) == (1, "continued")


async def test_codex_cli_continues_its_turns(claude, serve, launch):
    calls = [tool_use("exec_command", cmd=f"echo {at} >> steps") for at in range(3)]
    script = in_order(*([thinking("Hm."), "Next.", call] for call in calls), "All done.")

    async def model(seen):
        return sse_answer(responses_stream(blocks_of(script(seen))))

    api = SocketMode(model)
    shunt = await launch(config(f"{(await serve(api)).url}/v1"))

    done = await codex(claude, shunt)

    assert done.stdout == b"All done.\n", done.stderr.decode()
    assert (api.hows, api.refusals) == (["whole", *["continued"] * 3], [])
