import copy

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution

import rl_cluster
from rl_cluster.envs.observations import MASK
from rl_cluster.errors import JobError
from rl_cluster.methods.sac import SoftUpdate
from rl_cluster.networks.dense import NORM_EPSILON, run_dense
from rl_cluster.networks.normaliser import return_scale
from rl_cluster.networks.squashed import bounded_log_std
from rl_cluster.policy.policy import Policy
from tests.methods.probes import Match, Steady, prepared, server_after

SMALL = {"warm_up_steps": 32, "minibatch_size": 32, "network": {"hidden": [32, 32]}}
SAC, DQN = {"algorithm": "sac"} | SMALL, {"algorithm": "q-learning", "replay_bytes": 1e6} | SMALL
BOTH = pytest.mark.parametrize("method", [SAC, DQN], ids=["sac", "q-learning"])
SPACES = [{"does": "box"}, {"masked": True}, {"does": "choices"}, {"does": "mixed", "sees": "dict"}]


class InTorch:
    """The same networks and losses under autograd, with torch's own distributions."""

    def __init__(self, update, rng):
        self.update, self.rng = update, copy.deepcopy(rng)
        self.weights = torch.tensor(update.network.weights, dtype=torch.float64, requires_grad=True)

    def act(self, features):
        update, actions = self.update, self.update.actions
        seen = torch.tensor(update.network.encode(features), dtype=torch.float64)
        outputs = run_dense(update.actor.shape.views(self.weights[update.parts["actor"]]), seen, torch.relu)[-1]
        logits, means, log_stds = outputs.split([actions.exists.size, actions.numbers, actions.numbers], 1)
        legal = torch.tensor(features.get(MASK, actions.exists))
        logits = logits.reshape(len(seen), *actions.exists.shape).masked_fill(~legal, -torch.inf)
        normal = Normal(means, bounded_log_std(log_stds, torch.tanh).exp())
        numbers = torch.tanh(means + normal.scale * torch.tensor(self.rng.standard_normal(means.shape, np.float32)))
        return seen, logits, numbers, TransformedDistribution(normal, [TanhTransform()]).log_prob(numbers).sum(1)

    def values(self, weights, seen, numbers, choices):
        def critic(own):
            *hidden, (head, _) = self.update.critics.towers[0].shape.views(own)
            last = run_dense(hidden, torch.cat([seen, numbers, torch.ones(len(seen), 1)], 1), torch.relu)[-1].relu()
            return torch.rms_norm(last, last.shape[1:], eps=NORM_EPSILON) @ head

        outputs = torch.stack([critic(own) for own in weights.chunk(2)])
        return outputs[..., 0] + (outputs[..., 1:] * choices.flatten(1)).sum(-1)


def update_and_batch(env_kwargs):
    server = server_after(3, env=Match, env_kwargs=env_kwargs, **SAC)
    update = SoftUpdate(server.method, server._setup, {}, server.weights)
    update.network.load(server.weights + update.rng.normal(0, 0.05, len(server.weights)))
    update.network.normaliser.load(server.statistics)
    update.log_temperatures[:] = np.log([0.3, 0.7])
    return update, next(server.learner.buffer.batches(1, 40, 2, 0.9, update.rng))


@pytest.mark.parametrize("env_kwargs", SPACES, ids=str)
def test_the_critics_gradient_is_autograds(env_kwargs):
    update, batch = update_and_batch(env_kwargs)
    oracle, actions, place = InTorch(update, update.rng), update.actions, update.parts["critic"]
    with torch.no_grad():
        seen, logits, numbers, _ = oracle.act(batch.next_features)
        future = oracle.values(torch.tensor(update.target_weights).double(), seen, numbers, logits.softmax(-1)).amin(0)
    taken = torch.tensor(batch.actions).double()
    choices = torch.eye(actions.options)[taken[:, : actions.groups].long()]
    values = oracle.values(oracle.weights[place], oracle.act(batch.features)[0], taken[:, actions.groups :], choices)
    targets = torch.tensor(batch.returns) + torch.tensor(batch.discounts) * future
    torch.nn.functional.mse_loss(values, targets.expand(2, -1)).backward()
    update.critic_gradient(batch)
    np.testing.assert_allclose(update.gradient[place], oracle.weights.grad[place], atol=1e-5)


@pytest.mark.parametrize("env_kwargs", SPACES, ids=str)
def test_the_policys_gradient_is_autograds(env_kwargs):
    update, batch = update_and_batch(env_kwargs)
    oracle, place = InTorch(update, update.rng), update.parts["actor"]
    seen, logits, numbers, log_probs = oracle.act(batch.features)
    values = oracle.values(oracle.weights[update.parts["critic"]], seen, numbers, logits.softmax(-1)).amin(0)
    entropy = Categorical(logits=logits).entropy().sum(1) if update.actions.groups else torch.zeros(1)
    (0.7 * log_probs - 0.3 * entropy - values).mean().backward()
    entropies = update.policy_gradient(update.network.encode(batch.features), batch.features)
    np.testing.assert_allclose(update.gradient[place], oracle.weights.grad[place], atol=1e-5)
    np.testing.assert_allclose(entropies, [entropy.mean().item(), -log_probs.mean().item()], atol=0.25)


