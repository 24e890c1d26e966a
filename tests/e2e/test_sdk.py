"""The official `anthropic` SDK streams, calls and counts through a real gateway."""

import importlib

import pytest
import trio

from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_billing import count_tokens
from tests.support.anthropic_streams import error, frames, message, text, thinking, tool_use
from tests.support.configs import CAPABLE, EFFICIENT
from tests.support.conversation import history
from tests.support.upstream import CUT, sse_answer

CONTENT = [thinking("Où est-il ?"), text("Looking ✓"), tool_use("Read", file_path='a "b".py')]
ASKED = {"model": "claude-auto", "max_tokens": 1000, "messages": history()}


@pytest.fixture
def anthropic():
    """The SDK's module. It takes seconds to import, so only the worker that needs it does."""
    return importlib.import_module("anthropic")


@pytest.fixture
async def upstream(serve):
    return await serve(Anthropic(lambda seen: CONTENT))


@pytest.fixture
async def sdk(anthropic, upstream, launch, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_CUSTOM_HEADERS", raising=False)
    shunt = await launch(configs.upstream(upstream.url) + configs.tiers())
    direct = anthropic.DefaultAsyncHttpxClient(trust_env=False)
    async with anthropic.AsyncAnthropic(
        base_url=shunt.url, api_key="dummy-key", max_retries=0, http_client=direct
    ) as client:
        yield client


async def streamed(sdk, **asked):
    async with sdk.messages.stream(**asked) as stream:
        return await stream.get_final_message()


async def called(sdk, **asked):
    return await sdk.messages.create(**asked)


@pytest.mark.parametrize("ask", [streamed, called])
@pytest.mark.parametrize(("notation", "target"), [("", EFFICIENT), ("Bash! Bash!", CAPABLE)])
async def test_a_routed_answer_arrives_whole_under_the_requested_id(
    sdk, upstream, ask, notation, target
):
    answer = await ask(sdk, **ASKED | {"messages": history(notation)})
    assert [block.model_dump(exclude_none=True) for block in answer.content] == CONTENT
    assert (answer.model, answer.stop_reason) == ("claude-auto", "tool_use")
    assert answer.usage.output_tokens == upstream.handler.billing.charges[0].output
    assert upstream.models == [target]
    [(name, credential)] = sdk.auth_headers.items()
    assert upstream.seen[0].headers[name] == credential


async def test_tokens_are_counted_by_the_upstream(sdk, upstream):
    counted = await sdk.messages.count_tokens(model="claude-auto", messages=history("Read"))
    assert counted.input_tokens == count_tokens({"model": EFFICIENT, "messages": history("Read")})
    assert upstream.models == [EFFICIENT]


async def test_the_routers_id_is_listed(sdk):
    assert [model.id for model in (await sdk.models.list()).data] == ["claude-auto"]


async def test_an_upstreams_error_keeps_its_class_and_its_wording(anthropic, sdk, upstream):
    upstream.handler.script = lambda seen: error(429, "Slow down.", {"retry-after": "7"})
    with pytest.raises(anthropic.RateLimitError, match="Slow down") as raised:
        await called(sdk, **ASKED)
    assert raised.value.response.headers["retry-after"] == "7"


async def test_text_is_relayed_as_it_comes_and_a_cut_is_an_error(anthropic, sdk, upstream):
    heard = trio.Event()
    upstream.handler.script = lambda seen: sse_answer([*frames(message("Half"))[:3], heard, CUT])
    with trio.fail_after(10), pytest.raises(anthropic.APIStatusError, match="api_error"):
        async for event in await called(sdk, **ASKED, stream=True):
            if event.type == "content_block_delta":
                heard.set()
