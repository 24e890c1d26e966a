"""SmolLM2 as the encoder, with heads fitted here on two kinds of prompt.

The prompts are model-written and model-labelled. They show that the machinery works, and nothing
about which model can do a task.
"""

import pytest

from shunt_trio.config.load import Location
from shunt_trio.prefill.predictors import load_predictors
from tests.e2e.test_claude_code_examples import on_loopback
from tests.prefill.models import CACHE, OFFLINE, SMOL, Direct, torch
from tests.support.anthropic_api import Anthropic
from tests.support.claude_code import bash, playing, turns
from tests.support.configs import OPUS, SONNET
from tests.support.conversation import headers, history, request

CODE = [
    "Find the race condition between the writer thread and the cache eviction.",
    "Refactor the parser so that it reports every syntax error with its line.",
    "Why does this SQL query scan the whole table although there is an index?",
    "Implement a lock-free queue in Rust and explain its memory ordering.",
    "The build fails with an undefined symbol when linking. Fix the makefile.",
    "Design a schema migration that needs no downtime.",
    "Write a Python function that merges overlapping intervals.",
    "Track down the memory leak in the HTTP connection pool.",
    "Add retries with exponential backoff to the API client.",
    "How do I make this recursive TypeScript type compile?",
    "Port the test suite from unittest to pytest.",
    "Profile the server and remove the slowest allocation.",
]
COOKING = [
    "How long should I boil an egg for a runny yolk?",
    "Suggest a dessert that uses up three ripe bananas.",
    "Which herbs go well with roast lamb?",
    "Give me a simple recipe for tomato soup.",
    "My bread comes out dense. Tell me how to make it rise.",
    "Plan a vegetarian dinner for six friends.",
    "Can I use yoghurt in place of sour cream in a cake?",
    "Describe how to make fluffy pancakes.",
    "What is the best way to season a mushroom risotto?",
    "Write a shopping list for a Sunday brunch.",
    "Why does my caramel turn bitter?",
    "Recommend a sauce for grilled salmon.",
]
UNSEEN = {
    "Fix the deadlock in the job scheduler.": OPUS,
    "Why does the compiler reject this C++ template?": OPUS,
    "Write a shell script that rotates the log files.": OPUS,
    "Add pagination to the REST endpoint for users.": OPUS,
    "How can I speed up this nested loop in Java?": OPUS,
    "Debug the segmentation fault in the image decoder.": OPUS,
    "What can I cook tonight with leeks and potatoes?": SONNET,
    "Write a recipe for lemon biscuits.": SONNET,
    "How do I keep rice from sticking to the pan?": SONNET,
    "Suggest a cheese to serve with pears.": SONNET,
    "Fix my curry, which is far too salty.": SONNET,
    "Explain how to roast a chicken with crisp skin.": SONNET,
}


@pytest.fixture(scope="module")
def direct():
    return Direct(SMOL)


@pytest.fixture(scope="module")
def checkpoint(direct):
    return direct.fit([CODE, COOKING], layers=(20, 25, 30))


@pytest.fixture
def example(checkpoint, tmp_path):
    """`example(url)` writes etc/prefill_router.toml, with the checkpoint beside it."""

    def write(url):
        torch.save(checkpoint, tmp_path / "router.pt")
        keys = f'\ncache_dir = "{CACHE}"\ndevice = "cpu"\ncheckpoint ='
        path = tmp_path / "shunt.toml"
        path.write_text(on_loopback("prefill_router", url).replace("\ncheckpoint =", keys))
        return path

    return write


async def test_the_chances_agree_with_a_direct_computation(direct, checkpoint, example):
    path = example("http://127.0.0.1:1")
    [predictor] = load_predictors(Location(path, {}).load(), path).values()
    for prompt, expected in zip(UNSEEN, direct.chances(checkpoint, UNSEEN), strict=True):
        assert await predictor.predict(prompt) == pytest.approx(expected, abs=1e-4)


async def test_unseen_prompts_go_to_the_target_of_their_kind(example, serve, launch):
    upstream, hub = await serve(Anthropic()), await serve(Anthropic())
    shunt = await launch(example(upstream.url), env={"HF_ENDPOINT": hub.url})
    for prompt in UNSEEN:
        answer = await shunt.turn(request(history(prompt=prompt)), headers())
        assert answer.headers["x-gateway-route-source"] == "prefill"
    assert dict(zip(UNSEEN, upstream.models, strict=True)) == UNSEEN
    assert hub.seen == []  # an encoder that is on the disk needs no network


async def test_claude_code_changes_model_with_the_kind_of_its_prompt(
    claude, example, serve, launch
):
    code, cooking = "Fix the deadlock in the job scheduler.", "Write a recipe for lemon biscuits."
    api = Anthropic(playing({code: [bash("ls"), "Fixed."], cooking: [bash("ls"), "Baked."]}))
    upstream = await serve(api)
    shunt = await launch(example(upstream.url), env=OFFLINE)
    # The client puts this before the first prompt, and it is longer than `max_length`.
    (claude.project / "CLAUDE.md").write_text("Run the compiler and the unit tests.\n" * 100)
    first = await claude.run(shunt.url, cooking)
    second = await claude.run(shunt.url, code, "--continue")
    assert (first["result"], second["result"], api.refusals) == ("Baked.", "Fixed.", [])
    assert [seen.model for seen in turns(upstream)] == [SONNET, SONNET, OPUS, OPUS]
