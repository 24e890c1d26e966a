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
    NO_LIMIT_KNOWN = auto()  # as before a subscription's first answer, which counts as room
    UNTIL_PROMPT = auto()  # the room has gone, but the current prompt may finish with it
    CACHE_IS_WARM = auto()  # there is room, but moving up now would lose the cache
    OFF_PACE = auto()
    OVERAGE = auto()
    NEAR_LIMIT = auto()

    @property
    def is_used(self) -> bool:
        """Whether the turn gets the capable tier because there is quota to spare."""
        return self in (Room.ON_PACE, Room.NO_LIMIT_KNOWN, Room.UNTIL_PROMPT)

    @property
    def is_lacking(self) -> bool:
        """Whether an allowance is what keeps the turn from the capable tier."""
        return self in (Room.OFF_PACE, Room.OVERAGE, Room.NEAR_LIMIT)


class Pace(Struct, frozen=True, gc=False, omit_defaults=True):
    """Whether a turn had quota to spare and, if not, which allowance was short and until when."""

    room: Room
    limit: str = ""  # the name of the allowance that has no room, if there is one
    used: float = 0.0  # the fraction of it
    # The Unix time when all allowances will have room, if use stops. None if the payer gets none.
    back_at: float | None = None


def pace_of(turn: Turn, pin: Pin | None, capable: Backend, rules: Adaptive, state: State) -> Pace:
    """Return whether `turn` may spend spare quota on the `capable` backend, and if not, why not."""
    payer = turn.wallet.payer(capable)
    windows = turn.wallet.allowances(capable)
    if rules.pace == "never":
        windows = [window for window in windows if window.is_budget]
    is_subscriber = payer in (Payer.SUBSCRIPTION, Payer.OVERAGE)
    is_paced = rules.pace == "always" or (rules.pace == "subscription" and is_subscriber)
    near_limit = [window for window in windows if window.used >= NEAR_LIMIT]
    short = [window for window in windows if not window.has_room(turn.now)]
    may_finish_prompt = bool(pin and pin.has_room and not turn.history.is_human_turn)

    if not is_paced:
        if near_limit:
            return _held_back(Room.NEAR_LIMIT, near_limit, None)
        return Pace(Room.UNTIL_PROMPT if may_finish_prompt else Room.NOT_PACED)
    if payer is not Payer.OVERAGE and not short:
        if not _may_use_room(turn, pin, state):
            return Pace(Room.CACHE_IS_WARM)
        return Pace(Room.ON_PACE if windows else Room.NO_LIMIT_KNOWN)

    # A budget binds a subscription only while its overage lasts, so it does not delay the return.
    times = [window.room_at for window in short if not (is_subscriber and window.is_budget)]
    if payer is Payer.OVERAGE:
        times.append(turn.wallet.overage_ends(capable) or turn.now)
    back_at = round(max(times) - turn.now + turn.unix_time)
    if near_limit:
        return _held_back(Room.NEAR_LIMIT, near_limit, back_at)
    if payer is Payer.OVERAGE:
        return Pace(Room.OVERAGE, back_at=back_at)
    return _held_back(Room.UNTIL_PROMPT if may_finish_prompt else Room.OFF_PACE, short, back_at)


def _may_use_room(turn: Turn, pin: Pin | None, state: State) -> bool:
    """Return whether a conversation that has room may use it on this turn."""
    if pin and pin.tier is Tier.CAPABLE and (pin.has_room or pin.gave_up_room):
        return True
    if pin and pin.was_guessed and turn.history.is_human_turn:
        return True  # It would have had the room from the start, but for a wrong guess.
    return state.conversation(turn).cache.is_cold(turn.prompt)


def _held_back(room: Room, windows: list[Allowance], back_at: float | None) -> Pace:
    """Return a pace that names the one of `windows` that will be without room the longest."""
    tightest = max(windows, key=lambda window: window.room_at)
    return Pace(room, tightest.name, round(tightest.used, 4), back_at)
