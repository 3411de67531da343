import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from ray._private import internal_api
from ray.autoscaler.v2.sdk import get_cluster_resource_state

from rl_cluster.cluster import ray_team
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.runs.checkpoints import load_checkpoint
from rl_cluster.runs.run_folder import read_metrics
from tests.cluster.nodes import LiveRun, cluster_of

BOTH_SCHEDULES = pytest.mark.parametrize("algorithm", ["a3c", "a2c"])


@pytest.fixture(scope="module")
def cluster():
    with cluster_of(2) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def one_node(cluster, monkeypatch):
    monkeypatch.setattr(ray_team, "PLACING_SECONDS", 120)  # A busy machine is slow to start a process.
    yield
    for node in list(cluster.worker_nodes):
        cluster.remove_node(node)


def nodes_of(run):
    return [slot.node[0] for slot in run.team.slots.values() if slot.node]


def kinds(run):
    return [incident["kind"] for incident in run.summary["incidents"]]


def test_a_fixed_cluster_refuses_what_cannot_fit(cluster, tmp_path):
    with pytest.raises(JobError, match="3 workers × 2 = 6 CPUs are needed, and there are 2"):
        LiveRun(tmp_path, workers=3, cpus_per_worker=2)
    cluster.add_node(num_cpus=2)
    with pytest.raises(JobError, match="3 CPUs on one node, so the nodes hold 0 workers"):
        LiveRun(tmp_path, workers=1, cpus_per_worker=3)


def test_gpus_are_counted_too(tmp_path):
    job = LiveRun(tmp_path).job.model_copy(update={"gpus_per_worker": 0.5})
    assert ray_team.shortage(job).startswith("2 workers × 0.5 = 1 GPUs are needed, and there are 0")


