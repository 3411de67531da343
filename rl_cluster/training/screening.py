"""Measures experience for the shared statistics, and keeps outliers from swamping them."""

from collections import Counter, defaultdict

import numpy as np

from rl_cluster.envs.observations import VECTOR, Features, ObservationCodec
from rl_cluster.maths.moments import EMPTY, REPLACEMENT, SIGHTINGS, USUAL, Moments, Statistics, merged
from rl_cluster.maths.outliers import (
    Fence,
    Tolerance,
    WarmUp,
    count_of,
    distance_of,
    fence_of,
    high_ones_on_course,
    judge,
    surely_within,
    trimmed_moments,
)
from rl_cluster.networks.normaliser import CLIP, RECENT_REWARDS, REWARD_SIGHTINGS, USUAL_REWARDS
from rl_cluster.training.messages import WorkerStats

# The network sees no more than `CLIP` deviations, so it loses little while a rare value is doubted.
OBSERVATIONS = Tolerance(deviations=500, sightings=1000, least_reach=10)
# A prize or a crash may well be worth thousands of ordinary steps, and a rare one may be the point of the task.
REWARDS = Tolerance(deviations=3000, sightings=12, about_zero=True)
# A worker reports outliers of one kind in one quantity so many times at most.
SAMPLED_FRAMES = 4
MOST_REPORTS = 3
WARM_UP = "outliers at the start"


