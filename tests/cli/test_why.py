"""`shunt why` as a user runs it, with a gateway and without one."""

import json
import socket

import pytest

from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import error
from tests.support.conversation import headers, request
from tests.support.process import SHUNT, run_shunt


@pytest.fixture
def no_gateway():
    """The options that point a command at a port where nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield "--bind", f"127.0.0.1:{unused.getsockname()[1]}"


async def test_the_ledger_gives_what_the_gateway_gave_but_for_an_errors_text(
    user, serve, no_gateway
):
    plays = iter(["ok", "ok", error(400, "it quotes the prompt", {"request-id": "req_1"})])
    upstream = await serve(Anthropic(lambda seen: next(plays)))
    config = configs.upstream(upstream.url) + configs.tiers("adaptive")
    async with run_shunt(user.home, config) as shunt:
        gateway = "--bind", shunt.url.removeprefix("http://")
        for session in ("aaaa1111-0", "bbbb2222-0", "bbbb2222-0"):
            await shunt.http.post("/hooks", json={"session_id": session, "cwd": str(user.home)})
            await shunt.turn(request(), headers(session))
        assert "2 sessions match this folder" in (await user.run(*SHUNT, "why", *gateway)).stderr
        inside = {"CLAUDE_CODE_SESSION_ID": "bbbb2222-0"}
        live = json.loads(await user.shunt("why", "--json", *gateway, env=inside))
    assert live["turns"][1]["error"] == 'anthropic answered 400: "it quotes the prompt"'
    assert sum(live["parts"].values()) == pytest.approx(upstream.handler.billing.charges[1].dollars)

    stored = json.loads(await user.shunt("why", "bbbb", "--json", *no_gateway))
    live["turns"][1]["error"] = "anthropic answered 400: invalid_request_error"
    assert stored == live
    text = await user.shunt("why", *no_gateway)
    assert text.startswith(f"{user.home.name} bbbb2222   2 turns   $")
    assert "invalid_request_error (request req_1)" in text


async def test_without_a_ledger_it_says_that_no_session_matches_and_makes_no_file(user, no_gateway):
    assert await user.refusal("why", "api", *no_gateway) == "shunt: no session matches `api`"
