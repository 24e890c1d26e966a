"""From a session's transcripts back to the requests that it made.

An answer is written a block to a line, and a tool may finish before the answer does, so a request
is known whole only when the next one begins.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from shunt_trio.replay.transcripts import REMINDED, Line, Recording, Transcript, read_lines
from shunt_trio.routing.base import tools_called_in
from shunt_trio.wire.hints import Hints, digest
from shunt_trio.wire.markers import LONG_LIFE, SHORT_LIFE
from shunt_trio.wire.message import Block, History, Message, string
from shunt_trio.wire.usage import Usage

_LIVES = {"5m": SHORT_LIFE, "1h": LONG_LIFE}
_NO_USAGE = Usage()
_CLIENTS_OWN = "<synthetic>"  # the model of a notice that no request stands behind
_OF_USE = {"user", "assistant", "attachment", "system", "api-request", "fork-context-ref"}


class _LongHistory(History):
    """Keeps what a router would walk the whole history for: at each turn, that is quadratic."""

    def __init__(self) -> None:
        self.tools_called: set[str] = set()
        self._batches: list[Message] = []
        super().__init__()

    def extend(self, messages: Sequence[Message], ids: list[str] | None = None) -> None:
        super().extend(messages, ids)
        self.tools_called |= tools_called_in(messages)
        self._batches += [message for message in messages if message.results]

    def latest_batches(self) -> Iterator[Message]:
        return reversed(self._batches)


class RecordedTurn(Struct, gc=False):
    """One request and its answer. Its `history` goes on growing after the next turn."""

    hints: Hints
    history: _LongHistory
    at: float
    cache_life: int
    compacted: bool
    model: str  # that the answer named
    usage: Usage = _NO_USAGE


class _Said(NamedTuple):
    role: str
    answer_id: str | None
    blocks: list[Block]


class _Place(NamedTuple):
    """Where a line went: a fork starts from there, and a compaction may keep what it said."""

    conversation: "_Conversation"
    messages: list[Message]
    length: int
    said: _Said | None


class _Conversation:
    def __init__(self, hints: Hints) -> None:
        self.hints = hints
        self.history = _LongHistory()
        self.unsent: list[Message] = []  # since the last request
        self.reminders = 0  # since the last request
        self.answer_id: str | None = None  # of the assistant message that opens `unsent`
        self.uuids: list[str] = []  # of its lines since the last compaction
        self.answer_ids: set[str] = set()
        self.calls: dict[str, int] = {}  # how often each id has been used since a compaction
        self.origin: _Place | None = None  # of a fork
        self.turn: RecordedTurn | None = None  # whose answer is being read
        self.at = float("-inf")
        self.asked_at: float | None = None
        self.cache_life = SHORT_LIFE
        self.compacted = False
        self.preserved: list[_Said] = []  # they follow the summary of a compaction

    def add(self, said: _Said) -> None:
        role, answer_id, blocks = said
        if role == "assistant" and answer_id != self.answer_id:
            self.flush()
            self.answer_id = answer_id
        if not self.unsent or (role == "user" and self.unsent[-1].role != role):
            self.unsent.append(Message(role, []))
        content = self.unsent[0 if role == "assistant" else -1].content
        assert isinstance(content, list)
        content += map(self._with_own_id, blocks)

    def _with_own_id(self, block: Block) -> Block:
        """Were an id to repeat, a router would look through all its earlier results each turn."""
        if block.type == "tool_use" and block.id is not None:
            times = self.calls[block.id] = self.calls.get(block.id, 0) + 1
            return replace(block, id=f"{block.id} {times}") if times > 1 else block
        times = self.calls.get(block.tool_use_id or "", 0)
        return replace(block, tool_use_id=f"{block.tool_use_id} {times}") if times > 1 else block

    def flush(self) -> None:
        self.history.extend(self.unsent)
        if self.reminders:
            self.history.extend([Message("system", [REMINDED] * self.reminders)])
        self.unsent, self.answer_id, self.reminders = [], None, 0

    def fork_from(self, origin: _Place) -> None:
        if not self.origin:
            self.origin = origin
            self.unsent += origin.messages[: origin.length]
            self.flush()

    def restart(self, preserved: list[_Said]) -> None:
        self.flush()
        self.history, self.calls = _LongHistory(), {}
        self.compacted, self.preserved = True, preserved

    def begin_turn(self, answered_at: float, model: str) -> None:
        self.flush()
        self.at = max(self.at, self.asked_at or answered_at)
        # The client does not announce a sub-agent's compaction.
        is_announced = self.compacted and not self.hints.agent
        hints = replace(self.hints, compacted=True) if is_announced else self.hints
        self.turn = RecordedTurn(
            hints, self.history, self.at, self.cache_life, self.compacted, model
        )
        self.compacted, self.asked_at = False, None

    def bill(self, usage: Usage, line: Line) -> None:
        """Each of an answer's lines has its usage, as far as the stream had got."""
        turn = self.turn
        if not turn or (usage.output, usage.prompt) <= (turn.usage.output, turn.usage.prompt):
            return
        if usage.cache_creation_1h:
            self.cache_life = LONG_LIFE
        elif asked := _LIVES.get(string(line.prompt_cache_requested)):
            self.cache_life = asked
        elif usage.cache_creation:
            self.cache_life = SHORT_LIFE
        turn.usage, turn.cache_life = usage, self.cache_life


