import pytest

from benchmarks.failures import kills


@pytest.mark.slow
def test_a_run_reaches_its_target_through_ten_killed_workers_and_two_killed_servers(tmp_path):
    result = kills(tmp_path)
    print(result)
    assert (result["reached"], result["worker_restarts"], result["server_restarts"]) == ("return", 10, 2)
    assert result["gradients_pushed"] == result["gradients_applied"] + result["gradients_dropped"]
