"""Sessions of Codex CLI and opencode get all that Claude Code's do."""

import json
import re

import pytest
import trio
from openai.types import Model

from tests.support import configs, conversation
from tests.support.anthropic_api import Anthropic, in_order
from tests.support.anthropic_binding import misfits
from tests.support.anthropic_streams import error, thinking, tool_use
from tests.support.configs import OPUS, SONNET, TODAYS, table, tiers
from tests.support.gateway import gateway_with
from tests.support.openai_api import OpenAI
from tests.support.openai_clients import ADAPTIVE, BOTH, CHAT, KEY, RESPONSES, StrictClaude, door
from tests.support.providers import PROVIDERS, Strict, provider
from tests.support.upstream import json_answer

both = pytest.mark.parametrize("api", BOTH, ids=repr)
SEARCH = {"type": "web_search", "external_web_access": True}


def working(seen):
    return [thinking(f"Thought {len(seen.body)}."), "Next.", tool_use("run", n=1), tool_use("run")]


async def loop(api, gateway, outputs, history=None, **fields):
    """Ask, answer every call with the next of `outputs`, and so on. Returns the history."""
    history = history or [api.say("Be brief.", "system"), api.say("Go.")]
    for output in [*outputs, None]:
        heard = await api.ask(gateway, history, **{"tools": [api.tool()]} | fields)
        assert heard.ending == "whole", heard.error
        if output is not None:
            history += heard.items + [api.result(id, output) for id, *_ in heard.calls]
    return history


@both
@pytest.mark.parametrize("stream", [True, False])
async def test_each_turn_of_a_loop_reads_the_last_from_the_cache_and_keeps_its_thinking(
    api, stream
):
    gateway, mock = door(working)
    await loop(api, gateway, ["a", "b", "c"], stream=stream)
    charges = mock.handler.billing.charges
    assert [charge.read for charge in charges[1:]] == [charge.prompt for charge in charges[:-1]]
    answers = mock.seen[-1].json["messages"][1::2]
    order = ["thinking", "text", "tool_use", "tool_use"]
    assert [[block["type"] for block in each["content"]] for each in answers] == [order] * 3
    assert not list(misfits(mock.seen[-1].json))
    spend = (await gateway.get("/why?session=s-1")).json()["spend"]
    assert spend == pytest.approx(mock.handler.billing.total)


@both
async def test_the_cache_is_found_again_after_a_step_of_many_blocks(api):
    gateway, mock = door()
    history = [api.say("Go.")]
    history += (await api.ask(gateway, history)).items
    await api.ask(gateway, history + [api.say(f"Line {n}.") for n in range(30)])
    first, second = mock.handler.billing.charges
    assert second.read == first.prompt


@both
async def test_a_request_that_will_not_come_again_pays_for_no_cache_write(api):
    gateway, mock = door()
    await api.ask(gateway, [api.say("Hi.")], headers={api.session_header: None})
    assert b"cache_control" not in mock.seen[0].body


@both
@pytest.mark.parametrize("model", ["claude-auto", OPUS])
@pytest.mark.parametrize("effort", ["none", "high"])
async def test_a_client_that_edits_its_history_is_not_refused_over_bound_thinking(
    api, model, effort
):
    gateway, mock = door(working)
    history = await loop(api, gateway, ["a"], model=model, **api.effort(effort))
    history[0] = api.say("Be very brief.", "system")
    await loop(api, gateway, [], history, model=model, **api.effort(effort))
    assert list(misfits(mock.seen[-1].json))


async def test_a_chat_session_goes_on_without_its_thinking_after_a_restart():
    history = await loop(CHAT, door(working)[0], ["a"])
    gateway, mock = door(working)
    await loop(CHAT, gateway, [], history)
    assert b"Thought" not in mock.seen[0].body


async def test_one_session_never_gets_the_thinking_of_another():
    gateway, mock = door(working)
    history = await loop(CHAT, gateway, ["a"])
    await loop(CHAT, gateway, [], history, headers={CHAT.session_header: "s-2"})
    assert [b"Thought" in seen.body for seen in mock.seen] == [False, True, False]


