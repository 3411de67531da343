"""What changes by itself as workers are added, so that the user changes nothing else."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest

import rl_cluster
from rl_cluster.job_loading import make_job
from rl_cluster.maths.moments import Moments
from rl_cluster.methods.base import Contribution
from rl_cluster.runs.preparation import prepare
from rl_cluster.training.local_team import LocalTeam
from rl_cluster.training.messages import Push, Snapshot, WorkerStats
from rl_cluster.training.progress import Progress
from tests.probes import Cue


def team_of(workers, step_seconds=1e-5, **settings):
    plan, start, _ = prepare(make_job({"env": "CartPole-v1", "workers": 0, "interleave": workers} | settings))
    team = LocalTeam(dataclasses.replace(plan, task=dataclasses.replace(plan.task, step_seconds=step_seconds)))
    team.start(dataclasses.replace(start, record={"generation": 0}))
    team._start_workers()
    return team


def pushes_for_one_rollout(workers):
    team = team_of(workers, algorithm="a3c-ppo", backend="plain")
    worker, reply = team.workers[0], team.server.join(0, 0)
    report, pushes = worker.work(reply), []
    while (push := worker.work(reply)).contribution.payload is not None:
        pushes.append(push)
    assert report.contribution.payload is None
    assert sum(push.contribution.samples for push in pushes) == 6 * report.stats.steps
    return report.stats.steps, len(pushes)


@pytest.mark.parametrize(("workers", "expected"), [(1, (1024, 1)), (2, (1024, 1)), (16, (64, 12)), (64, (32, 6))])
def test_few_workers_push_all_their_clipped_steps_at_once_and_many_push_each(workers, expected):
    assert pushes_for_one_rollout(workers) == expected


@pytest.mark.parametrize(
    ("workers", "step_seconds", "settings", "steps"),
    [
        (8, 1e-5, {}, 64),
        (8, 5e-4, {}, 64),
        (8, 0.002, {}, 16),
        (8, 1e-5, {"rollout_steps": 16}, 16),
        (2, 1e-5, {}, 32),
        (2, 1e-5, {"backend": "native"}, 64),
        (1, 1e-5, {"backend": "native"}, 16),
    ],
)
def test_a3cs_rollout_follows_the_class_of_a_steps_cost_and_not_its_time(workers, step_seconds, settings, steps):
    assert team_of(workers, step_seconds, **{"backend": "plain"} | settings).plan.first_regime.rollout_steps == steps


@pytest.mark.parametrize(("algorithm", "workers"), [("a3c", 2), pytest.param("a3c-ppo", 3, marks=pytest.mark.slow)])
def test_interleaved_workers_put_as_many_steps_into_an_update_as_real_ones(ray_here, train, algorithm, workers):
    job = {"env": "CartPole-v1", "algorithm": algorithm, "stop": {"steps": 60_000}}
    real, interleaved = (train(**job, **team).summary for team in ({"workers": workers}, {"interleave": workers}))
    assert real["steps"] / real["updates"] == pytest.approx(interleaved["steps"] / interleaved["updates"], rel=0.15)


def test_a_change_counts_in_full_until_the_master_has_moved_far():
    server = team_of(2, algorithm="a3c-ppo").server

    def moved_by(sequence, version, steps):
        before, samples = server.weights, steps * server.method.minibatch_size
        server.push(
            Push(0, 0, sequence, 0, Contribution(np.ones_like(before), version, samples=samples), WorkerStats())
        )
        return (server.weights - before).mean()

    assert [moved_by(1, 0, 16), moved_by(2, 0, 16), moved_by(3, 0, 1)] == pytest.approx([1, 0.5, 1])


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
@pytest.mark.parametrize("algorithm", ["a3c", "a3c-ppo"])
@pytest.mark.parametrize("workers", [16, 64])
def test_many_workers_learn_on_the_defaults(train, algorithm, workers):
    settings = {"stop": {"steps": 35_000}, "evaluation": {"every_steps": 5000, "episodes": 5}, "backend": "plain"}
    run = train(env="CartPole-v1", algorithm=algorithm, interleave=workers, **settings)
    assert rl_cluster.evaluate(run, best=True)["mean_return"] > 400


def test_the_rollout_that_ends_the_run_is_learned_from(train):
    summary = train(env="CartPole-v1", algorithm="a3c-ppo", backend="plain", stop={"steps": 1000}).summary
    assert (summary["steps"], summary["updates"]) == (1024, 1)


def test_a_worker_whose_change_collided_halves_one_rollout_and_only_one():
    team = team_of(2, algorithm="a3c-ppo", backend="plain")
    server, lengths = team.server, []
    replies = [reply for _, reply in team._ready]
    for _ in range(3):  # In step: both report a rollout, and then both push a change.
        for _ in range(2):
            pushes = [worker.work(reply) for worker, reply in zip(team.workers, replies, strict=True)]
            replies = [server.push(push)[push.worker] for push in pushes]
            lengths += [[push.stats.steps for push in pushes]] if pushes[0].contribution.payload is None else []
    assert lengths == [[1024, 1024], [1024, 512], [1024, 1024]]


class Bandit(Cue):
    def step(self, action):
        return 0, float(action), True, False, {}


def test_a_worker_builds_on_what_the_other_has_learned_during_its_rollout():
    """The other has made the better arm far likelier than the clip allows, so a clip round the old policy stalls."""
    team = team_of(2, env=Bandit, algorithm="a3c-ppo", clip=0.05)
    worker, reply = team.workers[0], team._ready[0][1]

    def chance_of_better_arm():
        return worker.network.forward(worker.collector._features).policy.probabilities[1].mean()

    worker.work(reply)
    fresh = reply.weights.copy()
    fresh[worker.network.actor.stop - 1] += 1  # That arm's bias.
    worker.network.load(fresh)
    before = chance_of_better_arm()
    worker.work(dataclasses.replace(reply, weights=fresh, context=reply.context._replace(version=1)))
    assert chance_of_better_arm() > before + 0.01


@pytest.mark.parametrize(("workers", "independent"), [(2, True), (4, False)])
def test_only_workers_with_small_rollouts_lean_on_the_others_advantages(workers, independent):
    def change(others):
        team = team_of(workers, algorithm="a3c-ppo", backend="plain")
        worker, reply = team.workers[0], team._ready[-1][1]
        context = reply.context._replace(statistics={"advantages": Moments.of(others)})
        reply = dataclasses.replace(reply, context=context)
        worker.work(reply)
        return worker.work(reply).contribution.payload

    others = np.linspace(-1, 1, 1000)
    assert np.array_equal(change(others), change(others + 50)) == independent


def test_a_rollout_that_has_been_learned_from_is_freed_without_the_cycle_collector():
    team = team_of(2, algorithm="a3c-ppo", backend="plain")
    worker, reply = team.workers[0], team._ready[0][1]
    gc.disable()
    try:
        worker.work(reply)
        actions = weakref.ref(worker.rule._batch.actions)
        worker.work(reply)
        worker.work(reply)
        assert actions() is None
    finally:
        gc.enable()


def test_values_that_are_not_finite_cost_one_rollout_and_do_not_reach_the_other_workers():
    team = team_of(4, algorithm="a3c-ppo", backend="plain")
    reply = team._ready[-1][1]
    weights = reply.weights.copy()
    weights[-1] = np.nan  # The critic's last bias.
    team.server.push(team.workers[0].work(dataclasses.replace(reply, weights=weights)))
    assert "advantages" not in team.server.statistics
    assert "advantages are not finite" in team.server.poll().notices[0]


def test_a_rollout_from_before_a_restart_of_the_server_is_not_learned_from():
    team = team_of(2, algorithm="a3c-ppo", backend="plain")
    worker, reply = team.workers[0], team._ready[0][1]
    worker.work(reply)
    assert worker.work(dataclasses.replace(reply, generation=1)).contribution.payload is None


def test_rollouts_shorten_as_a_range_of_workers_fills():
    plan = prepare(make_job({"env": "CartPole-v1", "algorithm": "a3c-ppo", "workers": {"min": 2, "max": 64}})).plan
    assert [plan.job.method.regime(plan.workload, live).rollout_steps for live in (1, 2, 3, 64)] == [128, 128, 64, 32]


def test_staleness_is_the_age_of_the_experience_and_not_of_the_weights_that_a_change_started_from():
    team = team_of(2, algorithm="a3c-ppo", backend="plain")
    server, (slow, quick) = team.server, team.workers
    replies = dict(team._ready)
    server.push(slow.work(replies[0]))
    for _ in range(6):  # Three rollouts, each reported and then learned from.
        replies |= server.push(quick.work(replies[1]))
    server.push(slow.work(replies[1]))
    server.halt("steps")
    report = server.poll().reports[-1]
    assert (report["updates"], report["staleness_max"], report["change_staleness"]) == (4, 3, 0)
