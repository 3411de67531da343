"""A trunk and the dense layers under torch's autograd, behind the same flat arrays as `DenseTower`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_cluster.envs.observations import VECTOR, Features
from rl_cluster.errors import JobError
from rl_cluster.networks.architecture import Architecture
from rl_cluster.networks.dense import ACTIVATIONS, DenseShape, Memory, normalised_relu, run_dense
from rl_cluster.networks.normaliser import Normaliser, standardised
from rl_cluster.networks.trunks import Trunk


def require_cuda() -> None:
    if not torch.cuda.is_available():
        raise JobError("gpus_per_worker is set, but torch finds no CUDA device here")


class TorchTower:
    def __init__(
        self,
        architecture: Architecture,
        normaliser: Normaliser,
        outputs: int,
        device: str,
        workdir: str,
        seed: int,
        normalised: bool = False,
    ) -> None:
        if device == "cuda":
            require_cuda()
        self.normaliser, self.device = normaliser, device
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            # Always in evaluation mode: dropout or batch statistics would make the policy that
            # learns differ from the one that acted.
            self.trunk = Trunk(architecture, normaliser.codec, workdir).eval().to(device)
        # Convolutions are much faster with channels last in memory. A user's module may count on the usual order.
        self._memory_formats = {
            name: torch.channels_last if layout == "chw" and not architecture.trunk else torch.contiguous_format
            for name, layout in architecture.images.items()
        }
        self.state_size = self.trunk.state_size
        self.shape = DenseShape([self.trunk.width, *architecture.hidden, outputs], architecture.bias)
        self.activation = normalised_relu if normalised else getattr(torch, architecture.activation)
        self._host_activation = normalised_relu if normalised else ACTIVATIONS[architecture.activation]
        self.tensors = [
            *self.trunk.parameters(),
            *(b for b in self.trunk.buffers() if b.dtype == torch.float32),
        ]
        self.trunk_size = sum(tensor.numel() for tensor in self.tensors)
        self.size = self.trunk_size + self.shape.size

    def initial(self, rng: np.random.Generator, output_gains: np.ndarray) -> np.ndarray:
        trunk = [tensor.detach().cpu().numpy().ravel() for tensor in self.tensors]
        return np.concatenate([*trunk, self.shape.initial(rng, output_gains)])

    def frozen(self) -> np.ndarray:
        """Which of the weights must never move: the trunk's buffers, and its parameters that want no gradient."""
        flags = [not tensor.requires_grad for tensor in self.tensors]
        return np.repeat([*flags, False], [*(tensor.numel() for tensor in self.tensors), self.shape.size])

    def bind(self, weights: np.ndarray) -> None:
        self.host = torch.from_numpy(weights)
        self.flat = self.host.to(self.device)
        for tensor, view in zip(self.tensors, self._trunk_views(self.flat), strict=True):
            tensor.data = view
        self._host_layers = self.shape.views(weights[self.trunk_size :])
        self.layers = [
            (matrix.detach().requires_grad_(), bias if bias is None else bias.detach().requires_grad_())
            for matrix, bias in self.shape.views(self.flat[self.trunk_size :])
        ]

    def _trunk_views(self, flat: Tensor) -> list[Tensor]:
        parts = flat[: self.trunk_size].split([tensor.numel() for tensor in self.tensors]) if self.tensors else []
        return [part.view(tensor.shape) for part, tensor in zip(parts, self.tensors, strict=True)]

    def _trained(self, flat: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that learn, and the part of `flat` that matches each."""
        tensors: list[Any] = [*self.tensors, *(tensor for layer in self.layers for tensor in layer)]
        dense = self.shape.views(flat[self.trunk_size :])
        views: list[Any] = [*self._trunk_views(flat), *(view for layer in dense for view in layer)]
        learns = [i for i, tensor in enumerate(tensors) if tensor is not None and tensor.requires_grad]
        return [tensors[i] for i in learns], [views[i] for i in learns]

    def refresh(self) -> None:
        if self.flat is not self.host:
            self.flat.copy_(self.host)

    def _tensor(self, array: Any) -> Any:
        return None if array is None else torch.from_numpy(np.asarray(array)).to(self.device)

    def compute(self, features: dict[str, Tensor], state: Any, starts: Any) -> tuple[Tensor, Any]:
        """The whole tower on tensors: raw features in, outputs and the new recurrent state out."""
        shift, scale = (self._tensor(part[VECTOR]) for part in (self.normaliser.shift, self.normaliser.scale))
        vector = standardised(features[VECTOR], shift, scale, float(self.normaliser.bound))
        encoded, state = self._encode(vector, features, state, starts)
        return run_dense(self.layers, encoded, self.activation)[-1], state

    def _encode(self, vector: Tensor, images: dict[str, Tensor], state: Any, starts: Any) -> tuple[Tensor, Any]:
        inputs = {VECTOR: vector}
        for name, memory_format in self._memory_formats.items():
            image = images[name].contiguous(memory_format=memory_format).to(torch.float32, copy=True)
            inputs[name] = image.sub_(float(self.normaliser.shift[name])).mul_(float(self.normaliser.scale[name]))
        return self.trunk(inputs, state, starts)

    def encode(self, vector: np.ndarray, raw: Features, track: bool) -> np.ndarray:
        """The trunk alone. With `track`, `backward` then takes the gradients at its outputs."""
        with torch.set_grad_enabled(track):
            images = {name: self._tensor(raw[name]) for name in self._memory_formats}
            encoded = self._encode(self._tensor(vector), images, None, None)[0]
        if track:
            self.tracked = encoded
        return encoded.numpy(force=True)

    def forward(self, vector: np.ndarray, raw: Features, memory: Memory | None, track: bool) -> tuple[np.ndarray, Any]:
        """As `compute`, but in NumPy wherever that is quicker and no derivative is wanted."""
        with torch.set_grad_enabled(track):
            images = {name: self._tensor(raw[name]) for name in self._memory_formats}
            encoded, state = self._encode(self._tensor(vector), images, *map(self._tensor, memory or (None, None)))
            state = None if state is None else state.numpy(force=True)
            if not track and self.flat is self.host:
                return run_dense(self._host_layers, encoded.numpy(force=True), self._host_activation)[-1], state
            outputs = run_dense(self.layers, encoded, self.activation)[-1]
        if track:
            self.tracked = outputs
            self._vjp: Any = None
        return outputs.numpy(force=True), state

    def backward(self, output_gradients: np.ndarray, weight_gradient: np.ndarray) -> None:
        tensors, views = self._trained(torch.from_numpy(weight_gradient))
        parts = torch.autograd.grad(
            self.tracked, tensors, self._tensor(output_gradients), retain_graph=True, materialize_grads=True
        )
        for view, part in zip(views, parts, strict=True):
            view.copy_(part)

    def tangent(self, direction: np.ndarray) -> np.ndarray:
        # Jᵀu is linear in u, so differentiating it by u along the direction gives J·direction.
        tensors, views = self._trained(self._tensor(direction))
        if self._vjp is None:
            cotangent = torch.zeros_like(self.tracked, requires_grad=True)
            products = torch.autograd.grad(self.tracked, tensors, cotangent, create_graph=True, materialize_grads=True)
            self._vjp = cotangent, products
        cotangent, products = self._vjp
        return torch.autograd.grad(products, cotangent, views, retain_graph=True)[0].cpu().numpy()