@pytest.mark.parametrize("header", ["authorization", "x-api-key"])
@pytest.mark.parametrize("session", ["s-1", None])
async def test_one_caller_never_gets_the_thinking_of_another(header, session):
    gateway, mock = door(working)
    headers = {"authorization": None, CHAT.session_header: session}
    history = await loop(CHAT, gateway, ["a"], headers=headers | {header: KEY})
    await loop(CHAT, gateway, [], history, headers=headers | {header: f"{KEY}-other"})
    assert [b"Thought" in seen.body for seen in mock.seen] == [False, True, False]


async def test_conversations_without_a_session_keep_their_own_thinking_though_call_ids_repeat():
    def script(seen):
        prompt = seen.json["messages"][0]["content"][0]["text"]
        return [thinking(f"About {prompt}"), tool_use("run", "call_0")]

    gateway, mock = door(script)
    options = {"tools": [CHAT.tool()], "headers": {CHAT.session_header: None}}
    cats = await CHAT.ask(gateway, [CHAT.say("cats")], **options)
    await CHAT.ask(gateway, [CHAT.say("dogs")], **options)
    await CHAT.ask(gateway, [CHAT.say("cats"), *cats.items, CHAT.result("call_0")], **options)
    assert mock.seen[-1].json["messages"][1]["content"][0]["thinking"] == "About cats"


@both
async def test_failing_calls_move_a_session_up(api):
    gateway, mock = door(working)
    await loop(api, gateway, ["fine", api.failure, api.failure])
    assert (mock.models[:2], mock.models[-1]) == ([SONNET, SONNET], OPUS)


EXIT_1 = "Wall time: 0.1 seconds\nProcess exited with code 1\nOriginal token count: 0\nOutput:\n"
REJECTED = 'exec_command failed: CreateProcess { message: "Rejected(\\"approval request failed'


@pytest.mark.parametrize(
    ("api", "command", "output", "is_error"),
    [
        (RESPONSES, "make", EXIT_1, True),
        (RESPONSES, "rg word", EXIT_1, False),
        (RESPONSES, "make", EXIT_1.replace("code 1", "code 0") + RESPONSES.failure, False),
        (RESPONSES, "", "apply_patch verification failed: no such file", True),
        (RESPONSES, "", "unsupported call: go", True),
        (RESPONSES, "", "failed to parse function arguments: missing field", True),
        (RESPONSES, "", "Wall time: 1.0 seconds\naborted by user", False),
        (RESPONSES, "", REJECTED, False),
        (RESPONSES, "", CHAT.failure, False),
        (CHAT, "", "Could not find oldString in the file. It must match.", True),
        (CHAT, "", "The edit tool was called with invalid arguments: no path", True),
        (CHAT, "", "The user rejected permission to use this specific tool call.", False),
    ],
)
async def test_a_result_is_an_error_if_that_client_words_a_failure_so(
    api, command, output, is_error
):
    gateway, mock = door()
    call = api.call("a", arguments=json.dumps({"cmd": command}))
    await api.ask(gateway, [api.say("Go."), call, api.result("a", output)])
    assert mock.seen[0].json["messages"][-1]["content"][0].get("is_error", False) == is_error


@pytest.mark.parametrize(
    ("api", "role", "entering", "leaving"),
    [
        (
            RESPONSES,
            "developer",
            "<collaboration_mode># Plan Mode",
            "<collaboration_mode># Default",
        ),
        (
            CHAT,
            "user",
            "<system-reminder>\n# Plan Mode - System Reminder",
            "<system-reminder>\nYour operational mode has changed from plan to build.",
        ),
    ],
)
async def test_plan_mode_and_a_high_effort_ask_for_the_capable_model(api, role, entering, leaving):
    gateway, _ = door()
    history, sources = [api.say("Hi."), api.say("Hello.", "assistant")], []
    for said in entering, "More.", leaving:
        history += [api.say(said, role), api.say("Go.")]
        sources.append((await api.post(gateway, history)).route[1])
        history.append(api.say("ok", "assistant"))
    assert [source == "asked" for source in sources] == [True, True, False]
    assert (await api.post(gateway, history, **api.effort("xhigh"))).route == (OPUS, "asked")


async def test_a_clients_tool_names_count_for_that_client_only():
    gateway, _ = door(config=configs.upstream("http://claude") + tiers("plan_execute", **TODAYS))
    history = [RESPONSES.say("Go."), RESPONSES.call("a", "apply_patch"), RESPONSES.result("a")]
    assert (await RESPONSES.post(gateway, history)).route[0] == SONNET
    assert (await RESPONSES.post(gateway, history, headers={"session-id": None})).route[0] == OPUS


