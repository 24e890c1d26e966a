"""What a judge's server sees of a real gateway."""

import itertools

import trio

from tests.routing.rig import EASY, TOKENS, after, capability
from tests.support import configs
from tests.support.anthropic_api import Anthropic, in_order
from tests.support.configs import CAPABLE, EFFICIENT
from tests.support.conversation import headers, request
from tests.support.process import PATIENCE
from tests.support.upstream import HANG, Answer


async def gateway_and_judge(serve, launch, script, config):
    models, judge = await serve(Anthropic()), await serve(Anthropic(script))
    upstreams = configs.upstream(models.url) + configs.judge(judge.url)
    return await launch(upstreams + config, env=TOKENS), judge


async def sees_its_connection_close(seen):
    with trio.fail_after(PATIENCE):
        await seen.closed.wait()


async def test_the_judge_s_connection_closes_at_the_deadline_and_at_the_cap(serve, launch):
    trickle = Answer(itertools.cycle([b" ", 0.02]))
    script = in_order(Answer([HANG]), trickle, Answer([b" " * 2000, HANG]))
    config = capability(judge_timeout_ms=500, judge_max_response_bytes=1000)
    shunt, judge = await gateway_and_judge(serve, launch, script, config)
    for index, outcome in enumerate(["timeout", "timeout", "oversized"]):
        logged = len(shunt.log)
        response = await shunt.turn(request(), headers())
        assert (response.status_code, response.headers["x-gateway-routed-model"]) == (200, CAPABLE)
        await sees_its_connection_close(judge.seen[index])
        await shunt.logged(f"judge={outcome}", after=logged)


async def test_the_judge_s_connection_closes_when_the_client_leaves(serve, launch):
    config = capability(judge_timeout_ms=10 * PATIENCE * 1000)
    shunt, judge = await gateway_and_judge(serve, launch, after(HANG, EASY), config)
    async with trio.open_nursery() as client:
        client.start_soon(shunt.turn, request(), headers())
        seen = await judge.request(0)
        client.cancel_scope.cancel()
    await sees_its_connection_close(seen)


async def test_the_judge_sees_none_of_the_caller_s_credentials(serve, launch):
    config = capability() + configs.table("[server.auth]", header="x-door")
    shunt, judge = await gateway_and_judge(serve, launch, in_order(EASY), config)
    private = {
        "authorization": "Bearer callers-token",
        "cookie": "callers=cookie",
        "anthropic-beta": "callers-beta",
        "x-shunt-anything": "callers-note",
        "x-door": "gateway-token",
    }
    response = await shunt.turn(request(), headers() | private | {"x-api-key": "callers-key"})
    assert response.headers["x-gateway-routed-model"] == EFFICIENT
    [seen] = judge.seen
    assert not private.keys() & seen.headers.keys()
    assert (seen.headers["x-api-key"], seen.headers["x-app"]) == ("judge-key", "cli")
