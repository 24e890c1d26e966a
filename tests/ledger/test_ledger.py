"""What a served turn leaves in the ledger, `/status`, `/metrics` and the log."""

import logging

import pytest
import trio

from shunt_trio.config.schema import CatalogEntry
from shunt_trio.cost.prices import price
from shunt_trio.ledger.sessions import MAX_SESSIONS, MAX_TURNS
from shunt_trio.text import dollars
from shunt_trio.wire.usage import Usage
from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import error, reply
from tests.support.conversation import headers, history, request
from tests.support.inprocess import InProcess
from tests.support.upstream import Upstream

URL = "http://127.0.0.1:1"
ADAPTIVE = configs.tiers("adaptive")
PRICED = CatalogEntry(
    input_price=1,
    output_price=10,
    cache_read_price=0.1,
    cache_write_price=2,
    cache_write_1h_price=4,
)


@pytest.mark.parametrize(
    ("entry", "usage", "life", "millionths"),
    [
        (PRICED, Usage(1, 1, 10, 100), 300, 212),
        (PRICED, Usage(1, 1, 10, 100), 3600, 412),
        (PRICED, Usage(1, 1, 10, 100, cache_creation_1h=25), 3600, 262),
        (CatalogEntry(input_price=1, output_price=10), Usage(1, 1, 10, 100), 3600, 121),
        (CatalogEntry(input_price=0, output_price=0), Usage(1, 1), 300, 0),
        (CatalogEntry(input_price=1), Usage(1, 1), 300, None),
        (None, Usage(1, 1), 300, None),
    ],
)
def test_each_kind_of_token_has_its_price(entry, usage, life, millionths):
    assert price(entry, usage, life) == pytest.approx(millionths and millionths / 1e6)


@pytest.mark.parametrize(
    ("amount", "shown"),
    [(None, "unknown"), (1234.5, "$1,234.50"), (-0.5, "-$0.50"), (-0.001, "$0.00")],
)
def test_dollars_keep_their_sign_and_unknown_is_not_zero(amount, shown):
    assert dollars(amount) == shown


def gateway(script=lambda seen: "ok", config=ADAPTIVE):
    api = Anthropic(script)
    return InProcess(configs.upstream(URL) + config, Upstream(api)), api.billing


def reporting(*usages):
    """A script whose answers have these (input, read, written) tokens, and 10 of output."""
    names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    reports = (dict(zip(names, usage, strict=True), output_tokens=10) for usage in usages)
    return lambda seen: reply(seen, "ok", next(reports))


async def status(shunt):
    return (await shunt.get("/status")).json()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("ttl", ["5m", "1h"])
async def test_the_spend_is_the_providers_bill(stream, ttl):
    shunt, billing = gateway()
    words = "Read Bash! Bash! Edit Edit Edit Edit Edit Edit".split()
    for count in range(len(words)):
        marker = {"type": "ephemeral", "ttl": ttl}
        await shunt.turn(request(" ".join(words[:count]), marker=marker, stream=stream), headers())
    report = await status(shunt)
    assert {charge.model for charge in billing.charges} == {configs.CAPABLE, configs.EFFICIENT}
    assert report["spend"] == report["sessions"][0]["spend"] == pytest.approx(billing.total)
    assert await shunt.metric("shunt_spend_dollars_total") == pytest.approx(billing.total)
    assert await shunt.metric("shunt_baseline_dollars_total") == pytest.approx(report["baseline"])
    read = sum(charge.read for charge in billing.charges)
    assert await shunt.metric("shunt_tokens_total", kind="cache_read") == read > 0
    assert await shunt.metric("shunt_stage_router_flips_total", to="capable") == 1


