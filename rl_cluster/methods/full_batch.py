"""Methods whose workers push their rollouts, for the learner to improve the policy on the whole batch."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from rl_cluster.job import Auto, Constant, Count, Positive, Steps
from rl_cluster.methods.base import Context, Learner, Metrics, Setup, State
from rl_cluster.methods.minibatches import Batch
from rl_cluster.methods.policy_gradient import PolicyGradient, PolicyUpdate
from rl_cluster.networks.network import Network, Outputs
from rl_cluster.rollout import Rollout

Epochs = Annotated[Count, Field(le=1000)]
CRITIC_LBFGS_ITERATIONS = 20
BY_ADAM = ("critic_fit", "adam")


class FullBatchMethod(PolicyGradient):
    """Unless a subclass says otherwise, the policy takes one step, and the critic is then fitted by itself."""

    conditions: ClassVar = PolicyGradient.conditions | dict.fromkeys(
        ("critic_learning_rate", "epochs", "minibatch_size"), BY_ADAM
    )
    permanent_keys: ClassVar = (*PolicyGradient.permanent_keys, "critic_fit")

    value_weight: Constant[float] = 1.0
    critic_fit: Literal["adam", "lbfgs"] = "adam"
    critic_learning_rate: Auto | Positive = 1e-3
    epochs: Epochs = 6
    minibatch_size: Steps = 256

    def learner(self, setup: Setup, state: State) -> Learner[Any]:
        return FullBatchLearner(self, setup, state)

    def improve(self, update: PolicyUpdate, rollout: Rollout, context: Context) -> None:
        """Moves the update's network in place."""
        batch, outputs = update.estimate(rollout, context.statistics)
        self.improve_policy(update, batch, outputs)
        if self.has_critic:
            self.fit_critic(update, batch)

    def improve_policy(self, update: PolicyUpdate, batch: Batch, outputs: Outputs) -> None:
        update.descend(batch, outputs, "actor")

    def fit_critic(self, update: PolicyUpdate, batch: Batch) -> None:
        network = update.network

        def objective() -> tuple[float, np.ndarray]:
            values = network.forward(batch.features, batch.memory, actor=False, track=True).values
            loss, gradients = update.value_loss(batch, values, 1.0)
            return loss, network.backward(None, gradients)

        if self.critic_fit == "lbfgs":
            minimise_by_lbfgs(network, objective, network.critic, CRITIC_LBFGS_ITERATIONS)
        else:
            self.run_epochs(update, batch, "critic")

    def run_epochs(self, update: PolicyUpdate, batch: Batch, part: str) -> None:
        for minibatch in batch.epochs(self.epochs, self.minibatch_size, update.rng):
            update.descend(minibatch, part=part)

    @property
    def fits_critic_apart(self) -> bool:
        return True

    @property
    def needs_torch(self) -> bool:
        return super().needs_torch or self.critic_fit == "lbfgs"


class FullBatchLearner(Learner[FullBatchMethod]):
    def __init__(self, method: FullBatchMethod, setup: Setup, state: State) -> None:
        super().__init__(method, setup, state)
        self._update: PolicyUpdate | None = None  # Made at the first step, as the server must start at once.

    def step(self, weights: np.ndarray, context: Context) -> tuple[np.ndarray, Metrics]:
        rollout = Rollout.join([contribution.payload for contribution in self.take()])
        if not rollout.real.any():  # Every environment spent this short rollout on its reset.
            return weights, {}
        update = self._update = self._update or PolicyUpdate(
            self.method, self.setup.network(), self.setup.rng, self.state
        )
        update.method = self.method
        update.network.load(weights)
        self.method.improve(update, rollout, context)
        return update.network.weights, update.metrics


def minimise_by_lbfgs(
    network: Network, objective: Callable[[], tuple[float, np.ndarray]], part: slice, iterations: int
) -> None:
    import torch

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
