import re
import shlex
import shutil
import sys

import pytest

from tests.cli.commands import ROOT, needs
from tests.support.process import SHUNT

NAMES = ("shunt.socket", "shunt.service")

verifies = needs("systemd-analyze")


async def verified(user):
    """The command line that systemd reads from the user's units, which must be clean."""
    command = ["systemd-analyze", "--user", "--man=no", "verify"]
    command += [user.units / name for name in NAMES]
    env = {"XDG_RUNTIME_DIR": str(user.home)}
    done = await user.run(*command, env=env)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    dump = await user.run(*command, env=env | {"SYSTEMD_LOG_LEVEL": "debug"})
    line = re.search(r"ExecStart:\n\s*Command Line: (.*)", dump.stdout)[1]
    # It prints them quoted for a shell, and before it turns `$$` into `$`.
    return [word.replace("\\$", "$").replace("$$", "$") for word in shlex.split(line)]


@verifies
async def test_the_example_units_are_clean(user):
    user.write(user.home / ".local/bin/shunt", "", 0o755)
    user.units.mkdir(parents=True)
    for name in NAMES:
        shutil.copy(ROOT / "etc" / name, user.units)
    assert await verified(user) == [f"{user.home}/.local/bin/shunt", "run"]


@verifies
async def test_installed_units_are_the_examples_with_this_program_and_address(user):
    user.write(user.config, '[server]\nbind = "localhost:4000"\nshutdown_timeout_seconds = 300')
    assert "systemctl --user daemon-reload" in await user.shunt("service", "install")
    examples, written = (
        {line for name in NAMES for line in (folder / name).read_text().split("\n")}
        for folder in (ROOT / "etc", user.units)
    )
    assert {line for line in written - examples if "ExecStart" not in line} == {
        "ListenStream=127.0.0.1:4000",
        "TimeoutStopSec=310",
    }
    assert await verified(user) == [*SHUNT, "run", "--config", str(user.config)]


@verifies
async def test_without_a_config_the_unit_names_none(user):
    module = (sys.executable, "-m", "shunt_trio")
    await user.shunt("service", "install", command=module)
    assert await verified(user) == [*module, "run"]


@pytest.mark.parametrize("name", ["my 100%h café", 'it\'s "q" \\n ${HOME} ;'])
@verifies
async def test_odd_paths_survive_in_the_unit(user, name):
    program, config = user.home / name / "shunt", user.home / name / "shunt.toml"
    user.write(config, "")
    program.symlink_to(SHUNT[0])
    await user.shunt("service", "install", "--config", config, command=[program])
    assert (await verified(user))[-4:] == [str(program), "run", "--config", str(config)]


async def test_a_unit_of_someone_elses_is_touched_only_by_force(user):
    user.write(user.units / "shunt.service", "[Service]\n")
    assert "shunt.service exists" in await user.refusal("service", "install")
    assert "shunt did not write" in await user.refusal("service", "uninstall")
    await user.shunt("service", "install", "--force")
    assert "Type=notify" in (user.units / "shunt.service").read_text()


async def test_uninstall_removes_the_units_and_the_links_that_enable_them(user):
    await user.shunt("service", "install")
    link = user.units / "default.target.wants/shunt.service"
    link.parent.mkdir()
    link.symlink_to(user.units / "shunt.service")
    assert "systemctl --user stop" in await user.shunt("service", "uninstall")
    assert (user.files(), link.is_symlink()) == ({}, False)
    assert "no units to remove" in await user.refusal("service", "uninstall")


@pytest.mark.parametrize(
    ("text", "why"), [("oops", "not valid TOML"), ('server.bind = "127.0.0.1:0"', "a fixed port")]
)
async def test_a_config_that_cannot_serve_gets_no_units(user, text, why):
    user.write(user.config, text)
    assert why in await user.refusal("service", "install")


@pytest.mark.parametrize("text", ["", '[[models]]\nid = "${OPENAI_API_KEY}"'])
async def test_a_variable_that_only_this_shell_has_is_pointed_out(user, text):
    user.write(user.config, text)
    done = await user.run(*SHUNT, "service", "install", env={"OPENAI_API_KEY": "dummy"})
    assert done.returncode == 0
    assert re.search("does not see this shell's variables.*OPENAI_API_KEY", done.stderr)
