"""Each config in etc/ loads without a warning and does what it says. No host is contacted."""

import re
from pathlib import Path

import pytest

from shunt_trio.routing.base import Outcome, Source
from shunt_trio.routing.dispatch import ROUTERS
from tests.routing.rig import FAILING, HARD, escalate
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import error
from tests.support.chatgpt import ChatGPT
from tests.support.conversation import headers, request
from tests.support.inprocess import InProcess
from tests.support.openai_api import OpenAI
from tests.support.openai_clients import BOTH
from tests.support.prefill import StandIn, pretend_installed
from tests.support.upstream import Upstream

ROOT = Path(__file__).parents[1]
KEYS = {
    "JUDGE_KEY": "judge",
    "ANTHROPIC_KEY_FIRST": "first",
    "ANTHROPIC_KEY_SECOND": "second",
    "OPENROUTER_API_KEY": "third",
    "OPENAI_KEY_FIRST": "first",
    "OPENAI_KEY_SECOND": "second",
    "SHUNT_CLIENT_TOKENS": "me:mine,ci:theirs",
}
OPUS, SONNET = "claude-opus-5-6", "claude-sonnet-5-6"

# file -> a history, what every model says, and the route of a sub-agent's turn
TURNS = {
    "noop": ("", "ok", ("claude-noop", "noop")),
    "adaptive": (FAILING, "ok", (OPUS, "override")),
    "auto": (FAILING, "ok", (OPUS, "override")),
    "stage_router": ("Read text", HARD, (OPUS, "llm-classifier")),
    "capability": ("", HARD, (OPUS, "llm-classifier")),
    "custom": ("", '{"kind": "routine"}', (SONNET, "llm-classifier")),
    "escalation": ("", escalate(False), (SONNET, "escalation_weak")),
    "composite": ("", HARD, (OPUS, "llm-classifier")),
    "advisor": ("Read Edit Bash", "APPROVE", (SONNET, "advisor_approve")),
    "plan_execute": ("Edit", "ok", (SONNET, "handoff")),
    "random": ("", "ok", ("claude-sonnet-5-5", "random_session")),
    "conditional": ("", "ok", (OPUS, "conditional")),
    "prefill_router": ("", "ok", (SONNET, "prefill")),
    "subagents": (FAILING, "ok", (SONNET, "subagent")),
    "judged_subagents": (FAILING, '{"kind": "search"}', ("claude-haiku-5-5", "llm-classifier")),
}


@pytest.fixture(autouse=True)
def _without_torch(monkeypatch):
    pretend_installed(monkeypatch)


def serving(name, script, **environ):
    upstream = Upstream(Anthropic(script))
    shunt = InProcess((ROOT / "etc" / f"{name}.toml").read_text(), upstream, KEYS | environ)
    assert shunt.gateway.config_status.warnings == []
    return shunt, upstream


@pytest.mark.parametrize("name", TURNS)
async def test_an_example_routes_a_turn(name):
    messages, said, route = TURNS[name]
    shunt, _ = serving(name, lambda seen: said)
    config = shunt.gateway.runtime.config
    [model] = config.models
    shunt.gateway.adopt(config, {model: StandIn([0.2, 0.8])})
    sent = headers("session-b", "child") | {"x-task": "design"}
    received = await shunt.turn(request(messages, model), sent)
    assert (received.route, received.events[-1][0]) == (route, "message_stop")


@pytest.mark.parametrize("name", TURNS)
@pytest.mark.parametrize("api", BOTH, ids=repr)
async def test_an_example_serves_a_client_of_openais_protocols(name, api):
    _, said, _ = TURNS[name]
    shunt, upstream = serving(name, lambda seen: said)
    config = shunt.gateway.runtime.config
    [model] = config.models
    shunt.gateway.adopt(config, {model: StandIn([0.2, 0.8])})
    history = [api.say("Go.")]
    for id in "abc":
        history += [api.call(id), api.result(id)]
    heard = await api.ask(shunt, history, model=model, tools=[api.tool()])
    assert (heard.ending, heard.text) == ("whole", "" if name == "noop" else said)
    assert upstream.handler.refusals == []


async def test_the_failover_example_tries_both_keys_and_then_the_other_provider():
    shunt, upstream = serving("failover", lambda seen: "ok" if "/" in seen.model else error(429))
    received = await shunt.turn(request(model="claude-sonnet-5-6"), headers())
    assert (received.status, received.headers["x-gateway-upstream"]) == (200, "openrouter")
    assert {seen.headers["x-api-key"] for seen in upstream.seen[:-1]} == {"first", "second"}


async def test_the_codex_example_holds_one_token_to_its_models():
    shunt, upstream = serving("codex", None)
    upstream.handler = OpenAI()
    statuses = []
    for model in ("quick", "gpt-5.4"):
        body = {"model": model, "stream": True, "input": []}
        received = await shunt.request("POST", "/v1/responses", body, {"x-shunt-token": "theirs"})
        statuses.append(received.status)
    assert (statuses, upstream.models) == ([200, 403], ["gpt-5.4-mini"])


async def test_the_plan_example_gives_an_easy_turn_to_the_plan(tmp_path):
    shunt, upstream = serving("chatgpt_plan", None, HOME=str(tmp_path))
    upstream.handler = ChatGPT()
    upstream.handler.sign_in(tmp_path)
    received = await shunt.turn(request(), headers())
    assert (received.route[0], received.events[-1][0]) == ("gpt-6-luna", "message_stop")


def test_every_example_is_tested_and_every_router_has_one():
    assert {path.stem for path in ROOT.glob("etc/*.toml")} == {
        *TURNS,
        "failover",
        "codex",
        "chatgpt_plan",
    }
    configs = [serving(name, None)[0].gateway.runtime.config for name in TURNS]
    models = [model for config in configs for model in config.models.values()]
    shown = {type(table) for model in models for table in (model.router, model.subagents)}
    assert [table.__name__ for table in ROUTERS if table not in shown] == []


def test_the_manual_names_every_example_source_and_outcome():
    manual = (ROOT / "docs" / "routing.md").read_text()
    assert set(re.findall(r"\.\./etc/(\w+)\.toml", manual)) == {*TURNS, "failover"}
    assert [name for name in (*Source, *Outcome) if f"`{name}`" not in manual] == []
