import pytest


@pytest.fixture(autouse=True)
def no_fault_is_logged(caplog):
    """A fault after a response has begun shows in no status."""
    yield
    logged = [record.getMessage() for record in caplog.get_records("call")]
    assert [line for line in logged if "a fault in the gateway" in line][:1] == []
