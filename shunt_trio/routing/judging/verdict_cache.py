"""Keeps a judge's latest verdict on a conversation, and says when to ask for another."""

from typing import Generic, TypeVar

from shunt_trio.config.routers import Trigger
from shunt_trio.routing.base import Key, Turn
from shunt_trio.routing.state.table import SessionTable
from shunt_trio.wire.hints import digest
from shunt_trio.wire.message import text_of

V = TypeVar("V")


class VerdictCache(Generic[V]):
    """Keeps each conversation's latest verdict for as long as `trigger` says it stays valid.

    With `hash_fallback`, a request without a session is recognised by its first prompt.
    """

    def __init__(
        self,
        kept: SessionTable[V],
        trigger: Trigger,
        *,
        hash_fallback: bool,
        hashes_probes: bool = False,
    ) -> None:
        self._trigger = trigger
        self._hash_fallback = hash_fallback
        self._hashes_probes = hashes_probes
        self._kept = kept

    def get(self, turn: Turn) -> V | None:
        """Return the verdict that is kept for the turn's conversation, or None."""
        return self._kept.get(self._key(turn))

    def is_due(self, turn: Turn) -> bool:
        """Whether the turn calls for a new verdict even though one is kept."""
        return self._trigger == "user_turn" and turn.history.is_human_turn

    def keep(self, turn: Turn, value: V) -> None:
        """Store `value` as the conversation's verdict.

        Under the trigger `new_session` the first verdict stays, even if two turns raced.
        """
        if self._trigger == "new_session":
            self._kept.touch(self._key(turn), lambda: value)
        else:
            self._kept.put(self._key(turn), value)

    def _key(self, turn: Turn) -> Key | None:
        """Return the key for the turn's verdict, or None if none may be kept for it."""
        if self._trigger == "every_request" or turn.is_nameless_child:
            return None
        may_hash = self._hash_fallback and (self._hashes_probes or not turn.is_probe)
        if turn.key or not may_hash or turn.hints.delegated:
            return turn.key
        text = text_of(turn.history.first("user").blocks)
        return Key(turn.model, b"#" + digest(text.encode())) if text else None
