"""Which headers each upstream gets."""

import pytest

from tests.support.configs import table, upstream
from tests.support.conversation import headers, request
from tests.support.gateway import gateway_with, playing

BODY = request(model="m")
CALLER = {"authorization": "Bearer mine", "x-api-key": "also-mine"}
KEY = {"mode": "api_key", "key": "ours"}
TOKENS = {"SHUNT_CLIENT_TOKENS": "me:token"}


async def arrivals(config, sent, **environ):
    gateway, mock = gateway_with(config, playing(lambda seen: 500), **environ)
    await gateway.turn(BODY, sent)
    return [dict(seen.headers) for seen in mock.seen]


def credentials(arrived):
    return {name: value for name, value in arrived.items() if name in CALLER}


async def test_the_clients_headers_pass_but_for_private_and_hop_by_hop_ones():
    passing = headers(agent="a") | {"x-unknown": "é", "anthropic-beta": "unknown-1"}
    private = (
        "cookie x-shunt-token x-shunt-admin-token x-shunt-inbound-client x-door connection upgrade"
        " keep-alive proxy-connection proxy-authorization transfer-encoding accept-encoding x-set"
    )
    config = upstream("http://up:81", headers={"X-Set": "ours"})
    config += table("[server.auth]", header="X-Door")
    [arrived] = await arrivals(config, passing | dict.fromkeys(private.split(), "x"), **TOKENS)
    del arrived["content-length"]
    assert arrived == passing | {"host": "up:81", "accept-encoding": "identity", "x-set": "ours"}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, CALLER),
        ({"auth": "none"}, {}),
        ({"auth": KEY}, {"authorization": "Bearer ours"}),
        ({"auth": KEY | {"header": "x_api_key"}}, {"x-api-key": "ours"}),
        ({"kind": "openai_chat"}, {}),
        (
            {"kind": "responses", "auth": KEY | {"header": "x_api_key"}},
            {"authorization": "Bearer ours"},
        ),
    ],
)
async def test_an_upstream_gets_only_the_credential_that_its_auth_names(keys, expected):
    [arrived] = await arrivals(upstream("http://up", **keys), CALLER | {"x-app": "cli"})
    assert credentials(arrived) == expected
    assert ("x-app" in arrived) == ("kind" not in keys)


async def test_the_callers_credential_goes_to_the_first_passthrough_origin_alone():
    urls = {
        "https://first/a": CALLER,
        "https://FIRST:443/b": CALLER,
        "http://first:443": {},
        "https://first:444": {},
        "https://second": {},
    }
    config = upstream("https://keyless", auth="none")
    config += "".join(upstream(url, url) for url in urls)
    config += table("[[models]]", id="m", upstream_model=dict.fromkeys(["anthropic", *urls], "m"))
    assert list(map(credentials, await arrivals(config, CALLER))) == [{}, *urls.values()]


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        ({"authorization": "bearer  token", "x-api-key": "mine"}, ["x-api-key"]),
        ({"authorization": "token"}, []),
        ({"authorization": "Bearer mine", "x-api-key": "token"}, ["authorization"]),
        ({"authorization": "Bearer sk-ant-oat01-x", "x-api-key": "mine"}, ["authorization"]),
    ],
)
async def test_a_gateway_token_or_a_key_beside_a_login_is_dropped(sent, kept):
    [arrived] = await arrivals(upstream("http://up") + "[server.auth]", sent, **TOKENS)
    assert credentials(arrived) == {name: sent[name] for name in kept}


@pytest.mark.parametrize(
    ("auth", "betas", "kept"),
    [
        ("passthrough", "oauth-1,a", "oauth-1,a"),
        (KEY, "oauth-1, a", "a"),
        ("none", "oauth-1", None),
    ],
)
async def test_oauth_betas_go_with_the_callers_credential(auth, betas, kept):
    [arrived] = await arrivals(upstream("http://up", auth=auth), CALLER | {"anthropic-beta": betas})
    assert arrived.get("anthropic-beta") == kept


async def test_a_used_up_budget_does_not_hand_the_callers_credential_to_the_next_origin():
    config = upstream("https://first") + upstream("https://second", "second")
    config += table("[[models]]", id="m", upstream_model={"anthropic": "dear", "second": "free"})
    config += table("[catalog.free]", input_price=0, output_price=0) + table("[budget]", day=0)
    [arrived] = await arrivals(config, CALLER)
    assert (arrived["host"], credentials(arrived)) == ("second", {})
