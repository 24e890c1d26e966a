import socket

import pytest

from tests.cli.commands import User
from tests.support.anthropic_api import Anthropic
from tests.support.process import end_detached_gateways


@pytest.fixture
def user(tmp_path):
    yield User(tmp_path)
    end_detached_gateways(tmp_path)


@pytest.fixture
async def upstream(serve):
    return await serve(Anthropic())


@pytest.fixture
def deaf_address():
    """It is taken, and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"
