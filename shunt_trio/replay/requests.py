"""Rebuilds the requests that a session made, from its transcripts.

Claude Code writes an answer as one line for each block, and a tool may finish before the answer
does. So a request and its answer are known in full only when the next answer begins.
"""

from collections.abc import Callable, Iterator, Sequence

from msgspec import Raw, Struct
from msgspec.structs import replace

from shunt_trio.replay.transcripts import (
    REMINDED,
    Line,
    LineMessage,
    Recording,
    Transcript,
    read_lines,
)
from shunt_trio.wire.hints import Hints, digest
from shunt_trio.wire.markers import LONG_LIFE, SHORT_LIFE
from shunt_trio.wire.message import Block, History, Message, string
from shunt_trio.wire.rawjson import ABSENT
from shunt_trio.wire.usage import BYTES_PER_TOKEN, Usage

_LIVES = {"5m": SHORT_LIFE, "1h": LONG_LIFE}
_NO_USAGE = Usage()
_CLIENTS_OWN = "<synthetic>"  # the model of a notice that no request stands behind
_OF_USE = {"user", "assistant", "attachment", "system", "api-request", "fork-context-ref"}


class _LongHistory(History):
    """A history that keeps its batches and tool names at hand.

    A router would otherwise walk the whole history for them at each turn, which is quadratic.
    """

    def __init__(self) -> None:
        self.tools_called: set[str] = set()
        self._batches: list[Message] = []
        super().__init__()

    def extend(self, messages: Sequence[Message], ids: list[str] | None = None) -> None:
        """Add messages to the end of the history."""
        ids = []
        for message in messages:
            if message.role == "assistant":
                self.tools_called.update([call.name or "" for call in message.calls])
                continue
            results = message.results
            if results:
                self._batches.append(message)
                ids += [result.tool_use_id or "" for result in results]
        super().extend(messages, ids)

    def latest_batches(self) -> Iterator[Message]:
        """Return the messages that hold tool results, newest first."""
        return reversed(self._batches)


class RecordedTurn(Struct, gc=False):
    """One request and its answer. Its `history` goes on growing after the next turn."""

    hints: Hints
    history: _LongHistory
    at: float  # Unix time
    cache_life: int  # seconds
    compacted: bool  # it is the first turn after a compaction
    model: str  # that the answer named
    effort: str  # that the request asked for, if the transcript says
    usage: Usage = _NO_USAGE


class _Said(Struct, gc=False):
    """What one line adds to a conversation."""

    role: str
    answer_id: str | None
    blocks: list[Block]


class _Place(Struct, gc=False):
    """Where a line went in its conversation.

    A fork starts from such a place, and a compaction may keep what the line said.
    """

    conversation: "_Conversation"
    messages: list[Message]
    length: int
    said: _Said | None


class _Answer:
    """Works out what an answer used, from its lines.

    Each line has the usage as far as the stream had got. Where lines disagree, the last one wins.
    """

    def __init__(self) -> None:
        self.reported = _NO_USAGE
        self.asked_life = ABSENT
        self._last_report = ABSENT
        self._has_stopped = False
        self._written_bytes = 0

    def read(self, line: Line, message: LineMessage) -> None:
        """Take in the answer's next line."""
        if message.stop_reason is None:
            self._written_bytes += message.written_bytes
        else:
            self._has_stopped = True
        self.asked_life = line.prompt_cache_requested or self.asked_life
        if message.usage != self._last_report:
            self._last_report = message.usage
            usage = self.reported.updated(message.usage)
            if usage.prompt or not self.reported.prompt:  # a row of zeros is no report
                self.reported = usage

    def usage(self) -> Usage:
        """Return the answer's usage, with its output estimated if the final count is missing.

        A stream gives the final count together with its stop reason. Lines that were written before
        that have only a placeholder, so the output is then estimated from the length of the answer.
        """
        if self._has_stopped or self.reported == _NO_USAGE:
            return self.reported
        tokens = self._written_bytes // BYTES_PER_TOKEN
        is_short = self.reported.output < tokens
        return self.reported.with_output_of(tokens) if is_short else self.reported


