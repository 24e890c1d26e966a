import gc

import pytest
import trio.testing

from shunt_trio.net import Network
from shunt_trio.net.transport import open_transport
from shunt_trio.wire.request import Request
from tests.support import configs
from tests.support.anthropic_streams import frames, message
from tests.support.conversation import request
from tests.support.inprocess import InProcess
from tests.support.upstream import CUT, Answer, sse_answer


def requests_alive():
    return sum(type(each) is Request for each in gc.get_objects())


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("answer", [CUT, sse_answer([frames(message())[0], CUT])])
async def test_a_failed_turn_frees_its_body_without_the_collector(serve, answer, stream):
    async def handler(seen):
        return answer if stream or answer is CUT else Answer([b"{", CUT])

    upstream = await serve(handler)
    async with open_transport(Network()) as transport:
        shunt = InProcess(configs.upstream(upstream.url), transport)
        gc.collect()
        gc.disable()
        try:
            before = requests_alive()
            assert b"error" in (await shunt.turn(request(stream=stream))).body
            await trio.testing.wait_all_tasks_blocked()
            assert requests_alive() == before
        finally:
            gc.enable()
