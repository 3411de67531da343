"""A trained policy, for use in the user's own program."""

from typing import Any

import numpy as np

from rl_cluster.envs.actions import flat_mask, stacked_masks
from rl_cluster.envs.observations import MASK, Features
from rl_cluster.envs.spaces import check_tuples
from rl_cluster.errors import JobError, NonFinite
from rl_cluster.maths.moments import Statistics
from rl_cluster.networks.dense import Memory
from rl_cluster.networks.distribution import Exploration
from rl_cluster.networks.network import Network
from rl_cluster.networks.normaliser import return_scale


class Policy:
    """Raw observations in, valid actions out. Bad input raises a ValueError."""

    def __init__(
        self,
        network: Network,
        weights: np.ndarray,
        statistics: Statistics,
        exploration: Exploration | None = None,
        seed: int | None = None,
        greedy: bool = True,
    ) -> None:
        self.greedy = greedy  # The default for `act`; Stable-Baselines3 calls it `deterministic`.
        self.network, self.statistics, self.exploration = network, statistics, exploration
        self.observation_space = network.architecture.observation_space
        self.action_space = network.architecture.action_space
        self.rng = np.random.default_rng(seed)
        network.load(weights)
        network.normaliser.load(statistics)
        self._state: np.ndarray | None = None

    def reset(self, ended: Any = None) -> None:
        """Clears the recurrent state: all of it, or the rows of a batch for which `ended` is true."""
        if ended is None:
            self._state = None
        elif self._state is not None:
            self._state[np.asarray(ended, bool)] = 0

    def act(self, observation: Any, action_mask: Any = None, *, greedy: bool | None = None) -> Any:
        """One observation gives one action. A batch, as a list or stacked, gives stacked actions."""
        features, single = self._features(observation)
        if self.network.architecture.mask_source or action_mask is not None:
            features[MASK] = self._legal(observation, action_mask, single, len(next(iter(features.values()))))
        memory = self._memory(features)
        outputs = self.network.forward(features, memory, critic=memory is not None)
        self._state = outputs.state
        greedy = self.greedy if greedy is None else greedy
        rows = outputs.policy.mode() if greedy else outputs.policy.sample(self.rng, self.exploration)
        return self.network.actions.each(rows)[0] if single else self.network.actions.stacked(rows)

    def value(self, observation: Any) -> Any:
        """The critic's estimate, in the environment's own units. The recurrent state stays as it is."""
        if not self.network.architecture.critic:
            raise JobError("this policy was trained without a critic")
        features, single = self._features(observation)
        values = self.network.values(features, self._memory(features)) * return_scale(self.statistics)
        return float(values[0]) if single else values

    def _memory(self, features: Features) -> Memory | None:
        if not self.network.state_size:
            return None
        count = len(next(iter(features.values())))
        if self._state is None:
            return Memory(np.zeros((count, self.network.state_size), np.float32))
        if len(self._state) != count:
            raise JobError(f"the batch size went from {len(self._state)} to {count}; call reset() first")
        return Memory(self._state)

    def _is_single(self, observation: Any) -> bool:
        try:
            return all(leaf.pick(observation).shape == leaf.shape for leaf in self.network.observations.leaves)
        except JobError:
            return False

    def _is_list(self, observation: Any) -> bool:
        return isinstance(observation, list) and len(observation) > 0 and self._is_single(observation[0])

    def _features(self, observation: Any) -> tuple[Features, bool]:
        codec, single = self.network.observations, False
        listed = self._is_list(observation)
        for item in observation if listed else [observation]:
            check_tuples(codec.space, item)
        if listed:
            parts = {leaf.name: np.stack([leaf.take(item) for item in observation]) for leaf in codec.leaves}
        else:
            parts = {leaf.name: leaf.pick(observation) for leaf in codec.leaves}
            rows = () if isinstance(observation, list) else parts[codec.leaves[0].name].shape[:1]
            if not rows or any(parts[leaf.name].shape != (*rows, *leaf.shape) for leaf in codec.leaves):
                parts, single = {leaf.name: leaf.take(observation)[None] for leaf in codec.leaves}, True
        try:
            return codec.encode(parts), single
        except NonFinite as error:
            raise JobError(str(error)) from None

    def _legal(self, observation: Any, mask: Any, single: bool, count: int) -> np.ndarray:
        source = self.network.architecture.mask_source
        if mask is None and source == "observation":
            items = observation if self._is_list(observation) else [observation]
            if all(MASK in item for item in items):
                mask = [item[MASK] for item in items] if items is observation else observation[MASK]
        if mask is None:
            where = {"info": "info['action_mask']", "method": "env.action_masks()"}.get(str(source), "the mask")
            raise JobError(f"this policy was trained with an action mask: pass {where} as action_mask")
        masks = [flat_mask(mask)] if single else stacked_masks(mask)
        if len(masks) != count:
            raise JobError(f"action_mask has {len(masks)} rows for {count} observations")
        return self.network.actions.legal(masks)
