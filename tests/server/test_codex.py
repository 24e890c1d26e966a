"""`[server.codex_endpoint]`."""

import json

import pytest
import trio

from shunt_trio.config.errors import ConfigError
from shunt_trio.config.load import parse
from tests.support.configs import table, upstream
from tests.support.gateway import gateway_with, playing
from tests.support.openai_api import error
from tests.support.openai_streams import data, event, responses_stream
from tests.support.upstream import CUT, json_answer, sse_answer

POOL = {"mode": "api_key"}
UPSTREAMS = (
    upstream("http://claude")
    + upstream("http://other/v1", "other", "responses", {"mode": "api_key", "key": "others"})
    + upstream("http://openai/v1", "openai", "responses", POOL)
    + "".join(table("[[upstreams.auth.accounts]]", name=name, key=name) for name in "ab")
)
CONFIG = (
    UPSTREAMS
    + table("[catalog.gpt]", input_price=1, output_price=10, cache_read_price=0.1)
    + table("[server.codex_endpoint]", provider="openai")
    + table("[[server.codex_endpoint.routes]]", model="quick", provider="other", upstream_model="q")
)
BODY = b'{ "model": "gpt", "stream": true,\n "input": [], "not_invented_yet": 1.50 }'
STREAM = responses_stream([{"type": "text", "text": 'He said "error".'}])
SESSION = {"session-id": "one"}


def gateway(play=None, config=CONFIG, **environ):
    choose = play if callable(play) else lambda seen: play or sse_answer(STREAM)
    return gateway_with(config, playing(choose), **environ)


async def post(shunt, body=BODY, headers=SESSION, path="/v1/responses"):
    return await shunt.request("POST", path, body, headers)


async def status(shunt):
    return (await shunt.get("/status")).json()


@pytest.mark.parametrize("path", ["/v1/responses", "/responses", "/backend-api/codex/responses"])
async def test_status_headers_and_bytes_are_relayed_both_ways(path):
    shunt, mock = gateway(sse_answer(STREAM, {"x-codex-turn-state": "new"}))
    received = await post(shunt, BODY, SESSION | {"x-codex-turn-state": "old"}, path)
    [seen] = mock.seen
    assert (str(seen.url), seen.body) == ("http://openai/v1/responses", BODY)
    assert (seen.headers["x-codex-turn-state"], seen.headers["session-id"]) == ("old", "one")
    assert (received.body, received.headers["x-codex-turn-state"]) == (b"".join(STREAM), "new")


async def test_a_route_changes_the_upstream_and_the_model_alone():
    shunt, mock = gateway()
    await post(shunt, BODY.replace(b"gpt", b"quick"))
    assert (mock.seen[0].url.host, mock.seen[0].json) == (
        "other",
        json.loads(BODY) | {"model": "q"},
    )


async def test_nothing_of_the_callers_identity_goes_upstream():
    names = "x-api-key api-key cookie chatgpt-account-id openai-organization openai-project"
    mine = dict.fromkeys([*names.split(), "authorization", "x-shunt-token"], "mine")
    shunt, mock = gateway(config=CONFIG + "[server.auth]", SHUNT_CLIENT_TOKENS="me:mine")
    assert (await post(shunt, headers=mine)).status == 200
    assert "mine" not in mock.seen[0].headers.values()


async def test_an_upstreams_refusal_is_relayed_as_it_came():
    refusal = error(400, "Your input exceeds the context window", code="context_length_exceeded")
    received = await post(gateway(refusal)[0])
    assert (received.status, received.body) == (400, refusal.script)


FAILED = event("failed", response={"error": {"code": "rate_limit_exceeded", "message": "Slow."}})


@pytest.mark.parametrize(
    "refusal",
    [error(429), error(401), sse_answer([STREAM[0], FAILED])],
    ids=["429", "401", "inside a 200"],
)
async def test_a_refused_key_gives_way_to_the_next(refusal):
    plays = iter([refusal, sse_answer(STREAM)])
    shunt, mock = gateway(lambda seen: next(plays))
    assert (await post(shunt)).body == b"".join(STREAM)
    assert {seen.headers["authorization"] for seen in mock.seen} == {"Bearer a", "Bearer b"}


async def test_a_pool_relays_a_failure_that_no_other_key_would_mend():
    why = {"code": "context_length_exceeded", "message": "Your input exceeds the context window."}
    stream = [STREAM[0], event("failed", response={"error": why})]
    shunt, mock = gateway(sse_answer(stream))
    received = await post(shunt)
    assert (received.status, received.body, len(mock.seen)) == (200, b"".join(stream), 1)


async def test_requests_without_a_session_keep_to_one_key():
    shunt, mock = gateway()
    for _ in range(3):
        await post(shunt, headers={})
    assert len({seen.headers["authorization"] for seen in mock.seen}) == 1


USAGE = {"input_tokens": 3000, "input_tokens_details": {"cached_tokens": 1000}, "output_tokens": 90}


