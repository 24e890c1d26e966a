"""`shunt login` and `shunt logout`, against a mock issuer on loopback."""

import json
import re
import signal
import socket
import stat
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
import trio

from shunt_trio.cli import CommandError
from shunt_trio.cli.login import log_in
from shunt_trio.net import Network
from shunt_trio.net.client import HttpClient
from shunt_trio.upstream.plan.files import LoginFile
from tests.cli.logins import browse, logging_in, paste
from tests.support import configs
from tests.support.chatgpt import SECRET, ChatGPT, folder_in, plan_config, signing_key
from tests.support.upstream import CUT, Answer, Upstream


@pytest.fixture
async def issuer(serve):
    return await serve(ChatGPT())


@pytest.fixture
def chatgpt(issuer):
    mock = issuer.handler
    mock.url = issuer.url
    return mock


def saved(user, name="default"):
    return json.loads((folder_in(user.home) / f"{name}.json").read_text())


@pytest.mark.parametrize("way", [browse, paste])
async def test_a_login_ends_by_callback_or_by_paste(user, chatgpt, way):
    done = await logging_in(user, chatgpt, way)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Signed in as ada@example.com" in done.stdout
    assert saved(user)["refresh_token"] == chatgpt.grants[0].refresh_token
    assert chatgpt.authorizations[0]["agent_name_hint"] == "shunt-trio"
    folder = folder_in(user.home)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "default.json")]
    assert modes == [0o700, 0o600]


async def test_the_host_id_is_made_once_and_each_name_keeps_its_client_id(user, chatgpt):
    await logging_in(user, chatgpt, browse)
    await logging_in(user, chatgpt, browse, "--name", "work")
    await user.shunt("logout")
    assert (await logging_in(user, chatgpt, browse)).returncode == 0
    asked = [(each["client_id"], each["ext_agent_host_id"]) for each in chatgpt.authorizations]
    host, new = asked[0][1], "dynamic_agent_client"
    assert asked == [(new, host), (new, host), (chatgpt.grants[0].client_id, host)]


async def test_a_wrong_address_ends_nothing(user, chatgpt):
    async def way(process, chatgpt, url):
        right = chatgpt.consent(url)
        wrong = re.sub("state=[^&]*", "state=é", right)
        async with httpx.AsyncClient(trust_env=False, verify=False) as browser:
            assert (await browser.get(wrong)).status_code == 400
        async with await trio.open_tcp_stream("127.0.0.1", httpx.URL(right).port) as stranger:
            await stranger.send_all(b"\x16\x03 not HTTP\r\n\r\n")
        await process.stdin.send_all(f"{wrong}\n".encode())
        assert b"not the address" in await process.stderr.receive_some()
        await process.stdin.send_all(f" {right} \n".encode())

    assert (await logging_in(user, chatgpt, way)).returncode == 0


async def test_another_port_is_used_while_the_usual_one_is_taken(user, chatgpt):
    with socket.socket() as squatter:
        with suppress(OSError):  # then it is taken already
            squatter.bind(("127.0.0.1", 1455))
            squatter.listen()
        assert (await logging_in(user, chatgpt, browse)).returncode == 0


def edited(old, new):
    async def way(process, chatgpt, url):
        await process.stdin.send_all(re.sub(old, new, chatgpt.consent(url)).encode() + b"\n")

    return way


@pytest.mark.parametrize(
    ("way", "settings", "cause"),
    [
        (edited("code=[^&]*", "error=access_denied"), {}, "refused the sign-in (access_denied)"),
        (edited("&client_id=.*", ""), {}, "did not register"),
        (edited("code=", "code=x"), {}, "answered 400 invalid_grant"),
        (paste, {"changes": {"scope": "openid email"}}, "use of the plan was not granted"),
        (paste, {"changes": {"refresh_token": None}}, "did not give both"),
        (paste, {"changes": {"id_token": "a.b.c"}}, "no ID token that can be read"),
        (paste, {"claims": {"iss": "https://example.com"}}, "from another issuer"),
        (paste, {"claims": {"aud": "oaiapp_other"}}, "meant for another client"),
        (paste, {"claims": {"exp": 1}}, "has expired"),
        (paste, {"claims": {"nonce": "old"}}, "from another attempt"),
        (paste, {"key": signing_key("a forger's")}, "not signed by its issuer"),
    ],
)
async def test_a_failed_login_says_why_and_makes_no_file(user, chatgpt, way, settings, cause):
    vars(chatgpt).update(settings)
    done = await logging_in(user, chatgpt, way)
    assert (done.returncode, cause in done.stderr, user.files()) == (1, True, {})
    assert done.stderr.endswith("To try again, run `shunt login chatgpt-plan`\n")


@pytest.mark.parametrize(
    ("way", "who", "cause"),
    [
        (paste, "ada", "of another account"),
        (edited("$", "&client_id=x"), "default", "another client"),
    ],
)
async def test_a_failed_login_leaves_the_old_one_alone(user, chatgpt, way, who, cause):
    chatgpt.sign_in(user.home)
    before, chatgpt.user = user.files(), who
    done = await logging_in(user, chatgpt, way)
    assert (done.returncode, cause in done.stderr, user.files()) == (1, True, before)


