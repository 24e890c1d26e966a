"""A replay of what the real client wrote down agrees with what the gateway did."""

import json
from collections import defaultdict

import pytest
import trio

from shunt_trio.replay.requests import SessionReader
from shunt_trio.replay.transcripts import find_recordings
from shunt_trio.wire.hints import Hints
from shunt_trio.wire.message import History
from shunt_trio.wire.request import Request
from tests.replay.scribe import outline
from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import tool_use
from tests.support.claude_code import bash, failing, playing, turns
from tests.support.process import SHUNT, scratch_env
from tests.support.up_and_down import up_and_down


async def test_replay_gives_each_turn_the_tier_that_it_had_live(claude, serve, launch):
    run = await up_and_down(claude, serve, launch)
    options = ["--config", run.shunt.config_path, "--json", "--session", run.session]
    done = await trio.run_process(
        [*SHUNT, "replay", *options], capture_stdout=True, env=scratch_env(claude.home)
    )
    report = json.loads(done.stdout)
    [router], [live] = report["routers"], (await run.shunt.status())["sessions"]
    assert [turn["tier"] for turn in router["timeline"]] == run.tiers
    for key in ("source", "signals", "prompt", "output"):
        assert [t.get(key) for t in router["timeline"]] == [t.get(key) for t in live["timeline"]]
    assert (router["flips"], report["skipped_lines"]) == (4, 0)
    assert router["cost"] == pytest.approx(run.api.billing.total, rel=0.02)


def delegate(prompt, kind):
    return tool_use("Agent", description="Help", prompt=prompt, subagent_type=kind)


async def test_replay_rebuilds_every_history_that_the_client_sent(claude, serve, launch):
    refused = tool_use("WebFetch", url="http://127.0.0.1:1/", prompt="Not allowed.")
    plays = {
        "Start.": [
            [failing(), bash("true"), failing()],
            refused,
            delegate("Look.", "Explore"),
            "Done.",
        ],
        "Look.": [failing(), "Seen."],
        "Go on.": [failing(), "Done."],
        "Branch.": [bash("true"), "Done."],
        "Again.": [failing(), "Done."],
    }
    upstream = await serve(Anthropic(playing(plays)))
    shunt = await launch(configs.upstream(upstream.url) + configs.tiers("adaptive"))
    await claude.run(shunt.url, "Start.")
    await claude.run(shunt.url, "Go on.", "--continue")
    await claude.run(shunt.url, "Branch.", "--continue", "--fork-session")
    await claude.run(shunt.url, "/compact", "--continue")
    await claude.run(shunt.url, "Again.", "--continue")

    sent, rebuilt = defaultdict(list), defaultdict(list)
    for seen in turns(upstream):
        hints = Hints.read([(name.lower(), value) for name, value in seen.headers.raw])
        history = History(Request.parse(seen.body).messages)
        sent[hints.session, hints.agent, hints.agent_type].append(outline(history))
    for recording in find_recordings([claude.transcripts], []):
        for step in SessionReader(recording, []).turns():
            hints = step.hints
            rebuilt[hints.session, hints.agent, hints.agent_type].append(outline(step.history))
    assert sorted(map(len, sent.values())) == [2, 4, 6]
    assert rebuilt == sent
