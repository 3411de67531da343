"""The default method learns, whatever the scale of the task's numbers."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TransformObservation, TransformReward

import rl_cluster
from rl_cluster.runs.checkpoints import load_checkpoint

JOBS = Path(__file__).parents[2] / "jobs"


def scaled_cartpole(shift=0, stretch=1, pay=1):
    env = TransformReward(gymnasium.make("CartPole-v1"), lambda reward: reward * pay)
    return TransformObservation(env, lambda seen: shift + stretch * seen, gymnasium.spaces.Box(-np.inf, np.inf, (4,)))


@pytest.mark.parametrize("scales", [{"shift": 1000, "stretch": 50}, {"pay": 1000}, {"pay": 0.001}], ids=str)
def test_defaults_learn_at_any_scale_and_report_the_environments_own_returns(train, scales):
    pay = scales.get("pay", 1)
    run = train(env=scaled_cartpole, env_kwargs=scales, stop={"return": 150 * pay, "steps": 100_000})
    last = run.metrics[-1]
    assert run.summary["stop_reason"] == "return"
    assert last["return_mean"] == pytest.approx(last["length_mean"] * pay)
    env, policy = scaled_cartpole(**scales), rl_cluster.load_policy(run)
    observation, _ = env.reset(seed=0)
    for _ in range(100):
        observation, _, fell, _, _ = env.step(policy.act(observation))
        assert not fell


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "rmsprop", "learning_rate": 1e-3},
        {"optimizer": "sgd", "learning_rate": 0.3},
        {"network": {"shared": True}},
        {"gae_lambda": 1, "entropy_weight": 0.01},
        {"rollout_steps": "episode", "envs_per_worker": 4},
    ],
    ids=str,
)
def test_each_variant_learns(train, settings):
    run = train(env="CartPole-v1", stop={"return": 100, "steps": 100_000}, **settings)
    assert run.summary["stop_reason"] == "return"


def test_an_entropy_bonus_keeps_the_policy_undecided(train):
    without, bonus = (train(env="CartPole-v1", entropy_weight=weight, stop={"steps": 15_000}) for weight in (0, 3))
    assert bonus.metrics[-1]["entropy"] > 0.68 > without.metrics[-1]["entropy"]


def test_a_run_in_one_process_repeats_with_its_staleness(train):
    runs = [train(env="CartPole-v1", interleave=4, seed=seed, stop={"steps": 5000}) for seed in (1, 1, 2)]
    first, again, other = (load_checkpoint(run.path).snapshot.weights for run in runs)
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert runs[0].metrics[-1]["staleness_mean"] == runs[1].metrics[-1]["staleness_mean"] > 0


def test_the_2016_job_makes_one_update_of_every_five_steps(train):
    run = train(JOBS / "a3c-2016.yaml", interleave=4, stop={"steps": 2000})
    assert (run.summary["steps"], run.summary["updates"], run.metrics[-1]["learning_rate"]) == (2000, 400, 0)


@pytest.mark.slow
def test_the_pendulum_job_reaches_its_target_within_a_million_steps(train, ray_here):
    run = train(JOBS / "pendulum.yaml", workers=2, stop={"return": -200, "steps": 1e6})
    assert run.summary["stop_reason"] == "return"
