"""The distribution over action rows: independent choices and Gaussian numbers, with its derivatives.

Its parameters, for each row, are the logits, the means and the log standard deviations, in that order.
"""

from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from rl_cluster.envs.actions import ActionCodec

# Finite, so that probability × log probability is 0 for an illegal action and not NaN.
ILLEGAL = np.float32(-1e30)
LEAST_SHARE = 1e-8  # An option that is legal in no row has none.
HALF_LOG_TAU = 0.5 * float(np.log(2 * np.pi))


class Exploration(NamedTuple):
    """How action values become actions: softmax at a temperature (0: greedy), or any legal one with probability ε."""

    epsilon: float = 0.0
    temperature: float = 0.0


class Noise(Protocol):
    """The part of NumPy's Generator that actions are sampled with."""

    def gumbel(self, *, size: Any) -> Any: ...

    def standard_normal(self, size: Any, dtype: Any) -> Any: ...

    def random(self, size: Any) -> Any: ...


class Distribution:
    def __init__(self, codec: ActionCodec, outputs: np.ndarray, log_std: np.ndarray, mask: np.ndarray | None) -> None:
        self.groups, self.numbers = codec.groups, codec.numbers
        split = codec.groups * codec.options
        self.logits = outputs[:, :split].reshape(len(outputs), codec.groups, codec.options)
        if mask is not None or codec.padded:
            self.logits = np.where(codec.exists if mask is None else mask, self.logits, ILLEGAL)
        self.means, self.log_std = outputs[:, split : codec.outputs], log_std

    @staticmethod
    def joined(parts: list["Distribution"]) -> "Distribution":
        """The rows of all of them. They must come from the same weights."""
        whole = object.__new__(Distribution)
        whole.groups, whole.numbers, whole.log_std = parts[0].groups, parts[0].numbers, parts[0].log_std
        whole.logits = np.concatenate([part.logits for part in parts])
        whole.means = np.concatenate([part.means for part in parts])
        return whole

    @cached_property
    def log_probabilities(self) -> np.ndarray:
        # Options go first: NumPy reduces a short last axis many times more slowly.
        shifted = np.ascontiguousarray(self.logits.transpose(2, 0, 1))
        shifted = shifted - shifted.max(0)
        return shifted - np.log(np.exp(shifted).sum(0))

    @cached_property
    def probabilities(self) -> np.ndarray:
        """[options, rows, groups]"""
        return np.exp(self.log_probabilities)

    @cached_property
    def _choice_entropy(self) -> np.ndarray:
        return -(self.probabilities * self.log_probabilities).sum(0)

    def _picked(self, actions: np.ndarray) -> np.ndarray:
        return np.arange(self.logits.shape[2], dtype=np.float32)[:, None, None] == actions[:, : self.groups]

    def _deviations(self, actions: np.ndarray) -> np.ndarray:
        return (actions[:, self.groups :] - self.means) * np.exp(-self.log_std)

    def _rows(self, logits: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        if not self.groups:
            return numbers
        choices = logits.argmax(-1).astype(np.float32)
        return np.hstack([choices, numbers]) if self.numbers else choices

    def mode(self) -> np.ndarray:
        return self._rows(self.logits, self.means)

    def sample(self, rng: Noise, exploration: Exploration | None = None) -> np.ndarray:
        logits, numbers = self.logits, self.means
        if self.groups:
            noise = rng.gumbel(size=logits.shape)
            if exploration:
                at_random = rng.random((len(logits), 1, 1)) < exploration.epsilon
                logits = np.where(at_random & (logits > ILLEGAL), noise, logits + exploration.temperature * noise)
            else:
                logits = logits + noise
        if self.numbers:
            numbers = numbers + np.exp(self.log_std) * rng.standard_normal(numbers.shape, np.float32)
        return self._rows(logits, numbers)

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        total = np.zeros(len(actions), np.float32)
        if self.groups:
            total += (self.log_probabilities * self._picked(actions)).sum(0).sum(1)
        if self.numbers:
            deviations = self._deviations(actions)
            total -= 0.5 * np.einsum("ij,ij->i", deviations, deviations) + (self.log_std + HALF_LOG_TAU).sum()
        return total

    def explored_log_prob(self, actions: np.ndarray, exploration: Exploration) -> np.ndarray:
        """Under `sample` with this exploration, for one discrete choice."""
        values, (epsilon, temperature) = self.logits[:, 0].astype(float), exploration
        gaps = values - values.max(1, keepdims=True)
        weights = np.exp(gaps / temperature) if temperature else np.arange(gaps.shape[1]) == gaps.argmax(1)[:, None]
        taken = np.take_along_axis(weights, actions.astype(int), 1)[:, 0] / weights.sum(1)
        with np.errstate(divide="ignore"):
            return np.log(epsilon / (self.logits[:, 0] > ILLEGAL).sum(1) + (1 - epsilon) * taken, dtype=np.float32)

    def entropy(self) -> np.ndarray:
        total = np.full(len(self.means), (self.log_std + 0.5 + HALF_LOG_TAU).sum(), np.float32)
        return total + self._choice_entropy.sum(1) if self.groups else total

    def kl_from(self, old: "Distribution") -> np.ndarray:
        """KL(old ‖ self)"""
        gaps = np.exp(2 * old.log_std) + np.square(old.means - self.means)
        total = (self.log_std - old.log_std + 0.5 * gaps * np.exp(-2 * self.log_std) - 0.5).sum(1)
        if self.groups:
            total += (old.probabilities * (old.log_probabilities - self.log_probabilities)).sum(0).sum(1)
        return total

    def _parameters(self, logits: np.ndarray | None, *numbers: np.ndarray) -> np.ndarray:
        choices = [] if logits is None else [logits.transpose(1, 2, 0).reshape(logits.shape[1], -1)]
        return np.concatenate([*choices, *numbers], 1)

    def gradients(
        self, actions: np.ndarray, by_log_prob: np.ndarray, by_entropy: np.ndarray | None = None
    ) -> np.ndarray:
        """The derivative of Σ by_log_prob · log π(actions) + by_entropy · entropy."""
        logits, numbers = None, []
        if self.groups:
            logits = by_log_prob[:, None] * (self._picked(actions) - self.probabilities)
            if by_entropy is not None:
                logits -= by_entropy[:, None] * self.probabilities * (self.log_probabilities + self._choice_entropy)
        if self.numbers:
            deviations = self._deviations(actions)
            weighted = by_log_prob[:, None] * deviations
            direct = -by_log_prob if by_entropy is None else by_entropy - by_log_prob
            numbers = [weighted * np.exp(-self.log_std), weighted * deviations + direct[:, None]]
        return self._parameters(logits, *numbers)

    def coverage_gradients(self, row_weights: np.ndarray) -> np.ndarray:
        """The derivative, by the logits, of the mean over options of the log of each one's share in all the rows.

        Unlike an entropy bonus, it does not weaken as an option dies out, and it lets each row be sure of its own.
        """
        weighted = self.probabilities * row_weights[:, None]
        parts = weighted / (weighted.sum(1, keepdims=True) + LEAST_SHARE) / len(weighted)
        return self._parameters(parts - self.probabilities * parts.sum(0))

    def kl_gradients(self, old: "Distribution") -> np.ndarray:
        """The derivative of each row's KL(old ‖ self)."""
        precision, gap = np.exp(-2 * self.log_std), self.means - old.means
        logits = self.probabilities - old.probabilities if self.groups else None
        return self._parameters(logits, gap * precision, 1 - (np.exp(2 * old.log_std) + gap * gap) * precision)

    def fisher(self, tangent: np.ndarray) -> np.ndarray:
        """Each row's Fisher matrix times that row of `tangent`."""
        split = tangent.shape[1] - 2 * self.numbers
        logits = None
        if self.groups:
            weighted = self.probabilities * tangent[:, :split].reshape(self.logits.shape).transpose(2, 0, 1)
            logits = weighted - self.probabilities * weighted.sum(0)
        means, log_stds = np.hsplit(tangent[:, split:], 2)
        return self._parameters(logits, means * np.exp(-2 * self.log_std), 2 * log_stds)

    def gaps(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Reading the logits of one choice as action values: each action's less the best one's, and its derivative."""
        gradients = self._parameters(self._picked(actions).astype(np.float32) - self._picked(self.mode()))
        return (self.logits[:, 0] * gradients).sum(1), gradients
