import time

import numpy as np
import pytest

import rl_cluster
from rl_cluster.job_loading import make_job
from rl_cluster.runs import driver as driving
from rl_cluster.runs import evaluation_manager
from rl_cluster.runs.driver import Driver
from rl_cluster.runs.preparation import prepare
from rl_cluster.training.local_team import LocalTeam
from tests.witnesses import Witness

WITNESS = "tests.witnesses:Witness"


@pytest.mark.parametrize("side_by_side", [7, 32, 200])
def test_short_episodes_are_not_favoured(train, side_by_side):
    run = train(env="tests.witnesses:ShortOrLong", stop={"steps": 1})
    result = rl_cluster.evaluate(run, 100, envs_per_worker=side_by_side)
    low, high = result["interval"]
    assert (result["episodes"], result["actions"]) == (100, "greedy")
    assert result["mean_return"] == pytest.approx(505, abs=150)  # Three standard errors.
    assert low < result["mean_return"] < high and high - low == pytest.approx(196, rel=0.1)


def test_a_score_repeats_and_says_how_actions_were_chosen(train):
    run = train(env="CartPole-v1", stop={"steps": 1})
    greedy, sampled = (rl_cluster.evaluate(run, 5, greedy=greedy) for greedy in (True, False))
    assert sampled == rl_cluster.evaluate(run, 5, greedy=False) and sampled["actions"] == "sampled"
    assert sampled["mean_return"] != greedy["mean_return"]
    assert rl_cluster.evaluate(run, 1)["interval"] is None


def test_a_loaded_policy_acts_exactly_as_the_trained_one(tmp_path):
    prepared = prepare(make_job({"env": WITNESS, "workers": 0, "stop": {"steps": 3000}}))
    team = LocalTeam(prepared.plan)
    driver = Driver(tmp_path, prepared, team)
    driver.start()
    while not driver.step().stop_reason:
        pass
    network = team.workers[0].network
    driver.finish()
    trained, loaded = (
        rl_cluster.Policy(network, team.server.weights, team.server.statistics),
        rl_cluster.load_policy(tmp_path, latest=True),
    )
    observations = np.random.default_rng(0).normal(1000, 50, (200, 2))
    np.testing.assert_array_equal(loaded.act(observations), trained.act(observations))
    np.testing.assert_array_equal(loaded.value(observations), trained.value(observations))


def test_a_bad_number_in_a_periodic_evaluation_does_not_end_the_run(train, capsys):
    run = train(
        env=WITNESS,
        algorithm="a3c",
        env_kwargs={"faults": {1: "reward"}, "culprit": 1},  # Training has only environment 0.
        envs_per_worker=1,
        evaluation={"every_steps": 100},
        stop={"steps": 200},
        progress=True,
    )
    assert run.summary["status"] == "finished" and run.summary["best"] is None
    assert "was dropped: the reward is not finite" in capsys.readouterr().err


def evaluated_with(train, disturb, **settings):
    """A run whose periodic evaluation calls `disturb` at each step of an episode that is long."""

    def env(env_index):
        return Witness(env_index, [3, 200], seen=lambda index, shown: index and disturb())

    return train(env=env, envs_per_worker=1, evaluation={"every_steps": 100, "episodes": 1}, **settings)


def test_a_passing_error_costs_one_evaluation(train):
    errors = [ConnectionError("hiccup")]

    def disturb():
        if errors:
            raise errors.pop()

    summary = evaluated_with(train, disturb, stop={"steps": 300}).summary
    assert (summary["status"], summary["best"]["score"]) == ("finished", 200)
    assert "hiccup" in summary["incidents"][0]["message"]


@pytest.mark.slow
def test_a_long_evaluation_is_announced_saved_through_and_ended_by_the_clock(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(driving, "LONG_EVALUATION_SECONDS", 0)
    monkeypatch.setattr(evaluation_manager, "OVERTIME_SECONDS", 0)
    saved = set()

    def disturb():
        saved.add(max((tmp_path / "run0/checkpoints").glob("latest-*")))
        time.sleep(0.05)

    run = evaluated_with(train, disturb, stop={"seconds": 2}, checkpoint_seconds=0.01, progress=True)
    said = capsys.readouterr().err
    assert "is under way" in said and "was dropped: stop.seconds has passed" in said
    assert len(saved) > 2 and run.summary["seconds"] < 8


def test_a_checkpoint_that_fails_during_an_evaluation_is_not_blamed_on_the_environment(train, monkeypatch):
    def full(*arguments):
        raise OSError("disk full")

    def disturb():
        monkeypatch.setattr(driving, "save_checkpoint", full)

    with pytest.raises(rl_cluster.RunFailed, match=r"^cannot write"):
        evaluated_with(train, disturb, stop={"steps": 300}, checkpoint_seconds=1e-9)


def test_a_sweep_is_not_scored_but_names_a_trial(tmp_path):
    (tmp_path / "0-seed1/checkpoints").mkdir(parents=True)
    (tmp_path / "sweep.json").touch()
    with pytest.raises(rl_cluster.JobError, match=r"is a sweep.*0-seed1$"):
        rl_cluster.evaluate(tmp_path)
