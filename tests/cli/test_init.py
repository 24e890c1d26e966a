import os
import stat

import pytest

from shunt_trio.config import checks
from shunt_trio.config.dialects import PRESETS
from shunt_trio.config.load import BUILT_IN, Location
from shunt_trio.config.secrets import read_variables
from tests.cli.commands import needs_namespaces
from tests.support.process import SHUNT


async def test_init_writes_the_built_in_config_and_nothing_else(user):
    assert str(user.config) in await user.shunt("init")
    assert user.files() == {user.config: BUILT_IN.read_bytes()}


async def test_every_preset_gives_a_config_that_loads_and_reaches_it(user):
    await user.shunt("init", *(f"--upstream={name}" for name in [*PRESETS, "openai"]))
    keys = {preset.env: "dummy" for preset in PRESETS.values() if preset.env}
    config = Location(user.config, keys).load()
    assert checks.warnings(config) == []
    assert next(iter(config.models)) == "claude-auto"
    for name in PRESETS.keys() - {"anthropic"}:
        tiers = config.models[f"claude-auto-{name}"].router.tiers
        assert [config.chain(tier)[0].upstream.name for tier in tiers] == ["anthropic", name]


async def test_a_key_gets_a_blank_line_and_a_fresh_private_token(user):
    tokens = set()
    for folder in "ab":
        path = user.home / folder / "shunt.toml"
        await user.shunt("init", "--upstream", "openai", "--config", path)
        location = Location(path, {})
        assert stat.S_IMODE(location.env_path.stat().st_mode) == 0o600
        assert read_variables(location.env_path)["OPENAI_API_KEY"] == ""
        tokens |= set(location.load().tokens.values())
    assert [len(token) > 40 for token in tokens] == [True, True]


async def test_an_upstream_without_a_key_needs_no_token(user):
    await user.shunt("init", "--upstream", "ollama")
    assert Location(user.config, {}).load().server.auth is None
    assert not user.variables.exists()


@pytest.mark.parametrize("name", ["shunt.toml", "shunt.env"])
async def test_an_existing_file_stops_init(user, name):
    user.write(user.config.with_name(name), "# mine\n")
    assert f"{name} exists" in await user.refusal("init", "--upstream", "xai")


async def test_force_replaces_the_config_through_a_link_and_keeps_every_key(user):
    kept = "# mine\nSHUNT_CLIENT_TOKENS=me:old\nOPENAI_API_KEY=dummy"
    user.write(user.variables, kept)
    user.write(user.home / "dotfiles/shunt.toml", "broken")
    user.config.symlink_to(user.home / "dotfiles/shunt.toml")
    await user.shunt("init", "--force", "--upstream", "openai", "--upstream", "xai")
    assert user.variables.read_text() == f"{kept}\nXAI_API_KEY=\n"
    assert user.config.is_symlink()
    assert "xai" in Location(user.config, {}).load().upstreams


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("--upstream opnai", "did you mean `openai`?"),
        ("--config shunt.yaml", "cannot be the config"),
        ("--config file/shunt.toml", "cannot write"),
        ("--config folder --force --upstream xai", "not a regular file"),
    ],
)
async def test_bad_input_writes_nothing(user, line, why):
    user.write(user.home / "file", "")
    (user.home / "folder").mkdir()
    assert why in await user.refusal("init", *line.split())


@pytest.mark.parametrize("verb", ["init", "service install"])
@needs_namespaces
async def test_an_unwritable_folder_is_named(user, verb):
    (user.home / ".config").mkdir(0o555)
    without_privilege = ("unshare", "--user") if os.geteuid() == 0 else ()
    line = await user.refusal(*verb.split(), command=(*without_privilege, *SHUNT))
    assert line.startswith(f"shunt: cannot write {user.home}/.config/")
    assert line.endswith("Permission denied")
