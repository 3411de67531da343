"""Update rules that need a whole batch. Each moves the learner's network in place."""

from collections.abc import Callable

import numpy as np

from rl_cluster.errors import NonFinite
from rl_cluster.maths.trust_region import backtrack, conjugate_gradient
from rl_cluster.methods.learner import Learner
from rl_cluster.methods.minibatches import Batch
from rl_cluster.networks.network import Outputs
from rl_cluster.rollout import Rollout

CRITIC_LBFGS_ITERATIONS = 20


def improve(learner: Learner, rollout: Rollout) -> None:
    job = learner.job
    batch, outputs = learner.estimate(rollout, track=job.preset.rule != "clipped")
    RULES[job.preset.rule](learner, batch, outputs)
    if job.critic_fit == "lbfgs":
        _fit_critic_by_lbfgs(learner, batch)
    elif job.preset.fits_critic_apart:
        _epochs(learner, batch, "critic")


def _epochs(learner: Learner, batch: Batch, part: str) -> None:
    wanted = {"actor": part != "critic", "critic": part != "actor"}
    for some in batch.epochs(learner.job.epochs, learner.job.minibatch_size, learner.rng):
        learner.descend(some, learner.network.forward(some.features, some.memory, track=True, **wanted), part)


def _step(learner: Learner, batch: Batch, outputs: Outputs) -> None:
    learner.descend(batch, outputs, "actor")


def _clipped(learner: Learner, batch: Batch, outputs: Outputs) -> None:
    _epochs(learner, batch, "actor" if learner.job.critic_fit == "lbfgs" else "all")


def fisher_product(learner: Learner, batch: Batch, outputs: Outputs, direction: np.ndarray) -> np.ndarray:
    """F·direction, over the policy's weights: JᵀMJ, with M the distribution's own Fisher matrix."""
    network = learner.network
    return network.backward(batch.sample_weights[:, None] * outputs.policy.fisher(network.tangent(direction)))[
        network.actor
    ]


def _natural_direction(learner: Learner, batch: Batch, outputs: Outputs) -> tuple[np.ndarray, float]:
    """F⁻¹g, uphill, and gᵀF⁻¹g."""
    job = learner.job
    uphill = -learner.gradient(batch, outputs, "actor")[learner.network.actor]
    if not np.isfinite(uphill).all():
        raise NonFinite("the gradient is not finite")
    direction = conjugate_gradient(
        lambda v: fisher_product(learner, batch, outputs, v) + job.cg_damping * v, uphill, job.cg_iterations
    )
    return direction, float(direction @ uphill)


def _natural(learner: Learner, batch: Batch, outputs: Outputs) -> None:
    direction, _ = _natural_direction(learner, batch, outputs)
    learner.network.move(learner.job.learning_rate * learner.context.rate * direction, learner.network.actor)


def _trust_region(learner: Learner, batch: Batch, outputs: Outputs) -> None:
    network, limit = learner.network, learner.job.kl_limit
    direction, curvature = _natural_direction(learner, batch, outputs)
    start, start_loss = network.weights.copy(), learner.policy_loss(batch, outputs)[0]

    def accept(fraction: float) -> bool:
        network.load(start)
        network.move(fraction * (2 * limit * batch.sample_weights.sum() / curvature) ** 0.5 * direction, network.actor)
        tried = network.forward(batch.features, batch.memory, critic=False)
        kl = learner.losses["kl"] = float(
            np.average(tried.policy.kl_from(outputs.policy), weights=batch.sample_weights)
        )
        return kl <= limit and learner.policy_loss(batch, tried)[0] < start_loss

    if curvature <= 0 or not backtrack(accept):
        network.load(start)
        learner.losses["kl"] = 0.0


def _quasi_newton(learner: Learner, batch: Batch, outputs: Outputs) -> None:
    network, weight = learner.network, learner.job.kl_weight

    def objective() -> tuple[float, np.ndarray]:
        tried = network.forward(batch.features, batch.memory, critic=False, track=True)
        loss, gradients = learner.policy_loss(batch, tried)
        kl = float(batch.sample_weights @ tried.policy.kl_from(outputs.policy))
        learner.losses["kl"] = kl / float(batch.sample_weights.sum())
        gradients += weight * batch.sample_weights[:, None] * tried.policy.kl_gradients(outputs.policy)
        return loss + weight * kl, network.backward(gradients)

    _minimise(learner, objective, network.actor, learner.job.lbfgs_iterations)


def _fit_critic_by_lbfgs(learner: Learner, batch: Batch) -> None:
    network = learner.network

    def objective() -> tuple[float, np.ndarray]:
        loss, gradients = learner.value_loss(
            batch, network.forward(batch.features, batch.memory, actor=False, track=True).values
        )
        return loss, network.backward(None, gradients)

    _minimise(learner, objective, network.critic, CRITIC_LBFGS_ITERATIONS)


def _minimise(
    learner: Learner, objective: Callable[[], tuple[float, np.ndarray]], part: slice, iterations: int
) -> None:
    import torch

    network = learner.network
    weights = network.weights.copy()
    moving = torch.from_numpy(weights[part])

    def evaluate() -> float:
        network.load(weights)
        loss, gradient = objective()
        if not np.isfinite(loss + gradient @ gradient):
            # The line search went too far: a high, flat loss sends it back.
            loss, gradient = 1e30, np.zeros_like(gradient)
        moving.grad = torch.from_numpy(gradient[part])
        return loss

    torch.optim.LBFGS([moving], max_iter=iterations, line_search_fn="strong_wolfe").step(evaluate)
    network.load(weights)


RULES: dict[str, Callable[[Learner, Batch, Outputs], None]] = {
    "step": _step,
    "clipped": _clipped,
    "natural": _natural,
    "trust-region": _trust_region,
    "quasi-newton": _quasi_newton,
}
