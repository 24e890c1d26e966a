"""Who is let in, how much, and in which order a request's faults are found."""

from contextlib import AsyncExitStack

import pytest
import trio

from tests.support.configs import judge, router, table, tiers, upstream
from tests.support.conversation import headers, history, request, user
from tests.support.gateway import gateway_with, playing
from tests.support.upstream import HANG, sse_answer

UP = upstream("http://up")
TOKENS = {"SHUNT_CLIENT_TOKENS": "me:token,you:other"}
GUARDED = (
    UP
    + upstream("http://local", "local", auth="none")
    + judge("http://judge")
    + table("[[models]]", id="mixed", upstream_model={"anthropic": "a", "local": "b"})
    + table("[[routes]]", model="keyless", provider="local")
    + router("noop", "noop")
    + tiers(id="judged", classifier={"target": "judge"})
    + tiers(id="staged", capable_target="keyless")
    + "[server.auth]\n"
)
SILENT = playing(lambda seen: sse_answer([HANG]))


def refusal(received):
    return received.status, received.json()["error"]["type"]


@pytest.mark.parametrize(
    ("model", "turn", "probe"),
    [
        ("plain", 200, 200),
        ("mixed", 401, 200),
        ("keyless[1m]", 401, 401),
        ("noop[1m]", 401, 401),
        ("judged", 401, 200),
        ("staged", 200, 200),
    ],
)
async def test_a_token_is_needed_by_what_a_request_can_reach(model, turn, probe):
    gateway, mock = gateway_with(GUARDED, **TOKENS)
    body = request("Read", model)
    assert (await gateway.turn(body, headers())).status == turn
    assert len(mock.seen) == (turn == 200)
    assert (await gateway.probe(body, headers())).status == probe
    assert (await gateway.turn(body, headers() | {"x-shunt-token": "token"})).status == 200


async def test_a_refused_turn_does_not_move_its_session():
    gateway, _ = gateway_with(GUARDED, **TOKENS)
    assert (await gateway.turn(request("Bash! Bash!", "staged"), headers())).status == 401
    assert (await gateway.turn(request("Read", "staged"), headers())).status == 200


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        ({"x-door": "other"}, 200),
        ({"authorization": "Bearer token"}, 200),
        ({"x-api-key": "token", "x-door": "wrong"}, 200),
        ({"x-shunt-token": "token"}, 401),
        *(({"x-door": wrong}, 401) for wrong in ("", "me", "me:token", "toke", "TOKEN", "é")),
    ],
)
async def test_a_token_counts_in_three_places(sent, status):
    gateway, _ = gateway_with(GUARDED + "header = 'X-Door'", **TOKENS)
    assert (await gateway.turn(request(model="keyless"), sent)).status == status


@pytest.mark.parametrize(
    ("line", "status"),
    [
        *((f"GET /{path}", 401) for path in ("v1/models", "metrics", "status")),
        ("POST /statusline", 401),
        *((f"GET /{path}", 200) for path in ("", "health?x=1", "routes", "ui")),
        ("HEAD /", 200),
        ("HEAD /api/hello", 404),
        ("POST /v1/messagesx", 404),
        ("GET /v1/messages", 405),
        ("POST /health", 405),
    ],
)
async def test_each_endpoint_answers_a_caller_without_a_token_by_itself(line, status):
    gateway, mock = gateway_with(GUARDED, **TOKENS)
    assert ((await gateway.request(*line.split())).status, mock.seen) == (status, [])


@pytest.mark.parametrize("method", ["POST", "OPTIONS"])
@pytest.mark.parametrize("origin", ["https://page.example", "http://localhost", "null", ""])
async def test_a_web_page_is_refused(method, origin):
    gateway, mock = gateway_with(UP)
    received = await gateway.request(method, "/v1/messages", request(), {"origin": origin})
    assert (refusal(received), mock.seen) == ((403, "permission_error"), [])
    assert not any(name.startswith("access-control") for name in received.headers)


