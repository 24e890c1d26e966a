"""Facts are what the lower layers record about a turn while it runs.

Those layers count nothing themselves. The ledger, the metrics and the log read the facts when the
turn is over.
"""

from typing import dataclass_transform

from msgspec import Struct


@dataclass_transform(frozen_default=True)
class Fact(Struct, frozen=True):
    """The base class of every record of something that happened during a turn."""


Facts = list[Fact]
