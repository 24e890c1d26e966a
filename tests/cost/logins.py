"""Turns that are sent with a Claude login, and the headers of their answers."""

import time

from tests.support.anthropic_streams import limit_headers
from tests.support.configs import TODAYS, table, tiers
from tests.support.conversation import MARKER, headers, login, request

ADAPTIVE = tiers("adaptive", **TODAYS)
NO_MONEY = table("[budget]", day=0)
FABLE = "claude-fable-5-2"
HOUR = 3600
TOKEN = {"x-shunt-token": "gateway-token"}
CONSOLE = {"token": "console-login", "marker": MARKER}


def unified(**said):
    """A subscription's headers, by the ends of their names."""
    return {f"anthropic-ratelimit-unified-{k.replace('_', '-')}": str(v) for k, v in said.items()}


def overage(seconds=HOUR):
    said = unified(overage_in_use="true", reset=round(time.time() + seconds))
    return limit_headers(h5=(0.1, 4 * HOUR)) | said


def window(name, used, seconds=100 * HOUR):
    """The usual five-hour window, and one more."""
    start = f"anthropic-ratelimit-unified-{name}"
    more = {f"{start}-utilization": str(used), f"{start}-reset": str(round(time.time() + seconds))}
    return limit_headers(h5=(0.1, 4 * HOUR)) | more


async def signed_in(rig, messages="", session="session-1", model="claude-auto", more=(), **who):
    """A turn with a Claude login, which is a subscriber's unless `who` says otherwise."""
    said, fields = login(**who)
    return await rig.turn(request(messages, model, **fields), headers(session) | said | dict(more))
