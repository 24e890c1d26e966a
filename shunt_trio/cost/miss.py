"""A cache miss: a turn that paid to write tokens again which the prompt cache had held."""

from enum import StrEnum, auto

from msgspec import Struct

from shunt_trio.cost.prices import Dollars


class Cause(StrEnum):
    """Why a turn missed the cache. If several causes apply, the first one in this list is named."""

    COMPACTED = auto()  # the history was replaced by a summary
    MODEL_CHANGED = auto()  # another model answered, and did not hold this much
    ACCOUNT_CHANGED = auto()  # another upstream or key answered
    EXPIRED = auto()  # the pause outlasted the cache
    TOOLS_CHANGED = auto()
    SYSTEM_CHANGED = auto()
    SETTINGS_CHANGED = auto()  # effort, thinking, `tool_choice` or `speed`
    HISTORY_CHANGED = auto()  # an earlier message differs, as after a rewind
    OUT_OF_REACH = auto()  # no marker was near enough to the cached prefix
    UNKNOWN = auto()


class Miss(Struct, frozen=True, omit_defaults=True):
    """One turn's cache miss, with its cause and its price."""

    cause: Cause
    tokens: int  # how many were written again
    dollars: Dollars  # what writing them cost above reading them
    # What happened, in full sentences. The ledger stores this, so it never quotes a request.
    detail: str = ""
    # Words taken from the request, such as the names of tools. They are kept in memory only.
    names: tuple[str, ...] = ()
