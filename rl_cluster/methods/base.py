"""What a method is: its settings, its worker half and its learner half. docs/own-methods.md walks through them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from pydantic import ConfigDict
from pydantic_core import to_jsonable_python

from rl_cluster.envs.loading import resolve
from rl_cluster.job import Auto, Constant, Count, Fraction, Job, Reference, Section
from rl_cluster.job_file import PYTHON_OBJECT
from rl_cluster.maths.moments import Statistics, merged
from rl_cluster.networks.architecture import Architecture
from rl_cluster.networks.distribution import Exploration, Noise
from rl_cluster.networks.network import Network
from rl_cluster.replay.ring import Ring
from rl_cluster.rollout import Episode, Rollout

Objective = Literal["start-value", "average-value", "average-reward"]
Schedule = Literal["constant", "linear", "decay"]
Metrics = dict[str, float]
State = dict[str, np.ndarray]
# Under `decay`, a setting falls with the root of the steps from here on, and the budget leaves it at least this share.
DECAY_STEPS, LEAST_SHARE = 500_000, 0.05


class Workload(NamedTuple):
    """All that a run's regime may depend on. It follows from job.yaml, whichever workers are alive."""

    workers: int  # Of a range, the most.
    envs_per_worker: int
    cheap_steps: bool = False
    worthwhile_steps: float = 0  # Of each environment. A push with fewer costs much beside the experience in it.


class Regime(NamedTuple):
    """How much experience makes a push, and how many pushes make an update."""

    rollout_steps: int | None  # Of each environment. None stands for whole episodes.
    pushes_per_update: int
    max_staleness: float = math.inf
    # Whether each update takes exactly that many pushes, which may have workers wait or push several.
    paced: bool = False


class Context(NamedTuple):
    """What the server knows, for both halves of a method."""

    version: int  # The number of updates behind the master weights.
    statistics: Statistics  # The moments of observations, returns and the like, over all workers.
    steps: int = 0
    workers: int = 1
    remaining: float = 1.0  # The fraction of the budget that is not spent.
    remaining_steps: float = 1.0  # Likewise of `stop.steps` alone, which the clock has no part in.

    def share(self, schedule: Schedule) -> float:
        """How much of a setting this schedule leaves by now."""
        if schedule == "decay":
            return max(LEAST_SHARE, self.remaining_steps) / math.sqrt(max(1, self.steps / DECAY_STEPS))
        return self.remaining if schedule == "linear" else 1.0


@dataclass
class Contribution:
    """What a worker half hands to the learner half."""

    payload: Any  # Such as a gradient or a rollout. None only asks for fresh weights.
    version: int  # Of the weights that it was computed from.
    metrics: Metrics = field(default_factory=dict)
    moments: Statistics = field(default_factory=dict)  # To merge into the shared statistics.

    def __post_init__(self) -> None:
        self.metrics = {name: float(value) for name, value in self.metrics.items()}


@dataclass(frozen=True)
class Setup:
    """What a half of a method is built from."""

    architecture: Architecture
    actor_size: int  # The policy's weights come first, and the critic's follow.
    workdir: str
    workload: Workload
    rng: np.random.Generator
    wants_gpu: bool = False

    def network(self, device: str = "cpu") -> Network:
        """A new network, whose weights are yet to be loaded."""
        return Network(self.architecture, self.workdir, device=device)

    def learning_device(self) -> str:
        """The server reserves no GPU, so a learner uses one only if the job has asked for some and one is in sight."""
        if not self.wants_gpu:
            return "cpu"
        import torch

        return "cuda" if torch.cuda.is_available() else "cpu"

    @cached_property
    def frozen(self) -> np.ndarray | None:
        """A mask of the weights that the user's trunk has frozen, if there are any."""
        return mask if self.architecture.trunk and (mask := self.network().frozen()).any() else None


