"""Tables that need others beside them: whatever a key holds, it is refused or can be served."""

import pytest

from shunt_trio.config import checks
from shunt_trio.config.errors import ConfigError
from shunt_trio.config.schema import (
    AccountTable,
    AuthTable,
    Budget,
    CatalogEntry,
    CodexEndpoint,
    PlainRoute,
    UpstreamTable,
)
from tests.config.test_fuzz import VALUES, key_paths
from tests.fuzz.checks import assert_it_still_reports
from tests.support.anthropic_streams import reply
from tests.support.configs import EFFICIENT, table, tiers, upstream
from tests.support.conversation import headers, request
from tests.support.gateway import gateway_with, playing
from tests.support.upstream import json_answer

BASE = upstream("http://claude") + upstream("http://gpt/v1", "gpt", "responses", "none")
BASE += tiers("adaptive", pace="always")
CODEX = {"provider": "gpt"}
PLAN = table("[[upstreams]]", name="plan", provider="chatgpt-plan")
POOL = upstream("http://pool", "pool", auth={"mode": "api_key"})

# The text before the table, its header and its good keys.
TABLES = {
    CodexEndpoint: ("", "[server.codex_endpoint]", CODEX),
    PlainRoute: (
        table("[server.codex_endpoint]", **CODEX),
        "[[server.codex_endpoint.routes]]",
        CODEX | {"model": "plan"},
    ),
    UpstreamTable: ("", "[[upstreams]]", {"name": "plan", "provider": "chatgpt-plan"}),
    AuthTable: (PLAN, "[upstreams.auth]", {"mode": "chatgpt_plan_oauth"}),
    AccountTable: (POOL, "[[upstreams.auth.accounts]]", {"name": "a", "key": "k"}),
    Budget: ("", "[budget]", {}),
    CatalogEntry: (table("[budget]", day=5), f"[catalog.{EFFICIENT}]", {}),
}


async def is_served(config, home):
    def play(seen):
        return reply(seen) if seen.url.host == "claude" else json_answer({})

    try:
        shunt, _ = gateway_with(config, playing(play), HOME=str(home))
    except ConfigError:
        return False
    assert all(checks.notes(shunt.gateway.runtime.config))
    for notation in ("Read", "Read Bash!"):
        assert (await shunt.turn(request(notation), headers())).status in (200, 402), config
    codex = await shunt.request("POST", "/v1/responses", {"model": "plan", "input": "Hi."})
    is_over_budget = codex.status == 400 and b'"billing_error"' in codex.body
    assert codex.status in (200, 404) or is_over_budget, config
    await assert_it_still_reports(shunt)
    return True


@pytest.mark.parametrize("shape", TABLES, ids=lambda shape: shape.__name__)
async def test_any_value_of_any_key_is_refused_or_served(shape, tmp_path):
    (before, header, keys), outcomes = TABLES[shape], set()
    for path in key_paths(shape):
        others = table(header, **{key: value for key, value in keys.items() if key != path})
        for value in (*VALUES, "1e-320", "'gpt'"):
            print(path, "=", value)
            outcomes.add(await is_served(f"{BASE}{before}{others}{path} = {value}\n", tmp_path))
    assert outcomes == {True, False}
