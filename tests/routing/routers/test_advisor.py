import json

import pytest
import trio

from tests.routing.rig import Rig, advisor, after
from tests.support.anthropic_streams import error, frames, message, thinking, tool_use
from tests.support.configs import EFFICIENT, JUDGE, OPUS, router, table
from tests.support.conversation import headers, history, request
from tests.support.upstream import HANG, sse_answer

CALL = ["Looking.", tool_use("Read")]
PASS, APPROVE, REDO = "advisor_pass", "advisor_approve", "advisor_redo"
SPENT, FAILED = "advisor_exhausted", "advisor_fail_open"
PATTERN = {"gate_trigger": "pattern", "gate_trigger_pattern": "Look.ng"}


@pytest.mark.parametrize(
    ("keys", "messages", "answer", "source"),
    [
        ({}, "", "Done.", APPROVE),
        ({}, "", CALL, PASS),
        ({}, "", sse_answer(frames(message() | {"stop_reason": "tool_use"})), PASS),
        ({"gate_min_tool_results": 2}, "Read", "Done.", PASS),
        ({"gate_min_tool_results": 2}, "Read+Read", "Done.", APPROVE),
        (PATTERN, "", ["First.", *CALL], APPROVE),
        (PATTERN, "", [thinking("Looking."), "Done."], PASS),
        ({"gate_stall_turns": 2}, "Read", CALL, PASS),
        ({"gate_stall_turns": 2}, "Read Read", CALL, APPROVE),
    ],
)
async def test_a_turn_is_reviewed_when_a_trigger_fires(keys, messages, answer, source):
    rig = Rig(advisor(**keys), judge="APPROVE", answer=answer)
    assert await rig.route(messages) == (EFFICIENT, source)


async def test_a_checkpoint_fires_once_a_conversation_and_the_trigger_does_not_use_it_up():
    rig = Rig(advisor(gate_stall_turns=1, max_reviews=9), judge="APPROVE")
    assert await rig.sources("Read") == APPROVE
    rig.answer = CALL
    assert await rig.sources("Read", "Read", history("Read", "Other.")) == (
        f"{APPROVE} {PASS} {APPROVE}"
    )


async def test_reviews_are_counted_for_a_session_with_its_children():
    rig = Rig(advisor(max_reviews=2), judge="APPROVE")
    assert await rig.sources("", agent="child") == APPROVE
    assert await rig.sources("", "") == f"{APPROVE} {SPENT}"
    assert await rig.sources("", "", "", session=None) == f"{APPROVE} {APPROVE} {APPROVE}"


async def test_a_failed_review_is_given_back_but_the_third_is_the_last():
    rig = Rig(advisor(), judge=error(500))
    assert await rig.sources(*[""] * 4) == f"{FAILED} {FAILED} {FAILED} {SPENT}"


async def test_a_review_that_the_client_walked_out_of_is_given_back(autojump_clock):
    rig = Rig(advisor(), judge=after(HANG, ""))
    async with rig.open("POST", "/v1/messages", request(), headers()):
        await trio.sleep(1)
    rig.judge = "APPROVE"
    assert await rig.sources("") == APPROVE


async def test_without_fail_open_a_failed_review_is_a_502():
    received = await Rig(advisor(fail_open=False), judge="Hmm.").ask()
    assert (received.status, received.route[1]) == (502, "gated_error")


async def test_concurrent_turns_share_the_last_review(autojump_clock):
    rig = Rig(advisor(), judge=after(1, "APPROVE"), answer=after(1, "Done."))
    assert await rig.at_once(5) == {APPROVE: 1, PASS: 4}


@pytest.mark.parametrize(
    ("reply", "source"),
    [
        *((r, APPROVE) for r in ("approve.", ' \n**"APPROVE"**', "## Final Verdict: _Approve_")),
        *((r, REDO) for r in ("redo", "> verdict: `REDO` it", "[(REDO)]")),
        *((r, FAILED) for r in ("APPROVED", "I APPROVE", "REDOING", "Verdict REDO", "- REDO")),
    ],
)
async def test_the_verdict_is_the_first_word(reply, source):
    assert await Rig(advisor(), judge=reply).sources("") == source


@pytest.mark.parametrize(
    ("answer", "said", "reply", "plan"),
    [
        ([thinking("Hm."), "Done."], "Done.", "**REDO**: -\n Run the tests.", "Run the tests."),
        (thinking("Hm."), "Hm.", "REDO:", "REDO:"),
        ([], "[no text]", "redo it", "it"),
    ],
)
async def test_a_redo_runs_the_executor_again_with_the_plan(answer, said, reply, plan):
    rig = Rig(advisor(max_reviews=5, redo_feedback_prefix="Not yet. "), judge=reply)
    rig.answer = lambda seen: answer if len(rig.sent) == 1 else "Second."
    received = await rig.ask()
    assert received.route[1] == REDO and b"Second." in received.body and len(rig.asked) == 1
    first, second = (seen.json["messages"] for seen in rig.sent)
    assert second == [
        *first,
        {"role": "assistant", "content": said},
        {"role": "user", "content": f"Not yet. {plan}"},
    ]


@pytest.mark.parametrize(
    ("keys", "more"), [({}, {}), ({"advisor_temperature": 0.0}, {"temperature": 0})]
)
async def test_the_advisor_reads_compact_json_and_the_whole_answer(keys, more):
    rig = Rig(advisor(reviewer_system_prompt="Review.", **keys), answer=thinking("Hm."))
    await rig.route("Read")
    sent = dict(rig.asked[0].json)
    [only] = sent.pop("messages")
    assert sent == {"model": JUDGE, "system": "Review.", "max_tokens": 2048} | more
    _, transcript, *_, answer, _ = only["content"].split("\n")
    body = request("Read")
    expected = {"system": body["system"], "messages": body["messages"]}
    assert transcript == json.dumps(expected, separators=(",", ":"))
    assert answer == "[thinking only] Hm."


async def test_a_long_transcript_keeps_a_quarter_from_its_start_and_the_rest_from_its_end():
    rig = Rig(advisor(transcript_max_chars=400), answer="A" * 999)
    await rig.route("Read Read")
    content = rig.asked[0].json["messages"][0]["content"]
    _, head, _, tail, *_ = content.split("\n")
    assert (len(head), len(tail)) == (100, 300) and "A" * 999 in content


@pytest.mark.parametrize("id", ["reviewer", OPUS])
async def test_a_temperature_is_not_sent_to_an_advisor_that_refuses_it(id):
    config = router("advisor", executor_target=EFFICIENT, advisor_target=id, advisor_temperature=0)
    config += table("[[routes]]", model=id, provider="judge", upstream_model=OPUS)
    assert await Rig(config, judge="APPROVE").sources("") == "advisor_approve"
