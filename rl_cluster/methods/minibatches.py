"""A rollout laid flat, a row a step, with what the estimator made of it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rl_cluster.envs.observations import Features
from rl_cluster.networks.dense import Memory
from rl_cluster.rollout import Rollout


class Batch(NamedTuple):
    features: Features
    memory: Memory | None
    actions: np.ndarray
    sample_weights: np.ndarray  # Each row's weight in the loss; 0 for a step that is not real.
    log_probs: np.ndarray  # Under the policy that the update starts from.
    advantages: np.ndarray
    targets: np.ndarray

    @staticmethod
    def of(rollout: Rollout, whole_episodes: bool) -> "Batch":
        rows = rollout.real.size
        # The mean over episodes of each one's sum: dividing by a count of steps that depends on
        # the actions would bias the gradient.
        count = rollout.real[0].sum() if whole_episodes else rollout.real.sum()
        features = {name: value.reshape(rows, *value.shape[2:]) for name, value in rollout.features.items()}
        sample_weights = (rollout.real.ravel() / max(count, 1)).astype(np.float32)
        unknown = np.zeros(rows, np.float32)
        actions = rollout.actions.reshape(rows, -1)
        return Batch(features, rollout.memory, actions, sample_weights, unknown, unknown, unknown)

    def epochs(self, count: int, size: int, rng: np.random.Generator) -> Iterator["Batch"]:
        for _ in range(count):
            yield from self.minibatches(size, rng)

    def minibatches(self, size: int, rng: np.random.Generator) -> Iterator["Batch"]:
        """One epoch, in parts of about `size` steps. A recurrent network gets whole sequences."""
        memory = self.memory
        parts = max(1, round(np.count_nonzero(self.sample_weights) / size))
        if memory is None or memory.starts is None:
            for rows in np.array_split(rng.permutation(self.sample_weights.nonzero()[0]), parts):
                yield self._rows(rows, None)
            return
        grid = np.arange(len(self.sample_weights)).reshape(memory.starts.shape)
        used = np.flatnonzero(self.sample_weights[grid].any(0))
        for columns in np.array_split(rng.permutation(used), min(parts, len(used))):
            yield self._rows(grid[:, columns].ravel(), Memory(memory.state[columns], memory.starts[:, columns]))

    def _rows(self, rows: np.ndarray, memory: Memory | None) -> "Batch":
        features = {name: value.take(rows, 0) for name, value in self.features.items()}
        actions, sample_weights, *rest = (value.take(rows, 0) for value in self[2:])  # type: ignore[union-attr]
        return Batch(features, memory, actions, sample_weights / sample_weights.sum(), *rest)