class SessionReader:
    """It keeps ids and the outline of each history, and no text."""

    def __init__(
        self, recording: Recording, unreadable: list[OSError], paid_for: set[int] | None = None
    ) -> None:
        """`paid_for` has a hash of each answer of the sessions read so far, and gains ours."""
        self.skipped_lines = 0
        self.folder = ""
        self._paid_for = set() if paid_for is None else paid_for
        self._recording = recording
        self._unreadable = unreadable
        self._conversations: dict[str, _Conversation] = {}
        self._places: dict[str, _Place] = {}
        self._fork_points = {transcript.fork_point for transcript in recording.transcripts}
        self._nameless = "sidechain"
        self._clock: float | None = None

    def turns(self, on_read: Callable[[int], object] = lambda size: None) -> Iterator[RecordedTurn]:
        """Each conversation's in order. Use a turn before asking for the next."""
        for transcript in self._recording.transcripts:
            try:
                for line in read_lines(transcript.path):
                    if line is None:
                        self.skipped_lines += 1
                    else:
                        yield from self._read(line, transcript)
            except OSError as error:
                self._unreadable.append(error)
            for conversation in self._conversations.values():
                yield from self._finish(conversation)
                conversation.flush()
            self._conversations.clear()
            on_read(transcript.size)
        self._places.clear()

    def _read(self, line: Line, transcript: Transcript) -> Iterator[RecordedTurn]:
        if line.type in ("user", "assistant") and not (line.message and line.message.content):
            self.skipped_lines += 1
            return
        if not line.uuid and line.type not in _OF_USE:
            return
        self.folder = self.folder or line.cwd or ""
        conversation = self._conversation_of(line, transcript)
        earlier = self._places.get(line.uuid or "")
        if earlier and earlier.conversation is conversation:
            return
        said = None
        if line.type == "assistant" and line.message and line.message.model != _CLIENTS_OWN:
            answer_id = line.message.id or line.uuid or ""
            if answer_id != conversation.answer_id:
                yield from self._finish(conversation)
                self._begin(conversation, line, answer_id, transcript)
            conversation.add(said := _Said("assistant", answer_id, line.blocks))
            conversation.bill(_NO_USAGE.updated(line.message.usage), line)
        elif line.type == "user":
            said = _Said("user", None, line.blocks)
            for each in (said, *conversation.preserved):
                conversation.add(each)
            conversation.preserved = []
        elif line.type == "attachment":
            if (blocks := line.blocks) == [REMINDED]:
                conversation.reminders += 1  # routers pass over them, but a cache does not
            elif blocks:
                conversation.add(said := _Said("user", None, blocks))
        elif line.type == "api-request":
            conversation.asked_at = line.time
        elif line.subtype == "compact_boundary":
            yield from self._finish(conversation)
            self._compact(conversation, line)
        elif origin := self._places.get(line.parent_last_uuid or ""):
            conversation.fork_from(origin)
        if line.uuid:
            messages = conversation.history.messages
            count = len(messages) + len(conversation.unsent)
            self._places[line.uuid] = _Place(conversation, messages, count, said)
            conversation.uuids.append(line.uuid)

    def _conversation_of(self, line: Line, transcript: Transcript) -> _Conversation:
        agent = transcript.agent or line.agent_id or ""
        if line.is_sidechain and not agent:
            # The oldest clients name no agent, so only the chain of parents tells two apart.
            parent = self._places.get(line.parent_uuid or "")
            if parent and parent.conversation.hints.agent:
                return parent.conversation
            if line.uuid and all(block.type == "text" for block in line.blocks):
                self._nameless = line.uuid if line.type == "user" else self._nameless
            agent = self._nameless
        if agent not in self._conversations:
            session = self._recording.id.encode(errors="replace")
            hints = Hints(
                session_id=session,
                session=digest(session),
                agent=digest(agent.encode(errors="replace")),
                agent_type=transcript.agent_type,
                request_class=b"subagent" if agent else b"main",
                from_claude_code=True,
                is_unattended=(line.entrypoint or "").startswith("sdk-"),
            )
            self._conversations[agent] = _Conversation(hints)
        return self._conversations[agent]

    def _begin(
        self, conversation: _Conversation, line: Line, answer_id: str, transcript: Transcript
    ) -> None:
        """Forks and resumed sessions copy answers, which were paid for once."""
        is_copy = answer_id in conversation.answer_ids or self._is_inherited(line)
        conversation.answer_ids.add(answer_id)
        if origin := conversation.origin or self._places.get(line.uuid or ""):
            is_copy |= answer_id in origin.conversation.answer_ids
        if not is_copy and line.message and line.message.id:
            # With the size of its prompt, since some servers give the same id to many answers.
            known_by = hash((answer_id, _NO_USAGE.updated(line.message.usage).prompt))
            is_copy = known_by in self._paid_for
            self._paid_for.add(known_by)
        if is_copy:
            conversation.compacted = False
        else:
            self._clock = line.time or self._clock or transcript.modified
            conversation.begin_turn(self._clock, (line.message and line.message.model) or "")

    def _is_inherited(self, line: Line) -> bool:
        asker = line.request_session_id or line.session_id
        if line.forked_from or asker != line.session_id:
            return True
        return asker != self._recording.id and asker in self._recording.neighbours

    def _finish(self, conversation: _Conversation) -> Iterator[RecordedTurn]:
        turn, conversation.turn = conversation.turn, None
        if turn and turn.usage == _NO_USAGE:
            self.skipped_lines += 1
        elif turn:
            yield turn

    def _compact(self, conversation: _Conversation, boundary: Line) -> None:
        kept = boundary.compact_metadata and boundary.compact_metadata.preserved_messages
        places = {uuid: self._places.get(uuid) for uuid in (kept.uuids if kept else ())}
        preserved = {uuid: place.said for uuid, place in places.items() if place and place.said}
        conversation.restart(list(preserved.values()))
        # Let go of the old history, but still know its lines if they come again.
        nowhere = _Place(conversation, [], 0, None)
        for uuid in set(conversation.uuids) - self._fork_points:
            self._places[uuid] = (
                nowhere._replace(said=preserved[uuid]) if uuid in preserved else nowhere
            )
        conversation.uuids = []
