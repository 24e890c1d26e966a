"""Whose money a call is."""

import pytest

from tests.routing.rig import EASY, Rig, capability
from tests.support.anthropic_streams import error, frame, frames, limit_headers, message
from tests.support.configs import CAPABLE, EFFICIENT, table, tiers, upstream
from tests.support.upstream import sse_answer

POOL = upstream("http://pool", "pool", auth={"mode": "api_key"}) + "".join(
    table("[[upstreams.auth.accounts]]", name=name, key=name) for name in "ab"
)


def billed(rig):
    """The bills of each turn from now on, less the baseline's."""
    bills, enter = [], rig.gateway.enter

    def entering(row):
        bills.extend(bill for bill in row.bills if bill.purpose != "baseline")
        enter(row)

    rig.gateway.enter = entering
    return bills


def key_of(seen):
    return seen.headers["authorization"].removeprefix("Bearer ")


async def test_an_attempt_that_is_discarded_is_billed_to_its_own_key():
    limited = frame("error", error={"type": "rate_limit_error", "message": "Slow down."})
    plays = iter([sse_answer([frames(message("ok"))[0], limited]), "ok"])
    config = POOL + table("[[routes]]", model=CAPABLE, provider="pool")
    rig = Rig(config, strict=False, answer=lambda seen: next(plays))
    bills = billed(rig)
    await rig.ask(body={"model": CAPABLE})
    first, second = map(key_of, rig.sent)
    assert [(b.purpose, b.account) for b in bills] == [("discarded", first), ("answer", second)]


async def test_a_judges_call_is_billed_to_its_own_key():
    plays = iter([EASY, error(429, "Slow down."), "ok"])
    config = POOL + table("[[routes]]", model=EFFICIENT, provider="pool")
    config += capability(classifier_target=EFFICIENT)
    rig = Rig(config, strict=False, answer=lambda seen: next(plays))
    bills = billed(rig)
    await rig.ask()
    first, _, last = map(key_of, rig.sent)
    assert first != last
    assert [(b.purpose, b.account) for b in bills] == [("judge", first), ("answer", last)]


@pytest.mark.parametrize(
    ("said", "is_paid"),
    [
        ({"status": "rejected", "overage-status": "allowed"}, True),
        ({"status": "rejected", "overage-status": "allowed_warning"}, True),
        ({"overage-in-use": "true"}, True),
        ({"status": "allowed", "overage-status": "allowed"}, False),
        ({"status": "rejected", "overage-status": "rejected"}, False),
    ],
)
async def test_a_subscribers_overage_is_paid_for(said, is_paid):
    rig = Rig(tiers("adaptive"))
    rig.api.headers = limit_headers(h5=(1.2, 3000))
    rig.api.headers |= {f"anthropic-ratelimit-unified-{name}": v for name, v in said.items()}
    for _ in range(2):
        await rig.subscriber()
    status, total = await rig.status(), rig.billing.total
    expected = (total, 0) if is_paid else (0, total)
    assert (status["paid"], status["subscription"]) == pytest.approx(expected)
    assert "5h 120%" in (line := await rig.line()) and ("$" in line) == is_paid
