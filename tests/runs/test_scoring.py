import numpy as np
import pytest

import rl_cluster
from rl_cluster.job_file import make_job
from rl_cluster.runs.driver import Driver
from rl_cluster.runs.preparation import prepare
from rl_cluster.training.team import LocalTeam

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
    driver.finish("steps")
    trained, loaded = (
        rl_cluster.Policy(network, team.server.weights, team.server.statistics),
        rl_cluster.load_policy(tmp_path),
    )
    observations = np.random.default_rng(0).normal(1000, 50, (200, 2))
    np.testing.assert_array_equal(loaded.act(observations), trained.act(observations))
    np.testing.assert_array_equal(loaded.value(observations), trained.value(observations))


def test_a_bad_number_in_a_periodic_evaluation_does_not_end_the_run(train, capsys):
    run = train(
        env=WITNESS,
        env_kwargs={"faults": {1: "reward"}, "culprit": 1},  # Training has only environment 0.
        envs_per_worker=1,
        evaluation={"every_steps": 100},
        stop={"steps": 200},
        progress=True,
    )
    assert run.summary["status"] == "finished" and run.summary["best"] is None
    assert "was dropped: the reward is not finite" in capsys.readouterr().err
