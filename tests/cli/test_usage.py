import socket
import sys

import pytest

from shunt_trio import __version__
from shunt_trio.cli.parser import parse
from tests.support.process import SHUNT


@pytest.mark.parametrize(("option", "shown"), [("--version", __version__), ("--help", "service")])
async def test_version_and_help_import_no_dependency(user, option, shown):
    done = await user.run(sys.executable, "-X", "importtime", "-m", "shunt_trio", option)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert shown in done.stdout
    assert "argparse" in imported
    assert not imported & {"trio", "httpx", "msgspec", "tomli", "ssl"}


@pytest.mark.parametrize(
    ("line", "verb", "config", "passed"),
    [
        ("", "run", None, ""),
        ("--check --config a", "check", "a", ""),
        ("--config claude status", "status", "claude", ""),
        ("status --config claude", "status", "claude", ""),
        ("claude -p hi --c --version", "claude", None, "-p hi --c --version"),
        ("--config a claude -c", "claude", "a", "-c"),
        ("claude --config=a -p -- --config b", "claude", "a", "-p -- --config b"),
        ("claude -- --help", "claude", None, "--help"),
        ("claude mcp --help", "claude", None, "mcp --help"),
    ],
)
def test_arguments_go_to_shunt_or_to_claude(line, verb, config, passed):
    parsed = parse(line.split())
    assert (parsed.verb, parsed.config, parsed.args) == (verb, config, passed.split())


@pytest.mark.parametrize(
    "line", ["dance", "service", "env --shell csh", "run --bind here", "claude --config"]
)
def test_bad_usage_exits_with_2(line):
    with pytest.raises(SystemExit, match="2"):
        parse(line.split())


async def test_a_port_in_use_is_named(user):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        line = await user.refusal("run", "--bind", address)
    assert line == f"shunt: cannot listen on {address}: Address already in use"


@pytest.mark.parametrize("verb", ["run", "check", "env", "status", "service install"])
async def test_a_named_config_must_exist(user, verb):
    line = await user.refusal(*verb.split(), "--config", "no\x1b[2Jne.toml")
    assert line.endswith("no[2Jne.toml: cannot read the file: No such file or directory")


async def test_a_reader_that_has_left_causes_no_traceback(user):
    piped = "import os, sys; r, w = os.pipe(); os.dup2(w, 1); os.execv(sys.argv[1], sys.argv[1:])"
    done = await user.run(sys.executable, "-c", piped, *SHUNT, "env")
    assert (done.returncode, done.stderr) == (141, "")
