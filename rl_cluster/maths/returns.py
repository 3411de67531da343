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


def continued(advantages: np.ndarray, ended: np.ndarray, decay: float, successors: np.ndarray) -> np.ndarray:
    """The generalised advantages of rollouts as if each went on with its successor, a later column or −1 for none.

    Aₜ = δₜ + γλAₜ₊₁ is linear, so each step gains the successor's first advantage, times `decay` = γλ a step.
    """
    reach = np.cumprod(np.where(ended, 0, decay).astype(advantages.dtype)[::-1], 0)[::-1]
    firsts, first_reach, tails = advantages[0].tolist(), reach[0].tolist(), [0.0] * len(successors)
    for column, successor in reversed(list(enumerate(successors.tolist()))):
        if successor >= 0:
            tails[column] = firsts[successor] + first_reach[successor] * tails[successor]
    return advantages + reach * np.array(tails, advantages.dtype)


def shared_luck(advantages: np.ndarray, real: np.ndarray, twins: np.ndarray) -> np.ndarray:
    """The part of each advantage that its twin's predicts, by least squares. A twin is another column, or −1 for none.

    A twin's advantage does not depend on this column's actions, so it is a baseline, and leaves the gradient unbiased.
    """
    usable = real & real[:, twins] & (twins >= 0)
    if not usable.any():
        return np.zeros_like(advantages)
    centred = (advantages - advantages[usable].mean()) * usable
    theirs = centred[:, twins] * usable
    return max(0.0, float(np.vdot(centred, theirs)) / (float(np.vdot(theirs, theirs)) or 1)) * theirs


def mean_of_others(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each episode (the last axis), the weighted mean over all the other episodes; 0 if none counts.

    A baseline that included the episode's own return would depend on its actions, and bias the gradient.
    """
    weighted = values.astype(np.float64) * weights
    total = weighted.sum(-1, keepdims=True) - weighted
    weight = weights.sum(-1, keepdims=True, dtype=np.float64) - weights
    return np.divide(total, weight, out=np.zeros_like(total), where=weight > 0).astype(values.dtype)
