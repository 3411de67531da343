"""The sweep folder. Its trials' run folders are the record of what is done; sweep.json only names them."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rl_cluster.errors import JobError
from rl_cluster.job import EvaluationSettings, Job, Stop
from rl_cluster.job_file import PYTHON_OBJECT, mode_of_copy, plain, read_settings, with_overrides
from rl_cluster.runs.files import as_json, read_json, write_atomically, write_settings
from rl_cluster.runs.run_folder import JOB, SUMMARY
from rl_cluster.runs.storage import movable
from rl_cluster.secrecy import redacted
from rl_cluster.sweeps.choices import Choices
from rl_cluster.sweeps.defaults import Defaults, differences
from rl_cluster.sweeps.design import Design, Values, checked_tune
from rl_cluster.sweeps.first_defaults import FIRST_DEFAULTS
from rl_cluster.sweeps.identity import ADJUSTABLE, goal_of
from rl_cluster.variables import changed_variables, escaped, value_digests, variables_in

FORMAT = 1
INDEX, SCORES = "sweep.json", "scores.json"
Outcome = dict[str, Any]  # steps, seconds, return_mean, stop_reason, score and actions; or error.


@dataclass(eq=False)
class Configuration:
    number: int
    point: str  # The identity of its grid point.
    drawn: Values
    exploits: list[dict[str, Any]] = field(default_factory=list)
    reviewed: int = 0  # The last milestone at which its population was compared.


class RungTrial(NamedTuple):
    """A trial (one seed of one configuration) trained up to one rung's milestone, and then scored."""

    configuration: Configuration
    seed: int
    milestone: int | None

    @property
    def trial(self) -> str:
        return f"{self.configuration.number:03d}-seed{self.seed}"


def is_sweep(path: Path) -> bool:
    return (path / INDEX).is_file()


def is_from_first_release(outcome: Outcome) -> bool:
    """Release 0.1.0 scored the latest weights with greedy actions. Only it stored a goal in full, not as a digest."""
    return isinstance(outcome["goal"], dict)


def last_written_by_first_release(path: Path) -> bool:
    return "defaults" not in read_json(path / INDEX)


def read_index(path: Path) -> tuple[list[Configuration], Defaults]:
    index = read_json(path / INDEX)
    if (found := index.get("format")) != FORMAT:
        raise JobError(f"{path} has sweep format {found}, and this rl_cluster reads format {FORMAT}; upgrade it")
    if "defaults" not in index:  # Release 0.1.0 wrote this index, and had no variables: `${NAME}` was text.
        index = escaped(index)
    configurations = [Configuration(**entry) for entry in index["configurations"]]
    return configurations, Defaults(index.get("defaults", FIRST_DEFAULTS))


def design_for(settings: dict[str, Any], overrides: Values, path: Path | None) -> Design:
    """The design of a new sweep, or of the one at `path` if `settings` only add to it."""
    settings = with_overrides(settings, overrides)
    configurations, defaults = read_index(path) if path and is_sweep(path) else ([], Defaults())
    design = Design(settings, defaults)
    given_here = with_overrides({}, overrides).get("tune", {}).get("space") or {}
    for key in overrides.keys() & design.tune.space.keys() - given_here.keys():
        raise JobError(f"{key} is an axis, so that value would be ignored; set tune.space.{key}=[...] or null")
    if not (path and is_sweep(path)):
        return design
    reviewed = any(configuration.reviewed for configuration in configurations)
    stored = read_settings(path / JOB)
    # Defaults that depend on the machine or the budget keep the values that the sweep began with.
    pinned = {"workers": stored.get("workers")} if settings.get("workers") is None else {}
    if design.tune.scheduler == checked_tune(stored["tune"], defaults).scheduler and not design.tune.check_steps:
        pinned["tune.check_steps"] = stored["tune"].get("check_steps")
    design = Design(with_overrides(settings, pinned), defaults)
    # Defaults are left out of the comparison, so that spelling one out does not count as a change.
    before, after = (differences(each, defaults.of(each)) for each in (stored, plain(design.settings)))
    for key in (before.keys() | after.keys()) - {*ADJUSTABLE, *design.tune.space}:
        if before.get(key) not in (after.get(key), PYTHON_OBJECT):
            for name in variables_in(after.get(key)):
                if f"$${{{name}}}" in repr(before.get(key)):
                    raise JobError(
                        f"{key}: ${{{name}}} is text in the sweep in {path}, not a variable; write $${{{name}}}"
                    )
            raise JobError(f"{key} cannot change in the sweep in {path}; make it an axis, or use another folder")
    if change := _unfair_change(stored, design, reviewed):
        raise JobError(f"{change} in the sweep in {path}: its trials would not compare fairly; use another folder")
    _refuse_lower_limits(path, stored, design)
    return design


