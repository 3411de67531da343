"""Turns rollouts into gradients and steps. It sits on a worker or on the server, as the method asks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl_cluster.job import Job
from rl_cluster.maths.losses import squared_error, surrogate
from rl_cluster.maths.moments import EMPTY, Moments, Statistics, merged
from rl_cluster.maths.optimizers import Optimizer
from rl_cluster.methods.estimators import action_value_targets, baseline_estimate, critic_estimate
from rl_cluster.methods.minibatches import Batch
from rl_cluster.networks.network import Network, Outputs
from rl_cluster.networks.normaliser import RECENT_REWARDS, REWARD_SIGHTINGS, return_scale
from rl_cluster.rollout import Rollout

# A critic with weights of its own steps this much further than the policy; one that lags sends it astray.
CRITIC_LEAD = 2.5
# A rollout lacks the rewards that matter most if recent ones have deviated by this many times its largest.
RARE_REWARD_SPREAD = 10


@dataclass(frozen=True)
class Context:
    """What the server knows that an update depends on."""

    version: int
    statistics: Statistics
    rate: float = 1.0  # The schedule's factor on the step sizes.
    peers: int = 1  # How many workers' rollouts make up one batch.


class Descent:
    """The job's optimiser and step sizes, over all of a network's weights or over one part."""

    def __init__(self, actor_size: int, size: int, state: dict[str, np.ndarray]) -> None:
        self.parts = {"all": slice(0, size), "actor": slice(0, actor_size), "critic": slice(actor_size, size)}
        self.state = state
        self._optimizers: dict[str, Optimizer] = {}

    def change(self, job: Job, gradient: np.ndarray, rate: float, part: str = "all") -> np.ndarray:
        """What to add to that part of the weights."""
        place = self.parts[part]
        if part not in self._optimizers:
            kind = "adam" if part == "critic" else job.optimizer
            optimizer = self._optimizers[part] = Optimizer(kind, place.stop - place.start)
            for name, fresh in optimizer.state.items():
                optimizer.state[name] = self.state.setdefault(f"{part}.{name}", fresh)
        change = self._optimizers[part].step(gradient[place], job.max_grad_norm, float(job.momentum))
        split = self.parts["critic"].start - place.start
        change[:split] *= -rate * job.learning_rate
        critic_rate = job.critic_learning_rate
        change[split:] *= -rate * (CRITIC_LEAD * job.learning_rate if critic_rate == "auto" else critic_rate)
        return change


class Learner:
    def __init__(self, job: Job, network: Network, rng: np.random.Generator, state: dict[str, np.ndarray]) -> None:
        self.job, self.network, self.rng = job, network, rng
        self.descent = Descent(network.actor.stop, network.size, state)
        self.context = Context(0, {})
        self.losses: dict[str, float] = {}
        self.advantages = EMPTY
        self._target_age = -1

    def begin(self, context: Context, own: Statistics) -> None:
        """Sets the scales for the experience whose statistics are `own`."""
        # Observations keep the scale that they had when the policy acted, if there was one. The
        # first large reward must already be scaled by its own size.
        scales = {name: own[name] for name in ("returns", RECENT_REWARDS) if name in own}
        statistics = own | merged(context.statistics, scales)
        self.network.normaliser.load(statistics)
        self.context, self.losses = Context(context.version, statistics, context.rate, context.peers), {}

    def _rewards(self, rollout: Rollout) -> np.ndarray:
        statistics = self.context.statistics
        average = statistics[RECENT_REWARDS].mean * rollout.real if self.job.continuing else 0
        return ((rollout.rewards - average) / return_scale(statistics)).astype(np.float32)

    def estimate(self, rollout: Rollout, track: bool = True) -> tuple[Batch, Outputs]:
        """The batch to learn from, and the network's outputs for it."""
        batch, rewards = Batch.of(rollout, self.job.whole_episodes), self._rewards(rollout)
        outputs = self.network.forward(batch.features, batch.memory, track=track)
        if self.job.preset.estimator == "baseline":
            advantages = targets = baseline_estimate(
                self.job, rollout, rewards, lambda: self._score_sizes(rollout, batch, outputs)
            )
        else:
            values = outputs.values.reshape(rewards.shape)
            advantages, targets = critic_estimate(self.job, self.network, rollout, rewards, values)
        if self.job.normalize_advantages:
            advantages = self._standardised(advantages, rollout.real, self._least_spread(rewards))
        log_probs = outputs.policy.log_prob(batch.actions)
        return batch._replace(log_probs=log_probs, advantages=advantages.ravel(), targets=targets.ravel()), outputs

    def _least_spread(self, rewards: np.ndarray) -> float:
        """Scaled by their own spread, the many rollouts that lack a rare, large reward would outvote the few."""
        statistics = self.context.statistics
        if REWARD_SIGHTINGS not in statistics:
            return 0.0
        spread = float(np.sqrt(statistics[RECENT_REWARDS].variance)) / return_scale(statistics)
        return spread if spread > RARE_REWARD_SPREAD * np.abs(rewards).max() else 0.0

    def _standardised(self, advantages: np.ndarray, real: np.ndarray, least_spread: float) -> np.ndarray:
        # One of many small rollouts says little by itself; the last update's stand in for its peers'.
        self.advantages = Moments.of(advantages[real])
        recent = self.context.statistics.get("advantages", EMPTY)
        pooled = self.advantages.merged(recent.at_most((self.context.peers - 1) * self.advantages.size))
        if pooled.size < 2:
            return advantages
        return (advantages - float(pooled.mean)) / (max(float(np.sqrt(pooled.variance)), least_spread) or 1)

    def _score_sizes(self, rollout: Rollout, batch: Batch, outputs: Outputs) -> np.ndarray:
        columns = np.arange(rollout.real.shape[1])
        scores = (
            self.network.backward(
                outputs.policy.gradients(batch.actions, (rollout.real & (columns == column)).ravel().astype(np.float32))
            )
            for column in columns
        )
        return np.array([score @ score for score in scores])

    def policy_loss(self, batch: Batch, outputs: Outputs) -> tuple[float, np.ndarray]:
        """The policy's loss, with its entropy bonus, and the derivative by the distribution's parameters."""
        policy, bonus = outputs.policy, self.job.entropy_weight
        log_ratio = policy.log_prob(batch.actions) - batch.log_probs
        losses, gradients = surrogate(log_ratio, batch.advantages, self.job.clip)
        loss, entropy, total = (
            float(batch.sample_weights @ losses),
            float(batch.sample_weights @ policy.entropy()),
            float(batch.sample_weights.sum()),
        )
        self.losses |= {"policy_loss": loss / total, "entropy": entropy / total}
        by_entropy = -bonus * batch.sample_weights if bonus else None
        return loss - bonus * entropy, policy.gradients(batch.actions, batch.sample_weights * gradients, by_entropy)

    def value_loss(self, batch: Batch, values: np.ndarray) -> tuple[float, np.ndarray]:
        losses, gradients = squared_error(values, batch.targets)
        loss = float(batch.sample_weights @ losses)
        self.losses["value_loss"] = loss / float(batch.sample_weights.sum())
        return self.job.value_weight * loss, self.job.value_weight * batch.sample_weights * gradients

    def gradient(self, batch: Batch, outputs: Outputs, part: str = "all") -> np.ndarray:
        """The gradient of the one loss, at the outputs that were tracked last."""
        policy_gradients = None if part == "critic" else self.policy_loss(batch, outputs)[1]
        with_critic = part != "actor" and outputs.values is not None
        return self.network.backward(
            policy_gradients, self.value_loss(batch, outputs.values)[1] if with_critic else None
        )

    def descend(self, batch: Batch, outputs: Outputs, part: str) -> None:
        change = self.descent.change(self.job, self.gradient(batch, outputs, part), self.context.rate, part)
        self.network.move(change, self.descent.parts[part])

    def rollout_gradient(self, rollout: Rollout) -> np.ndarray:
        """One true gradient, at the weights that acted."""
        if self.job.preset.estimator != "action-value":
            return self.gradient(*self.estimate(rollout))
        batch = Batch.of(rollout, self.job.whole_episodes)
        if (age := self.context.version // self.job.target_period) != self._target_age:
            self._target_age = age
            self._target.load(self.network.weights)
        self._target.normaliser.load(self.context.statistics)
        targets = action_value_targets(self.job, self._target, rollout, self._rewards(rollout), batch.features)
        outputs = self.network.forward(batch.features, batch.memory, track=True)
        gaps, gap_gradients = outputs.policy.gaps(batch.actions)
        gradients = self.value_loss(batch._replace(targets=targets.ravel()), outputs.values + gaps)[1]
        return self.network.backward(gap_gradients * gradients[:, None], gradients)

    @cached_property
    def _target(self) -> Network:
        return Network(self.network.architecture, self.job.workdir)
