"""The replay buffer: the newest experience that fits into so many bytes, sampled as n-step transitions."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rl_cluster.envs.actions import ActionCodec
from rl_cluster.envs.observations import MASK, VECTOR, Features
from rl_cluster.networks.architecture import Architecture
from rl_cluster.replay.frames import FrameLayout, store_frames
from rl_cluster.replay.ring import Ring
from rl_cluster.replay.trajectory import Trajectory

NONE = -1  # In the place of a row's number.
FRAMES = "frames of "
# The learner's state says under this name how many of the first rows are demonstrations. For as long as the buffer has
# them, they make up this share of the samples besides their own, so that new experience does not drown them.
DEMONSTRATED, DEMONSTRATED_SHARE = "demonstrated_rows", 0.25


class Transitions(NamedTuple):
    """An action's value is `returns` + `discounts` × the value of `next_features`."""

    features: Features
    actions: np.ndarray
    returns: np.ndarray
    discounts: np.ndarray
    next_features: Features


class RowLayout:
    """A row is an observation, with the row before it and the action, the reward and the termination that led here.

    So each observation is stored once, and no row has to change when its episode goes on.
    """

    def __init__(self, architecture: Architecture) -> None:
        codec, actions = architecture.observation_codec(), ActionCodec(architecture.action_space)
        blanks = codec.buffers(0)
        self.images = {
            name: FrameLayout(leaf.shape, layout, blanks[name].dtype) for name, (leaf, layout) in codec.images.items()
        }
        self.features: dict[str, tuple[tuple[int, ...], Any]] = {VECTOR: ((codec.width,), np.float32)}
        if architecture.mask_source:
            self.features[MASK] = (actions.groups, actions.options), bool
        self.columns = self.features | {
            "previous": ((), np.int64),
            "actions": ((actions.groups + actions.numbers,), np.float32),
            "rewards": ((), np.float32),
            "terminated": ((), bool),
        }
        for name, image in self.images.items():
            self.columns |= {name: ((image.depth,), np.int64), FRAMES + name: ((image.frame_size,), image.dtype)}
        stored = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in self.columns.values())
        self.row_bytes = stored + np.dtype(np.int64).itemsize  # The link to the following row is not stored.
        self.most_frames = max((image.depth for image in self.images.values()), default=1)


class ReplayBuffer:
    def __init__(self, architecture: Architecture, most_bytes: int, demonstrated: int = 0) -> None:
        self._demonstrated = demonstrated
        self.layout = RowLayout(architecture)
        self.capacity = most_bytes // self.layout.row_bytes
        self.rings = {name: Ring(self.capacity, *column) for name, column in self.layout.columns.items()}
        self._previous = self.rings["previous"]
        self._following, self._linked_until = np.zeros(self.capacity, np.int64), 0
        self._open_ends: dict[tuple[int, int], int] = {}  # The last row of each episode that goes on, by its place.

    def __len__(self) -> int:
        """In rows: the steps, and one for each episode's start."""
        return self._previous.end - self._previous.start

    @property
    def rows_added(self) -> int:
        return self._previous.end

    def add(self, trajectory: Trajectory) -> None:
        rings, steps = self.rings, len(trajectory.rewards)
        last = self._open_ends.pop((trajectory.episode, trajectory.first_step), NONE)
        # The row of a worker that has been very slow may be about to go, and then the observation is stored again.
        goes_on = last >= max(self._previous.start, self._previous.end - self.capacity // (2 * self.layout.most_frames))
        origin = last if goes_on else self._previous.end  # The row of the first observation.
        first_arrival = self._previous.end if goes_on else origin + 1
        previous = np.concatenate([[NONE, origin], first_arrival + np.arange(steps - 1)])
        columns = {name: trajectory.features[name] for name in self.layout.features} | {
            "previous": previous,
            "actions": np.concatenate([trajectory.actions[:1], trajectory.actions]),
            "rewards": np.concatenate([[0], trajectory.rewards]),
            "terminated": (np.arange(steps + 1) == steps) & trajectory.terminated,
        }
        for name, image in self.layout.images.items():
            frames = image.frames(trajectory.features[name])
            columns[name] = store_frames(rings[FRAMES + name], frames, rings[name][last] if goes_on else None)
        for name, values in columns.items():
            rings[name].append(values[1:] if goes_on else values)
        if any(rings[FRAMES + name].start for name in self.layout.images):
            self._drop_rows_without_frames()
        if not trajectory.ended:
            self._open_ends[trajectory.episode, trajectory.first_step + steps] = self._previous.end - 1

    def _drop_rows_without_frames(self) -> None:
        """A row has room for one new frame, so with more, the frames run out first. All rings then move on together."""
        held = range(self._previous.start, self._previous.end)
        rings = [(self.rings[name], self.rings[FRAMES + name]) for name in self.layout.images]
        start = held[bisect_left(held, True, key=lambda row: all(of[row][-1] >= frames.start for of, frames in rings))]
        for name in self.layout.columns.keys() - {FRAMES + name for name in self.layout.images}:
            self.rings[name].start = start
        for numbers, frames in rings:
            frames.start = max(frames.start, int(numbers[start][0]))

    def batches(
        self, count: int, size: int, steps: int, gamma: float, rng: np.random.Generator, reward_limit: float = np.inf
    ) -> Iterator[Transitions]:
        """Uniform samples. Each looks `steps` ahead, or as far as its episode goes in the buffer."""

        def rewards(rows: np.ndarray) -> np.ndarray:
            return self.rings["rewards"][rows].clip(-reward_limit, reward_limit)

        self._link()
        rings, arrivals = self.rings, self._draw(count * size, rng)
        origins, lasts = self._previous[arrivals], arrivals
        returns, discounts = rewards(arrivals), np.full(len(arrivals), gamma, np.float32)
        for _ in range(steps - 1):
            following = self._following[lasts % self.capacity]
            goes_on = following != NONE
            returns += np.where(goes_on, discounts * rewards(following), 0)
            discounts[goes_on] *= gamma
            lasts = np.where(goes_on, following, lasts)
        discounts[rings["terminated"][lasts]] = 0
        actions = rings["actions"][arrivals]
        for part in (slice(start, start + size) for start in range(0, len(arrivals), size)):
            features, next_features = self._features(origins[part]), self._features(lasts[part])
            yield Transitions(features, actions[part], returns[part], discounts[part], next_features)

    def _link(self) -> None:
        rows = np.arange(max(self._linked_until, self._previous.start), self._previous.end)
        previous, self._linked_until = self._previous[rows], self._previous.end
        self._following[rows % self.capacity] = NONE
        held = previous >= self._previous.start
        self._following[previous[held] % self.capacity] = rows[held]

    def _draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Rows that a step has led to, from an observation that is still held."""
        found = np.zeros(0, np.int64)
        while len(found) < count:
            rows = rng.integers(self._previous.start, self._previous.end, count + count // 8)
            if self._previous.start < self._demonstrated < self._previous.end:
                shown = rng.random(len(rows)) < DEMONSTRATED_SHARE
                rows[shown] = rng.integers(self._previous.start, self._demonstrated, shown.sum())
            previous = self._previous[rows]
            whole = previous >= self._previous.start
            for name in self.layout.images:
                whole &= self.rings[name][previous][:, 0] >= self.rings[FRAMES + name].start
            found = np.concatenate([found, rows[whole]])
        return found[:count]

    def _features(self, rows: np.ndarray) -> Features:
        features = {name: self.rings[name][rows] for name in self.layout.features}
        for name, image in self.layout.images.items():
            features[name] = image.images(self.rings[FRAMES + name][self.rings[name][rows]])
        return features
