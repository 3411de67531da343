"""PPO with a KL penalty in the place of its clip (Schulman et al., 2017), on asynchronous workers."""

import torch
from pydantic import Field

import rl_cluster


class PenalisedPPO(rl_cluster.A3CPPO):
    # New job keys. They are checked, written to job.yaml and open to sweeps, as the inherited ones are.
    kl_weight: float = Field(1.0, gt=0)
    huber_delta: float = Field(1.0, gt=0)
    # An inherited key with another default, and one that this method does not have.
    epochs: int = Field(4, ge=1)
    clip: rl_cluster.Constant[float] = 0.0

    def loss(self, batch, policy, values):
        """Each tensor has a row for each step of a minibatch."""
        log_ratio = policy.log_prob(batch.actions) - batch.log_probs
        ratio = log_ratio.exp()
        gain = (ratio * batch.advantages).mean()
        # An estimate of the KL divergence from the policy before this update, which is never negative.
        kl = (ratio - 1 - log_ratio).mean()
        value_loss = torch.nn.functional.huber_loss(values, batch.returns, delta=self.huber_delta)
        entropy = policy.entropy().mean()
        loss = -gain + self.kl_weight * kl + self.value_weight * value_loss - self.entropy_weight * entropy
        # The numbers beside the loss go to metrics.jsonl and TensorBoard.
        return loss, {"kl": kl, "value_loss": value_loss}
