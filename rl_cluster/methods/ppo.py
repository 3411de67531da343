"""Proximal policy optimisation, in the learner or by asynchronous workers. docs/scaling.md explains the second."""

import math
from typing import Any, ClassVar

import numpy as np

from rl_cluster.errors import NonFinite
from rl_cluster.job import Auto, NonNegative, Positive, Steps
from rl_cluster.methods.base import (
    Acting,
    Context,
    Contribution,
    Learner,
    Metrics,
    Regime,
    Setup,
    State,
    WorkerRule,
    Workload,
)
from rl_cluster.methods.descent import MaxStaleness, Momentum, staleness_limit
from rl_cluster.methods.full_batch import BY_ADAM, Epochs, FullBatchMethod
from rl_cluster.methods.minibatches import Batch
from rl_cluster.methods.policy_gradient import PolicyGradient, PolicyUpdate
from rl_cluster.networks.network import Network
from rl_cluster.rollout import Rollout

# Up to so many workers take all of a rollout's steps at once. More would then undo each other's work.
FEW_WORKERS = 2
SMALLEST_MINIBATCH = 32
AUTO_MOMENTUM = 0.9
# Steps that are always a little stale must be a little shorter.
CAUTION = 0.7
# So many full steps may pass between a worker's copy of the weights and its push, at no cost to learning.
HARMLESS_DELAY = 8
# A sample counts at most e times for the fresh policy, however much likelier that has made its action.
MOST_LOG_RATIO = 1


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


class A3CPPO(PolicyGradient):
    """Each worker takes PPO's steps on its own copy of the weights, and pushes the change."""

    asynchronous: ClassVar = True

    learning_rate: Positive = 1e-3
    momentum: Auto | Momentum = "auto"  # type: ignore[assignment]
    epochs: Epochs = 6
    minibatch_size: Steps = 256
    clip: NonNegative = 0.2
    max_staleness: MaxStaleness = "auto"

    def worker(self, setup: Setup, network: Network) -> WorkerRule[Any]:
        return ClippedStepsWorker(self, setup, network)

    def learner(self, setup: Setup, state: State) -> Learner[Any]:
        return ChangeLearner(self, setup, state)

    def regime(self, workload: Workload, workers: int) -> Regime:
        steps, among = super().regime(workload, workers).rollout_steps, max(workers, workload.fewest_workers)
        if steps and self.rollout_steps == "auto":
            if among <= FEW_WORKERS:  # Each makes a whole update by itself, so it needs a whole batch.
                steps *= workload.fewest_workers
            elif among >= 2 * self.total_envs:  # Past one environment each, only shorter rollouts keep it fresh.
                steps //= 2
        return Regime(steps, 1, staleness_limit(self.max_staleness, workers))

    def merges_per_batch(self, workers: int) -> int:
        return workers


