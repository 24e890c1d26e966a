"""`[server.auth.models]`."""

import pytest

from shunt_trio.config.errors import ConfigError
from shunt_trio.config.load import parse
from tests.support.configs import CAPABLE, table, tiers, upstream
from tests.support.conversation import headers, request
from tests.support.gateway import gateway_with

TOKENS = {"SHUNT_CLIENT_TOKENS": "me:mine,ci:theirs"}
CONFIG = (
    "auto_include_builtin_models = false\n"
    + upstream("http://up", auth={"mode": "api_key", "key": "ours", "header": "x_api_key"})
    + tiers()
    + tiers(id="claude-other")
    + table("[server.auth.models]", ci=["claude-auto", "claude-haiku-*", "a[bc]"])
)


def carrying(token):
    return headers() | {"x-shunt-token": token}


@pytest.mark.parametrize(
    ("token", "model"),
    [
        ("mine", CAPABLE),
        ("theirs", "claude-auto"),
        ("theirs", "claude-auto[1m]"),
        ("theirs", "claude-haiku-5-5"),
    ],
)
async def test_it_goes_by_the_id_that_was_asked_for(token, model):
    shunt, _ = gateway_with(CONFIG, **TOKENS)
    assert (await shunt.turn(request("Bash! Bash!", model), carrying(token))).status == 200


@pytest.mark.parametrize("path", ["", "/count_tokens", "/other"])
@pytest.mark.parametrize("model", [CAPABLE, "claude-other", "claude-auto2", "ab"])
async def test_a_refusal_names_the_id_and_calls_and_changes_nothing(model, path):
    shunt, mock = gateway_with(CONFIG, **TOKENS)
    body = request("Bash! Bash!", model)
    received = await shunt.request("POST", f"/v1/messages{path}", body, carrying("theirs"))
    assert (received.status, mock.seen) == (403, [])
    assert f"`ci` may not ask for `{model}`" in received.json()["error"]["message"]
    status = (await shunt.get("/status", carrying("mine"))).json()
    assert (status["turns"], status["sessions"], len(shunt.gateway.state.pins)) == (0, [], 0)


async def test_a_batch_is_no_way_around_it():
    shunt, mock = gateway_with(CONFIG, **TOKENS)
    batch = {"requests": [{"params": request(model=CAPABLE)}]}
    received = await shunt.request("POST", "/v1/messages/batches", batch, carrying("theirs"))
    assert (received.status, mock.seen) == (403, [])


@pytest.mark.parametrize(("token", "count"), [("mine", 2), ("theirs", 1)])
async def test_the_model_list_has_only_what_the_token_may_use(token, count):
    shunt, _ = gateway_with(CONFIG, **TOKENS)
    listed = (await shunt.get("/v1/models", carrying(token))).json()["data"]
    assert [model["id"] for model in listed] == ["claude-auto", "claude-other"][:count]


def test_a_name_that_no_token_has_is_refused():
    with pytest.raises(
        ConfigError, match=r"models\.ci: no token has this name; did you mean `cii`"
    ):
        parse(CONFIG, {"SHUNT_CLIENT_TOKENS": "cii:theirs"})
