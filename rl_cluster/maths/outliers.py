"""Tells the samples that would swamp a mean and a variance from the large values that belong to the task.

One such sample cannot be told from a glitch. So it is doubted until values of its size have kept coming.
"""

from typing import NamedTuple

import numpy as np

from rl_cluster.maths.moments import EMPTY, Moments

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
    sightings: Moments  # To merge with the earlier ones. Its rows sum the outliers and their log distances.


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


def judge(samples: np.ndarray, fence: Fence, earlier: Moments, tolerance: Tolerance) -> Verdict:
    """`earlier` holds the recent sightings."""
    distances = np.abs(samples - np.asarray(fence.centre)[None])
    outside = distances > fence.reach
    logs = np.log(distances, out=np.zeros_like(distances), where=outside)
    believed = outside & (count_of(earlier) >= tolerance.sightings)
    if believed.any():
        believed &= logs * earlier.mean[0] <= earlier.mean[1] + np.log(SAME_SIZE) * earlier.mean[0]
    counts, most = outside.sum(0), tolerance.sightings / EVENTS * max(1, len(samples) / EVENT_SAMPLES)
    means = np.array([counts, logs.sum(0)]) * (most / np.maximum(counts, most)) / len(samples)
    return Verdict(outside & ~believed, believed, Moments(len(samples), means, np.zeros_like(means)))
