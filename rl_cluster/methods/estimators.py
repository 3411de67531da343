"""From rewards to returns, on the scale that is learned from. Arrays are [steps, environments]."""

import contextlib
from collections.abc import Iterator

import numpy as np

from rl_cluster.maths.moments import Statistics, merged
from rl_cluster.methods.minibatches import Batch
from rl_cluster.networks.dense import Memory
from rl_cluster.networks.network import Network
from rl_cluster.networks.normaliser import RECENT_REWARDS, return_scale
from rl_cluster.rollout import Rollout

# Of the critic's targets, beside their mean. Below it, float32 would round their differences away.
LEAST_SPREAD = 1e-4


def statistics_for(rollout: Rollout, known: Statistics) -> Statistics:
    """Observations keep the scale that they had when the policy acted, if there was one.

    The first large reward must already be scaled by its own size, so the returns include the rollout's.
    """
    own = rollout.moments
    return own | merged(known, {name: own[name] for name in ("returns", RECENT_REWARDS) if name in own})


def scaled_rewards(rollout: Rollout, statistics: Statistics, continuing: bool = False) -> np.ndarray:
    """In a task that never ends, they have the average reward ρ taken off."""
    average = statistics[RECENT_REWARDS].mean * rollout.real if continuing else 0
    return ((rollout.rewards - average) / return_scale(statistics)).astype(np.float32)


def next_values(rollout: Rollout, values: np.ndarray, network: Network) -> np.ndarray:
    """V(sₜ₊₁): the next row's value, except at the cuts, whose observations the network values apart."""
    following = np.zeros_like(values)
    following[:-1] = values[1:]
    memory = Memory(rollout.cut_state) if rollout.state.size else None
    following[tuple(rollout.cuts)] = network.forward(rollout.cut_features, memory, actor=False).values
    return following


@contextlib.contextmanager
def standardised_values(network: Network, batch: Batch) -> Iterator[Batch]:
    """Meanwhile a normalised critic learns in units of its targets' spread, and says what it said (van Hasselt, 2016).

    Where values differ little beside their size, steps in the returns' units would drown those differences.
    """
    if not network.architecture.normalize_critic:
        yield batch
        return
    targets = batch.targets[batch.sample_weights > 0]
    mean = float(targets.mean())
    spread = max(float(targets.std()), LEAST_SPREAD * abs(mean), LEAST_SPREAD**2)
    network.rescale_values(1 / spread, -mean / spread)
    yield batch._replace(targets=(batch.targets - mean) / spread)
    network.rescale_values(spread, mean)
