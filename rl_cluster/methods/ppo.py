"""Proximal policy optimisation in synchronous rounds."""

from typing import ClassVar

from rl_cluster.job import Auto, NonNegative, Positive
from rl_cluster.methods.base import Context
from rl_cluster.methods.full_batch import BY_ADAM, FullBatchMethod
from rl_cluster.methods.policy_gradient import PolicyGradient, PolicyUpdate
from rl_cluster.rollout import Rollout


class PPO(FullBatchMethod):
    conditions: ClassVar = PolicyGradient.conditions | {"critic_learning_rate": BY_ADAM, "value_weight": BY_ADAM}

    value_weight: NonNegative = 0.5
    learning_rate: Positive = 1e-3
    critic_learning_rate: Auto | Positive = "auto"
    clip: NonNegative = 0.2

    def improve(self, update: PolicyUpdate, rollout: Rollout, context: Context) -> None:
        batch, _ = update.estimate(rollout, context.statistics, track=False)
        self.run_epochs(update, batch, "actor" if self.fits_critic_apart else "all")
        if self.fits_critic_apart:
            self.fit_critic(update, batch)

    @property
    def fits_critic_apart(self) -> bool:
        return self.critic_fit == "lbfgs"
