"""A turn that the chosen tier cannot serve goes to the other one."""

import time

import pytest
import trio

from tests.routing.rig import AUTH, FAILING, QUIET, SMALL, Rig, capability, composite, escalation
from tests.support.anthropic_streams import error, frame, frames, message
from tests.support.configs import CAPABLE, EFFICIENT, table, tiers, upstream
from tests.support.conversation import assistant, headers, history, request, tool_result, user
from tests.support.gateway import gateway_with, playing
from tests.support.upstream import CUT, Answer, json_answer, sse_answer

ADAPTIVE = tiers("adaptive")
# The capable tier has a key of the gateway's, and the efficient one the caller's.
TWO_CREDENTIALS = ADAPTIVE + table("[[routes]]", model=CAPABLE, provider="judge")
NOT_FOUND = error(404, f"model: {EFFICIENT}")
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
PDF = IMAGE | {"type": "document"}


def inside_a_200(type, text="No."):
    return sse_answer([frames(message())[0], frame("error", error={"type": type, "message": text})])


def at_limit(claim):
    said = {"status": "rejected", "representative-claim": claim, "reset": int(time.time()) + 9000}
    return error(429, headers={f"anthropic-ratelimit-unified-{k}": str(v) for k, v in said.items()})


def refusing(play, config=ADAPTIVE, model=EFFICIENT):
    return Rig(config, answer=lambda seen: play if seen.model == model else "ok", judge="ok")


def tried(rig):
    """Since the last call: `e` for each request to the efficient tier, `C` for the capable one."""
    seen, rig.sent, rig.asked = sorted(rig.sent + rig.asked, key=lambda each: each.at), [], []
    return "".join("C" if each.model == CAPABLE else "e" for each in seen)


@pytest.mark.parametrize(
    ("play", "config"),
    [
        (NOT_FOUND, ADAPTIVE),
        (error(400, "This model is not available with zero data retention."), ADAPTIVE),
        (error(403, "This model requires data retention."), ADAPTIVE),
        (error(429, headers={"retry-after": "61"}), ADAPTIVE),
        (at_limit("seven_day_sonnet"), ADAPTIVE),
        (inside_a_200("not_found_error", f"model: {EFFICIENT}"), ADAPTIVE),
        (at_limit("five_hour"), TWO_CREDENTIALS),
        (error(402), TWO_CREDENTIALS),
        (error(403), TWO_CREDENTIALS),
        (error(400, "Your credit balance is too low."), TWO_CREDENTIALS),
    ],
)
async def test_a_refusal_that_will_last_moves_the_turn_at_once_and_rests_the_tier(play, config):
    rig = refusing(play, config)
    assert (await rig.route(), tried(rig)) == ((CAPABLE, "fallback"), "eC")
    assert (await rig.route(session="another"), tried(rig)) == ((CAPABLE, "fallback"), "C")


@pytest.mark.parametrize(
    ("play", "seconds"), [(NOT_FOUND, 600), (error(429, headers={"retry-after": "90"}), 90)]
)
async def test_a_rest_ends_in_time_and_has_changed_no_pin(play, seconds, autojump_clock):
    rig = refusing(play)
    await rig.route()
    rig.answer = "ok"
    await trio.sleep(seconds - 1)
    assert await rig.sources(QUIET) == "fallback"
    await trio.sleep(1)
    assert await rig.route(QUIET) == (EFFICIENT, "fall_open")
    assert await rig.metric("shunt_stage_router_flips_total") == 0


async def test_a_rest_is_for_one_credential_and_ends_with_a_reload():
    rig = refusing(NOT_FOUND)
    await rig.route()
    await rig.turn(request(), headers() | {"x-api-key": "another"})
    rig.reload(ADAPTIVE)
    await rig.route()
    assert tried(rig) == "eC" * 3


async def test_a_side_request_falls_back_but_rests_nothing():
    rig = refusing(NOT_FOUND)
    for _ in range(2):
        assert await rig.route(request_class="auxiliary") == (CAPABLE, "fallback")
    assert tried(rig) == "eCeC"


