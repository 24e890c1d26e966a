"""A short soak, and proof that its checks can fail."""

import shutil
import sqlite3
from contextlib import closing

import pytest
import trio

from tests.soak import flatness
from tests.soak.audit import Audit
from tests.soak.books import Books
from tests.soak.findings import FEATURES, Findings
from tests.soak.harness import Plan, Soak

# Stalls, suspends and the store's faults take seconds each, and have tests of their own.
SHORT = Plan(
    turns=1200,
    reloads=4,
    kills=1,
    restarts=1,
    suspends=0,
    store_faults=0,
    budgets=1,
    fault_share=0.3,
    skipped_fault="stall",
)


@pytest.fixture(scope="module")
def soak(tmp_path_factory):
    soak = Soak(SHORT, tmp_path_factory.mktemp("soak"), Findings())
    trio.run(soak.run)
    return soak


def test_faults_on_every_side_lose_nothing_and_leak_nothing(soak):
    assert soak.findings.examples == {}
    turns = ("whole answer", "error event", "over the budget", "status 502", "client vanished")
    seen = {*(f"turns: {how}" for how in turns), *FEATURES}
    assert seen <= (+soak.findings.counts).keys()


_LAST = "(SELECT MAX(turn) FROM bills WHERE output >= 50)"  # a whole answer, after the kill
_ITS_SESSION = f"(SELECT session FROM turns WHERE id = {_LAST})"


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (f"DELETE FROM turns WHERE session = {_ITS_SESSION}", "wrong number of turns"),
        (f"UPDATE bills SET output = output + 1 WHERE turn = {_LAST}", "no mock made"),
        (f"UPDATE bills SET account = 'other' WHERE turn = {_LAST}", "no mock made"),
        (f"UPDATE bills SET dollars = dollars + 1e-6 WHERE turn = {_LAST}", "wrong dollars"),
        ("DELETE FROM bills WHERE purpose = 'answer'", "not in the store"),
    ],
)
def test_the_audit_finds_a_change_to_the_store(soak, tmp_path, change, complaint):
    def complaints(path):
        with closing(Books(soak.folder / "books.sqlite")) as books:
            Audit(soak.gateway.kills, findings := Findings()).run(books, path)
        return sum(count for kind, count in findings.faults.items() if complaint in kind)

    before = complaints(copy := shutil.copy(soak.gateway.store_path, tmp_path))
    with closing(sqlite3.connect(copy, isolation_level=None)) as store:
        store.execute(change)
    assert complaints(copy) > before


@pytest.mark.parametrize(
    ("megabytes", "files", "faults"),
    [
        (lambda n: min(50 + n, 100) + 40 * (n % 9 == 0), lambda n: 80 + n % 30, []),
        (lambda n: 100 + n / 10, lambda n: 80, ["megabytes are not flat"]),
        (lambda n: 100, lambda n: 80 + n // 2, ["files are not flat"]),
    ],
)
def test_steady_growth_is_not_flat_but_warming_up_and_spikes_are(megabytes, files, faults):
    samples = [flatness.Sample(n, megabytes(n), files(n)) for n in range(flatness.SAMPLES)]
    flatness.check(samples, findings := Findings())
    assert list(findings.faults) == faults