class Acting(Protocol):
    """A worker's environments, which act with the weights that its network has now."""

    index: int
    noise: Noise | None  # What a worker half wants actions sampled with, in the place of independent noise.

    @property
    def ended(self) -> list[Episode]:
        """The episodes that have ended since the last push."""

    @property
    def compute_reward(self) -> Callable[..., Any] | None:
        """The environment's own, if it has goals."""

    def report(self, kind: str, message: str) -> None:
        """Tells the user of an incident."""

    def steps(self, count: int) -> Rollout: ...

    def episodes(self, count: int) -> Rollout: ...

    def restart_in_pairs(self) -> bool:
        """From new episodes on, each two environments get the same seeds, if they can be seeded one by one."""

    def greedy_returns(self, episodes: int) -> list[float]:
        """The environment's own totals of so many episodes, in which it takes the likeliest actions."""


M = TypeVar("M", bound="Method")


class WorkerRule(Generic[M]):
    """The worker half of a method. As it stands here, it pushes each rollout whole.

    Before each call, `network` has the master weights, and `method` has the settings that hold now.
    """

    def __init__(self, method: M, setup: Setup, network: Network) -> None:
        self.method, self.setup, self.network = method, setup, network

    def work(self, acting: Acting, context: Context, assignment: Any) -> Contribution:
        return Contribution(self.collect(acting, context), context.version)

    def collect(self, acting: Acting, context: Context) -> Rollout:
        if steps := self.regime.rollout_steps:
            return acting.steps(steps)
        return acting.episodes(self.method.episodes_of(acting.index, self.setup.workload))

    @property
    def regime(self) -> Regime:
        return self.method.regime(self.setup.workload)

    def forget(self) -> None:
        """Drops work that is half done, after a fault or after the server has gone back to a checkpoint."""


class Learner(Generic[M]):
    """The learner half of a method. It owns its optimiser and device, and keeps all that a resume needs in `state`.

    Its calls never overlap. With `own_clock`, `step` runs in a thread of its own while the server goes on answering.
    Without it, there is one step for each `receive`, before the reply.
    """

    own_clock: ClassVar[bool] = True

    def __init__(self, method: M, setup: Setup, state: State) -> None:
        self.method, self.setup, self.state = method, setup, state
        self.received: list[Contribution] = []
        self.rings: dict[str, Ring] = {}  # Like `state`, but for data that only grows. The server restores them.

    def receive(self, contributions: list[Contribution], context: Context) -> None:
        self.received += contributions

    def take(self) -> list[Contribution]:
        received, self.received = self.received, []
        return received

    def is_due(self, context: Context) -> bool:
        """Whether `step` has work to do. It is called again and again for as long as this holds."""
        return bool(self.received)

    def step(self, weights: np.ndarray, context: Context) -> tuple[np.ndarray, Metrics]:
        """One update. It returns new weights and leaves the given ones as they are, as replies still hold them."""
        raise NotImplementedError

    def assignments(self, workers: list[int]) -> dict[int, Any]:
        """What each worker is to do in the next round of a synchronous method, if they differ."""
        return {}


