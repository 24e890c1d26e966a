"""`shunt claude`, with a stand-in for the client. The real one is in `tests/e2e`."""

import json
import os
import shlex

import pytest
import trio

from tests.cli.commands import TOKEN, settings_in
from tests.support import configs
from tests.support.configs import CAPABLE
from tests.support.process import SHUNT

HAIKU = "claude-haiku-5-5"
BACKGROUND = "ANTHROPIC_SMALL_FAST_MODEL"


def alias(id, **upstream_model):
    return configs.table("[[models]]", id=id, upstream_model=upstream_model)


def many_routers(url):
    return (
        configs.upstream(url, "local", "openai_chat", "none")
        + configs.upstream(url, "reseller")
        + configs.tiers("adaptive", capable_target="big")
        + configs.tiers(id="mixed", efficient_target="small")
        + configs.tiers(id="private", capable_target="large", efficient_target="small")
        + configs.tiers(id="resold", capable_target="bought", efficient_target="small")
        + configs.router("noop", "silent")
        + alias("big", anthropic="claude-opus-4-5-20251101")
        + alias("bought", reseller="claude-opus-5-6")
        + alias("large", local="qwen-large")
        + alias("small", local="qwen-small")
    )


async def started(user, *args, env=None):
    env = user.stand_in_for_claude() | (env or {})
    return json.loads(await user.shunt("claude", *args, env=env))


async def settings(user, *args, env=None):
    return settings_in((await started(user, *args, env=env))[0])


async def test_every_router_behaves_as_its_capable_claude_model(user, launch, upstream):
    await user.start(launch, upstream, many_routers(upstream.url))
    given = await settings(user)
    assert given["model"] == "claude-auto"
    assert {row["model"]: row.get("behavesAs") for row in given["modelPicker"]["options"]} == {
        "claude-auto": "claude-opus-4-5",
        "mixed": CAPABLE,
        "private": None,
        "resold": "claude-opus-5-6",
        "silent": None,
    }


async def test_background_jobs_go_to_no_provider_that_the_session_does_not_use(
    user, launch, upstream
):
    await user.start(launch, upstream, many_routers(upstream.url))
    cases = {
        "": HAIKU,
        "--model mixed": HAIKU,
        "--model sonnet": HAIKU,
        "--model private": "small",
        "--model=private[1m]": "small",
        "--model resold": "small",
        "--model large": "large",
        "--model silent": "silent",
        '--plain --settings {"model":"private"}': "small",
    }
    chosen = {line: (await settings(user, *line.split()))["env"][BACKGROUND] for line in cases}
    assert chosen == cases


@pytest.mark.parametrize("name", [BACKGROUND, "ANTHROPIC_DEFAULT_HAIKU_MODEL"])
async def test_the_users_own_background_model_stays(user, launch, upstream, name):
    await user.start(launch, upstream)
    assert BACKGROUND not in (await settings(user, env={name: "mine"}))["env"]
    user.set_settings({"env": {name: "mine"}})
    assert BACKGROUND not in (await settings(user))["env"]


async def test_the_users_picker_rows_stay_but_a_projects_are_not_taken_up(user, launch, upstream):
    await user.start(launch, upstream)
    rows = [{"model": "claude-auto", "label": "Mine", "description": ""}, {"model": "other"}]
    user.set_settings({"modelPicker": {"options": rows, "replaceBuiltInOptions": True}})
    user.set_settings({"modelPicker": {"options": [{"model": "cloned"}]}}, "settings.local.json")
    assert (await settings(user))["modelPicker"] == {
        "options": [rows[0] | {"behavesAs": CAPABLE}, rows[1]],
        "replaceBuiltInOptions": True,
    }
    without_them = await settings(user, "--setting-sources", "project,local")
    assert [row["label"] for row in without_them["modelPicker"]["options"]] == ["claude-auto"]


