"""Finds out whether a turn missed the prompt cache, what that cost, and what caused it.

A turn has *missed* if it read clearly less from the prompt cache than the conversation's last turn
had left there. A miss gets one cause: the first member of `Cause` that applies.

The model of the prompt cache shows the first few causes by itself, and that is all that replay has.
The others take a comparison of the two requests, which only a running gateway can make. A cause
that was not seen is never named.
"""

from collections.abc import Callable
from enum import StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from shunt_trio.config.catalog import undated
from shunt_trio.config.resolved import Backend
from shunt_trio.cost.miss import Cause
from shunt_trio.cost.parts import cost_above_read
from shunt_trio.cost.prices import Dollars
from shunt_trio.cost.prompt_cache import LastTurn, NotKept, Prompt, is_prompt_reported
from shunt_trio.wire.markers import LONG_LIFE
from shunt_trio.wire.usage import Usage

# A read may fall short by a twentieth, within these bounds, since providers round what they cache.
# A provider that reports no writes always gets the most: it does not say how much it has cached.
_LEAST_TOLERANCE, _MOST_TOLERANCE = 512, 4096
_SERVER_TOOL_CALLS = ("server_tool_use", "mcp_tool_use")


class Switch(StrEnum):
    """The way in which the account that answered differs from the last turn's."""

    UPSTREAM = auto()
    POOL_ACCOUNT = auto()  # another key or login of the same pool
    CONFIGURED_KEY = auto()  # the config gave the account another key
    CLIENT_CREDENTIAL = auto()  # the client sent another key or login


class Detour(StrEnum):
    """Why a turn went elsewhere, where neither a router's choice nor a failure says so."""

    ASKED = auto()  # the client asked for another model id
    RETURNED = auto()  # the last turn's backend had only stood in for this one
    OVER_BUDGET = auto()  # the last turn's backend costs money, and a budget is used up
    PASSED_OVER = auto()  # the last turn's upstream or account was not tried first
    REROUTED = auto()  # the last turn's upstream is not in this turn's chain


class Setting(StrEnum):
    """A setting of a request that the cached messages depend on."""

    EFFORT = auto()
    THINKING = auto()
    TOOL_CHOICE = auto()
    SPEED = auto()
    CACHE_LIFE = auto()  # from five minutes to an hour


class ToolChanges(Struct, frozen=True):
    """The names of the tools that differ. If there are none, only their order does."""

    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    edited: tuple[str, ...] = ()


class Finding(Struct, frozen=True):
    """A cache miss, before it is put into words. The fields after `dollars` are for some causes."""

    cause: Cause
    tokens: int  # that had been cached, and were written again
    dollars: Dollars  # what they cost above a read
    before: str = ""  # the last turn's model, or after a `switch` its upstream or account
    after: str = ""  # the same for this turn
    had_cache: bool = False  # model_changed: the new model held an earlier part of the history
    switch: Switch | None = None  # account_changed
    detour: Detour | None = None  # model_changed, account_changed
    pause_seconds: int = 0  # expired: from the start of the last turn
    kept_seconds: int = 0  # expired: from then to keep-warm's last refresh
    not_kept: NotKept | None = None  # expired; None in replay
    is_life_known: bool = True  # expired: only Claude's cache has a stated life
    tools: ToolChanges | None = None  # tools_changed
    position: int = 0  # system_changed, history_changed: the block or the message, from 1
    settings: tuple[Setting, ...] = ()  # settings_changed
    was_compared: bool = False  # unknown: the two requests were compared, and nothing had changed


def find_miss(
    last: LastTurn | None,
    backend: Backend,
    prompt: Prompt,
    usage: Usage,
    *,
    had_cache: bool = False,
    compare: Callable[[Finding], Finding] = lambda unexplained: unexplained,
) -> Finding | None:
    """Return the miss of a turn that `backend` answered with `usage`, or None if it had none.

    `last` is the cache's `last_turn` from before this turn. `had_cache` says that `backend` held a
    prefix of `prompt`. `compare` is called only for a miss, and adds the cause that a comparison of
    the two requests shows.
    """
    tokens = _rewritten_tokens(last, backend, usage) if last else 0
    if last is None or not tokens:
        return None
    if last.prefix.written_at > prompt.at:
        return None  # The two turns overlapped, so this one could not have read the other's prefix.
    if usage.cache_creation_1h is None and prompt.life == LONG_LIFE:
        usage = replace(usage, cache_creation_1h=usage.cache_creation)
    unexplained = Finding(Cause.UNKNOWN, tokens, cost_above_read(backend.prices, usage, tokens))
    miss = min(compare(unexplained), _by_cache_model(unexplained, last, backend, prompt), key=_rank)
    if miss.cause is Cause.UNKNOWN and _has_run_server_tools(last, prompt):
        return None
    return replace(miss, had_cache=had_cache) if miss.cause is Cause.MODEL_CHANGED else miss


def _rank(miss: Finding) -> tuple[bool, bool, int]:
    """Return a key that puts causes in their order, but an expiry that is only likely last."""
    return miss.cause is Cause.UNKNOWN, not miss.is_life_known, list(Cause).index(miss.cause)


def _has_run_server_tools(last: LastTurn, prompt: Prompt) -> bool:
    """Return whether the provider ran tools of its own in the last turn's answer.

    The model then reads the prompt once more after each, and the answer reports the sum. So that
    turn seems to have left more in the cache than it did.
    """
    added = prompt.messages[last.prefix.length :]
    return any(block.type in _SERVER_TOOL_CALLS for message in added for block in message.blocks)


def _rewritten_tokens(last: LastTurn, backend: Backend, usage: Usage) -> int:
    """Return how many tokens a turn paid for in full that it could have read, or 0 for no miss."""
    left = last.prefix.cached
    shortfall = left - usage.cache_read
    tolerance = _MOST_TOLERANCE
    if backend.is_claude or usage.cache_creation:
        tolerance = min(max(left // 20, _LEAST_TOLERANCE), _MOST_TOLERANCE)
    if shortfall <= tolerance or not is_prompt_reported(usage):
        return 0
    # A provider that reports no writes bills what it caches as plain input.
    return min(shortfall, usage.cache_creation or usage.input)


def _by_cache_model(miss: Finding, last: LastTurn, backend: Backend, prompt: Prompt) -> Finding:
    """Return `miss` with the first cause that the model of the prompt cache shows, if any."""
    if prompt.is_compacted:
        return replace(miss, cause=Cause.COMPACTED)
    if _plain_id(last.model) != _plain_id(backend.model):
        return replace(miss, cause=Cause.MODEL_CHANGED, before=last.model, after=backend.model)
    if last.upstream != backend.upstream.name:
        return replace(
            miss,
            cause=Cause.ACCOUNT_CHANGED,
            switch=Switch.UPSTREAM,
            before=last.upstream,
            after=backend.upstream.name,
        )
    if not last.prefix.is_warm(prompt.at):
        return replace(
            miss,
            cause=Cause.EXPIRED,
            pause_seconds=round(prompt.at - last.prefix.written_at),
            kept_seconds=round(last.prefix.prolonged),
            not_kept=last.not_kept,
            is_life_known=backend.is_claude,
        )
    return miss


def _plain_id(model: str) -> str:
    """Return an id that is the same at every upstream, such as a reseller's `maker/model-1.5`."""
    return undated(model.rpartition("/")[2]).replace(".", "-")
