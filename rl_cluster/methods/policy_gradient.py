"""What the policy-gradient methods have in common: their settings, their advantages and their one loss."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np

from rl_cluster.job import Auto, Constant, Fraction, Job, NonNegative, Positive
from rl_cluster.maths.losses import squared_error, surrogate
from rl_cluster.maths.moments import EMPTY, Moments, Statistics
from rl_cluster.maths.returns import continued, lambda_returns
from rl_cluster.methods.base import Context, Metrics, Objective, Schedule, State
from rl_cluster.methods.descent import Descent, GradientMethod
from rl_cluster.methods.estimators import next_values, scaled_rewards, statistics_for
from rl_cluster.methods.minibatches import Batch
from rl_cluster.networks.network import Network, Outputs
from rl_cluster.networks.normaliser import RECENT_REWARDS, REWARD_SIGHTINGS, return_scale
from rl_cluster.rollout import Rollout

if TYPE_CHECKING:
    from torch import Tensor

    from rl_cluster.methods.torch_loss import TorchBatch, TorchPolicy

CriticTargets = Literal["lambda", "monte-carlo", "bellman"]
# A rollout lacks the rewards that matter most if recent ones have deviated by this many times its largest.
RARE_REWARD_SPREAD = 10
# `log_std_learning_rate` is for so many samples, so that an epoch moves as far in minibatches of any size.
LOG_STD_SAMPLES, MOST_LOG_STD_GRADIENT = 1000, 0.5


class PolicyGradient(GradientMethod):
    schedules: ClassVar = GradientMethod.schedules | {"entropy_weight": "entropy_schedule", "clip": "clip_schedule"}

    objective: Objective = "start-value"
    gae_lambda: Fraction = 0.95
    critic_targets: CriticTargets = "lambda"
    normalize_advantages: bool = True
    entropy_weight: NonNegative = 0.0
    entropy_schedule: Schedule = "constant"
    value_weight: NonNegative = 0.5
    critic_learning_rate: Auto | Positive = "auto"
    clip: Constant[float] = 0.0
    bound_weight: Constant[float] = 0.0
    coverage_weight: Constant[float] = 0.0
    log_std_learning_rate: Constant[Auto | NonNegative] = "auto"
    clip_schedule: Schedule = "constant"

    def at(self, context: Context) -> Self:
        now = super().at(context)
        # A clip of exactly 0 would clip nothing.
        return now.changed({"clip": 1e-12}) if self.clip and not now.clip else now

    def loss(self, batch: "TorchBatch", policy: "TorchPolicy", values: "Tensor") -> Any:
        """The loss in plain torch, for a subclass to replace or add to.

        While none does, `PolicyUpdate` takes the same gradient by written-out derivatives, which need no torch.
        """
        ratio = (policy.log_prob(batch.actions) - batch.log_probs).clamp(max=20).exp()
        gain = ratio * batch.advantages
        if self.clip:
            gain = gain.minimum(ratio.clamp(1 - self.clip, 1 + self.clip) * batch.advantages)
        losses = {"policy_loss": -gain.mean(), "value_loss": (values - batch.returns).square().mean()}
        bonus = self.entropy_weight * policy.entropy().mean()
        return losses["policy_loss"] - bonus + self.value_weight * losses["value_loss"], losses

    @property
    def has_own_loss(self) -> bool:
        return type(self).loss is not PolicyGradient.loss

    @property
    def needs_torch(self) -> bool:
        return self.has_own_loss

    def advantages(
        self, update: "PolicyUpdate", rollout: Rollout, rewards: np.ndarray, outputs: Outputs
    ) -> tuple[np.ndarray, np.ndarray]:
        """What each step's action is credited with (Ψ), and what the critic should have said. Here that is GAE."""
        values = outputs.values.reshape(rewards.shape)
        following = next_values(rollout, values, update.network)
        # In a task that never ends, a reset is one more transition.
        gamma, terminated = (1.0, ~rollout.real) if self.continuing else (self.gamma, rollout.terminated)
        target_lambda = {"lambda": self.gae_lambda, "monte-carlo": 1.0, "bellman": 0.0}[self.critic_targets]
        returns = {
            lam: lambda_returns(rewards, following, terminated, rollout.truncated, gamma, lam)
            for lam in {self.gae_lambda, target_lambda}
        }
        if rollout.successors is not None:
            ended = terminated | rollout.truncated
            for lam, own in returns.items():
                returns[lam] = values + continued(own - values, ended, gamma * lam, rollout.successors)
        return self.credited(returns[self.gae_lambda]) - values, returns[target_lambda]

    def credited(self, returns: np.ndarray) -> np.ndarray:
        """Of the returns from each step on, the one that each step's action is credited with."""
        return returns

    def merge(self, known: Statistics, new: Statistics) -> Statistics:
        """The advantages of the last update alone are remembered, since the policy that earned older ones is gone."""
        statistics = super().merge(known, new)
        if advantages := new.get("advantages"):
            statistics["advantages"] = statistics["advantages"].at_most(advantages.size)
        return statistics

    @property
    def fits_critic_apart(self) -> bool:
        """Whether the policy and the critic have a loss each."""
        return False

    @property
    def separate_critic(self) -> bool:
        return self.has_critic and (self.fits_critic_apart or self.critic_learning_rate != "auto")

    def faults(self, job: Job) -> dict[str, Any]:
        return super().faults(job) | {
            f"algorithm: {job.algorithm_name} fits its critic apart, so its loss cannot be replaced": (
                self.has_own_loss and self.fits_critic_apart
            ),
            "normalize_advantages would be ignored: an update has only one step": (
                self.normalize_advantages and self.rollout_steps == job.envs_per_worker == job.worker_range[1] == 1
            ),
        }