async def test_the_users_settings_are_merged_in_their_place_and_stay_private(
    user, launch, upstream
):
    await user.start(launch, upstream)
    own = {
        "env": {"API_TOKEN": "dummy-secret"},
        "statusLine": {"type": "command", "command": "date"},
        "modelPicker": {"options": [{"model": "other"}]},
    }
    user.write(user.home / "own.json", "\ufeff" + json.dumps(own))
    for option in (["--settings", "own.json"], [f"--settings={json.dumps(own)}"]):
        args, _ = await started(user, "--tools", "Bash", *option, "a prompt")
        assert args == ["--tools", "Bash", "--settings", args[3], "a prompt"]
        assert (await trio.Path(args[3]).stat()).st_mode & 0o777 == 0o600
        given = settings_in(args)
        assert {"API_TOKEN", BACKGROUND} < given["env"].keys()
        assert given["statusLine"]["command"].startswith("shunt_users_line=date\n")
        assert [row["model"] for row in given["modelPicker"]["options"]] == ["other", "claude-auto"]


async def test_sandbox_paths_still_start_at_the_folder_of_the_users_file(user, launch, upstream):
    def sandbox(path):
        filesystem = {"denyRead": [path, "~/.ssh", "/etc"]}
        return {"filesystem": filesystem, "credentials": {"files": [{"path": path}]}}

    await user.start(launch, upstream)
    user.write(user.home / "team/own.json", json.dumps({"sandbox": sandbox("./keys")}))
    given = await settings(user, "--settings", "team/own.json")
    assert given["sandbox"] == sandbox(str(user.home / "team/keys"))


@pytest.mark.parametrize("given", ["missing.json", "{ not JSON", '{"env": 1}', "list.json"])
async def test_settings_that_cannot_be_merged_are_refused(user, deaf_address, given):
    user.write(user.home / "list.json", "[]")
    env = user.stand_in_for_claude()
    line = await user.refusal("claude", "--bind", deaf_address, "--settings", given, env=env)
    assert line.startswith("shunt: --settings")


async def test_only_settings_files_unused_for_a_month_are_removed(user, launch, upstream):
    await user.start(launch, upstream)
    old, recent = (user.home / f".cache/shunt/claude-{name}.json" for name in ("old", "recent"))
    for path in (old, recent):
        user.write(path, "{}")
    os.utime(old, (0, 0))
    await started(user)
    assert (old.exists(), recent.exists()) == (False, True)


async def test_claude_gets_the_token_a_status_line_and_all_that_the_user_had(
    user, launch, upstream
):
    shunt = await user.start(launch, upstream)
    user.write(user.home / ".claude/settings.json", "{ not JSON")
    user.config.write_text(user.config.read_text() + "[broken")
    own = {"ANTHROPIC_CUSTOM_HEADERS": "x-team: a", "LD_LIBRARY_PATH": "/mine"}
    args, env = await started(user, 'it\'s a "prompt" $x', env=own)
    given = settings_in(args)
    assert (given["model"], args[2:]) == ("claude-auto", ['it\'s a "prompt" $x'])
    assert f"{shunt.url}/statusline" in given["statusLine"]["command"]
    assert env["ANTHROPIC_CUSTOM_HEADERS"] == f"x-team: a\nx-door: {TOKEN}"
    assert (env["ANTHROPIC_BASE_URL"], env["LD_LIBRARY_PATH"]) == (shunt.url, "/mine")


async def test_a_command_that_must_come_first_is_not_turned_into_a_prompt(user, deaf_address):
    args, _ = await started(user, "--bind", deaf_address, "stop", "abc")
    assert args == ["stop", "abc"]


