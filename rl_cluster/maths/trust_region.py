"""The two numerical pieces of natural-gradient methods."""

from collections.abc import Callable

import numpy as np


def conjugate_gradient(product: Callable[[np.ndarray], np.ndarray], target: np.ndarray, iterations: int) -> np.ndarray:
    """Solves Ax = target for a symmetric positive A that is known only by `product(v)` = Av."""
    solution, residual, direction = np.zeros_like(target), target.copy(), target.copy()
    error = first_error = float(residual @ residual)
    for _ in range(iterations):
        if error <= 1e-10 * first_error:
            break
        image = product(direction)
        curvature = float(direction @ image)
        if curvature <= 0:
            break
        solution += error / curvature * direction
        residual -= error / curvature * image
        error, previous = float(residual @ residual), error
        direction = residual + error / previous * direction
    return solution


def backtrack(accept: Callable[[float], bool], shrink: float = 0.8, tries: int = 10) -> float:
    """The largest of 1, shrink, shrink², … that `accept` takes, or 0 if it takes none."""
    return next((shrink**k for k in range(tries) if accept(shrink**k)), 0.0)
