"""dist/shunt, as on a machine that has no Python."""

import json
import shutil
import ssl
from pathlib import Path

import pytest
import trio
import trustme

from tests.cli.commands import BINARY, ROOT, User, needs, needs_binary, needs_namespaces
from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.conversation import headers, request
from tests.support.process import end_detached_gateways, unused_port

SCHEMA = {"type": "object", "properties": {"group": {"type": "string"}}, "required": ["group"]}
# With no variable at all, the ledger would go to the home folder of whoever runs the tests.
BARE = ("sh", "-c", 'exec env -i XDG_STATE_HOME="$HOME" "$@"', "sh", *BINARY)

pytestmark = needs_binary


def test_it_is_under_30_mb():
    assert Path(*BINARY).stat().st_size < 30_000_000


async def test_it_serves_judged_turns_a_reload_and_its_page_in_an_empty_environment(serve, launch):
    upstream = await serve(Anthropic())
    judge = await serve(Anthropic(lambda seen: '{"group": "small"}'))
    base = configs.upstream(upstream.url) + configs.judge(judge.url)
    shunt = await launch(base + configs.tiers(classifier={"target": "judge"}), command=BARE)
    assert (await shunt.turn(request("Read"), headers())).status_code == 200
    assert "p_solve" in judge.seen[0].body.decode()

    custom = configs.router(
        "llm_classifier",
        mode="custom",
        prompt="Name a group.",
        response_schema=json.dumps(SCHEMA),
        policy={"type": "target_selector", "selector": "/group"},
        default_target="any",
        models={"judge": ["judge"], "any": ["large", "little"], "small": ["little"]},
    )
    shunt.config_path.write_text(base + custom)
    await shunt.logged("config reloaded")
    assert "message_stop" in (await shunt.turn(request(), headers())).text
    assert upstream.models[-1] == "little"
    for path, sign in (("/ui", "<script"), ("/metrics", "shunt_")):
        assert sign in (await shunt.http.get(path)).text


async def test_a_running_gateway_outlives_the_replacement_of_its_binary(tmp_path, serve, launch):
    proxy, installed = await serve(Anthropic()), Path(shutil.copy(*BINARY, tmp_path))
    config = configs.upstream("http://provider.invalid")
    shunt = await launch(config, command=[installed], env={"HTTP_PROXY": proxy.url})
    await trio.Path(installed).unlink()
    # The first turn through a proxy imports modules that the gateway has not needed so far.
    assert (await shunt.turn(request(model=configs.EFFICIENT), headers())).status_code == 200


async def test_every_verb_is_in_it(tmp_path):
    user = User(tmp_path)
    for line in ("init --upstream openai", "check", "env", "service install"):
        assert await user.shunt(*line.split(), command=BINARY)
    assert BINARY[0] in (user.units / "shunt.service").read_text()
    assert (await user.run(*BINARY, "replay", tmp_path / "none")).stderr.startswith("shunt: ")


@pytest.mark.parametrize("own", [{}, {"LD_LIBRARY_PATH": "/mine"}])
async def test_claude_gets_the_same_environment_as_from_the_package(tmp_path, serve, launch, own):
    user = User(tmp_path)
    await user.start(launch, await serve(Anthropic()))
    env = user.stand_in_for_claude() | own
    assert json.loads(await user.shunt("claude", command=BINARY, env=env)) == json.loads(
        await user.shunt("claude", env=env)
    )
    assert "No sessions yet" in await user.shunt("status", command=BINARY)


@pytest.mark.parametrize(
    ("store", "status"),
    [("/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", 200), ("/etc/no-store/ca.pem", 502)],
)
@needs_namespaces
async def test_it_trusts_the_store_of_another_distribution(tmp_path, serve, launch, store, status):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    file = tmp_path / store[1:]
    file.parent.mkdir(parents=True)
    authority.cert_pem.write_to_path(file)
    with_that_etc = ("sh", "-c", 'mount --bind "$0" /etc && exec "$@"', str(tmp_path / "etc"))
    command = ("unshare", "--map-root-user", "--mount", *with_that_etc, *BARE)
    upstream = await serve(Anthropic(), tls)
    config = configs.upstream(upstream.url, retry={"max_retries": 0})
    shunt = await launch(config, command=command)
    assert (await shunt.turn(request(model=configs.EFFICIENT), headers())).status_code == status


@needs("make")
async def test_make_uninstall_removes_what_make_install_put_there_and_names_the_rest(
    tmp_path,
):
    user = User(tmp_path)
    unused_address = f"127.0.0.1:{unused_port()}"
    user.write(user.config, configs.table("[server]", bind=unused_address))
    before, make = user.files(), ("make", "-C", ROOT, "--old-file=dist/shunt")
    assert (await user.run(*make, "install")).returncode == 0
    try:
        await user.shunt("restart", command=[tmp_path / ".local/bin/shunt"])
        done = await user.run(*make, "uninstall")
        assert "stopped the gateway" in done.stdout
    finally:
        end_detached_gateways(tmp_path)
    state = tmp_path / ".local/state/shunt"
    assert f"{state}  (the ledger" in done.stdout
    assert {path for path in user.files() if state not in path.parents} == before.keys()
