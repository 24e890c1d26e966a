"""What the status line and the reasons say in the cases that need more than a source."""

import re

import pytest

from tests.cost.logins import ADAPTIVE, CONSOLE, FABLE, HOUR, overage, signed_in, window
from tests.routing.rig import FAILING, Rig
from tests.support.anthropic_api import in_order
from tests.support.anthropic_streams import error, limit_headers, refusal, reply
from tests.support.configs import OPUS, SONNET, TODAYS, router, table, tiers, upstream
from tests.support.conversation import LONG_MARKER


async def why(rig):
    return (await rig.status())["sessions"][0]["latest_reason"]


async def test_a_limit_says_how_full_it_is_and_when_opus_is_back():
    rig = Rig(ADAPTIVE)
    rig.api.headers = limit_headers(h5=(0.85, 4 * HOUR))
    for step in ("", "text"):
        await signed_in(rig, step)
    when = r"(on \w{3} )?at about \d\d:\d\d"
    line = rf"Sonnet 5.6 ↓ 5-hour limit at 85%, room for Opus {when} · 5h 85% · 50% on Opus\n"
    assert re.fullmatch(line, await rig.line())
    assert re.match(rf"Sonnet: 5-hour limit at 85%\. Opus is back {when}, ", (await why(rig))[1])


async def test_a_window_for_one_model_is_shown_under_that_models_name():
    rig = Rig(tiers("adaptive", capable_target=FABLE, efficient_target=SONNET))
    rig.api.headers = window("7d_oi", 0.95)
    await signed_in(rig)
    rig.api.headers = {}
    await signed_in(rig, "Read")
    line = await rig.line()
    assert "↓ Fable's own limit at 95%" in line and "· Fable 5.2 limit 95%" in line


async def test_overage_is_shown_on_its_turn_and_as_the_reason_for_coming_down():
    rig = Rig(ADAPTIVE)
    rig.api.headers = overage()
    await signed_in(rig)
    assert "· on overage · $" in await rig.line()
    rig.api.headers = {}
    await signed_in(rig, "Read")
    line = await rig.line()
    assert "↓ Opus would be charged as overage, room for Opus" in line and "on overage" not in line


async def test_a_console_sign_in_that_looked_like_a_subscription_is_not_called_on_pace():
    rig = Rig(ADAPTIVE)
    for step in ("", "Read"):
        await signed_in(rig, step, **CONSOLE | {"marker": LONG_MARKER})
    assert (await why(rig))[0] == "finishing this prompt"


async def test_a_budget_that_gives_no_room_promises_no_return():
    rig = Rig(table("[budget]", week=0.21) + ADAPTIVE)
    rig.answer = lambda seen: reply(seen, usage={"input_tokens": 100_000, "output_tokens": 0})
    await rig.sources("", FAILING)
    assert await why(rig) == [
        "week's budget at 95%",
        "Sonnet: week's budget at 95%. Only an ask moves it to Opus now.",
    ]


async def test_a_free_model_that_stands_in_names_the_budget_as_the_cause():
    free = upstream("http://local", "local", auth="none")
    free += table("[[routes]]", model=SONNET, provider="local")
    rig = Rig(table("[budget]", day=0) + free + tiers(**TODAYS))
    await rig.route(FAILING)
    assert (await why(rig))[1] == "A budget was used up and Opus costs money, so Sonnet stood in."


@pytest.mark.parametrize(
    ("how", "brief"),
    [
        ({"agent_type": "Plan"}, "Plan agent"),
        ({"body": {"output_config": {"effort": "xhigh"}}}, "high effort"),
        ({"session": "planning"}, "plan mode"),
    ],
)
async def test_an_ask_says_which_one_it_was(how, brief):
    rig = Rig(ADAPTIVE)
    hook = {"hook_event_name": "UserPromptSubmit", "permission_mode": "plan"}
    await rig.request("POST", "/hooks", hook | {"session_id": "planning"})
    await rig.route(**how)
    assert (await why(rig))[0] == brief


@pytest.mark.parametrize("config", [ADAPTIVE, router("random", targets=[OPUS])])
async def test_a_session_that_the_client_has_taken_off_the_router_says_so_until_it_is_back(config):
    rig = Rig(config, answer=lambda seen: refusal(seen, "cyber"))
    await rig.ask()
    rig.answer = "ok"
    for step in ("", "Read"):
        await rig.ask(step, body={"model": "claude-opus-4-8"})
    await rig.request("POST", "/pin", {"tier": "efficient", "session_id": "session-1"})
    line = await rig.line()
    assert line.startswith("Opus 4.8 · no longer routed") and "pinned" not in line
    await rig.ask("Read text")
    assert "no longer routed" not in await rig.line()


async def test_a_session_whose_sub_agent_alone_was_routed_has_left_no_router():
    rig = Rig(ADAPTIVE)
    await rig.ask(agent="child")
    await rig.ask(body={"model": OPUS})
    assert "routed" not in await rig.line()


async def test_a_refused_key_is_named_while_the_other_tier_serves_and_until_a_reload():
    keyed = upstream("http://own", "own", auth={"mode": "api_key", "key": "k"})
    config = keyed + table("[[routes]]", model=SONNET, provider="own") + ADAPTIVE
    rig = Rig(config, answer=in_order(error(401), "ok"))
    assert await rig.sources("", "Read") == "fallback fallback"
    assert "· own refused its key" in await rig.line()
    rig.reload(config)
    assert "refused its key" not in await rig.line()