@pytest.mark.parametrize(
    "play",
    [
        error(500),
        error(529),
        error(429, headers={"retry-after": "60"}),
        inside_a_200("overloaded_error"),
        CUT,
    ],
)
async def test_an_error_that_may_pass_is_relayed_until_the_third_in_a_row(play):
    rig = refusing(play)
    assert [(await rig.ask()).status == 200 for _ in range(4)] == [False, False, True, True]
    assert (await rig.ask(session="another")).status != 200
    rig.answer, failing = "ok", rig.answer
    assert (await rig.route())[0] == EFFICIENT
    rig.answer = failing
    assert (await rig.ask()).status != 200


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([user(IMAGE)], "This model does not support image input"),
        ([user(PDF)], "PDF input is not supported"),
        ([*history("Read")[:2], user(tool_result("toolu_0_0", [IMAGE]))], "not a multimodal model"),
    ],
)
async def test_refused_media_go_to_the_other_tier_while_the_history_has_them(messages, words):
    rig = refusing(error(400, words))
    assert await rig.sources(messages, [*messages, assistant("Seen."), user("On.")]) == (
        "fallback fallback"
    )
    assert ((await rig.ask()).status, tried(rig)) == (400, "eCCe")


@pytest.mark.parametrize(
    "play",
    [error(401), error(402), error(403), error(400), error(404), at_limit("seven_day")],
)
async def test_what_the_other_tier_cannot_cure_is_relayed(play):
    rig = refusing(play)
    assert [(await rig.ask()).body for _ in range(4)] == [play.script] * 4
    assert tried(rig) == "eeee"


async def test_if_both_tiers_fail_the_client_gets_the_first_error():
    rig = Rig(ADAPTIVE, answer=lambda seen: NOT_FOUND if seen.model == EFFICIENT else error(529))
    received = await rig.ask()
    assert (received.body, received.route) == (NOT_FOUND.script, (EFFICIENT, "no_signal"))


async def test_the_other_tier_needs_admission():
    rig = refusing(NOT_FOUND, AUTH + TWO_CREDENTIALS)
    assert ((await rig.ask()).status, tried(rig)) == (404, "e")


async def test_the_efficient_tier_stands_in_for_the_capable_one():
    rig = refusing(error(404, f"model: {CAPABLE}"), model=CAPABLE)
    assert await rig.route(FAILING) == (EFFICIENT, "fallback")


@pytest.mark.parametrize(
    "config", [tiers("auto"), capability(), composite(), escalation(), tiers("plan_execute")]
)
async def test_every_router_with_two_tiers_falls_back(config):
    rig = Rig(config, answer=lambda seen: NOT_FOUND if seen.model == EFFICIENT else "ok")
    assert await rig.route("Edit") == (CAPABLE, "fallback")


async def test_an_overflow_inside_a_200_goes_to_the_roomier_tier():
    too_long = inside_a_200("invalid_request_error", "prompt is too long")
    rig = refusing(too_long, tiers(efficient_target=SMALL), SMALL)
    assert await rig.route() == (CAPABLE, "context_window")


@pytest.mark.parametrize("lasting", [error(402), error(429, headers={"retry-after": "3600"})])
async def test_a_tier_does_not_rest_while_one_of_its_backends_may_recover(lasting):
    both = table(
        "[[models]]", id=EFFICIENT, upstream_model=dict.fromkeys(["anthropic", "judge"], EFFICIENT)
    )
    rig = Rig(ADAPTIVE + both, answer=error(529), judge=lasting)
    await rig.ask()
    rig.answer = "ok"
    assert (await rig.route())[0] == EFFICIENT


async def test_the_other_tiers_error_inside_a_200_does_not_replace_the_first():
    second = inside_a_200("overloaded_error")
    rig = Rig(ADAPTIVE, answer=lambda seen: NOT_FOUND if seen.model == EFFICIENT else second)
    assert (await rig.ask()).body == NOT_FOUND.script


async def test_escalation_does_not_call_a_weak_tier_that_rests():
    rig = refusing(NOT_FOUND, escalation())
    assert (await rig.sources("", ""), tried(rig)) == ("fallback fallback", "eCC")


async def test_an_image_that_both_tiers_refuse_moves_no_later_turn():
    bad = IMAGE | {"source": IMAGE["source"] | {"data": "BAD"}}
    too_large = error(400, "messages.2.content.0.image.source.base64: image exceeds 5 MB maximum")
    rig = Rig(tiers("adaptive"), answer=lambda seen: too_large if b'"BAD"' in seen.body else "ok")
    assert (await rig.ask([user(IMAGE), assistant("Seen."), user(bad)])).status == 400
    await rig.ask([user(IMAGE), assistant("Seen."), user("On.")])
    assert tried(rig) == "eCe"


async def test_a_refusal_of_media_is_forgotten_once_the_history_has_none():
    rig = refusing(error(400, "This model does not support image input"))
    await rig.ask([user(IMAGE)])
    rig.answer = "ok"
    await rig.ask([user("A summary.")])
    await rig.ask([user("A summary."), assistant("Yes."), user(IMAGE)])
    assert tried(rig) == "eCee"


