"""The real Codex CLI, opencode and OpenAI's SDK, on models that do not speak their protocol."""

import base64
import itertools
import json
import subprocess
import sys
from contextlib import asynccontextmanager

import openai
import pydantic
import pytest
import trio

from tests.support import mcp_server
from tests.support.anthropic_api import in_order
from tests.support.anthropic_binding import misfits
from tests.support.anthropic_streams import blocks_of, error, thinking, tool_use
from tests.support.configs import OPUS, SONNET, TODAYS, router, table, tiers, upstream
from tests.support.openai_clients import KEY, PNG, StrictClaude
from tests.support.process import SHUNT
from tests.support.providers import Strict, provider, search_results

CHILD, SUMMARY = "Do the child's task.", "The work so far is summed up."
PATCH = "*** Begin Patch\n*** Add File: made\n+by a patch\n*** End Patch\n"
ENV = {
    "ANTHROPIC_API_KEY": KEY,
    "OPENAI_API_KEY": "sk-SECRET",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
}


class Play:
    """Plays the model. A step is content, or a function that makes it from the request."""

    def __init__(self, *steps):
        self.steps, self.main, self.children = list(steps), [], []

    def __call__(self, seen):
        if not seen.json.get("tools"):
            return SUMMARY
        if CHILD in json.dumps(seen.json["messages"][0]):
            self.children.append(seen)
            return "The child is done."
        self.main.append(seen)
        step = self.steps.pop(0)
        content = blocks_of(step(seen) if callable(step) else step)
        return [thinking(f"Thought {len(self.main)}."), *content]


def ticket(seen):
    [name] = [tool["name"] for tool in seen.json["tools"] if "look_up_a_ticket" in tool["name"]]
    return tool_use(name, title="Leak")


def through(shunt, agent):
    return [*SHUNT, agent, "--bind", shunt.url.removeprefix("http://")]


@pytest.fixture
def start(claude, serve, launch):
    async def start(script):
        (claude.project / "dot.png").write_bytes(base64.b64decode(PNG))
        mock = await serve(StrictClaude(script))
        return mock, await launch(upstream(mock.url) + tiers("adaptive", **TODAYS))

    return start


async def check_the_session(claude, play, mock, shunt, *, rewritten):
    """`rewritten` are the main turns before which the client changed its history."""
    api = mock.handler
    assert (api.refusals, play.steps, len(play.children)) == ([], [], 1)
    assert all("SECRET" not in str(seen.headers.raw) for seen in mock.seen)
    charge_of = dict(zip(map(id, mock.seen), api.billing.charges, strict=True))
    for at, (before, seen) in enumerate(itertools.pairwise(play.main), 1):
        if at not in rewritten:
            assert f"Thought {at}.".encode() in seen.body, at
            assert not list(misfits(seen.json)), at
        if at not in rewritten and before.model == seen.model:
            assert charge_of[id(seen)].read == charge_of[id(before)].prompt, at
    told = await claude.attempt(*through(shunt, "why"), "--json")  # It finds the folder's session.
    why = json.loads(told.stdout)
    assert (why["project"], why["spend"]) == ("project", pytest.approx(api.billing.total))


