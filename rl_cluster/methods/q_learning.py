"""n-step Q-learning: asynchronous, with a target network in each worker, or on a replay buffer.

The network is a duelling one, Q(s, a) = V(s) + A(s, a) − max A(s, ·), so the best action's value is V. With Q as one
output, errors in its common level swamp the small gaps between actions, and the greedy policy keeps collapsing.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from rl_cluster.job import Count, Fraction, Job, Positive, Steps
from rl_cluster.maths.losses import squared_error
from rl_cluster.maths.returns import lambda_returns
from rl_cluster.methods.base import Context, Contribution, Learner, Method, Metrics, Setup, State, WorkerRule
from rl_cluster.methods.descent import AsynchronousGradients, Descent, GradientMethod, GradientWorker
from rl_cluster.methods.estimators import next_values, scaled_rewards, statistics_for
from rl_cluster.methods.minibatches import Batch
from rl_cluster.methods.off_policy import OffPolicy, ReplayLearner
from rl_cluster.networks.distribution import Exploration
from rl_cluster.networks.network import Network
from rl_cluster.replay.buffer import Transitions
from rl_cluster.rollout import Rollout


class ActionValueMethod(GradientMethod):
    conditions: ClassVar = GradientMethod.conditions | {
        "epsilon": ("exploration", "epsilon-greedy"),
        "exploration_steps": ("exploration", "epsilon-greedy"),
        "temperature": ("exploration", "softmax"),
    }

    learning_rate: Positive = 1e-3
    exploration: Literal["epsilon-greedy", "greedy", "softmax"] = "epsilon-greedy"
    epsilon: Fraction = 0.1
    exploration_steps: Steps = 100_000
    temperature: Positive = 0.01

    def exploration_at(self, steps: float = math.inf) -> Exploration:
        if self.exploration == "epsilon-greedy":
            return Exploration(epsilon=max(self.epsilon, 1 - steps / self.exploration_steps))
        return Exploration(temperature=self.temperature if self.exploration == "softmax" else 0)

    def network_faults(self, name: str, network: Network) -> dict[str, Any]:
        actions = network.actions
        reason = f"{name} values each action, so it needs one discrete choice, not {actions.space}"
        return super().network_faults(name, network) | {reason: actions.groups != 1 or actions.numbers}


class QLearning(ActionValueMethod, AsynchronousGradients):
    total_envs: ClassVar = 64
    usual_rollout_steps: ClassVar = 16

    gae_lambda: Fraction = 0.9
    target_period: Count = 5

    @classmethod
    def variant(cls, given: dict[str, Any]) -> type[Method]:
        return ReplayQLearning if cls is QLearning and given.get("replay_bytes") is not None else cls

    @classmethod
    def key_of_other_variant(cls, key: str) -> str | None:
        return "it would be ignored without replay_bytes" if key in ReplayQLearning.job_keys() else None

    def worker(self, setup: Setup, network: Network) -> WorkerRule[Any]:
        return QLearningWorker(self, setup, network)

    def faults(self, job: Job) -> dict[str, Any]:
        reason = "demonstrations: q-learning takes them only into a replay buffer; set replay_bytes=1e9"
        return super().faults(job) | {reason: job.demonstrations}


class ReplayQLearning(ActionValueMethod, OffPolicy):
    exploration_steps: Steps = 10_000

    @classmethod
    def key_of_other_variant(cls, key: str) -> str | None:
        return "it would be ignored with replay_bytes" if key in QLearning.job_keys() else None

    def learner(self, setup: Setup, state: State) -> Learner[Any]:
        return DoubleQLearner(self, setup, state)


def _gradient(network: Network, batch: Batch) -> tuple[np.ndarray, Metrics]:
    """Of the squared error between each action's value and its target."""
    outputs = network.forward(batch.features, batch.memory, track=True)
    gaps, gap_gradients = outputs.policy.gaps(batch.actions)
    losses, gradients = squared_error(outputs.values + gaps, batch.targets)
    gradients *= batch.sample_weights
    metrics = {"value_loss": float(np.average(losses, weights=batch.sample_weights))}
    return network.backward(gap_gradients * gradients[:, None], gradients), metrics


class QLearningWorker(GradientWorker[QLearning]):
    def __init__(self, method: QLearning, setup: Setup, network: Network) -> None:
        super().__init__(method, setup, network)
        self._target, self._target_age = setup.network(), -1

    def gradient(self, rollout: Rollout, context: Context) -> Contribution:
        method, network, target = self.method, self.network, self._target
        if (age := context.version // method.target_period) != self._target_age:
            self._target_age = age
            target.load(network.weights)
        statistics, batch = statistics_for(rollout, context.statistics), Batch.of(rollout, method.whole_episodes)
        network.normaliser.load(statistics)
        target.normaliser.load(statistics)
        rewards = scaled_rewards(rollout, statistics)
        best_values = target.forward(batch.features, batch.memory, actor=False).values.reshape(rewards.shape)
        following = next_values(rollout, best_values, target)
        returns = lambda_returns(
            rewards, following, rollout.terminated, rollout.truncated, method.gamma, method.gae_lambda
        )
        gradient, metrics = _gradient(network, batch._replace(targets=returns.ravel()))
        return Contribution(gradient, context.version, metrics)


class DoubleQLearner(ReplayLearner[ReplayQLearning]):
    """The target network values the action that the learning one prefers (van Hasselt et al., 2016)."""

    @cached_property
    def _networks(self) -> list[Network]:
        return [self.setup.network(self.setup.learning_device()) for _ in range(2)]

    @cached_property
    def _descent(self) -> Descent:
        return Descent(self.setup.actor_size, self.state, self._networks[0].hidden_matrices)

    def learn(
        self, weights: np.ndarray, minibatches: Iterator[Transitions], context: Context
    ) -> tuple[np.ndarray, Metrics]:
        network, target = self._networks
        for each, own in ((network, weights), (target, self.state.get("target", weights))):
            each.load(own)
            each.normaliser.load(context.statistics)
        self.state["target"] = target.weights
        for step in minibatches:
            preferred = network.forward(step.next_features, critic=False).policy.mode()
            after = target.forward(step.next_features)
            targets = step.returns + step.discounts * (after.values + after.policy.gaps(preferred)[0])
            share, unknown = np.full_like(targets, 1 / len(targets)), np.zeros_like(targets)
            batch = Batch(step.features, None, step.actions, share, unknown, unknown, targets)
            gradient, metrics = _gradient(network, batch)
            network.move(self._descent.change(self.method, gradient))
            target.move(self.method.target_rate * (network.weights - target.weights))
        return network.weights, metrics
