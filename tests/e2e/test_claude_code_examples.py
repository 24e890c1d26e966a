"""The real client works under every example in etc/, on models that bind their thinking."""

import json
import tomllib
from pathlib import Path

import pytest

from tests.routing.rig import EASY, HARD, escalate
from tests.support import anthropic_binding, configs
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import error, thinking, tool_use
from tests.support.claude_code import bash, failing, is_turn, playing, turns
from tests.support.configs import OPUS, SONNET
from tests.test_examples import KEYS

ETC = Path(__file__).parents[2] / "etc"
# `noop` calls no model, and `make test-prefill` runs the client under `prefill_router`.
# The other two go to OpenAI's API, and have files of their own.
ELSEWHERE = {"noop", "prefill_router", "chatgpt_plan", "codex"}
EXAMPLES = sorted({path.stem for path in ETC.glob("*.toml")} - ELSEWHERE)
ONE_MODEL = {"advisor", "failover", "random"}
PICKER = {"modelPicker": {"options": [{"model": "claude-auto", "behavesAs": OPUS}]}}


def on_loopback(name, url):
    text = (ETC / f"{name}.toml").read_text().replace("https://api.anthropic.com", url)
    if name == "conditional":  # the same models at any hour
        text = text.replace("claude-haiku-5-5", SONNET)
    if "[[upstreams]]" in text:
        return text.replace("\nprovider = ", f'\nbase_url = "{url}"\nprovider = ')
    return text + configs.table("[providers.anthropic]", base_url=url)


def verdict(seen, is_first):
    """The first prompt is hard and the later ones easy. An advisor sends one answer back."""
    if b"p_solve" in seen.body:
        return HARD if b"Now " not in seen.body else EASY
    if b'"escalate"' in seen.body:
        return escalate(b"no-such-file" in seen.body)
    if b"APPROVE" in seen.body:
        return "REDO Check it again." if is_first else "APPROVE"
    return json.dumps({"kind": "design" if b"Now " not in seen.body else "routine"})


def plays(project):
    def thoughtful(*steps):
        return [[thinking(f"About {n}."), step] for n, step in enumerate(steps)]

    write = tool_use("Write", file_path=str(project / "a.txt"), content="a")
    routine = [bash(f"echo {n}") for n in range(6)]
    child = tool_use("Agent", description="Look", prompt="Look around.")
    return {
        "Fix it.": thoughtful(bash("ls"), failing(), failing(), write, *routine, *["Fixed."] * 2),
        "Now tidy up.": thoughtful(child, bash("ls"), "Tidy."),
        "Look around.": thoughtful(bash("ls"), "Seen."),
    }


@pytest.mark.parametrize("name", EXAMPLES)
async def test_an_example_costs_no_400_no_thinking_and_no_cache(claude, serve, launch, name):
    model, judged, charges = playing(plays(claude.project)), [], []

    def script(seen):
        if seen.headers["x-api-key"] == KEYS["JUDGE_KEY"]:
            judged.append(seen)
            return verdict(seen, is_first=len(judged) == 1)
        if is_turn(seen):
            charges.append((seen, len(api.billing.charges)))
        return model(seen)

    api = Anthropic(script)
    upstream = await serve(api)
    config = on_loopback(name, upstream.url)
    shunt = await launch(config, env=KEYS)
    id = tomllib.loads(config)["models"][0]["id"]
    settings = ("--settings", json.dumps(PICKER).replace("claude-auto", id))
    tagged = {"ANTHROPIC_CUSTOM_HEADERS": "x-task: design"}  # for `conditional`
    first = await claude.run(shunt.url, "Fix it.", *settings, model=id, env=tagged)
    second = await claude.run(shunt.url, "Now tidy up.", "--continue", *settings, model=id)

    assert (first["result"], second["result"], api.refusals) == ("Fixed.", "Tidy.", [])
    main = [(seen, at) for seen, at in charges if "x-claude-code-agent-id" not in seen.headers]
    assert len({seen.model for seen, _ in main}) == (1 if name in ONE_MODEL else 2)
    assert not any(list(anthropic_binding.misfits(seen.json)) for seen in turns(upstream))
    assert main[-1][0].body.count(b'"signature"') == 11 + 2
    written = {}
    for seen, at in main:
        charge = api.billing.charges[at]
        assert charge.read >= written.get(seen.model, 0)
        written[seen.model] = charge.prompt - charge.input


@pytest.mark.parametrize(
    ("broken", "refusal", "refused"),
    [(OPUS, error(404, f"model: {OPUS}"), 1), (SONNET, error(529, "Overloaded"), 3 + 1)],
    ids=["not found", "overloaded"],
)
async def test_a_task_is_finished_while_one_tier_is_down(
    claude, serve, launch, broken, refusal, refused
):
    model = playing({"Fix it.": [failing(), failing(), failing(), "Fixed."]})
    upstream = await serve(Anthropic(lambda seen: refusal if seen.model == broken else model(seen)))
    shunt = await launch(
        configs.upstream(upstream.url) + configs.tiers("adaptive", **configs.TODAYS)
    )
    assert (await claude.run(shunt.url, "Fix it."))["result"] == "Fixed."
    assert [seen.model for seen in turns(upstream)].count(broken) == refused
