"""SGD, RMSProp and Adam on one flat array. (Importing torch.optim would cost every server 2 s.)"""

import numpy as np

from rl_cluster.errors import NonFinite

ADAM_DECAY = 0.999
RMSPROP_DECAY = 0.99
EPSILON = 1e-8


class Optimizer:
    def __init__(self, kind: str, size: int) -> None:
        self.kind = kind
        self.state: dict[str, np.ndarray] = {
            "steps": np.zeros(1, np.int64),
            "mean": np.zeros(size if kind == "adam" else 0, np.float32),
            "square": np.zeros(0 if kind == "sgd" else size, np.float32),
        }

    def step(self, gradient: np.ndarray, max_norm: float = 0, momentum: float = 0.9) -> np.ndarray:
        """What to subtract at a step size of 1. A `max_norm` of 0 clips nothing; `momentum` is Adam's β₁."""
        norm = float(np.sqrt(gradient @ gradient))
        if not np.isfinite(norm):
            raise NonFinite("the gradient is not finite")
        gradient = gradient * (max_norm / norm if 0 < max_norm < norm else 1.0)
        self.state["steps"] += 1
        if self.kind == "sgd":
            return gradient
        mean, square, steps = self.state["mean"], self.state["square"], int(self.state["steps"][0])
        first, second = (momentum, ADAM_DECAY) if self.kind == "adam" else (0, RMSPROP_DECAY)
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
        return work
