"""Growing agent sessions, as the bytes that Claude Code would send. Seeded, so runs compare."""

import itertools
import random
import uuid
from dataclasses import dataclass, replace
from functools import cache

from tests.support import conversation
from tests.support.anthropic_streams import compact, text, thinking, tool_use
from tests.support.conversation import assistant, marked, system, tool_result, user

KB, MB = 1000, 1_000_000
_SMALLEST_EXCHANGE = 200
_SYLLABLES = [first + vowel for first in "bcdfghklmnprstvw" for vowel in "aeiou"]
_VOCABULARY = (
    30_000  # with this many words, a request compresses about three times, as real ones do
)
_LINES = [
    "def {0}_{1}(self, {2}: int = {n}) -> str:",
    '    """Gives the {0} of a {1}, or "{2}" when there is none."""',
    '    {0} = re.compile(r"\\s+{1}\\d{{2}}").sub("\\n", {2})',
    "    if {0}.{1} is not None and len({2}) > {n}:",
    "        return {{'{0}': {1}[{n}], \"{2}\": True}}",
    "\tfor {0} in self._{1}s:",
    "    {0}.append({1}({2}, timeout={n}))",
    "",
]
_FOREIGN = "    # {0} → {1}: déjà vu, 日本語 ✓"


@dataclass
class Turn:
    session: str
    ticket: str  # in the last tool result, for the mock to echo
    body: bytes
    is_timed: bool = True
    asks_for_capable: bool = False


@cache
def _vocabulary():
    """Made-up words, and their cumulative weights: as in real text, a few are very common."""
    chance = random.Random(0)
    ranks = range(1, _VOCABULARY + 1)
    words = ["".join(chance.choices(_SYLLABLES, k=chance.randint(2, 3))) for _ in ranks]
    return words, list(itertools.accumulate(rank**-0.9 for rank in ranks))


def _words(chance, count):
    words, weights = _vocabulary()
    return chance.choices(words, cum_weights=weights, k=count)


def _prose(chance, size):
    return " ".join(_words(chance, size // 6 + 1)) + "."


@cache
def _listing():
    chance = random.Random(0)
    forms = chance.choices([*_LINES, _FOREIGN], [6] * len(_LINES) + [1], k=5000)
    lines = (form.format(*_words(chance, 3), n=chance.randrange(999)) for form in forms)
    return [f"{number}\t{line}" for number, line in enumerate(lines, 1)]


def _code(chance, lines):
    start = chance.randrange(len(_listing()) - lines)
    return "\n".join(_listing()[start : start + lines])


def _tool(chance, name):
    fields = {
        word: {"type": "string", "description": _prose(chance, 150)} for word in _words(chance, 5)
    }
    schema = {"type": "object", "properties": fields, "additionalProperties": False}
    return {"name": name, "description": _prose(chance, 1850), "input_schema": schema}


def _exchange(chance, step, ticket):
    """Work that goes well, so that every router keeps to its efficient tier."""
    name, path = ("Read", "Edit", "Bash")[step % 3], f"/project/{_words(chance, 1)[0]}.py"
    input, lines = {
        "Read": ({"file_path": path}, chance.randint(30, 140)),
        "Edit": ({"file_path": path, "old": _code(chance, 4), "new": _code(chance, 6)}, 8),
        "Bash": ({"command": f"grep -n '{_words(chance, 1)[0]}' {path}"}, chance.randint(5, 50)),
    }[name]
    call = tool_use(name, f"toolu_{chance.randbytes(12).hex()}", **input)
    said = [thinking(_prose(chance, 250))] if step % 2 else [text(_prose(chance, 80))]
    result = tool_result(call["id"], f"{_code(chance, lines)}\n{ticket}")
    return [assistant(*said, call), user(result)]


def _small_exchange(chance, step, ticket):
    call = tool_use("Edit", f"toolu_{chance.randbytes(4).hex()}")
    return [assistant(call), user(tool_result(call["id"], ticket))]


class _Session:
    def __init__(self, seed, *, is_small, has_system_messages):
        self._chance = chance = random.Random(seed)
        self._id = str(uuid.UUID(bytes=chance.randbytes(16), version=4))
        self._exchange = _small_exchange if is_small else _exchange
        self._has_system_messages = has_system_messages
        body = conversation.request([user("@")], marker=None)
        if is_small:
            body |= {"system": [text("Be brief.")], "tools": [conversation.tool("Edit")]}
            del body["metadata"], body["context_management"]
        else:
            names = "Agent Ask Bash Edit Fetch Glob Grep Plan Read Search Skill Todo Write".split()
            cached = {"cache_control": conversation.MARKER}
            body["system"][1:] = [text(_prose(chance, size)) | cached for size in (60, 7000)]
            body["tools"] = [_tool(chance, name) for name in names]
        self._head, self._tail = compact(body).split(compact(user("@")))
        self._messages, self._last, self._step = [], None, 0
        self.size = len(self._head) + len(self._tail)
        self._add(user(f"{self._id[:8]} {_prose(chance, 20 if is_small else 600)}"))
        if has_system_messages:
            self._add(system(_prose(chance, 5000)))

    def _add(self, message):
        self._messages.append(compact(message))
        self._last = message
        self.size += len(self._messages[-1]) + 1

    def grow(self):
        self._step += 1
        self._ticket = f"ticket-{self._id[:8]}-{self._step:05}"
        for message in self._exchange(self._chance, self._step, self._ticket):
            self._add(message)
        if self._has_system_messages and self._step % 4 == 0:
            self._add(system(_prose(self._chance, 200)))

    def turn(self, is_timed=True):
        messages = b",".join([*self._messages[:-1], compact(marked(self._last))])
        return Turn(self._id, self._ticket, self._head + messages + self._tail, is_timed)


def changing_tier(size):
    """Every other turn asks for the capable tier, so each needs a bookmark."""
    for turns in sessions(size):
        for turn in turns[1::2]:
            turn.body = turn.body.replace(b'"effort":"high"', b'"effort":"max"')
            turn.asks_for_capable = True
        yield turns


def unseen(size):
    """Each turn is the first of its session, as after `--resume`, so all of it is parsed."""
    for turns in sessions(size):
        yield [replace(turn, session=str(uuid.uuid4()), is_timed=True) for turn in turns]


def sessions(size, *, has_system_messages=False):
    """Endless lists of turns of about `size` bytes.

    A session's first turn brings the whole history at once and is not timed; each later one adds
    an exchange.
    """
    is_small, margin = size < 50 * KB, min(size // 10, 30 * KB)
    start = size - margin - _SMALLEST_EXCHANGE
    for seed in itertools.count():
        session = _Session(seed, is_small=is_small, has_system_messages=has_system_messages)
        session.grow()
        while session.size < start:
            session.grow()
        turns = [session.turn(is_timed=False)]
        while True:
            session.grow()
            if session.size > size + margin:
                break
            turns.append(session.turn())
        yield turns
