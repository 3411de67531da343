"""Behaviour cloning: a first policy that acts as the demonstrations do, and a critic that knows their returns."""

import numpy as np

from rl_cluster.envs.observations import Features
from rl_cluster.maths.optimizers import Optimizer
from rl_cluster.networks.network import Network

MINIBATCH_SIZE, LEARNING_RATE = 128, 3e-3
TABLE_LEARNING_RATE = 3e-2  # A table has one weight for each logit, which must move by itself.
EPOCHS, FEWEST_UPDATES, MOST_UPDATES = 40, 500, 4000
# Without this, a deterministic rule's choices would become so sure that training could never try another.
ENTROPY_WEIGHT = 0.3


def clone(
    network: Network, features: Features, actions: np.ndarray, returns: np.ndarray, rng: np.random.Generator
) -> None:
    """Changes the network's weights. The noise of continuous actions stays as it is, to explore with."""
    updates = int(np.clip(EPOCHS * len(actions) // MINIBATCH_SIZE, FEWEST_UPDATES, MOST_UPDATES))
    rate = LEARNING_RATE if network.architecture.bias else TABLE_LEARNING_RATE
    optimizer, moves = Optimizer("adam", network.size), ~network.frozen()
    moves[network.log_stds] = False
    share = np.full(MINIBATCH_SIZE, 1 / MINIBATCH_SIZE, np.float32)
    for update in range(updates):
        rows = rng.integers(len(actions), size=MINIBATCH_SIZE)
        outputs = network.forward({name: values[rows] for name, values in features.items()}, track=True)
        by_policy = outputs.policy.gradients(actions[rows], -share, -ENTROPY_WEIGHT * share)
        by_values = None if outputs.values is None else share * (outputs.values - returns[rows])
        step = optimizer.step(network.backward(by_policy, by_values) * moves)
        network.move(-rate * (1 - update / updates) * step)
