"""How an asynchronous worker reuses a rollout for clipped steps. docs/scaling.md gives the reasons."""

import dataclasses
import math

import numpy as np

from rl_cluster.errors import NonFinite
from rl_cluster.methods.learner import Learner
from rl_cluster.rollout import Rollout

# Up to so many workers take all of a rollout's steps at once.
FEW_WORKERS = 2
SMALLEST_MINIBATCH = 32
AUTO_MOMENTUM = 0.9
# Steps that are always a little stale must be a little shorter.
CAUTION = 0.7
# So many full steps may pass between a worker's copy of the weights and its push, at no cost to learning.
HARMLESS_DELAY = 8
# A sample counts at most e times for the fresh policy, however much likelier that has made its action.
MOST_LOG_RATIO = 1


def damping(delay: float) -> float:
    """What a change is multiplied by, when the master weights have taken `delay` full steps meanwhile."""
    return HARMLESS_DELAY / max(delay, HARMLESS_DELAY)


class Reuse:
    """PPO's epochs over one rollout, in instalments that each start from fresh weights.

    One or two workers take all the steps `at_once`. More would then undo each other's work, so
    they push each step by itself, or `stretch` steps where the server cannot take so many pushes.
    """

    def __init__(self, learner: Learner, rollout: Rollout, stretch: int) -> None:
        self.learner, job = learner, learner.job
        self.at_once = learner.context.peers <= FEW_WORKERS
        if self.at_once:  # The rollout is a whole batch, and many steps on advantages with a bias would go astray.
            learner.context = dataclasses.replace(learner.context, peers=1)
        self._batch, _ = learner.estimate(rollout, track=False)
        if not np.isfinite(self._batch.advantages).all():  # Their moments would spoil every other worker's.
            raise NonFinite("the advantages are not finite")
        self.version = learner.context.version  # Of the master weights that were loaded last.
        steps, size = int(rollout.real.sum()), job.minibatch_size
        self.samples_left = self._instalment = job.epochs * steps
        self._rate, momentum = learner.context.rate, AUTO_MOMENTUM
        if not self.at_once:
            size = min(size, max(SMALLEST_MINIBATCH, steps // (2 * stretch)))
            self._instalment = size * (stretch - 1) + 1
            momentum = 0.0  # Momentum that outlives a push is one more delay.
            # Adam learns the same from each sample when its step goes with the root of the minibatch.
            self._rate *= CAUTION * math.sqrt(size / job.minibatch_size)
        self._job = job.model_copy(update={"momentum": momentum}) if job.momentum == "auto" else job
        self._minibatches = self._batch.epochs(job.epochs, size, learner.rng)

    def _recentre(self) -> None:
        """Centres the clip on the network's present policy, and weights the samples for it (Hilton et al., 2021).

        Centred on the older policy that acted, the clip would undo what the other worker has learned since.
        """
        batch = self._batch
        policy = self.learner.network.forward(batch.features, batch.memory, critic=False).policy
        log_probs = policy.log_prob(batch.actions)
        batch.advantages[:] *= np.exp(np.minimum(log_probs - batch.log_probs, MOST_LOG_RATIO))
        batch.log_probs[:] = log_probs

    def advance(self, version: int) -> int:
        """Moves the learner's network, now at `version`, by one instalment. Returns how many samples that took."""
        if self.at_once and version != self.version:
            self._recentre()
        self.version = version
        learner, job, taken = self.learner, self.learner.job, 0
        learner.job, learner.context = self._job, dataclasses.replace(learner.context, rate=self._rate)
        try:
            for some in self._minibatches:
                learner.descend(some, learner.network.forward(some.features, some.memory, track=True), "all")
                taken += int((some.sample_weights > 0).sum())
                if taken >= self._instalment:
                    break
        finally:
            learner.job = job
        self.samples_left -= taken
        return taken
