"""What lower layers note about a turn. They count nothing: `insight` reads these at its end."""

from typing import dataclass_transform

from msgspec import Struct


@dataclass_transform(frozen_default=True)
class Fact(Struct, frozen=True):
    pass


Facts = list[Fact]
