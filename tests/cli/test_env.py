import json
import shutil
import sys

import pytest

from tests.cli.commands import TOKEN, needs
from tests.support import conversation
from tests.support.process import SHUNT

SHOW = "import json, os; print(json.dumps(dict(os.environ)))"


async def settings(user, env=None):
    return json.loads(await user.shunt("env", "--shell", "json", env=env))


async def test_without_a_config_claude_is_pointed_at_the_default_address(user):
    assert (await settings(user))["env"] == {
        "ANTHROPIC_BASE_URL": "http://127.0.0.1:3001",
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
    assert done.stdout.startswith("sonnet-4-6 ↓")
    assert "dummy" not in command + (user.home / "argv").read_text()
    assert proxy.seen == []


@needs("curl")
async def test_the_status_line_says_when_no_gateway_answers(user, deaf_address):
    user.guard("", deaf_address)
    done = await user.run("sh", "-c", (await settings(user))["statusLine"]["command"])
    assert done.stdout == "shunt: no answer\n"
