"""Twin critics that value an action: Q(s, u, a) = V(s, u) + Σ A(s, u, aᵢ), over its numbers u and its choices aᵢ.

The sum makes the mean over all choices exact and cheap, however many combinations there are (Seyde et al., 2023).
"""

import numpy as np

from rl_cluster.envs.actions import ActionCodec
from rl_cluster.networks.architecture import Architecture
from rl_cluster.networks.dense import NormalisedTower

OUTPUT_GAIN = 0.1


def output_weights(choices: np.ndarray) -> np.ndarray:
    """What each of a critic's outputs counts in Q, for choices that are one-hot or probabilities."""
    weights = np.ones((len(choices), 1 + choices.shape[1]), np.float32)
    weights[:, 1:] = choices
    return weights


class TwinCritics:
    """Each takes the encoded observation and the action's numbers, and gives V and then each option's A."""

    def __init__(self, architecture: Architecture, encoded_width: int, actions: ActionCodec) -> None:
        inputs, outputs = encoded_width + actions.numbers, 1 + actions.exists.size
        self.towers = [NormalisedTower(architecture, inputs, outputs) for _ in range(2)]
        self.size = sum(tower.size for tower in self.towers)

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        return np.concatenate([tower.initial(rng, np.full(1, OUTPUT_GAIN)) for tower in self.towers])

    def bind(self, weights: np.ndarray) -> None:
        for tower, own in zip(self.towers, weights.reshape(2, -1), strict=True):
            tower.bind(own)

    def forward(self, encoded: np.ndarray, numbers: np.ndarray, track: bool = False) -> np.ndarray:
        """[2, rows, outputs]"""
        inputs = np.concatenate([encoded, numbers], 1) if numbers.size else encoded
        return np.array([tower.forward(inputs, {}, None, track)[0] for tower in self.towers])

    def values(self, encoded: np.ndarray, numbers: np.ndarray, choices: np.ndarray) -> np.ndarray:
        """[2, rows]"""
        return np.vecdot(self.forward(encoded, numbers), output_weights(choices))

    def backward(
        self, output_gradients: np.ndarray, weight_gradient: np.ndarray | None, inputs: slice | None
    ) -> np.ndarray | None:
        """As a tower's. The gradients at the inputs are summed over both."""
        parts = [None, None] if weight_gradient is None else weight_gradient.reshape(2, -1)
        first, second = (
            tower.backward(gradients, part, inputs)
            for tower, gradients, part in zip(self.towers, output_gradients, parts, strict=True)
        )
        return first + second if inputs else None
