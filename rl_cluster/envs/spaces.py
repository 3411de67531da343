"""Nested Gymnasium spaces as flat lists of leaves, and as JSON."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import length_hint
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_cluster.errors import JobError
from rl_cluster.secrecy import excerpt

MAX_DEPTH = 16
MAX_LEAVES = 1024
LEAF_TYPES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
Path = tuple[Any, ...]


def path_name(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


@dataclass(frozen=True)
class Leaf:
    path: Path
    name: str
    space: Any
    shape: tuple[int, ...]
    size: int

    def pick(self, value: Any) -> np.ndarray:
        """This leaf's part of a nested value."""
        try:
            for key in self.path:
                value = value[key]
            return np.asarray(value)
        except (LookupError, TypeError, ValueError):
            raise JobError(f"{self.name} is missing, or is not an array of shape {self.shape}") from None

    def take(self, value: Any, *rows: int) -> np.ndarray:
        """As `pick`, but it must be numbers of the right shape, or so many `rows` of them."""
        part = self.pick(value)
        if part.shape != rows + self.shape:
            raise JobError(f"{self.name} has shape {part.shape}, but its space says {rows + self.shape}")
        if part.dtype.kind not in "fiub":
            raise JobError(f"{self.name} should hold numbers, but is {excerpt(part.tolist())}")
        return part

    def choices(self) -> tuple[np.ndarray, np.ndarray]:
        """For each element of an integer leaf, its lowest value and how many values it has."""
        if isinstance(self.space, spaces.Discrete):
            first, count = self.space.start, self.space.n
        elif isinstance(self.space, spaces.MultiDiscrete):
            first, count = self.space.start, self.space.nvec
        elif isinstance(self.space, spaces.MultiBinary):
            first, count = np.zeros(self.shape), np.full(self.shape, 2)
        else:
            first, count = self.space.low, self.space.high.astype(float) - self.space.low + 1
        return np.ravel(first).astype(np.int64), np.ravel(count).astype(np.int64)


def _children(space: Any, own_order: bool = False) -> list[tuple[Any, Any]] | None:
    if isinstance(space, spaces.Dict):
        # Sorted, so that the order in which the user wrote the keys does not matter to a network.
        return list(space.items()) if own_order else sorted(space.items(), key=lambda item: str(item[0]))
    return list(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def leaves_of(space: Any, root: str) -> list[Leaf]:
    def walk(space: Any, path: Path) -> Iterator[Leaf]:
        if len(path) > MAX_DEPTH:
            raise JobError(f"{path_name(root, path)} nests deeper than {MAX_DEPTH} levels")
        if (children := _children(space)) is not None:
            for key, child in children:
                if not isinstance(key, str | int):
                    raise JobError(f"{path_name(root, path)} has the key {key!r}; keys should be text or integers")
                yield from walk(child, (*path, key))
        elif isinstance(space, LEAF_TYPES):
            shape = tuple(map(int, space.shape or ()))
            yield Leaf(path, path_name(root, path), space, shape, int(np.prod(shape)))
        else:
            raise JobError(
                f"{path_name(root, path)} is a {type(space).__name__}, which is not supported. Use Box, Discrete, "
                "MultiDiscrete, MultiBinary, Tuple or Dict from gymnasium.spaces; a wrapper such as "
                "gymnasium.wrappers:FilterObservation can drop a key"
            )

    leaves = list(walk(space, ()))
    if not any(leaf.size for leaf in leaves):
        raise JobError(f"the {root} space is empty")
    if len(leaves) > MAX_LEAVES:
        raise JobError(f"the {root} space has {len(leaves)} parts; the limit is {MAX_LEAVES}")
    return leaves


def assemble(space: Any, value_at: Callable[[Path], Any], path: Path = ()) -> Any:
    """A value with the nesting of `space`, and its keys in the order that `space.sample()` gives them."""
    if (children := _children(space, own_order=True)) is None:
        return value_at(path)
    parts = {key: assemble(child, value_at, (*path, key)) for key, child in children}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def check_tuples(space: Any, value: Any, path: Path = ()) -> None:
    """Refuses what `Leaf.pick` would misread: a tuple with extra parts, or an array in place of a tuple."""
    if isinstance(space, spaces.Tuple) and (getattr(value, "ndim", 1) != 1 or length_hint(value) != len(space)):
        raise JobError(
            f"{path_name('observation', path)} should be a tuple of {len(space)} parts, not {excerpt(value)}"
        )
    for key, child in _children(space) or ():
        if not isinstance(child, LEAF_TYPES):
            with contextlib.suppress(LookupError, TypeError):  # `pick` names what is missing.
                check_tuples(child, value[key], (*path, key))


def describe(space: Any, own_order: bool = False) -> dict[str, Any]:
    if (children := _children(space, own_order)) is not None:
        kind = "Dict" if isinstance(space, spaces.Dict) else "Tuple"
        return {"type": kind, "parts": [[key, describe(child, own_order)] for key, child in children]}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.array(space.shape).squeeze().tolist()}
    if isinstance(space, spaces.MultiDiscrete):
        counts = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **counts, "dtype": str(space.dtype)}
    # Bounds are text because JSON has no infinity. A bound that is the same everywhere is stored once.
    bounds = {
        name: [str(x) for x in (bound.flat[:1] if len(np.unique(bound)) == 1 else bound.ravel()).tolist()]
        for name, bound in (("low", space.low * 1), ("high", space.high * 1))
    }
    return {"type": "Box", "shape": list(map(int, space.shape)), "dtype": str(space.dtype), **bounds}


def rebuild(description: dict[str, Any]) -> Any:
    fields = dict(description)
    kind = fields.pop("type")
    if kind in ("Dict", "Tuple"):
        parts = {key: rebuild(child) for key, child in fields["parts"]}
        return spaces.Dict(list(parts.items())) if kind == "Dict" else spaces.Tuple(parts.values())
    if kind == "Box":
        number = float if np.dtype(fields["dtype"]).kind == "f" else int
        for name in ("low", "high"):
            fields[name] = np.resize(np.array([number(x) for x in fields[name]], fields["dtype"]), fields["shape"])
    return {leaf_type.__name__: leaf_type for leaf_type in LEAF_TYPES}[kind](**fields)
