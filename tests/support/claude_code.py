"""The real Claude Code client, and a way to play the model that it talks to."""

import json
import os
import shutil
import time
from pathlib import Path

import trio

from tests.support import isolation
from tests.support.anthropic_streams import blocks_of, tool_use
from tests.support.process import SHUNT, scratch_env

CLIENT = Path(__file__).parents[2] / ".tools/node_modules/.bin/claude"
CODEX = CLIENT.with_name("codex")
OPENCODE = CLIENT.parents[2] / "opencode/node_modules/.bin/opencode"
# A subscription in place of the key. A personal plan has no organisation's policy to look up.
LOGIN = {
    "ANTHROPIC_API_KEY": "",
    "CLAUDE_CODE_OAUTH_TOKEN": "dummy-login",
    "CLAUDE_CODE_SUBSCRIPTION_TYPE": "max",
}
CONSOLE_TOKEN = "sk-ant-oat01-dummy"


def obstacle():
    if not (CLIENT.exists() and CODEX.exists() and OPENCODE.exists()):
        return "the real clients are not installed; `make client` installs them"
    return isolation.obstacle()


def search_path():
    """The client's launcher may need Node, wherever that is installed."""
    node = shutil.which("node")
    return os.pathsep.join([os.defpath, str(Path(node).parent)]) if node else os.defpath


class ClaudeCode:
    def __init__(self, folder):
        self.home, self.project, self._tmp = (folder / name for name in ("home", "project", "tmp"))
        self.transcripts = self.home / ".claude/projects"
        for each in (self.home, self.project, self._tmp):
            each.mkdir()

    async def run(self, url, prompt, *arguments, model="claude-auto", env=None):
        """`claude -p` in `project`, to a successful end. Gives the client's JSON report."""
        pointed = {"ANTHROPIC_BASE_URL": url, "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1"}
        chosen = ["--model", model] if model else []
        return await self.report([CLIENT], prompt, *arguments, *chosen, env=pointed | (env or {}))

    async def run_through(self, shunt, prompt, *arguments, env=None):
        """The same by `shunt claude`, which is told only where the gateway is."""
        command = [*SHUNT, "claude", "--bind", shunt.url.removeprefix("http://")]
        return await self.report(command, prompt, *arguments, env=env)

    async def report(self, command, prompt, *arguments, env=None):
        command = [*command, "-p", prompt, "--output-format", "json", *arguments]
        done = await self.attempt(*command, "--allowedTools", "Bash,Read,Write,Edit,Agent", env=env)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        return json.loads(done.stdout)

    async def attempt(self, *command, env=None):
        """Any command, in `project` and with the client on its PATH."""
        with trio.fail_after(120):
            return await trio.run_process(
                command,
                capture_stdout=True,
                capture_stderr=True,
                check=False,
                cwd=self.project,
                env=self.environment(env),
            )

    def environment(self, env=None):
        """Return the variables for a real client, with `env` laid over them."""
        assert isolation.is_isolated(), "the client may only run where there is just loopback"
        settings = {
            "PATH": os.pathsep.join([str(CLIENT.parent), str(OPENCODE.parent), search_path()]),
            "CLAUDE_CODE_TMPDIR": str(self._tmp),
            "ANTHROPIC_API_KEY": "dummy-key",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # a parent waits for its sub-agent
        }
        return scratch_env(self.home, **settings | (env or {}))

    def sign_in_to_console(self):
        """Write a dummy profile, as `/login` does for a pay-as-you-go user."""
        profile = {"authentication": {"type": "user_oauth"}, "organization_id": "dummy"}
        token = {"type": "oauth_token", "access_token": CONSOLE_TOKEN}
        token["expires_at"] = round(time.time()) + 86_400
        for folder, fields in (("configs", profile), ("credentials", token)):
            path = self.home / ".config/anthropic" / folder / "default.json"
            path.parent.mkdir(parents=True)
            path.write_text(json.dumps({"version": "1.0"} | fields))
            path.chmod(0o600)

    def start_afresh(self, settings):
        """As if newly installed, with these as the user's settings."""
        for old in (self.home / ".claude", self._tmp):
            shutil.rmtree(old, ignore_errors=True)
            old.mkdir()
        (self.home / ".claude.json").unlink(missing_ok=True)
        (self.home / ".claude/settings.json").write_text(json.dumps(settings))


def is_turn(seen):
    return seen.headers.get("x-claude-code-request-class") in ("main", "subagent")


def playing(plays):
    """A script for `Anthropic`, from {prompt: [the model's first answer to it, its second, ...]}.

    The place in the play is read from the request, so a turn that is sent again gets the same
    answer. A sub-agent's prompt is one more key.
    """

    def script(seen):
        answers = 0
        for message in reversed(seen.json["messages"] if is_turn(seen) else []):
            answers += message["role"] == "assistant"
            for block in blocks_of(message["content"]):
                if (prompt := block.get("text", "").strip()) in plays:
                    return plays[prompt][answers]
        return "This is not in the play."

    return script


def turns(upstream):
    return [seen for seen in upstream.seen if is_turn(seen)]


def bash(command):
    return tool_use("Bash", command=command)


def failing():
    return bash("ls no-such-file")
