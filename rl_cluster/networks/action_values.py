"""Twin critics that value an action: Q(s, u, a) = V(s, u) + Σ A(s, u, aᵢ), over its numbers u and its choices aᵢ.

The sum makes the mean over all choices exact and cheap, however many combinations there are (Seyde et al., 2023).
"""

from dataclasses import replace
from typing import Any

import numpy as np

from rl_cluster.envs.actions import ActionCodec
from rl_cluster.envs.observations import Features
from rl_cluster.networks.architecture import Architecture
from rl_cluster.networks.dense import NORM_EPSILON, DenseTower, Memory, run_dense

OUTPUT_GAIN = 0.1


def output_weights(choices: np.ndarray) -> np.ndarray:
    """What each of a critic's outputs counts in Q, for choices that are one-hot or probabilities."""
    weights = np.ones((len(choices), 1 + choices.shape[1]), np.float32)
    weights[:, 1:] = choices
    return weights


class ScaleFreeTower(DenseTower):
    """ReLU layers without biases, of which the last is scaled to a root mean square of 1 before the outputs read it.

    Such layers pass a row's scale on, so this does what normalising each of them would, for a fraction of the work.
    """

    def __init__(self, architecture: Architecture, inputs: int, outputs: int) -> None:
        super().__init__(replace(architecture, bias=False), inputs, outputs)

    def forward(self, vector: np.ndarray, raw: Features, memory: Memory | None, track: bool) -> tuple[np.ndarray, None]:
        *values, outputs = run_dense(self.layers, vector, self.activation)
        scales = (np.vecdot(values[-1], values[-1])[:, None] / values[-1].shape[1] + NORM_EPSILON) ** -0.5
        outputs *= scales
        if track:
            self.tracked, self._scales, self._outputs = values, scales, outputs
        return outputs, None

    def backward(
        self, output_gradients: np.ndarray, weight_gradient: np.ndarray | None, inputs: slice | None = None
    ) -> Any:
        scaled = output_gradients * self._scales
        self._through_scales = np.vecdot(scaled, self._outputs)[:, None] * self._scales / self.tracked[-1].shape[1]
        return super().backward(scaled, weight_gradient, inputs)

    def _through_activation(self, gradients: np.ndarray, depth: int) -> None:
        super()._through_activation(gradients, depth)
        if depth == len(self.layers) - 1:
            gradients -= self._through_scales * self.tracked[depth]


class TwinCritics:
    """Each takes the encoded observation, the action's numbers and a 1, and gives V and then each option's A."""

    def __init__(self, architecture: Architecture, encoded_width: int, actions: ActionCodec) -> None:
        inputs, outputs = encoded_width + actions.numbers + 1, 1 + actions.exists.size
        self.towers = [ScaleFreeTower(architecture, inputs, outputs) for _ in range(2)]
        self.size = sum(tower.size for tower in self.towers)

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        return np.concatenate([tower.initial(rng, np.full(1, OUTPUT_GAIN)) for tower in self.towers])

    def bind(self, weights: np.ndarray) -> None:
        for tower, own in zip(self.towers, weights.reshape(2, -1), strict=True):
            tower.bind(own)

    def forward(self, encoded: np.ndarray, numbers: np.ndarray, track: bool = False) -> np.ndarray:
        """[2, rows, outputs]"""
        inputs = np.concatenate([encoded, numbers, np.ones((len(encoded), 1), np.float32)], 1)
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
