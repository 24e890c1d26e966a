"""Seeded damage to good input. `FUZZ_TIMES=100 pytest tests/fuzz` does that much more."""

import json
import os
import random

TIMES = int(os.environ.get("FUZZ_TIMES", "1"))

# The names in capitals stand for what `json.dumps` cannot write.
_SPLICES = {b"NOT_UTF8": b"\xff", b'"TOO_BIG"': b"1e999", b'"DEEP"': b"[" * 1200 + b"]" * 1200}
_NUMBERS = [0, -1, 1, 0.5, -0.0, 1e-320, 1e308, -1e308, 2**31, 2**63, -(2**63), 10**400, "TOO_BIG"]
_TEXTS = ["", " ", "a", "é", "/", "..", "\x00", "\r\n", "\x1b[2J", "\ud83d", "x" * 5000, "NOT_UTF8"]
_OTHERS = [None, True, False, [], {}, [[]], [None], {"": {}}, "DEEP"]

HEADER_VALUES = [
    *"0 1 -1 0.5 100 1e308 1e999 -1e999 1e-320 nan inf -inf 1_0 0x10 . 1. + T ms 6m0s 1d1d".split(),
    *"2026-01-01T00:00:00Z 0001-01-01T00:00:00+23:59 9999-12-31T23:59:59 0001-01-01T00:00".split(),
    *("Wed, 21 Oct 2026 07:28:00 GMT", "1 Jan 99999999999 0:0 GMT", "1 Jan 2026 0:0 +99999999999"),
    *("", "a b", "é", "٣", "9" * 400, "9" * 5000, "allowed", "identity", "gzip"),
]


def rounds(count):
    """The dice of each round. A failure prints its round's seed last."""
    for seed in range(count * TIMES):
        print("seed", seed)
        yield random.Random(seed)


def damaged(value, dice, rate):
    """Each part is replaced, or left out, with the chance `rate`. Most often its type stays."""
    if dice.random() < rate:
        alike = {str: _TEXTS, int: _NUMBERS, float: _NUMBERS}.get(type(value), _OTHERS)
        return dice.choice(alike if dice.random() < 0.7 else _NUMBERS + _TEXTS + _OTHERS)
    if isinstance(value, list):
        return [damaged(each, dice, rate) for each in value if dice.random() > rate / 3]
    if isinstance(value, dict):
        kept = [name for name in value if dice.random() > rate / 3]
        return {name: damaged(value[name], dice, rate) for name in kept}
    return value


def garbled(data, dice):
    """With a few bytes cut out, repeated or put in."""
    at = dice.randrange(len(data) + 1)
    before, after = data[:at], data[at:]
    added = dice.choice([b"", before[-9:], dice.randbytes(2), *(bytes([c]) for c in b'"\\\n%&=#?')])
    return before + added + after[dice.choice([0, 1, 5, len(after)]) :]


def odd_json(value, dice):
    data = json.dumps(damaged(value, dice, dice.choice([0, 0.03, 0.1, 0.3]))).encode()
    for name, splice in _SPLICES.items():
        data = data.replace(name, splice)
    return garbled(data, dice) if dice.random() < 0.1 else data


def odd_headers(headers, dice, rate=0.3):
    return {
        name: dice.choice(HEADER_VALUES) if dice.random() < rate else value
        for name, value in headers.items()
        if dice.random() > rate / 3
    }
