"""Tells the samples that would swamp a mean and a variance from the large values that belong to the task.

One such sample cannot be told from a glitch. So it is doubted until values of its size have kept coming.
"""

from typing import NamedTuple

import numpy as np

from rl_cluster.maths.moments import EMPTY, SIGHTINGS, WINDOWS, Moments

# A quantity that has not varied, or has hardly been seen, may be a flag or a counter that has yet to move.
# It may then move by this many times its value, or by this much if that is more.
FIRST_MOVE = 5000.0
FEW_SAMPLES = 100
# One that has barely stirred, such as a contact force, may move by so many deviations of the liveliest column.
NEIGHBOUR_DEVIATIONS = 100.0
# However many samples are wild at once, that is one event. Belief takes so many events.
EVENTS = 12
EVENT_SAMPLES = 2000  # A longer batch of samples has room for several events.
# Belief in outliers extends to values that are this many times as far out as they usually are.
SAME_SIZE = 100.0
# A warm-up ends within so many steps. After so many more, it is no longer taken for the start of a long episode.
WARM_UP_STEPS = 100_000
# What follows a warm-up must last so many times as long, and at least `EVENT_SAMPLES` steps.
OUTLASTING = 3
# Moments are swamped if their spread is this many times the true one.
SWAMPED = 10.0


class Tolerance(NamedTuple):
    deviations: float  # How many standard deviations out a sample may always lie.
    sightings: int  # How many recent outliers it takes to believe them.
    least_reach: float = 0.0  # A move as small as this is never an outlier.
    about_zero: bool = False  # Whether to measure from 0, by the root mean square.


class Fence(NamedTuple):
    """For each column, a sample is an outlier if it is further than `reach` from the `centre`."""

    centre: np.ndarray
    spread: np.ndarray
    reach: np.ndarray
    limit: np.ndarray  # The reach that the column's own spread has earned, or 1 if it has none.


class Verdict(NamedTuple):
    doubted: np.ndarray  # A mask of the samples' shape, as is `believed`. Both are false within the fence.
    believed: np.ndarray
    sightings: Moments  # To merge with the earlier ones. Its rows sum outliers, their log distances, and high ones.


def _centre_and_variance(usual: Moments, tolerance: Tolerance) -> tuple[np.ndarray, np.ndarray]:
    return (0 * usual.mean, usual.variance + usual.mean**2) if tolerance.about_zero else (usual.mean, usual.variance)


def _squared_deviations(usual: Moments, tolerance: Tolerance) -> float:
    # None of n samples lies more than √n deviations out, so a rare value that has been accepted stays so.
    return max(tolerance.deviations**2, 4 * usual.size)


def surely_within(own: Moments, usual: Moments, tolerance: Tolerance) -> bool:
    """A quick look at the samples' `own` moments. It never misses an outlier, but may suspect one in vain."""
    centre, variance = _centre_and_variance(usual, tolerance)
    squares = own.variance + (own.mean - centre) ** 2
    within = squares <= variance * (_squared_deviations(usual, tolerance) / max(own.size, 1))
    return usual.size > 0 and bool(within.all() if within.ndim else within)


def fence_of(usual: Moments, tolerance: Tolerance) -> Fence:
    centre, variance = _centre_and_variance(usual, tolerance)
    spread = np.sqrt(variance)
    limit = spread * _squared_deviations(usual, tolerance) ** 0.5
    unknown = (spread <= 1e-7 * np.abs(centre)) | (usual.size < FEW_SAMPLES)
    least = min(max(NEIGHBOUR_DEVIATIONS * spread.max(), tolerance.least_reach), FIRST_MOVE)
    reach = np.maximum(limit, np.where(unknown, FIRST_MOVE * np.maximum(np.abs(centre), 1), least))
    return Fence(centre, spread, reach, np.where(limit > 0, limit, 1))


