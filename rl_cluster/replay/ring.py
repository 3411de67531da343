"""An array that keeps its newest rows. Rows never change, so only the new ones ever have to be saved."""

from typing import Any, NamedTuple

import numpy as np


class Rows(NamedTuple):
    """Consecutive rows of a ring."""

    first: int
    values: np.ndarray
    oldest: int = 0  # The first row that the ring still held when these were taken.

    @property
    def end(self) -> int:
        return self.first + len(self.values)


NewRows = dict[str, Rows]  # By the ring's name.


class Ring:
    """Rows are numbered from the first that was ever added, and those from `start` up to `end` are held."""

    def __init__(self, capacity: int, shape: tuple[int, ...], dtype: Any) -> None:
        self.capacity, self.start, self.end = capacity, 0, 0
        self._values = np.zeros((capacity, *shape), dtype)  # The system commits memory only as it is written.

    def __getitem__(self, numbers: Any) -> np.ndarray:
        return self._values.take(numbers % self.capacity, 0)

    def append(self, values: np.ndarray) -> None:
        self.end += len(values)
        self.start = max(self.start, self.end - self.capacity)
        values = values[-self.capacity :]
        self._values[np.arange(self.end - len(values), self.end) % self.capacity] = values

    def since(self, number: int) -> Rows:
        first = min(max(number, self.start), self.end)
        return Rows(first, self[np.arange(first, self.end)], self.start)

    def restore(self, rows: Rows) -> None:
        """Rows that do not follow on from those held take their place."""
        if rows.first != self.end:
            self.start = self.end = rows.first
        self.append(rows.values)


def joined(parts: list[NewRows]) -> NewRows:
    """As a ring would hold them after restoring each in turn, were it large enough."""
    result = {}
    for name, last in parts[-1].items():
        first, arrays = last.first, [last.values]
        for part in reversed(parts[:-1]):
            if part[name].end != first:
                break
            first, arrays = part[name].first, [part[name].values, *arrays]
        result[name] = Rows(first, np.concatenate(arrays) if len(arrays) > 1 else arrays[0], last.oldest)
    return result
