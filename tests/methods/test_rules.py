"""Methods reduce to one another, and each update rule keeps its promise."""

import numpy as np
import pytest

from rl_cluster.job_loading import load_job
from rl_cluster.methods.base import Context
from rl_cluster.methods.second_order import fisher_product
from tests.methods.probes import CLASSES, Match, server_after, update_and_rollout, worker_and_rollout

A2C = CLASSES["a2c"]().settings() | {"env": Match, "envs_per_worker": 4, "rollout_steps": 6}


def moved(updates, **settings):
    return server_after(updates, **settings).weights - server_after(0, **settings).weights


@pytest.mark.parametrize("does", ["discrete", "box"])
def test_a3c_with_one_worker_is_a2c(does):
    a3c, a2c = (moved(20, algorithm=name, env_kwargs={"does": does}, **A2C) for name in ("a3c", "a2c"))
    assert a2c.any()
    np.testing.assert_array_equal(a3c, a2c)


@pytest.mark.parametrize("does", ["discrete", "box"])
@pytest.mark.parametrize("algorithm", ["ppo", "a3c-ppo"])
def test_one_full_batch_epoch_of_ppo_is_an_a2c_step(algorithm, does):
    # SGD, since Adam's first step would hide a wrong scale.
    common = A2C | {"env_kwargs": {"does": does}, "optimizer": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    del common["momentum"]
    common["normalize_observations"] = False  # The first rollout is acted on raw observations, so no ratio would be 1.
    ppo = moved(1, algorithm=algorithm, epochs=1, minibatch_size=24, **common)
    assert np.abs(ppo).max() > 1e-3
    np.testing.assert_allclose(ppo, moved(1, algorithm="a2c", **common), atol=1e-6)


def test_actor_critic_is_a2c_with_rollouts_of_one_step():
    common = CLASSES["actor-critic"]().settings() | {"env": Match, "envs_per_worker": 4}
    a2c = moved(20, algorithm="a2c", rollout_steps=1, value_weight=1, **common)
    np.testing.assert_array_equal(moved(20, algorithm="actor-critic", **common), a2c)


def test_reinforce_with_the_critic_as_its_baseline_is_vpg():
    vpg = moved(3, env=Match, algorithm="vpg")
    np.testing.assert_array_equal(moved(3, env=Match, algorithm="reinforce", baseline="critic"), vpg)


def test_the_actor_and_the_critic_have_their_own_step_sizes():
    settings = {"algorithm": "actor-critic", "learning_rate": 1e-3, "critic_learning_rate": 0.1, "optimizer": "adam"}
    change = moved(1, env=Match, env_kwargs={"sees": "discrete"}, network={"kind": "table"}, **settings)
    assert np.abs(change) == pytest.approx([1e-3] * 4 + [0.1] * 2, rel=1e-3)


def improved(**settings):
    """One update. Gives the update, the batch, and the outputs from before and after."""
    update, rollout = update_and_rollout(env=Match, envs_per_worker=16, **settings)
    batch, before = update.estimate(rollout, {})
    update.method.improve(update, rollout, Context(0, {}))
    return update, batch, before, update.network.forward(batch.features, batch.memory)


@pytest.mark.parametrize("limit", [1e-3, 0.05])
@pytest.mark.parametrize("does", ["discrete", "box", "mixed"])
def test_trpo_gains_and_uses_most_of_its_kl_limit(does, limit):
    update, batch, before, after = improved(algorithm="trpo", kl_limit=limit, env_kwargs={"does": does})
    assert limit / 3 < after.policy.kl_from(before.policy).mean() <= limit
    assert update.policy_loss(batch, after)[0] < update.policy_loss(batch, before)[0]


def test_a_failed_search_leaves_the_policy_as_it_was():
    update, rollout = update_and_rollout(env=Match, algorithm="trpo", kl_limit=1e12, env_kwargs={"does": "box"})
    network, start = update.network, update.network.weights.copy()
    with np.errstate(all="ignore"):
        update.method.improve(update, rollout, Context(0, {}))
    np.testing.assert_array_equal(network.weights[network.actor], start[network.actor])
    assert (network.weights[network.critic] != start[network.critic]).any()


def test_the_natural_step_solves_the_damped_fisher_system():
    settings = {"algorithm": "natural-gradient", "cg_iterations": 50, "cg_damping": 0.05, "learning_rate": 0.3}
    update, rollout = update_and_rollout(env=Match, network={"hidden": [3]}, env_kwargs={"does": "box"}, **settings)
    network, (batch, outputs) = update.network, update.estimate(rollout, {})
    start, axes = network.weights.copy(), np.eye(network.actor.stop, dtype=np.float32)
    fisher = np.array([fisher_product(update.network, batch, outputs, axis) for axis in axes])
    expected = -0.3 * np.linalg.solve(fisher + 0.05 * axes, update.gradient(batch, outputs)[network.actor])
    update.method.improve(update, rollout, Context(0, {}))
    np.testing.assert_allclose((network.weights - start)[network.actor], expected, atol=1e-4)


@pytest.mark.parametrize("does", ["discrete", "box"])
def test_quasi_newton_ends_at_a_minimum_of_the_penalised_loss(does):
    settings = {"algorithm": "quasi-newton", "kl_weight": 3, "lbfgs_iterations": 50, "network": {"hidden": []}}
    update, batch, before, _ = improved(env_kwargs={"does": does}, **settings)
    network, end = update.network, update.network.weights.copy()

    def penalised(weights):
        network.load(weights)
        outputs = network.forward(batch.features)
        return update.policy_loss(batch, outputs)[0] + 3 * outputs.policy.kl_from(before.policy).mean()

    assert penalised(end) < update.policy_loss(batch, before)[0] - 0.002
    assert penalised(end) <= min(penalised(end + update.rng.normal(0, 0.01, len(end))) for _ in range(30)) + 1e-6


@pytest.mark.parametrize("kind", ["mlp", "lstm"])
def test_an_epoch_of_minibatches_holds_each_step_once_as_the_network_saw_it(kind):
    update, rollout = update_and_rollout(env=Match, algorithm="ppo", envs_per_worker=6, network={"kind": kind})
    batch = update.estimate(rollout, {})[0]._replace(targets=np.arange(42))
    parts = list(batch.minibatches(14, update.rng))
    assert len(parts) == 3
    assert sorted(np.concatenate([part.targets for part in parts])) == list(range(42))
    for part in parts:
        again = update.network.forward(part.features, part.memory).policy.log_prob(part.actions)
        np.testing.assert_allclose(again, batch.log_probs[part.targets], atol=1e-5)


def test_q_learning_bootstraps_from_a_target_network_that_follows_each_period():
    worker, rollout = worker_and_rollout(env=Match, algorithm="q-learning", target_period=5, gae_lambda=0)

    def gradient_at(version):
        return worker.rule.gradient(rollout, Context(version, {})).payload

    gradient_at(0)
    worker.network.move(worker.rng.normal(0, 0.1, worker.network.size))
    np.testing.assert_array_equal(gradient_at(1), gradient_at(4))
    assert not np.allclose(gradient_at(4), gradient_at(5))


@pytest.mark.parametrize(("name", "rounds"), [("hill-climbing", 100), ("genetic", 60), ("nelder-mead", 300)])
def test_each_search_climbs_a_bowl(name, rounds):
    job, rng = load_job(None, {"env": Match, "algorithm": name}), np.random.default_rng(0)
    state, weights, scores, top = {}, np.zeros(4), None, np.array([1, -2, 0.5, 3])
    for _ in range(rounds):
        weights, state["candidates"] = job.method.propose(state, weights, scores, rng)
        scores = -np.square(state["candidates"] - top).sum(1)
    assert weights == pytest.approx(top, abs=0.1)


def test_a_batch_without_one_real_step_changes_nothing(train):
    # CartPole's own vector environment spends a step on each reset.
    run = train(
        env="CartPole-v1",
        algorithm="ppo",
        envs_per_worker=1,
        rollout_steps=1,
        normalize_advantages=False,
        stop={"steps": 100},
    )
    assert run.summary["status"] == "finished" and run.summary["episodes"] > 1
