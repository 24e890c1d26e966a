"""A failure moves only the turns that it is known to concern, and keeps moving those."""

import time

import pytest
import trio

from tests.attempts.test_other_tier import ADAPTIVE, NOT_FOUND, TWO_CREDENTIALS, refusing, tried
from tests.cost.logins import FABLE, signed_in, unified
from tests.routing.rig import FAILING, Rig, escalation
from tests.support.anthropic_streams import error
from tests.support.configs import CAPABLE, EFFICIENT, OPUS, SONNET, TODAYS, table, tiers

FAST_OPUS = "claude-opus-5-5"
LONG_WAIT = error(429, headers={"retry-after": "1800"})


def without_credits(text="No."):
    said = unified(status="rejected", representative_claim="overage", reset=int(time.time()) + 9000)
    return error(429, text, headers=said)


@pytest.mark.parametrize(
    "play",
    [
        error(401, "Model is not supported"),
        error(402, "This request requires more credits, or fewer max_tokens."),
        error(403, "This model is not available in your region."),
        without_credits(),
    ],
)
async def test_a_refusal_of_another_model_on_a_tiers_key_moves_no_turn(play):
    rig = Rig(TWO_CREDENTIALS + table("[[routes]]", model=FABLE, provider="judge"), judge=play)
    assert (await rig.ask(session="another", body={"model": FABLE})).status == play.status
    rig.judge = "ok"
    assert (await rig.route(FAILING))[0] == CAPABLE


async def test_a_model_that_needs_credits_sends_no_other_from_a_subscription_to_a_key():
    chain = table("[[models]]", id=OPUS, upstream_model={"anthropic": OPUS, "judge": OPUS})
    rig = refusing(without_credits(), chain, FABLE)
    await signed_in(rig, model=FABLE)
    assert (await signed_in(rig, model=OPUS)).headers["x-gateway-upstream"] == "anthropic"


async def test_a_session_keeps_its_tier_when_the_credit_that_both_tiers_use_is_back():
    rig = Rig(ADAPTIVE, answer=error(402))
    await rig.ask()
    rig.answer = "ok"
    assert ((await rig.route())[0], tried(rig)) == (EFFICIENT, "ee")


@pytest.mark.parametrize("play", [LONG_WAIT, without_credits()])
async def test_a_limit_on_fast_mode_reaches_the_client_and_moves_no_turn(play):
    config = tiers("adaptive", capable_target=FAST_OPUS, efficient_target=SONNET)
    rig = Rig(config, strict=False, answer=lambda seen: play if b'"fast"' in seen.body else "ok")
    assert (await rig.ask(FAILING, body={"speed": "fast"})).body == play.script
    assert (await rig.route(FAILING))[0] == FAST_OPUS


async def test_a_limit_on_a_model_that_has_no_fast_mode_is_the_models_own():
    rig = refusing(LONG_WAIT, tiers("adaptive", **TODAYS), SONNET)
    assert await rig.route(body={"speed": "fast"}) == (OPUS, "fallback")


@pytest.mark.parametrize("words", ["Extra usage is", "Usage credits are"])
async def test_a_long_context_that_needs_credits_moves_no_other_conversation(words):
    play = without_credits(f"{words} required for long context requests.")
    rig = refusing(play, TWO_CREDENTIALS)
    assert (await rig.ask()).body == play.script
    rig.answer = "ok"
    assert (await rig.route(session="another"))[0] == EFFICIENT


@pytest.mark.parametrize("token", ["token", "access token"])
async def test_a_403_for_a_revoked_login_reaches_the_client_which_renews_it(token):
    play = error(403, f"OAuth {token} has been revoked.")
    rig = refusing(play, tiers("auto") + table("[[routes]]", model=CAPABLE, provider="judge"))
    received = [await signed_in(rig) for _ in range(2)]
    assert [(each.status, each.body) for each in received] == [(403, play.script)] * 2
    assert tried(rig) == "ee"


async def test_a_request_timeout_is_an_error_that_may_pass():
    rig = refusing(error(408))
    assert [(await rig.ask()).status for _ in range(3)] == [408, 408, 200]


@pytest.mark.parametrize("first", ["side request", "reload"])
async def test_a_limit_that_was_met_before_moves_turns_once_a_turn_meets_it(first, autojump_clock):
    rig = refusing(LONG_WAIT)
    if first == "reload":
        await rig.route()
        rig.reload(ADAPTIVE)
    else:
        await rig.route(request_class="auxiliary")
    await trio.sleep(9.5)
    rig.answer = lambda seen: (
        error(429, headers={"retry-after": "1790"}) if seen.model == EFFICIENT else "ok"
    )
    assert (await rig.sources("", ""), tried(rig)[2:]) == ("fallback fallback", "eCC")


async def test_a_background_job_that_meets_a_limit_again_does_not_bring_turns_back():
    rig = refusing(LONG_WAIT)
    await rig.route()
    await rig.ask(request_class="auxiliary", body={"model": EFFICIENT})
    assert (await rig.route(), tried(rig)) == ((CAPABLE, "fallback"), "eCeC")


async def test_a_tier_that_has_refused_a_held_turn_is_not_asked_again():
    rig = Rig(escalation())
    rig.answer = lambda seen: error(404, f"model: {seen.model}")
    assert ((await rig.ask()).body, tried(rig)) == (NOT_FOUND.script, "eC")