def test_a_cluster_that_can_grow_is_waited_for_until_a_deadline(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    with monkeypatch.context() as launcher:
        launcher.setenv("RAY_NODE_TYPE_NAME", "spot")
        cluster.add_node(num_cpus=0)
    monkeypatch.setattr(ray_team, "PLACING_SECONDS", 0)
    with LiveRun(tmp_path, workers=1, cpus_per_worker=8) as run:
        run.until(lambda status: status.notices)
        assert "nodes to join, for at most 600 s: 1 workers × 8 = 8 CPUs" in run.notices[0]
        run.team._served_at -= ray_team.PATIENCE_SECONDS
        with pytest.raises(RunFailed, match="waited 600 s for nodes to join"):
            run.step()
    (tmp_path / "ray_bootstrap_config.yaml").write_text('{"provider": {"worker_ips": ["a"]}}')
    with pytest.raises(JobError, match="8 CPUs are needed"):  # Every listed machine has joined.
        LiveRun(tmp_path, workers=1, cpus_per_worker=8)


def test_a_synchronous_run_starts_in_the_room_that_another_job_leaves(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_team, "PLACING_SECONDS", 1)
    other_job = ray.util.placement_group([{"CPU": 1}])
    assert other_job.wait(60)
    with LiveRun(tmp_path, algorithm="a2c") as run:
        run.until(lambda status: status.steps > 0)
        assert "room that other jobs hold" in run.notices[0]
        ray.util.remove_placement_group(other_job)
        run.until_training(2)


@pytest.mark.parametrize(
    ("algorithm", "fault", "message"),
    [
        ("a3c", "raise", "RuntimeError: the solver diverged"),
        ("a2c", "exit", "died"),
        ("a2c", "hang", "hung for over 4 s"),
        pytest.param("a2c", "raise", "the solver diverged", marks=pytest.mark.slow),
        pytest.param("a3c", "exit", "died", marks=pytest.mark.slow),
        pytest.param("a3c", "hang", "hung for over 4 s", marks=pytest.mark.slow),
    ],
)
def test_a_faulty_simulator_costs_one_worker(tmp_path, algorithm, fault, message):
    faults = {"fault": fault, "marker": str(tmp_path / "fired")}
    with LiveRun(tmp_path, faults, algorithm=algorithm, step_timeout=4) as run:
        run.until(lambda status: status.notices)
        run.until_training(2)
    assert message in run.notices[0]
    assert (run.summary["worker_restarts"], kinds(run)) == (1, ["worker_restart"])


def test_a_simulator_that_always_raises_ends_the_run_with_its_traceback(tmp_path):
    run = LiveRun(tmp_path, {"fault": "raise"}, workers=1, rollout_steps=64)
    with pytest.raises(RunFailed, match=r"(?s)3 times in a row.*faulty\.py.*the solver diverged"):
        run.run(lambda status: None)
    assert run.summary["status"] == "failed"


@pytest.mark.slow
def test_a_very_slow_simulator_trains_on_defaults(tmp_path):
    with LiveRun(tmp_path, {"start_seconds": 30, "step_seconds": 1}, envs_per_worker="auto") as run:
        run.until_training(2)
    assert run.summary["updates"] > 0
    assert kinds(run) == []


def test_a_straggler_holds_nobody_up_and_its_stale_gradients_are_dropped(tmp_path):
    with LiveRun(
        tmp_path, {"step_seconds": 0.03, "slow_from": 2}, algorithm="a3c", max_staleness=8, rollout_steps=16
    ) as run:
        status = run.until(lambda status: status.pushes[1] >= 3 and status.pushes[0] > 100)
    assert status.pushes[0] > 5 * status.pushes[1]
    assert max(row["staleness_max"] for row in read_metrics(tmp_path)) > 8
    assert run.summary["gradients_dropped"] > 0
    assert run.summary["gradients_applied"] == run.summary["updates"]


@BOTH_SCHEDULES
@pytest.mark.slow
def test_a_run_follows_the_nodes_as_they_join_and_leave(cluster, tmp_path, algorithm):
    with LiveRun(tmp_path, algorithm=algorithm, workers={"min": 1, "max": 4}, cpus_per_worker=2) as run:
        run.until_training(1)

        def demand():
            state = get_cluster_resource_state(ray._raylet.GcsClient(address=cluster.address))
            return sum(r.count for r in state.pending_resource_requests if r.request.resources_bundle == {"CPU": 2})

        run.until(lambda status: demand() == 3)
        node = cluster.add_node(num_cpus=2)
        run.until_training(2)
        cluster.remove_node(node, allow_graceful=False)
        run.until_training(1)
        cluster.add_node(num_cpus=2)
        run.until_training(2)
    assert kinds(run) == ["worker_restart"]


def test_workers_spread_and_the_server_stays_with_the_driver(cluster, tmp_path):
    cluster.add_node(num_cpus=2)
    with LiveRun(tmp_path, cpus_per_worker=0.25) as run:
        run.until_training(2)
        assert len(set(nodes_of(run))) == 2
        server = ray._private.state.actors(run.team.server._actor_id.hex())
        assert server["Address"]["NodeID"] == cluster.head_node.node_id


@BOTH_SCHEDULES
def test_a_killed_server_returns_from_its_checkpoint(tmp_path, algorithm):
    with LiveRun(tmp_path, algorithm=algorithm, checkpoint_seconds=0.5) as run:
        fresh = load_checkpoint(tmp_path).snapshot
        run.until(lambda status: load_checkpoint(tmp_path).snapshot.record["updates"] > 10)
        saved = load_checkpoint(tmp_path).snapshot
        os.kill(run.pid(run.team.server), signal.SIGKILL)
        assert run.step() is None
        returned = run.team.snapshot()
        assert returned.record["steps"] >= saved.record["steps"]
        assert np.linalg.norm(returned.weights - saved.weights) < np.linalg.norm(returned.weights - fresh.weights)
        run.until_training(2)
    assert (run.summary["server_restarts"], kinds(run)) == (1, ["server_restart"])
    assert "returns from its state at" in run.notices[0]
    steps = [row["steps"] for row in read_metrics(tmp_path)]
    assert steps == sorted(set(steps))


@pytest.mark.slow
def test_memory_stays_flat_behind_a_slow_server(cluster, tmp_path):
    """The weights pass Ray's inline limit, so each message goes through the object store."""
    settings = {"algorithm": "a3c", "network": {"hidden": [112, 112]}, "rollout_steps": 2, "checkpoint_seconds": 1}
    with LiveRun(tmp_path, **settings) as run:
        run.until_training(2)
        actors = [run.team.server, *(slot.actor for slot in run.team.slots.values())]
        processes = [psutil.Process(), *(psutil.Process(run.pid(actor)) for actor in actors)]
        processes[1].nice(19)

        def private_memory_at(updates):
            run.until(lambda status: status.reports and status.reports[-1]["updates"] >= updates, 1500)
            return np.array([process.memory_info().rss - process.memory_info().shared for process in processes])

        early = private_memory_at(10_000)
        for updates in range(20_000, 50_001, 10_000):
            growth = private_memory_at(updates) - early
            print(updates, "updates; growth in MB:", growth / 1e6)
            assert max(growth) < 30e6
    state = internal_api.get_state_from_address(cluster.address)
    assert internal_api.get_memory_info_reply(state).store_stats.spilled_bytes_total == 0
    assert len(list((tmp_path / "checkpoints").iterdir())) <= 4


def test_a_killed_server_returns_with_its_replay_buffer(tmp_path):
    with LiveRun(tmp_path, algorithm="sac", updates_per_step=0.05) as run:
        run.until(lambda status: status.steps > 5000)
        os.kill(run.pid(run.team.server), signal.SIGKILL)
        assert run.step() is None
        returned = run.team.snapshot({})
        assert returned.record["steps"] > 1000
        assert 0 <= returned.record["steps"] - (returned.rows["previous"].values >= 0).sum() <= 128
        run.until_training(2)
