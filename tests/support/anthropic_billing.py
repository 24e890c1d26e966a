"""Anthropic's prompt cache and its bill, by the documented rules. A token is four bytes."""

import hashlib
import json
from dataclasses import dataclass

from shunt_trio import clock
from tests.support.anthropic_streams import blocks_of

LOOKBACK = 20
_LIVES = {"5m": 300, "1h": 3600}
# Dollars for a million tokens of input and of output.
_PRICES = {"claude-haiku-4-5": (1, 5), "claude-sonnet-4-6": (3, 15), "claude-opus-4-8": (5, 25)}


@dataclass
class Charge:
    model: str
    input: int
    read: int
    written: dict  # by the marker's ttl
    output: int

    @property
    def prompt(self):
        return self.input + self.read + sum(self.written.values())

    @property
    def dollars(self):
        input_price, output_price = _PRICES[self.model]
        weighted = self.input + self.read / 10 + self.written["5m"] * 1.25 + self.written["1h"] * 2
        return (weighted * input_price + self.output * output_price) / 1e6

    @property
    def usage(self):
        return {
            "input_tokens": self.input,
            "cache_creation_input_tokens": sum(self.written.values()),
            "cache_read_input_tokens": self.read,
            "cache_creation": {
                f"ephemeral_{ttl}_input_tokens": n for ttl, n in self.written.items()
            },
            "output_tokens": self.output,
        }


@dataclass
class _Prefix:
    """The prompt up to and including one block."""

    digest: bytes
    tokens: int
    role: str
    marker: dict | None
    position: int  # a run of calls, or of results, takes one


def _prefixes(body):
    parts = [("tools", tool) for tool in body.get("tools", ()) if not tool.get("defer_loading")]
    parts += [("prompt", block) for block in blocks_of(body.get("system", []))]
    parts += [(m["role"], block) for m in body["messages"] for block in blocks_of(m["content"])]
    running, tokens, prefixes = hashlib.sha256(body["model"].encode()), 0, []
    position, previous = 0, None
    for role, block in parts:
        kind = block.get("type")
        position += kind != previous or kind not in ("tool_use", "tool_result")
        previous = kind
        bare = {key: value for key, value in block.items() if key != "cache_control"}
        encoded = json.dumps([role, bare], sort_keys=True).encode()
        running.update(encoded)
        tokens += len(encoded) // 4
        prefixes.append(
            _Prefix(running.digest(), tokens, role, block.get("cache_control"), position)
        )
    prefixes[-1].marker = prefixes[-1].marker or body.get("cache_control")
    return prefixes


def count_tokens(body):
    return _prefixes(body)[-1].tokens


class Billing:
    """Without `bookmarks`, only the last marker among the messages has any effect."""

    def __init__(self, bookmarks=True):
        self.charges = []
        self._bookmarks = bookmarks
        self._entries = {}  # digest: (last use, life)

    @property
    def total(self):
        return sum(charge.dollars for charge in self.charges)

    def charge(self, body, content):
        prefixes, now = _prefixes(body), clock.now()
        marked = [at for at, prefix in enumerate(prefixes) if prefix.marker]
        if not self._bookmarks:
            fixed = [at for at in marked[:-1] if prefixes[at].role in ("tools", "prompt")]
            marked = fixed + marked[-1:]
        read = max((self._look_back(prefixes[: at + 1], now) for at in marked), default=0)
        written, covered = dict.fromkeys(_LIVES, 0), read
        for prefix in (prefixes[at] for at in marked):
            ttl = prefix.marker.get("ttl", "5m")
            self._entries[prefix.digest] = (now, _LIVES[ttl])
            written[ttl] += max(prefix.tokens - covered, 0)
            covered = max(covered, prefix.tokens)
        output = len(json.dumps(content)) // 4
        charge = Charge(body["model"], prefixes[-1].tokens - covered, read, written, output)
        self.charges.append(charge)
        return charge

    def _look_back(self, prefixes, now):
        for prefix in reversed(
            [p for p in prefixes if prefixes[-1].position - p.position < LOOKBACK]
        ):
            used, life = self._entries.get(prefix.digest, (now, -1))
            if now - used <= life:
                self._entries[prefix.digest] = (now, life)
                return prefix.tokens
        return 0
