"""Soft actor-critic (Haarnoja et al., 2018) on a replay buffer. docs/sac.md explains it."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from rl_cluster.envs.observations import MASK, Features
from rl_cluster.job import Auto, Fraction, Job, NetworkSettings, Number, Positive
from rl_cluster.maths.optimizers import Optimizer
from rl_cluster.methods.base import Acting, Context, Contribution, Learner, Metrics, Setup, State, WorkerRule
from rl_cluster.methods.exploration import CorrelatedNoise, evidence_in
from rl_cluster.methods.horizon import lengths_of
from rl_cluster.methods.off_policy import OffPolicy, ReplayLearner, TrajectoryWorker
from rl_cluster.networks.action_values import TwinCritics, output_weights
from rl_cluster.networks.dense import DenseTower
from rl_cluster.networks.network import Network
from rl_cluster.networks.squashed import SquashedDistribution
from rl_cluster.replay.buffer import Transitions

POLICY_PERIOD = 2  # The policy takes one step for so many of the critics'.
FIRST_LOG_TEMPERATURE, TEMPERATURE_LEARNING_RATE = -4.0, 1e-3
# Where an entropy cannot meet its target, its temperature would otherwise run away, and take as long to come back.
LOG_TEMPERATURES = (-14.0, 2.0)
NOISE_STEPS = 64  # For which an environment's noise keeps its time scale.


class SAC(OffPolicy):
    soft_network: ClassVar = True

    normalize_returns: bool = True
    clip_rewards: Auto | bool = "auto"
    learning_rate: Positive = 1e-3
    number_entropy: Annotated[Number, Field(ge=-3.5, le=0.6)] = -0.5
    choice_entropy: Annotated[Fraction, Field(lt=1)] = 0.2
    correlated_noise: bool = True

    def worker(self, setup: Setup, network: Network) -> WorkerRule[Any]:
        return SoftWorker(self, setup, network)

    def learner(self, setup: Setup, state: State) -> Learner[Any]:
        return SoftLearner(self, setup, state)

    @property
    def separate_critic(self) -> bool:
        return True

    def faults(self, job: Job) -> dict[str, Any]:
        name, network = job.algorithm_name, job.network
        return super().faults(job) | {
            f"network.log_std would be ignored: {name} learns its noise from number_entropy": (
                network.log_std != NetworkSettings().log_std
            ),
            f"network.normalize_critic would be ignored: the critics of {name} are always normalised": (
                network.normalize_critic != "auto"
            ),
            f"network.activation: the layers of {name} are always relu": network.activation == "tanh",
            f"network: {name} needs a hidden layer, to normalise its critics by": (
                network.hidden == [] or network.kind == "table"
            ),
        }

    def network_faults(self, name: str, network: Network) -> dict[str, Any]:
        actions, usual = network.actions, type(self).model_fields
        unused = ["number_entropy"] * (not actions.numbers) + ["choice_entropy"] * (not actions.groups)
        faults = {
            f"{key} would be ignored: {actions.space} has no such part": getattr(self, key) != usual[key].default
            for key in unused
        }
        faults |= {
            f"{name} keeps each number of an action between two bounds, which {actions.space} lacks; give the space "
            "finite bounds, or use a3c-ppo": not np.isfinite(actions.limits).all(),
        }
        return super().network_faults(name, network) | faults


class SoftWorker(TrajectoryWorker[SAC]):
    def __init__(self, method: SAC, setup: Setup, network: Network) -> None:
        super().__init__(method, setup, network)
        self._noise, self._noise_steps = CorrelatedNoise(setup.rng, setup.workload.envs_per_worker), 0

    def work(self, acting: Acting, context: Context, assignment: Any) -> Contribution:
        if self._noise_steps <= 0:
            acting.noise = self._noise.fitted(context.statistics, float(self.method.correlated_noise))
            self._noise_steps = NOISE_STEPS
        rollout = self.collect(acting, context)
        self._noise_steps -= len(rollout.real)
        contribution = self.contribution(acting, rollout, context)
        contribution.moments |= lengths_of(acting.ended) | evidence_in(rollout, self.network.observations.numbers)
        return contribution


class SoftLearner(ReplayLearner[SAC]):
    def __init__(self, method: SAC, setup: Setup, state: State) -> None:
        super().__init__(method, setup, state)
        self._update: SoftUpdate | None = None  # Made at the first step, as the server must start at once.

    def learn(
        self, weights: np.ndarray, minibatches: Iterator[Transitions], context: Context
    ) -> tuple[np.ndarray, Metrics]:
        update = self._update = self._update or SoftUpdate(self.method, self.setup, self.state, weights)
        update.method = self.method
        update.network.load(weights)
        update.network.normaliser.load(context.statistics)
        for batch in minibatches:
            encoded = update.fit_critics(batch)
            if self.gradient_steps[0] % POLICY_PERIOD == 0:
                update.improve_policy(encoded, batch.features)
        return update.network.weights, update.metrics


class SoftUpdate:
    """A trunk learns from the critics alone, and the policy's dense layers take its outputs as they are."""

    def __init__(self, method: SAC, setup: Setup, state: State, weights: np.ndarray) -> None:
        self.network = network = setup.network(setup.learning_device())
        assert network.twins
        self.method, self.rng, self.actions, self.metrics = method, setup.rng, network.actions, Metrics()
        self.critics, self.trunk, width = network.twins, network.towers[0], network.encoded_width
        self.parts = {
            "trunk": slice(0, self.trunk.trunk_size),
            "actor": slice(self.trunk.trunk_size, network.actor.stop),
            "critic": network.critic,
        }
        self.actor = DenseTower(network.architecture, width, self.actions.outputs + self.actions.numbers)
        self.actor.bind(network.weights[self.parts["actor"]])
        self.targets = TwinCritics(network.architecture, width, self.actions)
        self.target_weights = state.setdefault("target_critics", weights[network.critic].copy())
        self.targets.bind(self.target_weights)
        # Of the discrete choices and of the continuous numbers.
        self.log_temperatures = state.setdefault("log_temperatures", np.full(2, FIRST_LOG_TEMPERATURE, np.float32))
        sizes = {name: part.stop - part.start for name, part in self.parts.items()} | {"temperatures": 2}
        self.optimizers = {name: Optimizer("adam", size).kept_in(state, name) for name, size in sizes.items()}
        self.gradient = np.zeros(network.size, np.float32)
        self._encoded_inputs = None if network.frozen()[self.parts["trunk"]].all() else slice(width)
        self._number_inputs = slice(width, width + self.actions.numbers)

    def fit_critics(self, batch: Transitions) -> np.ndarray:
        """One step of the critics and their targets. Returns the encoded observations."""
        encoded = self.critic_gradient(batch)
        if self._encoded_inputs:
            self._descend("trunk")
            self.trunk.refresh()
        self._descend("critic")
        self.target_weights += self.method.target_rate * (
            self.network.weights[self.network.critic] - self.target_weights
        )
        return encoded

    def critic_gradient(self, batch: Transitions) -> np.ndarray:
        """Of ½(Q − y)², where y bootstraps from the lower target critic. The entropy has no part in y."""
        network, following = self.network, self.network.encode(batch.next_features)
        policy, noise = self._policy(following, batch.next_features)
        future = self.targets.values(following, policy.squashed(noise), policy.choice_probabilities()).min(0)
        encoded, weights = (
            network.encode(batch.features, track=True),
            output_weights(self.actions.one_hot(batch.actions)),
        )
        outputs = self.critics.forward(encoded, batch.actions[:, self.actions.groups :], track=True)
        errors = np.vecdot(outputs, weights) - (batch.returns + batch.discounts * future)
        gradients = (errors / len(weights))[..., None] * weights
        by_encoded = self.critics.backward(gradients, self.gradient[network.critic], self._encoded_inputs)
        if self._encoded_inputs:
            self.trunk.backward(by_encoded, self.gradient[network.actor])
        self.metrics["value_loss"] = 0.5 * float(np.vdot(errors, errors)) / errors.size
        return encoded

    def improve_policy(self, encoded: np.ndarray, features: Features) -> None:
        """One step of the policy, and of the temperatures towards the entropies that the job wants."""
        entropies = self.policy_gradient(encoded, features)
        self._descend("actor")
        legal = features[MASK].sum(-1) if MASK in features else self.actions.exists.sum(-1)[None]
        most = np.log(np.maximum(legal, 1)).sum(1).mean()
        excess = entropies - (self.method.choice_entropy * most, self.method.number_entropy * self.actions.numbers)
        step = TEMPERATURE_LEARNING_RATE * self.optimizers["temperatures"].step(excess.astype(np.float32))
        np.clip(self.log_temperatures - step, *LOG_TEMPERATURES, out=self.log_temperatures)
        temperature = np.exp(self.log_temperatures[int(self.actions.numbers > 0)])
        self.metrics |= {"entropy": entropies.sum(), "temperature": temperature}

    def policy_gradient(self, encoded: np.ndarray, features: Features) -> np.ndarray:
        """Of −(min Q + temperatures · entropies). Returns those entropies."""
        policy, noise = self._policy(encoded, features, track=True)
        numbers, weights = policy.squashed(noise), output_weights(policy.choice_probabilities())
        outputs = self.critics.forward(encoded, numbers, track=True)
        is_lower = (np.vecdot(outputs, weights).argmin(0) == np.arange(2)[:, None])[..., None]
        by_numbers = self.critics.backward(is_lower * weights, None, self._number_inputs) if numbers.size else None
        advantages = (is_lower * outputs[..., 1:]).sum(0)
        gradients = policy.soft_gradients(noise, by_numbers, advantages, np.exp(self.log_temperatures))
        self.actor.backward(gradients / -len(gradients), self.gradient[self.parts["actor"]])
        return policy.mean_entropies(numbers)

    def _policy(
        self, encoded: np.ndarray, features: Features, track: bool = False
    ) -> tuple[SquashedDistribution, np.ndarray]:
        """With the noise for one sample of it."""
        policy = SquashedDistribution(self.actions, self.actor.forward(encoded, {}, None, track)[0], features.get(MASK))
        return policy, self.rng.standard_normal(policy.means.shape, np.float32)

    def _descend(self, name: str) -> None:
        change = self.optimizers[name].step(self.gradient[self.parts[name]])
        change *= self.method.learning_rate
        self.network.weights[self.parts[name]] -= change