@pytest.mark.parametrize(
    ("bind", "host", "status"),
    [
        *(("[::1]:1", host, 200) for host in ("LocalHost:1", "127.0.0.2", "[::1]:1", "[::1]")),
        *(
            ("[::1]:1", host, 403)
            for host in (
                "page.example",
                "localhost.example",
                "127.0.0.1.example:1",
                "0.0.0.0",
            )
        ),
        ("[::1]:1", None, 200),  # HTTP/1.0, which no browser speaks
        ("0.0.0.0:1", "desk.example", 200),
    ],
)
async def test_a_loopback_gateway_answers_only_to_a_loopback_name(bind, host, status):
    gateway, _ = gateway_with(table("[server]", bind=bind) + "[server.auth]", **TOKENS)
    assert (await gateway.get("/health", {"host": host})).status == status


async def test_faults_are_found_in_their_order():
    limits = {"max_concurrent_requests": 1, "limits": {"max_request_bytes": 50}}
    gateway, _ = gateway_with(table("[server]", **limits) + GUARDED, SILENT, **TOKENS)
    large = b"x" * 51
    async with gateway.open("POST", "/v1/messages", {"model": "plain"}) as holder:
        await holder.begun.wait()
        assert refusal(await gateway.turn(large, {"origin": "x"})) == (403, "permission_error")
        shed = await gateway.turn(large)
        assert (refusal(shed), shed.headers["retry-after"]) == ((503, "overloaded_error"), "1")
        assert [(await gateway.get(p)).status for p in ("/", "/health", "/routes")] == [
            200,
            200,
            503,
        ]
    assert refusal(await gateway.turn(large)) == (413, "request_too_large")
    assert refusal(await gateway.turn(large, {"content-length": None}))[0] == 413
    assert refusal(await gateway.turn(large[1:])) == (400, "invalid_request_error")
    assert refusal(await gateway.turn({"model": "keyless"})) == (401, "authentication_error")
    assert await gateway.metric("shunt_requests_shed_total", {"x-shunt-token": "token"}) == 2


async def test_a_limit_of_no_requests_is_no_limit():
    gateway, _ = gateway_with(table("[server]", max_concurrent_requests=0) + UP)
    assert (await gateway.turn(request())).status == 200


async def test_bodies_held_at_once_are_bounded():
    limits = table("[server.limits]", max_request_bytes=100, max_buffered_bytes=250)
    gateway, _ = gateway_with(limits + UP, SILENT)
    for _ in range(2):
        async with AsyncExitStack() as stack:
            for status in (200, 200, 503):
                opened = gateway.open("POST", "/v1/messages", b'{"model":"m"}'.ljust(100))
                received = await stack.enter_async_context(opened)
                await received.begun.wait()
                assert received.status == status


async def test_a_request_of_20_mib_is_served():
    gateway, mock = gateway_with(UP + tiers(), playing(lambda seen: 200))
    received = await gateway.turn(request([*history("text")[:-1], user("x" * (20 << 20))]))
    assert (received.status, len(mock.seen[0].body) >> 20) == (200, 20)


async def test_clients_that_leave_at_any_moment_give_their_slots_back():
    gateway, mock = gateway_with(table("[server]", max_concurrent_requests=1) + UP, SILENT)

    async def leave_after(steps):
        async with gateway.open("POST", "/v1/messages", request()):
            for _ in range(steps):
                await trio.lowlevel.checkpoint()

    for steps in range(100):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(leave_after, steps % 10)
            nursery.start_soon(leave_after, steps // 10)
    assert all(seen.closed.is_set() for seen in mock.seen)
    mock.handler = playing(lambda seen: 200)
    assert (await gateway.turn(request())).status == 200


async def test_a_page_that_polls_without_a_token_is_logged_once_an_hour(caplog, autojump_clock):
    shunt, _ = gateway_with(GUARDED, **TOKENS)
    for _ in range(7):
        assert (await shunt.request("GET", "/status")).status == 401
        assert (await shunt.request("GET", "/metrics")).status == 401
        await trio.sleep(700)
    assert (caplog.text.count("/status refused"), caplog.text.count("/metrics refused")) == (2, 7)