@BOTH
@pytest.mark.parametrize(("terminates", "value"), [(False, 10), (True, 2.63)])
def test_a_time_limit_is_not_an_end_but_termination_wins_over_it(method, terminates, value):
    settings = {"env_kwargs": {"terminates": terminates}, "gamma": 0.9, "return_steps": 5, "target_rate": 0.1}
    server = server_after(60, env=Steady, **method | settings)
    policy = Policy(server._setup.network(), server.weights, server.statistics)
    assert policy.value(0) == pytest.approx(value, rel=0.07)


@pytest.mark.parametrize("workers", [1, 3, 16])
@pytest.mark.parametrize("ratio", [0.01, 1.5])
def test_the_ratio_of_updates_to_steps_holds_on_any_number_of_workers(train, workers, ratio):
    settings = {"updates_per_step": ratio, "warm_up_steps": 0, "minibatch_size": 2, "interleave": workers}
    last = train(env=Match, stop={"steps": 320}, **SAC | settings).metrics[-1]
    assert ratio * (last["steps"] - 40) - 1 <= last["gradient_steps"] <= ratio * last["steps"]


@pytest.mark.parametrize(
    ("method", "env_kwargs"),
    [(SAC, each) for each in (*SPACES, {"sees": "image"})] + [(DQN, {"masked": True}), (DQN, {"sees": "image"})],
    ids=lambda value: value.get("algorithm") or str(value),
)
def test_it_learns_each_kind_of_space(train, method, env_kwargs):
    run = train(env="tests.methods.probes:Match", env_kwargs=env_kwargs, stop={"steps": 1000}, return_steps=1, **method)
    assert rl_cluster.evaluate(run, 20, greedy=True)["mean_return"] == 4


def test_the_trunk_learns_and_workers_get_no_critics():
    settings = {"env": Match, "env_kwargs": {"sees": "image"}} | SAC
    server, first = server_after(3, **settings), prepared(**settings).snapshot.weights
    assert (server.weights[:100] != first[:100]).any()
    assert len(server.join(0, 1).weights) == server._setup.actor_size < len(first)


@pytest.mark.parametrize("key", [{"number_entropy": 0.6}, {"correlated_noise": False}], ids=str)
def test_the_keys_for_continuous_actions_change_the_training(key):
    usual, other = (server_after(20, env="Pendulum-v1", **SAC | change).weights for change in ({}, key))
    assert (usual != other).any()


class Jackpots(Steady):
    def __init__(self, every):
        super().__init__()
        self.every, self.time = every, 0

    def step(self, action):
        self.time += 1
        return 0, 1e4 if self.time % self.every == 0 else -0.01, *super().step(action)[2:]


@pytest.mark.parametrize(("every", "is_believed"), [(100, True), (2000, False)])
def test_an_outlier_is_limited_only_while_it_is_doubted_and_leaves_other_rewards_alone(every, is_believed):
    settings = {"env_kwargs": {"every": every}, "warm_up_steps": 10**6, "envs_per_worker": 1, "return_steps": 1}
    server = server_after(90, env=Jackpots, **SAC | settings | {"minibatch_size": 16_000})
    rewards = next(server.learner._minibatches(1, server._context())).returns * return_scale(server.statistics)
    np.testing.assert_allclose(rewards[rewards < 0], -0.01, rtol=1e-5)
    assert rewards.max() == pytest.approx(1e4) if is_believed else 0 < rewards.max() < 100


def test_an_action_without_bounds_is_refused():
    def unbounded():
        return gymnasium.wrappers.TransformAction(Match(does="box"), abs, spaces.Box(0, np.inf, (1,)))

    with pytest.raises(JobError, match="give the space finite bounds"):
        prepared(env=unbounded, algorithm="sac")


def test_init_from_brings_the_critics(train):
    source = train(env=Match, stop={"steps": 200}, **SAC)
    policies = [
        rl_cluster.load_policy(run)
        for run in (source, train(env=Match, init_from=source.path, stop={"steps": 1}, **SAC))
    ]
    np.testing.assert_array_equal(*(policy.network.weights for policy in policies))
    with pytest.raises(JobError, match="set algorithm=sac"):
        train(env=Match, init_from=source.path)


@pytest.mark.slow
@pytest.mark.parametrize("greedy", [True, False])
def test_its_export_squashes_and_samples_as_the_policy_does(train, tmp_path, greedy):
    run = train(env="Pendulum-v1", stop={"steps": 1000}, **SAC)
    rl_cluster.export(run, tmp_path / "policy.onnx", greedy=greedy)
    seen = np.tile(np.float32([0.6, 0.8, -2]), (4000, 1))
    exported = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"observation": seen})[0]
    ours = rl_cluster.load_policy(run).act(seen, greedy=greedy)
    np.testing.assert_allclose(*(np.quantile(actions, [0.2, 0.5, 0.8]) for actions in (exported, ours)), atol=0.15)
