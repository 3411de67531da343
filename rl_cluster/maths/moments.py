"""A count, mean and variance that can be merged exactly across workers."""

from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    size: float
    mean: np.ndarray
    variance: np.ndarray

    @staticmethod
    def of(samples: np.ndarray) -> "Moments":
        """Over the first axis."""
        if not len(samples):
            return EMPTY
        share = np.full(len(samples), 1 / len(samples))
        mean = share @ samples
        return Moments(len(samples), mean, share @ np.square(samples - mean))

    def merged(self, other: "Moments") -> "Moments":
        """Chan's formula: the moments of both sets of samples together."""
        if not self.size or not other.size:
            return self if self.size else other
        size = self.size + other.size
        share, gap = other.size / size, other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * gap**2
        return Moments(size, self.mean + share * gap, variance)

    def at_most(self, size: float) -> "Moments":
        """The same mean and variance with less weight, so that later samples displace them."""
        return Moments(min(self.size, max(size, 0)), self.mean, self.variance)


EMPTY = Moments(0, np.zeros(()), np.ones(()))
Statistics = dict[str, Moments]

# Prefixes of the statistics that serve to screen outliers, and how many samples two of those kinds remember.
USUAL, RECENT, SIGHTINGS, REPLACEMENT = SCREENING = ("usual/", "recent/", "sightings/", "replacement/")
EXPERIENCE = "experience/"  # The prefix of those that say what kind of task it has turned out to be.
WINDOWS = {RECENT: 10_000, SIGHTINGS: 200_000}


def merged(first: Statistics, second: Statistics) -> Statistics:
    """A replacement in `second` takes the place of the moments that it names. It is kept, to do so in later merges."""
    result, replaced = dict(first), {}
    for name, moments in second.items():
        earlier, window = first.get(name), WINDOWS.get(name[: name.find("/") + 1])
        result[name] = (earlier.at_most(window) if window else earlier).merged(moments) if earlier else moments
        if name.startswith(REPLACEMENT):
            replaced[name] = replaced[name.removeprefix(REPLACEMENT)] = moments
    result.update(replaced)
    return result


def without(statistics: Statistics, names: set[str]) -> Statistics:
    """For another environment: without those names, and without what describes the last one or its outliers."""
    prefixes = (*SCREENING, EXPERIENCE)
    return {name: part for name, part in statistics.items() if name not in names and not name.startswith(prefixes)}
