"""Requests go out gzipped, and a refusal of gzip never reaches the client."""

import random

import pytest
import trio

from shunt_trio.attempts.cooldowns import NO_GZIP_SECONDS
from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import error, reply
from tests.support.conversation import headers, history, request
from tests.support.gateway import gateway_with, playing
from tests.support.upstream import Answer, json_answer, refusing_gzip

PROMPT = random.Random(0).randbytes(25_000).hex()
PAGE = b"<html><h1>400 Bad Request</h1></html>"
CONFIG = configs.tiers()  # The built-in upstream is api.anthropic.com.


def long(notation="", **fields):
    return request(history(notation, PROMPT), **fields)


def codings(upstream):
    return ["gzip" if seen.is_gzipped else "plain" for seen in upstream.seen]


async def test_the_upstream_inflates_exactly_what_it_would_have_got_uncompressed():
    off = configs.table("[providers.anthropic]", request_compression=False)
    (gzipping, gzipped), (plain_one, plain) = gateway_with(CONFIG), gateway_with(off + CONFIG)
    for notation in ["", "Read", "Read Bash! Bash! Bash!", "Read Edit"]:
        for shunt in gzipping, plain_one:
            assert (await shunt.turn(long(notation), headers())).status == 200
    assert set(gzipped.models) == {configs.CAPABLE, configs.EFFICIENT}
    assert (codings(gzipped), codings(plain)) == (["gzip"] * 4, ["plain"] * 4)
    assert [seen.body for seen in gzipped.seen] == [seen.sent for seen in plain.seen]
    assert all(len(seen.sent) < 0.7 * len(seen.body) for seen in gzipped.seen)


async def test_a_small_request_goes_as_it_is():
    shunt, upstream = gateway_with(CONFIG)
    await shunt.turn(request(), headers())
    assert codings(upstream) == ["plain"]


async def test_the_clients_own_coding_is_replaced():
    shunt, upstream = gateway_with(CONFIG)
    await shunt.turn(long(), headers() | {"content-encoding": "identity"})
    assert upstream.seen[0].headers.get_list("content-encoding") == ["gzip"]


REFUSALS = {
    "411": Answer(b"", 411),
    "415": error(415),
    "a web page": Answer(PAGE, 400),
    "a proxy's JSON": json_answer({"error": "bad request"}, 400),
    "the provider cannot read it": error(400, "The request body is not valid JSON"),
}


@pytest.mark.parametrize("has_accepted", [False, True], ids=["at first", "later"])
@pytest.mark.parametrize("refusal", REFUSALS.values(), ids=REFUSALS)
async def test_a_refusal_of_gzip_is_followed_by_one_plain_attempt_that_alone_is_billed(
    refusal, has_accepted
):
    shunt, upstream = gateway_with(CONFIG, api := Anthropic())
    if has_accepted:
        await shunt.turn(long(), headers())
        upstream.seen.clear()
    before = await shunt.metric("shunt_tokens_total", kind="output")
    upstream.handler = refusing_gzip(api, refusal)
    received = await shunt.turn(long("Read"), headers())
    assert (received.status, codings(upstream)) == (200, ["gzip", "plain"])
    assert upstream.seen[0].body == upstream.seen[1].body
    reported = dict(received.events)["message_delta"]["usage"]["output_tokens"]
    assert await shunt.metric("shunt_tokens_total", kind="output") == before + reported


async def test_compression_then_rests_for_that_upstream_and_the_log_says_so(caplog, mock_clock):
    other = configs.upstream(
        "https://other.invalid", "other", auth="none", request_compression=True
    ) + configs.table("[[routes]]", model="elsewhere", provider="other")
    config = configs.upstream("https://api.anthropic.com") + other + CONFIG
    shunt, upstream = gateway_with(config, refusing_gzip(playing(reply), error(415)))
    await shunt.turn(long(), headers())
    await shunt.turn(long(), headers("another session"))
    assert codings(upstream) == ["gzip", "plain", "plain"]
    assert caplog.text.count("upstream anthropic: a gzipped request was refused") == 1

    upstream.handler, upstream.seen = playing(reply), []
    await shunt.turn(long(model="elsewhere"), headers())
    await shunt.turn(long(), headers())
    mock_clock.jump(NO_GZIP_SECONDS)
    await shunt.turn(long(), headers())
    assert codings(upstream) == ["gzip", "plain", "gzip"]


async def test_any_400_is_tried_plain_until_the_upstream_has_accepted_gzip(caplog):
    plays = iter([error(400, "first"), error(400, "second"), 200, error(400, "third")])
    shunt, upstream = gateway_with(CONFIG, playing(lambda seen: next(plays)))
    answers = [await shunt.turn(long(), headers()) for _ in range(3)]
    assert [answer.status for answer in answers] == [400, 200, 400]
    assert answers[0].json()["error"]["message"] == "second"
    assert codings(upstream) == ["gzip", "plain", "gzip", "gzip"]
    assert "gzip" not in caplog.text


@pytest.mark.parametrize("status", [401, 413, 429, 500, 529])
async def test_no_other_status_is_blamed_on_gzip(status):
    shunt, upstream = gateway_with(CONFIG, playing(lambda seen: status))
    received = await shunt.turn(long(model=configs.OPUS), headers())
    assert (received.status, codings(upstream)) == (status, ["gzip"])


async def test_a_refusal_by_another_endpoint_leaves_turns_compressed():
    shunt, upstream = gateway_with(CONFIG, refusing_gzip(Anthropic(), error(415)))
    assert (await shunt.probe(long(), headers())).status == 200
    upstream.handler = Anthropic()
    await shunt.turn(long(), headers())
    assert codings(upstream) == ["gzip", "plain", "gzip"]


@pytest.mark.parametrize(
    ("second", "shares"),
    [
        ({}, True),
        ({"x-api-key": "another-key"}, False),
        ({"x-shunt-token": "theirs"}, False),
        ({"x-shunt-token": None}, False),
        ({"x-claude-code-session-id": "another"}, False),
    ],
    ids=["the same caller", "another key", "another token", "no token", "another session"],
)
async def test_compressed_text_is_reused_only_within_one_callers_session(second, shares, deflated):
    shunt, upstream = gateway_with("[server.auth]", SHUNT_CLIENT_TOKENS="me:mine,you:theirs")
    first = headers() | {"x-shunt-token": "mine"}
    await shunt.turn(long(model=configs.OPUS), first)
    deflated.clear()
    await shunt.turn(long(model=configs.OPUS), first | second)
    assert sum(size for size, _ in deflated) == (0 if shares else len(upstream.seen[1].body))


@pytest.mark.parametrize("is_refused", [False, True])
async def test_a_refresh_is_gzipped_too_and_survives_a_refusal_of_that(
    is_refused, nursery, autojump_clock, deflated
):
    shunt, upstream = gateway_with(configs.tiers(**configs.TODAYS), api := Anthropic())
    nursery.start_soon(shunt.gateway.keep_warm.run)
    await shunt.turn(long(), headers())
    deflated.clear()
    if is_refused:
        upstream.handler = refusing_gzip(api, error(400, "not valid JSON"))
    await trio.sleep(250)
    assert codings(upstream) == ["gzip", "gzip", *["plain"] * is_refused]
    assert upstream.seen[-1].json["max_tokens"] == 0
    assert sum(size for size, _ in deflated) < len(PROMPT) / 2
    written, refreshed = api.billing.charges
    assert refreshed.read == written.prompt
