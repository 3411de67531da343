"""The validated job. docs/job.md explains each key."""

import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from rl_cluster.cores import usable_cores
from rl_cluster.presets import PRESETS, Preset, ignored_keys, preset_of
from rl_cluster.variables import NAME, value_of, variables_in


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _only_a_name(text: str) -> str:
    if not re.fullmatch(NAME, text):
        raise ValueError("should be only the name of an environment variable, such as SIM_LICENCE")
    return text


Number = Annotated[float, BeforeValidator(_not_a_flag)]
Integer = Annotated[int, BeforeValidator(_not_a_flag)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Count = Annotated[Integer, Field(ge=1, le=1_000_000)]
Steps = Annotated[Integer, Field(ge=1, le=10**15)]
Width = Annotated[Integer, Field(ge=1, le=16_384)]
WorkerCount = Annotated[Integer, Field(ge=0, le=4096)]
Auto = Literal["auto"]
# `module:Name` or `file.py:Name`; from Python, the object itself.
Reference = Annotated[str, Field(min_length=1)] | Callable[..., Any]
ENVIRONMENT_KEYS = ("env", "env_kwargs", "wrappers")


def suggestion(word: str, choices: list[str]) -> str:
    nearest = get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from: {', '.join(choices)}"


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in known:
                if home := cls is Job and _section_of(str(key)):
                    raise ValueError(f"unknown key {key!r}; {home}")
                raise ValueError(f"unknown key {key!r}; {suggestion(str(key), known)}")
        # A null asks for the default, so `key=null` takes back a key of the job file.
        return cls._with_defaults({key: value for key, value in given.items() if value is not None})

    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given


class Stop(Section):
    steps: Steps | None = None
    mean_return: Number | None = Field(None, alias="return")
    seconds: Positive | None = None
    reward_per_step: Number | None = None
    info: dict[str, Number] = {}

    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        if isinstance(given.get("info"), dict):
            given["info"] = {key: value for key, value in given["info"].items() if value is not None}
        return given if any(value != {} for value in given.values()) else {"steps": 1_000_000}

    @property
    def targets(self) -> dict[str, float]:
        """The conditions that a policy has to earn, by their keys."""
        targets = {"return": self.mean_return, "reward_per_step": self.reward_per_step}
        targets |= {f"info.{key}": target for key, target in self.info.items()}
        return {key: target for key, target in targets.items() if target is not None}


class NetworkSettings(Section):
    kind: Literal["auto", "table", "mlp", "cnn", "lstm"] = "auto"
    hidden: Auto | Annotated[list[Width], Field(max_length=32)] = "auto"
    activation: Literal["auto", "tanh", "relu"] = "auto"
    shared: Auto | bool = "auto"
    lstm_size: Width | None = None
    image_layout: Literal["auto", "hwc", "chw"] = "auto"
    log_std: Annotated[Number, Field(ge=-10, le=3)] = -0.5
    trunk: Reference | None = None
    trunk_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.kind == "table" and (self.hidden not in ("auto", []) or self.trunk or self.shared is True):
            raise ValueError("a table has no hidden layers, trunk or shared weights")
        if self.trunk and self.kind in ("mlp", "cnn"):
            raise ValueError(f"a trunk of your own replaces kind: {self.kind}; leave kind out, or use lstm")
        if self.lstm_size and self.kind != "lstm":
            raise ValueError("lstm_size would be ignored without kind: lstm")
        if self.trunk_kwargs and not self.trunk:
            raise ValueError("trunk_kwargs would be ignored without a trunk")
        return self


class Wrapper(Section):
    name: Reference
    kwargs: dict[str, Any] = {}


def _with_bare_names(given: Any) -> Any:
    if not isinstance(given, list | tuple):
        return given
    return [item if isinstance(item, dict) else {"name": item} for item in given]


Wrappers = Annotated[list[Wrapper], Field(max_length=64), BeforeValidator(_with_bare_names)]


class WorkerRange(Section):
    min: Annotated[WorkerCount, Field(ge=1)]
    max: WorkerCount

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.max < self.min:
            raise ValueError(f"max ({self.max}) is below min ({self.min})")
        return self


class EvaluationSettings(Section):
    every_steps: Steps | None = None
    episodes: Count = 20
    max_steps: Auto | Steps = "auto"
    seconds: Auto | NonNegative = "auto"
    env: Reference | None = None
    env_kwargs: dict[str, Any] | None = None
    wrappers: Wrappers | None = None
    options: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=10_000)] | None = None


