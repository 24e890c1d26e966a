"""Whether one process's memory and open files stay flat over a long stretch of turns.

The first half of the stretch is left for its bounded tables to fill. Of the second, the first and
the last third are compared, by their medians: one flood from an upstream lifts a few samples.
"""

from statistics import median
from typing import NamedTuple

SAMPLES = 300
SHORTEST_STRETCH = 20_000  # turns; in fewer, nothing has settled
MAX_GROWTH = {"megabytes": 4, "files": 16}


class Sample(NamedTuple):
    turns: int
    megabytes: float
    files: int


def levels(samples, name):
    """Early and late in the second half."""
    values = [getattr(sample, name) for sample in samples[len(samples) // 2 :]]
    third = len(values) // 3
    return median(values[:third]), median(values[-third:])


def check(samples, findings):
    for name, allowed in MAX_GROWTH.items():
        early, late = levels(samples, name)
        findings.say(f"{name} in the second half of the long stretch: {early:.1f}, then {late:.1f}")
        if late - early > allowed:
            findings.fault(f"{name} are not flat", f"from {early:.1f} to {late:.1f}")
