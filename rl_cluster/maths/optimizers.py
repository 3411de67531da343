"""SGD, RMSProp, Adam and Muon on one flat array. (Importing torch.optim would cost every server 2 s.)"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from rl_cluster.errors import NonFinite

MOMENTUM = 0.9
ADAM_DECAY = 0.999
RMSPROP_DECAY = 0.99
EPSILON = 1e-8
# Muon's Newton–Schulz polynomial (Jordan et al., 2024), and how often it is applied.
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 4
# Muon's steps are scaled to this root mean square, which is Adam's usual one, so that one step size suits both.
MUON_STEP = 0.2


class MatrixPlace(NamedTuple):
    start: int
    rows: int
    columns: int

    def view(self, flat: np.ndarray) -> np.ndarray:
        return flat[self.start : self.start + self.rows * self.columns].reshape(self.rows, self.columns)


def orthogonalised(matrix: np.ndarray) -> np.ndarray:
    """The same singular vectors, with all but the tiniest singular values brought near 1."""
    if len(matrix) > len(matrix.T):
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ
    result = matrix / (np.linalg.norm(matrix) + EPSILON)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = result @ result.T
        result = linear * result + (cubic * gram + quintic * (gram @ gram)) @ result
    return result


class Optimizer:
    """Muon orthogonalises the momentum of the `matrices`, and is Adam for all other weights."""

    def __init__(self, kind: str, size: int, matrices: Sequence[MatrixPlace] = ()) -> None:
        self.kind, self.matrices = kind, [matrix for matrix in matrices if matrix.start < size]
        self.state: dict[str, np.ndarray] = {
            "steps": np.zeros(1, np.int64),
            "mean": np.zeros(size if kind in ("adam", "muon") else 0, np.float32),
            "square": np.zeros(0 if kind == "sgd" else size, np.float32),
        }

    def kept_in(self, state: dict[str, np.ndarray], name: str) -> Self:
        """Goes on from what `state` has under this name, and keeps that up to date."""
        self.state = {key: state.setdefault(f"{name}.{key}", fresh) for key, fresh in self.state.items()}
        return self

    def step(self, gradient: np.ndarray, max_norm: float = 0, momentum: float = MOMENTUM) -> np.ndarray:
        """What to subtract at a step size of 1. A `max_norm` of 0 clips nothing; `momentum` is Adam's β₁."""
        norm = float(np.sqrt(gradient @ gradient))
        if not np.isfinite(norm):
            raise NonFinite("the gradient is not finite")
        gradient = gradient * (max_norm / norm if 0 < max_norm < norm else 1.0)
        self.state["steps"] += 1
        if self.kind == "sgd":
            return gradient
        mean, square, steps = self.state["mean"], self.state["square"], int(self.state["steps"][0])
        first, second = (0, RMSPROP_DECAY) if self.kind == "rmsprop" else (momentum, ADAM_DECAY)
        # In place throughout: for a large network, new arrays cost as much as the arithmetic.
        work = np.square(gradient)
        work -= square
        work *= 1 - second
        square += work
        np.sqrt(square, out=work)
        if self.kind == "rmsprop":
            work += EPSILON
            return np.divide(gradient, work, out=work)
        gradient -= mean
        gradient *= 1 - first
        mean += gradient
        correction = (1 - second**steps) ** 0.5
        work += EPSILON * correction
        np.divide(mean, work, out=work)
        work *= correction / (1 - first**steps)
        for matrix in self.matrices:
            scale = MUON_STEP * max(matrix.rows, matrix.columns) ** 0.5
            np.multiply(orthogonalised(matrix.view(mean)), scale, out=matrix.view(work))
        return work
