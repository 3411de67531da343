"""The validated job. docs/job.md explains each key."""

import os
import re
from collections.abc import Callable
from difflib import get_close_matches
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar, cast

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from rl_cluster.cores import usable_cores
from rl_cluster.errors import JobError
from rl_cluster.foreign_keys import foreign_advice
from rl_cluster.variables import NAME, value_of, variables_in

if TYPE_CHECKING:  # Methods build on jobs, so this module cannot import them.
    from rl_cluster.methods.base import Method
else:
    Method = Any


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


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
ZeroOrMoreSteps = Annotated[Integer, Field(ge=0, le=10**15)]
Width = Annotated[Integer, Field(ge=1, le=16_384)]
WorkerCount = Annotated[Integer, Field(ge=0, le=4096)]
Auto = Literal["auto"]
StepCost = Literal["cheap", "moderate", "expensive"]
# `module:Name` or `file.py:Name`; from Python, the object itself.
Reference = Annotated[str, Field(min_length=1)] | Callable[..., Any]
T = TypeVar("T")
Constant = Annotated[T, "constant"]  # A field that is no job key: it always has the value that its class gives it.
ENVIRONMENT_KEYS = ("env", "env_kwargs", "wrappers")


def suggestion(word: str, choices: list[str]) -> str:
    nearest = get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from: {', '.join(choices)}"


def unknown_key(key: Any, known: list[str], advice: str | None = None) -> str:
    return f"unknown key {key!r}; {foreign_advice(str(key)) or advice or suggestion(str(key), known)}"


def refuse(faults: dict[str, Any], prefix: str = "") -> None:
    """Raises the first of the reasons that holds."""
    for reason, found in faults.items():
        if found:
            raise JobError(prefix + reason)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    @cache
    def job_keys(cls) -> tuple[str, ...]:
        fields = cls.model_fields.items()
        return tuple(field.alias or name for name, field in fields if "constant" not in field.metadata)

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if unknown := [key for key in given if key not in cls.job_keys()]:
            raise ValueError("\n".join(unknown_key(key, list(cls.job_keys())) for key in unknown))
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
    pause_steps: Constant[int | None] = Field(None, exclude=True)  # A sweep's scheduler ends a rung here.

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
    normalize_critic: Auto | bool = "auto"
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
    isolate_envs: Auto | bool = "auto"
    step_cost: Auto | StepCost = "auto"
    workdir: str = "."
    algorithm: Reference = "auto"
    callbacks: Wrappers = []
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 1
    network: NetworkSettings = Field(default_factory=NetworkSettings)
    normalize_observations: bool = True
    init_from: str | None = None
    demonstrations: Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)] | None = None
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

    method: Constant[Method] = Field(
        default_factory=lambda: cast(Any, None)
    )  # `make_job` builds it from `algorithm` and the method's own keys.

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.interleave and self.workers != 0:
            raise ValueError("interleave simulates workers in one process, so it needs workers: 0")
        if self.gpus_per_worker and self.network.kind == "table":
            raise ValueError("gpus_per_worker must be 0 for a table")
        return self

    @property
    def algorithm_name(self) -> str:
        return self.algorithm if isinstance(self.algorithm, str) else getattr(self.algorithm, "__name__", "method")

    @property
    def continuing(self) -> bool:
        return self.method.continuing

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

    @property
    def is_tested_where_it_trains(self) -> bool:
        return all(getattr(self.evaluation, key) is None for key in ENVIRONMENT_KEYS)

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
        """Every key that has an effect, as a job file spells it; but not those that `auto` has yet to choose."""
        own, is_open = self.method.settings(), self.algorithm == "auto"
        settings = _spelt_out(self) | {
            key: own[key] for key in own if not is_open or key in self.method.model_fields_set
        }
        if (is_open or self.init_from) and "log_std" not in self.network.model_fields_set:
            del settings["network"]["log_std"]
        return settings


def _spelt_out(value: Any) -> Any:
    """Not `model_dump`, which would also take apart the user's own objects, such as a dataclass in `env_kwargs`."""
    if isinstance(value, Section):
        fields = type(value).model_fields
        given = {fields[name].alias or name: item for name, item in value if item is not None}
        return {key: _spelt_out(item) for key, item in given.items() if key in value.job_keys()}
    if type(value) is dict:
        return {key: _spelt_out(item) for key, item in value.items()}
    return [_spelt_out(item) for item in value] if type(value) is list else value


def section_of(key: str) -> str | None:
    """Advice for a key that stands outside its section."""
    name = key.rpartition(".")[2]
    sections: dict[str, type[Section]] = {"stop": Stop, "network": NetworkSettings, "evaluation": EvaluationSettings}
    for section, model in sections.items():
        if name in model.job_keys():
            return f"write {section}.{name}=... on the command line, or `{section}: {{{name}: ...}}` in a file"
    return None
