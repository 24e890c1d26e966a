"""A plan as a backend: its requests, its errors, its pool, and who pays."""

import itertools
import json

import pytest

from shunt_trio.wire.assemble import Assembler
from tests.routing.rig import HARD
from tests.support.anthropic_streams import thinking, tool_use
from tests.support.chatgpt import MODEL, plan_error
from tests.support.configs import CAPABLE, router, table, tiers, upstream
from tests.support.conversation import assistant, request, system, tool_result, user
from tests.support.openai_streams import event
from tests.support.upstream import json_answer, sse_answer
from tests.upstream.plan.rig import Plan

PRICED = table(f'[catalog."{MODEL}"]', input_price=1000, output_price=0)


@pytest.fixture
async def plan(tmp_path):
    plan = Plan(tmp_path)
    plan.sign_in()
    return plan


def failing(code, status):
    """With the status None, the error is inside a stream."""
    error = plan_error(code, "tools")
    if status:
        return json_answer({"error": error}, status)
    return sse_answer([event("created", response={}), event("failed", response={"error": error})])


@pytest.mark.parametrize("stream", [True, False])
async def test_a_request_keeps_to_the_limits_of_the_preview(plan, stream):
    messages = [
        user("Go."),
        assistant(tool_use("Read", "t1")),
        user(tool_result("t1")),
        system("Hm"),
    ]
    body = request(messages, "plan", stream=stream, temperature=0.5, top_p=0.5)
    assert (await plan.turn(body)).status == 200

    [seen] = plan.calls
    [namespace] = seen.json["tools"]
    assert str(seen.url) == "https://api.openai.com/v1/responses"
    assert [tool["name"] for tool in namespace["tools"]] == "Agent Bash Edit Read Write".split()
    assert [item.get("role") for item in seen.json["input"]] == ["user", None, None, "developer"]
    assert "x-api-key" not in seen.headers and "user-agent" not in seen.headers


async def test_a_forced_tool_is_the_only_one_offered(plan):
    await plan.turn(request(model="plan", tool_choice={"type": "tool", "name": "Edit"}))
    sent = plan.calls[0].json
    [only] = sent["tools"][0]["tools"]
    assert (only["name"], sent["tool_choice"]) == ("Edit", "required")


@pytest.mark.parametrize("is_hidden", [False, True])
@pytest.mark.parametrize(
    ("code", "status", "advice"),
    [
        ("usage_limit_exceeded", 429, "chatgpt.com/settings/usage"),
        ("usage_unavailable", 503, "usage_unavailable"),
        ("user_unavailable", 503, "user_unavailable"),
        ("invalid_user", 401, "shunt login chatgpt-plan"),
        ("user_not_eligible", 403, "another account"),
        ("route_not_supported", 403, "base_url"),
        ("unsupported_capability", 400, "in tools. Use another model"),
    ],
)
async def test_each_error_code_stands_for_its_status(plan, code, status, advice, is_hidden):
    plan.chatgpt.script = lambda seen: failing(code, None if is_hidden else status)
    given, message = await plan.error()
    assert (given, advice in message) == (status, True)


async def test_counting_tokens_takes_no_login(tmp_path):
    plan = Plan(tmp_path)
    counted = await plan.shunt.probe(request(model="plan"))
    assert (counted.json()["input_tokens"] > 0, plan.mock.seen) == (True, [])


async def test_a_plan_is_a_subscription_and_no_budget_stops_it(tmp_path):
    plan = Plan(tmp_path, PRICED + table("[budget]", day=0))
    plan.sign_in("work")
    assert (await plan.turn()).status == 200
    report = (await plan.shunt.get("/status")).json()
    assert (report["paid"], report["subscription"]) == (0, 1)


async def test_a_plan_can_be_the_judge(tmp_path):
    targets = {"classifier_target": "plan", "strong_target": CAPABLE, "weak_target": "plan"}
    plan = Plan(
        tmp_path, router("llm_classifier", mode="capability", base_threshold=0.5, **targets)
    )
    plan.sign_in()
    plan.chatgpt.script = lambda seen: HARD
    assert (await plan.turn(request())).route == (CAPABLE, "llm-classifier")


async def test_a_turn_that_a_key_pays_for_in_the_plans_place_says_so(tmp_path):
    keyed = upstream("https://example.com", "keyed", auth={"mode": "api_key", "key": "k"})
    route = table("[[routes]]", model=CAPABLE, provider="keyed")
    plan = Plan(tmp_path, keyed + route + tiers(efficient_target="plan"))
    plan.sign_in()
    plan.chatgpt.script = lambda seen: failing("usage_limit_exceeded", 429)
    assert [(await plan.turn(request())).status for _ in range(4)] == [200] * 4
    line = await plan.shunt.request("POST", "/statusline", {"session_id": "session-1"})
    assert "paid by key" in line.body.decode()


