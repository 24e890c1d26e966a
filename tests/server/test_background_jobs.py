"""Titles and prompt hooks go only where their session's turns go."""

import pytest

from tests.support import configs
from tests.support.conversation import headers, request
from tests.support.gateway import gateway_with

HAIKU = "claude-haiku-5-5"
ONLY_CLAUDE = configs.upstream("http://anthropic") + configs.tiers("adaptive")
MIXED = (
    ONLY_CLAUDE
    + configs.upstream("http://local", "local", auth="none")
    + configs.table("[[models]]", id="private", upstream_model={"local": "qwen"})
)


async def job(gateway, named=HAIKU, model=HAIKU):
    sent = headers(request_class="auxiliary") | {"x-shunt-background": named}
    return await gateway.turn(request(model=model), sent)


def places(mock):
    return [(seen.url.host, seen.model) for seen in mock.seen]


@pytest.mark.parametrize("named", [HAIKU, f"{HAIKU}; resumed"])
async def test_a_job_follows_its_session_to_a_local_model(named):
    gateway, mock = gateway_with(MIXED)
    await gateway.turn(request(model="private"), headers(request_class="main"))
    assert (await job(gateway, named)).status == 200
    assert places(mock) == [("local", "qwen")] * 2
    assert "x-shunt-background" not in mock.seen[-1].headers


async def test_the_status_line_tells_of_a_change_of_model_before_any_turn_does():
    gateway, mock = gateway_with(MIXED)
    for model in ("private", "claude-auto[1m]"):
        said = {"session_id": "session-1", "model": {"id": model}}
        await gateway.request("POST", "/statusline", said)
        await job(gateway)
    assert places(mock) == [("local", "qwen"), ("anthropic", HAIKU)]


async def test_a_background_model_that_the_user_chose_is_left_alone():
    gateway, mock = gateway_with(MIXED)
    await gateway.turn(request(), headers(request_class="main"))
    await job(gateway, model="private")
    assert places(mock)[-1] == ("local", "qwen")


@pytest.mark.parametrize(
    ("config", "named", "is_sent"),
    [
        (MIXED, HAIKU, True),
        (ONLY_CLAUDE, f"{HAIKU}; resumed", True),
        (MIXED, f"{HAIKU}; resumed", False),
    ],
    ids=["a new session", "one provider", "resumed"],
)
async def test_a_job_of_an_unknown_session_is_sent_only_if_it_cannot_go_astray(
    config, named, is_sent
):
    gateway, mock = gateway_with(config)
    assert (await job(gateway, named)).status == (200 if is_sent else 403)
    assert len(mock.seen) == is_sent
