"""The real client loses its prompt cache in each usual way, and `shunt why` names each cause."""

import json
import signal
import sys

import pytest

from tests.support import configs, mcp_server
from tests.support.anthropic_api import Anthropic
from tests.support.claude_code import bash, failing, playing
from tests.support.process import SHUNT

PAUSE = 1800
# The gateway, with a wall clock that SIGUSR1 moves on by `PAUSE` seconds.
MOVABLE = f"""
import signal, sys, time
def jump(*_): time.time = lambda before=time.time: before() + {PAUSE}
signal.signal(signal.SIGUSR1, jump)
from shunt_trio.cli import main
sys.exit(main(sys.argv[1:]))
"""
TRACKER = {"tracker": {"command": sys.executable, "args": ["-P", mcp_server.__file__]}}
PLAYS = {
    "Look around.": [bash("seq 1500"), bash("seq 2 1500"), "Seen."],
    "Look again.": [bash("seq 3 1500"), "Seen again."],
    "Break it.": [failing(), failing(), "Broken."],
    "Go on.": ["Done."],
    "Go another way.": ["Done otherwise."],
}


async def test_each_miss_of_a_real_session_has_its_cause_and_other_turns_have_none(
    claude, serve, launch, suspend
):
    api = Anthropic(playing(PLAYS))
    upstream = await serve(api)
    config = configs.upstream(upstream.url) + configs.tiers("adaptive", **configs.TODAYS)
    shunt = await launch(config, command=[sys.executable, "-c", MOVABLE])
    env, options, turns_seen = {"ENABLE_TOOL_SEARCH": "false"}, [], 0

    async def why():
        address = shunt.url.removeprefix("http://")
        done = await claude.attempt(*SHUNT, "why", session[:8], "--json", "--bind", address)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    async def misses_of(prompt, *more):
        """Say `prompt` in the session. Return the cause and the words of each new miss."""
        nonlocal turns_seen
        await claude.run(shunt.url, prompt, "--resume", session, *options, *more, env=env)
        turns = (await shunt.http.get(f"/why?session={session[:8]}")).json()["turns"]
        new, turns_seen = turns[turns_seen:], len(turns)
        return [
            f"{turn['miss']['cause']}: {turn['miss']['detail']}" for turn in new if turn["miss"]
        ]

    session = (await claude.run(shunt.url, "Look around.", env=env))["session_id"]
    assert await misses_of("Look again.") == []

    suspend(PAUSE)
    shunt.process.send_signal(signal.SIGUSR1)
    [miss] = await misses_of("Go on.")
    assert miss.startswith("expired: The cache expired in a pause of 3")

    env["ANTHROPIC_API_KEY"] = "another-dummy-key"
    [miss] = await misses_of("Go on.")
    assert miss.startswith("account_changed: The client sent another key")

    options += ["--mcp-config", json.dumps({"mcpServers": TRACKER})]
    [miss] = await misses_of("Go on.")
    assert miss.startswith("tools_changed") and f"mcp__tracker__{mcp_server.NAME}" in miss

    options += ["--effort", "low"]
    [miss] = await misses_of("Go on.")
    assert miss.startswith("settings_changed: A change of the effort")

    [transcript] = claude.transcripts.glob(f"*/{session}.jsonl")
    lines = map(json.loads, transcript.read_text().splitlines())
    seen = next(each for each in lines if '"Seen."' in json.dumps(each.get("message")))
    [miss] = await misses_of("Go another way.", "--resume-session-at", seen["uuid"])
    assert miss.startswith("history_changed")

    assert await misses_of("/compact") == []
    [miss] = await misses_of("Look again.")
    assert miss.startswith("compacted")

    [miss] = await misses_of("Break it.")
    assert miss.startswith("model_changed: Moved from Sonnet to Opus. Tool calls failed")

    told = await why()
    causes = [turn["miss"]["cause"] for turn in told["turns"] if turn["miss"]]
    assert causes == [
        *("expired", "account_changed", "tools_changed", "settings_changed"),
        *("history_changed", "compacted", "model_changed"),
    ]
    assert sum(told["parts"].values()) == pytest.approx(api.billing.total)