@pytest.mark.parametrize(
    ("api", "headers"),
    [
        (RESPONSES, {"x-openai-subagent": "collab_spawn", "thread-id": "t-2"}),
        (CHAT, {"x-opencode-session-id": "s-2", "x-parent-session-id": "s-1"}),
    ],
)
async def test_a_pin_holds_for_a_session_and_its_sub_agents(api, headers):
    gateway, mock = door()
    await api.ask(gateway, [api.say("Go.")])
    pinned = await gateway.request("POST", "/pin", {"session": "s-1", "tier": "capable"})
    assert pinned.status == 200
    for each in {}, headers, {api.session_header: "another"}:
        await api.ask(gateway, [api.say("Go.")], headers=each)
    assert mock.models == [SONNET, OPUS, OPUS, SONNET]


@pytest.mark.parametrize(
    ("api", "system", "headers"),
    [
        (RESPONSES, "Work.", {"x-codex-turn-metadata": '{"request_kind":"compaction"}'}),
        (RESPONSES, "Work.", {"x-codex-turn-metadata": '{"thread_source":"thread_title"}'}),
        (CHAT, "You are a title generator.", {}),
        (CHAT, "You are a context summarization agent.", {}),
    ],
)
async def test_titles_and_summaries_are_side_requests(api, system, headers):
    gateway, mock = door()
    received = await api.post(gateway, [api.say(system, "system"), api.say("Go.")], headers=headers)
    assert received.route[1] == "side_request"
    assert b"cache_control" not in mock.seen[0].body


@pytest.mark.parametrize(
    ("api", "opening"),
    [
        (RESPONSES, "<environment_context>\n  <cwd>/work/né/app</cwd>\n</environment_context>"),
        (CHAT, "You help.\n<env>\n  Working directory: /work/né/app\n</env>"),
    ],
)
async def test_a_session_belongs_to_the_folder_that_its_history_names(api, opening):
    gateway, mock = door()
    project = {"folder": "/work/né", "tier": "capable", "project": True}
    assert (await gateway.request("POST", "/pin", project)).status == 200
    await api.ask(gateway, [api.say(opening)])
    await gateway.request("POST", "/pin", {"folder": "/work/né/app", "tier": "efficient"})
    await api.ask(gateway, [api.say(opening)])
    assert mock.models == [OPUS, SONNET]


@pytest.mark.parametrize("start", ["ses_d1e1f2af", "01a2e1e0-99d2-71f0-96d5-"])
async def test_sessions_that_began_at_the_same_time_have_different_names(start, caplog):
    gateway, _ = door()
    caplog.set_level("INFO")
    for end in "ab":
        await CHAT.ask(gateway, [CHAT.say("Go.")], headers={CHAT.session_header: start + end})
    assert len(set(re.findall(r"session=(\S+)", caplog.text))) == 2


async def test_opencode_has_a_session_over_messages_too():
    gateway, _ = gateway_with(ADAPTIVE)
    headers = {"x-opencode-session-id": "ses_1", "x-api-key": KEY}
    await gateway.turn(conversation.request(), headers)
    await gateway.request("POST", "/pin", {"session": "ses_1", "tier": "capable"})
    assert (await gateway.turn(conversation.request(), headers)).route == (OPUS, "pinned")
    title = conversation.request() | {"system": "You are a title generator."}
    assert (await gateway.turn(title, headers)).route[1] == "side_request"


@both
async def test_a_conditional_router_sees_the_clients_own_headers(api):
    when = {"header": {"name": "x-team", "value": "a"}}
    rule = table("[[models.router.rules]]", name="a", target=OPUS, when=when)
    config = configs.upstream("http://claude")
    gateway, mock = door(
        config=config + configs.router("conditional", default_target=SONNET) + rule
    )
    await api.ask(gateway, [api.say("Go.")], headers={"x-team": "a"})
    assert mock.models == [OPUS]


@both
async def test_a_used_up_budget_stops_the_client_at_once(api):
    gateway, mock = door(config=ADAPTIVE + table("[budget]", day=0))
    received = await api.post(gateway, [api.say("Go.")])
    assert (received.status, mock.seen) == (400, [])
    assert "`budget.day`" in received.json()["error"]["message"]


