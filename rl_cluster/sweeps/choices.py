"""A sweep measures the cost of a step and asks `auto` once, so that its trials compare on any machine and release."""

from dataclasses import dataclass, field
from typing import Any

from rl_cluster.job import Job, StepCost
from rl_cluster.job_file import plain
from rl_cluster.runs.choosing import with_choice
from rl_cluster.sweeps.identity import environment_of, question_of
from rl_cluster.training.plan import Plan


@dataclass
class Choices:
    step_costs: dict[str, StepCost] = field(default_factory=dict)  # By environment.
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # By what `auto` was asked.

    def with_step_cost(self, job: Job, environment: str | None = None) -> Job:
        measured = self.step_costs.get(environment or environment_of(plain(job)), "auto")
        return job.model_copy(update={"step_cost": measured}) if job.step_cost == "auto" else job

    def add(self, job: Job, plan: Plan, by_budget: bool) -> None:
        """The first answer stands."""
        environment = environment_of(plain(job))
        self.step_costs.setdefault(environment, plan.task.step_cost)
        if plan.choice:
            self.settings.setdefault(question_of(job, environment, by_budget), plan.choice)

    def applied(self, job: Job, first_of_point: Job, by_budget: bool) -> Job:
        """An environment with sampled arguments has not been checked, so the first of its point stands in."""
        own = environment_of(plain(job))
        environment = own if own in self.step_costs else environment_of(plain(first_of_point))
        choice = self.settings.get(question_of(job, environment, by_budget)) if job.algorithm == "auto" else None
        job = self.with_step_cost(job, environment)
        return with_choice(job, choice) if choice else job
