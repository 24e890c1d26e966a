"""A real llama.cpp server as a tier and as a judge. `make test-local` runs these."""

import json
import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.e2e.test_translated_client import PIXEL
from tests.support import configs, mcp_server
from tests.support.anthropic_api import Anthropic
from tests.support.conversation import headers, history, request, user
from tests.support.openai_turns import Heard, tool
from tests.support.process import scratch_env, unused_port

SERVER, MODEL = os.environ.get("LLAMA_SERVER"), os.environ.get("LOCAL_MODEL")
WINDOW = 2048
QUESTION = [user("What is the capital of France?")]

pytestmark = pytest.mark.skipif(not (SERVER and MODEL), reason="`make test-local` runs these")
either_kind = pytest.mark.parametrize("kind", ["openai_chat", "responses"])


def wait_until_healthy(url, server):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        time.sleep(0.2)
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/health", trust_env=False).is_success:
                return
    pytest.fail("llama-server did not start")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    port = unused_port()
    options = f"--host 127.0.0.1 --port {port} --ctx-size {WINDOW} --parallel 1 --temp 0 --jinja"
    command = [SERVER, "--model", Path(MODEL).resolve(), "--offline", *options.split()]
    with subprocess.Popen(command, env=scratch_env(tmp_path_factory.mktemp("llama"))) as server:
        try:
            wait_until_healthy(f"http://127.0.0.1:{port}", server)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


@pytest.fixture
def gateway(llama, serve, launch):
    async def start(kind, router, **keys):
        claude = await serve(Anthropic())
        return await launch(
            configs.upstream(claude.url)
            + configs.upstream(llama, "llama", kind, auth="none", max_tokens=400, **keys)
            + configs.table("[[routes]]", model="local", provider="llama")
            + router
        )

    return start


LOCAL_TIER = configs.tiers("adaptive", efficient_target="local")


@either_kind
async def test_it_serves_a_turn_streamed_or_not(gateway, kind):
    shunt = await gateway(kind, LOCAL_TIER)
    streamed = await shunt.turn(request(QUESTION), headers())
    whole = await shunt.turn(request(QUESTION, stream=False), headers())
    for message in Heard(streamed.content).message, whole.json():
        assert "Paris" in message["content"][0]["text"]
        assert (message["model"], message["stop_reason"]) == ("claude-auto", "end_turn")
        assert message["usage"]["output_tokens"] > 0
    assert whole.json()["usage"]["cache_read_input_tokens"] > 0


@either_kind
async def test_it_takes_a_history_of_tool_calls(gateway, kind):
    shunt = await gateway(kind, LOCAL_TIER)
    answer = await shunt.turn(request(history("text Read+Bash") + QUESTION), headers())
    assert answer.headers["x-gateway-upstream"] == "llama"
    assert Heard(answer.content).content


@either_kind
async def test_its_dialect_gets_an_awkward_schema_and_an_image_past_it(gateway, kind):
    shunt = await gateway(kind, "", dialect="llama.cpp")
    source = {"type": "base64", "media_type": "image/png", "data": PIXEL}
    messages = [user({"type": "image", "source": source}, "What is the capital of France?")]
    tools = [tool(input_schema=mcp_server.SCHEMA)]
    answer = await shunt.turn(request(messages, "local", tools=tools), headers())
    assert Heard(answer.content).content


@either_kind
async def test_it_does_not_get_away_with_a_made_up_web_search(gateway, kind):
    shunt = await gateway(kind, "")
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    answer = await shunt.turn(request(QUESTION, "local", tools=tools, stream=False), headers())
    assert "search" in answer.json()["error"]["message"]


@either_kind
@pytest.mark.parametrize(
    ("limit", "reason"),
    [({"max_tokens": 16}, "max_tokens"), ({"stop_sequences": [" a "]}, "stop_sequence")],
)
async def test_a_limit_ends_its_answer(gateway, kind, limit, reason):
    shunt = await gateway(kind, LOCAL_TIER)
    answer = await shunt.turn(request([user("Write a long story.")], **limit), headers())
    assert Heard(answer.content).message["stop_reason"] == reason


@either_kind
@pytest.mark.parametrize("stream", [True, False])
async def test_its_overflow_reads_prompt_is_too_long(gateway, kind, stream):
    shunt = await gateway(kind, "")
    answer = await shunt.turn(request([user("word " * 3000)], "local", stream=stream), headers())
    assert answer.status_code == 400
    expected = rf"prompt is too long: 3\d\d\d tokens > {WINDOW} maximum"
    assert re.fullmatch(expected, answer.json()["error"]["message"])


async def test_it_gives_a_valid_verdict_as_a_judge(gateway):
    """Only over Chat: llama.cpp's Responses endpoint ignores the schema."""
    tiers = {"strong": [configs.CAPABLE], "weak": [configs.EFFICIENT]}
    schema = {
        "type": "object",
        "properties": {"tier": {"enum": list(tiers)}},
        "required": ["tier"],
        "additionalProperties": False,
    }
    router = configs.router(
        "llm_classifier",
        mode="custom",
        models=tiers | {"any": [configs.CAPABLE, configs.EFFICIENT], "judge": ["local"]},
        default_target="strong",
        prompt="Say which tier of model the user's request needs.",
        response_schema=json.dumps(schema),
        policy={"type": "target_selector", "selector": "/tier"},
    )
    shunt = await gateway("openai_chat", router)
    await shunt.turn(request(QUESTION), headers())
    outcomes = re.findall(
        r'judge_calls\S*\{.*outcome="(\w+)".* 1', (await shunt.http.get("/metrics")).text
    )
    assert outcomes == ["decided"]
