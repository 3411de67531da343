"""A loss in plain torch, for any network: autograd gives its gradients by the outputs, which the network takes on."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, Normal

from rl_cluster.envs.observations import VECTOR
from rl_cluster.errors import JobError
from rl_cluster.methods.base import Metrics
from rl_cluster.methods.minibatches import Batch
from rl_cluster.networks.network import Outputs


class TorchBatch(NamedTuple):
    """Each tensor has a row for each step."""

    observations: Tensor  # Flat and not normalised, with discrete parts as one-hot columns, and without images.
    actions: Tensor  # The discrete choices, counted from 0, and then the continuous numbers.
    log_probs: Tensor  # Under the policy that the update starts from.
    advantages: Tensor
    returns: Tensor  # What the critic should have said.


class TorchPolicy:
    """The network's present distribution over each step's action."""

    def __init__(self, logits: Tensor, means: Tensor, log_std: Tensor) -> None:
        self.logits = logits  # [steps, discrete parts, options]; an illegal option's is −1e30.
        self.means, self.log_std = means, log_std  # [steps, continuous numbers]

    @cached_property
    def _parts(self) -> list[tuple[Any, slice]]:
        """Each distribution, with its columns of the actions."""
        groups, parts = self.logits.shape[1], list[tuple[Any, slice]]()
        if groups:
            parts.append((Categorical(logits=self.logits, validate_args=False), slice(groups)))
        if self.means.shape[1]:
            parts.append((Normal(self.means, self.log_std.exp(), validate_args=False), slice(groups, None)))
        return parts

    def log_prob(self, actions: Tensor) -> Tensor:
        return torch.cat([part.log_prob(actions[:, columns]) for part, columns in self._parts], 1).sum(1)

    def entropy(self) -> Tensor:
        return torch.cat([part.entropy() for part, _ in self._parts], 1).sum(1)


def output_gradients(
    loss_of: Callable[..., Any], batch: Batch, outputs: Outputs
) -> tuple[np.ndarray, np.ndarray, Metrics]:
    """The loss's gradients by the distribution's parameters and by the values, and what it reports.

    The loss sees only the real steps, so a plain mean is right.
    """
    real, ours = batch.sample_weights > 0, outputs.policy
    arrays = ours.logits, ours.means, np.broadcast_to(ours.log_std, ours.means.shape), outputs.values
    *parameters, values = leaves = [torch.from_numpy(array[real]).requires_grad_() for array in arrays]
    columns = batch.features[VECTOR], batch.actions, batch.log_probs, batch.advantages, batch.targets
    policy = TorchPolicy(*parameters)
    result = loss_of(TorchBatch(*(torch.from_numpy(column[real]).float() for column in columns)), policy, values)
    loss, reported = result if isinstance(result, tuple) else (result, {})
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise JobError(f"algorithm: loss should return one number, as a tensor that has gradients; got {found}")
    # In a batch of whole episodes the weights sum to their mean length, which makes a sum over each episode's steps.
    parts = torch.autograd.grad(loss * float(batch.sample_weights.sum()), leaves, materialize_grads=True)
    flat = torch.cat([part.reshape(len(values), part[0].numel()) for part in parts], 1)
    gradients = np.zeros((len(real), flat.shape[1]), np.float32)
    gradients[real] = flat.numpy()
    metrics = {"loss": loss, "entropy": policy.entropy(), **reported}
    means = {str(name): torch.as_tensor(value).detach().float().mean().item() for name, value in metrics.items()}
    return gradients[:, :-1], gradients[:, -1], means
