"""Whatever a key holds, a load gives a config that can be served, or a `ConfigError`."""

from contextlib import suppress

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shunt_trio.config import checks, tables
from shunt_trio.config.errors import ConfigError
from shunt_trio.config.load import parse
from shunt_trio.config.schema import AuthTable, File, Model, ProviderTable, UpstreamTable
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.routing.state import State
from tests.config.examples import BASE, MINIMAL, entry
from tests.support.configs import table, upstream

VALUES = [
    *"0 -1 2 0.5 1e308 nan -inf true 1979-05-27 07:32:00 18446744073709551615".split(),
    *"[] {} [[]] [{}]".split(),
    *"'' '${' 'judge' 'api_key' ['a'] [1,'a'] {a=1} {a='b'} {a=['b']} {a={}} {mode=[]}".split(),
    *("' '", '"\\u0000"', "9" * 400, "[{name=[]}]", "{type={}}"),
]


def load_or_refuse(text):
    """Gives whether it loaded."""
    with suppress(ConfigError):
        config = parse(text, {})
        Dispatcher(config, State())
        assert all(checks.warnings(config))
        assert all(checks.notes(config))
        for each in config.upstreams.values():
            assert httpx.URL(each.base_url + "/v1/messages").host
        return True
    return False


def key_paths(shape):
    for key, field in tables.keys_of(shape).items():
        yield key
        inner = tables.unwrap(field.type)[0]
        if len(inner) == 1 and isinstance(inner[0], type) and issubclass(inner[0], tables.Table):
            yield from (f"{key}.{path}" for path in key_paths(inner[0]))


def outcomes(text, shape):
    """Sets each key of `shape`, in the last table of `text`, to each value."""
    for path in key_paths(shape):
        head, bracket, last = text.rpartition("\n[")
        lines = [line for line in last.split("\n") if not line.replace('"', "").startswith(path)]
        for value in VALUES:
            yield load_or_refuse(head + bracket + "\n".join([*lines, f"{path} = {value}"]))


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("", File),
        (upstream("http://h", auth={"mode": "api_key", "env": "K"}), UpstreamTable),
        (
            table("[[upstreams]]", name="anthropic", provider="xai") + "[upstreams.auth]\n",
            AuthTable,
        ),
        ("[providers.openai]\n", ProviderTable),
        (BASE + table("[[models]]", id="m"), Model),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_any_value_of_any_key_loads_or_is_refused(text, shape):
    assert set(outcomes(text, shape)) == {True, False}


@pytest.mark.parametrize("name", [name for name in MINIMAL if name != "noop"])
def test_any_value_of_a_routers_key_loads_or_is_refused(name):
    text = entry(name) + "\n"
    model = parse(text, {}).models["claude-auto"]
    assert set(outcomes(text, type(model.router or model.subagents))) == {True, False}


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"[]:/@%.-_\\?# a1é", "xn--", "::1", "999"]), max_size=7))
def test_any_base_url_that_loads_can_be_called(pieces):
    with suppress(ConfigError):
        [loaded] = parse(upstream("http://" + "".join(pieces)), {}).upstreams.values()
        assert httpx.URL(loaded.base_url + "/v1/messages").host
