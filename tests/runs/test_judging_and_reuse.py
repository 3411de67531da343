"""Numbers in `info`, periodic evaluation, and starting from another run."""

import pytest

import rl_cluster
from rl_cluster import JobError
from tests.probes import Clock, Cue


def test_a_number_in_info_is_logged_stopped_on_and_evaluated(train):
    run = train(env=Cue, stop={"info": {"success": 0.9}, "steps": 50_000})
    assert run.summary["stop_reason"] == "info.success"
    assert run.metrics[-1]["info/success"] >= 0.9
    assert rl_cluster.evaluate(run, env=Cue)["info"] == {"success": 1}


def test_periodic_evaluation_is_off_until_asked_and_then_chooses_the_best(train):
    plain = train(env="CartPole-v1", stop={"steps": 3000})
    assert plain.summary["best"]["by"] == "training" and not any("evaluation_score" in row for row in plain.metrics)
    run = train(env="CartPole-v1", stop={"steps": 6000}, evaluation={"every_steps": 1000, "episodes": 4})
    scores = [row["evaluation_score"] for row in run.metrics if "evaluation_score" in row]
    assert len(set(scores)) > 2
    assert (run.summary["best"]["by"], run.summary["best"]["score"]) == ("evaluation", max(scores))
    assert rl_cluster.evaluate(run, best=True, seed=1)["mean_return"] == max(scores)


def test_a_run_starts_from_anothers_weights_and_statistics(train):
    source = train(env="CartPole-v1", stop={"return": 100, "steps": 200_000})
    run = train(env="CartPole-v1", init_from=source.path, learning_rate=1e-9, stop={"steps": 1})
    assert run.summary["steps"] < 2000
    assert rl_cluster.evaluate(run, 5)["mean_return"] > 80
    with pytest.raises(JobError, match="trained with the observation_space"):
        train(env=Clock, init_from=source.path)
    with pytest.raises(JobError, match="that run's network has hidden"):
        train(env="CartPole-v1", init_from=source.path, network={"hidden": [8]})


def test_a_number_that_only_some_episodes_have_has_no_mean(train, capsys):
    class Sparse(Cue):
        def step(self, action):
            return *super().step(action)[:4], {"success": True} if self.side else {}

    run = train(env=Sparse, stop={"info": {"success": 0.9}, "steps": 5000}, progress=True)
    assert run.summary["stop_reason"] == "steps" and "info/success" not in run.metrics[-1]
    assert capsys.readouterr().err.count("stop.info.success has no mean") == 1
    assert rl_cluster.evaluate(run, env=Sparse)["info"] == {}