async def test_a_login_replaces_a_damaged_file_but_not_a_newer_shunts(user, chatgpt):
    path = chatgpt.sign_in(user.home)
    path.write_text('{"format": 2}')
    assert "newer shunt" in await user.refusal("login", "--issuer", chatgpt.url)
    path.write_text("{")
    assert (await logging_in(user, chatgpt, paste)).returncode == 0


async def test_ctrl_c_ends_a_login_quietly(user, chatgpt):
    async def way(process, chatgpt, url):
        process.send_signal(signal.SIGINT)

    done = await logging_in(user, chatgpt, way)
    assert (done.returncode, done.stderr, user.files()) == (130, "", {})


async def test_an_abandoned_login_ends_after_five_minutes(
    tmp_path, autojump_clock, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "stdin", None)
    http = HttpClient(lambda network: Upstream(ChatGPT()))
    with pytest.raises(CommandError, match=r"did not come back in five minutes.*shunt login"):
        await log_in(LoginFile(tmp_path, "default"), http, Network())
    assert (trio.current_time(), list(tmp_path.iterdir())) == (300, [])
    ChatGPT().consent(re.search(r"https://auth\.openai\.com/\S+", capsys.readouterr().out)[0])


async def test_without_the_extra_tls_stands_for_the_signature(user, chatgpt, issuer):
    without = "import sys; sys.modules['cryptography'] = None; import shunt_trio.__main__"
    done = await logging_in(user, chatgpt, paste, command=(sys.executable, "-c", without))
    assert (done.returncode, [seen.path for seen in issuer.seen]) == (
        0,
        ["/api/accounts/oauth/token"],
    )


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("login claude", "Anthropic's terms forbid"),
        ("login codex", "posing as OpenAI's own client"),
        ("logout other", "the only login is chatgpt-plan"),
        ("logout", "there is no ChatGPT login in"),
        ("login --issuer https://issuer.invalid", "or an address on loopback"),
    ],
)
async def test_bad_input_is_named(user, line, why):
    assert why in await user.refusal(*line.split())


async def test_a_name_cannot_leave_the_folder(user):
    with pytest.raises(AssertionError, match="--name: expected up to 64 of"):
        await user.shunt("logout", "--name", "../x")


async def test_logout_revokes_and_removes_the_tokens_of_that_name_only(user, chatgpt):
    for name in ("home", "work"):
        chatgpt.sign_in(user.home, name)
    assert "--name takes one of home, work" in await user.refusal("logout")
    for _ in range(2):
        assert "Signed out" in await user.shunt("logout", "chatgpt-plan", "--name", "work")
    assert ([grant.is_revoked for grant in chatgpt.grants], chatgpt.refusals) == ([False, True], [])
    assert [path.name for path, text in user.files().items() if b"s3cret" in text] == ["home.json"]


@pytest.mark.parametrize("answer", [Answer(SECRET.encode(), 500), CUT, "a damaged file"])
async def test_logout_removes_the_tokens_whatever_the_reply(user, chatgpt, issuer, answer):
    async def handler(seen):
        return answer

    path, issuer.handler = chatgpt.sign_in(user.home), handler
    if answer == "a damaged file":
        path.write_text(path.read_text()[:-1])
    done = await user.run(sys.executable, "-m", "shunt_trio", "logout")
    assert (done.returncode, "disconnect shunt-trio in ChatGPT's settings" in done.stderr) == (
        0,
        True,
    )
    assert SECRET not in f"{user.files()}{done.stdout}{done.stderr}"


async def test_shunt_env_says_where_logins_are_kept_as_it_does_for_the_gateway(user, chatgpt):
    user.write(user.variables, f"XDG_STATE_HOME={user.home}/state\n")
    await logging_in(user, chatgpt, paste)
    assert (user.home / "state/shunt/chatgpt-plan/default.json").exists()


async def test_check_shows_a_pools_logins_and_how_to_make_one(user, chatgpt):
    budget = configs.table("[budget]", day=1) + configs.tiers(efficient_target="plan")
    user.write(user.config, configs.upstream("http://127.0.0.1:1") + plan_config() + budget)
    said = await user.shunt("check")
    assert re.search(
        "(?s)chatgpt pools nothing yet\n.*warning: .*run `shunt login chatgpt-plan`", said
    )
    assert "a budget counts it" not in said
    for name in ("home", "work"):
        chatgpt.sign_in(user.home, name)
    said = await user.shunt("check")
    assert ("chatgpt pools home, work\n" in said, "shunt login" in said) == (True, False)


async def test_init_says_to_log_in(user):
    assert "shunt login chatgpt-plan" in await user.shunt("init", "--upstream", "chatgpt-plan")


async def test_a_service_that_would_not_find_the_logins_is_warned_of(user):
    user.write(user.config, configs.upstream("http://127.0.0.1:1") + plan_config())
    env = {"XDG_STATE_HOME": str(user.home / "state")}
    done = await user.run(sys.executable, "-m", "shunt_trio", "service", "install", env=env)
    assert f"will not find {user.home}/state/shunt/chatgpt-plan" in done.stderr


def test_the_gateway_starts_without_the_code_for_signing_in():
    probe = "import sys, shunt_trio.cli.run; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", probe], env={}, text=True).split()
    assert [name for name in loaded if re.search("sign_in|cli.log|cryptography", name)] == []
