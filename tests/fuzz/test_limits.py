"""Odd rate-limit headers."""

import math
import time

from shunt_trio.cost.allowances import of_key, of_subscription
from tests.fuzz.checks import assert_it_still_reports
from tests.fuzz.damage import odd_headers, rounds
from tests.support import configs
from tests.support.anthropic_streams import error, limit_headers, reply
from tests.support.conversation import headers, login, request
from tests.support.gateway import gateway_with, playing


def good_headers():
    anthropic = {"limit": "100", "remaining": "5", "reset": time.strftime("%FT%TZ", time.gmtime())}
    openai = anthropic | {"reset": "6m0s"}
    unified = {"status": "rejected", "reset": str(round(time.time()) + 90)}
    return {
        **limit_headers(h5=(0.5, 3600), d7=(0.5, 86_400)),
        **{f"anthropic-ratelimit-unified-{name}": value for name, value in unified.items()},
        **{f"anthropic-ratelimit-tokens-{name}": value for name, value in anthropic.items()},
        **{f"x-ratelimit-{name}-requests": value for name, value in openai.items()},
        **{f"x-ratelimit-{name}": value for name, value in openai.items()},
        "retry-after": "5",
    }


def test_any_headers_give_only_allowances_that_make_sense():
    counts = set()
    for dice in rounds(1000):
        said = odd_headers(good_headers(), dice)
        pairs = [(name.encode(), value.encode()) for name, value in said.items()]
        found = [*of_subscription(pairs, 1000), *of_key(pairs, 1000)]
        counts.add(len(found))
        for each in found:
            assert 0 <= each.used <= 5 and each.seconds > 0, said
            assert math.isfinite(each.resets_at) and each.resets_at < 33 * 86_400, said
            each.has_room(1000)
    assert counts == set(range(6))


async def test_no_headers_are_a_fault_for_a_pool_a_chain_or_a_subscriber(autojump_clock):
    def play(seen):
        answer = reply(seen) if dice.random() < 0.5 else error(429)
        said = odd_headers(good_headers(), dice)
        answer.headers |= {name: value.encode() for name, value in said.items()}
        return answer

    pool = configs.upstream("http://pool", "pool", auth={"mode": "api_key"})
    pool += "".join(configs.table("[[upstreams.auth.accounts]]", name=n, key=n) for n in "ab")
    chain = {"anthropic": configs.EFFICIENT, "pool": configs.EFFICIENT}
    models = configs.table("[[models]]", id="chain", upstream_model=chain)
    models += configs.tiers("adaptive", efficient_target="chain")
    shunt, mock = gateway_with(configs.upstream("http://own") + pool + models, playing(play))
    statuses = set()
    for dice in rounds(300):
        said, fields = login() if dice.random() < 0.5 else ({}, {})
        statuses.add((await shunt.turn(request(**fields), headers() | said)).status)
        mock.seen.clear()
        await assert_it_still_reports(shunt)
    assert statuses == {200, 429}
