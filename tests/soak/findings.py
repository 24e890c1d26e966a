"""What a run has seen: counts of what happened, and the faults that fail it."""

from collections import Counter, defaultdict

EXAMPLES = 3  # kept of each kind of fault

# Each run must have counted these, however short it is.
FEATURES = (
    *("whole answers to Codex, relayed", "whole answers to Codex, translated"),
    *("whole answers to a Chat client", "calls on a WebSocket: continued"),
    *("calls that were gzipped", "calls with a Console login", "turns captured"),
    "token refreshes",
)


class Findings:
    def __init__(self, say=lambda line: None):
        self.say = say
        self.counts = Counter()
        self.faults = Counter()
        self.examples = defaultdict(list)

    def count(self, what, times=1):
        self.counts[what] += times

    def fault(self, kind, example):
        self.faults[kind] += 1
        if self.faults[kind] <= EXAMPLES:
            self.examples[kind].append(str(example))
            self.say(f"FAULT: {kind}: {example}")
