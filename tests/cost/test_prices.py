"""Every price rule, live and in replay, against the bill of the mock."""

import json

import pytest
import trio

from shunt_trio.cli import main
from shunt_trio.config import checks
from shunt_trio.cost.prices import price
from shunt_trio.cost.prompt_cache import input_cost
from shunt_trio.wire.usage import Usage
from tests.routing.rig import Rig, parsed
from tests.support.anthropic_streams import message
from tests.support.configs import OPUS, SONNET, table, tiers, upstream
from tests.support.conversation import MARKER, headers, history, request
from tests.support.gateway import gateway_with, playing
from tests.support.openai_streams import chat_stream, responses_stream
from tests.support.upstream import sse_answer

HAIKU = "claude-haiku-5-5"
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
ADVISOR = {"type": "advisor_20260301", "name": "advisor", "model": "claude-fable-5-2"}
COMPACTING = {"context_management": {"edits": [{"type": "compact_20260112"}]}}
FAST = {"model": "claude-opus-5-5", "speed": "fast"}

RULES = {
    **{model: (1, {"model": model}) for model in (OPUS, SONNET, HAIKU, "claude-mythos-5-2")},
    "one-hour writes": (1, {"model": OPUS, "marker": MARKER | {"ttl": "1h"}}),
    "a long prompt on Haiku": (101_000, {"model": HAIKU}),
    "fast": (1, FAST),
    "in the US": (1, {"model": OPUS, "inference_geo": "us"}),
    "a search": (1, {"model": SONNET, "tools": [SEARCH]}),
    "a compaction": (1, {"model": SONNET} | COMPACTING),
    "an advisor": (1, {"model": SONNET, "tools": [ADVISOR]}),
    "all at once": (1, FAST | COMPACTING | {"inference_geo": "us", "tools": [SEARCH, ADVISOR]}),
}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("tokens", "body"), RULES.values(), ids=RULES)
async def test_the_ledger_equals_the_bill(tokens, body, stream):
    rig = Rig("")
    for notation in ("", "Read"):
        await rig.ask(history(notation, "word" * tokens), body=body | {"stream": stream})
    assert len(rig.billing.charges) == 2
    assert (await rig.get("/status")).json()["spend"] == pytest.approx(rig.billing.total)


async def test_an_advisor_without_a_price_is_the_one_that_is_named():
    rig = Rig("")
    await rig.ask(body={"model": SONNET, "tools": [ADVISOR | {"model": "homemade"}]})
    status = (await rig.get("/status")).json()
    assert (status["spend"], status["unpriced_models"]) == (None, ["homemade"])


@pytest.mark.parametrize(("tokens", "body"), RULES.values(), ids=RULES)
async def test_replay_prices_a_recorded_turn_as_it_was_billed(tokens, body, tmp_path, capsys):
    rig = Rig("")
    await rig.ask(history("", "word" * tokens), body=body)
    [charge] = rig.billing.charges
    said = [{"role": "user", "content": "Go."}, message("ok", charge.model, charge.usage)]
    lines = [{"type": each["role"], "uuid": each["role"], "message": each} for each in said]
    (tmp_path / "session.jsonl").write_text("\n".join(map(json.dumps, lines)))
    config = tmp_path / "shunt.toml"
    config.write_text(tiers(capable_target=charge.model, efficient_target=charge.model))
    await trio.to_thread.run_sync(
        main, ["replay", "--json", "--config", str(config), str(tmp_path)]
    )
    report = json.loads(capsys.readouterr().out)
    assert report["routers"][0]["cost"] == report["recorded_cost"] == pytest.approx(charge.dollars)


def test_check_names_a_tier_without_a_price():
    [note] = checks.notes(parsed(tiers("adaptive", efficient_target="homemade")))
    assert "'homemade' has no price" in note


KEY = {"mode": "api_key", "key": "ours"}
OK = [{"type": "text", "text": "ok"}]
STREAMS = {"responses": responses_stream(OK), "openai_chat": chat_stream(OK)}


@pytest.mark.parametrize(
    ("kind", "keys", "model", "priced_as"),
    [
        ("anthropic", {"dialect": "deepseek"}, OPUS, f"{OPUS}@other"),
        ("anthropic", {"service_tier": "fast"}, "gpt", "gpt"),
        ("responses", {"service_tier": "fast"}, "gpt", "gpt@priority"),
        ("responses", {"service_tier": "default"}, "gpt", "gpt"),
        ("responses", {"service_tier": "fast", "dialect": "xai"}, "gpt", "gpt"),
        ("openai_chat", {"service_tier": "flex"}, "gpt", "gpt@flex"),
    ],
)
async def test_an_alias_or_a_service_tier_has_a_price_of_its_own(kind, keys, model, priced_as):
    config = upstream("http://claude") + upstream("http://other", "other", kind, KEY, **keys)
    config += table("[[routes]]", model=model, provider="other") + table("[budget]", day=9)
    config += table("[catalog.gpt]", input_price=1, output_price=1)
    play = sse_answer(STREAMS[kind]) if kind in STREAMS else 200
    shunt, _ = gateway_with(config, playing(lambda seen: play))

    async def after_a_turn():
        await shunt.turn(request(model=model), headers())
        return (await shunt.get("/status")).json()

    status, is_known = await after_a_turn(), priced_as == "gpt"
    assert status["unpriced_models"] == ([] if is_known else [priced_as])
    assert bool(status["paid"]) == is_known
    assert bool(input_cost(shunt.gateway.runtime.config.chain(model)[0], 9, 0, 300)) == is_known
    if not is_known:
        assert f'[catalog."{priced_as}"]' in next(checks.notes(shunt.gateway.runtime.config))
        shunt.reload(config + table(f'[catalog."{priced_as}"]', input_price=2, output_price=2))
        assert (await after_a_turn())["paid"]


def test_a_prompt_is_long_only_above_the_stated_size():
    entry = parsed("").catalog_entry(HAIKU)
    prices = [price(entry, Usage(input=tokens), 300) for tokens in (100_000, 100_001)]
    assert prices == pytest.approx([0.01, 0.05], rel=1e-4)
