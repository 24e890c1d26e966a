"""Writes transcripts as Claude Code does: a line for each block of an answer and each result."""

import itertools
import json
from datetime import UTC, datetime
from uuid import UUID

from tests.support.anthropic_streams import text, tool_use
from tests.support.conversation import DECLINED, tool_result

START = 1_770_000_000
_numbers = itertools.count(1)


def fresh_id():
    return str(UUID(int=next(_numbers) * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128))


class Scribe:
    """Each method gives the scribe back. `fields` go in every line."""

    def __init__(self, session=None, *, start=START, ttl="5m", **fields):
        self.session = session or fresh_id()
        self.now, self.tokens, self.lines = start, 20_000, []
        self.ttl, self._fields = ttl, fields

    def line(self, type, **fields):
        stamp = datetime.fromtimestamp(self.now, UTC).isoformat(timespec="milliseconds")
        common = {
            "parentUuid": self.lines[-1]["uuid"] if self.lines else None,
            "isSidechain": False,
            "type": type,
            "uuid": fresh_id(),
            "timestamp": stamp.replace("+00:00", "Z"),
            "sessionId": self.session,
        }
        self.lines.append(common | self._fields | fields)
        return self

    def say(self, content="Fix the build.", **fields):
        return self.line("user", message={"role": "user", "content": content}, **fields)

    def answer(
        self,
        *blocks,
        prompt=None,
        cached=0,
        output=100,
        model="claude-auto",
        id=None,
        stop_reason="end_turn",
        **fields,
    ):
        self.tokens = self.tokens + 1000 if prompt is None else prompt
        usage = {
            "input_tokens": 0,
            "cache_creation_input_tokens": self.tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation": {f"ephemeral_{self.ttl}_input_tokens": self.tokens - cached},
            "output_tokens": output,
        }
        message = {"id": id or f"msg_{next(_numbers)}", "role": "assistant", "model": model}
        message["stop_reason"] = stop_reason
        for block in blocks or [text("Done.")]:
            self.line("assistant", message=message | {"content": [block], "usage": usage}, **fields)
        return self

    def call(self, *calls, opening=(), result="ok", **options):
        """An answer of (name, failed) calls, and the results of those where that is not None.

        A third item, "declined", is a call that the user turned down.
        """
        uses = [tool_use(name, f"toolu_{next(_numbers)}") for name, *_ in calls]
        self.answer(*opening, *uses, **options)
        for use, (_, failed, *declined) in zip(uses, calls, strict=True):
            if failed is not None:
                self.say([tool_result(use["id"], DECLINED if declined else result, failed=failed)])
        return self

    def play(self, notation):
        """In the notation of `conversation.history`, ten seconds a turn."""
        for word in notation.split():
            if word == "text":
                self.answer().say("Go on.")
            else:
                self.call(*((name.rstrip("!"), name.endswith("!")) for name in word.split("+")))
            self.wait(10)
        return self

    def wait(self, seconds):
        self.now += seconds
        return self

    def compact(self, keeping=0):
        kept = [line["uuid"] for line in self.lines[len(self.lines) - keeping :]]
        metadata = {"trigger": "auto", "preservedMessages": {"uuids": kept}}
        self.line("system", subtype="compact_boundary", compactMetadata=metadata)
        return self.say("A summary.", isCompactSummary=True)

    def dump(self):
        return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in self.lines)

    def save(self, folder, name=None):
        path = folder / f"{name or self.session}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.dump())
        return path


def session(notation="", **options):
    """A prompt, the exchanges of `notation`, and a last answer."""
    return Scribe(**options).say().play(notation).answer()


def outline(history):
    """All that a router reads of a history, as in "you|Read Bash|ok error you"."""

    def words(message):
        yield from (call.name for call in message.calls)
        yield from sorted(("error" if r.failed else "ok" for r in message.results), reverse=True)
        yield from ["you"] * message.is_human

    return "|".join(" ".join(words(m)) for m in history.messages if m.role != "system")
