"""SIGTERM and SIGINT: running turns finish, and a second signal does not wait for them."""

import signal

import httpx
import pytest
import trio

from tests.support.anthropic_streams import frames, message
from tests.support.configs import table, upstream
from tests.support.conversation import request
from tests.support.gateway import playing
from tests.support.process import PATIENCE
from tests.support.upstream import sse_answer

FRAMES = frames(message("An answer.", "m"))
SIGNALS = [signal.SIGTERM, signal.SIGINT]


@pytest.fixture
def streaming(serve, launch):
    """Gives a gateway, a response that has begun, and the event that lets it finish."""

    async def start(**server):
        finish = trio.Event()
        mock = await serve(playing(lambda seen: sse_answer([*FRAMES[:3], finish, *FRAMES[3:]])))
        shunt = await launch(table("[server]", **server) + upstream(mock.url))
        turn = shunt.http.build_request("POST", "/v1/messages", json=request(model="m"))
        return shunt, await shunt.http.send(turn, stream=True), finish

    return start


async def exit_status(shunt):
    with trio.fail_after(PATIENCE):
        return await shunt.process.wait()


@pytest.mark.parametrize("number", SIGNALS)
async def test_a_running_turn_finishes_though_the_signal_is_delivered_twice(streaming, number):
    shunt, response, finish = await streaming(shutdown_timeout_seconds=3600)
    await shunt.http.get("/health")  # leaves an idle connection, which must not be waited for
    shunt.process.send_signal(number)
    await shunt.logged("stopping")
    shunt.process.send_signal(number)
    async with httpx.AsyncClient(trust_env=False, verify=False) as newcomer:
        with pytest.raises(httpx.ConnectError):
            await newcomer.get(shunt.url)
    finish.set()
    assert await response.aread() == b"".join(FRAMES)
    assert await exit_status(shunt) == 0


async def test_a_turn_that_outlasts_the_timeout_ends_in_an_error_event(streaming):
    shunt, response, _ = await streaming(shutdown_timeout_seconds=1)
    shunt.process.terminate()
    before, _, error = (await response.aread()).partition(b"event: error")
    assert before == b"".join(FRAMES[:3])
    assert b"shutting down" in error
    assert await exit_status(shunt) == 0


@pytest.mark.parametrize("number", SIGNALS)
async def test_a_second_signal_exits_at_once(streaming, number):
    shunt, response, _ = await streaming(shutdown_timeout_seconds=3600)
    shunt.process.terminate()
    await shunt.logged("stopping")
    await trio.sleep(1.1)
    shunt.process.send_signal(number)
    assert await exit_status(shunt) == 128 + number
    await response.aclose()


@pytest.mark.parametrize("has_begun", [False, True], ids=["headers", "events"])
async def test_an_answer_that_came_while_the_process_was_stopped_is_relayed(
    serve, launch, has_begun
):
    go_on, (first, *rest) = trio.Event(), frames(message())

    async def handler(seen):
        if not has_begun:
            await go_on.wait()
        return sse_answer([first, go_on, *rest])

    mock = await serve(handler)
    timeouts = table("[server.timeouts]", upstream_idle_ms=1500, upstream_ttfb_ms=1500)
    shunt = await launch(upstream(mock.url) + timeouts)

    async def stop_for_a_while():
        await mock.request(0)
        await trio.sleep(0.1)
        shunt.process.send_signal(signal.SIGSTOP)
        await trio.sleep(0.1)
        go_on.set()
        await trio.sleep(3)
        shunt.process.send_signal(signal.SIGCONT)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(stop_for_a_while)
        answer = await shunt.turn(request(model="m"))
    assert answer.content == b"".join([first, *rest])
