"""Validates a job's `tune` section and expands its search space into jobs. docs/tuning.md explains each key."""

import json
import math
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, ValidationError, model_validator

from rl_cluster.errors import JobError
from rl_cluster.job import Count, Integer, Job, Number, Positive, Section, Steps, WorkerRange, refuse
from rl_cluster.job_file import PYTHON_OBJECT, explain, filled, plain, with_overrides
from rl_cluster.job_loading import make_job
from rl_cluster.secrecy import remember_literals, shown
from rl_cluster.sweeps.defaults import Defaults
from rl_cluster.sweeps.identity import ENVIRONMENT, environment_of, evaluation_environment_of, point_identity

MAX_TRIALS = 10_000
MAX_MILESTONES = 1000
REDUCTION_FACTOR = 3  # ASHA promotes the best third, to three times the steps.
Values = dict[str, Any]
Choices = Annotated[list[Any], Field(min_length=1)]


class Range(Section):
    uniform: tuple[Number, Number] | None = None
    loguniform: tuple[Positive, Positive] | None = None
    randint: tuple[Integer, Integer] | None = None
    choice: Choices | None = None

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("should have one of uniform, loguniform, randint and choice")
        if not self.choice and self.bounds[0] >= self.bounds[1]:
            raise ValueError("should give the low end of its range first")
        return self

    @property
    def bounds(self) -> tuple[Any, Any]:
        return self.uniform or self.loguniform or self.randint or (0, len(self.choice or ()))

    def at(self, quantile: float) -> Any:
        """The inverse CDF, for a `quantile` from 0 to 1. As in Ray Tune, randint leaves out its high end."""
        low, high = self.bounds
        value = low * (high / low) ** quantile if self.loguniform else low + (high - low) * quantile
        if self.uniform or self.loguniform:
            return min(max(float(f"{value:.6g}"), low), high)
        integer = min(math.floor(value), high - 1)
        return self.choice[integer] if self.choice else integer

    def quantile_of(self, value: Any) -> float:
        low, high = self.bounds
        if self.choice:
            value = self.choice.index(value) if value in self.choice else 0
        if self.loguniform:
            return min(max(math.log(max(value, low) / low) / math.log(high / low), 0), 1)
        return min(max((value + 0.5 * (not self.uniform) - low) / (high - low), 0), 1)


class Tune(Section):
    """The `tune` section. Missing keys are filled from the sweep's stored defaults, at first `TUNE_DEFAULTS`."""

    space: dict[str, Choices | Range] = Field(default_factory=dict)
    seeds: Annotated[Count, Field(le=1000)]
    samples: Count
    search: Literal["random", "optuna"]
    scheduler: Literal["none", "asha", "pbt"]
    check_steps: Steps | None = None
    rank_by: Literal["return", "steps", "seconds"]
    concurrent: Count | None = None


class _Settings(Section):
    tune: Tune


class Point(NamedTuple):
    """A point of the grid. With ranges, it has `samples` configurations; without, one."""

    values: Values
    identity: str  # The same for any two spellings of the same job and ranges.
    environment: str | None  # The digest of its evaluation environment; None if sampled values decide that.
    jobs: list[Job]  # Its jobs at the ends of the ranges, for validation.


def text(value: Any, digits: int | None = None) -> str:
    if digits and isinstance(value, float):
        return f"{value:.{digits}g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def label(values: Values, digits: int | None = None) -> str:
    return ", ".join(f"{key}={text(value, digits)}" for key, value in shown(values).items())


def checked_tune(given: Any, defaults: Defaults) -> Tune:
    if given is None:
        raise JobError("the job has no tune section; add one, such as: 'tune.space.learning_rate=[1e-3, 3e-3]'")
    if isinstance(given, dict):
        given = filled(given, defaults.table["tune"])
        if isinstance(given.get("space"), dict):
            given["space"] = {key: axis for key, axis in given["space"].items() if axis is not None}
    try:
        return _Settings.model_validate({"tune": given}).tune
    except ValidationError as error:
        raise JobError(explain(error, {"tune": given})) from None


