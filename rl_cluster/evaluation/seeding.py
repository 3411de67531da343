"""Whether an environment follows its seed, which decides how to get a round of different episodes from it."""

import copy
import itertools
import math
import operator
import zlib
from collections.abc import Callable, Hashable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from rl_cluster.envs.env_batch import EnvBatch
from rl_cluster.envs.observations import MASK, Features
from rl_cluster.envs.task import SLOW_START_SECONDS
from rl_cluster.networks.distribution import Distribution
from rl_cluster.training.plan import Plan

# Parallel copies save only a little on each step, so they are not worth a start that takes longer than this.
QUICK_START_SECONDS = 0.03
PROBE_STEPS, SLOW_PROBE_STEPS, SHORT_PROBE_STEP_SECONDS = 50, 3, 0.005
# Neighbours in a list of recorded days are alike, so a round takes days this far apart: by the first stride that
# brings no day twice. They are primes, so a round as long as the list still has each day once.
STRIDES = (41, 37, 7, 1)
# The resets that skip days may take so long for each episode, or so long for a whole round whose score is reported.
SKIP_SECONDS, REPORTED_SKIP_SECONDS = 0.02, 4.0


class Seeding(NamedTuple):
    seeded: bool  # A seed gives the same episode again, and another seed a different one.
    copies: int  # How many may play side by side.
    restarts: bool = False  # Whether a new copy is quick to make, and goes through the same list of episodes again.
    reset_seconds: float = math.inf  # If episodes may come from a list.

    def strides(self, episodes: int, reported: bool) -> list[int]:
        seconds = (
            max(SKIP_SECONDS, REPORTED_SKIP_SECONDS / max(episodes, 20)) if reported else SKIP_SECONDS * self.restarts
        )
        return [stride for stride in STRIDES if stride == 1 or stride * self.reset_seconds < seconds]


def probe_seeding(plan: Plan, new_copy: Callable[[], EnvBatch], scenario: Any) -> Seeding:
    """Copies that do not follow their seeds might all play the same episode, so one has to play them in turn."""
    task, batch = plan.task, new_copy()
    steps = SLOW_PROBE_STEPS if task.step_seconds > SHORT_PROBE_STEP_SECONDS else PROBE_STEPS
    first = list(_trace(batch, 1, steps, scenario))

    def repeats(seed: int) -> bool:
        return all(itertools.starmap(operator.eq, itertools.zip_longest(first, _trace(batch, seed, steps, scenario))))

    replays = repeats(1)
    seeded = replays and not all(map(repeats, (2, 3, 4)))
    in_turn = Seeding(seeded, 1)
    if not replays and scenario is None:
        in_turn = Seeding(False, 1, False, min(task.reset_seconds, _reset_seconds(batch)))
    if task.start_seconds > SLOW_START_SECONDS:
        return in_turn
    # A new copy starts its list of episodes again, and shows how long a start takes once the imports are done.
    for _ in range(2):
        began = perf_counter()
        batch = new_copy()
        if (seconds := perf_counter() - began) < QUICK_START_SECONDS or seconds > 3 * QUICK_START_SECONDS:
            break
    if seconds >= QUICK_START_SECONDS or (replays and not seeded):
        return in_turn
    if seeded:
        return Seeding(True, plan.most_envs)
    return in_turn._replace(restarts=scenario is None and repeats(1))


def _reset_seconds(batch: EnvBatch) -> float:
    began = perf_counter()
    batch.begin_episodes([None], [None])
    return perf_counter() - began


def _trace(batch: EnvBatch, seed: int, steps: int, scenario: Any) -> Iterator[Hashable]:
    """The first observations and rewards of an episode, under the same random actions each time."""
    features, rng = batch.begin_episodes([seed], [copy.deepcopy(scenario)]), np.random.default_rng(0)
    yield digest(features, 0)
    outputs, log_std = np.zeros((1, batch.actions.outputs), np.float32), np.zeros(batch.actions.numbers, np.float32)
    for _ in range(steps):
        at_random = Distribution(batch.actions, outputs, log_std, features.get(MASK)).sample(rng)
        step = batch.step(at_random, np.ones(1, bool))
        features = step.features
        yield digest(features, 0), step.rewards.item()
        if step.infos:
            return


def digest(features: Features, row: int) -> int:
    return zlib.crc32(b"".join(value[row].tobytes() for value in features.values()))


def period(traces: list[Hashable]) -> int:
    """After how many episodes the same ones come round again, or all of them if they do not."""
    for length in range(1, len(traces)):
        repeats = traces[length] == traces[0] and all(map(operator.eq, traces, itertools.islice(traces, length, None)))
        # A short overlap could be chance, unless no episode had come twice before it.
        if repeats and (2 * length <= len(traces) or len(set(traces[:length])) == length):
            return length
    return len(traces)