def _stored_digests(path: Path) -> dict[str, str]:
    return read_json(path / INDEX).get("variable_digests", {})


def refuse_changed_variables(design: Design, path: Path, only: list[str] | None = None) -> None:
    earlier = {name: digest for name, digest in _stored_digests(path).items() if only is None or name in only}
    for name in changed_variables([job.environments() for job in design.jobs], earlier):
        raise JobError(
            f"{name} has another value than when the sweep in {path} began, so its trials would not compare "
            "fairly; set it as it was, or use another folder"
        )


def _unfair_change(stored: dict[str, Any], design: Design, reviewed: bool) -> str | None:
    """Names a change after which a scheduler's new comparisons would not match its earlier ones."""
    was, now = checked_tune(stored["tune"], design.defaults), design.tune
    if was.scheduler != now.scheduler and (was.scheduler, now.scheduler) != ("asha", "none"):
        return f"tune.scheduler cannot change from {was.scheduler} to {now.scheduler}"
    if now.scheduler == "none":
        return None
    stops, evaluations = (
        [
            plain(section.model_validate(design.defaults.applied(each).get(key, {})).model_dump())
            for each in (stored, design.settings)
        ]
        for key, section in (("stop", Stop), ("evaluation", EvaluationSettings))
    )
    changes = {
        "tune.check_steps cannot change": was.check_steps != design.check_steps,
        "evaluation cannot change": evaluations[0] != evaluations[1],
        "stop can change only in its steps": stops[0] | {"steps": 0} != stops[1] | {"steps": 0},
        "tune.seeds cannot grow": reviewed and now.seeds > was.seeds,
        "tune.samples cannot grow": reviewed and design.samples > was.samples,
    }
    return next((f"under {now.scheduler}, {change}" for change, found in changes.items() if found), None)


def _refuse_lower_limits(path: Path, stored: dict[str, Any], design: Design) -> None:
    """A trial that has gone past a new limit could not be compared with those that stop at it."""
    stops = (Stop.model_validate(design.defaults.applied(each)["stop"]) for each in (stored, design.settings))
    was, now = (stop.model_dump(by_alias=True, exclude_none=True, exclude={"info"}) | stop.info for stop in stops)
    for key in (key for key in now if now[key] < was.get(key, math.inf)):
        for file in path.glob(f"*-seed*/{SUMMARY}"):
            if key not in ("steps", "seconds") or read_json(file)[key] > now[key]:
                raise JobError(f"stop.{key} cannot be lowered to {now[key]}: {file.parent} has trained past that limit")


