"""The environment that a job's policies are tested on."""

import inspect
from typing import Any

from rl_cluster.envs.loading import entry_point, find_spec, registered, resolve, users_code
from rl_cluster.envs.task import Task, check_task
from rl_cluster.errors import JobError
from rl_cluster.job import Job
from rl_cluster.networks.architecture import Architecture
from rl_cluster.variables import expanded


def checked_test(job: Job, architecture: Architecture, first_env_index: int) -> tuple[Job, Task] | None:
    """The environment that evaluation uses, if it is not the one that training does."""
    if not job.evaluates or (job.is_tested_where_it_trains and not job.evaluation.options):
        return None
    try:
        tested = evaluation_job(job)
        task = check_task(tested, first_env_index, first_scenario(job))
        architecture.check_fits(task)
    except JobError as error:
        raise JobError(f"evaluation: {error}") from None
    return tested, task


def evaluation_job(job: Job) -> Job:
    """Another environment inherits only those of the job's `env_kwargs` that it takes."""
    tested = job.for_evaluation()
    if job.evaluation.env is None or job.backend == "envpool":
        return tested
    with users_code("checking the environment"):
        spec = find_spec(tested)
        creator = entry_point(spec, registered(tested, spec).entry_point) if spec else resolve(tested.env, job.workdir)
    parameters = inspect.signature(creator).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return tested
    cached = {*parameters, *(job.evaluation.env_kwargs or ()), *(["max_episode_steps"] if spec else ())}
    return tested.model_copy(
        update={"env_kwargs": {key: item for key, item in tested.env_kwargs.items() if key in cached}}
    )


def first_scenario(job: Job) -> dict[str, Any] | None:
    scenarios = expanded(job.evaluation.options, "evaluation.options")
    return scenarios[0] if scenarios else None