class Screen:
    """Finds outliers by the `known` statistics, and adds statistics and incidents to `stats`. `begin` sets both."""

    def __init__(self, codec: ObservationCodec, normalises: bool) -> None:
        self.codec, self.normalises = codec, normalises
        self._reports: Counter[tuple[str, bool]] = Counter()
        self._warm_ups: dict[str, WarmUp] = defaultdict(lambda: WarmUp(OBSERVATIONS))
        self._replaced: set[str] = set()
        self.begin({}, WorkerStats())

    def begin(self, known: Statistics, stats: WorkerStats) -> None:
        self.known, self.stats = known, stats

    def add(self, statistics: Statistics) -> None:
        self.stats.statistics = merged(self.stats.statistics, statistics)

    def rewards(self, rewards: np.ndarray, real: np.ndarray, own: Moments) -> np.ndarray:
        """Shrinks the rewards in place, as far as outliers need it. Returns them as they were, with 0 if doubted."""
        usual, recent, ordinary = own, own, rewards
        if not self._surely_ordinary("rewards", own, USUAL_REWARDS, REWARDS):
            samples, earlier = rewards[real], self.known.get(REWARD_SIGHTINGS, EMPTY)
            fence, doubted = self._find_outliers("rewards", samples, self.known.get(USUAL_REWARDS), REWARDS)
            # If only a rare prize were scaled down, the policy could converge on small rewards and never see another.
            # A penalty needs no such care, as a policy that risks it goes on meeting it.
            all_alike = high_ones_on_course(earlier, REWARDS)
            if doubted is not None or all_alike:
                largest = distance_of(earlier) if doubted is None else np.abs(samples[doubted]).max()
                doubted = np.zeros(len(samples), bool) if doubted is None else doubted
                ordinary, usual = rewards.copy(), Moments.of(samples[~doubted])
                ordinary[real] = samples * ~doubted
                # An outlier is scaled down less each time it recurs. A common factor keeps two prizes in order.
                samples[doubted | all_alike] *= min(1, fence.limit * (1 + count_of(earlier)) / largest)
                rewards[real], recent = samples, Moments.of(samples)
        self.add({USUAL_REWARDS: usual, RECENT_REWARDS: recent})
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
            fence, doubted = self._find_outliers(VECTOR, samples, self.known.get(key), OBSERVATIONS)
            if doubted is not None:
                own = Moments.of(samples[~doubted.any(1)])
            if not self.normalises:
                _clip(arrays, fence, doubted)
        self._add_observations(VECTOR, own, real)

    def _image(self, name: str, arrays: list[np.ndarray], real: np.ndarray) -> None:
        # The moments of every pixel of every step would cost as much as acting does.
        key, images, steps = self._key(name), arrays[0], np.flatnonzero(real)
        # They are spread over the rollout, since the first frame of an episode may be blank.
        chosen = steps[len(steps) // (2 * SAMPLED_FRAMES) :: max(1, len(steps) // SAMPLED_FRAMES)][:SAMPLED_FRAMES]
        sample = images[np.unravel_index(chosen, real.shape)]
        if images.dtype != np.uint8:
            pixels = images.reshape(*real.shape, -1)
            extremes = np.stack([pixels.min(-1).ravel(), pixels.max(-1).ravel()], 1)
            usual = self.known.get(key, EMPTY)
            # A whole frame can be wild at once, so frames are what count as samples.
            usual = usual.at_most(usual.size / pixels.shape[-1]) if usual.size else trimmed_moments(extremes.ravel())
            fence, doubted = self._find_outliers(name, extremes, usual, OBSERVATIONS)
            if doubted is not None:
                sample = sample[~doubted[chosen].any(1)]
            _clip(arrays, fence, doubted)
        elif not self.normalises:
            return
        self._add_observations(name, Moments.of(sample.reshape(-1).astype(np.float32)), real)

    def _add_observations(self, name: str, own: Moments, real: np.ndarray) -> None:
        key, warm_up = self._key(name), self._warm_ups[name]
        self.add({key: own})
        warm_up.see(own, real.size, len(self.stats.episodes))
        usual = self.known.get(key, EMPTY)
        if (columns := warm_up.swamped(usual, real.shape[1])) is None:
            return
        # The replacement is sent until the known statistics show it, since a push can be dropped.
        since = warm_up.since
        mean, variance = np.where(columns, since.mean, usual.mean), np.where(columns, since.variance, usual.variance)
        self.add({REPLACEMENT + key: Moments(since.size, mean, variance)})
        if name not in self._replaced:
            self._replaced.add(name)
            what = self._column(int(columns.argmax())) if name == VECTOR else name
            message = (
                f"{WARM_UP}: {what} was far outside the range that it has kept since. "
                "Its normalising statistics start afresh without them"
            )
            self.stats.incidents.append({"kind": "outlier", "message": message})

    def _surely_ordinary(self, name: str, own: Moments, key: str, tolerance: Tolerance) -> bool:
        # While outliers are on record the full check must run, since only that lets their count decay.
        return SIGHTINGS + name not in self.known and surely_within(own, self.known.get(key, EMPTY), tolerance)

    def _find_outliers(
        self, name: str, samples: np.ndarray, usual: Moments | None, tolerance: Tolerance
    ) -> tuple[Fence, np.ndarray | None]:
        """Returns the usual range, and a mask of the doubted samples if there are any."""
        fence = fence_of(usual if usual and usual.size else trimmed_moments(samples), tolerance)
        if not len(samples):
            return fence, None
        earlier = self.known.get(SIGHTINGS + name, EMPTY)
        doubted, believed, sightings = judge(samples, fence, earlier, tolerance)
        if SIGHTINGS + name not in self.stats.statistics:  # A search measures many rollouts for one push.
            self._report(name, samples, doubted & (count_of(earlier) < 0.5), believed=False)
            self._report(name, samples, believed, believed=True)
        if earlier.size or doubted.any():
            self.add({SIGHTINGS + name: sightings})
        return fence, doubted if doubted.any() else None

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
    """Bootstrap observations are checked only with the next rollout, if at all, so they are always clipped."""
    for array in arrays[doubted is None :]:
        outside = np.abs(array - fence.centre) > fence.reach
        if outside.any():
            array[outside] = array.clip(fence.centre - CLIP * fence.spread, fence.centre + CLIP * fence.spread)[outside]
