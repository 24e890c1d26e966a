"""A conversation, indexed so that questions about its end need not walk all of it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from shunt_trio.wire.message import Message


class History:
    """The server builds one for each request; replay extends one turn by turn."""

    def __init__(self, messages: Sequence[Message] = ()) -> None:
        self.messages: list[Message] = []
        self.depth = 0
        self.result_counts: Counter[str | None] = Counter()
        self.extend(messages)

    def extend(self, messages: Sequence[Message]) -> None:
        self.messages += messages
        roles = [message.role for message in messages]
        self.depth += roles.count("user") + roles.count("assistant")
        # `Message.results`, unrolled: this is the one loop over every block of every turn.
        self.result_counts.update(
            [
                block.tool_use_id
                for message in messages
                if message.role == "user" and isinstance(message.content, list)
                for block in message.content
                if block.type == "tool_result" and block.tool_use_id is not None
            ]
        )

    def latest(self, role: str) -> Iterator[Message]:
        return (message for message in reversed(self.messages) if message.role == role)

    def latest_batches(self) -> Iterator[Message]:
        """The messages that hold tool results, newest first."""
        return (message for message in self.latest("user") if message.results)

    def first(self, role: str) -> Message:
        return next((message for message in self.messages if message.role == role), Message())

    @property
    def is_human_turn(self) -> bool:
        spoken = (message for message in reversed(self.messages) if message.role != "system")
        return next(spoken, Message()).is_human
