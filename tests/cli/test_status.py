import json
import re
import sys

import pytest

from tests.support import configs
from tests.support.anthropic_api import Anthropic, in_order
from tests.support.anthropic_streams import error
from tests.support.conversation import MARKER, headers, login, request
from tests.support.process import SHUNT
from tests.support.upstream import Answer, json_answer

ON_A_TERMINAL = (sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])", *SHUNT)


async def test_sessions_show_their_tier_source_turns_spend_and_saving(user, launch, upstream):
    shunt = await user.start(launch, upstream)
    assert "No sessions yet" in await user.shunt("status")
    for session, notation in [("a", ""), ("b", ""), ("b", "Bash! Bash!")]:
        await shunt.turn(request(notation), headers(session))
    shown = await user.shunt("status")
    assert str(user.config) in shown
    assert re.search(r"32 days +3 turns · paid \$0\.\d\d · est\. \d+% [\w ]+, 33% on Opus", shown)
    newer, older = shown.splitlines()[-2:]
    assert re.fullmatch(r"\w{8} +↑ Opus 4.8 +2 +\$\S+ +\d+s +▃█ +tools failing", newer)
    assert re.fullmatch(r"\w{8} +↓ Sonnet 4.6 +1 +\$\S+ +\d+s +▃ +routine", older)
    report = json.loads(await user.shunt("status", "--json"))
    assert [session["turns"] for session in report["sessions"]] == [2, 1]


async def test_failed_turns_judge_outcomes_and_cooling_keys_are_shown(user, launch, serve):
    upstream = await serve(Anthropic(in_order(error(429), "no verdict", error(400))))
    accounts = ", ".join(f'{{ name = "{name}", key = "dummy-{name}" }}' for name in "ab")
    pool = configs.table("[[upstreams]]", name="pool", kind="anthropic", base_url=upstream.url)
    pool += f'auth = {{ mode = "api_key", accounts = [{accounts}] }}\n'
    route = configs.table("[[routes]]", model="judge", provider="pool")
    judged = configs.tiers(classifier={"target": "judge"})
    shunt = await user.start(launch, upstream, pool + route + judged)
    await shunt.turn(request("Read"), headers())
    shown = await user.shunt("status")
    assert re.search(
        r"judge +1 unreadable\n(key .*\n)?key +[ab] of pool: resting for \d+\w more", shown
    )
    assert re.search(r" x +failed: request refused\n", shown)


async def test_a_console_sign_in_is_told_that_a_key_would_get_keep_warm(user, launch, upstream):
    shunt = await user.start(launch, upstream)
    for token, is_told in (("dummy-login", False), ("console-login", True)):
        said, fields = login(token=token, marker=MARKER)
        said = {name: value for name, value in (headers(token) | said).items() if value}
        await shunt.turn(request(**fields), said)
        assert ("no keep-warm; an API key would" in await user.shunt("status")) == is_told


async def test_a_broken_edit_is_shown_until_it_is_mended(user, launch, upstream):
    shunt = await user.start(launch, upstream)
    good = user.config.read_text()
    user.config.write_text(good + "oops")
    await shunt.logged("config refused")
    assert re.search(r"refused .*\n +not valid TOML", await user.shunt("status"))
    user.config.write_text(good)
    await shunt.logged("good again")
    assert "refused" not in await user.shunt("status")


async def test_only_a_terminal_gets_escapes_and_none_is_a_callers(user, launch, upstream):
    shunt = await user.start(launch, upstream)
    await shunt.turn(request(model="<b>\x1b[2J\x9b\n"), headers())
    plain, painted = await user.shunt("status"), await user.shunt("status", command=ON_A_TERMINAL)
    assert "→ <b>[2J " in plain
    assert plain.replace("\n", "").isprintable()
    assert set(re.findall(r"\x1b\[\d+(.)", painted)) == {"m"}
    assert "\x1b" not in await user.shunt("status", command=ON_A_TERMINAL, env={"NO_COLOR": "1"})
    assert "? <b>" in await user.shunt("status", env={"PYTHONIOENCODING": "ascii"})


async def test_the_token_goes_through_no_proxy(user, launch, upstream, serve):
    await user.start(launch, upstream)
    proxy = await serve(upstream.handler)
    env = dict.fromkeys(["http_proxy", "HTTP_PROXY", "ALL_PROXY"], proxy.url)
    assert "No sessions yet" in await user.shunt("status", env=env)
    assert proxy.seen == []


async def test_a_wrong_token_is_named(user, launch, upstream):
    await user.start(launch, upstream)
    assert "wants a token" in await user.refusal("status", env={"SHUNT_CLIENT_TOKENS": "me:wrong"})


async def test_without_a_gateway_it_fails_and_names_a_broken_config(user, deaf_address):
    user.guard("", deaf_address)
    assert "no gateway answers" in await user.refusal("status", "--json")
    user.guard("oops", deaf_address)
    assert re.search("no gateway answers.*not valid TOML", await user.refusal("status"))


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (json_answer({"status": "fine"}), "is not this version of shunt"),
        (Answer(b"<html>\xff"), "is not this version of shunt"),
        (Answer(b"", 307, {"location": "/elsewhere"}), "answered with status 307"),
    ],
)
async def test_another_program_on_the_port_is_not_believed_or_followed(user, serve, answer, why):
    async def handler(seen):
        return answer

    other = await serve(handler)
    user.guard("", other.url.removeprefix("http://"))
    assert why in await user.refusal("status")
    assert len(other.seen) == 1