class _Conversation:
    """One agent's history, as it is being rebuilt line by line."""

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
        self.answer = _Answer()
        self.at = float("-inf")
        self.asked_at: float | None = None
        self.cache_life = SHORT_LIFE
        self.compacted = False
        self.preserved: list[_Said] = []  # they follow the summary of a compaction

    def add(self, said: _Said) -> None:
        """Add a line's blocks to the messages that the next request will bring."""
        role, answer_id = said.role, said.answer_id
        if role == "assistant" and answer_id != self.answer_id:
            self.flush()
            self.answer_id = answer_id
        if not self.unsent or (role == "user" and self.unsent[-1].role != role):
            self.unsent.append(Message(role, []))
        content = self.unsent[0 if role == "assistant" else -1].content
        assert isinstance(content, list)
        for block in said.blocks:
            content.append(self._with_own_id(block) if block.id or block.tool_use_id else block)

    def _with_own_id(self, block: Block) -> Block:
        """Make the id of a call or a result unique, if an earlier call had the same.

        With a repeated id, a router would look through all the earlier results at each turn.
        """
        if block.type == "tool_use" and block.id is not None:
            times = self.calls.get(block.id, 0) + 1
            self.calls[block.id] = times
            return replace(block, id=f"{block.id} {times}") if times > 1 else block
        times = self.calls.get(block.tool_use_id or "", 0)
        return replace(block, tool_use_id=f"{block.tool_use_id} {times}") if times > 1 else block

    def flush(self) -> None:
        """Move the unsent messages into the history, as sending a request does."""
        if self.reminders:
            self.unsent.append(Message("system", [REMINDED] * self.reminders))
        if self.unsent:
            self.history.extend(self.unsent)
        self.unsent, self.answer_id, self.reminders = [], None, 0

    def fork_from(self, origin: _Place) -> None:
        """Start this history as a copy of another conversation's, up to the place `origin`."""
        if not self.origin:
            self.origin = origin
            self.unsent += origin.messages[: origin.length]
            self.flush()

    def restart(self, preserved: list[_Said]) -> None:
        """Begin a new history after a compaction. `preserved` will follow its summary."""
        self.flush()
        self.history, self.calls = _LongHistory(), {}
        self.compacted, self.preserved = True, preserved

    def begin_turn(self, answered_at: float, model: str, effort: str) -> None:
        """Note that a request was sent with the history so far, and that `model` answers it."""
        self.flush()
        self.at = max(self.at, self.asked_at or answered_at)
        # The client does not announce a sub-agent's compaction.
        is_announced = self.compacted and not self.hints.agent
        hints = replace(self.hints, compacted=True) if is_announced else self.hints
        self.turn = RecordedTurn(
            hints, self.history, self.at, self.cache_life, self.compacted, model, effort
        )
        self.compacted, self.asked_at = False, None

    def end_turn(self) -> RecordedTurn | None:
        """Return the turn whose answer was being read, if any, complete with its usage."""
        turn, self.turn = self.turn, None
        if turn:
            turn.usage = self.answer.usage()
            self.cache_life = self._life_of(turn.usage, self.answer.asked_life)
            turn.cache_life = self.cache_life
        self.answer = _Answer()
        return turn

    def _life_of(self, usage: Usage, asked: Raw) -> int:
        """Return how long a turn's cache lives. If the turn does not show that, as the last did."""
        if usage.cache_creation_1h:
            return LONG_LIFE
        unless_asked = SHORT_LIFE if usage.cache_creation else self.cache_life
        return _LIVES.get(string(asked), unless_asked)


