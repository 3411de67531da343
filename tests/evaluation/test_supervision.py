"""The evaluator beside real workers: it may hang or crash, and the run goes on."""

import os
import signal

import numpy as np
import psutil
import pytest

import rl_cluster
from rl_cluster import RunFailed
from rl_cluster.evaluation.budget import EvaluationBudget
from rl_cluster.runs.checkpoints import load_checkpoint
from tests.cluster.nodes import LiveRun
from tests.commands import wait_until

pytestmark = pytest.mark.usefixtures("ray_here")
FRAGILE = "tests.evaluation.simulators:Fragile"


def fragile(fault, once=None, **evaluation):
    """Training never meets the fault. Nor does the check of the job, which takes three steps in this process."""
    kwargs = {"fault": fault, "once": once and str(once)}
    return {
        "env": "CartPole-v1",
        "workers": 1,
        "isolate_envs": False,
        "evaluation": {"env": FRAGILE, "env_kwargs": kwargs} | evaluation,
    }


@pytest.mark.parametrize(
    ("fault", "words"), [("hang", "hung for over 2 s"), ("segfault", "Segmentation fault"), ("raise", "diverged")]
)
def test_an_evaluator_that_fails_once_is_replaced(train, tmp_path, fault, words):
    job = fragile(fault, tmp_path / "failed", every_steps=2000, episodes=4)
    summary = train(**job, step_timeout=2, stop={"steps": 6000}).summary
    assert [words in incident["message"] for incident in summary["incidents"]] == [True]
    assert (summary["status"], summary["best"]["episodes"], summary["worker_restarts"]) == ("finished", 4, 0)
    assert not psutil.pid_exists(int((tmp_path / "failed").read_text()))


@pytest.mark.slow
def test_beside_asynchronous_workers_a_slow_simulator_is_evaluated_for_at_most_a_twentieth_of_the_time(
    train, monkeypatch
):
    """A busy machine lengthens the run but not the pauses that are counted, so it cannot break the bound."""
    costs, spend, pause = [], EvaluationBudget.spend, 0.005
    monkeypatch.setattr(EvaluationBudget, "spend", lambda self, cost: (costs.append(cost), spend(self, cost)))
    slow = {"env": "tests.evaluation.simulators:Turncoat", "env_kwargs": {"pause": pause}, "envs_per_worker": 2}
    summary = train(**slow, algorithm="a3c", workers=1, stop={"steps": 1600}).summary
    assert 0 < pause * sum(cost.steps for cost in costs) <= 0.05 * summary["seconds"]


def test_an_evaluator_that_always_crashes_costs_the_score_and_not_the_run(train):
    run = train(**fragile("segfault"), stop={"steps": 2000})
    assert [run.summary[key] for key in ("status", "best", "final_evaluation")] == ["finished", None, "failed"]
    with pytest.warns(UserWarning, match="this is its latest"):
        rl_cluster.load_policy(run)


@pytest.mark.slow
def test_workers_are_supervised_and_metrics_written_while_the_evaluator_hangs(tmp_path):
    job = fragile("hang", tmp_path / "hung", every_steps=1000) | {"step_timeout": 600, "checkpoint_seconds": 0.1}
    with LiveRun(tmp_path / "run", **job) as run:
        steps = run.until(lambda status: (tmp_path / "hung").exists()).steps
        os.kill(run.pid(run.team.slots[0].actor), signal.SIGKILL)
        run.until(lambda status: status.notices)
        run.until(lambda status: status.reports and load_checkpoint(run.path).snapshot.record["steps"] > steps + 5000)
        evaluator = int((tmp_path / "hung").read_text())
        assert psutil.pid_exists(evaluator)
    assert run.summary["worker_restarts"] == 1
    wait_until(lambda: not psutil.pid_exists(evaluator))


def test_a_synchronous_run_stops_on_its_target_at_the_same_step_on_ray_as_in_one_process(train):
    job = {"env": "CartPole-v1", "algorithm": "a2c", "stop": {"return": 100, "steps": 10**6}}
    runs = [train(**job, workers=2), train(**job, workers=2), train(**job, interleave=2)]
    assert len({(run.summary["steps"], run.summary["stop_reason"]) for run in runs}) == 1
    assert runs[0].summary["best"] == runs[1].summary["best"] and runs[0].summary["stop_reason"] == "return"
    np.testing.assert_array_equal(*(load_checkpoint(run.path, "best").snapshot.weights for run in runs[:2]))


@pytest.mark.parametrize("steps", [100, 10**6])
def test_a_run_in_which_every_episode_crashes_fails_with_the_traceback(train, steps):
    job = {"env": FRAGILE, "env_kwargs": {"fault": "raise"}, "rollout_steps": 2, "envs_per_worker": 16}
    with pytest.raises(RunFailed, match=r"(?s)Traceback.*the solver diverged"):
        train(**job, workers=1, stop={"steps": steps})


@pytest.mark.slow
def test_a_sweep_ranks_on_its_test_environment_and_outlives_a_crash_there(tmp_path):
    job = fragile("segfault", tmp_path / "failed") | {"stop": {"steps": 2000}, "progress": False}
    sweep = rl_cluster.tune(**job, out=tmp_path / "sweep", tune={"space": {"gamma": [0.9]}, "seeds": 1})
    (row,) = sweep.summary["ranking"]
    trial = rl_cluster.Run(sweep.path / row["trials"][0]).summary
    assert row["score"] == trial["best"]["score"] and "Segmentation fault" in trial["incidents"][0]["message"]