@pytest.mark.parametrize(
    ("idle", "hints", "usage", "millionths"),
    [
        pytest.param(0, {}, (0, 0, 1200), 1000 * 0.5 + 200 * 6.25, id="one model keeps its cache"),
        pytest.param(301, {}, (0, 0, 1200), 1200 * 6.25, id="expired"),
        pytest.param(0, {"context_compacted": "auto"}, (0, 0, 900), 900 * 6.25, id="compacted"),
        pytest.param(0, {}, (0, 0, 400), 400 * 6.25, id="compacted, without hints"),
        pytest.param(0, {"agent": "a"}, (0, 0, 1200), 1200 * 6.25, id="another agent"),
        pytest.param(
            0, {"request_class": "workflow"}, (0, 0, 1200), 1200 * 6.25, id="a nameless agent"
        ),
        pytest.param(301, {}, (0, 800, 400), 800 * 0.5 + 400 * 6.25, id="a real read counts"),
        pytest.param(301, {}, (1200, 0, 0), 1200 * 5, id="uncached input is not written"),
    ],
)
async def test_the_baseline_is_the_conversation_on_the_capable_model(
    autojump_clock, idle, hints, usage, millionths
):
    shunt, _ = gateway(reporting((0, 0, 1000), usage))
    await shunt.turn(request(), headers())
    await trio.sleep(idle)
    await shunt.turn(request("Read"), headers(**hints))
    _, turn = (await status(shunt))["sessions"][0]["timeline"]
    assert turn["baseline"] == pytest.approx((millionths + 10 * 25) / 1e6)


@pytest.mark.parametrize("marker", [{"type": "ephemeral"}, None])
async def test_a_session_on_the_capable_model_alone_saves_nothing(marker):
    shunt, _ = gateway(config=configs.tiers(picker="capable_first"))
    for session in ("first", "second, which finds the first's cache"):
        for notation in ("", "Read", "Read Read"):
            await shunt.turn(request(notation, marker=marker), headers(session))
    report = await status(shunt)
    assert report["baseline"] == pytest.approx(report["spend"])


async def test_a_judges_tokens_are_spent_and_not_in_the_baseline():
    config = configs.judge(URL) + configs.tiers(classifier={"target": "judge"})
    shunt, billing = gateway(config=config)
    await shunt.turn(request("Read"), headers())
    report, (judged, answered) = await status(shunt), billing.charges
    assert report["spend"] == pytest.approx(judged.dollars + answered.dollars)
    assert report["baseline"] == pytest.approx(answered.dollars * 5 / 3)
    assert report["judge_outcomes"] == {"invalid_reply": 1}


async def test_an_unpriced_model_makes_the_sums_unknown_and_is_named():
    shunt, _ = gateway(reporting((1000, 0, 0), (1000, 0, 0)))
    for model in (configs.CAPABLE, "homemade"):
        await shunt.turn(request(model=model), headers())
    report = await status(shunt)
    assert (report["spend"], report["unpriced_models"]) == (None, ["homemade"])
    assert report["priced_spend"] == pytest.approx(0.00525)
    assert await shunt.metric("shunt_unpriced_turns_total", model="other") == 1
    assert b"homemade" not in (await shunt.get("/metrics")).body


async def test_a_refused_turn_costs_nothing_and_a_probe_is_no_turn():
    shunt, _ = gateway(lambda seen: error(400, "No."))
    await shunt.turn(request(), headers())
    await shunt.probe(request(), headers())
    report = await status(shunt)
    assert (report["turns"], report["spend"], report["baseline"]) == (1, 0, 0)
    assert await shunt.metric("shunt_requests_total", http_response_status_code=400) == 1


async def test_old_sessions_and_turns_are_dropped_but_stay_in_the_totals():
    shunt, _ = gateway(config=configs.router("noop"))
    for session in [*range(MAX_SESSIONS), *["long"] * (MAX_TURNS + 1)]:
        await shunt.turn({"model": "claude-auto", "messages": []}, headers(str(session)))
    report = await status(shunt)
    assert (report["turns"], len(report["sessions"])) == (
        MAX_SESSIONS + MAX_TURNS + 1,
        MAX_SESSIONS,
    )
    latest = report["sessions"][0]
    assert (latest["turns"], len(latest["timeline"])) == (MAX_TURNS + 1, MAX_TURNS)


async def test_a_turn_logs_one_line_with_its_route_and_cost_and_nothing_private(caplog):
    caplog.set_level(logging.INFO, "shunt")
    shunt, _ = gateway(reporting((0, 1000, 1000), (1, 0, 0)))
    await shunt.turn(request(history(prompt="private words")), headers("private-session"))
    await shunt.turn(request(model="two\nlines\x1b"), headers())
    routed, odd = (r.message for r in caplog.records if r.levelno == logging.INFO)
    assert routed.startswith(
        "model=claude-auto target=claude-sonnet-4-6 source=no_signal upstream=anthropic status=200"
        " in=2000 cached=1000 out=10 cost=$0.0042 baseline=$0.0070 time="
    )
    assert "private-session" not in routed and "dummy-key" not in routed
    assert odd.isprintable() and "cost=unknown" in odd
