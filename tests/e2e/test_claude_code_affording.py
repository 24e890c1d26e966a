"""The real client asks for the capable tier, is paced, and meets a budget."""

import pytest
import trio

from tests.cli.commands import User
from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import limit_headers
from tests.support.claude_code import CONSOLE_TOKEN, LOGIN, bash, playing, turns
from tests.support.configs import OPUS, SONNET, TODAYS
from tests.support.process import SHUNT

ADAPTIVE = configs.tiers("adaptive", **TODAYS)


@pytest.fixture
async def upstream(serve):
    return await serve(Anthropic(playing({"Go.": [bash("true"), "Done."], "On.": ["Done."]})))


def models(upstream):
    asked, upstream.seen = [seen.model for seen in turns(upstream)], []
    return asked


async def test_plan_mode_and_the_highest_effort_reach_the_capable_tier(claude, launch, upstream):
    shunt = await User(claude.home).start(launch, upstream, ADAPTIVE)  # so hooks need the token
    for options, model in (("", SONNET), ("--permission-mode plan", OPUS), ("--effort max", OPUS)):
        await claude.run_through(shunt, "On.", *options.split())
        assert models(upstream) == [model]
    sessions = (await shunt.status())["sessions"]
    assert {session["project"] for session in sessions} == {claude.project.name}


async def test_a_subscriber_goes_from_opus_to_sonnet_and_back_after_the_reset(
    claude, launch, upstream
):
    shunt = await launch(configs.upstream(upstream.url) + ADAPTIVE)
    upstream.handler.headers = limit_headers(h5=(0.92, 3600))
    await claude.run_through(shunt, "Go.", env=LOGIN)
    assert models(upstream) == [OPUS, SONNET]
    upstream.handler.headers = limit_headers(h5=(0.95, 0))
    await claude.run_through(shunt, "On.", env=LOGIN)
    assert models(upstream) == [SONNET]
    await trio.sleep(1.5)
    await claude.run_through(shunt, "On.", env=LOGIN)
    assert models(upstream) == [OPUS]


async def test_a_used_up_budget_is_shown_at_once_and_raising_it_lets_the_next_prompt_through(
    claude, launch, upstream
):
    def config(dollars):
        return configs.table("[budget]", day=dollars) + configs.upstream(upstream.url) + ADAPTIVE

    shunt = await launch(config(0.001))
    await claude.run_through(shunt, "On.")
    bind = shunt.url.removeprefix("http://")
    done = await claude.attempt(*SHUNT, "claude", "--bind", bind, "-p", "On.")
    assert b"raise `budget.day`" in done.stdout + done.stderr
    assert sum("status=402" in line for line in shunt.log) == 1
    shunt.config_path.write_text(config(5))
    await shunt.logged("config reloaded")
    assert (await claude.run_through(shunt, "On."))["result"] == "Done."


async def test_a_console_sign_in_is_billed_as_paid_and_stopped_by_a_budget(
    claude, launch, upstream
):
    claude.sign_in_to_console()
    no_key = {"ANTHROPIC_API_KEY": ""}
    shunt = await launch(configs.upstream(upstream.url) + ADAPTIVE)
    await claude.run_through(shunt, "Go.", env=no_key)
    for seen in turns(upstream):
        assert seen.headers["authorization"] == f"Bearer {CONSOLE_TOKEN}"
        assert "oauth-" in seen.headers["anthropic-beta"]
    assert models(upstream) == [SONNET, SONNET]
    status, bill = await shunt.status(), upstream.handler.billing.total
    assert (status["paid"], status["subscription"]) == (pytest.approx(bill), 0)

    budget = configs.table("[budget]", day=bill / 2)
    shunt.config_path.write_text(budget + configs.upstream(upstream.url) + ADAPTIVE)
    await shunt.logged("config reloaded")
    bind = shunt.url.removeprefix("http://")
    done = await claude.attempt(*SHUNT, "claude", "--bind", bind, "-p", "On.", env=no_key)
    assert b"raise `budget.day`" in done.stdout and b"claude_login" in done.stdout
    assert upstream.seen == []