class Sweep:
    path: Path

    def __init__(self, design: Design, path: Path | None) -> None:
        """A new sweep is given its `path` later, once nothing can refuse it."""
        self.design, self._index = design, read_index(path)[0] if path else []
        if path:
            self.path = path
            refuse_changed_variables(design, path)
        earlier = _stored_digests(path) if path else {}
        self._digests = earlier | value_digests([job.environments() for job in design.jobs], earlier)
        self.choices = Choices(**read_json(path / INDEX).get("choices", {})) if path else Choices()
        self._points = {point.identity: point for point in design.points}
        self._jobs: dict[Configuration, Job] = {}
        self._outcomes: dict[str, dict[str, Outcome]] = {}
        # Configurations whose values have left the search space stay in the index, in case they come back.
        self.members: dict[str, list[Configuration]] = {identity: [] for identity in self._points}
        for configuration in self._index:
            if len(self.members.get(configuration.point, range(design.samples))) < design.samples:
                self.members[configuration.point].append(configuration)
        for configuration in self.configurations:
            self._load(configuration)

    def _load(self, configuration: Configuration) -> None:
        """Reads stored outcomes. Failures, and final scores from another budget or evaluation, are dropped to rerun."""
        settings = plain(self.job(configuration))
        defaults = self.design.defaults.of(settings)
        goal = goal_of(settings, defaults)

        def still_final(outcome: Outcome) -> bool:
            if is_from_first_release(outcome):
                return goal_of(outcome["goal"], defaults) == goal
            return outcome["goal"] == goal and outcome["score"] is not None  # Its evaluation may have failed.

        for trial in self.trials(configuration):
            file = self.path / trial / SCORES
            self._outcomes[trial] = {
                key: item
                for key, item in (read_json(file) if file.exists() else {}).items()
                if "error" not in item and (key != "final" or still_final(item))
            }

    @property
    def configurations(self) -> list[Configuration]:
        return [configuration for members in self.members.values() for configuration in members]

    def by_environment(self) -> list[list[Configuration]]:
        groups: dict[str, list[Configuration]] = {}
        for item in self.configurations:
            environment = self._points[item.point].environment or self.design.environment_of(self.job(item))
            groups.setdefault(environment, []).append(item)
        return list(groups.values())

    def add(self, point: str, drawn: Values) -> Configuration:
        self._index.append(configuration := Configuration(len(self._index), point, drawn))
        self.members[point].append(configuration)
        return configuration

    def redraw(self, configuration: Configuration, drawn: Values) -> None:
        configuration.drawn = drawn
        del self._jobs[configuration]

    def values(self, configuration: Configuration) -> Values:
        values = self._points[configuration.point].values | configuration.drawn
        return {key: values[key] for key in self.design.tune.space}

    def job(self, configuration: Configuration) -> Job:
        if configuration not in self._jobs:
            self._jobs[configuration] = self.design.job(self.values(configuration))
        return self._jobs[configuration]

    def settled_job(self, configuration: Configuration, seed: int | None = None) -> Job:
        """The job as a trial runs it, with the sweep's choices."""
        job = self.design.job(self.values(configuration), seed)
        return self.choices.applied(job, self._points[configuration.point].jobs[0], self.design.compares_budgets)

    def rung_trials(self, configuration: Configuration, milestone: int | None) -> list[RungTrial]:
        return [RungTrial(configuration, seed, milestone) for seed in self.design.seeds]

    def trials(self, configuration: Configuration) -> list[str]:
        """The name of each seed's run folder."""
        return [rung_trial.trial for rung_trial in self.rung_trials(configuration, None)]

    def outcome(self, rung_trial: RungTrial) -> Outcome | None:
        return self._outcomes.get(rung_trial.trial, {}).get(str(rung_trial.milestone or "final"))

    def latest_outcomes(self) -> list[Outcome]:
        """The newest outcome of each trial that has one."""
        return [list(outcomes.values())[-1] for outcomes in self._outcomes.values() if outcomes]

    def record(self, rung_trial: RungTrial, outcome: Outcome) -> None:
        outcomes = self._outcomes.setdefault(rung_trial.trial, {})
        settings = plain(self.job(rung_trial.configuration))
        if "error" in outcome:
            outcome = outcome | {"error": redacted(outcome["error"])}
        goal = goal_of(settings, self.design.defaults.of(settings))
        outcomes[str(rung_trial.milestone or "final")] = outcome | {"goal": goal}
        (self.path / rung_trial.trial).mkdir(exist_ok=True)
        write_atomically(self.path / rung_trial.trial / SCORES, as_json(outcomes, indent=2))

    def save_index(self) -> None:
        index = {"format": FORMAT, "configurations": list(map(vars, self._index))}
        index |= {"variable_digests": self._digests} if self._digests else {}
        content = as_json(index | {"choices": vars(self.choices), "defaults": self.design.defaults.table})
        write_atomically(self.path / INDEX, content, mode_of_copy(self.design.settings))  # A drawn value may be secret.

    def save_job(self) -> None:
        design, job = self.design, self.design.jobs[0]
        pinned: Values = {"workdir": job.workdir} | ({} if "workers" in design.tune.space else {"workers": job.workers})
        if design.settings.get("init_from"):
            pinned["init_from"] = job.init_from
        if design.tune.scheduler != "none":
            pinned["tune.check_steps"] = design.check_steps
        self.write_job(self.path / JOB, with_overrides(design.settings, pinned))

    def write_job(self, file: Path, settings: dict[str, Any]) -> None:
        write_settings(file, movable(settings, file, self.path))

    def make_trials_movable(self) -> None:
        """Makes the trials' paths into the sweep's folder relative. A trial does so only for its own folder."""
        for file in self.path.glob(f"*-seed*/{JOB}"):
            if self.path.resolve().name in file.read_text():  # Parsing every job file would be slow.
                self.write_job(file, read_settings(file))
