"""What lower layers record of a turn, as it goes.

They count nothing themselves. The ledger, the metrics and the log read the facts when it is over.
"""

from typing import dataclass_transform

from msgspec import Struct


@dataclass_transform(frozen_default=True)
class Fact(Struct, frozen=True):
    pass


Facts = list[Fact]
