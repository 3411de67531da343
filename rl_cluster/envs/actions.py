"""Turns a network's action rows into valid actions. A row has the discrete choices, then continuous values."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_cluster.envs.spaces import Leaf, Path, assemble, leaves_of, path_name
from rl_cluster.errors import JobError

MAX_OUTPUTS = 1_000_000
# An integer Box with at most this many values is categorical; a wider one is continuous, and then rounded.
MAX_BOX_CHOICES = 32
# A larger bound counts as infinite: environments often give the largest float for that.
UNBOUNDED = 1e15


def _is_categorical(leaf: Leaf) -> bool:
    space = leaf.space
    if not isinstance(space, spaces.Box):
        return True
    return leaf.space.dtype.kind != "f" and bool((space.high.astype(float) - space.low < MAX_BOX_CHOICES).all())


class BoxRange:
    """Maps [−1, 1] onto a Box's bounds. A missing bound leaves the scale at 1."""

    def __init__(self, space: Any) -> None:
        low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
        has_low, has_high = low > -UNBOUNDED, high < UNBOUNDED
        self.low, self.high = np.where(has_low, low, -UNBOUNDED), np.where(has_high, high, UNBOUNDED)
        self.scale = np.where(has_low & has_high, (self.high - self.low) / 2, 1.0)
        self.centre = np.select([has_low, has_high], [self.low + self.scale, self.high - self.scale], 0.0)
        self.limits = np.stack([np.where(has_low, -1, -np.inf), np.where(has_high, 1, np.inf)])  # Before the mapping.
        self.integer = space.dtype.kind != "f"


