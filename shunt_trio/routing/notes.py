"""Adds the routers' notes to requests: handoff notes, `plan_execute`'s prompts and a REDO.

Newer models *bind* their thinking to the conversation. A thinking block's signature covers all that
came before it, and the API refuses a request in which any of that has changed. So for such a model
a note is appended to the history, and put back in the same place in every later request that
carries that history, whichever model, agent or kind of request that is.

For other models a note is in one request only, and most go in `system`.

The places of notes outlive a restart, but no text is stored, so a note that came from the
conversation is lost then. Where one may have been lost, the request tells the API to drop the
thinking that no longer fits, which costs that reasoning and the cache but does not fail the turn.
"""

from msgspec import Raw
from msgspec.structs import replace

from shunt_trio.config.resolved import Config
from shunt_trio.cost.prompt_cache import fingerprint
from shunt_trio.routing.base import Decision, Note, PlacedNote, Turn
from shunt_trio.routing.judging.judge_input import cut
from shunt_trio.routing.state import KeptNotes, State
from shunt_trio.wire.edits import thinking_as_text, with_user_text
from shunt_trio.wire.message import (
    DROP_BLOCK,
    THINKING,
    Message,
    content_of,
    text_block,
    with_blocks,
)
from shunt_trio.wire.rawjson import raw
from shunt_trio.wire.request import Request

MAX_NOTES = 64  # for each conversation
MAX_NOTE_CHARS = 32_000
FORKS_LOOKED_FOR = 32  # a fork inherits from one of this many latest conversations


class Notes:
    """Adds notes to requests, and remembers where they went for models that bind their thinking."""

    def __init__(self, config: Config, state: State) -> None:
        self._config = config
        self._table = state.notes
        self._models_that_add = {
            model.id for model in config.models.values() if model.router and model.router.adds_notes
        }

    def in_history(self, turn: Turn) -> KeptNotes:
        """Return the notes that earlier turns placed in this turn's history. This stores
        nothing.
        """
        kept = self._kept(turn)
        if kept is None:
            return KeptNotes()
        placed = [each for each in kept.placed if _is_in(each, turn.history.messages)]
        return KeptNotes(placed, kept.is_incomplete)

    def remember(self, turn: Turn) -> None:
        """Store the conversation's list of notes, and record which answer followed each note.

        A conversation that is tracked from its first turn is known to have no note missing.
        """
        kept = None if turn.is_side or turn.is_probe else self._kept(turn)
        if kept is None:
            return
        kept.owner = _owner(turn)
        self._table.put(turn.history_key, kept)
        for placed in self.in_history(turn).placed:
            placed.answer = _answer_to(placed, turn.history.messages) or placed.answer

    def with_earlier(self, request: Request, turn: Turn) -> Request:
        """Return `request` with the notes of earlier turns back in their places."""
        return _with_notes(request, self.in_history(turn))

    def system_note(self, turn: Turn, decision: Decision) -> str:
        """Return the text that the decision adds to the system prompt, or "" if it adds none."""
        note = decision.note
        return note.text if note and note.is_for_system and not self._keeps(turn, decision) else ""

    def _keeps(self, turn: Turn, decision: Decision) -> bool:
        """Return whether a note must stay in the history, as the target binds its thinking.

        Nothing can be kept for a request without a session.
        """
        return bool(turn.key) and self._config.binds_thinking(decision.target)

    def added(self, request: Request, turn: Turn, decision: Decision) -> Request:
        """Return `request` with the notes of earlier turns and the note of `decision` added.

        If the target binds its thinking, the new note's place is remembered for later turns.
        """
        note = decision.note
        if note and self._keeps(turn, decision):
            self._place(turn, note)
            note = None
        request = self.with_earlier(request, turn)
        if decision.thinking_as_text:
            request = thinking_as_text(request)
        if note is None:
            return request
        if note.is_for_system:
            return request.with_system_note(note.text)
        if note.discarded is None:
            return with_user_text(request, note.text)
        return request.replace(messages=[*request.raw_messages(), *_as_messages(note)])

    def _place(self, turn: Turn, note: Note) -> None:
        """Remember that `note` belongs at the present end of the conversation.

        This is done before the call, as the client may keep the thinking of an answer that breaks
        off.
        """
        messages = turn.history.messages
        spoken = [at for at, message in enumerate(messages, 1) if message.role != "system"]
        joins_user = note.discarded is None and spoken and messages[spoken[-1] - 1].role == "user"
        length = spoken[-1] if joins_user else len(messages)
        discarded = note.discarded and cut(note.discarded, MAX_NOTE_CHARS)
        note = Note(cut(note.text, MAX_NOTE_CHARS), note.is_for_system, discarded)
        placed = PlacedNote(length, fingerprint(messages, length), note)
        earlier = self.in_history(turn).placed
        if any((each.length, each.note) == (length, note) for each in earlier):
            return  # The turn is being tried again.
        kept = self._table.touch(turn.history_key, KeptNotes)
        kept.placed.append(placed)
        if len(kept.placed) > MAX_NOTES:
            del kept.placed[0]
            kept.is_incomplete = True

    def _kept(self, turn: Turn) -> KeptNotes | None:
        """Return the conversation's notes: those stored, or those it inherits as a fork.

        Return None if there are none anywhere, and no router adds any.
        """
        kept = self._table.get(turn.history_key)
        if kept or not (self._models_that_add or len(self._table)):
            return kept
        messages = turn.history.messages
        if not any(message.role == "assistant" for message in messages):
            return KeptNotes()
        # A history that we did not see begin is a fork of another one, or is older than we are.
        inherited = {}
        for key, other in self._table.latest(FORKS_LOOKED_FOR):
            if not other.placed:
                continue
            if key.session != turn.hints.session and other.owner != _owner(turn):
                continue
            for placed in other.placed:
                answer = _answer_to(placed, messages) if _is_in(placed, messages) else None
                if answer and placed.answer in (None, answer):
                    inherited[placed.length, placed.note.discarded is None] = replace(placed)
        return KeptNotes(list(inherited.values()), turn.model in self._models_that_add)