def trimmed_moments(samples: np.ndarray) -> Moments:
    """Of each column, without the quarter that is furthest from its median: what is usual, when nothing came before."""
    if len(samples) < 4:
        return EMPTY
    nearest = np.abs(samples - np.median(samples.astype(np.float64), 0)).argsort(0)
    return Moments.of(np.take_along_axis(samples, nearest[: len(samples) - len(samples) // 4], 0))


def count_of(sightings: Moments) -> np.ndarray:
    """How many outliers each column has had lately."""
    return sightings.mean[0] * sightings.size if sightings.size else np.zeros(())


def distance_of(sightings: Moments) -> np.ndarray:
    """How far out the recent outliers have typically been."""
    return np.exp(sightings.mean[1] / sightings.mean[0])


def high_ones_on_course(sightings: Moments, tolerance: Tolerance) -> bool:
    """Whether outliers above the centre have come, since the first, at a pace that leads to belief."""
    return bool(sightings.size and sightings.mean[2] * WINDOWS[SIGHTINGS] >= tolerance.sightings)


def judge(samples: np.ndarray, fence: Fence, earlier: Moments, tolerance: Tolerance) -> Verdict:
    """`earlier` holds the recent sightings."""
    distances = np.abs(samples - np.asarray(fence.centre)[None])
    outside = distances > fence.reach
    logs = np.log(distances, out=np.zeros_like(distances), where=outside)
    believed = outside & (count_of(earlier) >= tolerance.sightings)
    if believed.any():
        believed &= logs * earlier.mean[0] <= earlier.mean[1] + np.log(SAME_SIZE) * earlier.mean[0]
    counts, most = outside.sum(0), tolerance.sightings / EVENTS * max(1, len(samples) / EVENT_SAMPLES)
    highs = (outside & (samples > fence.centre)).sum(0)
    means = np.array([counts, logs.sum(0), highs]) * (most / np.maximum(counts, most)) / len(samples)
    return Verdict(outside & ~believed, believed, Moments(len(samples), means, np.zeros_like(means)))


class WarmUp:
    """Finds outliers that came first, when there was nothing to judge them by.

    Their mark is a fall in scale that is sudden and lasting. A true scale that shrinks does so by degrees, and large
    values that belong to the start of an episode come back with the next one.
    """

    def __init__(self, tolerance: Tolerance) -> None:
        self.tolerance = tolerance
        self.before = self.since = EMPTY  # The batch before the fall and all since. Without a fall, the last two.
        self.steps = self.fell_at = self.episodes = 0

    def see(self, own: Moments, steps: int, episodes: int) -> None:
        """Takes the moments of the next batch, which has so many steps and ends so many episodes."""
        if self.fell_at and self._dwarfed(since := self.since.merged(own)):
            self.since, self.episodes = since, self.episodes + episodes
        elif own.size and (self.fell_at or self.steps <= WARM_UP_STEPS):
            self.before, self.since, self.episodes = self.since, own, episodes
            self.fell_at = self.steps if self.before.size and self.steps <= WARM_UP_STEPS and self._dwarfed(own) else 0
        self.steps += steps

    def _squared_distance(self, later: Moments) -> np.ndarray:
        return self.before.variance + (self.before.mean - later.mean) ** 2

    def _dwarfed(self, later: Moments) -> bool:
        least = self.tolerance.deviations**2 * later.variance + self.tolerance.least_reach**2
        return bool((self._squared_distance(later) > least).any())

    def swamped(self, usual: Moments, environments: int) -> np.ndarray | None:
        """Which columns of `usual` have proved to be swamped by a warm-up, if any. `since` has their true moments."""
        lasted = self.steps - self.fell_at
        restarted = self.episodes >= max(EVENTS, 2 * environments) or lasted >= WARM_UP_STEPS
        if not (self.fell_at and restarted and lasted >= max(OUTLASTING * self.fell_at, EVENT_SAMPLES)):
            return None
        columns = self._squared_distance(self.since) > fence_of(self.since, self.tolerance).reach ** 2
        columns &= usual.variance > SWAMPED**2 * self.since.variance + 1
        if columns.any():
            return columns
        self.fell_at = 0
        return None
