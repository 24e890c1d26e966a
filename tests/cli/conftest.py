import socket

import pytest

from tests.cli.commands import User
from tests.support.anthropic_api import Anthropic


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)


@pytest.fixture
async def upstream(serve):
    return await serve(Anthropic())


@pytest.fixture
def deaf_address():
    """It is taken, and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"