async def test_only_the_gateways_own_users_may_spend_a_plan(tmp_path):
    plan = Plan(tmp_path, "[server.auth]\ntokens_env = 'TOKENS'\n", environ={"TOKENS": "me:mine"})
    plan.sign_in()
    assert ((await plan.turn()).status, plan.mock.seen) == (401, [])


async def serving(plan):
    """The accounts that answer a number of new sessions."""
    turns = [await plan.turn(session=f"{len(plan.mock.seen)}") for _ in range(16)]
    return {received.headers["x-shunt-account"] for received in turns}


async def test_every_login_is_pooled_from_when_it_is_made_until_it_is_signed_out(plan):
    assert await serving(plan) == {"default"}
    path = plan.sign_in("work")
    path.with_name("Not a login.json").write_text("")
    assert await serving(plan) == {"default", "work"}
    path.write_text(json.dumps(plan.saved("work") | {"access_token": "", "refresh_token": ""}))
    assert await serving(plan) == {"default"}
    assert await plan.shunt.metric("shunt_pool_rotations_total") == 0
    assert "--name work" in plan.standings()["work"].problem


@pytest.mark.parametrize(
    ("listed", "used"), [({"account": "b"}, {"b"}), ({"accounts": ["a", "b", "gone"]}, {"a", "b"})]
)
async def test_listed_logins_are_the_only_ones_used(tmp_path, listed, used):
    plan = Plan(tmp_path, auth={"mode": "chatgpt_plan_oauth"} | listed)
    for name in "abc":
        plan.sign_in(name)
    assert await serving(plan) == used


@pytest.mark.parametrize(
    "refusal",
    [("usage_limit_exceeded", 429), ("usage_limit_exceeded", None), ("user_not_eligible", 403)],
)
async def test_a_session_that_moves_leaves_its_reasoning_with_the_account_that_made_it(
    plan, refusal
):
    plan.sign_in("work")
    messages, ids, refused = [user("Go.")], itertools.count(), set()

    def script(seen):
        if seen.user in refused:
            return failing(*refusal)
        return [thinking(f"Thought {next(ids)}."), tool_use("Read")]

    async def step():
        assembler, received = Assembler(), await plan.turn(request(messages, "plan"))
        assembler.feed(received.body)
        blocks = json.loads(assembler.message())["content"]
        messages.extend([assistant(*blocks), user(tool_result(blocks[-1]["id"]))])
        sent = plan.calls[-1].json["input"]
        return received.headers["x-shunt-account"], sum(i["type"] == "reasoning" for i in sent)

    plan.chatgpt.script = script
    first, _ = await step()
    [other] = {"default", "work"} - {first}
    assert await step() == (first, 1)
    refused.add(first)
    assert [await step(), await step()] == [(other, 0), (other, 1)]


async def test_a_client_that_speaks_responses_gets_the_same_refresh(tmp_path):
    plan = Plan(tmp_path, table("[server.codex_endpoint]", provider="chatgpt"))
    body = {"model": MODEL, "input": [], "store": False, "stream": True}
    async with plan.refreshing():
        refused = await plan.shunt.request("POST", "/v1/responses", body)
        plan.sign_in(seconds=0)
        answered = await plan.shunt.request("POST", "/v1/responses", body)
    assert (refused.status, "shunt login" in refused.json()["error"]["message"]) == (401, True)
    assert (answered.events[-1][0], plan.chatgpt.refreshes) == ("response.completed", 1)


@pytest.mark.parametrize("status", [429, None])
async def test_a_plans_usage_limit_moves_every_session_without_another_call(tmp_path, status):
    plan = Plan(tmp_path, tiers(efficient_target="plan"))
    plan.sign_in()
    plan.chatgpt.script = lambda seen: failing("usage_limit_exceeded", status)
    turns = [await plan.turn(request(), session) for session in "aab"]
    assert [turn.route for turn in turns] == [(CAPABLE, "fallback")] * 3
    assert len(plan.calls) == 1


async def test_the_other_tier_serves_while_a_login_is_revoked_and_no_longer(tmp_path):
    plan = Plan(tmp_path, tiers(efficient_target="plan"))
    plan.sign_in()
    plan.chatgpt.grants[0].is_revoked = True
    assert [(await plan.turn(request())).route for _ in range(2)] == [(CAPABLE, "fallback")] * 2
    asking = ("POST", "/statusline", {"session_id": "session-1"})
    assert b"run `shunt login chatgpt-plan" in (await plan.shunt.request(*asking)).body
    plan.sign_in()
    assert (await plan.turn(request())).route[0] == "plan"
    assert b"login" not in (await plan.shunt.request(*asking)).body
