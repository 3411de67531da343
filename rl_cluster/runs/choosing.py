"""Settles what a job leaves to its task: the cost of a step, and the method and settings of `algorithm: auto`."""

from pathlib import Path
from typing import Any

from rl_cluster.envs.task import Task
from rl_cluster.job import Job
from rl_cluster.job_file import filled, read_settings
from rl_cluster.job_loading import make_job
from rl_cluster.methods.auto import choose
from rl_cluster.methods.table import method_class
from rl_cluster.networks.architecture import Architecture
from rl_cluster.runs.run_folder import JOB

# The choices that a run announces. job.yaml has them all.
ANNOUNCED = ("batch_steps", "epochs", "learning_rate", "gamma")


def with_step_cost(job: Job, task: Task) -> Job:
    return job.model_copy(update={"step_cost": task.step_cost}) if job.step_cost == "auto" else job


def settled(job: Job, task: Task, source: Architecture | None = None) -> tuple[Job, dict[str, Any] | None, str | None]:
    """The job as job.yaml will state it, and for `auto`, its choice and a line that announces it."""
    job = with_step_cost(job, task)
    if job.algorithm != "auto":
        return job, None, None
    settings, reasons = choose(job, task, source)
    unsaid = job.method.model_fields_set | ({"gamma"} if job.continuing else set())
    named = [f"{key}={settings[key]}" for key in ANNOUNCED if key in settings.keys() - unsaid]
    details = f" ({' '.join(named)})" if named else ""
    announcement = f"auto chose {settings['algorithm']}{details} for {', '.join(reasons)}"
    return with_choice(job, settings), settings, announcement


def as_chosen_before(job: Job, run: Path) -> Job:
    """Ray Tune gives a trial the same job each time that it goes on, and it keeps what was settled when it began."""
    if not (run / JOB).is_file() or "auto" not in (job.algorithm, job.step_cost):
        return job
    stored = read_settings(run / JOB)
    if job.algorithm == "auto":
        keys = ("algorithm", "network", *method_class(stored).job_keys())
        job = with_choice(job, {key: stored[key] for key in keys if key in stored})
    return job.model_copy(update={"step_cost": stored.get("step_cost", "auto")}) if job.step_cost == "auto" else job


def with_choice(job: Job, choice: dict[str, Any]) -> Job:
    given: dict[str, Any] = job.settings() | {"algorithm": None}
    given["network"] = {key: value for key, value in given["network"].items() if value != "auto"}
    idle = type(job.method).idle_keys(choice | given).keys() - given.keys()
    return make_job(filled(given, {key: value for key, value in choice.items() if key not in idle}))
