"""Returns and baselines. Arrays are [steps, environments]."""

import numpy as np


def lambda_returns(
    rewards: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    gamma: float,
    lam: float,
) -> np.ndarray:
    """Gₜ = rₜ + γ((1 − λ)V(sₜ₊₁) + λGₜ₊₁); Gₜ − V(sₜ) is the generalised advantage.

    After a termination the future is worth nothing. After a time limit, and at the end of the
    rollout, it is worth V(sₜ₊₁) alone.
    """
    discount = np.where(terminated, 0, gamma).astype(rewards.dtype)
    carried = np.where(truncated, 0, discount * lam)
    carried[-1] = 0
    returns = rewards + (discount - carried) * next_values
    for t in range(len(rewards) - 2, -1, -1):
        returns[t] += carried[t] * returns[t + 1]
    return returns


def mean_of_others(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each episode (the last axis), the weighted mean over all the other episodes; 0 if none counts.

    A baseline that included the episode's own return would depend on its actions, and bias the gradient.
    """
    weighted = values.astype(np.float64) * weights
    total = weighted.sum(-1, keepdims=True) - weighted
    weight = weights.sum(-1, keepdims=True, dtype=np.float64) - weights
    return np.divide(total, weight, out=np.zeros_like(total), where=weight > 0).astype(values.dtype)
