"""What changes by itself as workers are added, so that the user changes nothing else."""

import dataclasses

import numpy as np
import pytest

import rl_cluster
from rl_cluster.job_loading import make_job
from rl_cluster.runs.preparation import prepare
from rl_cluster.training.local_team import LocalTeam
from rl_cluster.training.messages import Snapshot, WorkerStats
from rl_cluster.training.progress import Progress


def team_of(workers, **settings):
    job = {"env": "CartPole-v1", "algorithm": "a3c", "step_cost": "cheap", "workers": 0, "interleave": workers}
    plan, start, _ = prepare(make_job(job | settings))
    team = LocalTeam(plan)
    team.start(dataclasses.replace(start, record={"generation": 0}))
    team._start_workers()
    return team


@pytest.mark.parametrize(
    ("workers", "settings", "steps"),
    [
        (8, {}, 64),
        (8, {"step_cost": "moderate"}, 16),
        (8, {"rollout_steps": 16}, 16),
        (2, {}, 32),
        (2, {"backend": "native"}, 64),
        (1, {"backend": "native"}, 16),
    ],
)
def test_a3cs_rollout_follows_the_class_of_a_steps_cost(workers, settings, steps):
    assert team_of(workers, **{"backend": "plain"} | settings).plan.regime.rollout_steps == steps


@pytest.mark.parametrize("step_cost", ["cheap", "moderate", "expensive"])
@pytest.mark.parametrize("algorithm", ["auto", "a3c-ppo"])
def test_a_batch_has_the_same_size_on_any_number_of_workers(algorithm, step_cost):
    def batch(workers):
        job = {"env": "CartPole-v1", "algorithm": algorithm, "step_cost": step_cost, "backend": "plain"}
        plan = prepare(make_job(job | {"workers": workers})).plan
        return plan.regime.pushes_per_update * plan.regime.rollout_steps * plan.envs_per_worker

    counts = [2, 3, 7, 16, 33, 64, 1000, {"min": 2, "max": 64}]
    assert list(map(batch, counts)) == pytest.approx([batch(1)] * len(counts), rel=0.04)


@pytest.mark.parametrize(("algorithm", "workers"), [("a3c", 2), pytest.param("a3c-ppo", 3, marks=pytest.mark.slow)])
def test_interleaved_workers_put_as_many_steps_into_an_update_as_real_ones(ray_here, train, algorithm, workers):
    job = {"env": "CartPole-v1", "algorithm": algorithm, "stop": {"steps": 60_000}}
    real, interleaved = (train(**job, **team).summary for team in ({"workers": workers}, {"interleave": workers}))
    assert real["steps"] / real["updates"] == pytest.approx(interleaved["steps"] / interleaved["updates"], rel=0.15)


@pytest.mark.parametrize("workers", [4, 16, 64])
def test_staleness_stays_near_two_updates_however_many_workers_there_are(train, workers):
    run = train(env="CartPole-v1", interleave=workers, rollout_steps=16, stop={"steps": 6000})
    assert 1 < run.metrics[1]["staleness_mean"] < 2.5
    assert run.summary["gradients_dropped"] == 0


def test_a_worker_that_is_far_behind_is_dropped_and_the_others_go_on():
    team = team_of(4)
    server, late = team.server, team.workers[0].work(team._ready.pop(0)[1])
    while server.version < 40:
        team.turn()
    weights = server.weights
    assert server.push(late)[0].weights is weights
    assert server.progress.counts["gradients_dropped"] == 1


@pytest.mark.parametrize("spent", ["environment", "gradient", "waiting"])
def test_the_report_names_where_the_workers_time_goes(spent):
    progress = Progress(make_job({"env": "CartPole-v1", "workers": 0}), Snapshot(np.zeros(1), {}))
    progress.add(WorkerStats(steps=1, seconds={"environment": 1, "gradient": 1, "waiting": 1} | {spent: 8}), 0)
    report = progress.report(1, {})
    assert (report["bottleneck"], report[f"{spent}_share"]) == (spent.replace("waiting", "network"), 0.8)


def test_workers_that_wait_for_a_busy_server_blame_the_server():
    progress = Progress(make_job({"env": "CartPole-v1", "workers": 2}), Snapshot(np.zeros(1), {}))
    progress.add(WorkerStats(steps=1, seconds={"waiting": 1}), 0)
    sum(range(100_000))  # The clock has not started, so any work at all is a full load.
    assert progress.report(2, {})["bottleneck"] == "server"


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["auto", "a3c", "a3c-ppo"])
@pytest.mark.parametrize("workers", [16, 64])
def test_many_workers_learn_on_the_defaults(train, algorithm, workers):
    settings = {"stop": {"steps": 35_000}, "evaluation": {"every_steps": 5000, "episodes": 5}, "backend": "plain"}
    run = train(env="CartPole-v1", algorithm=algorithm, interleave=workers, **settings)
    assert rl_cluster.evaluate(run, best=True)["mean_return"] > 400


def test_the_rollout_that_ends_the_run_is_learned_from(train):
    summary = train(env="CartPole-v1", algorithm="a3c-ppo", backend="plain", stop={"steps": 1000}).summary
    assert (summary["steps"], summary["updates"]) == (1024, 1)
