"""A greedy policy as one torch module, from raw observations to valid actions, for export."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_cluster.agent.distribution import ILLEGAL
from rl_cluster.agent.network import Network
from rl_cluster.envs.observations import MASK, VECTOR
from rl_cluster.envs.spaces import Leaf, leaves_of


class PolicyGraph(nn.Module):
    """Takes tensors in the order of `input_names`, a row for each observation. The network must be under torch."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.observations, self.actions, self.tower = network.observations, network.actions, network.towers[0]
        self.trunk = self.tower.trunk  # The exporter finds weights through attributes.
        source, recurrent = network.architecture.mask_source, self.tower.state_size > 0
        # The inputs that together make the mask: the shape of a row, and the type.
        self.masks: dict[str, tuple[tuple[int, ...], Any]] = {MASK: ((self.actions.mask_size,), bool)} if source else {}
        if source == "observation":
            leaves = [leaf for leaf in leaves_of(self.observations.space, "observation") if leaf.path[0] == MASK]
            self.masks = {self.port(leaf): (leaf.shape, leaf.space.dtype) for leaf in leaves}
        seen = [self.port(leaf) for leaf in self.observations.leaves]
        self.input_names = seen + [name for name in self.masks if name not in seen] + ["state"] * recurrent
        self.output_names = [self.port(leaf, "action") for leaf, _ in self.actions.columns] + ["next_state"] * recurrent

    @staticmethod
    def port(leaf: Leaf, root: str = "observation") -> str:
        """The name of a leaf's input or output."""
        return ".".join([root, *map(str, leaf.path)])

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.input_names, tensors, strict=True))
        features = {name: inputs[self.port(leaf)] for name, (leaf, _) in self.observations.images.items()}
        columns = [self._encoded(leaf, inputs[self.port(leaf)]) for leaf, _ in self.observations.columns]
        features[VECTOR] = torch.cat(columns, 1) if columns else torch.zeros(tensors[0].shape[0], 0)
        outputs, state = self.tower.compute(features, inputs.get("state"), None)
        split = self.actions.groups * self.actions.options
        parts = [outputs[:, split : self.actions.outputs].double()] if self.actions.numbers else []
        if split:
            parts.insert(0, self._choices(outputs[:, :split], inputs).double())
        rows = torch.cat(parts, 1)
        actions = [self._decoded(leaf, rows[:, place]) for leaf, place in self.actions.columns]
        return (*actions, state) if self.tower.state_size else tuple(actions)

    def _encoded(self, leaf: Leaf, values: Tensor) -> Tensor:
        values = values.reshape(values.shape[0], leaf.size)
        if leaf.name not in self.observations.one_hot:
            return values.float()
        firsts, counts = self.observations.one_hot[leaf.name]
        owners = np.repeat(np.arange(leaf.size), counts)
        meanings = np.concatenate([first + np.arange(count) for first, count in zip(firsts, counts, strict=True)])
        return (values.long().index_select(1, torch.tensor(owners)) == torch.tensor(meanings)).float()

    def _choices(self, logits: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        exists = self.actions.exists.ravel()
        legal = torch.tensor(exists)
        if self.masks:
            flags = torch.cat([inputs[name].float().reshape(logits.shape[0], -1) for name in self.masks], 1)
            legal = legal & (flags.index_select(1, torch.tensor(np.cumsum(exists) - 1)) > 0)
        logits = torch.where(legal, logits, float(ILLEGAL))
        return logits.reshape(-1, self.actions.groups, self.actions.options).argmax(-1)

    def _decoded(self, leaf: Leaf, rows: Tensor) -> Tensor:
        dtype: Any = torch.from_numpy(np.zeros(1, leaf.space.dtype)).dtype
        return self.actions.values(leaf, rows, torch.tensor).to(dtype).reshape(rows.shape[0], *leaf.shape)
