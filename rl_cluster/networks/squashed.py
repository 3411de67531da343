"""The policy of a soft actor-critic: its numbers are Gaussian before a tanh, and their noise differs from row to row.

Its parameters, for each row, are the logits, the means and the unbounded log standard deviations, in that order.
"""

from typing import Any

import numpy as np

from rl_cluster.envs.actions import ActionCodec
from rl_cluster.networks.distribution import HALF_LOG_TAU, Distribution

# A log standard deviation stays within the reach of the centre. The offset makes an output of 0 give about 0, so that
# the first policy's actions spread over their whole range.
LOG_STD_CENTRE, LOG_STD_REACH, LOG_STD_OFFSET = -2.0, 3.0, 0.75
LEAST_SLOPE = 1e-6  # Of the tanh, which is 0 in float32 from about 9 on.


def bounded_log_std(outputs: Any, tanh: Any = np.tanh) -> Any:
    """For NumPy arrays and torch tensors alike."""
    return LOG_STD_CENTRE + LOG_STD_REACH * tanh(outputs + LOG_STD_OFFSET)


class SquashedDistribution(Distribution):
    def __init__(self, codec: ActionCodec, outputs: np.ndarray, mask: np.ndarray | None) -> None:
        super().__init__(codec, outputs, bounded_log_std(outputs[:, codec.outputs :]), mask)

    def _rows(self, logits: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return super()._rows(logits, np.tanh(numbers))

    def squashed(self, noise: np.ndarray) -> np.ndarray:
        """The continuous numbers that standard normal `noise` gives."""
        return np.tanh(self.means + np.exp(self.log_std) * noise)

    def choice_probabilities(self) -> np.ndarray:
        """[rows, groups × options], as the logits lie in the outputs."""
        return self._parameters(self.probabilities) if self.groups else np.zeros((len(self.means), 0), np.float32)

    def mean_entropies(self, numbers: np.ndarray) -> np.ndarray:
        """Of the discrete choices, and of the continuous numbers as estimated from a sample of them."""
        of_numbers = np.log(1 + LEAST_SLOPE - numbers * numbers) + self.log_std + (0.5 + HALF_LOG_TAU)
        return np.array([self._choice_entropy.sum() if self.groups else 0, of_numbers.sum()]) / len(numbers)

    def soft_gradients(
        self, noise: np.ndarray, by_numbers: Any, advantages: np.ndarray, temperatures: np.ndarray
    ) -> np.ndarray:
        """The derivative of each row's Q + temperatures · entropies, with the choices averaged out exactly.

        `by_numbers` is the derivative of Q by the numbers that `noise` gives, and `advantages` is what each option
        adds to Q.
        """
        logits, numbers, (of_choices, of_numbers) = None, [], temperatures.tolist()
        if self.groups:
            worth = advantages.reshape(self.logits.shape).transpose(2, 0, 1) - of_choices * self.log_probabilities
            weighted = self.probabilities * worth
            logits = weighted - self.probabilities * weighted.sum(0)
        if self.numbers:
            squashed = self.squashed(noise)
            by_means = by_numbers * (1 - squashed * squashed) - 2 * of_numbers * squashed
            slopes = LOG_STD_REACH - np.square(self.log_std - LOG_STD_CENTRE) / LOG_STD_REACH
            numbers = [by_means, (by_means * np.exp(self.log_std) * noise + of_numbers) * slopes]
        return self._parameters(logits, *numbers)
