"""Asking a gateway in this process for its reports, as JSON and as text."""

from msgspec import convert

from shunt_trio.ledger.queries import Grouping
from shunt_trio.report.usage import UsageReport, usage_lines
from shunt_trio.report.why import Why, why_lines
from tests.support.configs import TODAYS, tiers

SESSION = "f7a554dc-0000-4000"
ADAPTIVE = tiers("adaptive", **TODAYS)


async def why(rig, query=f"session={SESSION}"):
    received = await rig.get(f"/why?{query}")
    assert received.status == 200, received.body
    return received.json()


async def usage(rig, by, since="7d"):
    return (await rig.get(f"/usage?by={by}&since={since}")).json()


def text_of(report, by=None):
    if by:
        return "\n".join(usage_lines(convert(report, UsageReport), Grouping(by)))
    return "\n".join(why_lines(convert(report, Why)))


async def name(rig, session=SESSION, folder="/work/webshop", event=""):
    hook = {"session_id": session, "cwd": folder, "hook_event_name": event}
    await rig.request("POST", "/hooks", hook)
