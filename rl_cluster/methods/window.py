"""The last few batches of experience, with each environment's rollouts linked up in their order."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from rl_cluster.maths.moments import merged
from rl_cluster.rollout import Rollout


class Segment(NamedTuple):
    """A rollout that goes on from the one before it in the same stream."""

    rollout: Rollout
    stream: int
    place: int
    paired: bool  # Whether each two of its environments have the same seed.


class Window:
    def __init__(self) -> None:
        self._batches: list[list[Segment]] = []

    def after(self, batch: list[Segment], size: int, whole_episodes: bool = False) -> Rollout:
        """Adds a batch, and returns the last `size` of them side by side, with the moments of the new one alone."""
        moments = reduce(merged, (segment.rollout.moments for segment in batch))
        batch = [segment._replace(rollout=replace(segment.rollout, moments={})) for segment in batch]
        self._batches = [*self._batches, batch][-size:]
        segments = [segment for batch in self._batches for segment in batch]
        if not whole_episodes:  # Padding suits only those, and a callback may have changed the length of a rollout.
            segments = [segment for segment in segments if len(segment.rollout.real) == len(batch[-1].rollout.real)]
        rollout = Rollout.join([segment.rollout for segment in segments])
        successors, twins = np.full((2, rollout.real.shape[1]), -1)
        earlier: dict[tuple[int, int], np.ndarray] = {}
        start = 0
        for segment in segments:
            width = segment.rollout.real.shape[1]
            columns, start = np.arange(start, start + width), start + width
            if (before := earlier.get((segment.stream, segment.place - 1))) is not None:
                successors[before] = columns
            earlier[segment.stream, segment.place] = columns
            if segment.paired:
                pairs = width - width % 2
                twins[columns[:pairs]] = columns[np.arange(pairs) ^ 1]
        return replace(rollout, moments=moments, successors=successors, twins=twins if twins.max() >= 0 else None)
