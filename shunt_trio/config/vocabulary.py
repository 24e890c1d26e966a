"""What each tool's name says about the work being done."""

from enum import StrEnum, auto
from typing import Annotated

from shunt_trio.config.errors import ConfigError
from shunt_trio.config.tables import Table, Word, doc
from shunt_trio.wire.clients import CLIENTS, OTHER, Client


class Category(StrEnum):
    """The kind of work that a tool does: reading, editing, planning or other progress."""

    OBSERVE = auto()
    MUTATE = auto()
    PLAN = auto()
    NEW = auto()


def folded(name: str) -> bytes:
    """Return a tool's name in the form in which names are compared, with ASCII in lower case."""
    return name.encode().lower()


def _named(**lists: str) -> dict[bytes, Category]:
    """Return a map from tool name to category, given each category's names separated by spaces."""
    return {folded(name): Category(key) for key, names in lists.items() for name in names.split()}


# `Bash` has no category because only its command could tell a read from a write.
_BUILT_IN = _named(
    observe="Read Glob Grep NotebookRead WebFetch WebSearch BashOutput",
    mutate="Edit NotebookEdit Write",
    plan="TodoWrite Task EnterPlanMode ExitPlanMode",
)
# Newer clients' names, which a config may give another meaning.
_RENAMED = _named(
    observe="TaskOutput", mutate="MultiEdit", plan="Agent TaskCreate TaskUpdate TaskList TaskGet"
)


class ToolSemantics(Table):
    """Categories for tools that have none built in, such as those of MCP servers."""

    observe: Annotated[tuple[Word, ...], doc("Tools that read.")] = ()
    mutate: Annotated[tuple[Word, ...], doc("Tools that change files.")] = ()
    plan: Annotated[tuple[Word, ...], doc("Tools that plan; they count as reading.")] = ()
    new: Annotated[tuple[Word, ...], doc("Tools whose use is progress of another kind.")] = ()

    def __post_init__(self) -> None:
        self.listed()

    def listed(self) -> dict[bytes, Category]:
        """Return the category of each tool that is listed, by its `folded` name.

        Raises `ConfigError` for a tool that is in two lists, or has a built-in category.
        """
        found: dict[bytes, Category] = {}
        for category in Category:
            for name in getattr(self, category):
                if folded(name) in _BUILT_IN:
                    raise ConfigError(category, f"`{name}` has a built-in category")
                if found.setdefault(folded(name), category) != category:
                    raise ConfigError(category, f"`{name}` is in two lists")
        return found


class Vocabulary:
    """The category of each tool name, for one router and one client."""

    def __init__(self, semantics: ToolSemantics, client: Client = OTHER) -> None:
        listed = semantics.listed()
        own = _named(observe=client.reads, mutate=client.edits, plan=client.plans)
        self._categories = _BUILT_IN | _RENAMED | own | listed
        self._delegating = {b"task", b"agent"} - listed.keys()

    def category(self, name: str) -> Category | None:
        """Return what a call of this tool says about the work, or None if it says nothing."""
        return self._categories.get(folded(name))

    def delegates(self, name: str) -> bool:
        """Return whether this tool runs a sub-agent."""
        return folded(name) in self._delegating


def vocabularies(semantics: ToolSemantics) -> dict[str, Vocabulary]:
    """Return a router's vocabulary for each client, by the client's name."""
    return {client.name: Vocabulary(semantics, client) for client in CLIENTS}
