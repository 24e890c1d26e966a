from tests.soak.harness import Soak


async def test_faults_on_every_side_lose_nothing_and_leak_nothing(tmp_path):
    soak = Soak(turns=1500, sessions=150, reloads=10, seed=1, fault_share=0.3, flood_share=0.01)
    await soak.run(tmp_path)
    assert soak.outcomes.total() == 1500
    kinds = {
        "whole answer",
        "error event",
        "status 502",
        "client vanished",
        "client stopped reading",
    }
    assert kinds <= soak.outcomes.keys()
