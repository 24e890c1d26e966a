"""A running process takes up edits, however they are saved, and loses nothing meanwhile."""

import itertools
import os
import shutil
import signal

import pytest
import trio

from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import frames, message, reply
from tests.support.configs import CAPABLE, EFFICIENT, table, tiers, upstream
from tests.support.conversation import headers, request
from tests.support.gateway import playing
from tests.support.process import PATIENCE, SHUNT
from tests.support.upstream import sse_answer

NOWHERE = "http://127.0.0.1:9"  # for tests that send no turn
BROKEN = ("[server", "", "surplus = 1")


def version(number, url=NOWHERE):
    route = table("[[routes]]", model="m", provider="anthropic", upstream_model=f"v{number}")
    return upstream(url) + route


async def until(condition):
    with trio.fail_after(PATIENCE):
        while not await condition():  # noqa: ASYNC110 - the state is another process's
            await trio.sleep(0.01)


async def in_force(shunt, number):
    async def is_live():
        routes = (await shunt.http.get("/routes")).json()["data"]
        return [route["upstream_model"] for route in routes] == [f"v{number}"]

    await until(is_live)


async def config_status(shunt):
    return (await shunt.status())["config"]


async def refused(shunt):
    async def has_error():
        return (await config_status(shunt))["error"]

    await until(has_error)
    return await has_error()


def in_place(path, text):
    path.write_text(text)


