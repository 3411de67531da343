"""Exploration that is correlated in time, where rewards are sparse or the task responds slowly."""

from typing import Any, Self

import numpy as np

from rl_cluster.envs.observations import VECTOR
from rl_cluster.maths.moments import EMPTY, EXPERIENCE, Moments, Statistics
from rl_cluster.methods.horizon import LENGTHS, ROUNDING, episodes_have_one_length
from rl_cluster.networks.normaliser import RECENT_REWARDS
from rl_cluster.rollout import Rollout

FINDS, TERMINATIONS, CHANGES = (EXPERIENCE + name for name in ("finds", "terminations", "changes"))
ENOUGH_FINDS = 20  # To end the search.
HOLDING_SHARE = 0.5  # Of the rollouts in a search, in which discrete choices are held too.
LONGEST_STEPS = 50  # For which the noise of a search keeps its direction.
# Outside a search, the noise is as smooth as this quantile of the observed numbers are, and at most this correlated.
SMOOTHNESS_QUANTILE, MOST_CORRELATION = 0.25, 0.92
FEWEST_TURNS = 50  # Outside a search, the noise changes its direction at least so often in an episode.


def evidence_in(rollout: Rollout, numbers: int) -> Statistics:
    """The steps that are rewarded, those that terminate, and how the first `numbers` features change in a step."""
    events = {FINDS: rollout.rewards > 0, TERMINATIONS: rollout.terminated}
    goes_on = ~(rollout.terminated | rollout.truncated)[:-1]
    changes = np.diff(rollout.features[VECTOR][..., :numbers], axis=0)[goes_on]
    evidence = {name: Moments.of(np.ones((rollout.real & steps).sum())) for name, steps in events.items()}
    evidence[CHANGES] = Moments.of(changes)
    return {name: moments for name, moments in evidence.items() if moments.size and np.isfinite(moments.variance).all()}


def is_searching(statistics: Statistics) -> bool:
    """A termination is a find too, unless it is the time limit, as many simulators report that."""
    if RECENT_REWARDS not in statistics:  # Most tasks need no search, and a wild start can set them back.
        return False
    terminations = 0 if episodes_have_one_length(statistics) else statistics.get(TERMINATIONS, EMPTY).size
    return bool(statistics.get(FINDS, EMPTY).size + terminations < ENOUGH_FINDS)


def smoothness(statistics: Statistics) -> float:
    """The correlation from one step to the next, among the quicker of the observed numbers."""
    if CHANGES not in statistics or VECTOR not in statistics:
        return 0.0
    changes, variance = statistics[CHANGES].variance, statistics[VECTOR].variance
    varies = variance > ROUNDING * statistics[VECTOR].mean ** 2
    correlations = 1 - changes[varies] / (2 * variance[varies])
    most = min(MOST_CORRELATION, 1 - FEWEST_TURNS / float(statistics[LENGTHS].mean) if LENGTHS in statistics else 1)
    return max(0.0, min(most, float(np.quantile(correlations, SMOOTHNESS_QUANTILE)))) if varies.any() else 0.0


class CorrelatedNoise:
    """Each draw has the usual distribution, so the policy's log-probabilities hold; but it resembles the one before.

    Independent draws cancel out within a few steps, and so never push one way for long enough to move a slow system.
    """

    def __init__(self, rng: np.random.Generator, envs: int) -> None:
        self._rng, self.random = rng, rng.random
        self._of_choices, self._of_numbers = np.zeros((2, envs, 1), np.float32)  # Each environment's correlation.
        self._gumbel: Any = None
        self._normal: Any = None

    def fitted(self, statistics: Statistics, strength: float) -> Self:
        """In a search, each environment draws a time scale of its own, since nobody knows the task's."""
        if is_searching(statistics):
            steps = LONGEST_STEPS ** np.sqrt(self._rng.random(self._of_numbers.shape))
            self._of_numbers[:] = strength * (1 - 1 / steps)
            # A puzzle needs a different choice at each step, and a held one would find less than plain chance does.
            self._of_choices[:] = self._of_numbers * (self._rng.random(steps.shape) < HOLDING_SHARE)
        else:
            self._of_choices[:], self._of_numbers[:] = 0, strength * smoothness(statistics)
        self._fresh_share = np.sqrt(1 - self._of_numbers**2)
        return self

    def gumbel(self, *, size: Any) -> np.ndarray:
        fresh = self._rng.gumbel(size=size)
        if self._gumbel is not None and self._of_choices.any():
            fresh = np.where(
                (self._rng.random(self._of_choices.shape) < self._of_choices)[..., None], self._gumbel, fresh
            )
        self._gumbel = fresh
        return fresh

    def standard_normal(self, size: Any, dtype: Any) -> np.ndarray:
        fresh = self._rng.standard_normal(size, dtype)
        self._normal = fresh if self._normal is None else self._of_numbers * self._normal + self._fresh_share * fresh
        return self._normal