class ActionCodec:
    """An action is `groups` categorical choices, each among at most `options`, and `numbers` continuous values."""

    def __init__(self, space: Any) -> None:
        self.space = space
        self.leaves = leaves_of(space, "action")
        choices = [leaf for leaf in self.leaves if _is_categorical(leaf)]
        numbers = [leaf for leaf in self.leaves if not _is_categorical(leaf)]
        self.starts = {leaf.path: leaf.choices()[0] for leaf in choices}
        self._start = int(space.start) if type(space) is spaces.Discrete else 0
        self.ranges = {leaf.path: BoxRange(leaf.space) for leaf in numbers}
        ends = np.cumsum([leaf.size for leaf in choices + numbers])
        self.columns = [(leaf, slice(end - leaf.size, end)) for leaf, end in zip(choices + numbers, ends, strict=True)]
        counts = np.array([count for leaf in choices for count in leaf.choices()[1]], np.int64)
        self.groups, self.options = len(counts), int(counts.max(initial=0))
        self.numbers = sum(leaf.size for leaf in numbers)
        self.limits = np.hstack([np.zeros((2, 0)), *(span.limits for span in self.ranges.values())]).astype(np.float32)
        self.outputs = self.groups * self.options + self.numbers
        if self.outputs > MAX_OUTPUTS:
            raise JobError(f"the action needs {self.outputs:,} network outputs; the limit is {MAX_OUTPUTS:,}")
        # Choices are padded to the widest, so that one array holds them all.
        self.exists = np.arange(self.options) < counts[:, None]
        self.padded = not self.exists.all()
        self.mask_size = int(counts.sum())

    def legal(self, masks: list[np.ndarray] | np.ndarray, acting: bool = True) -> np.ndarray:
        """From a row of flags per observation, one choice after another, to [rows, groups, options]."""
        if wrong := {len(mask) for mask in masks} - {self.mask_size}:
            raise JobError(f"action_mask has {min(wrong)} entries, but {self.space} needs {self.mask_size}")
        legal = np.zeros((len(masks), self.groups, self.options), bool)
        legal[:, self.exists] = np.asarray(masks) > 0
        if acting and not legal.any(-1).all():
            raise JobError("action_mask is empty: an action is due, and it allows none")
        return legal

    def check_mask_order(self, space: Any, mask: Any, path: Path = ()) -> None:
        """Refuses a mask without keys for an unsorted Dict, since it would be read in sorted order."""
        masks = dict(enumerate(mask)) if isinstance(mask, tuple | list) else mask if isinstance(mask, dict) else {}
        parts: dict[Any, Any] = dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {}
        if isinstance(space, spaces.Dict):
            parts, choosing = space.spaces, {choice[: len(path) + 1] for choice in self.starts}
            keys = [key for key in parts if (*path, key) in choosing]
            if not isinstance(mask, dict) and keys != sorted(keys, key=str):
                raise JobError(
                    f"action_mask has no keys, so it would be read in sorted order, but {path_name('action', path)} "
                    f"declares {keys}. Nest the mask as the action is: a dict with those keys"
                )
        for key, part in parts.items():
            self.check_mask_order(part, masks.get(key), (*path, key))

    def values(self, leaf: Leaf, rows: Any, constant: Callable[[Any], Any] = np.asarray) -> Any:
        """From a leaf's columns to its valid values. For torch tensors, `constant` makes a tensor of an array."""
        if not (span := self.ranges.get(leaf.path)):
            return rows + constant(self.starts[leaf.path])
        values = (constant(span.centre) + constant(span.scale) * rows).clip(constant(span.low), constant(span.high))
        return values.round() if span.integer else values

    def one_hot(self, rows: np.ndarray) -> np.ndarray:
        """The rows' discrete choices, as [rows, groups × options]."""
        picked = rows[:, : self.groups, None] == np.arange(self.options)
        return picked.reshape(len(rows), self.exists.size).astype(np.float32)

    def decode(self, rows: np.ndarray) -> dict[tuple[Any, ...], np.ndarray]:
        """For each leaf, by its path, valid actions stacked along the first axis."""
        return {
            leaf.path: self.values(leaf, rows[:, columns]).astype(leaf.space.dtype).reshape(len(rows), *leaf.shape)
            for leaf, columns in self.columns
        }

    def encode(self, parts: dict[Path, np.ndarray]) -> np.ndarray:
        """The rows that `decode` turns into these actions."""
        columns = []
        for leaf, _ in self.columns:
            values, span = parts[leaf.path].reshape(-1, leaf.size), self.ranges.get(leaf.path)
            if span:
                columns.append((values - span.centre) / np.where(span.scale > 0, span.scale, 1))
            else:
                columns.append(values - self.starts[leaf.path])
        return np.hstack(columns).astype(np.float32)

    def stacked(self, rows: np.ndarray) -> Any:
        """The actions as a vector environment takes them."""
        return assemble(self.space, self.decode(rows).__getitem__)

    def each(self, rows: np.ndarray) -> list[Any]:
        """The actions one by one, with the types that `space.sample()` gives."""
        if type(self.space) is spaces.Discrete:
            choices = rows[:, 0].astype(self.space.dtype)
            return list(choices + self._start if self._start else choices)
        if type(self.space) is spaces.Box and self.space.shape:
            return list(self.values(self.leaves[0], rows).astype(self.space.dtype).reshape(-1, *self.space.shape))
        parts = self.decode(rows)
        lists = {
            leaf.path: list(parts[leaf.path])
            if isinstance(leaf.space, spaces.Discrete)
            else [parts[leaf.path][row, ...] for row in range(len(rows))]
            for leaf in self.leaves
        }
        if () in lists:
            return lists[()]
        return [
            assemble(self.space, dict(zip(lists, row, strict=True)).__getitem__)
            for row in zip(*lists.values(), strict=True)
        ]


def stacked_masks(mask: Any) -> Any:
    """The masks of a batch, listed or stacked, as one for each row."""
    if isinstance(mask, dict):
        mask = tuple(mask[key] for key in sorted(mask, key=str))
    if isinstance(mask, tuple):
        return np.hstack([stacked_masks(part) for part in mask if part is not None])
    return [flat_mask(row) for row in mask]


def flat_mask(mask: Any) -> np.ndarray:
    """One environment's mask as one row. Gymnasium nests masks as it does actions, with None for a Box."""
    if isinstance(mask, dict):
        mask = [mask[key] for key in sorted(mask, key=str)]
    if isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0]):
        return np.concatenate([flat_mask(part) for part in mask if part is not None])
    return np.array(mask).ravel()
