"""The policy and the critic over one flat float32 array of weights."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rl_cluster.envs.actions import ActionCodec
from rl_cluster.envs.observations import MASK, Features
from rl_cluster.errors import JobError
from rl_cluster.maths.optimizers import MatrixPlace
from rl_cluster.networks.action_values import TwinCritics
from rl_cluster.networks.architecture import Architecture
from rl_cluster.networks.dense import DenseTower, Memory, NormalisedTower
from rl_cluster.networks.distribution import Distribution
from rl_cluster.networks.normaliser import Normaliser
from rl_cluster.networks.squashed import SquashedDistribution

FEWEST_MUON_INPUTS = 8
MAX_WEIGHTS = 200_000_000


class Outputs(NamedTuple):
    policy: Any  # A Distribution, unless only the critic was asked for.
    values: Any
    state: Any


class Network:
    """The weights are laid out as: the policy's tower, the log standard deviations, the critic's tower.

    A shared network has one tower, whose last output is the value. A soft actor-critic's has the policy's tower and
    then the twin critics. `use_torch` puts even plain dense layers under torch.
    """

    def __init__(
        self,
        architecture: Architecture,
        workdir: str = ".",
        seed: int = 0,
        device: str = "cpu",
        use_torch: bool = False,
    ) -> None:
        self.architecture, self.seed = architecture, seed
        self.observations = architecture.observation_codec()
        self.actions = ActionCodec(architecture.action_space)
        self.normaliser = Normaliser(self.observations)
        heads = [self.actions.outputs + architecture.shared] + [1] * (architecture.critic and not architecture.shared)
        if architecture.soft:
            heads = [self.actions.outputs + self.actions.numbers]
        self.towers: list[Any]
        normalised = [False, architecture.normalize_critic]
        if use_torch or architecture.needs_torch or device != "cpu":
            from rl_cluster.networks.torch_tower import TorchTower

            self.towers = [
                TorchTower(architecture, self.normaliser, outputs, device, workdir, seed + i, normalised[i])
                for i, outputs in enumerate(heads)
            ]
        else:
            self.towers = [
                (NormalisedTower if normalised[i] else DenseTower)(architecture, self.observations.width, outputs)
                for i, outputs in enumerate(heads)
            ]
        shared_log_stds = 0 if architecture.soft else self.actions.numbers
        self.size = sum(tower.size for tower in self.towers) + shared_log_stds
        self.encoded_width = self.towers[0].shape.pairs[0][0]
        self.twins = None
        if architecture.soft and architecture.critic:
            self.twins = TwinCritics(architecture, self.encoded_width, self.actions)
            self.size += self.twins.size
        if self.size > MAX_WEIGHTS:
            raise JobError(f"the network has {self.size:,} weights; the limit is {MAX_WEIGHTS:,}")
        self.log_stds = slice(self.towers[0].size, self.towers[0].size + shared_log_stds)
        self.actor, self.critic = slice(0, self.log_stds.stop), slice(self.log_stds.stop, self.size)
        self._places = [slice(0, self.log_stds.start), self.critic]
        self.state_size = sum(tower.state_size for tower in self.towers)
        self.weights = np.zeros(self.size, np.float32)
        if self.twins:
            self.twins.bind(self.weights[self.critic])

    def initial_weights(self, log_std: float) -> np.ndarray:
        """Small policy outputs make the first policy nearly uniform. Call before `load`."""
        rng, weights = np.random.default_rng(self.seed), np.full(self.size, log_std, np.float32)
        gains = [
            np.r_[np.full(self.actions.outputs, 0.01), np.ones(int(self.architecture.shared))],
            np.zeros(1) if self.architecture.normalize_critic else np.ones(1),
        ]
        if self.architecture.soft:
            gains[0] = gains[0][:1]
        for tower, place, gain in zip(self.towers, self._places, gains, strict=False):
            weights[place] = tower.initial(rng, gain)
        if self.twins:
            weights[self.critic] = self.twins.initial(rng)
        return weights

    def frozen(self) -> np.ndarray:
        """A mask of the weights that the user's trunk has frozen."""
        mask = np.zeros(self.size, bool)
        for tower, place in zip(self.towers, self._places, strict=False):
            mask[place] = tower.frozen()
        return mask

    def _dense_matrices(self) -> list[list[MatrixPlace]]:
        """By tower. A tower's dense layers come last in its weights."""
        towers = zip(self.towers, self._places, strict=False)
        return [tower.shape.matrices(place.stop - tower.shape.size) for tower, place in towers]

    def hidden_matrices(self) -> list[MatrixPlace]:
        """Those that Muon suits: into each hidden layer, but not from one-hot inputs alone or from only a few."""
        first = 0 if self.observations.numbers >= FEWEST_MUON_INPUTS else 1
        return [matrix for matrices in self._dense_matrices() for matrix in matrices[first:-1]]

    @cached_property
    def policy_head(self) -> slice:
        """The policy's last layer, and the log standard deviations."""
        return slice(self._dense_matrices()[0][-1].start, self.actor.stop)

    def load(self, weights: np.ndarray) -> None:
        if len(weights) != self.size:
            raise JobError(f"the saved network has {len(weights):,} weights, and the one built here has {self.size:,}")
        self.weights[:] = weights
        for tower, place in zip(self.towers, self._places, strict=False):
            if not hasattr(tower, "layers"):
                tower.bind(self.weights[place])
            tower.refresh()

    def move(self, change: np.ndarray, part: slice = slice(None)) -> None:
        self.weights[part] += change
        for tower in self.towers:
            tower.refresh()

    def rescale_values(self, scale: float, shift: float) -> None:
        """Makes a critic that has layers of its own say `scale` times as much, plus `shift`, by its last layer."""
        self.weights[-1 - self.architecture.hidden[-1] :] *= scale
        self.move(np.array([shift], np.float32), slice(-1, None))

    def forward(
        self,
        features: Features,
        memory: Memory | None = None,
        *,
        actor: bool = True,
        critic: bool = True,
        track: bool = False,
    ) -> Outputs:
        """With `track`, `backward` and `tangent` may follow. `state` is whole only if every tower ran."""
        outputs, states, vector = [None, None], [], self.normaliser.vector(features)
        for i, tower in enumerate(self.towers):
            if critic if i else actor or self.architecture.shared:
                own = memory and memory._replace(
                    state=memory.state[:, i * tower.state_size : (i + 1) * tower.state_size]
                )
                outputs[i], state = tower.forward(vector, features, own, track)
                states.append(state)
        policy: Any = outputs[0]
        value: Any = outputs[0] if self.architecture.shared else outputs[1]
        if actor and self.architecture.soft:
            policy = SquashedDistribution(self.actions, policy, features.get(MASK))
        elif actor:
            policy = Distribution(self.actions, policy, self.weights[self.log_stds].copy(), features.get(MASK))
        return Outputs(policy, None if value is None else value[:, -1], np.hstack(states) if memory else None)

    def encode(self, features: Features, track: bool = False) -> np.ndarray:
        """What the policy's dense layers take in, as twin critics do too."""
        return self.towers[0].encode(self.normaliser.vector(features), features, track)

    def values(self, features: Features, memory: Memory | None) -> np.ndarray:
        """Twin critics value the policy's likeliest action."""
        if not self.twins:
            return self.forward(features, memory, actor=False).values
        rows = self.forward(features).policy.mode()
        numbers, choices = rows[:, self.actions.groups :], self.actions.one_hot(rows)
        return self.twins.values(self.encode(features), numbers, choices).mean(0)

    def backward(self, policy_gradients: np.ndarray | None, value_gradients: np.ndarray | None = None) -> np.ndarray:
        """The gradient, from the loss's derivatives by the distribution's parameters and by the values."""
        gradient = np.zeros(self.size, np.float32)
        if policy_gradients is not None:
            gradients = policy_gradients[:, : self.actions.outputs]
            if self.actions.numbers:
                gradient[self.log_stds] = policy_gradients[:, self.actions.outputs :].sum(0)
            if self.architecture.shared:
                gradients = np.column_stack(
                    [gradients, np.zeros(len(gradients), np.float32) if value_gradients is None else value_gradients]
                )
            self.towers[0].backward(gradients, gradient[self._places[0]])
        if value_gradients is not None and not self.architecture.shared:
            self.towers[1].backward(value_gradients[:, None], gradient[self.critic])
        return gradient

    def tangent(self, direction: np.ndarray) -> np.ndarray:
        """How the distribution's parameters change as the policy's weights move along `direction`."""
        change = self.towers[0].tangent(direction[self._places[0]])[:, : self.actions.outputs]
        return np.hstack([change, np.broadcast_to(direction[self.log_stds], (len(change), self.actions.numbers))])
