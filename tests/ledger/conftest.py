import pytest

from shunt_trio.server import saving


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Where the ledger's file will be. Gateways do their saving without delay."""
    for name in ("GATHER_SECONDS", "RETRY_SECONDS", "LOCK_SECONDS"):
        monkeypatch.setattr(saving, name, 0.01)
    monkeypatch.setattr(saving, "START_SECONDS", 30)
    return tmp_path / "state" / "ledger.sqlite"
