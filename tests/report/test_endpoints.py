"""`/statusline`, `/status` and `/ui`, as an HTTP client sees them."""

import codecs
import json

import pytest

from tests.support import configs
from tests.support.anthropic_api import Anthropic, in_order
from tests.support.anthropic_streams import error, frames, message
from tests.support.configs import CAPABLE, EFFICIENT
from tests.support.conversation import headers, request
from tests.support.inprocess import InProcess
from tests.support.upstream import CUT, Upstream, sse_answer

USAGE = {"input_tokens": 100_000, "output_tokens": 0}
EVENTS = frames(message(usage=USAGE))
ANSWER = sse_answer(EVENTS)
INPUT = b'{"session_id": "session-1", "model": {"id": "claude-auto"}}'
AUTO = configs.tiers("adaptive")
TROUBLE = "Bash! Bash!"


def gateway(*plays, config=AUTO, environ=None):
    upstream = Upstream(Anthropic(in_order(*plays or [ANSWER])))
    return InProcess(configs.upstream("http://mock") + config, upstream, environ)


async def line(shunt, body=INPUT):
    answer = await shunt.request("POST", "/statusline", body)
    assert answer.headers["content-type"] == "text/plain; charset=utf-8"
    [text] = answer.body.decode().splitlines()
    return text


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([], "shunt · no turns yet"),
        ([request()], "Sonnet 4.6 ↓ routine · $0.30 · est. 40% saved, 0% on Opus"),
        ([request(TROUBLE)], "Opus 4.8 ↑ tools failing · $0.50 · 100% on Opus"),
        ([request(model=CAPABLE)], "Opus 4.8 · $0.50"),
        ([request(model="mystery")], "mystery · $0.00 and 1 unpriced turn"),
        (
            [request(), request(model="mystery")],
            "mystery · no longer routed (/model claude-auto goes back) · $0.30 and"
            " 1 unpriced turn · 0% on Opus",
        ),
        ([request(model="a\x1b[31m\n\x9b\u202eb")], "a[31mb · $0.00 and 1 unpriced turn"),
    ],
)
async def test_the_status_line_says_who_answered_why_and_at_what_cost(turns, expected):
    shunt = gateway()
    for turn in turns:
        await shunt.turn(turn, headers())
    assert await line(shunt) == expected


@pytest.mark.parametrize(
    ("capable", "efficient", "ending"),
    [
        (EFFICIENT, CAPABLE, "$0.50 · est. 67% more than Sonnet alone, 0% on Sonnet"),
        ("mystery", EFFICIENT, "$0.30 · 0% on mystery"),
    ],
)
async def test_a_negative_or_unknown_saving_is_shown_as_it_is(capable, efficient, ending):
    shunt = gateway(config=configs.tiers(capable_target=capable, efficient_target=efficient))
    await shunt.turn(request(), headers())
    assert (await line(shunt)).endswith(ending)


@pytest.mark.parametrize("hints", [{"agent": "a1"}, {"request_class": "auxiliary"}])
async def test_sub_agents_and_side_requests_add_to_the_cost_but_do_not_take_the_line(hints):
    shunt = gateway()
    await shunt.turn(request(TROUBLE), headers())
    await shunt.turn(request(model=EFFICIENT), headers(**hints))
    assert (await line(shunt)).startswith("Opus 4.8 ↑ tools failing · $0.80")


@pytest.mark.parametrize(
    ("play", "flag"),
    [(error(529), "failed: overloaded"), (sse_answer([*EVENTS[:2], CUT]), "stream failed")],
)
async def test_a_failed_turn_is_flagged_until_the_next(autojump_clock, play, flag):
    shunt = gateway(play, ANSWER)
    await shunt.turn(request(), headers())
    assert flag in await line(shunt)
    await shunt.turn(request(), headers())
    assert flag not in await line(shunt)