@asynccontextmanager
async def codex_server(claude, shunt, *options):
    """Codex CLI as an editor drives it, since `codex exec` has no plan mode."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = await trio.lowlevel.open_process(
        [*through(shunt, "codex"), *options, "app-server"],
        cwd=claude.project,
        env=claude.environment(ENV),
        **pipes,
    )
    ids, unread = itertools.count(), bytearray()

    async def read():
        while b"\n" not in unread:
            data = await process.stdout.receive_some()
            assert data, "Codex CLI has ended"
            unread.extend(data)
        line, _, unread[:] = unread.partition(b"\n")
        return json.loads(line)

    async def call(method, **params):
        """Return the result. For a call on a thread, wait until its turn is over."""
        id = next(ids)
        request = {"id": id, "method": method, "params": params}
        await process.stdin.send_all(json.dumps(request).encode() + b"\n")
        while True:
            said = await read()
            if said.get("id") == id and "method" not in said:
                assert "error" not in said, said
                if "threadId" not in params:
                    return said["result"]
            is_over = said.get("method") == "turn/completed"
            if is_over and said["params"]["threadId"] == params.get("threadId"):
                assert said["params"]["turn"]["status"] == "completed", said
                return None

    try:
        with trio.fail_after(120):
            yield call
    finally:
        process.terminate()
        with trio.move_on_after(10, shield=True):
            await process.wait()


async def test_codex_cli_does_a_whole_task_on_claude(claude, start):
    def run(command):
        return tool_use("exec_command", cmd=command)

    def wait_for_the_child(seen):
        result = seen.json["messages"][-1]["content"][0]["content"]
        return tool_use("multi_agent_v1__wait_agent", targets=[json.loads(result)["agent_id"]])

    play = Play(
        ["Two at once.", run("echo one"), run("echo two")],
        [*search_results(), run(f"apply_patch <<'END'\n{PATCH}END")],
        lambda seen: [tool_use("view_image", path="dot.png"), ticket(seen)],
        tool_use("multi_agent_v1__spawn_agent", message=CHILD),
        wait_for_the_child,
        run("exit 3"),
        run("exit 4"),
        "All done.",
        "That is my plan.",
        "I go on from the summary.",
    )
    mock, shunt = await start(play)
    tracker = f'mcp_servers.tracker={{command="{sys.executable}",args=["{mcp_server.__file__}"]}}'
    async with codex_server(claude, shunt, "-c", tracker) as call:
        about = {"name": "test", "version": "1"}
        await call("initialize", clientInfo=about, capabilities={"experimentalApi": True})
        started = await call("thread/start", sandbox="danger-full-access", approvalPolicy="never")
        thread = started["thread"]["id"]

        async def prompt(text, mode):
            mode = {"mode": mode, "settings": {"model": "claude-auto"}}
            input = [{"type": "text", "text": text}]
            await call("turn/start", threadId=thread, input=input, collaborationMode=mode)

        await prompt("Do the task.", "default")
        await prompt("Plan the next.", "plan")
        await call("thread/compact/start", threadId=thread)
        await prompt("Go on.", "default")

    assert (claude.project / "made").read_text() == "by a patch\n"
    done = play.main[7].body
    assert all(each in done for each in (b"Ticket 7: Leak", b'"image"', b"The child is done."))
    assert SUMMARY.encode() in play.main[9].body
    await check_the_session(claude, play, mock, shunt, rewritten={9})
    assert [seen.model for seen in play.main[:6]] == [SONNET] * 6
    assert [seen.model for seen in play.main[7:9]] == [OPUS] * 2
    assert len([line for line in shunt.log if "source=asked" in line]) == 1


async def test_opencode_does_a_whole_task_on_claude(claude, start):
    def run(command):
        return tool_use("bash", command=command)

    def read(name):
        return tool_use("read", filePath=str(claude.project / name))

    made = str(claude.project / "made")
    play = Play(
        ["Two at once.", run("echo by hand > made"), run("echo two")],
        read("made"),
        tool_use("edit", filePath=made, oldString="hand", newString="a patch"),
        lambda seen: [read("dot.png"), ticket(seen)],
        tool_use("task", description="Child", prompt=CHILD, subagent_type="general"),
        read("missing"),
        read("lost"),
        run("for n in $(seq 900); do printf '%050d\\n' $n; done"),
        run("true"),  # Its usage shows opencode that the window is full.
        "All done.",
        "That is my plan.",
    )
    mock, shunt = await start(play)
    own = {
        "mcp": {"tracker": {"type": "local", "command": [sys.executable, mcp_server.__file__]}},
        "provider": {"shunt": {"models": {"claude-auto": {"limit": {"context": 50_000}}}}},
    }
    env = ENV | {"OPENCODE_CONFIG_CONTENT": json.dumps(own)}
    for arguments in ["Do the task."], ["--continue", "--agent", "plan", "Plan the next."]:
        done = await claude.attempt(*through(shunt, "opencode"), "run", *arguments, env=env)
        assert done.returncode == 0, done.stderr.decode()

    assert done.stdout == b"That is my plan.\n"
    assert (claude.project / "made").read_text() == "by a patch\n"
    done = play.main[7].body
    assert all(each in done for each in (b"Ticket 7: Leak", b'"image"', b"The child is done."))
    assert SUMMARY.encode() in play.main[9].body
    await check_the_session(claude, play, mock, shunt, rewritten={9, 10})
    assert [seen.model for seen in play.main[:6]] == [SONNET] * 6
    assert [play.main[at].model for at in (7, 10)] == [OPUS] * 2
    assert len([line for line in shunt.log if "source=asked" in line]) == 1


async def test_codex_cli_does_a_task_on_a_chat_upstream_behind_a_token(claude, serve, launch):
    patch = tool_use("exec_command", cmd=f"apply_patch <<'END'\n{PATCH}END")
    script = in_order([thinking("Hm."), patch, tool_use("exec_command", cmd="ls")], "All done.")
    deepseek = Strict(provider("deepseek-openai_chat"), script)
    mock = await serve(deepseek)
    config = upstream("http://unused") + deepseek.provider.config(mock.url)
    config += router("random", targets=["other"]) + table("[server.auth]", tokens_env="TOKENS")
    tokens = {"TOKENS": "me:a-token-of-some-length"}
    shunt = await launch(config, env=tokens)

    command = [*through(shunt, "codex"), "--config", str(shunt.config_path), "exec"]
    options = ["--skip-git-repo-check", "-c", 'sandbox_mode="danger-full-access"']
    done = await claude.attempt(*command, *options, "Make a file.", env=ENV | tokens)

    assert done.stdout == b"All done.\n", done.stderr.decode()
    assert (claude.project / "made").read_text() == "by a patch\n"
    assert (deepseek.refusals, len(mock.seen)) == ([], 2)
    assert b'"reasoning_content":"Hm."' in mock.seen[1].body
    assert not (claude.home / ".codex/config.toml").exists()


async def test_codex_cli_knows_an_overflow_when_it_sees_one(claude, start):
    too_long = error(400, "prompt is too long: 1100000 tokens > 1000000 maximum")
    mock, shunt = await start(lambda seen: too_long)
    command = [*through(shunt, "codex"), "exec", "--skip-git-repo-check", "Go."]
    done = await claude.attempt(*command, env=ENV)
    assert b"ran out of room" in done.stderr, done.stderr.decode()
    assert len(mock.seen) == 1


async def test_codex_cli_is_not_misled_by_a_provider_that_was_set_up_by_hand(claude, start):
    _, shunt = await start(lambda seen: "All done.")
    by_hand = table("[model_providers.shunt]", name="shunt", env_key="SHUNT_TOKEN")
    (claude.home / ".codex").mkdir()
    (claude.home / ".codex/config.toml").write_text(by_hand)
    (claude.home / ".codex/work.config.toml").write_text('model_provider = "shunt"')
    command = [*through(shunt, "codex"), "exec", "--skip-git-repo-check", "-p", "work", "Go."]
    done = await claude.attempt(*command, env=ENV)
    assert done.stdout == b"All done.\n", done.stderr.decode()


class Sum(pydantic.BaseModel):
    total: int


async def test_openais_sdk_works_over_both_protocols_streamed_and_not(serve, launch):
    mock = await serve(StrictClaude(lambda seen: [thinking("Hm."), '{"total": 5}']))
    shunt = await launch(upstream(mock.url) + tiers("adaptive", **TODAYS))
    asked = [{"role": "user", "content": "Add 2 and 3."}]
    chat = {"model": "claude-auto", "messages": asked, "response_format": Sum}
    responses = {"model": "claude-auto", "input": asked, "text_format": Sum}

    async with openai.AsyncOpenAI(base_url=f"{shunt.url}/v1", api_key=KEY, max_retries=0) as sdk:
        completions = [await sdk.chat.completions.parse(**chat)]
        async with sdk.chat.completions.stream(**chat) as stream:
            completions.append(await stream.get_final_completion())
        answers = [await sdk.responses.parse(**responses)]
        async with sdk.responses.stream(**responses) as stream:
            answers.append(await stream.get_final_response())

    assert [each.choices[0].message.parsed for each in completions] == [Sum(total=5)] * 2
    assert [each.output_parsed for each in answers] == [Sum(total=5)] * 2
    assert all("format" in seen.json["output_config"] for seen in mock.seen)