class PolicyUpdate:
    """Turns rollouts into gradients and steps for one network, on a worker or in the learner."""

    def __init__(self, method: PolicyGradient, network: Network, rng: np.random.Generator, state: State) -> None:
        self.method, self.network, self.rng = method, network, rng
        self.descent = Descent(network.actor.stop, state, network.hidden_matrices)
        self.head_share = 1.0  # Of the policy's step size, for its last layer.
        self.metrics: Metrics = {}
        self.moments: Statistics = {}  # Of the last advantages, for other workers to pool with their own.

    def estimate(
        self, rollout: Rollout, known: Statistics, peers: int = 1, track: bool = True
    ) -> tuple[Batch, Outputs]:
        """The batch to learn from, and the network's outputs for it. `peers` rollouts like this one make an update."""
        method, statistics = self.method, statistics_for(rollout, known)
        self.network.normaliser.load(statistics)
        self.metrics, self.moments = {}, {}
        batch = Batch.of(rollout, method.whole_episodes)
        rewards = scaled_rewards(rollout, statistics, method.continuing)
        outputs = self.network.forward(batch.features, batch.memory, track=track)
        advantages, targets = method.advantages(self, rollout, rewards, outputs)
        if method.normalize_advantages:
            own = Moments.of(advantages[rollout.real])
            self.moments = {"advantages": own} if own.size else {}
            # One of many small rollouts says little by itself, so the last update's stand in for its peers'.
            pooled = own.merged(statistics.get("advantages", EMPTY).at_most((peers - 1) * own.size))
            if pooled.size >= 2:
                spread = max(float(np.sqrt(pooled.variance)), _least_spread(rewards, statistics))
                advantages = (advantages - float(pooled.mean)) / (spread or 1)
        log_probs = outputs.policy.log_prob(batch.actions)  # So that each ratio is exactly 1 at the first step.
        return batch._replace(log_probs=log_probs, advantages=advantages.ravel(), targets=targets.ravel()), outputs

    def policy_loss(self, batch: Batch, outputs: Outputs) -> tuple[float, np.ndarray]:
        """The policy's loss, with its entropy bonus, and its gradients by the distribution's parameters."""
        policy, bonus, weights = outputs.policy, self.method.entropy_weight, batch.sample_weights
        log_ratio = policy.log_prob(batch.actions) - batch.log_probs
        losses, gradients = surrogate(log_ratio, batch.advantages, self.method.clip)
        loss, entropy, total = float(weights @ losses), float(weights @ policy.entropy()), float(weights.sum())
        self.metrics |= {"policy_loss": loss / total, "entropy": entropy / total}
        by_entropy = -bonus * weights if bonus else None
        return loss - bonus * entropy, policy.gradients(batch.actions, weights * gradients, by_entropy)

    def value_loss(self, batch: Batch, values: np.ndarray, weight: float) -> tuple[float, np.ndarray]:
        losses, gradients = squared_error(values, batch.targets)
        loss = float(batch.sample_weights @ losses)
        self.metrics["value_loss"] = loss / float(batch.sample_weights.sum())
        return weight * loss, weight * batch.sample_weights * gradients

    def gradient(self, batch: Batch, outputs: Outputs, part: str = "all") -> np.ndarray:
        """The gradient of the one loss, at the outputs that were tracked last."""
        by_policy: Any
        by_values: Any
        if self.method.has_own_loss:
            from rl_cluster.methods.torch_loss import output_gradients

            by_policy, by_values, self.metrics = output_gradients(self.method.loss, batch, outputs)
        else:
            by_policy = None if part == "critic" else self.policy_loss(batch, outputs)[1]
            with_critic = part != "actor" and outputs.values is not None
            by_values = self.value_loss(batch, outputs.values, self.method.value_weight)[1] if with_critic else None
        if (weight := self.method.bound_weight) and (actions := self.network.actions).numbers:
            # Far past a bound, every sampled action is clipped to the same value, and no reward could bring it back.
            excess = outputs.policy.means - outputs.policy.means.clip(*actions.limits)
            by_policy[:, actions.outputs - actions.numbers : actions.outputs] += (
                weight * batch.sample_weights[:, None] * excess
            )
        if (weight := self.method.coverage_weight) and outputs.policy.groups:
            by_logits = outputs.policy.coverage_gradients(batch.sample_weights)
            by_policy[:, : by_logits.shape[1]] -= weight * by_logits
        return self.network.backward(by_policy, by_values)

    def descend(self, batch: Batch, outputs: Outputs | None = None, part: str = "all") -> None:
        """One step of the optimiser."""
        wanted = {"actor": part != "critic", "critic": part != "actor"}
        outputs = outputs or self.network.forward(batch.features, batch.memory, track=True, **wanted)
        gradient, log_stds = self.gradient(batch, outputs, part), self.network.log_stds
        change = self.descent.change(self.method, gradient, part)
        if self.head_share != 1:
            change[self.network.policy_head] *= self.head_share
        if (rate := self.method.log_std_learning_rate) != "auto":
            # Adam would shrink the noise as fast where it costs a little as where it spoils everything.
            rate *= np.count_nonzero(batch.sample_weights) / LOG_STD_SAMPLES
            change[log_stds] = -rate * gradient[log_stds].clip(-MOST_LOG_STD_GRADIENT, MOST_LOG_STD_GRADIENT)
        self.network.move(change, self.descent.parts[part])


def _least_spread(rewards: np.ndarray, statistics: Statistics) -> float:
    """Scaled by their own spread, the many rollouts that lack a rare, large reward would outvote the few with one."""
    if REWARD_SIGHTINGS not in statistics:
        return 0.0
    spread = float(np.sqrt(statistics[RECENT_REWARDS].variance)) / return_scale(statistics)
    return spread if spread > RARE_REWARD_SPREAD * np.abs(rewards).max() else 0.0