async def test_the_line_names_the_backend_and_not_its_alias():
    alias = configs.table("[[routes]]", model="big", provider="anthropic", upstream_model=CAPABLE)
    shunt = gateway(config=alias)
    await shunt.turn(request(model="big"), headers())
    assert await line(shunt) == "Opus 4.8 · $0.50"


async def test_a_refused_config_is_flagged(launch):
    shunt = await launch(AUTO)
    shunt.config_path.write_text("[")
    await shunt.logged("config refused")
    answer = await shunt.http.post("/statusline", content=INPUT)
    assert answer.text == "shunt · no turns yet · config refused (see shunt status)\n"


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (codecs.BOM_UTF8 + INPUT + b"\r\n", 200, "40% saved"),
        (b'{"session_id": "session-1", "cwd": "\\ud83d"}', 200, "40% saved"),
        (b'{"session_id": "another"}', 200, "no turns yet"),
        (b'{"session_id": ""}', 200, "no turns yet"),
        *[
            (body, 400, "session_id")
            for body in (b"", b"[]", b"{}", b"\xff", b'{"session_id": 1}', b'{"a":' + b"[" * 60_000)
        ],
        (INPUT + b" " * 65536, 413, "larger than 65536 bytes"),
    ],
    ids=lambda value: repr(value)[:30],
)
async def test_any_input_gets_one_line_of_text(body, status, words):
    shunt = gateway()
    await shunt.turn(request(), headers())
    assert (await shunt.request("POST", "/statusline", body)).status == status
    assert words in await line(shunt, body)


@pytest.mark.parametrize(
    ("method", "path", "without"),
    [("POST", "/statusline", 401), ("GET", "/status", 401), ("GET", "/ui", 200)],
)
async def test_all_but_the_empty_page_needs_the_token(method, path, without):
    shunt = gateway(config="[server.auth]\n", environ={"SHUNT_CLIENT_TOKENS": "me:sesame"})
    assert (await shunt.request(method, path, INPUT)).status == without
    assert (await shunt.request(method, path, INPUT, {"x-shunt-token": "sesame"})).status == 200


async def test_the_page_may_load_nothing_run_only_its_own_code_and_not_be_framed():
    page = await gateway().get("/ui")
    assert page.headers["content-security-policy"] == "frame-ancestors 'none'"
    assert b"default-src 'none'; script-src 'sha256-" in page.body
    assert b"unsafe-" not in page.body


async def test_status_gives_a_poller_each_turn_once_and_the_newest_session_first():
    shunt = gateway()
    for session in "aba":
        await shunt.turn(request(), headers(session))
    for since, expected in [(0, [[1, 3], [2]]), (2, [[3], []]), (3, [[], []])]:
        sessions = (await shunt.get(f"/status?since={since}")).json()["sessions"]
        assert [[turn["n"] for turn in each["timeline"]] for each in sessions] == expected
        assert [each["turns"] for each in sessions] == [2, 1]
    assert (await shunt.get("/status?since=soon")).status == 400


async def test_status_can_be_asked_for_the_newest_sessions_only():
    shunt = gateway()
    for session in "abb":
        await shunt.turn(request(), headers(session))
    status = (await shunt.get("/status?sessions=1")).json()
    assert (status["turns"], [each["turns"] for each in status["sessions"]]) == (3, [2])
    assert (await shunt.get("/status?sessions=few")).status == 400


async def test_status_says_how_many_days_its_totals_have_grown_to(suspend):
    shunt = gateway()
    suspend(3.5 * 86_400)
    assert (await shunt.get("/status")).json()["days_counted"] == 32 + 3


async def test_status_holds_no_prompt_credential_or_session_id():
    shunt = gateway()
    await shunt.turn(request("Read"), headers(agent="agent-1"))
    status = (await shunt.get("/status")).json()
    assert status["turns"] == 1
    for secret in ("Fix the build", "dummy-key", "session-1", "agent-1"):
        assert secret not in json.dumps(status)
