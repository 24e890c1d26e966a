"""What lower layers note about a turn. They count nothing: `insight` reads these at its end."""

from msgspec import Struct


class Fact(Struct, frozen=True):
    pass


Facts = list[Fact]
