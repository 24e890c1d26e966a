"""`make soak`: a million turns with every kind of trouble. `harness.py` says how it goes."""

import argparse
import dataclasses
import resource
import shutil
import tempfile
from functools import partial
from pathlib import Path

import trio

from tests.soak.findings import FEATURES, Findings
from tests.soak.harness import Plan, Soak

# A run in which one of these never happened has not tested it.
EXPECTED = (
    *("turns: over the budget", "turns: error event", "turns: client vanished"),
    *("routed by: fallback", "routed by: context_window", "routed by: conditional"),
    *("bills for: judge", "bills for: discarded", "bills for: refresh"),
    *("WebSockets that forgot", "WebSockets that expired", "WebSockets that died"),
    *("refusals of gzip", "captures whose reader stalled", *FEATURES),
)


def read_plan():
    parser = argparse.ArgumentParser(description=__doc__)
    for field in dataclasses.fields(Plan):
        option = "--" + field.name.replace("_", "-")
        parser.add_argument(option, type=field.type, default=field.default, help="%(default)s")
    return Plan(**vars(parser.parse_args()))


def report(soak):
    print("\n| Turns of one process | Resident MB | Open files |\n|--:|--:|--:|")
    for turns, megabytes, files in soak.samples[29::30]:
        print(f"| {turns:,} | {megabytes:.0f} | {files} |")
    print("", *(f"{n:>11,} {what}" for what, n in sorted(soak.findings.counts.items())), sep="\n")
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"\n{soak.done:,} turns in {soak.seconds:,.0f} s: {soak.done / soak.seconds:.0f} a second.",
        f"The store has {soak.audit.turns:,} turns, and ${soak.audit.stored_dollars:,.2f}.",
        f"The oldest call lost to a kill had ended {soak.audit.longest_loss:.2f} s before it.",
        f"Peak memory: gateway {soak.gateway.peak_bytes / 1e6:.0f} MB, soak {own / 1e6:.0f} MB.",
        sep="\n",
    )


def main():
    plan, findings = read_plan(), Findings(partial(print, flush=True))
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    findings.say(f"{plan}\nIts files are in {folder}, and stay there if it fails.")
    soak = Soak(plan, folder, findings)
    trio.run(soak.run)
    for what in EXPECTED:
        if not findings.counts[what]:
            findings.fault("something was never tested", what)
    report(soak)
    if findings.faults:
        raise SystemExit(
            "\n".join(f"FAILED: {kind} ({n:,})" for kind, n in findings.faults.items())
        )
    shutil.rmtree(folder)
    print("Passed.")


main()
