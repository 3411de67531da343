"""The trunk, or features extractor, before the dense layers: a CNN or the user's own module, then an LSTM."""

from typing import Any

import torch
from torch import Tensor, nn

from rl_cluster.envs.loading import check_arguments, resolve, users_code
from rl_cluster.envs.observations import VECTOR, ObservationCodec
from rl_cluster.envs.spaces import assemble
from rl_cluster.errors import JobError
from rl_cluster.networks.architecture import Architecture
from rl_cluster.variables import expanded

BOTTLENECK_WIDTH = 64


def channels_first(images: Tensor, layout: str) -> Tensor:
    if layout == "hw":
        return images[:, None]
    if layout == "shwc":
        return images.permute(0, 1, 4, 2, 3).flatten(1, 2)
    return images.permute(0, 3, 1, 2) if layout == "hwc" else images


def convolutions(channels: int, side: int) -> nn.Sequential:
    if side >= 36:  # The Nature CNN of Mnih et al. (2015), which needs 36 pixels a side.
        layers = [nn.Conv2d(channels, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
    else:
        layers = [nn.Conv2d(channels, 16, 3, 1 if side < 16 else 2, 1), nn.Conv2d(16, 32, 3, 2, 1)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, 2**0.5)
        nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU(inplace=True))))


def bottleneck(inputs: int) -> nn.Sequential:
    """Among thousands of convolution outputs, a critic would hardly notice its action inputs (Yarats et al., 2021)."""
    return nn.Sequential(nn.Linear(inputs, BOTTLENECK_WIDTH), nn.LayerNorm(BOTTLENECK_WIDTH), nn.Tanh())


class ImageEncoder(nn.Module):
    """Each image through convolutions of its own, and perhaps a bottleneck, joined with the vector."""

    def __init__(self, codec: ObservationCodec, narrow: bool) -> None:
        super().__init__()
        self.layouts = {name: layout for name, (_, layout) in codec.images.items()}
        shapes = [channels_first(torch.zeros(1, *leaf.shape), layout).shape for leaf, layout in codec.images.values()]
        self.stacks = nn.ModuleList(convolutions(shape[1], min(shape[2:])) for shape in shapes)
        self.bottlenecks = nn.ModuleList(
            bottleneck(stack(torch.zeros(shape)).numel()) if narrow else nn.Identity()
            for stack, shape in zip(self.stacks, shapes, strict=True)
        )
        self.has_vector = codec.width > 0

    def forward(self, features: dict[str, Tensor]) -> Tensor:
        # Flattened in the order in which they lie in memory: channels last.
        parts = [
            narrowed(stack(channels_first(features[name], layout)).permute(0, 2, 3, 1).flatten(1))
            for stack, narrowed, (name, layout) in zip(self.stacks, self.bottlenecks, self.layouts.items(), strict=True)
        ]
        parts += [features[VECTOR]] * self.has_vector
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


class UserEncoder(nn.Module):
    """Hands the user's module a batch that is nested as the observation space is."""

    def __init__(self, architecture: Architecture, codec: ObservationCodec, workdir: str) -> None:
        super().__init__()
        self.codec = codec
        make = resolve(architecture.trunk, workdir, "network.trunk")
        given = expanded(architecture.trunk_kwargs, "network.trunk_kwargs")
        kwargs = check_arguments("network.trunk_kwargs", make, codec.space, **given)
        self.module = make(codec.space, **kwargs)
        if not isinstance(self.module, nn.Module):
            raise JobError(f"network.trunk should make a torch.nn.Module, not a {type(self.module).__name__}")

    def forward(self, features: dict[str, Tensor]) -> Tensor:
        parts = {leaf.path: features[name] for name, (leaf, _) in self.codec.images.items()}
        for leaf, columns in self.codec.columns:
            part = features[VECTOR][:, columns]
            parts[leaf.path] = part if leaf.name in self.codec.one_hot else part.reshape(-1, *leaf.shape)
        return self.module(assemble(self.codec.space, parts.get))


class Trunk(nn.Module):
    def __init__(self, architecture: Architecture, codec: ObservationCodec, workdir: str) -> None:
        super().__init__()
        sample = {name: torch.zeros(2, *leaf.shape) for name, (leaf, _) in codec.images.items()}
        with users_code("building network.trunk"), torch.no_grad():
            own = UserEncoder(architecture, codec, workdir) if architecture.trunk else None
            self.encoder = ImageEncoder(codec, architecture.soft) if own is None else own
            encoded = self.encoder.eval()(sample | {VECTOR: torch.zeros(2, codec.width)})
        if not isinstance(encoded, Tensor) or encoded.ndim != 2 or len(encoded) != 2:
            raise JobError("network.trunk should return one tensor of shape [batch, features]")
        self.width, size = encoded.shape[1], architecture.lstm_size
        self.state_size = 2 * size
        if size:
            # Thousands of convolution outputs would saturate the LSTM's gates.
            wide = self.width > 4 * size
            self.projection = nn.Sequential(nn.Linear(self.width, 4 * size), nn.ReLU()) if wide else nn.Identity()
            self.lstm = nn.LSTMCell(min(self.width, 4 * size), size)
            self.width = self.lstm.input_size + size
            nn.init.orthogonal_(self.lstm.weight_ih)
            nn.init.orthogonal_(self.lstm.weight_hh)
            nn.init.ones_(self.lstm.bias_hh[size : 2 * size])  # A forget-gate bias of 1 keeps the cell state at first.

    def forward(self, features: dict[str, Tensor], state: Any, starts: Tensor | None) -> tuple[Tensor, Any]:
        encoded = self.encoder(features)
        if not self.state_size:
            return encoded, None
        encoded = self.projection(encoded)
        hidden, cell = state.split(self.lstm.hidden_size, 1)
        if starts is None:
            hidden, cell = self.lstm(encoded, (hidden, cell))
            outputs = hidden
        else:
            steps = []
            inputs, keeps = encoded.view(*starts.shape, -1), (~starts).float()[..., None]
            for step, keep, resets in zip(inputs, keeps, starts.any(1).tolist(), strict=True):
                hidden, cell = self.lstm(step, (hidden * keep, cell * keep) if resets else (hidden, cell))
                steps.append(hidden)
            outputs = torch.cat(steps)
        # A skip connection around the LSTM, so that what needs no memory is learned as fast as without it.
        return torch.cat([encoded, outputs], 1), torch.cat([hidden, cell], 1)
