"""`/v1/models` and `/routes`."""

import pytest
import trio

from tests.config.examples import entry
from tests.support.configs import CAPABLE, EFFICIENT, table, tiers, upstream
from tests.support.gateway import gateway_with, playing
from tests.support.upstream import CUT, HANG, Answer, json_answer

UP = upstream("http://up")
OWN = table("[[models]]", id="own", display_name="Own")
KEY = {"x-api-key": "mine"}


def page(*ids, has_more=False):
    data = [{"id": id, "display_name": "Theirs", "max_tokens": 9, "private": 1} for id in ids]
    return json_answer({"data": data, "has_more": has_more, "last_id": ids[-1]})


async def listed(gateway, sent=KEY):
    return [each["id"] for each in (await gateway.get("/v1/models?limit=1", sent)).json()["data"]]


async def test_the_configs_models_come_before_the_providers():
    gateway, mock = gateway_with(UP + OWN + tiers(), playing(lambda seen: page("a", "own")))
    default = {"default_target": EFFICIENT, "default_source": "no_signal"}
    common = {"type": "model", "object": "model", "created": 0, "owned_by": "shunt"}
    assert (await gateway.get("/v1/models", KEY | {"cookie": "c"})).json() == {
        "object": "list",
        "data": [
            {**common, "id": "own", "display_name": "Own"},
            {**common, "id": "claude-auto", **default},
            {**common, "id": "a", "display_name": "Theirs", "max_tokens": 9},
        ],
        "has_more": False,
        "first_id": "own",
        "last_id": "a",
    }
    [seen] = mock.seen
    assert (seen.method, seen.url) == ("GET", "http://up/v1/models?limit=1000")
    assert (KEY | {"anthropic-version": "2023-06-01"}).items() <= dict(seen.headers).items()
    assert "cookie" not in seen.headers


async def test_an_empty_list_has_null_ids():
    received = await gateway_with(UP)[0].get("/v1/models")
    assert received.json() == {
        "object": "list",
        "data": [],
        "has_more": False,
        "first_id": None,
        "last_id": None,
    }


async def test_five_pages_are_followed():
    def after(seen):
        return page(seen.url.params.get("after_id", "") + "&", has_more=True)

    gateway, _ = gateway_with(UP, playing(after))
    assert await listed(gateway) == ["&" * count for count in range(1, 6)]


@pytest.mark.parametrize(
    "play", [401, CUT, Answer(b"<html>"), Answer([b"{", CUT]), Answer([HANG]), json_answer({})]
)
async def test_a_provider_that_fails_leaves_the_configs_models(autojump_clock, play):
    gateway, mock = gateway_with(UP + OWN, playing(lambda seen: play))
    assert await listed(gateway) == ["own"]
    assert trio.current_time() <= 2
    assert mock.seen[0].closed.is_set()


@pytest.mark.parametrize(
    ("config", "sent"),
    [
        ("auto_include_builtin_models = false\n" + UP, KEY),
        (UP, {}),
        (UP + "[server.auth]\n", {"x-api-key": "token"}),
        (upstream("http://up", kind="responses"), KEY),
        (upstream("http://up", auth={"mode": "api_key", "env": "UNSET"}), KEY),
    ],
)
async def test_the_provider_is_not_asked_without_a_way_to(config, sent):
    gateway, mock = gateway_with(config + OWN, SHUNT_CLIENT_TOKENS="me:token")
    assert (await listed(gateway, sent), mock.seen) == (["own"], [])


async def test_a_keyed_provider_is_asked_with_its_own_key():
    config = upstream("http://up", auth={"mode": "api_key", "key": "ours"})
    gateway, mock = gateway_with(config, playing(lambda seen: page("a")))
    assert await listed(gateway) == ["a"]
    assert mock.seen[0].headers["authorization"] == "Bearer ours"
    assert "x-api-key" not in mock.seen[0].headers


async def test_routes_are_listed_by_public_id_with_the_keys_that_are_set():
    route = {"provider": "anthropic", "effort": "high"}
    gateway, _ = gateway_with(UP + table("[[routes]]", model="m[1m]", **route))
    assert (await gateway.get("/routes")).json() == {"data": [{"model": "m", **route}]}


async def test_a_stage_router_is_listed_with_its_default_tier():
    gateway, _ = gateway_with(UP + tiers(picker="capable_first"))
    assert (await gateway.get("/routes")).json()["routers"] == [
        {
            "model": "claude-auto",
            "algorithm": "stage_router",
            "targets": [CAPABLE, EFFICIENT],
            "capable_target": CAPABLE,
            "efficient_target": EFFICIENT,
            "default_tier": "capable",
        }
    ]


@pytest.mark.parametrize(
    ("name", "targets", "judged", "target", "source"),
    [
        ("adaptive", ["big", "small"], False, None, None),
        ("capability", ["big", "small"], True, "big", "classifier_default"),
        ("custom", ["big", "small"], True, "small", "classifier_default"),
        ("escalation", ["big", "small"], True, "small", "classifier_default"),
        ("composite", ["big", "small"], True, "small", "classifier_default"),
        ("advisor", ["big"], True, "big", "classifier_default"),
        ("random", ["big", "small"], False, "big", "random"),
        ("plan", ["big", "small"], False, "big", "planning"),
        ("noop", [], False, None, None),
    ],
)
async def test_each_router_is_listed_with_its_default_answer(name, targets, judged, target, source):
    gateway, mock = gateway_with(entry(name))
    [shown] = (await gateway.get("/routes")).json()["routers"]
    assert (shown["targets"], shown.get("judges")) == (targets, ["judge"] if judged else None)
    assert (shown.get("default_target"), shown.get("default_source")) == (target, source)
    assert (None in shown.values(), mock.seen) == (False, [])
