"""Whether a conversation may use the capable tier because its allowances have room to spare.

Quota that is not used expires, so `adaptive` spends what is spare on the capable model. A change
of tier rewrites the prompt cache. So a conversation starts to use room only when its cache is cold,
since a switch then costs nothing. It stops at the user's next prompt, or at once near a limit.
"""

from enum import StrEnum, auto

from msgspec import Struct

from shunt_trio.config.resolved import Backend
from shunt_trio.config.routers import Adaptive
from shunt_trio.cost.allowances import NEAR_LIMIT, Allowance
from shunt_trio.cost.prices import Payer
from shunt_trio.routing.base import Tier, Turn
from shunt_trio.routing.state import State
from shunt_trio.routing.state.pins import Pin


class Room(StrEnum):
    """What the allowances of the capable tier mean for one turn."""

    NOT_PACED = auto()  # by the router's `pace` key, this payer gets no room
    ON_PACE = auto()
    UNTIL_PROMPT = auto()  # the room has gone, but the current prompt may finish with it
    CACHE_IS_WARM = auto()  # there is room, but moving up now would lose the cache
    OFF_PACE = auto()
    OVERAGE = auto()
    NEAR_LIMIT = auto()

    @property
    def is_used(self) -> bool:
        """Whether the turn gets the capable tier for it."""
        return self in (Room.ON_PACE, Room.UNTIL_PROMPT)

    @property
    def is_lacking(self) -> bool:
        """Whether an allowance is what keeps the turn from the capable tier."""
        return self in (Room.OFF_PACE, Room.OVERAGE, Room.NEAR_LIMIT)


class Pace(Struct, frozen=True, gc=False, omit_defaults=True):
    """How a turn stood with its allowances."""

    room: Room
    limit: str = ""  # the name of the allowance that has no room, if there is one
    used: float = 0.0  # the fraction of it
    # When all allowances will have room, if use stops now. None if that would give the turn none.
    back_at: float | None = None


def pace_of(turn: Turn, pin: Pin | None, capable: Backend, rules: Adaptive, state: State) -> Pace:
    """Return how `turn` stands with the allowances that bind `capable`."""
    payer = turn.wallet.payer(capable)
    windows = turn.wallet.allowances(capable)
    if rules.pace == "never":
        windows = [window for window in windows if window.is_budget]
    is_subscriber = payer in (Payer.SUBSCRIPTION, Payer.OVERAGE)
    is_paced = rules.pace == "always" or (rules.pace == "subscription" and is_subscriber)
    short = [window for window in windows if not window.has_room(turn.now)]
    near_limit = [window for window in windows if window.used >= NEAR_LIMIT]
    is_prompt = turn.history.is_human_turn

    if near_limit:
        room = Room.NEAR_LIMIT
    elif is_paced and payer is Payer.OVERAGE:
        room = Room.OVERAGE
    elif is_paced and not short:
        was_misjudged = bool(pin and pin.was_guessed and is_prompt)
        is_using_room = pin and pin.tier is Tier.CAPABLE and (pin.has_room or pin.gave_up_room)
        if is_using_room or was_misjudged or state.conversation(turn).cache.is_cold(turn.prompt):
            return Pace(Room.ON_PACE)
        return Pace(Room.CACHE_IS_WARM)
    elif pin and pin.has_room and not is_prompt:
        room = Room.UNTIL_PROMPT
    elif is_paced:
        room = Room.OFF_PACE
    else:
        return Pace(Room.NOT_PACED)

    times = [window.room_at for window in short]
    if payer is Payer.OVERAGE:
        # The budget binds the subscription only while its overage lasts.
        times = [window.room_at for window in short if not window.is_budget]
        times.append(turn.wallet.overage_ends(capable) or turn.now)
    back_at = round(max(times) - turn.now + turn.unix_time) if is_paced and times else None
    tightest: Allowance | None = max(near_limit or short, key=_room_at, default=None)
    if tightest is None or room is Room.OVERAGE:
        return Pace(room, back_at=back_at)
    return Pace(room, tightest.name, tightest.used, back_at)


def _room_at(window: Allowance) -> float:
    return window.room_at