def by_rename(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def by_new_link(path, text):
    target = path.parent / os.urandom(4).hex() / "target.toml"
    target.parent.mkdir()
    target.write_text(text)
    path.with_suffix(".new").symlink_to(target.relative_to(path.parent))
    path.with_suffix(".new").replace(path)


def by_rename_behind_the_link(path, text):
    by_rename(path.resolve(), text)


SAVES = (in_place, by_rename, by_new_link, in_place, by_rename_behind_the_link)


async def test_a_hundred_saves_lose_no_byte_of_fifty_streams_and_no_request(serve, launch):
    pieces = frames(message("x" * 95, "long"), piece=1)
    saved = [trio.Event() for _ in pieces]
    script = [step for pair in zip(saved, pieces, strict=True) for step in pair]
    mock = await serve(playing(lambda s: sse_answer(script) if s.model == "long" else reply(s)))
    shunt = await launch(version(0, mock.url))
    streams, turns = [], []

    async def send(model, answers):
        answers.append(await shunt.turn(request(model=model)))

    async with trio.open_nursery() as nursery:
        for _ in range(50):
            nursery.start_soon(send, "long", streams)
        await mock.request(49)
        for number, save in zip(range(1, 101), itertools.cycle(SAVES)):
            is_broken = number % 14 == 7 or number % 6 == 5
            save(shunt.config_path, BROKEN[number % 3] if is_broken else version(number, mock.url))
            saved[number - 1].set()
            nursery.start_soon(send, "m", turns)
            if number % 14 == 7:
                await refused(shunt)
            elif number % 6 == 4:
                await in_force(shunt, number)
            else:
                await trio.sleep(number % 3 * 0.01)

    assert [answer.content for answer in streams] == [b"".join(pieces)] * 50
    assert ["message_stop" in answer.text for answer in turns] == [True] * 100
    backends = {model for model in mock.models if model != "long"}
    assert {f"v{number}" for number in range(4, 100, 6)} <= backends


async def test_editing_one_router_drops_its_pins_and_no_others(serve, launch):
    def config(ttl):
        edited = tiers(id="claude-edited", session_ttl_seconds=ttl)
        return upstream(mock.url) + edited + tiers(id="claude-kept")

    async def served(notation):
        ids = ("claude-edited", "claude-kept")
        answers = [await shunt.turn(request(notation, id), headers()) for id in ids]
        return [answer.headers["x-gateway-routed-model"] for answer in answers]

    mock = await serve(Anthropic())
    shunt = await launch(config(100))
    calm = "Bash! Bash! Edit Edit Edit Edit"
    assert await served("Bash! Bash!") == await served(calm) == [CAPABLE, CAPABLE]
    by_rename(shunt.config_path, config(200))
    await shunt.logged("config reloaded")
    assert await served(calm) == [EFFICIENT, CAPABLE]


async def test_a_bad_edit_is_shown_until_a_good_one(launch):
    shunt = await launch(version(0))
    for spoil, words in [
        (lambda path: path.write_text("[models]"), "models: expected an array"),
        (lambda path: path.write_text("# nothing\n"), "the file is empty"),
        (lambda path: path.unlink(), "No such file"),
    ]:
        mark = len(shunt.log)
        spoil(shunt.config_path)
        await shunt.logged(f"config refused.*shunt.toml: .*{words}", mark)
        assert words in await refused(shunt)
        await in_force(shunt, 0)
    in_place(shunt.config_path, version(0) + "# the same\n")
    await shunt.logged("good again")
    assert {"error": None, "reloads": 0}.items() <= (await config_status(shunt)).items()


async def test_a_gateway_that_started_on_an_empty_file_does_not_refuse_it(launch):
    shunt = await launch("")
    shunt.process.send_signal(signal.SIGHUP)
    assert (await shunt.logged("config (reloaded|refused)"))[1] == "reloaded"


async def test_sighup_rereads_a_secret_file_and_an_edit_of_the_variables_reloads(launch, tmp_path):
    (tmp_path / "secret").write_text("v0")
    shunt = await launch(version(0).replace("v0", f"${{file:{tmp_path}/secret}}"))
    (tmp_path / "secret").write_text("v1")
    shunt.process.send_signal(signal.SIGHUP)
    await in_force(shunt, 1)
    in_place(shunt.config_path, version("${NUMBER}"))
    assert "NUMBER is not set" in await refused(shunt)
    in_place(shunt.config_path.with_name("shunt.env"), "NUMBER=2")
    await in_force(shunt, 2)


async def test_a_key_that_needs_a_restart_warns_and_waits(launch):
    shunt = await launch(version(0))
    in_place(shunt.config_path, version(1) + table("[server]", max_concurrent_requests=1))
    await shunt.logged("max_concurrent_requests .* after a restart")
    await in_force(shunt, 1)


async def test_a_config_that_is_created_later_is_taken_up_and_then_missed(launch, tmp_path):
    path = tmp_path / "xdg" / "shunt" / "shunt.toml"
    without_the_option = ("sh", "-c", 'exec "$0" run --bind 127.0.0.1:0', *SHUNT)
    env = {"XDG_CONFIG_HOME": str(tmp_path / "xdg")}
    shunt = await launch(path, env=env, command=without_the_option)
    assert (await config_status(shunt))["built_in"]
    path.parent.mkdir(parents=True)
    in_place(path, version(1))
    await in_force(shunt, 1)
    path.unlink()
    assert "No such file" in await refused(shunt)
    await in_force(shunt, 1)


@pytest.mark.parametrize("how", ["removed", "moved", "parent moved"])
async def test_edits_are_seen_after_the_folder_is_replaced(launch, tmp_path, how):
    path = tmp_path / "parent" / "folder" / "shunt.toml"
    path.parent.mkdir(parents=True)
    in_place(path, version(0))
    shunt = await launch(path)
    in_place(path, version(1))
    await in_force(shunt, 1)
    if how == "removed":
        shutil.rmtree(path.parent)
    else:
        path.parents[how == "parent moved"].rename(tmp_path / "old")
    path.parent.mkdir(parents=True)
    for number in (2, 3):
        in_place(path, version(number))
        await in_force(shunt, number)


async def test_a_neighbour_whose_name_is_not_utf8_does_not_end_the_watch(launch):
    shunt = await launch(version(0))
    for number in (1, 2, 3):
        in_place(shunt.config_path, version(number))
        await in_force(shunt, number)
        shunt.config_path.with_name(f"caf\udce9{number}").touch()


async def test_the_first_request_after_a_save_goes_by_it(launch):
    shunt = await launch(version(0))
    for number, save in enumerate(SAVES, 1):
        save(shunt.config_path, version(number))
        [route] = (await shunt.http.get("/routes")).json()["data"]
        assert route["upstream_model"] == f"v{number}"
