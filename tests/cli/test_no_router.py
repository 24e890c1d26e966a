"""A config that holds only a snippet has no `claude-auto`, and the commands say so."""

import pytest

from tests.support.process import SHUNT

BUDGET = "[budget]\nday = 20\n"
NOTE = "note: the config has no router"


async def test_check_says_how_to_get_a_router_and_following_that_gives_one(user):
    user.write(user.config, BUDGET)
    [line] = [line for line in (await user.shunt("check")).splitlines() if line.startswith(NOTE)]
    assert "rename the file, run `shunt init`, and add your lines" in line

    user.config.rename(user.config.with_name("old.toml"))
    await user.shunt("init")
    user.write(user.config, user.config.read_text() + BUDGET)
    said = await user.shunt("check")
    assert "claude-auto -> " in said
    assert NOTE not in said


async def test_the_advice_names_a_config_that_is_in_another_place(user):
    path = user.home / "my config.toml"
    user.write(path, BUDGET)
    assert f"`shunt init --config '{path}'`" in await user.shunt("check", "--config", path)


@pytest.mark.parametrize(
    ("line", "config", "is_told"),
    [
        ("claude", BUDGET, True),
        ("claude --model claude-auto", BUDGET, True),
        ("claude --model opus", BUDGET, False),
        ("claude --plain", BUDGET, False),
        ("claude", None, False),
        ("opencode", BUDGET, True),
        ("codex -m claude-opus-5-6", BUDGET, False),
    ],
)
async def test_a_client_that_would_have_started_on_a_router_is_told_that_there_is_none(
    user, launch, upstream, line, config, is_told
):
    await user.start(launch, upstream, config)
    words = line.split()
    done = await user.run(*SHUNT, *words, env=user.stand_in_for_claude(words[0]))
    assert (done.returncode, done.stderr.count(NOTE)) == (0, is_told)
