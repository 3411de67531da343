"""How an asynchronous worker reuses a rollout for clipped steps. docs/scaling.md gives the reasons."""

import dataclasses
import math

from rl_cluster.agent.rollout import Rollout
from rl_cluster.methods.learner import Learner

SMALLEST_MINIBATCH = 32
# So many full steps may pass between a worker's copy of the weights and its push, at no cost to learning.
HARMLESS_DELAY = 8


def damping(delay: float) -> float:
    """What a change is multiplied by, when the master weights have taken `delay` full steps meanwhile."""
    return HARMLESS_DELAY / max(delay, HARMLESS_DELAY)


class Reuse:
    """PPO's epochs over one rollout, in as many instalments as there are other workers.

    Each instalment starts from fresh weights, so the steps that others take meanwhile stay few.
    """

    def __init__(self, learner: Learner, rollout: Rollout, workers: int) -> None:
        self.learner, job = learner, learner.job
        batch, _ = learner.estimate(rollout, track=False)
        steps, size = int(rollout.real.sum()), job.minibatch_size
        if workers > 2:
            size = min(size, max(SMALLEST_MINIBATCH, steps // 2))
        # Under Adam, a quarter of the minibatch at half the step size learns the same from each sample.
        self._rate = learner.context.rate * math.sqrt(size / job.minibatch_size)
        self._minibatches = (some for _ in range(job.epochs) for some in batch.minibatches(size, learner.rng))
        self.samples_left = job.epochs * steps
        self._instalment = self.samples_left / max(1, workers - 1)
        # Momentum that outlives a push is one more delay.
        self._job = job if workers <= 2 else job.model_copy(update={"momentum": 0.0})

    def advance(self) -> int:
        """Moves the learner's network by one instalment, and returns how many samples that took."""
        learner, job, taken = self.learner, self.learner.job, 0
        learner.job, learner.context = self._job, dataclasses.replace(learner.context, rate=self._rate)
        try:
            for some in self._minibatches:
                learner.descend(some, learner.network.forward(some.features, some.memory, track=True), "all")
                taken += int((some.shares > 0).sum())
                if taken >= self._instalment:
                    break
        finally:
            learner.job = job
        self.samples_left -= taken
        return taken
