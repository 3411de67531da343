"""Which jobs are the same, and which compare. Sweeps store these digests, so every release must give the same ones."""

import hashlib
from typing import Any

from rl_cluster.job import Job
from rl_cluster.job_file import plain, with_overrides
from rl_cluster.methods.auto import allows_sac
from rl_cluster.sweeps.defaults import Defaults, Settings, defaults_of, differences
from rl_cluster.sweeps.first_defaults import FIRST_DEFAULTS
from rl_cluster.variables import as_first_written

# These keys do not affect what a trial has learned so far, so they may change when a sweep is resumed.
ADJUSTABLE = {"tune", "stop", "evaluation", "workdir", "storage", "pip", "checkpoint_seconds", "step_timeout"}
ADJUSTABLE |= {"cpus_per_worker", "gpus_per_worker", "keep_every_steps", "env_vars", "include", "readers"}
# Returns compare only between jobs that agree on these.
ENVIRONMENT = ("env", "env_kwargs", "wrappers", "backend")


def _digest(value: Any) -> str:
    def ordered(item: Any) -> Any:
        return sorted((str(key), ordered(part)) for key, part in item.items()) if isinstance(item, dict) else item

    return hashlib.sha256(repr([ordered(part) for part in as_first_written(value)]).encode()).hexdigest()[:16]


def _without_later_defaults(settings: Settings, first: Settings, defaults: Settings) -> Settings:
    """A key that had no default in the first release counts only where it does not hold its default."""
    changed = differences(settings, defaults)
    return {
        key: _without_later_defaults(value, first[key], defaults[key])
        if isinstance(value, dict) and isinstance(first.get(key), dict)
        else value
        for key, value in settings.items()
        if key in first or key in changed
    }


def point_identity(job: Job, values: Settings, ranges: Settings, defaults: Defaults) -> str:
    """The same for any two spellings of what a point of the grid trains."""
    settings = plain(job)
    if job.algorithm != "auto":
        settings["network"]["log_std"] = job.network.log_std  # Release 0.1.0 wrote it beside init_from too.
    settings = _without_later_defaults(settings, defaults_of(settings, FIRST_DEFAULTS), defaults.of(settings))
    settings["wrappers"] = [
        {key: value for key, value in spelt.items() if key in ("name", "kwargs", *wrapper.model_fields_set)}
        for wrapper, spelt in zip(job.wrappers, settings["wrappers"], strict=True)
    ]
    apart = (*ADJUSTABLE, "init_from")
    kept = {key: value for key, value in settings.items() if key not in apart}
    if job.method.scheduled_keys:  # A scheduled learning rate depends on the step budget.
        kept["stop"] = settings["stop"]
    swept = {key: value for key, value in values.items() if key.partition(".")[0] in apart}
    return _digest([with_overrides(kept, ranges), swept])


def goal_of(settings: Settings, defaults: Settings) -> str:
    """A digest of how far a trial trains and how it is scored. In full, these keys could reveal a secret."""
    return _digest([differences({key: settings[key] for key in ("stop", "evaluation")}, defaults)])


def environment_of(settings: Settings) -> str:
    scored_per_step = settings.get("objective", "start-value") != "start-value"
    # Only on Atari does the back end change the task; elsewhere it steps the same environment faster.
    preprocessing = settings.get("backend") if str(settings["env"]).startswith("ALE/") else None
    return _digest([[settings.get(key) for key in ENVIRONMENT[:-1]], preprocessing, scored_per_step])


def question_of(job: Job, environment: str, by_budget: bool) -> str:
    """The same for jobs that get one answer from `auto`, whatever the numbers in their keys.

    Unless a sweep compares budgets, a raised one keeps the answer, so that its trials can go on.
    """
    network, method = job.network, job.method
    shape = [network.kind, network.hidden == [], network.shared, network.image_layout, bool(network.trunk)]
    keys = [sorted(method.model_fields_set), method.rollout_steps == "auto", method.separate_critic, method.continuing]
    start = [bool(job.init_from), allows_sac(job)]
    return _digest([environment, job.step_cost, start, shape, keys, by_budget and job.stop.steps])


def evaluation_environment_of(job: Job) -> str:
    settings = plain(job.for_evaluation())
    return _digest([environment_of(settings), *settings["evaluation"].get("options", ())])
