"""Numbers in `info`, and starting from another run."""

import pytest

import rl_cluster
from rl_cluster import JobError
from tests.probes import Clock, Cue


def test_a_number_in_info_is_logged_stopped_on_and_evaluated(train):
    run = train(env=Cue, stop={"info": {"success": 0.9}, "steps": 50_000})
    assert run.summary["stop_reason"] == "info.success"
    assert run.metrics[-1]["info/success"] >= 0.9
    assert rl_cluster.evaluate(run, env=Cue)["info"] == {"success": 1}


def test_a_run_starts_from_anothers_weights_and_statistics(train):
    source = train(env="CartPole-v1", stop={"return": 100, "steps": 200_000})
    run = train(env="CartPole-v1", init_from=source.path, learning_rate=1e-9, stop={"steps": 1})
    assert run.summary["steps"] < 2000
    assert rl_cluster.evaluate(run, 5)["mean_return"] > 80
    with pytest.raises(JobError, match="trained with the observation_space"):
        train(env=Clock, init_from=source.path)
    with pytest.raises(JobError, match="that run's network has hidden"):
        train(env="CartPole-v1", init_from=source.path, network={"hidden": [8]})


def test_init_from_takes_the_jobs_log_std_if_it_gives_one(train):
    def spread(run):
        policy = rl_cluster.load_policy(run, latest=True, seed=0)
        return policy.act([[1, 0, 0]] * 2000, greedy=False).std()

    job = {"env": "Pendulum-v1", "learning_rate": 1e-9, "stop": {"steps": 1}, "evaluation": {"seconds": 0}}
    source = train(**job, network={"log_std": -2})
    assert spread(train(**job, init_from=source.path)) == pytest.approx(spread(source), rel=0.01)
    narrower = train(**job, init_from=source.path, network={"log_std": -4})
    assert spread(source) / spread(narrower) == pytest.approx(7.39, rel=0.01)
    at_the_default = train(**job, init_from=source.path, network={"log_std": -0.5})
    assert spread(at_the_default) > 3 * spread(source)
    inherited = train(**job, init_from=source.path)
    assert spread(train(inherited.path / "job.yaml")) == pytest.approx(spread(source), rel=0.01)


def test_a_number_that_only_some_episodes_have_has_no_mean(train, capsys):
    class Sparse(Cue):
        def step(self, action):
            return *super().step(action)[:4], {"success": True} if self.side else {}

    run = train(env=Sparse, stop={"info": {"success": 0.9}, "steps": 5000}, progress=True)
    assert run.summary["stop_reason"] == "steps" and "info/success" not in run.metrics[-1]
    assert capsys.readouterr().err.count("stop.info.success has no mean") == 1
    assert rl_cluster.evaluate(run, env=Sparse)["info"] == {}
