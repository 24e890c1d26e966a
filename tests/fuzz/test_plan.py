"""Odd login files, answers of the issuer, and addresses that the user pastes."""

import json
import time
from urllib.parse import parse_qs, urlsplit

import pytest

from shunt_trio.net import Network
from shunt_trio.net.client import HttpClient
from shunt_trio.upstream.plan.files import LoginFile
from shunt_trio.upstream.plan.issuer import Issuer, IssuerError
from shunt_trio.upstream.plan.sign_in import SignIn
from tests.fuzz.damage import damaged, garbled, odd_headers, odd_json, rounds
from tests.support.chatgpt import ISSUER, SECRET, ChatGPT, folder_in, plan_config
from tests.support.conversation import headers, request
from tests.support.gateway import gateway_with
from tests.support.openai_streams import responses_stream
from tests.support.upstream import Answer, Upstream, sse_answer

HOST = "urn:uuid:00000000-0000-4000-8000-000000000000"
GRANT = {
    "access_token": f"access-{SECRET}",
    "refresh_token": f"refresh-{SECRET}",
    "expires_in": 3600,
    "earliest_refresh_at": "2026-01-01T00:00:00Z",
    "scope": "openid",
}


def good_login(expires_at):
    login = {"format": 1, "issuer": ISSUER, "client_id": "app", "subject": "ada", "email": "a@b"}
    tokens = {name: GRANT[name] for name in ("access_token", "refresh_token")}
    return login | tokens | {"expires_at": expires_at, "earliest_refresh_at": 0}


@pytest.fixture
def file(tmp_path):
    folder_in(tmp_path).mkdir(parents=True)
    return LoginFile(folder_in(tmp_path), "default")


async def status_of_a_turn(home, token_answer):
    async def openai(seen):
        if seen.url.host == urlsplit(ISSUER).hostname:
            return token_answer
        return sse_answer(responses_stream([{"type": "text", "text": "ok"}]))

    config = plan_config() + '[server]\ndefault_provider = "chatgpt"'
    shunt, _ = gateway_with(config, openai, HOME=str(home))
    async with shunt.gateway.sender.tokens.refreshing():
        received = await shunt.turn(request(model="plan"), headers())
    shown = await shunt.get("/status")
    assert shown.status == 200
    for text in (received.body.decode(), shown.body.decode()):
        assert SECRET not in text and "a fault in the gateway" not in text
    return received.status


async def test_any_login_file_serves_a_turn_or_asks_for_a_new_login(tmp_path, file):
    statuses = set()
    for dice in rounds(100):
        login = good_login(dice.choice([0, time.time() + 3600]))
        file.path.write_bytes(odd_json(login, dice))
        file.path.with_suffix(".draft").write_bytes(odd_json(login, dice) * dice.randrange(2))
        statuses.add(await status_of_a_turn(tmp_path, Answer(json.dumps(GRANT).encode())))
    assert statuses == {200, 401}


async def test_any_answer_to_a_refresh_leaves_a_file_that_can_be_read(tmp_path, file):
    statuses = set()
    for dice in rounds(100):
        file.path.write_text(json.dumps(good_login(expires_at=0)))
        status = dice.choice([200, 200, 200, 400, 429])
        refusals = [{"error": "invalid_grant"}, {"error": {"code": "token_expired"}}]
        refusal = dice.choice(refusals) | {"error_description": SECRET}
        grant = GRANT | dice.choice([{}, {"earliest_refresh_at": 1}])
        wait = {k: v.encode() for k, v in odd_headers({"retry-after": "1"}, dice, 0.8).items()}
        answer = Answer(odd_json(grant if status == 200 else refusal, dice), status, wait)
        statuses.add(await status_of_a_turn(tmp_path, answer))
        assert file.read().refresh_token or status == 400
    assert statuses == {200, 401, 503}


def attempt_at(handler):
    http = HttpClient(lambda network: Upstream(handler))
    return SignIn(Issuer(ISSUER, http, Network()), "http://127.0.0.1:1/auth/callback", HOST, None)


async def test_a_pasted_address_counts_only_with_its_state_and_then_signs_in_or_says_why():
    outcomes = set()
    for dice in rounds(200):
        attempt = attempt_at(chatgpt := ChatGPT())
        address = chatgpt.consent(attempt.url).encode() + dice.choice([b"", b"&error=denied"])
        for _ in range(dice.randrange(3)):
            address = garbled(address, dice)
        if callback := attempt.callback_in(address.decode("latin-1")):
            assert [callback["state"]] == parse_qs(urlsplit(attempt.url).query)["state"]
            outcomes.add(await outcome_of(attempt, callback))
        else:
            outcomes.add("ignored")
    assert outcomes == {"ignored", "refused", "signed in"}


async def test_any_grant_id_token_or_keys_sign_in_or_say_why():
    async def odd_issuer(seen):
        answer = await chatgpt(seen)
        return Answer(odd_json(json.loads(answer.script), dice))

    outcomes = set()
    for dice in rounds(200):
        chatgpt, attempt = ChatGPT(), attempt_at(odd_issuer)
        claims = damaged({"sub": "ada", "email": "a@b", "exp": time.time() + 60}, dice, 0.1)
        chatgpt.claims = claims if isinstance(claims, dict) else {}
        outcomes.add(await outcome_of(attempt, attempt.callback_in(chatgpt.consent(attempt.url))))
    assert outcomes == {"refused", "signed in"}


async def outcome_of(attempt, callback):
    try:
        login = await attempt.finish(callback)
    except IssuerError as error:
        assert SECRET not in str(error) and str(error).isprintable()
        return "refused"
    assert login.access_token and login.refresh_token
    return "signed in"
