"""Tries out a sweep's environments before any trial starts."""

import sys
from typing import Any

from rl_cluster.errors import RunFailed, import_extra
from rl_cluster.job import Job
from rl_cluster.runs.preparation import prepare
from rl_cluster.sweeps.choices import Choices
from rl_cluster.sweeps.design import Design


def check_environments(design: Design, choices: Choices) -> list[Any]:
    """Checks each environment and network in the design, and returns the environments' specs.

    `choices` gains what it lacks. An environment that crashes is left to fail as a trial, so that the other
    trials still run.
    """

    def structure(job: Job) -> str:
        """Jobs that differ only in their method's float hyperparameters need only one check."""
        common = [item for item in job if item[0] != "method"]
        return repr(common + [item for item in job.method if not isinstance(item[1], float)])

    if design.tune.search == "optuna":
        import_extra("optuna", "search: optuna", "optuna")
    specs, crashes = [], []
    for job in {structure(job): job for job in design.jobs}.values():
        try:
            plan = prepare(choices.with_step_cost(job), only_checks=True).plan
            choices.add(job, plan, design.compares_budgets)
            specs += [plan.task.spec, plan.for_evaluation().task.spec]
        except RunFailed as error:
            crashes.append(error)
    if not specs:
        raise crashes[0]
    if crashes:
        print(f"some trials will fail: {crashes[0]}", file=sys.stderr)
    return list({spec.id: spec for spec in specs if spec and spec.entry_point}.values())
