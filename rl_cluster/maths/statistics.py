"""Summaries of a few seeds."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

RESAMPLES = 2000


def interquartile_mean(values: Sequence[float] | np.ndarray) -> np.ndarray:
    """The mean, along the last axis, without the lowest and highest ⌊n / 4⌋ values."""
    ordered = np.sort(values)
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(-1)


def bootstrap_interval(values: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the interquartile mean. Values may be −∞.

    A plain bootstrap never leaves the range of its values, so with three it misses one time in four. It is
    widened by the factor that makes it Student's interval for a mean: t / z × √(n / (n − 1)).
    """
    return _interval(tuple(values))


@lru_cache(20_000)  # A running sweep ranks all its configurations again and again.
def _interval(values: tuple[float, ...]) -> tuple[float, float]:
    from scipy.special import ndtri, stdtrit

    n, centre = len(values), float(interquartile_mean(values))
    if n < 2 or centre == -np.inf:
        return -np.inf, np.inf
    means = interquartile_mean(np.random.default_rng(0).choice(np.sort(values), (RESAMPLES, n)))
    factor = stdtrit(n - 1, 0.975) / ndtri(0.975) * (n / (n - 1)) ** 0.5
    low, high = centre + factor * (np.quantile(means, [0.025, 0.975], method="nearest") - centre)
    return float(low), float(high)


def clearly_above(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether the 95% interval of the difference between two interquartile means lies above zero."""
    high, low = float(interquartile_mean(first)), float(interquartile_mean(second))
    if low == -np.inf:
        return max(second) == -np.inf < bootstrap_interval(first)[0]
    return bool(high - low > np.hypot(high - bootstrap_interval(first)[0], bootstrap_interval(second)[1] - low))
