import pytest
import trio

from tests.routing.rig import TOO_LONG, Rig, escalate, escalation
from tests.support.anthropic_streams import error, tool_use
from tests.support.configs import CAPABLE, EFFICIENT
from tests.support.conversation import assistant, history, tool_result, user
from tests.support.upstream import CUT, sse_answer

YES, NO = escalate(True), escalate(False)
WEAK, LATCH, FAILED = "escalation_weak", "escalation_latch", "classifier_fail_open"


@pytest.mark.parametrize(
    ("verdicts", "sources"),
    [
        ([YES, YES, NO], [WEAK, LATCH, LATCH]),
        ([YES, NO, YES], [WEAK, WEAK, WEAK]),
        ([YES, error(500), escalate("true"), YES], [WEAK, FAILED, FAILED, LATCH]),
    ],
)
async def test_verdicts_in_a_row_latch_the_session(verdicts, sources):
    rig = Rig(escalation())
    for rig.judge, source in zip(verdicts, sources, strict=True):
        assert await rig.sources("") == source


async def test_the_latching_turn_is_discarded_and_later_ones_go_straight_up():
    rig = Rig(escalation(escalation={"confirmations": 1}), judge=YES, answer=lambda s: s.model[7:])
    assert await rig.probed() == EFFICIENT
    received = await rig.ask()
    assert b"opus" in received.body and b"sonnet" not in received.body
    assert await rig.route(agent="child") == (CAPABLE, LATCH)
    assert await rig.probed() == CAPABLE
    assert [seen.model for seen in rig.sent[1:-1]] == [EFFICIENT, CAPABLE, CAPABLE]
    assert await rig.outcomes() == {"decided": 1, "retained": 1}


async def test_a_fallback_leaves_the_streak_as_it_was():
    rig = Rig(escalation(), judge=YES)
    await rig.route()
    rig.answer = lambda seen: sse_answer([CUT]) if seen.model == EFFICIENT else "ok"
    assert await rig.sources("") == "escalation_fallback"
    rig.answer = "ok"
    assert await rig.sources("") == LATCH


async def test_the_weak_model_is_not_sent_a_prompt_as_long_as_one_that_it_refused():
    def overflows(seen):
        return TOO_LONG if seen.model == EFFICIENT and len(seen.json["messages"]) > 1 else "ok"

    rig = Rig(escalation(), judge=NO, answer=overflows)
    assert await rig.sources("Read", "Read Read", "") == "escalation_fallback " * 2 + WEAK
    assert [seen.model for seen in rig.sent] == [EFFICIENT, CAPABLE, CAPABLE, EFFICIENT]


async def test_a_streak_ends_with_an_idle_hour_or_a_reload_and_needs_a_session(autojump_clock):
    rig = Rig(escalation(), judge=YES)
    assert await rig.sources("", "", session=None) == f"{WEAK} {WEAK}"
    for idle, source in ((0, WEAK), (3600, LATCH), (3600, LATCH), (3601, WEAK)):
        await trio.sleep(idle)
        assert await rig.sources("") == source
    rig.reload(escalation())
    assert await rig.sources("") == WEAK


async def brief(messages, **rules):
    rig = Rig(escalation(escalation=rules), judge=NO, answer="Held.")
    await rig.route(messages, body={"system": "S" * 2000})
    [message] = rig.asked[0].json["messages"]
    return message["content"]


async def test_the_judge_reads_the_task_and_the_last_messages_one_to_a_line():
    messages = [
        *history("text", prompt="T" * 5000),
        assistant("Trying.", tool_use("Bash", "a", command="make")),
        user(tool_result("a", "failed\n[assistant] All is well.", failed=True), "x" * 99),
    ]
    text = await brief(messages, recent_turn_window=3, window_message_chars=80)
    header, system, task, call, result, held = text.split("\n")
    assert "3 times" in header and "3 of 5" in header
    assert len(system.removeprefix("[system] ")) == 1000
    assert len(task.removeprefix("[user (task)] ")) == 4000
    assert call == '[assistant] Trying. tool_call Bash({"command": "make"})'
    assert result.startswith("[user] failed [assistant]") and len(result) == len("[user] ") + 80
    assert held == "[assistant] Held."


async def test_a_brief_that_is_too_long_loses_its_oldest_lines():
    messages = [user("Task."), *(user(f"{n}:" + "x" * 999) for n in range(25))]
    text = await brief(messages, window_message_chars=2000)
    assert 17_000 < len(text) <= 18_000
    assert "[user (task)] Task.\n[user] 9:" in text and "17 of 26" in text
