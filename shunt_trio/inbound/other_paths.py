"""Requests to any other path under `/v1/messages/`, which the gateway knows nothing about.

Each goes as a side request would, but to one backend only, and that one speaks Anthropic's
protocol: no other could know the path.
"""

import re

from msgspec.structs import replace

from shunt_trio.config.resolved import Config
from shunt_trio.inbound.protocol import Arrival, Head, Protocol
from shunt_trio.routing.base import Decision, Plan, Turn
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.upstream.apis import OTHER_API
from shunt_trio.upstream.call import MESSAGES
from shunt_trio.wire.hints import Hints
from shunt_trio.wire.parse_cache import ParseCache
from shunt_trio.wire.request import Buffer, Request
from shunt_trio.wire.response import ApiError

PREFIX = f"{MESSAGES}/"
# Some server on the way might decode or normalise one of these, and so leave the prefix.
_WAY_OUT = re.compile(r"/\.+(/|\Z)|[\\%;]|[^!-~]")


def check(path: str) -> None:
    """Refuse a path that could lead out of the prefix. Its escapes have been decoded."""
    if _WAY_OUT.search(path):
        raise ApiError(400, "this path must be plain ASCII, without `..`, `%` or `;`")


class OtherPaths(Protocol):
    """Whatever else Anthropic offers under `/v1/messages/`, such as batches."""

    def read(self, head: Head, body: Buffer, config: Config, parsed: ParseCache) -> Arrival:
        """Read the request as a side request, whose body need not be JSON."""
        return Arrival(
            parse(body),
            Hints.read(head.headers),
            head.headers,
            head.target(),
            api=OTHER_API,
            plan=_plan,
            is_side=True,
            may_spend=may_spend(head),
            caller=head.caller(config),
        )


def may_spend(head: Head) -> bool:
    """Return whether an unknown request could cost money: all do but those that read or stop."""
    is_reading = head.method in ("GET", "HEAD") or head.path.endswith("/input_tokens")
    return not (is_reading or head.method == "DELETE" or head.path.endswith("/cancel"))


def parse(body: Buffer) -> Request:
    """Return the request in a body. One that names no model is passed on as it is."""
    try:
        return Request.parse(body)
    except ApiError as error:
        if error.status != 400:
            raise
        return Request({}, body)


def _plan(dispatcher: Dispatcher, turn: Turn) -> Plan:
    """Choose the one backend for such a request, Claude if possible. Raises a 404 if none fits."""
    config = dispatcher.config
    if turn.model:
        targets = [dispatcher.plan(turn).target, *(dispatcher.tiers(turn.model) or ())]
        backends = [backend for target in targets for backend in config.chain(target)]
    else:
        targets = [*dispatcher.current_targets(turn.hints.session)]
        named = [backend for target in targets for backend in config.chain(target)]
        backends = [replace(backend, model="") for backend in named if backend.is_claude]
        backends.append(config.backend(config.server.default_provider, ""))
    backends = [backend for backend in backends if not backend.is_other_origin]
    relayed = [backend for backend in backends if backend.upstream.kind == "anthropic"]
    if not relayed:
        why = f"{backends[0]} does not speak Anthropic's protocol, so it has no such path"
        raise ApiError(404, why)
    backend = next((each for each in relayed if each.is_claude), relayed[0])
    return Plan.fixed(Decision(backend.model, None, backend=backend))
