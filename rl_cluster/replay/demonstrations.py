"""Reads a job's `demonstrations`, and refuses what does not fit its spaces, by field and row."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_cluster.envs.actions import ActionCodec
from rl_cluster.envs.observations import MASK, Features
from rl_cluster.envs.spaces import Leaf, leaves_of
from rl_cluster.errors import JobError, import_extra
from rl_cluster.networks.architecture import Architecture
from rl_cluster.replay.trajectory import Trajectory

MAX_BYTES = 4 * 2**30
# A number may pass its bound by this share of the bound's size, as rounding makes it do.
ROUNDING = 1e-5
Fields = dict[str, np.ndarray]


def read_demonstrations(source: str, architecture: Architecture, needs_masks: bool) -> list[Trajectory]:
    """`source` is an .npz file, or a Minari data set's folder or id."""
    try:
        path = Path(source).expanduser()
        if path.is_dir() or (not path.exists() and re.search(r"-v\d+$", source)):
            trajectories = _from_minari(source, path, architecture, needs_masks)
        else:
            trajectories = _Steps(_from_npz(path), architecture, needs_masks).trajectories()
        if not trajectories:
            raise JobError("it has no step whose outcome it shows: a termination, or the next row of the same episode")
    except JobError as error:
        raise JobError(f"demonstrations: {source}: {error}") from None
    return trajectories


def _from_npz(path: Path) -> Fields:
    try:
        with zipfile.ZipFile(path) as archive:
            _limit(sum(member.file_size for member in archive.infolist()))
        with np.load(path) as arrays:
            return {name.replace("/", "."): _array(arrays, name) for name in arrays}
    except OSError as error:
        raise JobError(f"cannot read it: {error.strerror or error}") from None
    except zipfile.BadZipFile:
        raise JobError("it is not a whole .npz file, as numpy.savez writes one") from None