@pytest.mark.parametrize(
    "answer",
    [
        json_answer({"usage": USAGE}),
        sse_answer([STREAM[0], event("completed", response={"usage": USAGE})]),
        sse_answer([STREAM[0], event("incomplete", response={"usage": USAGE})]),
        sse_answer([data({"type": "response.completed", "response": {"usage": USAGE}})]),
    ],
    ids=["whole", "completed", "incomplete", "unnamed events"],
)
async def test_a_turn_is_priced_and_counts_against_the_budget(answer):
    shunt, mock = gateway(answer, CONFIG + table("[budget]", day=0.002))
    assert b'"error":{' not in (await post(shunt)).body
    assert (await status(shunt))["spend"] == pytest.approx(0.003)
    refused = await post(shunt)
    assert (refused.status, len(mock.seen)) == (400, 1)
    assert refused.json()["error"]["type"] == "billing_error"
    assert "gpt at openai costs money" in refused.json()["error"]["message"]


async def test_a_sub_agent_belongs_to_its_parents_session():
    shunt, _ = gateway()
    await post(shunt)
    await post(shunt, headers=SESSION | {"thread-id": "two", "x-openai-subagent": "review"})
    [session] = (await status(shunt))["sessions"]
    assert session["turns"] == 2


async def test_a_quiet_stream_gets_comments_and_a_cut_one_an_error(autojump_clock):
    received = await post(gateway(sse_answer([*STREAM[:2], 20, CUT]))[0])
    assert b"\n\n: ping\n\n" in received.body
    name, last = received.events[-1]
    assert (name, set(last["error"])) == ("error", {"message", "type", "code"})


async def test_a_client_that_leaves_ends_the_upstream_call(autojump_clock):
    shunt, mock = gateway(sse_answer([*STREAM[:2], 600, *STREAM[2:]]))
    async with shunt.open("POST", "/v1/responses", BODY):
        await trio.sleep(1)
    assert mock.seen[0].closed.is_set() and not mock.seen[0].finished


@pytest.mark.parametrize(
    ("method", "body", "headers", "play", "expected"),
    [
        ("POST", b"{", {}, None, 400),
        ("POST", b"{}", {}, None, 400),
        ("POST", b"(\xb5/\xfd", {"content-encoding": "zstd"}, None, 415),
        ("POST", BODY, {"origin": "http://page"}, None, 403),
        ("POST", BODY, {}, CUT, 502),
        ("GET", b"", {}, None, 405),
    ],
)
async def test_the_gateways_own_errors_have_openais_shape(method, body, headers, play, expected):
    received = await gateway(play)[0].request(method, "/v1/responses", body, headers)
    assert (received.status, list(received.json())) == (expected, ["error"])
    assert list(received.json()["error"]) == ["message", "type", "code"]


async def test_a_turn_needs_a_token_where_there_are_tokens():
    shunt, mock = gateway(config=CONFIG + "[server.auth]", SHUNT_CLIENT_TOKENS="me:mine")
    assert ((await post(shunt)).status, mock.seen) == (401, [])


@pytest.mark.parametrize(
    ("method", "target", "answer"),
    [
        ("POST", "/codex/analytics-events/events", {}),
        ("POST", "/backend-api/codex/analytics-events/events", {}),
        ("GET", "/models", {"models": []}),
        ("GET", "/backend-api/codex/models", {"models": []}),
        ("GET", "/v1/models?client_version=0.177.4", {"models": []}),
    ],
)
async def test_the_clients_other_requests_are_answered_here(method, target, answer):
    shunt, mock = gateway()
    assert ((await shunt.request(method, target, b"{}")).json(), mock.seen) == (answer, [])


async def test_without_the_table_an_id_that_is_routed_to_a_responses_upstream_is_relayed():
    route = table("[[route_prefixes]]", prefix="gpt", provider="openai")
    shunt, mock = gateway(config=UPSTREAMS + route)
    body = b'{"model": "gpt-x",  "input": "Hi.", "previous_response_id": "resp_1"}'
    assert (await shunt.request("POST", "/v1/responses", body)).status == 200
    assert mock.seen[0].body == body


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"provider" = "openai"', '"provider" = "anthropic"', 'provider: .* kind = "responses"'),
        ('"provider" = "other"', '"provider" = "otter"', "did you mean `other`"),
    ],
)
def test_its_upstreams_must_exist_and_speak_responses(old, new, complaint):
    with pytest.raises(ConfigError, match=complaint):
        parse(CONFIG.replace(old, new), {})


@pytest.mark.parametrize(("tier", "unpriced"), [("priority", ["gpt@priority"]), ("auto", [])])
async def test_the_clients_service_tier_has_a_price_of_its_own(tier, unpriced):
    shunt, _ = gateway()
    await post(shunt, json.loads(BODY) | {"service_tier": tier})
    assert (await status(shunt))["unpriced_models"] == unpriced
