"""The network that a job and its spaces call for, with nothing left to `auto`."""

from dataclasses import dataclass, field, fields
from typing import Any

from gymnasium import spaces

from rl_cluster.envs.observations import ObservationCodec, Origins, image_layout
from rl_cluster.envs.spaces import describe, leaves_of, rebuild
from rl_cluster.envs.task import Task
from rl_cluster.errors import JobError
from rl_cluster.job import Job
from rl_cluster.job_file import plain
from rl_cluster.variables import escaped

SPACES = ("observation_space", "action_space")


@dataclass(frozen=True)
class Architecture:
    """Stored in every checkpoint, so that new defaults never change an old policy."""

    observation_space: Any
    action_space: Any
    mask_source: str | None
    images: dict[str, str]
    hidden: list[int]
    activation: str
    bias: bool
    critic: bool
    shared: bool
    lstm_size: int
    trunk: Any
    trunk_kwargs: dict[str, Any]
    normalize_critic: bool = False
    soft: bool = False  # A soft actor-critic's: the policy is squashed, and twin critics value actions.
    origins: Origins = field(default_factory=dict)

    @property
    def needs_torch(self) -> bool:
        return bool(self.images or self.lstm_size or self.trunk)

    @property
    def critic_has_hidden_layers(self) -> bool:
        """Of its own, that is."""
        return bool(self.critic and self.hidden and not self.shared)

    def observation_codec(self) -> ObservationCodec:
        return ObservationCodec(self.observation_space, self.images, self.mask_source, self.origins)

    def to_json(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return plain(values | {name: describe(values[name], own_order=True) for name in SPACES} | {"variables": True})

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Architecture":
        stored = dict(stored)
        if not stored.pop("variables", False):  # To release 0.1.0, `${NAME}` was text.
            stored |= {key: escaped(stored[key]) for key in ("trunk", "trunk_kwargs")}
        return Architecture(**stored | {name: rebuild(stored[name]) for name in SPACES})

    def check_fits(self, task: Task) -> None:
        """Refuses an environment that this network was not built for."""
        for name in SPACES:
            ours, theirs = getattr(self, name), getattr(task, name)
            if _outline(ours, name) != _outline(theirs, name):
                raise JobError(f"the policy was trained with the {name} {ours}, but the environment has {theirs}")
        if self.mask_source != task.mask_source:
            raise JobError(
                f"the policy had its action_mask from {self.mask_source}; this environment, from {task.mask_source}"
            )

    def __str__(self) -> str:
        parts = [f"{name} as {layout} image" for name, layout in self.images.items()]
        parts += ["your trunk"] * bool(self.trunk) + [f"lstm {self.lstm_size}"] * bool(self.lstm_size)
        dense = f"{'x'.join(map(str, self.hidden))} {self.activation}" if self.hidden else "linear"
        parts.append(dense if self.bias else "table")
        parts += ["normalised critic"] * self.normalize_critic
        parts += [f"action_mask from {self.mask_source}"] * bool(self.mask_source)
        return ", ".join(parts)


def _outline(space: Any, name: str) -> Any:
    """All that a network depends on: not the bounds of observations, which it never reads."""
    if name == "action_space":
        return describe(space)
    return [
        (leaf.path, leaf.shape if isinstance(leaf.space, spaces.Box) else describe(leaf.space))
        for leaf in leaves_of(space, name)
    ]


def design(job: Job, task: Task, source: Architecture | None = None) -> Architecture:
    """`source` is the network of `init_from`. It settles what `algorithm: auto` may have chosen for that run."""
    network, method = job.network, job.method
    leaves = leaves_of(task.observation_space, "observation")
    is_open = network.kind == network.image_layout == "auto"
    is_dense = network.kind == "mlp" or (source and is_open and not source.images)
    layouts = {} if is_dense else {leaf.name: image_layout(leaf, network.image_layout) for leaf in leaves}
    codec = ObservationCodec(task.observation_space, {k: v for k, v in layouts.items() if v}, task.mask_source)
    leaves, images = codec.leaves, {name: layout for name, (_, layout) in codec.images.items()}
    if not images and (network.kind == "cnn" or network.image_layout != "auto"):
        raise JobError(
            "network: kind: cnn and image_layout need an image, and none is in use. An image is a Box of "
            "2 to 4 axes that is uint8, or one of 3 axes for which you set image_layout"
        )
    table = network.kind == "table"
    if table and not (len(leaves) == 1 and isinstance(leaves[0].space, spaces.Discrete)):
        raise JobError(f"network.kind: table needs a Discrete observation, not {task.observation_space}")

    if network.hidden != "auto":
        hidden = list(network.hidden)
    elif table or (not method.uses_gradients and network.kind != "mlp"):
        hidden = []
    elif method.soft_network:
        hidden = [128, 128]
    elif any(leaf.size > 4096 for leaf in leaves if leaf.name in images):
        hidden = [512]
    else:
        hidden = [64] if images or network.trunk else [64, 64]
    lstm_size = (network.lstm_size or 64) if network.kind == "lstm" else 0
    # A trunk is expensive enough to share; small dense networks learn better apart.
    shared = bool(images or lstm_size or network.trunk) if network.shared == "auto" else network.shared
    shared = shared and method.has_critic and not method.separate_critic
    activation = source.activation if source else "relu" if images or method.soft_network else "tanh"
    normalize_critic = bool(source and source.normalize_critic)
    if network.normalize_critic != "auto":
        normalize_critic = network.normalize_critic
    return Architecture(
        observation_space=task.observation_space,
        action_space=task.action_space,
        mask_source=task.mask_source,
        images=images,
        hidden=hidden,
        activation=activation if network.activation == "auto" else network.activation,
        bias=not table,
        critic=method.has_critic,
        shared=shared,
        lstm_size=lstm_size,
        trunk=network.trunk,
        trunk_kwargs=network.trunk_kwargs,
        normalize_critic=normalize_critic,
        soft=method.soft_network,
        origins=source.origins if source else task.origins if job.normalize_observations else {},
    )