class Method(Section):
    """Its fields are its job keys, except those that are `Constant`."""

    model_config = ConfigDict(validate_default=True)

    asynchronous: ClassVar[bool] = False
    # Under `auto`: the environments of all workers together, and the steps of each in a rollout.
    total_envs: ClassVar[int] = 16
    usual_rollout_steps: ClassVar[int] = 64
    has_critic: ClassVar[bool] = True
    soft_network: ClassVar[bool] = False  # Whether its network is a soft actor-critic's.
    uses_gradients: ClassVar[bool] = True
    external: ClassVar[bool] = False  # Whether another library acts and learns, in the place of our workers.
    job_defaults: ClassVar[dict[str, Any]] = {}
    # A key on the left has an effect only while the key on the right has that value.
    conditions: ClassVar[dict[str, tuple[str, Any]]] = {}
    # A key on the left falls as the key on the right says.
    schedules: ClassVar[dict[str, str]] = {}
    # The stored weights, state and statistics mean something only while these keys stay the same.
    permanent_keys: ClassVar[tuple[str, ...]] = ("objective", "normalize_returns")

    rollout_steps: Literal["auto", "episode"] | Count = "auto"
    gamma: Fraction = 0.99
    objective: Constant[Objective] = "start-value"
    normalize_returns: Constant[bool] = False
    clip_rewards: Constant[Auto | bool] = False

    def worker(self, setup: Setup, network: Network) -> WorkerRule[Any]:
        return WorkerRule(self, setup, network)

    def learner(self, setup: Setup, state: State) -> Learner[Any]:
        raise NotImplementedError

    def envs_per_worker(self, workers: int, cheap_steps: bool) -> int:
        """The total is divided among the workers, so that more of them do not mean a larger batch."""
        return math.ceil(self.total_envs / workers)

    def episodes_of(self, worker: int, workload: Workload) -> int:
        """How many whole episodes this worker brings to an update."""
        return workload.envs_per_worker

    def regime(self, workload: Workload) -> Regime:
        """It depends on nothing but the settings and the workload, and so never on the clock."""
        steps = self.usual_rollout_steps if self.rollout_steps == "auto" else self.rollout_steps
        if self.asynchronous:
            return Regime(None if steps == "episode" else steps, 1)
        # A search shares its candidates out among the workers that are there.
        return Regime(None if steps == "episode" else steps, workload.workers, paced=self.uses_gradients)

    def merge(self, known: Statistics, new: Statistics) -> Statistics:
        """The shared statistics, after those of new experience have been added."""
        return merged(known, new)

    def exploration_at(self, steps: float = math.inf) -> Exploration | None:
        """How action values become actions after so many steps. None if the network's outputs are a policy."""
        return None

    @property
    def samples_actions(self) -> bool:
        return self.exploration_at() != Exploration()

    @property
    def separate_critic(self) -> bool:
        """Whether the critic takes steps of its own, and so cannot share weights with the policy."""
        return False

    @property
    def needs_torch(self) -> bool:
        return False

    @property
    def buffer_bytes(self) -> int:
        """The size of its replay buffer, if it has one."""
        return 0

    @property
    def continuing(self) -> bool:
        return self.objective != "start-value"

    @property
    def whole_episodes(self) -> bool:
        return self.rollout_steps == "episode"

    @property
    def scheduled_keys(self) -> list[str]:
        return [key for key, switch in self.schedules.items() if getattr(self, switch) != "constant"]

    def at(self, context: Context) -> Self:
        """These settings, with the values that their schedules give them now."""
        shares = {key: context.share(getattr(self, self.schedules[key])) for key in self.scheduled_keys}
        return self.changed({key: value * shares[key] for key in shares if (value := getattr(self, key)) != "auto"})

    def changed(self, settings: dict[str, Any]) -> Self:
        return self.model_copy(update=settings) if settings else self

    def reported_settings(self) -> Metrics:
        """The settings that each line of metrics.jsonl shows."""
        keys = [key for key in ("learning_rate", *self.scheduled_keys) if key in self.job_keys()]
        return {key: value for key in keys if key != "critic_learning_rate" and (value := getattr(self, key)) != "auto"}

    def faults(self, job: Job) -> dict[str, Any]:
        """Reasons to refuse the job, each with whether it holds."""
        objective, stop = f"objective: {self.objective}", job.stop
        switch = next((switch for switch in self.schedules.values() if getattr(self, switch) == "linear"), None)
        return {
            f"{switch}: linear needs stop.steps or stop.seconds, to know when to reach zero": (
                switch and not (stop.steps or stop.seconds)
            ),
            f"{objective} is for tasks that never end, so it cannot use whole episodes": (
                self.continuing and self.whole_episodes
            ),
            f"{objective} is ρ / (1 − gamma), so gamma must be below 1": (
                self.objective == "average-value" and self.gamma == 1
            ),
            f"{objective} is scored per step: use stop.reward_per_step, not stop.return": (
                self.continuing and stop.mean_return is not None
            ),
            f"clip_rewards would change the very average that {objective} maximises": (
                self.continuing and self.clip_rewards is True
            ),
            "network.shared: the critic takes steps of its own here, so it cannot share weights": (
                job.network.shared is True and self.separate_critic
            ),
            f"network.shared: {job.algorithm_name} has no critic to share weights with": (
                job.network.shared is True and not self.has_critic
            ),
            "network.kind: lstm learns through the steps of a rollout, and these have only one": (
                job.network.kind == "lstm" and self.rollout_steps == 1
            ),
            "demonstrations are learned from step by step, so they cannot start network.kind: lstm": (
                job.network.kind == "lstm" and job.demonstrations
            ),
        }

    def network_faults(self, name: str, network: Network) -> dict[str, Any]:
        """As `faults`, once the environment's spaces are known. `name` is the job's name for this method."""
        return {}

    def workload_faults(self, workload: Workload) -> dict[str, Any]:
        """As `faults`, once it is known how many environments a worker has."""
        return {}

    @classmethod
    @cache
    def job_keys(cls) -> tuple[str, ...]:
        """A schedule is a key only where something that it would change is."""
        keys = super().job_keys()
        idle = set(cls.schedules.values()) - {switch for key, switch in cls.schedules.items() if key in keys}
        return tuple(key for key in keys if key not in idle)

    @classmethod
    def variant(cls, given: dict[str, Any]) -> type["Method"]:
        """The class for a job with these unchecked keys, where one of them decides what the other keys are."""
        return cls

    @classmethod
    def key_of_other_variant(cls, key: str) -> str | None:
        """Why this class lacks a key that its other variant has."""
        return None

    @classmethod
    def idle_keys(cls, given: dict[str, Any]) -> dict[str, str]:
        """The keys that would have no effect beside the given ones, each with the reason."""
        values = {
            key: given.get(key, cls.model_fields[key].default) for key in cls.job_keys() & cls.model_fields.keys()
        }
        return {
            key: f"it would be ignored with {switch}: {values[switch]}"
            for key, (switch, value) in cls.conditions.items()
            if values.get(switch, value) != value
        }

    def live_keys(self) -> list[str]:
        """The keys that can change while a run trains."""
        others = (*self.idle_keys(dict(self)), *self.permanent_keys, *self.schedules.values())
        return [key for key in self.job_keys() if key not in others]

    def settings(self) -> dict[str, Any]:
        """Every key that has an effect, as a job file spells it."""
        values, idle = {}, self.idle_keys(dict(self))
        for name, info in type(self).model_fields.items():
            if (key := info.alias or name) in self.job_keys() and key not in idle:
                # A user's validator may transform a value, and must not meet its own result when the job is read again.
                given = self._given and self._given[1].get(key, info.get_default(call_default_factory=True))
                values[key] = given if self._given else getattr(self, name)
        values = {key: value for key, value in values.items() if value is not None}
        return to_jsonable_python(values, fallback=lambda _: PYTHON_OBJECT)

    _given: tuple[Reference, dict[str, Any]] | None = None  # A method of the user's own: its name and keys in the job.

    @classmethod
    def of_user(cls, reference: Reference, given: dict[str, Any]) -> Self:
        """A key that it inherits keeps its limits, even where the user's class gives it a plain type."""
        method = cls.model_validate(given)
        ours = next(base for base in cls.__mro__ if base.__module__.startswith("rl_cluster."))
        assert issubclass(ours, Method)
        ours.model_validate({key: value for key, value in method if key in ours.job_keys() and key in cls.job_keys()})
        method._given = reference, given
        return method

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Other processes have not imported the user's file, so its method travels as the job gives it."""
        from_file = self._given and isinstance(self._given[0], str)
        return (_from_file, self._given) if from_file else super().__reduce_ex__(protocol)


def _from_file(reference: str, given: dict[str, Any]) -> Method:
    return resolve(reference, ".", "algorithm").of_user(reference, given)
