"""Walking a chain: which failures move on, which are retried, and what the client is told."""

import itertools

import httpx
import pytest
import trio

from tests.support.anthropic_streams import compact, error, frame, frames, message
from tests.support.configs import table, upstream
from tests.support.conversation import headers, request
from tests.support.gateway import gateway_with, playing
from tests.support.upstream import CUT, HANG, Answer, json_answer, sse_answer

REFUSED = httpx.ConnectError("refused")
BROKE = "the connection broke before an answer (ReadError)"
BODY = request(model="m[1m]")


def chain(plays, server=None, **keys):
    """Upstreams a, b, c… at hosts of those names, each with one way to answer."""
    hosts = dict(zip("abc", plays, strict=False))
    config = table("[server]", default_provider="a", **server or {})
    config += "".join(upstream(f"http://{host}/base/", host, **keys) for host in hosts)
    config += table("[[models]]", id="m", upstream_model={host: f"on-{host}" for host in hosts})
    return gateway_with(config, playing(lambda seen: hosts[seen.url.host]))


def visited(mock):
    return "".join(seen.url.host for seen in mock.seen)


@pytest.mark.parametrize(
    ("plays", "hosts", "status", "named"),
    [
        *(((code, 200), "ab", 200, "b") for code in (401, 402, 403, 404, 408, 429, 503, 529)),
        *(((code, 200), "a", code, "a") for code in (200, 400, 413, 422)),
        ((Answer(b"", 307, {"location": "http://b/"}), 200), "a", 307, "a"),
        ((REFUSED, 200), "aaab", 200, "b"),
        ((httpx.ConnectTimeout("slow"), 200), "aaab", 200, "b"),
        ((CUT, 200), "ab", 200, "b"),
        ((HANG, 200), "ab", 200, "b"),
        ((Answer([b"{", CUT], 500), 200), "ab", 200, "b"),
        ((Answer([b"{", CUT]), 200), "a", 502, "a"),
        ((500, 401, 429), "abc", 429, "c"),
        ((404, 403, 401), "abc", 403, "b"),
        ((500, 404, CUT), "abc", 404, "b"),
        ((CUT, 529, 500), "abc", 529, "b"),
        ((HANG, 500), "ab", 504, "a"),
        ((429, 400), "ab", 400, "b"),
        ((CUT, CUT), "ab", 502, "b"),
    ],
)
async def test_a_chain_is_walked_by_its_table(autojump_clock, plays, hosts, status, named):
    gateway, mock = chain(plays)
    received = await gateway.turn(BODY, headers())
    assert (visited(mock), received.status) == (hosts, status)
    assert received.headers["x-gateway-upstream"] == named
    assert received.headers["x-gateway-upstream-model"] == f"on-{named}"
    assert received.headers["x-gateway-model"] == "m[1m]"
    assert all(seen.closed.is_set() for seen in mock.seen)


async def test_each_request_starts_at_the_top_with_the_clients_path_and_query():
    gateway, mock = chain([500, 200])
    await gateway.turn(BODY)
    await gateway.turn(BODY)
    assert visited(mock) == "abab"
    assert (mock.seen[1].url, mock.models[1]) == ("http://b/base/v1/messages?beta=true", "on-b")


async def test_an_upstreams_refusal_reaches_the_client_untouched():
    limits = {"retry-after": "7", "anthropic-ratelimit-unified-reset": "1", "x-should-retry": "no"}
    answer = error(429, "slow  down", limits | {"keep-alive": "timeout=5"})
    received = await chain([answer, 500])[0].turn(BODY)
    assert (received.status, received.body) == (429, answer.script)
    assert limits.items() <= received.headers.items()
    assert "keep-alive" not in received.headers


@pytest.mark.parametrize(
    ("play", "keys", "type", "message"),
    [
        (CUT, {}, "api_error", f"on-a at a: {BROKE}; on-b at b: {BROKE}"),
        (HANG, {}, "timeout_error", "on-a at a sent no response headers in 120 s"),
        (
            200,
            {"auth": {"mode": "api_key", "env": "K"}},
            "authentication_error",
            "on-a at a: K is not set",
        ),
    ],
)
async def test_a_failure_without_an_answer_is_explained(autojump_clock, play, keys, type, message):
    received = await chain([play, play], **keys)[0].turn(BODY)
    assert received.json() == {"type": "error", "error": {"type": type, "message": message}}


@pytest.mark.parametrize(
    ("milliseconds", "stream", "seconds"),
    [(5000, True, 5), (5000, False, 600), (10**6, False, 1000)],
)
async def test_the_wait_for_headers_is_longer_without_a_stream(
    autojump_clock, milliseconds, stream, seconds
):
    gateway, _ = chain([HANG], {"timeouts": {"upstream_ttfb_ms": milliseconds}})
    received = await gateway.turn(BODY | {"stream": stream})
    assert (received.status, trio.current_time()) == (504, seconds)


async def test_without_a_header_timeout_nothing_reaches_the_client_until_headers(autojump_clock):
    gateway, _ = chain([HANG], {"timeouts": {"upstream_ttfb_ms": 0}})
    async with gateway.open("POST", "/v1/messages", BODY) as received:
        await trio.sleep(3600)
        assert received.status is None


