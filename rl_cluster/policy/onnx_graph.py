"""A policy as one torch module, from raw observations to valid actions, for export."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_cluster.envs.observations import MASK, VECTOR
from rl_cluster.envs.spaces import Leaf, leaves_of
from rl_cluster.networks.distribution import ILLEGAL
from rl_cluster.networks.squashed import bounded_log_std
from rl_cluster.policy.policy import Policy

# The noise of a policy that samples, named for the ONNX operators that draw it.
UNIFORM, NORMAL = "RandomUniform", "RandomNormal"
# Gumbel noise is infinite at 0 and at 1, and a legal action would then lose to an illegal one.
SMALLEST_UNIFORM = 2.0**-24


class PolicyGraph(nn.Module):
    """Takes tensors in the order of `input_names` and then `noise`, a row for each observation.

    The policy must have been loaded with `use_torch=True`.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        network, self.exploration = policy.network, policy.exploration
        self.observations, self.actions, self.tower = network.observations, network.actions, network.towers[0]
        self.trunk = self.tower.trunk  # torch's exporter finds weights only through attributes.
        source, recurrent = network.architecture.mask_source, self.tower.state_size > 0
        # The inputs that together make the mask: the shape of a row, and the type.
        self.masks: dict[str, tuple[tuple[int, ...], Any]] = {MASK: ((self.actions.mask_size,), bool)} if source else {}
        if source == "observation":
            leaves = [leaf for leaf in leaves_of(self.observations.space, "observation") if leaf.path[0] == MASK]
            self.masks = {self.port(leaf): (leaf.shape, leaf.space.dtype) for leaf in leaves}
        seen = [self.port(leaf) for leaf in self.observations.leaves]
        self.input_names = seen + [name for name in self.masks if name not in seen] + ["state"] * recurrent
        self.output_names = [self.port(leaf, "action") for leaf, _ in self.actions.columns] + ["next_state"] * recurrent
        self.std, self.squashes = np.exp(network.weights[network.log_stds]), network.architecture.soft
        # The first uniform number decides whether to explore, and each logit has one of the others.
        widths = {UNIFORM: self.actions.groups and 1 + self.actions.exists.size, NORMAL: self.actions.numbers}
        self.noise = {name: width for name, width in widths.items() if width and not policy.greedy}

    @staticmethod
    def port(leaf: Leaf, root: str = "observation") -> str:
        """The name of a leaf's input or output."""
        return ".".join([root, *map(str, leaf.path)])

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip([*self.input_names, *self.noise], tensors, strict=True))
        features = {name: inputs[self.port(leaf)] for name, (leaf, _) in self.observations.images.items()}
        columns = [self._encoded(leaf, inputs[self.port(leaf)]) for leaf, _ in self.observations.columns]
        features[VECTOR] = torch.cat(columns, 1) if columns else torch.zeros(tensors[0].shape[0], 0)
        outputs, state = self.tower.compute(features, inputs.get("state"), None)
        split = self.actions.groups * self.actions.options
        numbers = outputs[:, split : self.actions.outputs]
        if NORMAL in inputs:
            own = bounded_log_std(outputs[:, self.actions.outputs :], torch.tanh) if self.squashes else None
            numbers = numbers + (torch.tensor(self.std) if own is None else own.exp()) * inputs[NORMAL]
        numbers = numbers.tanh() if self.squashes else numbers
        parts = [numbers.double()] if self.actions.numbers else []
        if split:
            parts.insert(0, self._discrete_actions(outputs[:, :split], inputs).double())
        rows = torch.cat(parts, 1)
        actions = [self._decoded(leaf, rows[:, part]) for leaf, part in self.actions.columns]
        return (*actions, state) if self.tower.state_size else tuple(actions)

    def _encoded(self, leaf: Leaf, values: Tensor) -> Tensor:
        values = values.reshape(values.shape[0], leaf.size)
        if leaf.name in self.observations.origins:
            values = values.double() - torch.tensor(self.observations.origins[leaf.name])
        if leaf.name not in self.observations.one_hot:
            return values.float()
        starts, counts = self.observations.one_hot[leaf.name]
        elements = np.repeat(np.arange(leaf.size), counts)
        categories = np.concatenate([start + np.arange(count) for start, count in zip(starts, counts, strict=True)])
        return (values.long().index_select(1, torch.tensor(elements)) == torch.tensor(categories)).float()

    def _discrete_actions(self, logits: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        exists = self.actions.exists.ravel()
        legal = torch.tensor(exists)
        if self.masks:
            flags = torch.cat([inputs[name].float().reshape(logits.shape[0], -1) for name in self.masks], 1)
            legal = legal & (flags.index_select(1, torch.tensor(np.cumsum(exists) - 1)) > 0)
        if UNIFORM in inputs:
            logits = self._with_noise(logits, inputs[UNIFORM])
        logits = torch.where(legal, logits, float(ILLEGAL))
        return logits.reshape(-1, self.actions.groups, self.actions.options).argmax(-1)

    def _with_noise(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """The Gumbel-max trick: the argmax of the result is a sample, as in `Distribution.sample`."""
        gumbel = -torch.log(-torch.log(uniform[:, 1:].clamp(SMALLEST_UNIFORM, 1 - SMALLEST_UNIFORM)))
        if not self.exploration:
            return logits + gumbel
        epsilon, temperature = map(float, self.exploration)
        return torch.where(uniform[:, :1] < epsilon, gumbel, logits + temperature * gumbel)

    def _decoded(self, leaf: Leaf, rows: Tensor) -> Tensor:
        dtype: Any = torch.from_numpy(np.zeros(1, leaf.space.dtype)).dtype
        return self.actions.values(leaf, rows, torch.tensor).to(dtype).reshape(rows.shape[0], *leaf.shape)
