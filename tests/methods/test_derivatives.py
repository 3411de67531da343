"""From the loss to the weights: the whole chain of written-out derivatives, against autograd."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Categorical, Normal

from rl_cluster.methods.base import Context
from rl_cluster.methods.second_order import fisher_product
from rl_cluster.networks.network import Network
from tests.methods.probes import ACTIONS, Match, update_and_rollout, worker_and_rollout

dense_jobs = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 1000),
        "env_kwargs.sees": st.sampled_from(["box", "dict"]),
        "env_kwargs.does": st.sampled_from(list(ACTIONS)),
        "network.hidden": st.lists(st.integers(1, 6), min_size=1, max_size=3),
        "network.activation": st.sampled_from(["tanh", "relu"]),
        "network.shared": st.booleans(),
    }
) | st.sampled_from([{"env_kwargs.sees": "discrete", "network.kind": "table"}, {"network.hidden": []}])


def assert_close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, atol=tolerance * (np.abs(np.asarray(expected)).max() + 1e-2))


def in_torch(network, weights, features):
    """The distribution of each action column, and the values, as functions of a tensor of weights."""
    outputs = []
    for tower, place in zip(network.towers, (network.actor, network.critic), strict=False):
        values = torch.tensor(features["vector"]).double()
        for depth, (matrix, bias) in enumerate(tower.shape.views(weights[place])):
            inputs = getattr(torch, network.architecture.activation)(values) if depth else values
            values = torch.nn.functional.linear(inputs, matrix.T, bias)
        outputs.append(values)
    codec, split = network.actions, network.actions.groups * network.actions.options
    logits = outputs[0][:, :split].view(len(values), codec.groups, codec.options)
    columns = [Categorical(logits=logits[:, group, exists]) for group, exists in enumerate(codec.exists)]
    columns += [Normal(outputs[0][:, split + i], log_std.exp()) for i, log_std in enumerate(weights[network.log_stds])]
    return columns, outputs[-1][:, -1]


@given(dense_jobs)
def test_the_gradient_of_the_whole_loss(job):
    loss_settings = {"algorithm": "ppo", "entropy_weight": 0.3, "value_weight": 0.7, "clip": 0.1}
    update, rollout = update_and_rollout(env=Match, envs_per_worker=3, **loss_settings, **job)
    network, (batch, _) = update.network, update.estimate(rollout, {})
    network.move(update.rng.normal(0, 0.05, network.size))  # So that some ratios are clipped.
    found = update.gradient(batch, network.forward(batch.features, track=True))

    weights = torch.tensor(network.weights).double().requires_grad_()
    columns, values = in_torch(network, weights, batch.features)
    actions, old, advantages, targets = map(torch.tensor, (batch.actions, *batch[-3:]))
    ratio = (sum(part.log_prob(column) for part, column in zip(columns, actions.T, strict=True)) - old).exp()
    gain = torch.min(ratio * advantages, ratio.clamp(0.9, 1.1) * advantages)
    loss = (-gain - 0.3 * sum(part.entropy() for part in columns) + 0.7 * (values - targets) ** 2).mean()
    assert_close(found, torch.autograd.grad(loss, weights)[0])


@given(dense_jobs)
def test_the_fisher_product_is_the_curvature_of_the_kl(job):
    update, rollout = update_and_rollout(env=Match, envs_per_worker=3, algorithm="a2c", **job)
    network, (batch, outputs) = update.network, update.estimate(rollout, {})
    start, direction = torch.tensor(network.weights).double(), np.zeros(network.size, np.float32)
    direction[network.actor] = update.rng.normal(size=network.actor.stop)

    def kl(weights):
        old, new = (in_torch(network, point, batch.features)[0] for point in (start, weights))
        return sum(map(torch.distributions.kl_divergence, old, new)).mean()

    expected = torch.autograd.functional.vhp(kl, start, torch.tensor(direction).double())[1]
    assert_close(fisher_product(update.network, batch, outputs, direction[network.actor]), expected[network.actor])


@given(st.integers(0, 1000), st.booleans())
def test_the_gradient_of_one_step_q_learning(seed, shared):
    settings = {"algorithm": "q-learning", "gae_lambda": 0, "gamma": 0.9, "normalize_returns": False, "seed": seed}
    worker, rollout = worker_and_rollout(env=Match, network={"hidden": [4], "shared": shared}, **settings)
    found = worker.rule.gradient(rollout, Context(0, {})).payload
    weights = torch.tensor(worker.network.weights).double().requires_grad_()

    def action_values(features):
        rows = features["vector"].reshape(-1, 2)
        (choice,), values = in_torch(worker.network, weights, {"vector": rows})
        return (values[:, None] + choice.logits - choice.logits.max(1, True).values).view(-1, len(rollout.state), 2)

    now = action_values(rollout.features)
    best_next = torch.cat([now[1:], action_values(rollout.cut_features)]).max(2).values.detach()
    targets = torch.tensor(rollout.rewards) + 0.9 * best_next * torch.tensor(~rollout.terminated)
    taken = now.gather(2, torch.tensor(rollout.actions).long())[..., 0]
    assert_close(found, torch.autograd.grad((taken - targets).square().mean(), weights)[0])


@settings(max_examples=20)
@given(dense_jobs | st.fixed_dictionaries({"seed": st.integers(0, 1000), "network.normalize_critic": st.just(True)}))
def test_the_torch_tower_agrees_with_the_dense_one(job):
    update, rollout = update_and_rollout(env=Match, envs_per_worker=3, algorithm="a2c", **job)
    update.network.move(
        update.rng.normal(0, 0.05, update.network.size)
    )  # A normalised critic's last layer starts at 0.
    direction, results = update.rng.standard_normal(update.network.actor.stop, np.float32), []
    twin = Network(update.network.architecture, use_torch=True)
    twin.load(update.network.weights)
    for network in (update.network, twin):
        update.network = network
        batch, outputs = update.estimate(rollout, {})
        results.append([batch.log_probs, update.gradient(batch, outputs), network.tangent(direction)])
    for dense, autograd in zip(*results, strict=True):
        assert_close(dense, autograd)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(("sees", "kind"), [("box", "lstm"), ("image", "cnn"), ("image", "lstm")])
def test_trunks_gradients_and_tangents_match_finite_differences(sees, kind, shared):
    network = {"kind": kind, "shared": shared, "hidden": [8], "activation": "tanh"}
    update, rollout = update_and_rollout(
        env=Match, env_kwargs={"sees": sees, "does": "box"}, algorithm="a2c", envs_per_worker=3, network=network
    )
    network, (batch, outputs) = update.network, update.estimate(rollout, {})
    gradient, start = update.gradient(batch, outputs), network.weights.copy()
    # Near the gradient, where the slope stands well above rounding, but not on it, so that every part counts.
    direction = gradient + gradient.std() * update.rng.standard_normal(network.size, np.float32)
    direction /= np.linalg.norm(direction)
    tangent = network.tangent(direction[network.actor])[:, 0]

    def measure(step):
        network.load(start + step * direction)
        moved = network.forward(batch.features, batch.memory)
        return np.r_[
            update.policy_loss(batch, moved)[0] + update.value_loss(batch, moved.values, 0.5)[0],
            moved.policy.means[:, 0],
        ]

    slopes = (measure(1e-3) - measure(-1e-3)) / 2e-3
    assert slopes[0] == pytest.approx(gradient @ direction, rel=0.02)
    assert_close(slopes[1:], tangent, 0.05)
