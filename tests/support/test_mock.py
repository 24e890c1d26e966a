"""Other tests lean on the mock's strictness and its bill, so these are tested too."""

import ssl

import httpx
import pytest
import trio
import trustme

from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_billing import Billing
from tests.support.anthropic_rules import complaints
from tests.support.anthropic_streams import thinking, tool_use
from tests.support.configs import CAPABLE, EFFICIENT, JUDGE
from tests.support.conversation import (
    assistant,
    history,
    marked,
    request,
    system,
    tool_result,
    user,
)
from tests.support.upstream import CUT, HANG, Upstream, sse_answer


@pytest.fixture(params=["transport", "http", "https"])
def connect(request, serve):
    async def connect(handler):
        if request.param == "transport":
            upstream = Upstream(handler)
            return upstream, httpx.AsyncClient(base_url="http://mock", transport=upstream)
        ours, theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), None
        if request.param == "https":
            authority, theirs = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.configure_trust(ours)
            authority.issue_cert("127.0.0.1").configure_cert(theirs)
        upstream = await serve(handler, theirs)
        return upstream, httpx.AsyncClient(base_url=upstream.url, verify=ours, trust_env=False)

    return connect


async def test_requests_are_recorded_and_answered_in_the_form_they_ask_for(connect):
    upstream, client = await connect(Anthropic())
    async with client:
        streamed = await client.post("/v1/messages?beta=true", json=request(model=CAPABLE))
        whole = await client.post("/v1/messages", json=request(model=EFFICIENT, stream=None))
    assert streamed.text.endswith('{"type":"message_stop"}\n\n')
    assert whole.json()["content"] == [{"type": "text", "text": "ok"}]
    assert upstream.models == [CAPABLE, EFFICIENT]
    assert upstream.seen[0].connection == upstream.seen[1].connection


@pytest.mark.parametrize("play", [CUT, sse_answer([b"half", CUT])])
async def test_a_cut_is_a_transport_error(connect, play):
    _, client = await connect(Anthropic(lambda seen: play))
    async with client:
        with pytest.raises(httpx.TransportError):
            await client.post("/v1/messages", json=request())


async def test_a_peer_that_leaves_a_hanging_answer_is_noticed(connect):
    upstream, client = await connect(Anthropic(lambda seen: sse_answer([b"half", HANG])))
    async with client:
        async with client.stream("POST", "/v1/messages", json=request()):
            assert not upstream.seen[0].closed.is_set()
        with trio.fail_after(10):
            await upstream.seen[0].closed.wait()
    assert not upstream.seen[0].finished


CALL, RESULT = assistant(tool_use("Read", "a")), user(tool_result("a"))


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (request([RESULT]), "unexpected `tool_use_id`"),
        (request([user("hi"), CALL, user("go on")]), "without `tool_result`"),
        (request([user("hi"), CALL, user("first", tool_result("a"))]), "without `tool_result`"),
        (request([user("hi"), CALL, system("note"), RESULT]), "without `tool_result`"),
        (request([user("hi"), CALL, RESULT, CALL, RESULT]), "must be unique"),
        (request([assistant(tool_use("Read", "a.b")), user(tool_result("a.b"))]), "pattern"),
        (request([assistant(thinking("hm") | {"signature": "x"}), user("hi")]), "`signature`"),
        (request([marked(message) for message in history("Read")]), "Found 5"),
        (request([user("hi"), system("note")], EFFICIENT), 'role "system"'),
        (request(model=JUDGE, output_config=None), "adaptive thinking"),
        (request(model=JUDGE, thinking=None, context_management=None), "effort"),
    ],
)
def test_what_the_api_refuses_is_refused(body, complaint):
    [found] = complaints(body)
    assert complaint in found


@pytest.mark.parametrize(
    ("model", "exchanges", "wait", "bookmark", "honoured", "hits"),
    [
        (CAPABLE, 9, 300, False, True, True),
        (CAPABLE, 9, 301, False, True, False),
        (EFFICIENT, 9, 0, False, True, False),
        (CAPABLE, 10, 0, False, True, False),
        (CAPABLE, 10, 0, True, True, True),
        (CAPABLE, 10, 0, True, False, False),
    ],
)
async def test_the_cache_is_read_by_the_same_model_in_time_and_within_the_lookback(
    autojump_clock, model, exchanges, wait, bookmark, honoured, hits
):
    billing = Billing(honoured)
    first = billing.charge(request("", CAPABLE), [])
    await trio.sleep(wait)
    prompt, *rest = history("Read " * exchanges)
    prompt = marked(prompt) if bookmark else prompt | {"content": prompt["content"][0]["text"]}
    assert (billing.charge(request([prompt, *rest], model), []).read == first.prompt) is hits


@pytest.mark.parametrize(
    ("workspace", "began", "ttl", "hits"),
    [("a", 300, "5m", True), ("a", 301, "5m", False), ("b", 1, "5m", False), ("a", 1, "1h", False)],
)
def test_a_cache_is_one_workspace_s_and_lives_from_its_request_s_start(workspace, began, ttl, hits):
    billing = Billing()
    billing.charge(request("", CAPABLE), [], "a", began=0)
    again = request("", CAPABLE, marker={"type": "ephemeral", "ttl": ttl})
    assert bool(billing.charge(again, [], workspace, began).read) is hits
