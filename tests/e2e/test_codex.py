"""The real Codex CLI and OpenAI's SDK, through the gateway and across a change of key."""

import json

import openai
import pytest

from tests.support.anthropic_api import in_order
from tests.support.anthropic_streams import blocks_of, tool_use
from tests.support.claude_code import CODEX
from tests.support.configs import table, upstream
from tests.support.openai_api import error
from tests.support.openai_streams import responses_stream
from tests.support.process import SHUNT
from tests.support.upstream import sse_answer


@pytest.fixture
def stage(serve, launch):
    """The key that serves the first turn is then at its limit."""

    async def stage(*plays, more=""):
        script, keys = in_order(*plays), []

        async def handler(seen):
            key = seen.headers["authorization"]
            if key in keys[:1]:
                return error(429, headers={"retry-after": "600"})
            keys.append(key)
            return sse_answer(responses_stream(blocks_of(script(seen))))

        mock = await serve(handler)
        config = (
            upstream(mock.url)
            + upstream(f"{mock.url}/v1", "openai", "responses", {"mode": "api_key"})
            + "".join(table("[[upstreams.auth.accounts]]", name=name, key=name) for name in "ab")
            + table("[server.codex_endpoint]", provider="openai")
            + table("[catalog.gpt-test]", input_price=1000, output_price=0)
        )
        return await launch(config + more), mock

    return stage


async def check_the_bill(claude, shunt, mock):
    first, refused, second = (seen.headers["authorization"] for seen in mock.seen)
    assert first == refused and {first, second} == {"Bearer a", "Bearer b"}
    shunt.process.terminate()
    await shunt.process.wait()
    home = {"HOME": str(shunt.config_path.parent)}
    usage = await claude.attempt(*SHUNT, "usage", "--by", "model", env=home)
    [row] = [line.split() for line in usage.stdout.decode().splitlines() if "gpt-test" in line]
    assert {"2", "$2.00"} <= set(row)


async def codex(claude, shunt):
    provider = {"name": "shunt", "base_url": f"{shunt.url}/v1", "env_key": "SHUNT_TOKEN"}
    (claude.home / ".codex").mkdir()
    (claude.home / ".codex/config.toml").write_text(
        table("", model="gpt-test", model_provider="shunt", sandbox_mode="danger-full-access")
        + table("[model_providers.shunt]", wire_api="responses", **provider)
    )
    return await claude.attempt(
        CODEX, "exec", "--skip-git-repo-check", "Make a file.", env={"SHUNT_TOKEN": "dummy"}
    )


async def test_codex_cli_shows_a_used_up_budget_and_does_not_retry(claude, stage):
    shunt, _ = await stage(more=table("[budget]", day=0))
    done = await codex(claude, shunt)
    assert b"`budget.day`" in done.stderr
    assert (await shunt.status())["turns"] == 1


async def test_codex_cli_finishes_a_task(claude, stage):
    shunt, mock = await stage(tool_use("exec_command", cmd="echo made > file"), "All done.")

    done = await codex(claude, shunt)

    assert done.stdout == b"All done.\n", done.stderr.decode()
    assert (claude.project / "file").read_text() == "made\n"
    await check_the_bill(claude, shunt, mock)


async def test_the_sdk_finishes_a_task(claude, stage):
    shunt, mock = await stage(tool_use("add", a=2, b=3), "It is 5.")
    history = [{"role": "user", "content": "Add 2 and 3."}]

    async with openai.AsyncOpenAI(
        base_url=f"{shunt.url}/v1", api_key="dummy", max_retries=0
    ) as sdk:

        async def ask():
            stream = await sdk.responses.create(model="gpt-test", input=history, stream=True)
            [item] = [e.item async for e in stream if e.type == "response.output_item.done"]
            return item

        call = await ask()
        result = {"call_id": call.call_id, "output": str(sum(json.loads(call.arguments).values()))}
        history += [call.to_dict(), {"type": "function_call_output", **result}]
        assert (await ask()).content[0].text == "It is 5."

    assert mock.seen[-1].json["input"][-1]["output"] == "5"
    await check_the_bill(claude, shunt, mock)