@both
async def test_the_other_tier_stands_in_for_one_that_is_out(api):
    out = error(429, headers={"retry-after": "3600"})
    gateway, _ = door(lambda seen: out if seen.model == SONNET else "ok")
    assert (await api.post(gateway, [api.say("Go.")])).route == (OPUS, "fallback")


@both
@pytest.mark.parametrize(("last", "refreshes"), [(tool_use("run"), 1), ("Done.", 0)])
async def test_a_session_is_kept_warm_only_while_a_call_is_pending(
    api, nursery, autojump_clock, last, refreshes
):
    gateway, mock = door(in_order(last))
    nursery.start_soon(gateway.gateway.keep_warm.run)
    await api.ask(gateway, [api.say("A long task. " * 20_000)], tools=[api.tool()])
    await trio.sleep(300)
    assert [seen.json["max_tokens"] for seen in mock.seen[1:]] == [0] * refreshes


@both
@pytest.mark.parametrize("secret", ["sk-proj-SECRET", "sk-ant-oat01-SECRET", "eyJSECRET"])
async def test_no_credential_but_an_anthropic_key_is_sent_on_and_the_error_asks_for_one(
    api, secret
):
    gateway, mock = door()
    names = "x-api-key api-key openai-organization chatgpt-account-id cookie x-any".split()
    headers = dict.fromkeys(names, secret) | {"authorization": f"Bearer {secret}"}
    received = await api.post(gateway, [api.say("Go.")], headers=headers)
    assert mock.seen and all("SECRET" not in str(seen.headers.raw) for seen in mock.seen)
    assert received.status == 401
    assert "ANTHROPIC_API_KEY" in received.json()["error"]["message"]


async def test_without_an_anthropic_key_a_tier_with_a_key_of_its_own_serves():
    claude, other = StrictClaude(), Strict(provider("kimi-openai_chat"))
    config = configs.upstream("http://claude") + other.provider.config("http://other")
    config += tiers("adaptive", capable_target="other", efficient_target=SONNET)
    gateway, _ = gateway_with(config, lambda s: (claude if s.url.host == "claude" else other)(s))
    received = await CHAT.post(gateway, [CHAT.say("Go.")], headers={"authorization": "Bearer sk-x"})
    assert received.route == ("other", "fallback")


async def test_the_list_of_models_suits_openais_sdk_and_leaks_no_key():
    async def handler(seen):
        return json_answer({"data": [{"id": OPUS}]})

    gateway, mock = gateway_with(ADAPTIVE, handler)
    page = (await gateway.get("/v1/models", {"authorization": "Bearer sk-proj-SECRET"})).json()
    assert page["object"] == "list"
    assert Model.model_validate(page["data"][0]).id == "claude-auto"
    assert all("SECRET" not in str(seen.headers.raw) for seen in mock.seen)


@pytest.mark.parametrize("each", PROVIDERS, ids=str)
async def test_codex_works_on_every_provider_though_it_offers_a_web_search(each):
    strict = Strict(each, working)
    config = configs.upstream("http://claude") + each.config("http://other")
    gateway, mock = gateway_with(config + configs.router("random", targets=["other"]), strict)
    await loop(RESPONSES, gateway, ["a", "b"], tools=[RESPONSES.tool(), SEARCH])
    assert (len(mock.seen), strict.refusals) == (3, [])


async def test_a_search_that_is_only_offered_moves_no_turn_and_is_logged_once(caplog):
    config = configs.upstream("http://claude")
    config += configs.upstream(
        "http://x/v1", "plain", "openai_chat", {"mode": "api_key", "key": "k"}
    )
    config += table("[[routes]]", model="no-search", provider="plain")
    config += tiers("adaptive", efficient_target="no-search")
    claude, chat = Anthropic(), OpenAI()
    gateway, mock = gateway_with(config, lambda s: (claude if s.url.host == "claude" else chat)(s))
    for tools in [RESPONSES.tool(), SEARCH], [RESPONSES.tool(), SEARCH], [SEARCH]:
        await RESPONSES.ask(gateway, [RESPONSES.say("Go.")], tools=tools)
    assert [seen.url.host for seen in mock.seen] == ["x", "x", "claude"]
    assert caplog.text.count("no-search at plain has no web search") == 1
