import json
import shutil
import sys

import pytest

from shunt_trio.cli.settings_file import merged
from tests.cli.commands import TOKEN, needs, settings_in
from tests.support import conversation
from tests.support.process import SHUNT

SHOW = "import json, os; print(json.dumps(dict(os.environ)))"


async def settings(user, env=None):
    return json.loads(await user.shunt("env", "--shell", "json", env=env))


async def test_without_a_config_the_settings_have_the_default_address_and_both_repairs(user):
    own_row = {"model": "mine"}
    user.set_settings({"modelPicker": {"options": [own_row]}})
    given = await settings(user)
    [kept, added] = given["modelPicker"]["options"]
    assert (kept, added["model"], added["behavesAs"]) == (own_row, "claude-auto", "claude-opus-5-6")
    assert "model" not in given
    assert given["env"] == {
        "ANTHROPIC_SMALL_FAST_MODEL": "claude-haiku-5-5",
        "ANTHROPIC_BASE_URL": "http://127.0.0.1:3001",
        "ANTHROPIC_CUSTOM_HEADERS": "x-shunt-background: claude-haiku-5-5",
        "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
        "CLAUDE_CODE_ENABLE_GATEWAY_MODEL_DISCOVERY": "1",
    }


@pytest.mark.parametrize(
    ("shell", "script"),
    [
        ("sh", 'eval "$("$SHUNT" env)"; eval "$("$SHUNT" env)"; "$PYTHON" -c "$SHOW"'),
        pytest.param(
            "fish", "$SHUNT env --shell fish | source; $PYTHON -c $SHOW", marks=needs("fish")
        ),
    ],
)
async def test_the_token_and_the_users_own_headers_survive_the_shell(user, shell, script):
    user.guard("", "[::]:4000")
    own = 'x-team: it\'s 100% "a b" \\'
    env = {"SHUNT": SHUNT[0], "PYTHON": sys.executable, "SHOW": SHOW}
    env["ANTHROPIC_CUSTOM_HEADERS"] = f"X-Door : stale\r\n{own}\n"
    seen = json.loads((await user.run(shutil.which(shell), "-c", script, env=env)).stdout)
    assert seen["ANTHROPIC_CUSTOM_HEADERS"] == f"{own}\nx-door: {TOKEN}"
    assert seen["ANTHROPIC_BASE_URL"] == "http://[::1]:4000"


async def test_the_settings_are_the_same_once_merged_and_during_a_broken_edit(
    user, launch, upstream
):
    await user.start(launch, upstream)
    first = await settings(user)
    user.config.write_text(user.config.read_text() + "[broken")
    again = await settings(user)
    assert (again["statusLine"], again["hooks"]) == (first["statusLine"], first["hooks"])
    user.set_settings(first)
    assert merged(first, await settings(user)) == first


EVALUATED = {
    "sh": 'eval "$("$SHUNT" env --bind "$BIND")"; eval $("$SHUNT" env --bind "$BIND")',
    "bash": 'set -eu; eval "$("$SHUNT" env --bind "$BIND")"',
    "fish": "$SHUNT env --shell fish --bind $BIND | source",
}
SHELLS = [pytest.param(shell, marks=needs(shell)) for shell in EVALUATED]


async def in_shell(user, shell, address, line, before=""):
    env = user.stand_in_for_claude() | {"SHUNT": SHUNT[0], "BIND": address}
    script = f"{before}\n{EVALUATED[shell]}\n{line}"
    done = await user.run(shutil.which(shell), "-c", script, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)[0], done.stderr


@pytest.mark.parametrize("shell", SHELLS)
async def test_claude_in_the_shell_gets_both_repairs_and_keeps_its_usual_model(
    user, deaf_address, shell
):
    args, warnings = await in_shell(user, shell, deaf_address, "claude --help 'a b'")
    given = settings_in(args)
    assert args[2:] == ["--help", "a b"]
    assert given["modelPicker"]["options"][0]["behavesAs"] == "claude-opus-5-6"
    assert given["env"]["ANTHROPIC_SMALL_FAST_MODEL"] == "claude-haiku-5-5"
    assert "model" not in given
    assert f"no gateway answers at http://{deaf_address}" in warnings
    assert "unset ANTHROPIC_BASE_URL and run `claude --continue --model opus`" in warnings


@pytest.mark.parametrize("shell", SHELLS)
async def test_claude_is_left_alone_once_the_shell_points_elsewhere(user, deaf_address, shell):
    line = "export ANTHROPIC_BASE_URL=; claude hi"
    assert await in_shell(user, shell, deaf_address, line) == (["hi"], "")


