"""Running `shunt` and the system's tools as a user would."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from tests.support import configs, warm_start
from tests.support.process import PATIENCE, SHUNT, scratch_env

ROOT = Path(__file__).parents[2]
BINARY = (str(ROOT / "dist/shunt"),)
TOKEN = "dummy'\"$HOME`id`\\%token"


def _skip_unless(is_there, reason):
    """In CI the test runs all the same, and fails."""
    return pytest.mark.skipif(not is_there and os.environ.get("CI") != "true", reason=reason)


def needs(program):
    return _skip_unless(shutil.which(program), f"`{program}` is not installed")


def _can_unshare():
    trial = ["unshare", "--map-root-user", "--mount", "true"]
    return shutil.which("unshare") and not subprocess.run(trial, capture_output=True).returncode


needs_binary = _skip_unless(Path(*BINARY).exists(), "there is no dist/shunt; run `make binary`")
needs_namespaces = _skip_unless(_can_unshare(), "`unshare` cannot make a user namespace")


def patched(*statements):
    """A `shunt` command that runs these statements first."""
    return (sys.executable, "-c", ";".join([*statements, "import shunt_trio.__main__"]))


# The command as it runs where the system cannot say who connects.
AS_ON_MACOS = patched("from shunt_trio.net import peer", "peer.is_possible = lambda: False")


class User:
    def __init__(self, home):
        self.home = home
        self.config = home / ".config/shunt/shunt.toml"
        self.variables = self.config.with_name("shunt.env")
        self.units = home / ".config/systemd/user"

    async def run(self, *command, env=None, stdin=b"", cwd=None):
        """Run any command to its end, and return its status and what it printed, as text."""
        words = [str(word) for word in command]
        place = {"cwd": cwd or self.home, "env": scratch_env(self.home, **env or {})}
        with trio.fail_after(PATIENCE):
            if stdin:
                captured = {"capture_stdout": True, "capture_stderr": True, "check": False}
                done = await trio.run_process(words, stdin=stdin, **captured, **place)
            else:
                done = await warm_start.run_process(words, **place)
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        return done

    async def shunt(self, *arguments, command=SHUNT, env=None):
        """What a command that succeeds prints."""
        done = await self.run(*command, *arguments, env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    async def refusal(self, *arguments, command=SHUNT, env=None):
        """The one line of a command that fails and changes no file."""
        before = self.files()
        done = await self.run(*command, *arguments, env=env)
        assert (done.returncode, done.stdout, self.files()) == (1, "", before), done.stderr
        [line] = done.stderr.splitlines()
        assert line.startswith("shunt: ")
        return line

    def files(self):
        return {path: path.read_bytes() for path in self.home.rglob("*") if path.is_file()}

    def write(self, path, text, mode=0o644):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)

    def guard(self, text, bind="127.0.0.1:0", header="x-door"):
        """Writes a config that wants `TOKEN`."""
        self.write(self.variables, f"SHUNT_CLIENT_TOKENS=me:{TOKEN}\n")
        server = f'[server]\nbind = "{bind}"\n[server.auth]\nheader = "{header}"\n'
        self.write(self.config, server + text)

    async def start(self, launch, upstream, routers=None, **options):
        """A gateway that wants a token, at the address that the user's config gives."""
        text = configs.upstream(upstream.url) + (routers or configs.tiers("adaptive"))
        self.guard(text)
        shunt = await launch(self.config, **options)
        self.guard(text, shunt.url.removeprefix("http://"))
        shunt.http.headers["x-door"] = TOKEN
        return shunt

    def stand_in_for_claude(self, name="claude"):
        """Puts a program on the PATH that this gives. It prints [arguments, environment]."""
        report = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
        self.write(self.home / "bin" / name, f"#!{sys.executable}\n{report}\n", 0o755)
        return {"PATH": f"{self.home / 'bin'}:{os.defpath}"}

    def set_settings(self, settings, name="settings.json"):
        self.write(self.home / ".claude" / name, json.dumps(settings))


def settings_in(args):
    """What the file holds that these arguments of `claude` name."""
    return json.loads(Path(args[args.index("--settings") + 1]).read_text())
