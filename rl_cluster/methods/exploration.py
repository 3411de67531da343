"""Exploration that is correlated in time, for as long as a task has shown nothing to aim for."""

from typing import Any, Self

import numpy as np

from rl_cluster.maths.moments import EMPTY, EXPERIENCE, Moments, Statistics
from rl_cluster.methods.horizon import ROUNDING, episodes_have_one_length
from rl_cluster.networks.normaliser import RECENT_REWARDS
from rl_cluster.rollout import Rollout

FINDS = EXPERIENCE + "finds"
# Correlated noise biases the gradient, so it ends once there have been so many finds.
ENOUGH_FINDS = 20
LONGEST_STEPS = 50  # For which the noise keeps its direction.


def finds_of(rollout: Rollout) -> Statistics:
    """Counts the steps that are rewarded or that end their episode, which are the rare ones in a sparse task."""
    found = rollout.real & (rollout.terminated | (rollout.rewards > 0))
    return {FINDS: Moments.of(rollout.rewards[found])}


def is_searching(statistics: Statistics) -> bool:
    """Many simulators report their time limit as a termination, which is no find while nothing else has happened."""
    only_time_has_passed = rewards_are_flat(statistics) and episodes_have_one_length(statistics)
    return statistics.get(FINDS, EMPTY).size < ENOUGH_FINDS or only_time_has_passed


def rewards_are_flat(statistics: Statistics) -> bool:
    """Whether all recent rewards have been the same, and not above 0."""
    rewards = statistics.get(RECENT_REWARDS, EMPTY)
    return bool(rewards.mean <= 0 and rewards.variance <= ROUNDING * rewards.mean**2)


class CorrelatedNoise:
    """Each draw has the usual distribution, so the policy's log-probabilities hold; but it resembles the one before.

    Independent draws cancel out within a few steps, and so never push one way for long enough to reach a far goal.
    """

    def __init__(self, rng: np.random.Generator, envs: int) -> None:
        self._rng, self.random = rng, rng.random
        self._correlations = np.zeros((envs, 1), np.float32)
        self._gumbel: Any = None
        self._normal: Any = None

    def drawn_afresh(self, strength: float) -> Self:
        """Gives each environment a time scale of its own, since nobody knows the task's."""
        steps = LONGEST_STEPS ** np.sqrt(self._rng.random(self._correlations.shape))
        self._correlations[:] = strength * (1 - 1 / steps)
        return self

    def gumbel(self, *, size: Any) -> np.ndarray:
        fresh, kept = self._rng.gumbel(size=size), self._rng.random(self._correlations.shape) < self._correlations
        self._gumbel = fresh if self._gumbel is None else np.where(kept[..., None], self._gumbel, fresh)
        return self._gumbel

    def standard_normal(self, size: Any, dtype: Any) -> np.ndarray:
        fresh, kept = self._rng.standard_normal(size, dtype), self._correlations
        self._normal = fresh if self._normal is None else kept * self._normal + np.sqrt(1 - kept * kept) * fresh
        return self._normal
