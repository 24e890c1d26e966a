"""Other paths under `/v1/messages/`, and threads."""

import pytest

from tests.support.anthropic_streams import message, reply
from tests.support.configs import CAPABLE, EFFICIENT, table, tiers, upstream
from tests.support.conversation import headers, request
from tests.support.gateway import gateway_with, playing
from tests.support.upstream import Answer, json_answer

KEY = {"mode": "api_key", "key": "ours"}
CONFIG = upstream("http://up") + upstream("http://keyed", "keyed", auth=KEY) + tiers()
ON_A_KEY = table("[[routes]]", model=CAPABLE, provider="keyed")


def gateway(config=CONFIG, play=None, **environ):
    def choose(seen):
        return reply(seen) if seen.path == "/v1/messages" else play or json_answer({"ok": 1})

    return gateway_with(config, playing(choose), **environ)


async def test_a_routers_id_is_replaced_by_the_sessions_tier_and_nothing_is_changed():
    shunt, mock = gateway()
    await shunt.turn(request("Bash! Bash!"), headers())
    for session in ("session-1", "new"):
        body = {"model": "claude-auto", "x": [1]}
        received = await shunt.request("POST", "/v1/messages/a/b?c=d", body, headers(session))
        assert received.json() == {"ok": 1}
    assert [seen.json for seen in mock.seen[1:]] == [
        {"model": model, "x": [1]} for model in (CAPABLE, EFFICIENT)
    ]
    assert str(mock.seen[1].url) == "http://up/v1/messages/a/b?c=d"
    assert mock.seen[1].headers["x-api-key"] == "dummy-key"
    assert (await shunt.get("/status")).json()["turns"] == 1


@pytest.mark.parametrize(
    ("method", "body"), [("GET", b""), ("DELETE", b""), ("POST", b"\xff raw"), ("PUT", b'{"a": 1}')]
)
async def test_a_request_that_names_no_model_goes_as_it_is_to_the_sessions_upstream(method, body):
    shunt, mock = gateway(CONFIG + ON_A_KEY, Answer(b"", 204, {"content-type": "application/json"}))
    await shunt.turn(request("Bash! Bash!"), headers())
    for session, host in (("session-1", "keyed"), ("new", "up")):
        received = await shunt.request(method, "/v1/messages/batches/1", body, headers(session))
        seen = mock.seen[-1]
        assert (received.status, seen.method, seen.body, seen.url.host) == (204, method, body, host)


@pytest.mark.parametrize("body", [b"", {"model": "claude-auto"}, {"model": CAPABLE}])
async def test_a_key_of_the_gateways_needs_a_token_there_too(body):
    shunt, mock = gateway("[server.auth]\n" + CONFIG + ON_A_KEY, SHUNT_CLIENT_TOKENS="me:token")
    await shunt.turn(request("Bash! Bash!"), headers() | {"x-shunt-token": "token"})
    received = await shunt.request("POST", "/v1/messages/x", body, headers())
    assert (received.status, len(mock.seen)) == (401, 1)


@pytest.mark.parametrize(
    "rest", ["../files", "a/../../files", "..", "%2e%2e/files", "..\\files", "..;/files", "a\nb"]
)
async def test_there_is_no_way_out_of_the_prefix(rest):
    shunt, mock = gateway()
    received = await shunt.request("GET", f"/v1/messages/{rest}", headers=headers())
    assert (received.status, mock.seen) == (400, [])


async def test_a_tier_of_another_protocol_is_passed_over():
    config = CONFIG + upstream("http://chat", "chat", "openai_chat", "none")
    shunt, mock = gateway(config + table("[[routes]]", model=EFFICIENT, provider="chat"))
    await shunt.request("POST", "/v1/messages/x", {"model": "claude-auto"}, headers())
    assert mock.models == [CAPABLE]
    received = await shunt.request("POST", "/v1/messages/x", {"model": EFFICIENT}, headers())
    assert received.status == 404 and f"{EFFICIENT} at chat" in received.body.decode()


async def test_what_such_a_request_is_billed_is_in_the_ledger():
    shunt, _ = gateway(play=json_answer(message()))
    await shunt.request("POST", "/v1/messages/x", {"model": "claude-auto"}, headers())
    assert (await shunt.get("/status")).json()["spend"] == pytest.approx(0.0033)


async def test_a_thread_is_refused_by_a_router_and_passed_on_for_a_model():
    shunt, mock = gateway()
    refused = await shunt.turn(request(thread={"type": "create"}), headers())
    assert (refused.status, mock.seen) == (400, [])
    assert refused.json()["error"]["details"] == {"error_code": "thread_unsupported_request"}
    assert (await shunt.turn(request(model=CAPABLE, thread={"type": "create"}))).status == 200


async def test_the_callers_key_reaches_no_origin_there_that_a_turn_would_keep_it_from():
    both = table("[[models]]", id="m", upstream_model={"anthropic": "kimi", "second": CAPABLE})
    shunt, mock = gateway(CONFIG + upstream("http://second", "second") + both)
    await shunt.request("POST", "/v1/messages/x", {"model": "m"}, headers())
    assert [seen.url.host for seen in mock.seen] == ["up"]


@pytest.mark.parametrize(
    ("kind", "body"),
    [("text/event-stream", b"event: done\ndata: {}\n\n"), ("application/jsonl", b"{}\n{}\n")],
)
async def test_an_answer_that_is_no_message_is_relayed_as_it_came(kind, body):
    shunt, _ = gateway(play=Answer(body, 200, {"content-type": kind}))
    received = await shunt.get("/v1/messages/batches/1/results", headers())
    assert (received.status, received.body) == (200, body)


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("POST", "batches", 402),
        ("PUT", "not-invented-yet", 402),
        ("GET", "batches/1/results", 200),
        ("POST", "batches/1/cancel", 200),
        ("DELETE", "batches/1", 200),
    ],
)
async def test_a_used_up_budget_refuses_all_that_may_spend(method, path, status):
    shunt, mock = gateway(CONFIG + table("[budget]", day=0))
    received = await shunt.request(method, f"/v1/messages/{path}", {"requests": []}, headers())
    assert (received.status, len(mock.seen)) == (status, status == 200)
    assert status == 200 or b"and anthropic costs money" in received.body