async def test_settings_that_name_another_address_stop_it_and_are_named(user, deaf_address):
    user.guard("", deaf_address)
    user.set_settings({"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}})
    line = await user.refusal("claude", env=user.stand_in_for_claude())
    assert ".claude/settings.json points Claude Code at another address" in line
    assert "Remove ANTHROPIC_BASE_URL" in line

    exported = {"ANTHROPIC_CUSTOM_HEADERS": f"x-team: a\nx-door: {TOKEN}"}
    args, env = await started(user, "--plain", "hi", env=exported)
    assert (args, env["ANTHROPIC_CUSTOM_HEADERS"]) == (["hi"], "x-team: a")


async def test_a_variable_in_the_settings_is_treated_as_one_in_the_shell(user, launch, upstream):
    shunt = await user.start(launch, upstream)
    theirs = {
        "HTTP_PROXY": "http://127.0.0.1:9",
        "NO_PROXY": "intranet",
        "ANTHROPIC_CUSTOM_HEADERS": "x-team: a",
        "CLAUDE_CODE_GATEWAY_HINT_HEADERS": 0,
    }
    from_shell = await settings(user, env={name: str(value) for name, value in theirs.items()})
    same_address = shunt.url.replace("127.0.0.1", "localhost") + "/"
    user.set_settings({"env": theirs | {"ANTHROPIC_BASE_URL": same_address}})
    assert (await settings(user))["env"] == from_shell["env"]
    assert from_shell["env"]["NO_PROXY"] == "intranet,127.0.0.1"


@pytest.mark.parametrize("plain", [[], ["--plain", "--"]])
async def test_remote_control_runs_without_the_gateway_and_says_so(user, deaf_address, plain):
    user.guard("", deaf_address)
    env = user.stand_in_for_claude() | {"ANTHROPIC_BASE_URL": f"http://{deaf_address}"}
    done = await user.run(*SHUNT, "claude", *plain, "remote-control", env=env)
    args, env = json.loads(done.stdout)
    assert args == ["remote-control"] and "runs without shunt" in done.stderr
    assert "ANTHROPIC_BASE_URL" not in env and TOKEN not in str(env.values())


async def test_the_gateway_is_told_which_background_model_is_only_the_launchers_guess(
    user, launch, upstream
):
    await user.start(launch, upstream)
    cases = {"": HAIKU, "-c": f"{HAIKU}; resumed", "-c --model sonnet": HAIKU}
    for line, named in cases.items():
        sent = (await settings(user, *line.split()))["env"]["ANTHROPIC_CUSTOM_HEADERS"]
        assert sent == f"x-door: {TOKEN}\nx-shunt-background: {named}"
    own = await settings(user, env={BACKGROUND: HAIKU})
    assert "x-shunt-background" not in own["env"]["ANTHROPIC_CUSTOM_HEADERS"]


@pytest.mark.parametrize(
    ("line", "is_warned"),
    [("-c", True), ("--resume=a", True), ("-c --model a", False), ("", False)],
)
async def test_a_variable_that_costs_a_resumed_session_its_model_is_pointed_out(
    user, launch, upstream, line, is_warned
):
    await user.start(launch, upstream)
    env = user.stand_in_for_claude() | {"ANTHROPIC_DEFAULT_OPUS_MODEL": "mine"}
    done = await user.run(*SHUNT, "claude", *line.split(), env=env)
    assert (done.returncode, "goes on with claude-auto" in done.stderr) == (0, is_warned)


async def test_a_missing_claude_is_named(user, deaf_address):
    line = await user.refusal("claude", "--bind", deaf_address, env={"PATH": str(user.home)})
    assert "`claude` is not on PATH" in line


async def test_without_a_gateway_it_says_how_to_start_one_and_how_to_do_without(user, deaf_address):
    line = await user.refusal("claude", "--bind", deaf_address, env=user.stand_in_for_claude())
    assert f"no gateway answers at http://{deaf_address}; start one with `shunt run`" in line
    assert line.endswith("without it, run `claude --continue --model opus`")


async def test_the_gateway_greets_with_a_command_that_reaches_it(user, launch, upstream):
    shunt = await launch(configs.upstream(upstream.url) + configs.tiers(id="mine"))
    command = (await shunt.logged("run this in your project: (.*)"))[1]
    done = await user.run(*shlex.split(command), env=user.stand_in_for_claude())
    args, env = json.loads(done.stdout)
    assert (settings_in(args)["model"], env["ANTHROPIC_BASE_URL"]) == ("mine", shunt.url)
