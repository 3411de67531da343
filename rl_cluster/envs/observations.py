"""Observations as a network takes them: one float vector, each image as it came, and the action mask."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_cluster.envs.spaces import Leaf, leaves_of
from rl_cluster.errors import JobError, NonFinite

MASK = "action_mask"
VECTOR = "vector"
MAX_FEATURES = 1_000_000
# Each array has a row per observation.
Features = dict[str, np.ndarray]
Origins = dict[str, list[float]]  # By a leaf's name: what is taken off its numbers before they become float32.
# A number gets an origin if it has been seen to vary, but by less than this share of its size, and is not small.
NARROW_SHARE, LEAST_ORIGIN = 1e-4, 10


def far_origins(leaves: list[Leaf], seen: list[Features]) -> Origins:
    """For numbers such as a Unix time or a latitude, whose changes float32 would round away."""
    origins = {}
    for leaf in leaves:
        if isinstance(leaf.space, spaces.Box) and seen:
            values = np.array([parts[leaf.name].ravel() for parts in seen], float)
            with np.errstate(all="ignore"):
                first, spans, is_rounded = (
                    values[0],
                    np.ptp(values, axis=0),
                    (values.astype(np.float32) != values).any(0),
                )
            is_far = is_rounded & (spans > 0) & (spans < NARROW_SHARE * np.abs(first)) & (np.abs(first) >= LEAST_ORIGIN)
            if is_far.any():
                origins[leaf.name] = np.where(is_far, first, 0).tolist()
    return origins


def _check_pixels(leaf: Leaf, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise NonFinite(f"{leaf.name} is not finite")
    if (lost := values != values.clip(0, 255).astype(np.uint8)).any():
        raise JobError(
            f"{leaf.name} holds {values[lost][0]:g}, but its space is uint8, which has only the whole numbers from "
            "0 to 255; give such pixels, or declare a float32 space"
        )


def image_layout(leaf: Leaf, preferred: str) -> str | None:
    """The axes of an image (channels, height, width, stacked frames), or None if the leaf is not one."""
    shape = leaf.shape
    if not isinstance(leaf.space, spaces.Box) or not 2 <= len(shape) <= 4:
        return None
    layout = {2: "hw", 3: preferred, 4: "shwc"}[len(shape)]
    if layout == "auto":
        layout = "chw" if shape[0] < shape[2] else "hwc"
    side = min(shape[layout.index("h")], shape[layout.index("w")])
    chosen = len(shape) == 3 and preferred != "auto"
    pixels = leaf.space.dtype == np.uint8 and side >= 5
    return layout if chosen or pixels or (len(shape) > 2 and side >= 16) else None


class ObservationCodec:
    """`images` maps the names of the leaves that are images to their layouts. `origins` is from `far_origins`."""

    def __init__(
        self, space: Any, images: dict[str, str], mask_source: str | None, origins: Origins | None = None
    ) -> None:
        self.space = space
        self.origins = {name: np.array(origin) for name, origin in (origins or {}).items() if name not in images}
        leaves = leaves_of(space, "observation")
        # The mask is no input to the network, unless there is no other.
        self.leaves = [leaf for leaf in leaves if mask_source != "observation" or leaf.path[0] != MASK] or leaves
        self.images = {leaf.name: (leaf, images[leaf.name]) for leaf in self.leaves if leaf.name in images}
        # Box numbers come first, because only they are normalised.
        others = sorted(
            (leaf for leaf in self.leaves if leaf.name not in images),
            key=lambda leaf: not isinstance(leaf.space, spaces.Box),
        )
        self.numbers = sum(leaf.size for leaf in others if isinstance(leaf.space, spaces.Box))
        self.one_hot = {
            leaf.name: leaf.choices()
            for leaf in others
            if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete)
        }
        self.columns: list[tuple[Leaf, slice]] = []
        self.width = 0
        for leaf in others:
            width = int(self.one_hot[leaf.name][1].sum()) if leaf.name in self.one_hot else leaf.size
            self.columns.append((leaf, slice(self.width, self.width + width)))
            self.width += width
        self._only_leaf = others[0].name if len(others) == 1 and not (self.one_hot or self.origins) else None
        if self.width > MAX_FEATURES:
            raise JobError(f"the observation needs {self.width:,} network inputs; the limit is {MAX_FEATURES:,}")

    def buffers(self, count: int) -> Features:
        """Room for `count` observations: an array for each leaf, by its name."""
        return {leaf.name: np.zeros((count, *leaf.shape), self._dtype(leaf)) for leaf in self.leaves}

    def _dtype(self, leaf: Leaf) -> type:
        if leaf.name in self.one_hot or leaf.name in self.origins:
            return np.float64  # So that a NaN or a fraction is not cast into a valid choice, nor a fine step lost.
        return np.uint8 if leaf.name in self.images and leaf.space.dtype == np.uint8 else np.float32

    def write(self, buffers: Features, row: int, observation: Any) -> None:
        """Copies the observation into a row, since an environment may reuse its array."""
        for leaf in self.leaves:
            buffer, part = buffers[leaf.name], leaf.take(observation)
            if buffer.dtype == np.uint8 != part.dtype:
                _check_pixels(leaf, part)
            buffer[row] = part

    def encode(self, parts: Features) -> Features:
        """From an array for each leaf to new arrays for the network."""
        features = {VECTOR: (vector := self._vector(parts))}
        for name, (leaf, _) in self.images.items():
            if self._dtype(leaf) is np.uint8 and parts[name].dtype != np.uint8:
                _check_pixels(leaf, parts[name])
            features[name] = np.array(parts[name], self._dtype(leaf))
            if features[name].dtype != np.uint8 and not np.isfinite(features[name]).all():
                raise NonFinite(f"{name} is not finite")
        # One dot product is the quickest test for NaN and inf. It can overflow, so a full test confirms it.
        if not math.isfinite(np.vdot(vector, vector)) and not np.isfinite(vector).all():
            bad = next(leaf for leaf, columns in self.columns if not np.isfinite(vector[:, columns]).all())
            raise NonFinite(f"{bad.name} is not finite")
        return features

    def _vector(self, parts: Features) -> np.ndarray:
        if self._only_leaf:
            vector = parts[self._only_leaf].astype(np.float32, "C")
            return vector if vector.ndim == 2 else vector.reshape(len(vector), self.width)
        count = len(parts[self.leaves[0].name])
        vector = np.zeros((count, self.width), np.float32)
        for leaf, columns in self.columns:
            values = parts[leaf.name].reshape(count, leaf.size)
            if leaf.name in self.one_hot:
                vector[np.arange(count)[:, None], columns.start + self._one_hot_columns(leaf, values)] = 1
            else:
                vector[:, columns] = values - self.origins[leaf.name] if leaf.name in self.origins else values
        return vector

    def _one_hot_columns(self, leaf: Leaf, values: np.ndarray) -> np.ndarray:
        first, counts = self.one_hot[leaf.name]
        offsets = values - first
        inside = (offsets >= 0) & (offsets < counts) & (offsets == np.floor(offsets))
        if not inside.all():
            if not np.isfinite(values).all():
                raise NonFinite(f"{leaf.name} is not finite")
            raise JobError(f"{leaf.name} holds {values[~inside][0]:g}, which is outside {leaf.space}")
        return offsets.astype(np.intp) + (np.cumsum(counts) - counts)