class ClippedStepsWorker(WorkerRule[A3CPPO]):
    """Reports a rollout, and then runs PPO's epochs over it in chunks that each start from fresh weights.

    With few workers there is one chunk. With more, each minibatch is a chunk.
    """

    def __init__(self, method: A3CPPO, setup: Setup, network: Network) -> None:
        super().__init__(method, setup, network)
        self.update = PolicyUpdate(method, network, setup.rng, {})
        self._collided = False
        self.forget()

    def forget(self) -> None:
        self._samples_left, self._at_once = 0, False

    def work(self, acting: Acting, context: Context, assignment: Any) -> Contribution:
        if self._samples_left:
            with np.errstate(all="ignore"):  # The server refuses what is not finite, and says who sent it.
                return self._next_chunk(context)
        steps, staggers = self.regime(context).rollout_steps, self._should_stagger(context)
        rollout = acting.steps(math.ceil(steps / 2)) if steps and staggers else self.collect(acting, context)
        if not rollout.real.any():  # Every environment spent this short rollout on its reset.
            return Contribution(np.zeros(self.network.size, np.float32), context.version)
        with np.errstate(all="ignore"):
            self._begin_epochs(rollout, context)
        # The weights have aged during the rollout, so the steps wait for the next reply.
        return Contribution(None, context.version, moments=self.update.moments)

    def _should_stagger(self, context: Context) -> bool:
        """Two changes that start from the same weights overshoot, and equal workers would stay in step for ever.

        Half a rollout makes one worker learn while the other acts. If they collide again at once, learning takes
        longer than acting, and shorter rollouts would not help.
        """
        collided_before, self._collided = self._collided, self._at_once and context.version > self._version + 1
        return self._collided and not collided_before

    def _begin_epochs(self, rollout: Rollout, context: Context) -> None:
        method, steps, at_once = self.method, int(rollout.real.sum()), context.workers <= FEW_WORKERS
        self.update.method = method
        # A whole batch is standardised by itself, since many steps on advantages with a bias would go astray.
        self._batch, _ = self.update.estimate(rollout, context.statistics, 1 if at_once else context.workers, False)
        if not np.isfinite(self._batch.advantages).all():  # Their moments would spoil every other worker's.
            raise NonFinite("the advantages are not finite")
        size = method.minibatch_size if at_once else min(method.minibatch_size, max(SMALLEST_MINIBATCH, steps // 2))
        # Adam learns the same from each sample when its step goes with the root of the minibatch.
        self._step_factor = 1 if at_once else CAUTION * math.sqrt(size / method.minibatch_size)
        self._minibatches = self._batch.epochs(method.epochs, size, self.setup.rng)
        self._at_once, self._samples_left = at_once, method.epochs * steps
        self._version = self._acted_version = rollout.version

    def _chunk_settings(self) -> A3CPPO:
        rates = {key: getattr(self.method, key) for key in ("learning_rate", "critic_learning_rate")}
        changes = {key: self._step_factor * rate for key, rate in rates.items() if rate != "auto"}
        if self.method.momentum == "auto":  # Momentum that outlives a push is one more delay.
            changes["momentum"] = AUTO_MOMENTUM if self._at_once else 0.0
        return self.method.changed(changes)

    def _next_chunk(self, context: Context) -> Contribution:
        self.update.method = self._chunk_settings()
        if self._at_once and context.version != self._version:
            _recentre(self._batch, self.network)
        self._version, start, samples = context.version, self.network.weights.copy(), 0
        for minibatch in self._minibatches:
            self.update.descend(minibatch)
            samples += int((minibatch.sample_weights > 0).sum())
            if not self._at_once:
                break
        self._samples_left -= samples
        change = np.subtract(self.network.weights, start, out=start)
        return Contribution(change, context.version, self._acted_version, samples, dict(self.update.metrics))


def _recentre(batch: Batch, network: Network) -> None:
    """Centres the clip on the network's present policy, and weights the samples for it (Hilton et al., 2021).

    Centred on the older policy that acted, the clip would undo what the other worker has learned since.
    """
    log_probs = network.forward(batch.features, batch.memory, critic=False).policy.log_prob(batch.actions)
    batch.advantages[:] *= np.exp(np.minimum(log_probs - batch.log_probs, MOST_LOG_RATIO))
    batch.log_probs[:] = log_probs


class ChangeLearner(Learner[A3CPPO]):
    """Adds each change to the master weights, scaled down if they have moved far since the worker copied them."""

    own_clock = False  # An addition is quicker than a change of threads, and the reply should carry its result.

    def step(self, weights: np.ndarray, context: Context) -> tuple[np.ndarray, Metrics]:
        [change] = self.take()
        staleness = context.version - change.version
        # In full steps, if the other workers' changes were as long as this one.
        delay = staleness * change.samples / self.method.minibatch_size
        return weights + HARMLESS_DELAY / max(delay, HARMLESS_DELAY) * change.payload, {"change_staleness": staleness}
