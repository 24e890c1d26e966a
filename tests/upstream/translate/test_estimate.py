import pytest

from shunt_trio.upstream.translate.estimate import estimate_tokens
from tests.support.anthropic_streams import text
from tests.support.conversation import assistant, user
from tests.support.openai_turns import call, media, request, result, thought, tool


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"messages": []}, 1),
        ({"messages": [], "system": "x" * 41}, 11),
        ({"messages": [{"role": "user", "content": "é" * 20}]}, 10 + 4),
        ({"messages": [user("x" * 40), assistant(thought("x" * 99), call(name="Go"))]}, 11 + 8),
        ({"messages": [user(result(content="x" * 40), media(data="x" * 99999))]}, 10 + 1600 + 4),
        ({"messages": [user(result(content=[text("x" * 40), media("document")]))]}, 10 + 1600 + 4),
        ({"messages": [], "tools": [tool(description="x" * 18)]}, 10 + 8),
    ],
)
def test_a_token_is_four_bytes_and_messages_tools_and_media_add_their_share(fields, tokens):
    assert estimate_tokens(request(**fields)) == tokens
