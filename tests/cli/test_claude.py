import json
import os

from shunt_trio.cli.claude import DEFAULT_EFFORTS
from tests.cli.commands import TOKEN, User
from tests.support import configs
from tests.support.claude_code import CLIENT, search_path, turns
from tests.support.process import SHUNT

ROUTERS = (
    configs.tiers("adaptive", capable_target="claude-opus-5-5")
    + configs.tiers(id="claude-old")
    + configs.tiers(id="claude-alias", capable_target="big")
    + configs.table("[[models]]", id="big", upstream_model={"anthropic": "claude-opus-4-7"})
)
OWN_LINE = {"statusLine": {"type": "command", "command": "date"}}
AUTO = "--model claude-auto"


async def started(user, *args, env=None):
    env = user.stand_in_for_claude() | (env or {})
    return json.loads(await user.shunt("claude", *args, env=env))


async def test_model_and_effort_are_added_unless_the_user_chose_them(user, launch, upstream):
    await user.start(launch, upstream, ROUTERS)
    cases = [
        ("-p hi", {}, f"{AUTO} --effort medium"),
        ("-p -- --model", {}, f"{AUTO} --effort medium"),
        ("--model=claude-auto[1m]", {}, "--effort medium"),
        ("--model claude-alias", {}, "--effort xhigh"),
        ("--model claude-old", {}, ""),
        ("--model sonnet", {}, ""),
        ("--effort low", {}, AUTO),
        ('--settings {"effortLevel":"low"}', {}, AUTO),
        ("", {"effortLevel": "low"}, AUTO),
        ("", {"modelSettings": {"claude-auto": {"effortLevel": "low"}}}, AUTO),
        (
            "",
            {"modelSettings": {"claude-opus-5-5": {"effortLevel": "max"}}},
            f"{AUTO} --effort max",
        ),
    ]
    for line, settings, added in cases:
        user.write(user.home / ".claude/settings.json", json.dumps(OWN_LINE | settings))
        args, _ = await started(user, *line.split())
        assert args == [*added.split(), *line.split()], settings


async def test_claude_gets_the_token_a_status_line_and_all_that_the_user_had(
    user, launch, upstream
):
    shunt = await user.start(launch, upstream)
    user.write(user.home / ".claude/settings.json", "{ not JSON")
    user.config.write_text(user.config.read_text() + "[broken")
    own = {"ANTHROPIC_CUSTOM_HEADERS": "x-team: a", "LD_LIBRARY_PATH": "/mine"}
    args, env = await started(user, 'it\'s a "prompt" $x', env=own)
    assert args[:3] == ["--model", "claude-auto", "--settings"]
    assert f"{shunt.url}/statusline" in json.loads(args[3])["statusLine"]["command"]
    assert args[4:] == ['it\'s a "prompt" $x']
    assert "dummy" not in "".join(args)
    assert env["ANTHROPIC_CUSTOM_HEADERS"] == f"x-team: a\nx-door: {TOKEN}"
    assert (env["ANTHROPIC_BASE_URL"], env["LD_LIBRARY_PATH"]) == (shunt.url, "/mine")


async def test_settings_that_would_bypass_the_gateway_are_pointed_out(
    user, launch, upstream, deaf_address
):
    await user.start(launch, upstream)
    elsewhere = {"env": {"ANTHROPIC_BASE_URL": f"http://{deaf_address}"}}
    user.write(user.home / ".claude/settings.json", json.dumps(elsewhere))
    done = await user.run(*SHUNT, "claude", env=user.stand_in_for_claude())
    assert "settings give ANTHROPIC_BASE_URL another value" in done.stderr


async def test_a_missing_claude_is_named(user, deaf_address):
    line = await user.refusal("claude", "--bind", deaf_address, env={"PATH": str(user.home)})
    assert "`claude` is not on PATH" in line


async def test_without_a_gateway_it_says_how_to_start_one(user, deaf_address):
    line = await user.refusal("claude", "--bind", deaf_address, env=user.stand_in_for_claude())
    assert f"no gateway answers at http://{deaf_address}; start one with `shunt run`" in line


async def test_the_real_client_gives_a_router_the_effort_of_its_capable_model(
    claude, launch, upstream
):
    capable = [configs.CAPABLE, *DEFAULT_EFFORTS]
    user = User(claude.home)
    pairs = [{"capable_target": model, "efficient_target": model} for model in capable]
    routers = [configs.tiers(id=f"claude-auto-{n}", **pair) for n, pair in enumerate(pairs)]
    await user.start(launch, upstream, "".join(routers))
    env = {
        "PATH": f"{CLIENT.parent}{os.pathsep}{search_path()}",
        "CLAUDE_CODE_TMPDIR": str(claude.project),
        "ANTHROPIC_API_KEY": "dummy-key",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    for n, model in enumerate(capable):
        for asked in (model, f"claude-auto-{n}"):
            assert await user.shunt("claude", "-p", "hi", "--model", asked, env=env) == "ok\n"
    efforts = [seen.json["output_config"]["effort"] for seen in turns(upstream)]
    assert efforts[::2] == efforts[1::2] == ["high", *DEFAULT_EFFORTS.values()]
