"""Asynchronous n-step Q-learning, with a target network in each worker."""

import math
from typing import Any, ClassVar, Literal

import numpy as np

from rl_cluster.job import Count, Fraction, Positive, Steps
from rl_cluster.maths.losses import squared_error
from rl_cluster.maths.returns import lambda_returns
from rl_cluster.methods.base import Context, Contribution, Setup, WorkerRule
from rl_cluster.methods.descent import AsynchronousGradients, GradientMethod, GradientWorker
from rl_cluster.methods.estimators import next_values, scaled_rewards, statistics_for
from rl_cluster.methods.minibatches import Batch
from rl_cluster.networks.distribution import Exploration
from rl_cluster.networks.network import Network
from rl_cluster.rollout import Rollout


class QLearning(GradientMethod, AsynchronousGradients):
    total_envs: ClassVar = 64
    usual_rollout_steps: ClassVar = 16
    conditions: ClassVar = GradientMethod.conditions | {
        "epsilon": ("exploration", "epsilon-greedy"),
        "exploration_steps": ("exploration", "epsilon-greedy"),
        "temperature": ("exploration", "softmax"),
    }

    gae_lambda: Fraction = 0.9
    learning_rate: Positive = 1e-3
    exploration: Literal["epsilon-greedy", "greedy", "softmax"] = "epsilon-greedy"
    epsilon: Fraction = 0.1
    exploration_steps: Steps = 100_000
    temperature: Positive = 0.01
    target_period: Count = 5

    def worker(self, setup: Setup, network: Network) -> WorkerRule[Any]:
        return QLearningWorker(self, setup, network)

    def exploration_at(self, steps: float = math.inf) -> Exploration:
        if self.exploration == "epsilon-greedy":
            return Exploration(epsilon=max(self.epsilon, 1 - steps / self.exploration_steps))
        return Exploration(temperature=self.temperature if self.exploration == "softmax" else 0)

    def network_faults(self, name: str, network: Network) -> dict[str, Any]:
        actions = network.actions
        reason = f"{name} values each action, so it needs one discrete choice, not {actions.space}"
        return {reason: actions.groups != 1 or actions.numbers}


class QLearningWorker(GradientWorker[QLearning]):
    """The network is a duelling one, Q(s, a) = V(s) + A(s, a) − max A(s, ·), so the best action's value is V.

    With Q as one output, errors in its common level swamp the small gaps between actions, and the greedy policy
    keeps collapsing.
    """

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
        outputs, weights = network.forward(batch.features, batch.memory, track=True), batch.sample_weights
        gaps, gap_gradients = outputs.policy.gaps(batch.actions)
        losses, gradients = squared_error(outputs.values + gaps, returns.ravel())
        gradients *= weights
        gradient = network.backward(gap_gradients * gradients[:, None], gradients)
        return Contribution(
            gradient, context.version, metrics={"value_loss": float(np.average(losses, weights=weights))}
        )
