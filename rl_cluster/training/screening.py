"""Measures experience for the shared statistics, and keeps outliers from swamping them."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from rl_cluster.envs.observations import VECTOR, Features, ObservationCodec
from rl_cluster.maths.moments import EMPTY, SIGHTINGS, USUAL, Moments, Statistics, merged
from rl_cluster.maths.outliers import Fence, Tolerance, count_of, fence_of, judge, surely_within, trimmed_moments
from rl_cluster.networks.normaliser import CLIP, RECENT_REWARDS, REWARD_SIGHTINGS
from rl_cluster.training.messages import WorkerStats

# The network sees no more than `CLIP` deviations, so it loses little while a rare value is doubted.
OBSERVATIONS = Tolerance(deviations=500, sightings=1000, least_reach=10)
# A prize or a crash may well be worth thousands of ordinary steps, and a rare one may be the point of the task.
REWARDS = Tolerance(deviations=3000, sightings=12, about_zero=True)
# A worker says each thing about each quantity so many times at most.
MOST_REPORTS = 3


class Finding(NamedTuple):
    fence: Fence
    doubted: np.ndarray | None  # A mask of the samples' shape, if any is doubted.


class Screen:
    """Judges by the `known` statistics, and adds statistics and incidents to the `stats`. `begin` sets both."""

    def __init__(self, codec: ObservationCodec, normalises: bool) -> None:
        self.codec, self.normalises = codec, normalises
        self._reports: Counter[tuple[str, bool]] = Counter()
        self.begin({}, WorkerStats())

    def begin(self, known: Statistics, stats: WorkerStats) -> None:
        self.known, self.stats = known, stats

    def add(self, statistics: Statistics) -> None:
        self.stats.statistics = merged(self.stats.statistics, statistics)

    def rewards(self, rewards: np.ndarray, real: np.ndarray, own: Moments) -> np.ndarray:
        """Shrinks doubted rewards in place. Returns the rewards with 0 in their stead."""
        usual, recent, ordinary = own, own, rewards
        if not self._surely_ordinary("rewards", own, USUAL + "rewards", REWARDS):
            samples = rewards[real]
            fence, doubted = self._judge("rewards", samples, self.known.get(USUAL + "rewards"), REWARDS)
            if doubted is not None:
                ordinary = rewards.copy()
                ordinary[real] = samples * ~doubted
                # Each sighting earns more trust. One factor for all keeps the larger of two prizes the larger.
                limit = fence.limit * (1 + count_of(self.known.get(REWARD_SIGHTINGS, EMPTY)))
                samples[doubted] *= min(1, limit / np.abs(samples[doubted]).max())
                rewards[real] = samples
                usual, recent = Moments.of(samples[~doubted]), Moments.of(samples)
        self.add({USUAL + "rewards": usual, RECENT_REWARDS: recent})
        return ordinary

    def observations(self, features: Features, real: np.ndarray, cut_features: Features | None = None) -> None:
        """Arrays are [steps, environments, …]. Where the network would not clip a doubted value, it is clipped here."""
        every = [features, cut_features] if cut_features else [features]
        if self.codec.numbers:
            self._numbers([part[VECTOR][..., : self.codec.numbers] for part in every], real)
        for name in self.codec.images:
            self._image(name, [part[name] for part in every], real)

    def _key(self, name: str) -> str:
        return name if self.normalises else USUAL + name

    def _numbers(self, arrays: list[np.ndarray], real: np.ndarray) -> None:
        key, samples = self._key(VECTOR), arrays[0][real]
        own = Moments.of(samples)
        if not self.normalises or not self._surely_ordinary(VECTOR, own, key, OBSERVATIONS):
            fence, doubted = self._judge(VECTOR, samples, self.known.get(key), OBSERVATIONS)
            if doubted is not None:
                own = Moments.of(samples[~doubted.any(1)])
            if not self.normalises:
                _clip(arrays, fence, doubted)
        self.add({key: own})

    def _image(self, name: str, arrays: list[np.ndarray], real: np.ndarray) -> None:
        # The moments of every pixel of every step would cost as much as acting does.
        key, images, sample = self._key(name), arrays[0], arrays[0][0, :4]
        if images.dtype != np.uint8:
            pixels = images.reshape(*real.shape, -1)
            extremes = np.stack([pixels.min(-1).ravel(), pixels.max(-1).ravel()], 1)
            usual = self.known.get(key, EMPTY)
            # A whole frame can be wild at once, so frames are what count as samples.
            usual = usual.at_most(usual.size / pixels.shape[-1]) if usual.size else trimmed_moments(extremes.ravel())
            fence, doubted = self._judge(name, extremes, usual, OBSERVATIONS)
            if doubted is not None:
                sample = sample[~doubted[: len(sample)].any(1)]
            _clip(arrays, fence, doubted)
        elif not self.normalises:
            return
        self.add({key: Moments.of(sample.reshape(-1).astype(np.float32))})

    def _surely_ordinary(self, name: str, own: Moments, key: str, tolerance: Tolerance) -> bool:
        # Sightings fade only as later samples are judged.
        return SIGHTINGS + name not in self.known and surely_within(own, self.known.get(key, EMPTY), tolerance)

    def _judge(self, name: str, samples: np.ndarray, usual: Moments | None, tolerance: Tolerance) -> Finding:
        fence = fence_of(usual if usual and usual.size else trimmed_moments(samples), tolerance)
        if not len(samples):
            return Finding(fence, None)
        earlier = self.known.get(SIGHTINGS + name, EMPTY)
        doubted, believed, sightings = judge(samples, fence, earlier, tolerance)
        if SIGHTINGS + name not in self.stats.statistics:  # A search measures many rollouts for one push.
            self._report(name, samples, doubted & (count_of(earlier) < 0.5), believed=False)
            self._report(name, samples, believed, believed=True)
        if earlier.size or doubted.any():
            self.add({SIGHTINGS + name: sightings})
        return Finding(fence, doubted if doubted.any() else None)

    def _report(self, name: str, samples: np.ndarray, which: np.ndarray, believed: bool) -> None:
        if not which.any() or self._reports[name, believed] >= MOST_REPORTS:
            return
        self._reports[name, believed] += 1
        place = np.unravel_index(np.abs(samples * which).argmax(), samples.shape)
        what = "the reward" if name == "rewards" else self._column(int(place[1])) if name == VECTOR else name
        outcome = (
            "Such values keep coming, so they now count in full"
            if believed
            else "It is kept out of the normalising statistics and limited in gradients, unless such values keep coming"
        )
        message = f"an outlier: {what} was {samples[place]:.3g}, far outside its usual range. {outcome}"
        self.stats.incidents.append({"kind": "outlier", "message": message})

    def _column(self, column: int) -> str:
        leaf, columns = next((leaf, columns) for leaf, columns in self.codec.columns if column < columns.stop)
        return f"{leaf.name}[{column - columns.start}]" if leaf.size > 1 else leaf.name


def _clip(arrays: list[np.ndarray], fence: Fence, doubted: np.ndarray | None) -> None:
    """The observations at the cuts are judged only with the next rollout, if at all, so they are always clipped."""
    for array in arrays[doubted is None :]:
        outside = np.abs(array - fence.centre) > fence.reach
        if outside.any():
            array[outside] = array.clip(fence.centre - CLIP * fence.spread, fence.centre + CLIP * fence.spread)[outside]