async def test_retries_wait_a_random_time_under_a_growing_ceiling(autojump_clock):
    retry = {"max_retries": 4, "initial_backoff_ms": 1000, "max_backoff_ms": 5000, "multiplier": 3}
    gateway, mock = chain([REFUSED], retry=retry)
    for _ in range(40):
        await gateway.turn(BODY)
    gaps = [after.at - before.at for before, after in itertools.pairwise(mock.seen)]
    for retried, ceiling in enumerate([1, 3, 5, 5]):
        assert min(gaps[retried::5]) < ceiling / 2 < max(gaps[retried::5]) <= ceiling
    assert await gateway.metric("shunt_upstream_retries_total", reason="transport") == 160


async def test_a_stream_that_has_begun_is_never_sent_again():
    gateway, mock = chain([sse_answer([*frames(message())[:2], CUT]), 200])
    received = await gateway.turn(BODY)
    assert (visited(mock), received.events[-1][0]) == ("a", "error")


@pytest.mark.parametrize(("play", "status"), [(REFUSED, 502), (500, 500), (429, 429)])
async def test_counting_uses_the_first_element_once(play, status):
    gateway, mock = chain([play, 200])
    received = await gateway.probe(BODY)
    assert (visited(mock), received.status) == ("a", status)


async def test_a_count_is_relayed():
    gateway, mock = chain([json_answer({"input_tokens": 42})])
    assert (await gateway.probe(BODY)).json() == {"input_tokens": 42}
    assert (mock.seen[0].path, mock.models) == ("/base/v1/messages/count_tokens", ["on-a"])


@pytest.mark.parametrize(("kind", "hosts"), [("anthropic", "a"), ("openai_chat", "")])
async def test_an_upstream_that_cannot_count_gets_an_estimate_above_zero(kind, hosts):
    gateway, mock = chain([404], kind=kind)
    assert (await gateway.probe({"model": "m", "messages": []})).json()["input_tokens"] > 0
    assert visited(mock) == hosts


async def test_the_walk_is_counted():
    gateway, _ = chain([429, 500])
    await gateway.turn(BODY)
    steps = {
        (host, state): await gateway.metric("shunt_failover_total", provider=host, state=state)
        for host in "ab"
        for state in ("attempted", "advanced", "exhausted")
    }
    assert list(steps.values()) == [1, 1, 0, 1, 0, 1]
    labels = {"provider": "a", "model": "m", "caller": "client", "http_response_status_code": 429}
    assert await gateway.metric("shunt_requests_total", **labels) == 1
    assert await gateway.metric("shunt_latency_count", **labels) == 1


async def test_a_query_too_long_to_pass_on_is_the_clients_error():
    gateway, mock = chain([200])
    received = await gateway.request("POST", "/v1/messages?" + "a" * 70_000, BODY)
    assert (received.status, visited(mock)) == (400, "")


START, *REST = frames(message())


def failing_with(**detail):
    return sse_answer([START, frame("error", error={"message": "No."} | detail)])


@pytest.mark.parametrize(
    ("play", "hosts"),
    [
        (failing_with(type="overloaded_error"), "ab"),
        (failing_with(type="rate_limit_error"), "ab"),
        (failing_with(code=402), "ab"),
        (failing_with(type="something new"), "ab"),
        (sse_answer([START, 1, CUT]), "ab"),
        (sse_answer([START]), "ab"),
        (json_answer({"error": {"code": "1302", "message": "Busy."}}), "ab"),
        (error(400, "Your credit balance is too low to access the Anthropic API."), "ab"),
        (json_answer({"error": {"code": "rate_limit_exceeded"}}, 413), "ab"),
        (failing_with(type="invalid_request_error"), "a"),
        pytest.param(sse_answer([START, 5.1, CUT]), "a", id="too late"),
        pytest.param(sse_answer([START, frame("ping") * 2000, CUT]), "a", id="too long"),
    ],
)
async def test_an_error_counts_as_the_status_that_it_stands_for(play, hosts, autojump_clock):
    gateway, mock = chain([play, 200])
    received = await gateway.turn(BODY)
    assert visited(mock) == hosts
    assert (b"message_stop" in received.body) == (hosts == "ab")
    assert all(seen.closed.is_set() for seen in mock.seen)


@pytest.mark.parametrize(("plays", "first_at"), [(1, 0), (2, 5)])
async def test_a_slow_opening_is_kept_back_only_while_there_is_somewhere_to_go(
    plays, first_at, autojump_clock
):
    gateway, _ = chain([sse_answer([START, 8, *REST])] * plays)
    received = await gateway.turn(BODY)
    assert (received.chunks[0][0], received.events[-1][0]) == (first_at, "message_stop")
    assert len(received.events) == 1 + len(REST)


@pytest.mark.parametrize(
    ("said", "status"), [({"code": "rate_limit_exceeded"}, 429), ({"code": 402}, 402)]
)
async def test_a_translated_stream_that_opens_with_an_error_moves_on(said, status):
    play = sse_answer([b"data: %b\n\n" % compact({"error": said | {"message": "No."}})])
    gateway, mock = chain([play, play], kind="openai_chat", auth="none")
    received = await gateway.turn(BODY)
    assert (visited(mock), received.status) == ("ab", 200)  # the last has nowhere to go
    gateway, mock = chain([play, 500], kind="openai_chat", auth="none")
    assert (await gateway.turn(BODY)).status == status


async def test_an_upstream_that_has_said_when_it_is_back_is_tried_last(autojump_clock):
    gateway, mock = chain([error(429, headers={"retry-after": "90"}), 200])
    for wait, key in ((0, "k"), (89, "k"), (0, "another caller's"), (2, "k")):
        await trio.sleep(wait)
        await gateway.turn(BODY, {"x-api-key": key})
    assert visited(mock) == "ab" + "b" + "ab" + "ab"