class Job(Section):
    env: Reference
    env_kwargs: dict[str, Any] = {}
    wrappers: Wrappers = []
    backend: Literal["auto", "plain", "native", "ale", "envpool"] = "auto"
    workdir: str = "."
    algorithm: str = "a3c"
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 1
    network: NetworkSettings = Field(default_factory=NetworkSettings)
    normalize_observations: bool = True
    init_from: str | None = None
    stop: Stop = Field(default_factory=lambda: Stop.model_validate({}))
    evaluation: EvaluationSettings = Field(default_factory=EvaluationSettings)

    workers: WorkerCount | WorkerRange = Field(default_factory=usable_cores)
    interleave: Annotated[WorkerCount, Field(ge=1)] | None = None
    envs_per_worker: Auto | Width = "auto"
    cpus_per_worker: Annotated[Number, Field(ge=0.001, le=4096)] = 1
    gpus_per_worker: Annotated[Number, Field(ge=0, le=1)] = 0
    step_timeout: Auto | Positive = "auto"
    checkpoint_seconds: Positive = 20
    keep_every_steps: Steps | None = None
    pip: list[str] = []
    env_vars: list[Annotated[str, AfterValidator(_only_a_name)]] = []
    include: list[Annotated[str, Field(min_length=1)]] = []
    # Who may read copies of the job. It is a key so that it goes wherever the job does; a job file's mode sets it.
    readers: Literal["owner", "group"] | None = None
    storage: str | None = None
    tune: dict[str, Any] | None = None

    # Method keys. The preset gives the defaults; the values here hold where a method lacks the key.
    rollout_steps: Literal["auto", "episode"] | Count = "auto"
    episodes: Width = 1
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 1.0
    objective: Literal["start-value", "average-value", "average-reward"] = "start-value"
    credit: Literal["episode", "to-go"] = "to-go"
    baseline: Literal["none", "mean", "optimal", "time", "critic"] = "none"
    critic_targets: Literal["lambda", "monte-carlo", "bellman"] = "lambda"
    critic_fit: Literal["adam", "lbfgs"] = "adam"
    normalize_returns: bool = False
    normalize_advantages: bool = False
    clip_rewards: Auto | bool = False
    entropy_weight: NonNegative = 0.0
    value_weight: NonNegative = 1.0
    optimizer: Literal["adam", "rmsprop", "sgd"] = "adam"
    learning_rate: Positive = 1.0
    critic_learning_rate: Auto | Positive = "auto"
    momentum: Auto | Annotated[Fraction, Field(lt=1)] = 0.9
    schedule: Literal["constant", "linear"] = "constant"
    max_grad_norm: NonNegative = 0.0
    epochs: Annotated[Count, Field(le=1000)] = 1
    minibatch_size: Steps = 256
    clip: NonNegative = 0.0
    max_staleness: Auto | Annotated[Integer, Field(ge=0)] = "auto"
    pushes_per_update: Auto | Width = "auto"
    cg_iterations: Width = 10
    cg_damping: NonNegative = 0.0
    kl_limit: Positive = 0.01
    kl_weight: Positive = 1.0
    lbfgs_iterations: Width = 10
    exploration: Literal["epsilon-greedy", "greedy", "softmax"] = "greedy"
    epsilon: Fraction = 0.0
    exploration_steps: Steps = 1
    temperature: Positive = 1.0
    target_period: Count = 1
    population: Annotated[Width, Field(ge=2)] = 2
    noise: Positive = 1.0

    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        algorithm = given.get("algorithm", "a3c")
        if not isinstance(algorithm, str) or algorithm not in PRESETS:
            raise ValueError(f"unknown algorithm {algorithm!r}; {suggestion(str(algorithm), list(PRESETS))}")
        ignored = ignored_keys(algorithm, given)
        for key in given:
            if key in ignored:
                raise ValueError(f"{key}: {ignored[key]}")
        preset = preset_of(algorithm, given.get("baseline"))
        settings = preset.settings | ({"backend": "plain"} if preset.by_rllib else {})
        return {key: value for key, value in settings.items() if key not in ignored} | given

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        preset, stop = self.preset, self.stop
        faults = {
            "schedule: linear needs stop.steps or stop.seconds, to know when to reach zero": (
                self.schedule == "linear" and not (stop.steps or stop.seconds)
            ),
            "interleave simulates workers in one process, so it needs workers: 0": (
                self.interleave and self.workers != 0
            ),
            f"objective: {self.objective} is for tasks that never end, so it cannot use whole episodes": (
                self.continuing and self.whole_episodes
            ),
            "objective: average-value is ρ / (1 − gamma), so gamma must be below 1": (
                self.objective == "average-value" and self.gamma == 1
            ),
            f"objective: {self.objective} is scored per step: use stop.reward_per_step, not stop.return": (
                self.continuing and stop.mean_return is not None
            ),
            f"clip_rewards would change the very average that objective: {self.objective} maximises": (
                self.continuing and self.clip_rewards is True
            ),
            f"baseline: {self.baseline} comes from the other episodes, so episodes must be 2 or more": (
                self.baseline not in ("none", "critic") and self.episodes < 2
            ),
            f"baseline: {self.baseline} would be ignored: normalize_advantages cancels a constant": (
                self.normalize_advantages and self.baseline in ("mean", "optimal")
            ),
            "network.shared: the critic takes steps of its own here, so it cannot share weights": (
                self.network.shared is True and self.separate_critic
            ),
            f"network.shared: {self.algorithm} has no critic to share weights with": (
                self.network.shared is True and preset.estimator in ("baseline", "score")
            ),
            "network.kind: lstm learns through the steps of a rollout, and these have only one": (
                self.network.kind == "lstm" and 1 in (preset.steps, self.rollout_steps)
            ),
            f"momentum: {self.algorithm} has no rule for auto, so give a number": (
                self.momentum == "auto" and preset.sends != "change"
            ),
            "normalize_advantages would be ignored: an update has only one step": (
                self.normalize_advantages
                and 1 in (preset.steps, self.rollout_steps)
                and self.envs_per_worker == self.worker_range[1] == 1
            ),
            "gpus_per_worker must be 0 for a table": self.gpus_per_worker and self.network.kind == "table",
            f"critic_learning_rate: {self.algorithm} has no step size for it to follow, so give a number": (
                preset.fits_critic_apart
                and preset.rule != "step"
                and (self.critic_fit, self.critic_learning_rate) == ("adam", "auto")
            ),
            f"critic_targets: {self.algorithm} has no gae_lambda; choose monte-carlo or bellman": (
                "critic_targets" in preset.settings
                and "gae_lambda" not in preset.settings
                and self.critic_targets == "lambda"
            ),
        }
        if preset.by_rllib:
            unsupported = {
                "workers: 0": self.workers == 0,
                "a range of workers": isinstance(self.workers, WorkerRange),
                "gpus_per_worker": self.gpus_per_worker,
                "rollout_steps: episode": self.whole_episodes,
                "clip: 0": "clip" in preset.settings and not self.clip,
                f"backend: {self.backend}": self.backend != "plain",
            }
            faults |= {f"{self.algorithm} cannot run with {what}": found for what, found in unsupported.items()}
        for reason, found in faults.items():
            if found:
                raise ValueError(reason)
        return self

    @property
    def preset(self) -> Preset:
        return preset_of(self.algorithm, self.baseline)

    @property
    def continuing(self) -> bool:
        return self.objective != "start-value"

    @property
    def whole_episodes(self) -> bool:
        return self.preset.steps is None or self.rollout_steps == "episode"

    @property
    def separate_critic(self) -> bool:
        own_steps = self.critic_fit == "lbfgs" or self.critic_learning_rate != "auto"
        return self.preset.fits_critic_apart or own_steps

    @property
    def worker_range(self) -> tuple[int, int]:
        """The fewest and the most workers, counting those simulated in this process."""
        if isinstance(self.workers, WorkerRange):
            return self.workers.min, self.workers.max
        count = self.workers or self.interleave or 1
        return count, count

    @property
    def inherits_log_std(self) -> bool:
        return bool(self.init_from) and "log_std" not in self.network.model_fields_set

    @property
    def evaluates(self) -> bool:
        return self.evaluation.seconds != 0

    def for_evaluation(self) -> "Job":
        """This job with the environment that its policy is tested on."""
        own = self.evaluation
        changes = {
            "env": own.env or self.env,
            "env_kwargs": self.env_kwargs | (own.env_kwargs or {}),
            "wrappers": self.wrappers if own.wrappers is None else own.wrappers,
        }
        # Only a single environment takes options at a reset.
        return self.model_copy(update=changes | ({"backend": "plain"} if own.options else {}))

    def variables(self) -> dict[str, str]:
        """The variables that training reads, each with a key that names it."""
        return variables_in(self.settings() | dict.fromkeys(("workdir", "init_from", "pip", "include")))

    def environments(self) -> dict[str, Any]:
        """The keys that describe what it trains on and what it is tested on."""
        return {key: _spelt_out(getattr(self, key)) for key in (*ENVIRONMENT_KEYS, "evaluation")}

    def require_variables(self) -> None:
        """Refuses now what would otherwise fail only when it is first used."""
        for name, key in self.variables().items():
            value_of(name, key)

    def settings(self) -> dict[str, Any]:
        """Every key that has an effect, as a job file spells it."""
        ignored = ignored_keys(self.algorithm, dict(self))
        settings = {key: value for key, value in _spelt_out(self).items() if key not in ignored}
        if self.inherits_log_std:
            del settings["network"]["log_std"]
        return settings


def _spelt_out(value: Any) -> Any:
    """Not `model_dump`, which would also take apart the user's own objects, such as a dataclass in `env_kwargs`."""
    if isinstance(value, Section):
        fields = type(value).model_fields
        return {fields[name].alias or name: _spelt_out(item) for name, item in value if item is not None}
    if type(value) is dict:
        return {key: _spelt_out(item) for key, item in value.items()}
    return [_spelt_out(item) for item in value] if type(value) is list else value


def _section_of(key: str) -> str | None:
    """Advice for a key that stands outside its section."""
    name = key.rpartition(".")[2]
    sections: dict[str, type[Section]] = {"stop": Stop, "network": NetworkSettings, "evaluation": EvaluationSettings}
    for section, model in sections.items():
        if name in [field.alias or own for own, field in model.model_fields.items()]:
            return f"write {section}.{name}=... on the command line, or `{section}: {{{name}: ...}}` in a file"
    return None
