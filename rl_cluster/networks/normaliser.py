"""Shifts and scales what a network sees, by statistics merged over all workers."""

from typing import Any

import numpy as np

from rl_cluster.envs.observations import VECTOR, Features, ObservationCodec
from rl_cluster.maths.moments import EMPTY, RECENT, SIGHTINGS, USUAL, Moments, Statistics

CLIP = 10.0
RECENT_REWARDS = RECENT + "rewards"  # As they are learned from, which is with outliers limited.
USUAL_REWARDS = USUAL + "rewards"  # All so far, except those that were doubted.
REWARD_SIGHTINGS = SIGHTINGS + "rewards"  # Among the statistics only once a reward has been an outlier.


class Normaliser:
    """Box numbers are normalised one by one and images as a whole; one-hot columns stay as they are."""

    def __init__(self, codec: ObservationCodec) -> None:
        self.codec = codec
        self.load({})

    def load(self, statistics: Statistics) -> None:
        self.shift = {VECTOR: np.zeros(self.codec.width, np.float32)}
        self.scale = {VECTOR: np.ones(self.codec.width, np.float32)}
        self.bound = np.float32(CLIP if VECTOR in statistics else np.inf)
        if moments := statistics.get(VECTOR):
            self.shift[VECTOR][: self.codec.numbers] = moments.mean
            self.scale[VECTOR][: self.codec.numbers] = 1 / _spread(moments)
        for name, (leaf, _) in self.codec.images.items():
            pixels = leaf.space.dtype == np.uint8
            moments = statistics.get(name, EMPTY._replace(variance=np.array(255.0**2 if pixels else 1)))
            self.shift[name] = np.array(moments.mean, np.float32)
            self.scale[name] = np.array(1 / np.maximum(_spread(moments), 1 if pixels else 1e-3), np.float32)

    def vector(self, features: Features) -> np.ndarray:
        if not self.codec.numbers:
            return features[VECTOR]
        with np.errstate(over="ignore"):  # What overflows is clipped like any other large number.
            return standardised(features[VECTOR], self.shift[VECTOR], self.scale[VECTOR], self.bound)


def standardised(values: Any, shift: Any, scale: Any, bound: Any) -> Any:
    """For NumPy arrays and torch tensors alike."""
    return ((values - shift) * scale).clip(-bound, bound)


def _spread(moments: Moments) -> np.ndarray:
    # The floor keeps float32 rounding in a constant feature from passing for a signal.
    return np.sqrt(moments.variance + 1e-12 * (1 + moments.mean**2))


def return_scale(statistics: Statistics) -> float:
    """What rewards are divided by: the root mean square of the discounted return, or 1 while that is 0."""
    if "returns" not in statistics:
        return 1.0
    scale = _root_mean_square(statistics["returns"])
    if REWARD_SIGHTINGS in statistics:  # The returns leave out doubted rewards, which count only while recent.
        scale = max(scale, _root_mean_square(statistics[RECENT_REWARDS]))
    return scale or 1.0


def reward_limit(statistics: Statistics) -> float:
    """The root of the rewards' summed squares. Only a reward that the statistics leave out can be larger."""
    known = [statistics[name] for name in (USUAL_REWARDS, RECENT_REWARDS) if name in statistics]
    return max((moments.size**0.5 * _root_mean_square(moments) for moments in known), default=np.inf)


def _root_mean_square(moments: Moments) -> float:
    return float(np.sqrt(moments.variance + moments.mean**2))
