"""The real Claude Code client, and a way to play the model that it talks to."""

import json
import os
import shutil
from pathlib import Path

import trio

from tests.support import isolation
from tests.support.anthropic_streams import blocks_of, tool_use
from tests.support.process import scratch_env

CLIENT = Path(__file__).parents[2] / ".tools/node_modules/.bin/claude"


def obstacle():
    if not CLIENT.exists():
        return "the Claude Code client is not installed; `make client` installs it"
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
        assert isolation.is_isolated(), "the client may only run where there is just loopback"
        settings = {
            "PATH": search_path(),
            "CLAUDE_CODE_TMPDIR": str(self._tmp),
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "dummy-key",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
            "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # a parent waits for its sub-agent
        }
        command = [CLIENT, "-p", prompt, "--output-format", "json", *arguments]
        command += ["--allowedTools", "Bash,Read,Write,Edit,Agent"]
        with trio.fail_after(120):
            done = await trio.run_process(
                [*command, "--model", model] if model else command,
                capture_stdout=True,
                capture_stderr=True,
                check=False,
                cwd=self.project,
                env=scratch_env(self.home, **settings | (env or {})),
            )
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        return json.loads(done.stdout)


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