@pytest.mark.parametrize(("kind", "last"), [("compaction", 200), ("auxiliary", 529)])
async def test_of_side_requests_only_a_compaction_moves_at_its_third_failure(kind, last):
    rig = refusing(error(529))
    assert [(await rig.ask(request_class=kind)).status for _ in range(3)] == [529, 529, last]


async def test_a_429_within_a_subscriptions_limits_is_one_that_may_pass():
    unified = {"status": "allowed", "representative-claim": "five_hour"}
    said = {f"anthropic-ratelimit-unified-{name}": value for name, value in unified.items()}
    rig = refusing(error(429, headers=said))
    assert [(await rig.ask()).status for _ in range(3)] == [429, 429, 200]


async def test_a_client_that_leaves_before_the_first_block_is_charged_for_the_prompt(
    autojump_clock,
):
    start, *rest = frames(message("ok", EFFICIENT, {"input_tokens": 100_000, "output_tokens": 1}))
    config = upstream("http://up") + tiers("adaptive")
    shunt, _ = gateway_with(config, playing(lambda seen: sse_answer([start, 4, *rest])))
    async with shunt.open("POST", "/v1/messages", request(), headers()):
        await trio.sleep(2)
    assert (await shunt.get("/status")).json()["spend"] == pytest.approx(0.3, abs=0.001)


def openrouter_flag(flagged_input="…"):
    metadata = {"reasons": ["harassment"], "flagged_input": flagged_input, "provider_name": "X"}
    said = {"code": 403, "message": f"{EFFICIENT} requires moderation.", "metadata": metadata}
    return json_answer({"error": said}, 403)


@pytest.mark.parametrize(
    "play",
    [
        openrouter_flag(),
        error(403, "Content violates usage guidelines. Failed check: SAFETY_CHECK_TYPE_BIO"),
        error(403, "Request blocked: prompt injection patterns detected"),
        Answer(b"<!DOCTYPE html><title>Attention Required!</title>", 403),
    ],
)
async def test_a_flagged_prompt_moves_its_own_turn_and_no_other(play):
    rig = refusing(play, TWO_CREDENTIALS)
    assert (await rig.route(), tried(rig)) == ((CAPABLE, "fallback"), "eC")
    rig.answer = "ok"
    assert (await rig.route(session="another"))[0] == (await rig.route())[0] == EFFICIENT


@pytest.mark.parametrize("quoted", ["insufficient balance", "data retention", "prompt too long"])
async def test_words_that_an_error_only_quotes_from_the_model_decide_nothing(quoted):
    said = {"message": "Failed to call a function.", "failed_generation": quoted}
    rig = refusing(json_answer({"error": said}, 400), TWO_CREDENTIALS)
    received = await rig.ask()
    assert (received.status, tried(rig)) == (400, "e")
    assert "Failed to call a function." in received.json()["error"]["message"]


@pytest.mark.parametrize(
    "words", ["Usage limit reached for 5 hour.", "Rate limit exceeded: free-models-per-day"]
)
async def test_a_quota_that_names_no_time_moves_every_session_at_once(words):
    rig = refusing(error(429, words))
    assert (await rig.route(), tried(rig)) == ((CAPABLE, "fallback"), "eC")
    assert (await rig.route(session="another"), tried(rig)) == ((CAPABLE, "fallback"), "C")


async def test_a_tier_whose_own_key_is_refused_is_stood_in_for_until_a_reload():
    rig = Rig(TWO_CREDENTIALS, judge=error(401))
    assert await rig.sources(FAILING, FAILING) == "fallback fallback"
    rig.judge = "ok"
    rig.reload(TWO_CREDENTIALS)
    assert ((await rig.route(FAILING))[0], tried(rig)) == (CAPABLE, "CeeC")


async def test_a_refusal_of_the_callers_own_credential_reaches_the_client():
    rig = refusing(error(401), TWO_CREDENTIALS)
    assert ([(await rig.ask()).status for _ in range(4)], tried(rig)) == ([401] * 4, "eeee")


async def test_an_answer_that_breaks_off_is_never_paid_for_twice_in_one_turn():
    broken = Answer([b'{"content": [', CUT], 200, {"content-type": "application/json"})
    rig = refusing(broken)
    turns = [((await rig.ask(body={"stream": False})).status, tried(rig)) for _ in range(4)]
    assert turns == [(502, "e"), (502, "e"), (200, "C"), (502, "e")]
