"""Dense layers. For small ones NumPy is about three times as fast as torch, and starts 1 s sooner."""

from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from rl_cluster.envs.observations import Features
from rl_cluster.maths.optimizers import MatrixPlace
from rl_cluster.networks.architecture import Architecture

# NumPy takes a maximum with an array about four times as fast as with a number.
_zeros = lru_cache(16)(lambda shape: np.zeros(shape, np.float32))
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": lambda x: np.tanh(x, out=x),
    "relu": lambda x: np.maximum(x, _zeros(x.shape), out=x),
}
# Each activation's derivative, from its output.
DERIVATIVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {"tanh": lambda y: 1 - y * y, "relu": lambda y: y > 0}
# Keeps the rows of a normalised layer finite, and lets those that are nearly 0 stay small.
NORM_EPSILON = 1e-2


def normalised_relu(values: Any) -> Any:
    """ReLU after scaling each row to a root mean square of 1, for NumPy arrays and torch tensors alike."""
    return (values * ((values * values).mean(-1)[:, None] + NORM_EPSILON) ** -0.5).clip(min=0)


class Memory(NamedTuple):
    """The hidden state of a recurrent network, whose rows are `len(starts)` steps of `len(state)` environments."""

    state: np.ndarray  # [environments, size], before the first step
    starts: np.ndarray | None = None  # [steps, environments]: a new episode begins here. None: one step.


class DenseShape:
    """Where each layer's matrix and bias lie in a flat array."""

    def __init__(self, widths: list[int], bias: bool) -> None:
        self.pairs, self.bias = list(pairwise(widths)), bias
        self.size = sum((inputs + bias) * outputs for inputs, outputs in self.pairs)

    def views(self, flat: Any) -> list[tuple[Any, Any]]:
        layers, start = [], 0
        for inputs, outputs in self.pairs:
            middle = start + inputs * outputs
            end = middle + outputs * self.bias
            layers.append((flat[start:middle].reshape(inputs, outputs), flat[middle:end] if self.bias else None))
            start = end
        return layers

    def matrices(self, start: int) -> list[MatrixPlace]:
        """Each layer's, if these layers' weights begin at `start`."""
        starts = accumulate(((inputs + self.bias) * outputs for inputs, outputs in self.pairs), initial=start)
        return [MatrixPlace(begin, *pair) for begin, pair in zip(starts, self.pairs, strict=False)]

    def initial(self, rng: np.random.Generator, output_gains: np.ndarray) -> np.ndarray:
        """Orthogonal initialisation with zero biases. A table, which is one layer without a bias, starts at zero."""
        flat = np.zeros(self.size, np.float32)
        matrices = [matrix for matrix, _ in self.views(flat)] if self.bias or len(self.pairs) > 1 else []
        for matrix in matrices:
            basis = np.linalg.qr(rng.standard_normal(sorted(matrix.shape, reverse=True), np.float32))[0]
            basis *= rng.choice([-1, 1], basis.shape[1])
            matrix[:] = basis if basis.shape == matrix.shape else basis.T
            matrix *= output_gains if matrix is matrices[-1] else 2**0.5
        return flat


def run_dense(layers: list[tuple[Any, Any]], inputs: Any, activation: Callable[[Any], Any]) -> list[Any]:
    """The inputs and each layer's outputs, for NumPy arrays and torch tensors alike."""
    values = [inputs]
    for depth, (matrix, bias) in enumerate(layers, 1):
        outputs = values[-1] @ matrix
        if bias is not None:
            outputs += bias
        values.append(outputs if depth == len(layers) else activation(outputs))
    return values


class DenseTower:
    """An MLP in NumPy, with backpropagation written out. `TorchTower` has the same methods."""

    state_size = trunk_size = 0

    def __init__(self, architecture: Architecture, inputs: int, outputs: int) -> None:
        self.shape = DenseShape([inputs, *architecture.hidden, outputs], architecture.bias)
        self.size = self.shape.size
        self.activation, self.derivative = ACTIVATIONS[architecture.activation], DERIVATIVES[architecture.activation]

    def initial(self, rng: np.random.Generator, output_gains: np.ndarray) -> np.ndarray:
        return self.shape.initial(rng, output_gains)

    def frozen(self) -> np.ndarray:
        return np.zeros(self.size, bool)

    def bind(self, weights: np.ndarray) -> None:
        self.layers = self.shape.views(weights)

    def refresh(self) -> None:
        """The layers are views of the weights, so they are never out of date."""

    def encode(self, vector: np.ndarray, raw: Features, track: bool) -> np.ndarray:
        """What the dense layers take in."""
        return vector

    def forward(self, vector: np.ndarray, raw: Features, memory: Memory | None, track: bool) -> tuple[np.ndarray, None]:
        """`vector` is normalised already; images are taken from `raw`."""
        values = run_dense(self.layers, vector, self.activation)
        if track:
            self.tracked = values
        return values[-1], None

    def backward(
        self, output_gradients: np.ndarray, weight_gradient: np.ndarray | None, inputs: slice | None = None
    ) -> Any:
        """Backpropagates the loss's gradient at the last tracked outputs, and fills in `weight_gradient`, if given.

        Returns the gradients at those `inputs`, if any are wanted.
        """
        ones = np.ones(len(output_gradients), np.float32)
        views = [] if weight_gradient is None else self.shape.views(weight_gradient)
        for depth in reversed(range(len(self.layers))):
            if views:
                matrix, bias = views[depth]
                np.matmul(self.tracked[depth].T, output_gradients, out=matrix)
                if bias is not None:
                    np.matmul(ones, output_gradients, out=bias)
            if depth:
                output_gradients = np.dot(output_gradients, self.layers[depth][0].T)
                self._through_activation(output_gradients, depth)
        return output_gradients @ self.layers[0][0][inputs].T if inputs else None

    def _through_activation(self, gradients: np.ndarray, depth: int) -> None:
        gradients *= self.derivative(self.tracked[depth])

    def tangent(self, direction: np.ndarray) -> np.ndarray:
        """The Jacobian-vector product: how the last tracked outputs change as the weights move along `direction`."""
        change: Any = None
        for depth, (matrix, bias) in enumerate(self.shape.views(direction)):
            carried = (change * self.derivative(self.tracked[depth])) @ self.layers[depth][0] if depth else 0
            change = self.tracked[depth] @ matrix + carried + (0 if bias is None else bias)
        return change


class NormalisedTower(DenseTower):
    """A critic whose activation is `normalised_relu`. It keeps learning while its targets move."""

    def forward(self, vector: np.ndarray, raw: Features, memory: Memory | None, track: bool) -> tuple[np.ndarray, None]:
        normalised: list[tuple[np.ndarray, np.ndarray]] = []

        def activation(values: np.ndarray) -> np.ndarray:
            scales = 1 / np.sqrt(_row_means(values, values) + NORM_EPSILON)
            values *= scales
            normalised.append((values, scales))
            return np.maximum(values, _zeros(values.shape))

        values = run_dense(self.layers, vector, activation)
        if track:
            self.tracked, self._normalised = values, normalised
        return values[-1], None

    def _through_activation(self, gradients: np.ndarray, depth: int) -> None:
        values, scales = self._normalised[depth - 1]
        gradients *= values > 0
        gradients -= values * _row_means(gradients, values)
        gradients *= scales


def _row_means(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of the product, as a column."""
    return np.vecdot(first, second)[:, None] / first.shape[1]
