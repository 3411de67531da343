"""First-order optimisation: its settings, and the halves of the methods whose workers push gradients."""

import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import numpy as np
from pydantic import Field

from rl_cluster.job import Auto, Constant, Fraction, Integer, NonNegative, Positive, Width
from rl_cluster.maths.optimizers import MOMENTUM, MatrixPlace, Optimizer
from rl_cluster.methods.base import (
    Acting,
    Context,
    Contribution,
    Learner,
    Method,
    Metrics,
    Regime,
    Schedule,
    Setup,
    State,
    WorkerRule,
    Workload,
)
from rl_cluster.rollout import Rollout

Momentum = Annotated[Fraction, Field(lt=1)]
MaxStaleness = Auto | Annotated[Integer, Field(ge=0)]
# A critic with weights of its own steps this much further than the policy; one that lags sends the policy astray.
CRITIC_LEAD = 2.5
# A push this many times as stale as the usual one is dropped.
STALENESS_MARGIN = 16
# Where steps are so cheap that pushes would take much of the time, rollouts are up to so many times as long.
MOST_LENGTHENING = 4


class GradientMethod(Method):
    """A method that descends a loss on scaled returns. Unless a subclass says otherwise, the server takes the steps."""

    conditions: ClassVar = {"momentum": ("optimizer", "adam")}
    schedules: ClassVar = {"learning_rate": "schedule", "critic_learning_rate": "schedule"}
    permanent_keys: ClassVar = (*Method.permanent_keys, "optimizer")

    normalize_returns: bool = True
    clip_rewards: Auto | bool = "auto"
    optimizer: Literal["adam", "muon", "rmsprop", "sgd"] = "adam"
    learning_rate: Positive = 2e-3
    critic_learning_rate: Constant[Auto | Positive] = "auto"
    momentum: Momentum = 0.9
    schedule: Schedule = "constant"
    max_grad_norm: NonNegative = 0.5

    def learner(self, setup: Setup, state: State) -> Learner[Any]:
        return GradientLearner(self, setup, state)

    @property
    def critic_rate(self) -> float:
        return CRITIC_LEAD * self.learning_rate if self.critic_learning_rate == "auto" else self.critic_learning_rate


class AsynchronousGradients(Method):
    """The keys and the regime of a method whose workers push gradients and never wait for each other."""

    asynchronous: ClassVar = True

    max_staleness: MaxStaleness = "auto"
    pushes_per_update: Auto | Width = "auto"

    def regime(self, workload: Workload) -> Regime:
        """Averaging half the workers' pushes keeps staleness near two updates, however many workers there are."""
        workers = workload.workers
        pushes = max(1, workers // 2) if self.pushes_per_update == "auto" else self.pushes_per_update
        steps = super().regime(workload).rollout_steps
        if steps and self.rollout_steps == "auto":
            steps *= min(MOST_LENGTHENING, max(1, math.ceil(workload.worthwhile_steps / steps)))
        return Regime(steps, pushes, staleness_limit(self.max_staleness, workers // pushes))


def staleness_limit(setting: MaxStaleness, usual_staleness: int) -> int:
    return STALENESS_MARGIN * max(2, usual_staleness) if setting == "auto" else setting


class Descent:
    """A method's optimiser and step sizes, over all of a network's weights or over one part."""

    def __init__(self, actor_size: int, state: State, hidden_matrices: Callable[[], list[MatrixPlace]]) -> None:
        self._hidden_matrices = hidden_matrices
        self.parts = {"all": slice(0, None), "actor": slice(0, actor_size), "critic": slice(actor_size, None)}
        self.state = state
        self._optimizers: dict[str, Optimizer] = {}

    def change(self, method: GradientMethod, gradient: np.ndarray, part: str = "all") -> np.ndarray:
        """What to add to that part of the weights."""
        place = self.parts[part]
        if part not in self._optimizers:
            kind = "adam" if part == "critic" else method.optimizer
            matrices = self._hidden_matrices() if kind == "muon" else []
            self._optimizers[part] = Optimizer(kind, len(gradient[place]), matrices).kept_in(self.state, part)
        momentum = method.momentum if method.optimizer != "muon" and isinstance(method.momentum, float) else MOMENTUM
        change = self._optimizers[part].step(gradient[place], method.max_grad_norm, momentum)
        split = self.parts["critic"].start - place.start
        change[:split] *= -method.learning_rate
        change[split:] *= -method.critic_rate
        return change


G = TypeVar("G", bound=GradientMethod)


class GradientWorker(WorkerRule[G]):
    """Pushes one gradient for each rollout, computed at the weights that acted."""

    def work(self, acting: Acting, context: Context, assignment: Any) -> Contribution:
        rollout = self.collect(acting, context)
        if not rollout.real.any():  # Every environment spent this short rollout on its reset.
            return Contribution(np.zeros(self.network.size, np.float32), context.version)
        with np.errstate(all="ignore"):  # The server refuses what is not finite, and says who sent it.
            return self.gradient(rollout, context)

    def gradient(self, rollout: Rollout, context: Context) -> Contribution:
        raise NotImplementedError


class GradientLearner(Learner[GradientMethod]):
    """Takes one step of the shared optimiser along the mean of the gradients that it has received."""

    own_clock = False  # The step is quicker than a change of threads, and the reply should carry its result.

    def __init__(self, method: GradientMethod, setup: Setup, state: State) -> None:
        super().__init__(method, setup, state)
        self.descent = Descent(setup.actor_size, state, lambda: setup.network().hidden_matrices())

    def step(self, weights: np.ndarray, context: Context) -> tuple[np.ndarray, Metrics]:
        first, *others = (contribution.payload for contribution in self.take())
        change = self.descent.change(self.method, sum(others, first) / (1 + len(others)) if others else first)
        return np.add(change, weights, out=change), {}
