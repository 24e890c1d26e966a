"""A ChatGPT plan with real processes, from `shunt login` to `shunt logout`."""

import json
import signal

import pytest
import trio

from tests.cli.commands import BINARY, User, needs_binary
from tests.cli.logins import browse, logging_in, paste
from tests.e2e.test_dialects import OPTIONS, task
from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.chatgpt import SECRET, ChatGPT, folder_in, plan_config
from tests.support.claude_code import CLIENT
from tests.support.conversation import headers, request
from tests.support.process import PATIENCE, SHUNT
from tests.support.providers import is_search


async def served(serve, **options):
    chatgpt = ChatGPT(**options)
    chatgpt.url = (await serve(chatgpt)).url
    return chatgpt


def config_for(chatgpt, claude="http://127.0.0.1:1"):
    return configs.upstream(claude) + plan_config(f"{chatgpt.url}/v1")


def home_of(user):
    return {"HOME": str(user.home)}


@pytest.mark.parametrize("command", [SHUNT, pytest.param(BINARY, marks=needs_binary)])
async def test_fifty_turns_in_two_processes_make_one_refresh(tmp_path, serve, launch, command):
    user, chatgpt, statuses = User(tmp_path), await served(serve), []
    chatgpt.life = 0.001
    await logging_in(user, chatgpt, paste, command=command)
    chatgpt.life = 3600
    shunts = [await launch(config_for(chatgpt), env=home_of(user), command=command) for _ in "ab"]

    async def once_all_are_waiting():
        while sum([len((await shunt.status())["running"]) for shunt in shunts]) < 50:
            await trio.lowlevel.checkpoint()

    async def turn(shunt, session):
        statuses.append((await shunt.turn(request(model="plan"), headers(session))).status_code)

    chatgpt.on_refresh = once_all_are_waiting
    async with trio.open_nursery() as nursery:
        for number in range(50):
            nursery.start_soon(turn, shunts[number % 2], str(number))
    assert (statuses, chatgpt.refreshes, chatgpt.refusals) == ([200] * 50, 1, [])

    await user.shunt("logout", command=command)
    assert chatgpt.grants[0].is_revoked
    for shunt in shunts:
        assert "shunt login chatgpt-plan" in (await shunt.turn(request(model="plan"))).text
        await shunt.logged("signed out or revoked")
        assert SECRET not in f"{shunt.log}{await shunt.status()}"
    assert SECRET not in str(user.files())


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
async def test_a_gateway_that_ends_in_mid_refresh_loses_no_login(tmp_path, serve, launch, ending):
    user, chatgpt = User(tmp_path), await served(serve)
    chatgpt.sign_in(user.home, seconds=200)
    shunt, has_come = await launch(config_for(chatgpt), env=home_of(user)), trio.Event()

    async def hold():
        has_come.set()
        if ending is signal.SIGKILL:  # it dies before the issuer has taken the token
            await trio.sleep_forever()
        await shunt.logged("stopping")

    chatgpt.on_refresh = hold
    assert (await shunt.turn(request(model="plan"))).status_code == 200
    with trio.fail_after(PATIENCE):
        await has_come.wait()
        shunt.process.send_signal(ending)
        await shunt.process.wait()

    saved = json.loads((folder_in(user.home) / "default.json").read_text())
    assert saved["refresh_token"] == chatgpt.grants[0].refresh_token
    chatgpt.on_refresh = None
    if ending is signal.SIGKILL:  # which must not leave the lock taken
        chatgpt.access.clear()
    shunt = await launch(config_for(chatgpt), env=home_of(user))
    assert ((await shunt.turn(request(model="plan"))).status_code, chatgpt.refusals) == (200, [])
    assert chatgpt.refreshes == (2 if ending is signal.SIGKILL else 1)


async def test_a_second_signal_waits_for_a_refresh_to_be_saved(tmp_path, serve, launch):
    user, chatgpt = User(tmp_path), await served(serve)
    chatgpt.sign_in(user.home, seconds=200)
    shunt, has_come = await launch(config_for(chatgpt), env=home_of(user)), trio.Event()
    old_token, may_answer = chatgpt.grants[0].refresh_token, trio.Event()

    async def hold():
        has_come.set()
        await may_answer.wait()

    chatgpt.on_refresh = hold
    assert (await shunt.turn(request(model="plan"))).status_code == 200
    with trio.fail_after(PATIENCE):
        await has_come.wait()
        shunt.process.terminate()
        await shunt.logged("stopping")
        await trio.sleep(1.1)  # an earlier signal would be taken for an echo of the first
        shunt.process.terminate()
        await shunt.logged("waiting for a login")
        may_answer.set()
        await shunt.process.wait()

    saved = json.loads((folder_in(user.home) / "default.json").read_text())
    assert old_token != saved["refresh_token"] == chatgpt.grants[0].refresh_token


async def test_claude_code_does_a_task_with_the_plan_as_its_efficient_tier(claude, serve, launch):
    user, script = User(claude.home), task(claude.project)
    above, chatgpt = await serve(Anthropic(script)), await served(serve, script=script)
    chatgpt.life = 0.001
    await logging_in(user, chatgpt, browse)
    chatgpt.life = 3600
    router = configs.tiers(
        "adaptive", capable_target=configs.OPUS, efficient_target="plan", settle_turns=1
    )
    shunt = await launch(config_for(chatgpt, above.url) + router, env=home_of(user))

    outcome = await claude.run(shunt.url, "Do the task.", *OPTIONS)

    assert (outcome["result"], above.handler.refusals, chatgpt.refusals) == ("All done.", [], [])
    assert {"one", "two", "fixed"} <= {path.name for path in claude.project.iterdir()}
    assert (len(above.seen), any(map(is_search, above.seen)), chatgpt.refreshes) == (3, False, 1)
    # No other process is in this test's network namespace, so the usual port is free.
    assert chatgpt.authorizations[0]["redirect_uri"] == "http://127.0.0.1:1455/auth/callback"

    await user.shunt("logout")
    env = {"ANTHROPIC_BASE_URL": shunt.url, "CLAUDE_CODE_MAX_RETRIES": "1"}
    done = await claude.attempt(CLIENT, "-p", "Go.", "--model", "claude-auto", env=env)
    assert (done.returncode, done.stdout) == (0, b"All done.\n")  # from the other tier
    done = await claude.attempt(CLIENT, "-p", "Go.", "--model", "plan", env=env)
    assert b"run `shunt login chatgpt-plan`" in done.stdout
