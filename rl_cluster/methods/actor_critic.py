"""Advantage actor-critics: workers push one gradient for each rollout, and the server's optimiser applies it."""

from typing import Any, ClassVar, Literal

from rl_cluster.job import Auto, Constant, Positive
from rl_cluster.methods.base import Context, Contribution, Setup, WorkerRule
from rl_cluster.methods.descent import AsynchronousGradients, GradientWorker, Momentum
from rl_cluster.methods.policy_gradient import CriticTargets, PolicyGradient, PolicyUpdate
from rl_cluster.networks.network import Network
from rl_cluster.rollout import Rollout


class A2C(PolicyGradient):
    total_envs: ClassVar = 32
    usual_rollout_steps: ClassVar = 16

    momentum: Momentum = 0.5

    def worker(self, setup: Setup, network: Network) -> WorkerRule[Any]:
        return ActorCriticWorker(self, setup, network)


class A3C(A2C, AsynchronousGradients):
    """A2C in which nobody waits (Mnih et al., 2016)."""


class OneStepActorCritic(A2C):
    total_envs: ClassVar = 64

    rollout_steps: Constant[Literal[1]] = 1
    gae_lambda: Constant[float] = 1.0
    critic_targets: Constant[CriticTargets] = "lambda"
    value_weight: Constant[float] = 1.0
    normalize_advantages: bool = False
    learning_rate: Positive = 5e-4
    critic_learning_rate: Auto | Positive = 3e-3
    momentum: Momentum = 0.9

    @property
    def separate_critic(self) -> bool:
        return True


class ActorCriticWorker(GradientWorker[A2C]):
    def gradient(self, rollout: Rollout, context: Context) -> Contribution:
        update = PolicyUpdate(self.method, self.network, self.setup.rng, {})
        batch, outputs = update.estimate(rollout, context.statistics, self.regime.pushes_per_update)
        gradient = update.gradient(batch, outputs)
        return Contribution(gradient, context.version, metrics=update.metrics, moments=update.moments)
