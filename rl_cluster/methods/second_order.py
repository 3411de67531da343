"""The natural gradient, TRPO and a quasi-Newton method: steps that are measured by how far they move the policy."""

from typing import Any, ClassVar, Literal

import numpy as np

from rl_cluster.errors import NonFinite
from rl_cluster.job import Constant, Job, NonNegative, Positive, Width
from rl_cluster.maths.trust_region import backtrack, conjugate_gradient
from rl_cluster.methods.base import Schedule
from rl_cluster.methods.full_batch import FullBatchMethod, minimise_by_lbfgs
from rl_cluster.methods.minibatches import Batch
from rl_cluster.methods.policy_gradient import PolicyUpdate
from rl_cluster.networks.network import Network, Outputs


class SecondOrderMethod(FullBatchMethod):
    """Only the critic has an optimiser, which is plain Adam."""

    total_envs: ClassVar = 32

    optimizer: Constant[Literal["adam"]] = "adam"
    learning_rate: Constant[float] = 1.0
    momentum: Constant[float] = 0.9
    schedule: Constant[Schedule] = "constant"
    max_grad_norm: Constant[float] = 0.0

    def faults(self, job: Job) -> dict[str, Any]:
        reason = f"critic_learning_rate: {job.algorithm_name} has no step size for it to follow, so give a number"
        return super().faults(job) | {reason: self.critic_learning_rate == "auto"}


def fisher_product(network: Network, batch: Batch, outputs: Outputs, direction: np.ndarray) -> np.ndarray:
    """F·direction, over the policy's weights: JᵀMJ, with M the distribution's own Fisher matrix."""
    by_parameters = batch.sample_weights[:, None] * outputs.policy.fisher(network.tangent(direction))
    return network.backward(by_parameters)[network.actor]


class ConjugateGradientMethod(SecondOrderMethod):
    cg_iterations: Width = 10
    cg_damping: NonNegative = 0.1

    def natural_direction(self, update: PolicyUpdate, batch: Batch, outputs: Outputs) -> tuple[np.ndarray, float]:
        """F⁻¹g, uphill, and gᵀF⁻¹g."""
        network = update.network
        uphill = -update.gradient(batch, outputs, "actor")[network.actor]
        if not np.isfinite(uphill).all():
            raise NonFinite("the gradient is not finite")
        direction = conjugate_gradient(
            lambda v: fisher_product(network, batch, outputs, v) + self.cg_damping * v, uphill, self.cg_iterations
        )
        return direction, float(direction @ uphill)


class NaturalGradient(ConjugateGradientMethod):
    learning_rate: Positive = 0.5
    schedule: Schedule = "constant"

    def improve_policy(self, update: PolicyUpdate, batch: Batch, outputs: Outputs) -> None:
        direction, _ = self.natural_direction(update, batch, outputs)
        update.network.move(self.learning_rate * direction, update.network.actor)


class TRPO(ConjugateGradientMethod):
    kl_limit: Positive = 0.01

    def improve_policy(self, update: PolicyUpdate, batch: Batch, outputs: Outputs) -> None:
        network, weights = update.network, batch.sample_weights
        direction, curvature = self.natural_direction(update, batch, outputs)
        start, start_loss = network.weights.copy(), update.policy_loss(batch, outputs)[0]

        def accept(fraction: float) -> bool:
            network.load(start)
            network.move(fraction * (2 * self.kl_limit * weights.sum() / curvature) ** 0.5 * direction, network.actor)
            tried = network.forward(batch.features, batch.memory, critic=False)
            kl = update.metrics["kl"] = float(np.average(tried.policy.kl_from(outputs.policy), weights=weights))
            return kl <= self.kl_limit and update.policy_loss(batch, tried)[0] < start_loss

        if curvature <= 0 or not backtrack(accept):
            network.load(start)
            update.metrics["kl"] = 0.0


class QuasiNewton(SecondOrderMethod):
    kl_weight: Positive = 5.0
    lbfgs_iterations: Width = 10

    def improve_policy(self, update: PolicyUpdate, batch: Batch, outputs: Outputs) -> None:
        network, weights = update.network, batch.sample_weights

        def objective() -> tuple[float, np.ndarray]:
            tried = network.forward(batch.features, batch.memory, critic=False, track=True)
            loss, gradients = update.policy_loss(batch, tried)
            kl = float(weights @ tried.policy.kl_from(outputs.policy))
            update.metrics["kl"] = kl / float(weights.sum())
            gradients += self.kl_weight * weights[:, None] * tried.policy.kl_gradients(outputs.policy)
            return loss + self.kl_weight * kl, network.backward(gradients)

        minimise_by_lbfgs(network, objective, network.actor, self.lbfgs_iterations)

    @property
    def needs_torch(self) -> bool:
        return True
