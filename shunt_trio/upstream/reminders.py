"""`role: "system"` messages, for a backend that takes them only as text on the user's side."""

from collections import defaultdict

from msgspec import Raw

from shunt_trio.wire.message import REMINDER, Message, content_of, with_blocks
from shunt_trio.wire.rawjson import is_string, raw
from shunt_trio.wire.request import Request

_OPEN, _CLOSE = f'"{REMINDER}\\n'.encode(), b'\\n</system-reminder>"'


def system_messages_as_reminders(request: Request) -> Request:
    messages = request.messages
    notes = {at: _reminders(m) for at, m in enumerate(messages) if m.role == "system"}
    if not notes:
        return request
    rebuilt: dict[int, Raw] = dict(enumerate(request.raw_messages()))
    leading: defaultdict[int, list[Raw]] = defaultdict(list)
    trailing: defaultdict[int, list[Raw]] = defaultdict(list)
    for first, last in _runs(notes):
        blocks = [block for at in range(first, last + 1) for block in notes[at]]
        before = messages[first - 1] if first else Message()
        after = messages[last + 1] if last + 1 < len(messages) else Message()
        for at in range(first + 1, last + 1):
            del rebuilt[at]
        if before.role == "user" and not after.results:
            trailing[first - 1] += blocks
        elif after.role == "user":
            leading[last + 1] += blocks
        elif blocks:
            rebuilt[first] = raw({"role": "user", "content": blocks})
            continue
        del rebuilt[first]
    for at in leading.keys() | trailing.keys():
        content = content_of(rebuilt[at])
        # Results must come first in their message, straight after their calls.
        results = [n for n, block in enumerate(messages[at].blocks) if block.type == "tool_result"]
        cut = results[-1] + 1 if results else 0
        content[cut:cut] = leading[at]
        rebuilt[at] = with_blocks(rebuilt[at], content + trailing[at])
    return request.replace(messages=list(rebuilt.values()))


def _runs(indexes: dict[int, list[Raw]]) -> list[tuple[int, int]]:
    """The first and the last of each run of neighbours."""
    firsts = [at for at in indexes if at - 1 not in indexes]
    return list(zip(firsts, [at for at in indexes if at + 1 not in indexes], strict=True))


def _reminders(message: Message) -> list[Raw]:
    """Only text has a form on the user's side. A marker on anything else moves to the text."""
    blocks: list[dict[str, object]] = []
    for block in message.blocks:
        if block.type == "text" and is_string(block.text):
            text = bytes(block.text)
            text = text if text.startswith(_OPEN[:-2]) else _OPEN + text[1:-1] + _CLOSE
            blocks.append({"type": "text", "text": Raw(text)})
        if block.marked and blocks:
            blocks[-1]["cache_control"] = block.cache_control
    return [raw(block) for block in blocks]