def _array(arrays: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(arrays[name])
    except ValueError:
        raise JobError(
            f"{name} holds Python objects, and not numbers; save each part of a Dict or a Tuple as an array of its "
            f"own, named {name}.KEY"
        ) from None


def _limit(size: int) -> None:
    if size > MAX_BYTES:
        raise JobError(f"it holds more than {MAX_BYTES >> 30} GiB")


def _from_minari(source: str, path: Path, architecture: Architecture, needs_masks: bool) -> list[Trajectory]:
    minari = import_extra("minari", "a Minari data set", "minari")
    trajectories, size = list[Trajectory](), 0
    try:
        folder = path / "data" if (path / "data").is_dir() else path
        for episode in minari.MinariDataset(folder) if path.is_dir() else minari.load_dataset(source):
            steps = {"rewards": episode.rewards, "terminated": episode.terminations, "truncated": episode.truncations}
            steps |= _flattened("actions", episode.actions)
            seen = _flattened("observations", episode.observations)
            seen |= _flattened(MASK, episode.infos[MASK]) if MASK in (episode.infos or {}) else {}
            _limit(size := size + sum(array.nbytes for array in (steps | seen).values()))
            try:
                trajectories += _Steps(steps | seen, architecture, needs_masks, has_last=True).trajectories()
            except JobError as error:
                raise JobError(f"in episode {episode.id}, {error}") from None
    except (OSError, ValueError, ImportError) as error:
        hint = f"; get it with: minari download {source}" if isinstance(error, FileNotFoundError) else ""
        raise JobError(
            f"Minari has no such data set here{hint}" if hint and not path.is_dir() else str(error)
        ) from None
    return trajectories


def _flattened(name: str, value: Any) -> Fields:
    if not isinstance(value, dict | tuple):
        return {name: np.asarray(value)}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {inner: array for key, part in parts for inner, array in _flattened(f"{name}.{key}", part).items()}


def _refuse_rows(name: str, values: np.ndarray, wrong: np.ndarray, reason: str) -> None:
    if wrong.any():
        row, *place = np.unravel_index(wrong.argmax(), wrong.shape)
        where = f" at {list(map(int, place))}" * (values[0].size > 1)
        raise JobError(f"row {row} of {name} holds {values[row, *place]:g}{where}, which is {reason}")


class _Steps:
    """Fields with a row for each step. With `has_last`, they are one episode, and its last observation follows."""

    def __init__(self, fields: Fields, architecture: Architecture, needs_masks: bool, has_last: bool = False) -> None:
        self._fields, self._has_last = fields, has_last
        self._count = len(np.atleast_1d(fields.get("rewards", ())))
        self.rewards = self._field("rewards", ()).astype(float)
        self.terminated, self.truncated = map(self._flags, ("terminated", "truncated"))
        codec, actions = architecture.observation_codec(), ActionCodec(architecture.action_space)
        self.actions = actions.encode({leaf.path: self._leaf("actions", leaf) for leaf in actions.leaves})
        self.features = codec.encode({leaf.name: self._leaf("observations", leaf, has_last) for leaf in codec.leaves})
        if architecture.mask_source:
            self.features[MASK] = self._legal(architecture, actions, needs_masks)

    def _field(self, name: str, shape: tuple[int, ...], extra_rows: int = 0) -> np.ndarray:
        if name not in self._fields:
            raise JobError(f"it has no array called {name}, only: {', '.join(self._fields) or 'none'}")
        values, rows = self._fields[name], self._count + extra_rows
        if values.dtype.kind not in "fiub":
            raise JobError(f"{name} should hold numbers, but holds {values.dtype}")
        if len(np.atleast_1d(values)) != rows:
            raise JobError(f"{name} has {len(np.atleast_1d(values)):,} rows, and rewards has {self._count:,}")
        if [side for side in values.shape[1:] if side != 1] != [side for side in shape if side != 1]:
            raise JobError(f"each row of {name} has the shape {values.shape[1:]}, and should have {shape}")
        values = values.reshape(rows, *shape)
        if values.dtype.kind == "f":
            _refuse_rows(name, values, ~(np.abs(values) <= np.finfo(np.float32).max), "not a finite float32")
        return values

    def _flags(self, name: str) -> np.ndarray:
        values = self._field(name, ())
        _refuse_rows(name, values, (values != 0) & (values != 1), "neither true nor false")
        return values.astype(bool)

    def _leaf(self, root: str, leaf: Leaf, extra_rows: int = 0) -> np.ndarray:
        name, space = ".".join([root, *map(str, leaf.path)]), leaf.space
        values = self._field(name, leaf.shape, extra_rows)
        if isinstance(space, spaces.Box):
            low, high = space.low.astype(float), space.high.astype(float)
        else:
            low, counts = (part.reshape(leaf.shape) for part in leaf.choices())
            high = low + counts - 1
        if leaf.space.dtype.kind == "f":
            low, high = low - ROUNDING * np.abs(low), high + ROUNDING * np.abs(high)
        elif values.dtype.kind == "f":
            _refuse_rows(name, values, values != np.floor(values), f"no whole number, as {space} needs")
        _refuse_rows(name, values, (values < low) | (values > high), f"outside {space}")
        return values

    def _legal(self, architecture: Architecture, actions: ActionCodec, needed: bool) -> np.ndarray:
        rows = self._count + self._has_last
        if architecture.mask_source == "observation":
            leaves = [leaf for leaf in leaves_of(architecture.observation_space, "observation") if leaf.path[0] == MASK]
            flags = np.hstack([self._leaf("observations", leaf, self._has_last).reshape(rows, -1) for leaf in leaves])
        elif needed or MASK in self._fields:
            flags = self._field(MASK, (actions.mask_size,), self._has_last)
        else:
            flags = np.ones((rows, actions.mask_size))
        legal, choices = actions.legal(flags, acting=False), self.actions[:, : actions.groups].astype(int)
        allowed = np.take_along_axis(legal[: self._count], choices[..., None], 2).all((1, 2))
        if not allowed.all():
            raise JobError(f"row {allowed.argmin()} of actions holds an action that its action_mask forbids")
        return legal

    def trajectories(self) -> list[Trajectory]:
        """Without `has_last`, an episode that is cut short loses its last step, whose outcome nobody has logged."""
        ends = self.terminated | self.truncated
        ends[-1:] = True
        found, first = [], 0
        for last in np.flatnonzero(ends).tolist():
            terminated = bool(self.terminated[last])
            end = last + (terminated or self._has_last)
            if end > first:
                rows = np.minimum(np.arange(first, end + 1), last + self._has_last)
                features: Features = {name: values[rows] for name, values in self.features.items()}
                found.append(Trajectory(features, self.actions[first:end], self.rewards[first:end], terminated))
            first = last + 1
        return found
