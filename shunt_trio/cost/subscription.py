"""The limits of a subscription, as the headers of its answers have reported them.

Turns overlap, and a slow one may bring its headers late. So each thing that is known has the time
at which its request began, and only a request that began no earlier can change it.
"""

from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from shunt_trio.cost import allowances
from shunt_trio.cost.allowances import USUAL_WINDOWS, Allowance
from shunt_trio.wire.headers import Headers

MAX_WINDOWS = 16
MAX_MODELS = 32  # for one window, and for overage


class Overage(Struct, frozen=True):
    """Whether a model's latest answer was charged for, beyond the subscription's limits."""

    heard_at: float
    until: float | None  # the subscription's reset; None if the answer was within the limits


class Subscription(Struct, frozen=True):
    """A subscription's windows and its overage, as they were last reported."""

    windows: list[Allowance] = []
    overage: dict[str, Overage] = {}  # by model

    def windows_of(self, model: str, now: float) -> list[Allowance]:
        """Return the windows that bind `model`. One that has reset is unused, and is left out."""
        binding = [each for each in self.windows if not each.models or model in each.models]
        return [each for each in binding if now < each.resets_at]

    def overage_ends(self, model: str, now: float) -> float | None:
        """Return when `model` will be within the limits again, or None if it is now."""
        overage = self.overage.get(model)
        return overage.until if overage and overage.until and now < overage.until else None

    def with_windows(self, model: str, headers: Headers, began: float, now: float) -> Self:
        """Return a copy that has the windows which an answer of `model` reports.

        A window beyond the usual two binds only the models whose answers have reported it.
        """
        windows = {each.name: each for each in self.windows}
        for reported in allowances.of_subscription(headers, now):
            known = windows.pop(reported.name, None)
            latest = replace(reported, heard_at=began)
            if known and known.heard_at > began:
                latest = known
            if reported.name not in USUAL_WINDOWS:
                models = dict.fromkeys([*(known.models if known else ()), model])
                latest = replace(latest, models=tuple(models)[-MAX_MODELS:])
            windows[reported.name] = latest
        usual_first = sorted(windows.values(), key=lambda each: (bool(each.models), each.name))
        return replace(self, windows=usual_first[:MAX_WINDOWS])

    def with_overage(self, model: str, headers: Headers, began: float, now: float) -> Self:
        """Return a copy that knows whether this successful answer of `model` was charged for."""
        known = self.overage.get(model)
        if known and known.heard_at > began:
            return self
        others = [(name, each) for name, each in self.overage.items() if name != model]
        latest = (model, Overage(began, allowances.end_of_overage(headers, now)))
        return replace(self, overage=dict([*others, latest][-MAX_MODELS:]))