@pytest.mark.parametrize(
    ("shell", "own"),
    [
        ("sh", "alias claude='claude mine'"),
        ("sh", 'claude() { command claude mine "$@"; }'),
        pytest.param(
            "fish", "function claude; command claude mine $argv; end", marks=needs("fish")
        ),
    ],
)
async def test_the_users_own_alias_or_function_stays(user, deaf_address, shell, own):
    assert await in_shell(user, shell, deaf_address, "claude hi", own) == (["mine", "hi"], "")


@pytest.mark.parametrize(("listed", "wanted"), [("a, b", "a,b,127.0.0.1"), ("*", "*")])
async def test_claude_is_told_to_pass_the_proxy_by(user, deaf_address, listed, wanted):
    env = {"HTTPS_PROXY": f"socks5://{deaf_address}", "NO_PROXY": listed}
    variables = (await settings(user, env))["env"]
    assert (variables["NO_PROXY"], variables["no_proxy"]) == (wanted, wanted)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("shunt.toml", "# rest", "[[models]\nid = "),
        ("shunt.toml", "# rest", "colour = 1"),
        ("shunt.toml", "# rest", '[[models]]\nid = "${UNSET}"'),
        ("shunt.toml", "[server]", "[server"),
        ("shunt.toml", "[server]", "\ufeffoops\r\n  [ server ] # here\r"),
        ("shunt.env", "SHUNT", "half a line\nSHUNT"),
    ],
)
async def test_a_broken_edit_changes_nothing_but_adds_a_warning(user, name, old, new):
    user.guard("# rest", "127.0.0.1:4000")
    before = await user.shunt("env")
    path = user.config.with_name(name)
    path.write_text(path.read_text().replace(old, new))
    done = await user.run(*SHUNT, "env")
    assert (done.returncode, done.stdout) == (0, before)
    assert done.stderr.startswith(f"shunt: warning: {user.config}")


@pytest.mark.parametrize("shell", ["sh", pytest.param("bash", marks=needs("bash"))])
@needs("curl")
async def test_the_status_line_keeps_its_token_from_argv_and_proxies(
    user, launch, upstream, serve, shell
):
    shunt, proxy = await user.start(launch, upstream), await serve(upstream.handler)
    await shunt.turn(conversation.request(), conversation.headers("s1"))
    await shunt.logged("status=200")
    given = await settings(user)
    spy = f'#!/bin/sh\necho "$@" >argv\nexec {shutil.which("curl")} "$@"\n'
    user.write(user.home / "bin/curl", spy, 0o755)
    env = given["env"] | {"PATH": str(user.home / "bin"), "http_proxy": proxy.url}
    command = given["statusLine"]["command"]
    done = await user.run(
        shutil.which(shell), "-c", command, env=env, stdin=b'{"session_id": "s1"}'
    )
    assert done.stdout.startswith("Sonnet 4.6 ↓")
    assert "dummy" not in command + (user.home / "argv").read_text()
    assert proxy.seen == []


@needs("curl")
async def test_the_status_line_shows_the_way_on_when_no_gateway_answers(user, deaf_address):
    user.guard("", deaf_address)
    done = await user.run("sh", "-c", (await settings(user))["statusLine"]["command"])
    way_on = "start it with `!shunt restart`, or exit and run `claude --continue --model opus`"
    assert done.stdout == f"shunt: no answer; {way_on}\n"


async def test_the_users_status_line_and_hooks_stay_however_often_ours_are_merged_in(
    user, launch, upstream
):
    shunt = await user.start(launch, upstream)
    theirs = {"hooks": [{"type": "command", "command": "true"}]}
    line = {"type": "command", "command": 'echo "it\'s" $(wc -c) # mine', "padding": 2}
    user.set_settings({"statusLine": line, "hooks": {"SessionEnd": [theirs], "Stop": [theirs]}})
    first = await settings(user)
    user.set_settings(first)
    again = await settings(user)
    assert (again["statusLine"], again["hooks"]) == (first["statusLine"], first["hooks"])
    assert (first["hooks"]["SessionEnd"][0], first["hooks"]["Stop"]) == (theirs, [theirs])
    assert first["hooks"]["SessionEnd"][1]["hooks"][0]["url"].startswith(f"{shunt.url}/hooks")
    command, said = first["statusLine"]["command"], b'{"session_id": "a"}'
    done = await user.run("sh", "-c", command, env=first["env"], stdin=said)
    assert (done.stdout, first["statusLine"]["padding"]) == ("it's 19\nshunt · no turns yet\n", 2)