class SessionReader:
    """Reads the turns of one session. It keeps ids and the outline of each history, and no text."""

    def __init__(
        self, recording: Recording, unreadable: list[OSError], paid_for: set[int] | None = None
    ) -> None:
        """Prepare to read `recording`. A file that cannot be read is added to `unreadable`.

        `paid_for` has a hash of each answer in the sessions that were read before. Those answers
        are passed over here, and this session's answers are added to it.
        """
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
        """Yield each conversation's turns in order. Use a turn before asking for the next.

        `on_read` is called with the size of each file that has been read.
        """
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
        """Take in one line, and yield the turn that it shows to be over, if any."""
        message = line.message
        if line.type in ("user", "assistant") and not (message and message.content):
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
        if line.type == "assistant" and message and message.model != _CLIENTS_OWN:
            answer_id = message.id or line.uuid or ""
            is_first_line = answer_id != conversation.answer_id
            if is_first_line:
                yield from self._finish(conversation)
            conversation.answer.read(line, message)
            if is_first_line:
                self._begin(conversation, line, answer_id, transcript)
            said = _Said("assistant", answer_id, line.blocks)
            conversation.add(said)
        elif line.type == "user":
            said = _Said("user", None, line.blocks)
            for each in (said, *conversation.preserved):
                conversation.add(each)
            conversation.preserved = []
        elif line.type == "attachment":
            blocks = line.blocks
            if blocks == [REMINDED]:
                conversation.reminders += 1  # routers pass over them, but a cache does not
            elif blocks:
                said = _Said("user", None, blocks)
                conversation.add(said)
        elif line.type == "api-request":
            conversation.asked_at = line.time
        elif line.subtype == "compact_boundary":
            yield from self._finish(conversation)
            self._compact(conversation, line)
        elif line.parent_last_uuid in self._places:
            conversation.fork_from(self._places[line.parent_last_uuid])
        if line.uuid:
            messages = conversation.history.messages
            count = len(messages) + len(conversation.unsent)
            self._places[line.uuid] = _Place(conversation, messages, count, said)
            conversation.uuids.append(line.uuid)

    def _conversation_of(self, line: Line, transcript: Transcript) -> _Conversation:
        """Return the conversation that a line belongs to, which may be a new one."""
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
        """Begin a turn at the first line of an answer, unless the answer is a copy.

        Forks and resumed sessions copy earlier answers, which were paid for only once.
        """
        is_copy = answer_id in conversation.answer_ids or self._is_inherited(line)
        conversation.answer_ids.add(answer_id)
        origin = conversation.origin or self._places.get(line.uuid or "")
        if origin:
            is_copy |= answer_id in origin.conversation.answer_ids
        if not is_copy and line.message and line.message.id:
            # With the size of its prompt, since some servers give the same id to many answers.
            known_by = hash((answer_id, conversation.answer.reported.prompt))
            is_copy = known_by in self._paid_for
            self._paid_for.add(known_by)
        if is_copy:
            conversation.compacted = False
        else:
            self._clock = line.time or self._clock or transcript.modified
            model = (line.message and line.message.model) or ""
            conversation.begin_turn(self._clock, model, string(line.effort))

    def _is_inherited(self, line: Line) -> bool:
        """Return whether the line says that it was copied from another session."""
        asker = line.request_session_id or line.session_id
        if line.forked_from or asker != line.session_id:
            return True
        return asker != self._recording.id and asker in self._recording.neighbours

    def _finish(self, conversation: _Conversation) -> Iterator[RecordedTurn]:
        """Yield the turn that was being read, if any. One without usage is counted as skipped."""
        turn = conversation.end_turn()
        if turn and turn.usage == _NO_USAGE:
            self.skipped_lines += 1
        elif turn:
            yield turn

    def _compact(self, conversation: _Conversation, boundary: Line) -> None:
        """Restart a conversation's history, with the messages that the compaction preserved."""
        kept = boundary.compact_metadata and boundary.compact_metadata.preserved_messages
        places = {uuid: self._places.get(uuid) for uuid in (kept.uuids if kept else ())}
        preserved = {uuid: place.said for uuid, place in places.items() if place and place.said}
        conversation.restart(list(preserved.values()))
        # Let go of the old history, but still know its lines if they come again.
        nowhere = _Place(conversation, [], 0, None)
        for uuid in set(conversation.uuids) - self._fork_points:
            self._places[uuid] = (
                replace(nowhere, said=preserved[uuid]) if uuid in preserved else nowhere
            )
        conversation.uuids = []
