"""OpenAI's own SDK accepts the mock of WebSocket mode, and the mock refuses what the API does."""

import openai
import trio

from tests.support.anthropic_api import in_order
from tests.support.anthropic_streams import tool_use
from tests.support.openai_api import OpenAI, error
from tests.support.responses_socket import SocketMode

PROMPT = {"type": "message", "role": "user", "content": "Add 2 and 3."}
RESULT = {"type": "function_call_output", "call_id": "call_1", "output": "5"}


def ask(connection, *items, **fields):
    """Return the events of one response."""
    connection.response.create(model="gpt-test", store=False, input=list(items), **fields)
    events = [connection.recv()]
    while events[-1].type not in ("response.completed", "error"):
        events.append(connection.recv())
    return events


async def with_sdk(serve, script, work):
    api = SocketMode(OpenAI(script))
    mock = await serve(api)
    with openai.OpenAI(base_url=f"{mock.url}/v1", api_key="dummy") as sdk:
        await trio.to_thread.run_sync(work, sdk.responses)
    return api


async def test_the_sdk_continues_a_response_and_only_on_its_own_connection(serve):
    def work(responses):
        with responses.connect() as first, responses.connect() as second:
            id = ask(first, PROMPT)[-1].response.id
            [lost] = ask(second, RESULT, previous_response_id=id)
            assert (lost.status, lost.error.code) == (400, "previous_response_not_found")
            events = ask(first, RESULT, previous_response_id=id)
            assert events[-2].item.content[0].text == "It is 5."
            assert ask(first, RESULT, previous_response_id=id)[0].type == "error"

    api = await with_sdk(serve, in_order(tool_use("add", "call_1", a=2, b=3), "It is 5."), work)
    assert (api.hows, api.refusals) == (["whole", "continued"], [])
    assert [item["type"] for item in api.asked[1].body["input"]] == [
        "message",
        "function_call",
        "function_call_output",
    ]


async def test_the_sdk_reads_the_mocks_refusals(serve):
    def work(responses):
        with responses.connect() as connection:
            [limited] = ask(connection, PROMPT)
            assert (limited.status, limited.error.headers) == (429, {"retry-after": "7"})
            assert "only HTTP" in ask(connection, PROMPT, stream=True)[0].error.message
            assert "no call is waiting" in ask(connection, PROMPT, RESULT)[0].error.message

    await with_sdk(serve, lambda seen: error(429, headers={"retry-after": "7"}), work)
