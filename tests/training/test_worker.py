from collections import defaultdict

import numpy as np
import pytest

import rl_cluster
from rl_cluster.envs.env_batch import Watch
from rl_cluster.envs.observations import VECTOR
from rl_cluster.job_loading import make_job
from rl_cluster.runs.checkpoints import load_checkpoint
from rl_cluster.runs.preparation import prepare
from rl_cluster.training.messages import Snapshot
from rl_cluster.training.server import ParameterServer
from rl_cluster.training.worker import Worker

WITNESS = "tests.witnesses:Witness"


class Bench:
    """A server and two workers of two environments, which take turns, and can be replaced at will."""

    def __init__(self, **settings):
        self.seen = defaultdict(list)
        job = {"env": WITNESS, "workers": 0, "interleave": 2, "envs_per_worker": 2, "rollout_steps": 8}
        job["env_kwargs"] = {"seen": lambda index, observation: self.seen[index].append(observation)}
        self.plan, start, _ = prepare(make_job(job | settings))
        self.seen.clear()
        self.start(start, generation=0)

    def start(self, snapshot, generation):
        record = snapshot.record | {"generation": generation}
        self.server = ParameterServer(self.plan, Snapshot(snapshot.weights, snapshot.statistics, snapshot.rule, record))
        self.workers, self.replies = {}, {}
        for index in range(2):
            self.hire(index, 0)

    def hire(self, index, incarnation):
        self.workers[index] = Worker(self.plan, index, incarnation, self.server.generation, Watch())
        self.replies[index] = self.server.join(index, incarnation)

    def work(self, rounds):
        for _ in range(rounds):
            for index, worker in self.workers.items():
                self.replies |= self.server.push(worker.work(self.replies[index]))

    def eventful_run(self):
        self.work(10)
        self.server.leave(1, 0)
        self.hire(1, 1)
        self.work(10)
        self.start(self.server.snapshot(), generation=1)
        self.work(10)
        return np.array([self.seen[index] for index in range(4)], np.float64).reshape(-1, 2)


def test_episodes_stay_apart_and_steps_are_exact():
    bench = Bench()
    parts = [bench.workers[0].work(bench.replies[0]).stats for _ in range(2)]
    assert [stats.steps for stats in parts] == [16, 16] and len(bench.seen[0]) == len(bench.seen[1]) == 16
    ended = sorted(episode[:2] for stats in parts for episode in stats.episodes)
    assert ended == [(3, 3)] * 5 + [(5, 5)] * 3


def test_a_worker_can_sync_at_each_episodes_end():
    bench = Bench(rollout_steps="episode")
    stats = bench.workers[0].work(bench.replies[0]).stats
    assert (stats.steps, [episode.length for episode in stats.episodes]) == (8, [3, 5])


@pytest.mark.parametrize(("time_limit", "value"), [(True, 10), (False, (1 + 1.9 + 2.71) / 3)])
def test_a_time_limit_bootstraps_and_a_termination_does_not(train, time_limit, value):
    kwargs = {"time_limit": time_limit, "lengths": [3]}
    run = train(env=WITNESS, env_kwargs=kwargs, gamma=0.9, gae_lambda=1, envs_per_worker=4, stop={"steps": 20_000})
    assert rl_cluster.load_policy(run).value([1000, 1000]) == pytest.approx(value, rel=0.1)


def test_streams_are_distinct_repeatable_and_never_replayed():
    first, again, other_seed = (Bench(seed=seed).eventful_run() for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique(np.vstack([first, other_seed]), axis=0)) == 2 * 4 * 30 * 8


def test_the_normaliser_is_exact_after_many_syncs_a_restart_and_a_resume():
    bench = Bench()
    seen, moments = bench.eventful_run(), bench.server.statistics[VECTOR]
    assert moments.size == len(seen)
    np.testing.assert_allclose([moments.mean, moments.variance], [seen.mean(0), seen.var(0)], rtol=1e-9)


@pytest.mark.parametrize("field", ["observation", "reward"])
def test_one_bad_number_costs_one_rollout(train, capsys, field):
    settings = {"interleave": 2, "envs_per_worker": 1, "stop": {"steps": 1000}, "progress": True}
    run = train(env=WITNESS, env_kwargs={"faults": {41: field}}, **settings)
    assert any("worker 1" in line and f"{field} is not finite" in line for line in capsys.readouterr().err.split("\n"))
    assert (run.summary["status"], run.summary["gradients_dropped"]) == ("finished", 1)
    saved = load_checkpoint(run.path).snapshot
    numbers = [saved.weights, *saved.rule.values(), *(part for each in saved.statistics.values() for part in each)]
    assert all(np.isfinite(array).all() for array in numbers)


def test_repeated_bad_numbers_end_the_run(train, tmp_path):
    faults = dict.fromkeys(range(20, 1000, 20), "reward")
    with pytest.raises(rl_cluster.RunFailed, match=r"worker 1: the reward is not finite.*the run ends"):
        train(env=WITNESS, env_kwargs={"faults": faults}, interleave=2, envs_per_worker=1, out=tmp_path)
    assert rl_cluster.Run(tmp_path).summary["status"] == "failed"
    assert rl_cluster.load_policy(tmp_path, latest=True).act([1000, 1000]) in (0, 1)
