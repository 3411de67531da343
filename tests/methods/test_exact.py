"""On tasks that can be solved exactly, the estimators agree with the solution."""

from functools import cache, partial

import numpy as np
import pytest
import torch

import rl_cluster
from rl_cluster.envs.env_batch import Watch
from rl_cluster.methods.second_order import fisher_product
from rl_cluster.networks.distribution import Distribution
from rl_cluster.training.worker import Worker
from tests.methods.probes import Loops, Steady, Tabular, prepared, server_after, update_of

LOGITS = torch.tensor([[0.4, -0.3], [-0.5, 0.2], [0.3, 0.0]], dtype=torch.float64)
TRUE_VALUES = Tabular.values(LOGITS).numpy()
TRUE_GRADIENT = torch.func.grad(lambda logits: Tabular.values(logits)[0])(LOGITS).numpy().ravel()
TABLE = {"network.kind": "table", "normalize_returns": False, "normalize_advantages": False}
# Few episodes a batch, so that a baseline that included the episode itself would be far off.
BATCHES, EPISODES = 1200, 3


def worker_for(critic=TRUE_VALUES, **settings):
    worker = Worker(prepared(env=Tabular, gamma=1, **TABLE, **settings).plan, 0, 0, 0, Watch())
    worker.network.load(np.r_[LOGITS.ravel(), critic][: worker.network.size])
    return worker


@cache
def experience(batches=BATCHES, episodes=EPISODES):
    worker = worker_for(algorithm="reinforce", envs_per_worker=min(episodes, 200))
    choose = partial(Distribution.sample, rng=worker.rng)
    return [worker.collector.whole_episodes(choose, episodes) for _ in range(batches)]


@cache
def estimates(reweigh=None, **settings):
    """The uphill gradient from each batch."""
    update, found = update_of(worker_for(**{"algorithm": "reinforce"} | settings)), []
    for rollout in experience():
        batch, outputs = update.estimate(rollout, {})
        found.append(-update.gradient(reweigh(batch, rollout) if reweigh else batch, outputs, "actor")[:6])
    return np.array(found)


def standard_errors_off(samples):
    return np.abs((samples.mean(0) - TRUE_GRADIENT) / (samples.std(0) / len(samples) ** 0.5)).max()


def variance(**settings):
    return estimates(**settings).var(0).sum()


BY_EPISODE = {"algorithm": "a2c", "rollout_steps": "episode"}


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"credit": credit, "baseline": baseline}
            for credit in ("episode", "to-go")
            for baseline in ("none", "mean", "optimal", "time", "critic")
        ),
        {"algorithm": "vpg", "critic": (9.0, -2.0, 4.0)},  # As a baseline, even a wrong critic adds no bias.
        BY_EPISODE | {"gae_lambda": 0.0},
        BY_EPISODE | {"gae_lambda": 0.7},
    ],
    ids=lambda settings: " ".join(map(str, settings.values())),
)
def test_the_mean_estimate_is_the_true_gradient(settings):
    assert standard_errors_off(estimates(**settings)) < 3.5


def by_own_length(batch, rollout):
    lengths = rollout.real.sum(0)
    return batch._replace(
        sample_weights=batch.sample_weights * np.tile(4 / lengths, len(rollout.real)).astype(np.float32)
    )


def test_that_check_catches_dividing_each_episode_by_its_length():
    samples = estimates(by_own_length, credit="to-go", baseline="critic")
    # Not even at the step size that suits it best.
    best_scale = (samples.mean(0) @ TRUE_GRADIENT) / (samples.mean(0) @ samples.mean(0))
    assert standard_errors_off(samples * best_scale) > 5


def test_that_check_catches_bootstrapping_from_a_wrong_critic():
    assert standard_errors_off(estimates(**BY_EPISODE, gae_lambda=0.0, critic=(9.0, -2.0, 4.0))) > 5


def test_variance_falls_with_each_idea():
    whole, to_go = variance(credit="episode", baseline="none"), variance(credit="to-go", baseline="none")
    with_critic, one_step = variance(credit="to-go", baseline="critic"), variance(**BY_EPISODE, gae_lambda=0.0)
    assert whole > 1.2 * to_go
    assert to_go > 1.2 * with_critic
    assert with_critic > 1.2 * one_step


def test_the_optimal_constant_beats_the_mean_which_beats_none():
    def spread(baseline):
        update = update_of(worker_for(algorithm="reinforce", credit="episode", baseline=baseline))
        return np.var([update.gradient(*update.estimate(rollout, {})) for rollout in experience(100, 60)], 0).sum()

    assert spread("optimal") < spread("mean") < spread("none")


