"""Twins: each two single environments of a batch, which get the same seeds so that they meet the same luck."""

from typing import Any

import numpy as np

from rl_cluster.envs.env_batch import EnvBatch
from rl_cluster.envs.observations import MASK

PROBE_STEPS, CHEAP_PROBE_STEPS = 3, 200  # Luck may come late in an episode, or seldom.


def keep_in_pairs(batch: EnvBatch, seeds: list[int], cheap_steps: bool) -> None:
    """Has every later episode seeded, if twins need that. The batch has to be reset afterwards.

    They do where a simulator makes a new generator at each reset. No other gets more seeds, as some take a seed to mean
    that their list of scenarios starts again.
    """
    batch.watch.in_environment = True
    steps = CHEAP_PROBE_STEPS if cheap_steps else PROBE_STEPS
    if _first_twins_agree(batch, seeds, steps) and not _first_twins_agree(batch, [None] * batch.size, steps):
        batch.seed_sources = [np.random.default_rng(seed) for seed in seeds]


def _first_twins_agree(batch: EnvBatch, seeds: list[Any], steps: int) -> bool:
    """In the first steps of new episodes, under the same actions."""
    features, active, actions = batch.reset(seeds), np.arange(batch.size) < 2, batch.actions
    for _ in range(steps):
        rows = np.zeros((batch.size, actions.groups + actions.numbers))
        if MASK in features:
            rows[:, : actions.groups] = features[MASK].argmax(-1)
        step = batch.step(rows, active)
        features = step.features
        if step.infos:  # The features are those of the next episodes, which had no seed.
            return bool(step.rewards[0] == step.rewards[1])
        if not all(np.array_equal(values[0], values[1]) for values in (step.rewards, *features.values())):
            return False
    return True