class Design:
    """Checks every point of the grid and the ends of every range, short of making their environments."""

    def __init__(self, settings: dict[str, Any], defaults: Defaults | None = None) -> None:
        remember_literals(settings)
        self.settings, self.defaults = settings, defaults or Defaults()
        self.tune = tune = checked_tune(settings.get("tune"), self.defaults)
        self.grid = {key: plain(axis) for key, axis in tune.space.items() if isinstance(axis, list)}
        self.ranges = {key: axis for key, axis in tune.space.items() if isinstance(axis, Range)}
        self.samples = tune.samples if self.ranges else 1
        self._check_space()
        points = [self._point(dict(zip(self.grid, row, strict=True))) for row in product(*self.grid.values())]
        self.points = list({point.identity: point for point in points}.values())
        self.jobs = [job for point in self.points for job in point.jobs]
        ends = {key: axis.at(0) for key, axis in self.ranges.items()}
        # One job that stands for the sweep where code is sent to a cluster or a folder to storage.
        self.as_job = make_job(self.defaults.applied(with_overrides(settings, self.points[0].values | ends)))
        self.seeds = range(self.jobs[0].seed, self.jobs[0].seed + tune.seeds)
        self.budget = self.jobs[0].stop.steps or 0
        self.compares_budgets = bool(tune.space.keys() & {"stop", "stop.steps"})
        self.check_steps = tune.check_steps or math.ceil(self.budget / (10 if tune.scheduler == "pbt" else 9))
        self._check_jobs()
        pairs = {(self.environment_of(job), environment_of(plain(job))) for job in self.jobs}
        self.same_training_env = len(pairs) == len(dict(pairs))

    @property
    def _adaptive(self) -> str:
        """The setting that makes new samples depend on earlier scores, or "" if there is none."""
        tune = self.tune
        return "search: optuna" if tune.search == "optuna" else "scheduler: pbt" if tune.scheduler == "pbt" else ""

    def _check_space(self) -> None:
        tune, points = self.tune, math.prod(map(len, self.grid.values()))
        trials = points * self.samples * tune.seeds
        corners = points * math.prod(len(axis.choice or [0]) for axis in self.ranges.values())
        adaptive = self._adaptive
        faults: dict[str, Any] = {
            f"that makes {trials:,} trials ({points * self.samples:,} configurations × {tune.seeds} seeds), "
            f"and the most is {MAX_TRIALS:,}": trials > MAX_TRIALS,
            f"its lists and choices make {corners:,} combinations, and the most is {MAX_TRIALS:,}": corners
            > MAX_TRIALS,
            f"{adaptive or 'samples'} needs a range in the space, such as gamma: {{uniform: [0.9, 0.999]}}": (
                (adaptive or self.settings["tune"].get("samples")) and not self.ranges
            ),
            "scheduler: pbt is a search of its own, so it cannot use optuna": (
                tune.search == "optuna" and tune.scheduler == "pbt"
            ),
            "scheduler: pbt needs 2 samples or more": tune.scheduler == "pbt" and self.samples < 2,
            "check_steps would be ignored without a scheduler": tune.check_steps and tune.scheduler == "none",
        }
        for key, axis in tune.space.items():
            root, listed = key.partition(".")[0], plain(getattr(axis, "choice", axis))
            faults |= {
                f"{key} cannot be an axis{': set tune.seeds' * (key == 'seed')}": (
                    root in ("seed", "tune", "workdir", "storage", "pip", "env_vars", "include", "readers")
                ),
                f"name the values of {key} as file.py:Name, not as Python objects": PYTHON_OBJECT in repr(listed),
                f"the values of {key} must be finite; for no limit, use a large number": not _is_finite(listed),
                f"{key} and an axis inside it would overwrite each other": any(
                    other.startswith(f"{key}.") for other in tune.space
                ),
                f"a scheduler gives every trial the same budget, so {key} cannot be an axis": (
                    root == "stop" and tune.scheduler != "none"
                ),
            }
        refuse(faults, "tune: ")

    def _check_jobs(self) -> None:
        tune = self.tune
        if self._adaptive and not all(point.environment for point in self.points):
            keys = [key for key in self.ranges if key.partition(".")[0] in (*ENVIRONMENT, "objective", "evaluation")]
            raise JobError(
                f"tune: {self._adaptive} would compare the returns of different environments; "
                f"make {' or '.join(keys)} a list"
            )
        for job in self.jobs:
            stop, pbt = job.stop, tune.scheduler == "pbt"
            faults = {
                "a trial's worker count is fixed, so workers cannot be a range": isinstance(job.workers, WorkerRange),
                "trials are ranked by evaluation, so evaluation.seconds cannot be 0": not job.evaluates,
                f"scheduler: {tune.scheduler} needs stop.steps": tune.scheduler != "none" and not stop.steps,
                f"rank_by: {tune.rank_by} counts to a target, so it needs one, such as stop.return": (
                    tune.rank_by != "return" and not stop.targets
                ),
                f"scheduler: pbt cannot move the state of {job.algorithm_name} between trials": (
                    pbt and job.method.external
                ),
                f"check_steps must be below stop.steps, and at least 1/{MAX_MILESTONES} of it": (
                    tune.check_steps and not tune.check_steps < self.budget <= MAX_MILESTONES * tune.check_steps
                ),
            }
            for key in self.ranges:
                reason = f"scheduler: pbt cannot change {key} in a live run; make it a list"
                faults[reason] = pbt and key not in job.method.live_keys()
            refuse(faults, "tune: ")

    def _point(self, values: Values) -> Point:
        corners = [
            dict(zip(self.ranges, row, strict=True))
            for end in ((0, 1, 1 / math.pi) if self.ranges else (0,))  # 1/π tests a fraction between integer ends.
            for row in product(*(axis.choice or [axis.at(end)] for axis in self.ranges.values()))
        ]
        jobs = [self.job(values | corner) for corner in corners]
        ranges = {key: axis.model_dump(exclude_none=True) for key, axis in self.ranges.items()}
        environment, *others = set(map(self.environment_of, jobs))
        return Point(
            values, point_identity(jobs[0], values, ranges, self.defaults), None if others else environment, jobs
        )

    def environment_of(self, job: Job) -> str:
        """What jobs must share to be ranked together: the evaluation environment, and for a target the training one."""
        return evaluation_environment_of(job) + ("" if self.tune.rank_by == "return" else environment_of(plain(job)))

    def job(self, values: Values, seed: int | None = None) -> Job:
        """One trial's job. It is made from the keys as given, so each algorithm brings its own defaults."""
        own = {"tune": None, "storage": None} | ({} if seed is None else {"seed": seed})
        try:
            job = make_job(self.defaults.applied(with_overrides(self.settings, values | own)))
        except JobError as error:
            raise JobError(f"with {label(values)}: {error}" if values else str(error)) from None
        if job.callbacks and job.is_tested_where_it_trains:
            # Trials reach different levels of a curriculum, so they are scored where no callback reaches.
            return job.model_copy(update={"evaluation": job.evaluation.model_copy(update={"env_kwargs": {}})})
        return job

    @property
    def milestones(self) -> list[int | None]:
        """The step count of each rung, where trials are compared. None, the last, is the job's own stop."""
        steps: Any = []
        if self.tune.scheduler == "pbt":
            steps = range(self.check_steps, self.budget, self.check_steps)
        elif self.tune.scheduler == "asha":
            steps = [rung for k in range(32) if (rung := self.check_steps * REDUCTION_FACTOR**k) < self.budget]
        return [*steps, None]


def _is_finite(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)