def postponed_if_refused(turn: Turn, decision: Decision) -> Decision:
    """Return `decision` without its note if the API would refuse a note now.

    The router is then not told of the answer, so it offers the note again on the next turn.
    """
    if decision.note and turn.history.awaits_server_tool:
        return replace(decision, note=None, on_answer=None)
    return decision


def _with_notes(request: Request, notes: KeptNotes) -> Request:
    """Insert `notes` into the request. If some may be lost, let the API drop unfitting thinking."""
    if notes.is_incomplete:
        thinking = request.get("thinking", dict[str, object])
        if thinking is None and any(b.type in THINKING for m in request.messages for b in m.blocks):
            thinking = {"type": "adaptive"}
        if thinking and thinking.get("type") != "disabled":
            request = request.replace(thinking=thinking | {"block_binding": DROP_BLOCK})
    if not notes.placed or not request.messages:
        return request
    places = [[message] for message in request.raw_messages()]
    for placed in notes.placed:
        at, note = placed.length - 1, placed.note
        if note.discarded is None and request.messages[at].role == "user":
            message = places[at][0]
            places[at][0] = with_blocks(message, [*content_of(message), text_block(note.text)])
        else:
            places[at] += _as_messages(note)
    return request.replace(messages=[message for place in places for message in place])


def _as_messages(note: Note) -> list[Raw]:
    """Return a note as messages: the assistant's discarded answer, if any, then the user's text."""
    said = [("assistant", note.discarded), ("user", note.text)]
    return [raw({"role": role, "content": text}) for role, text in said if text is not None]


def _is_in(placed: PlacedNote, messages: list[Message]) -> bool:
    """Return whether `messages` begin with the history in which the note was placed."""
    is_long_enough = placed.length <= len(messages)
    return is_long_enough and placed.fingerprint == fingerprint(messages, placed.length)


def _answer_to(placed: PlacedNote, messages: list[Message]) -> int | None:
    """Return the history's fingerprint up to the answer that followed a note, if one did.

    It tells apart histories that begin alike.
    """
    later = enumerate(messages[placed.length : placed.length + 3], placed.length + 1)
    length = next((at for at, message in later if message.role == "assistant"), None)
    return length and fingerprint(messages, length)


def _owner(turn: Turn) -> bytes:
    """Return what tells a turn's user from others: the account, or else the credential."""
    return turn.account or turn.hints.credential
