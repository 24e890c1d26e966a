"""Translated upstreams behind the whole gateway."""

import pytest

from tests.support import configs
from tests.support.anthropic_api import Anthropic, in_order
from tests.support.anthropic_streams import text
from tests.support.conversation import headers, request
from tests.support.inprocess import InProcess
from tests.support.openai_api import OpenAI, error
from tests.support.openai_turns import KINDS, Heard, call
from tests.support.upstream import CUT, HANG, Upstream, sse_answer

pytestmark = pytest.mark.parametrize("kind", KINDS, ids=str)


def chain(kind, *plays, then_claude=False):
    """The id `claude-auto`, on a translated upstream that plays these."""
    other, claude = OpenAI(in_order(*plays)), Anthropic(lambda seen: "from Claude")
    upstream = Upstream(lambda seen: (other if seen.url.port == 1 else claude)(seen))
    backends = {"other": "m"} | ({"anthropic": configs.CAPABLE} if then_claude else {})
    auth = {"mode": "api_key", "key": "own-key"}
    config = (
        configs.upstream("http://127.0.0.1:1/v1", "other", kind.name, auth, max_tokens=8192)
        + configs.upstream("http://127.0.0.1:2")
        + configs.table("[[models]]", id="claude-auto", upstream_model=backends)
    )
    return InProcess(config, upstream), upstream


async def test_a_turn_is_the_same_message_streamed_or_not(kind):
    content = [text("Reading."), call(path="a")]
    gateway, _ = chain(kind, sse_answer(kind.stream(content)))
    streamed = await gateway.turn(request("Read Bash!"), headers())
    whole = await gateway.turn(request("Read Bash!", stream=False), headers())
    assert Heard(streamed.body).message == whole.json()
    assert (whole.json()["model"], whole.json()["content"]) == ("claude-auto", content)


async def test_the_upstream_gets_its_own_key_and_ceiling_and_no_client_header(kind):
    gateway, upstream = chain(kind, "ok")
    await gateway.turn(request(max_tokens=64000), headers())
    [seen] = upstream.seen
    assert seen.headers["authorization"] == "Bearer own-key"
    assert not [name for name in seen.headers if name.startswith(("x-", "anthropic-"))]
    assert seen.json.get("max_tokens", seen.json.get("max_output_tokens")) == 8192


@pytest.mark.parametrize("failure", [error(404), error(429), error(503), CUT])
async def test_a_chain_fails_over_from_one_kind_to_another(kind, failure):
    gateway, _ = chain(kind, failure, then_claude=True)
    answer = await gateway.turn(request("Read"), headers())
    assert Heard(answer.body).content == [text("from Claude")]


async def test_a_rate_limit_keeps_its_words_and_its_retry_after(kind):
    gateway, _ = chain(kind, error(429, "slow down", {"retry-after": "7"}))
    answer = await gateway.turn(request(), headers())
    assert (answer.status, answer.headers["retry-after"]) == (429, "7")
    assert answer.json()["error"] == {"type": "rate_limit_error", "message": "slow down"}


@pytest.mark.parametrize("ending", [[], [CUT], [HANG]], ids=["closed", "cut", "silent"])
async def test_half_an_answer_is_an_error_streamed_or_not(kind, ending, autojump_clock):
    gateway, _ = chain(kind, sse_answer(kind.stream([call(path="somewhere")])[:3] + ending))
    streamed = await gateway.turn(request(), headers())
    assert streamed.events[-1][1]["error"]["type"] == "api_error"
    assert b"_stop" not in streamed.body
    assert (await gateway.turn(request(stream=False), headers())).status == 502


async def test_an_overflow_inside_a_stream_is_a_400_for_a_client_that_does_not_stream(kind):
    overflow = b'data: {"error": {"code": "context_length_exceeded"}}\n\n'
    gateway, _ = chain(kind, sse_answer([overflow]))
    answer = await gateway.turn(request(stream=False), headers())
    assert (answer.status, answer.json()["error"]["message"]) == (400, "prompt is too long")


async def test_a_stop_sequence_closes_the_upstream_call(kind, autojump_clock):
    *words, end = kind.stream([text("one. two three four")])
    gateway, upstream = chain(kind, sse_answer([*words, 60, end]))
    answer = await gateway.turn(request(stop_sequences=["."]), headers())
    assert Heard(answer.body).content == [text("one")]
    assert (upstream.seen[0].closed.is_set(), upstream.seen[0].finished) == (True, False)


async def test_tokens_are_counted_without_the_upstream(kind):
    gateway, upstream = chain(kind, "ok")
    assert (await gateway.probe(request(), headers())).json()["input_tokens"] > 0
    assert upstream.seen == []
