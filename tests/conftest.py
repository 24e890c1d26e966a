import gc
import os
import threading
import time
import zlib

import hypothesis
import pytest
import trio

from shunt_trio import clock
from tests.support import claude_code, isolation, warm_start
from tests.support.process import end_detached_gateways, run_shunt, scratch_env
from tests.support.upstream import Upstream

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,  # this and the next would fail a test because the machine is busy
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_collection():
    """Switch off the garbage collector while the tests are imported, which makes little garbage."""
    gc.disable()


def pytest_collection_finish():
    """Switch it on again, but spare it all the objects that the imports have made."""
    gc.freeze()
    gc.enable()


@pytest.fixture
def suspend(monkeypatch):
    """`suspend(seconds)` moves the wall clock on, and leaves the monotonic one where it is."""

    real_time, ahead = time.time, 0

    def sleep(seconds):
        nonlocal ahead
        clock.slept()
        ahead += seconds
        monkeypatch.setattr(time, "time", lambda: real_time() + ahead)

    yield sleep
    monkeypatch.undo()
    clock.slept()  # or the next test would begin with this one's jump


@pytest.fixture
def deflated(monkeypatch):
    """A list that gets the size of each text that zlib is given, and the thread that it runs in."""
    calls, compressobj = [], zlib.compressobj

    class Counting:
        def __init__(self, *arguments, **options):
            self._deflater = compressobj(*arguments, **options)
            self.flush = self._deflater.flush

        def compress(self, text):
            calls.append((len(text), threading.current_thread()))
            return self._deflater.compress(text)

    monkeypatch.setattr(zlib, "compressobj", Counting)
    return calls


@pytest.fixture
def serve(nursery):
    """`await serve(handler)` gives an `Upstream` that listens on loopback."""
    return lambda handler, tls=None: nursery.start(Upstream(handler).serve, tls)


@pytest.fixture(scope="session", autouse=True)
def _commands_start_warm(tmp_path_factory):
    with warm_start.enabled(scratch_env(tmp_path_factory.mktemp("warm"))):
        yield


@pytest.fixture
def launch(nursery, tmp_path_factory):
    """`await launch(config)` gives a running `Shunt`. The options are those of `run_shunt`."""

    async def keep(config, options, task_status):
        async with run_shunt(tmp_path_factory.mktemp("home"), config, **options) as shunt:
            task_status.started(shunt)
            try:
                await trio.sleep_forever()
            finally:
                print(*shunt.log[-100:], sep="\n")

    return lambda config, **options: nursery.start(keep, config, options)


@pytest.fixture
def claude(tmp_path_factory):
    """The real client. A test that asks for it runs in a network namespace of its own."""
    reason = claude_code.obstacle()
    if reason:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    client = claude_code.ClaudeCode(tmp_path_factory.mktemp("claude"))
    yield client
    end_detached_gateways(client.home)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """The mock, the gateway and the client must share the namespace, so the whole test moves."""
    if "claude" not in pyfuncitem.fixturenames or isolation.is_isolated():
        return None
    failure = isolation.call_isolated(lambda: _failure_of(pyfuncitem))
    if failure is not None:
        pytest.fail(failure, pytrace=False)
    return True


def _failure_of(item):
    """Run a test without this machine's variables, and return the report of its failure, if any."""
    environ = scratch_env(item.funcargs["claude"].home, PATH=claude_code.search_path())
    os.environ.clear()
    os.environ.update(environ)
    try:
        item.runtest()
    except BaseException:
        return str(item.repr_failure(pytest.ExceptionInfo.from_current()))
    return None