def test_the_sampled_fisher_matrix_is_the_true_one():
    update = update_of(worker_for(algorithm="trpo", rollout_steps="episode"))
    batch, outputs = update.estimate(experience(1, 6000)[0], {})
    found = [fisher_product(update.network, batch, outputs, axis) for axis in np.eye(6, dtype=np.float32)]
    visits = torch.linalg.inv(torch.eye(3) - Tabular.chain(LOGITS)[1])[0]
    scores = torch.func.jacrev(lambda logits: logits.log_softmax(1))(LOGITS).reshape(6, 6)
    true = scores.T @ ((visits[:, None] * LOGITS.softmax(1)).reshape(6, 1) * scores)
    np.testing.assert_allclose(found, true, rtol=0.05, atol=1e-6)


FROZEN = TABLE | {"env": Tabular, "start_from": LOGITS.ravel(), "learning_rate": 1e-12}


@pytest.mark.parametrize(
    ("updates", "settings"),
    [
        (1, {"algorithm": "vpg", "episodes": 4000, "critic_fit": "lbfgs"}),
        (25, {"algorithm": "vpg", "episodes": 300, "critic_fit": "lbfgs", "critic_targets": "bellman"}),
        (15, {"algorithm": "vpg", "episodes": 800, "critic_learning_rate": 0.03, "minibatch_size": 200, "epochs": 2}),
        (900, {"algorithm": "actor-critic", "critic_learning_rate": 0.04}),
    ],
    ids=["monte-carlo", "bellman", "adam", "online"],
)
def test_the_critic_finds_the_true_values(updates, settings):
    assert server_after(updates, gamma=1, **FROZEN, **settings).weights[6:] == pytest.approx(TRUE_VALUES, rel=0.07)


def test_the_average_reward_and_the_differential_values_are_the_true_ones():
    rewards, moves = (part.numpy() for part in Tabular.chain(LOGITS, endless=True))
    stationary = np.linalg.matrix_power(moves, 200)[0]
    rate = stationary @ rewards
    differential = np.linalg.solve(np.eye(3) - moves + stationary, rewards - rate)
    settings = {"algorithm": "a2c", "objective": "average-value", "gamma": 0.9, "critic_learning_rate": 0.01}
    server = server_after(100, env_kwargs={"endless": True}, rollout_steps=16, gae_lambda=0.5, **FROZEN, **settings)
    scores, values = server.progress.scores(), server.weights[6:]
    assert scores["reward_per_step"] == pytest.approx(rate, rel=0.02)
    discounted = np.linalg.solve(np.eye(3) - 0.9 * moves, rewards)
    assert scores["average_value"] == pytest.approx(stationary @ discounted, rel=0.02)
    assert values - stationary @ values == pytest.approx(differential, abs=0.05)


@pytest.mark.parametrize(("terminates", "value"), [(False, 10), (True, 2.63)])
@pytest.mark.parametrize("algorithm", ["a2c", "q-learning"])
def test_a_time_limit_is_not_an_end_but_termination_wins_over_it(algorithm, terminates, value):
    """With termination, the one state's value is the mean of 4.10, 3.44, 2.71, 1.9 and 1."""
    settings = {"gamma": 0.9, "gae_lambda": 1, "rollout_steps": 10, "envs_per_worker": 4, "optimizer": "sgd"}
    settings |= {"learning_rate": 0.2, "max_grad_norm": 0, "normalize_returns": False, "network.kind": "table"}
    settings |= {"target_period": 1, "epsilon": 1} if algorithm == "q-learning" else {}
    server = server_after(200, env=Steady, env_kwargs={"terminates": terminates}, algorithm=algorithm, **settings)
    assert server.weights[-1] == pytest.approx(value, abs=0.01 if algorithm == "a2c" else 0.3)


@pytest.mark.parametrize(
    ("algorithm", "objective", "rate"),
    [
        ("a3c", "start-value", 0.25),
        ("a3c", "average-value", 0.5),
        *((name, "average-reward", 0.5) for name in ("a3c", "actor-critic", "ppo", "trpo")),
    ],
)
def test_the_objective_decides_between_a_small_reward_now_and_a_larger_one_later(train, algorithm, objective, rate):
    run = train(env=Loops, algorithm=algorithm, objective=objective, gamma=0.5, stop={"steps": 20_000})
    result = rl_cluster.evaluate(run, 2, env=Loops, **{"evaluation.max_steps": 100})
    assert result["reward_per_step"] == rate


def test_a_continuing_task_is_reported_stopped_and_scored_by_reward_per_step(train):
    stop = {"reward_per_step": 0.47, "steps": 500_000}
    run = train(env=Loops, objective="average-reward", gamma=0.9, stop=stop, evaluation={"episodes": 2})
    assert run.summary["stop_reason"] == "reward_per_step"
    assert run.metrics[-1]["return_mean"] is None
    assert 0.47 <= run.metrics[-1]["reward_per_step"] <= 0.5
    result = rl_cluster.evaluate(run, 2, env=Loops)
    assert (result["score"], result["average_value"]) == pytest.approx((0.5, 5))
