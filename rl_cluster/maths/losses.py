"""Losses for each sample, each with its derivative."""

import numpy as np


def surrogate(log_ratio: np.ndarray, advantages: np.ndarray, clip: float) -> tuple[np.ndarray, np.ndarray]:
    """−min(ρA, clip(ρ, 1 ± ε)A) with ρ = π/π_old, and its derivative by log π. A `clip` of 0 clips nothing.

    At ρ = 1 the derivative is −A: the plain policy gradient.
    """
    ratio = np.exp(np.minimum(log_ratio, 20))
    gain = ratio * advantages
    if not clip:
        return -gain, -gain
    bounded = np.minimum(gain, advantages + clip * np.abs(advantages))
    return -bounded, -gain * (gain == bounded)


def squared_error(values: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(V − G)², and its derivative by V."""
    error = values - targets
    return error * error, 2 * error
