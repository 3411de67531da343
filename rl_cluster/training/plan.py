"""A job made concrete for its environment: what every worker and the server start from."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rl_cluster.envs.task import Task
from rl_cluster.job import Job
from rl_cluster.methods.base import Regime, Setup, Workload
from rl_cluster.networks.architecture import Architecture

MOST_ENVS = 32
MOST_IMAGE_ENVS = 16
# For a simulator whose steps are cheap. Timings vary, so only that class counts, with a typical cost for it.
TYPICAL_SECONDS = {"acting": 5e-5, "plain step": 1.5e-5, "vector step": 1e-6, "worthwhile push": 9e-3}
CLOSE_SECONDS = 10.0  # For a process to close its environments.


@dataclass(frozen=True)
class Plan:
    job: Job
    task: Task
    architecture: Architecture
    actor_size: int
    first_env_index: int = 0  # Runs that share a machine, such as trials, each get their own range.
    test: tuple[Job, Task] | None = None  # Where evaluation has an environment of its own.
    tested_values: str = ""  # Digests of the test environment's variables. Scores compare only while it is the same.
    env_calls: tuple[str, ...] = ()  # In a plan to evaluate a stored run: what its callbacks did to its environment.
    choice: dict[str, Any] | None = None  # In a new run: what `algorithm: auto` would set, if the job did not.
    announcement: str | None = None  # Of that choice and its reasons, for the user.

    def for_evaluation(self) -> "Plan":
        return replace(self, job=self.test[0], task=self.test[1], test=None) if self.test else self

    @property
    def repeats(self) -> bool:
        """Whether the same job gives the same run, so that nothing in it may depend on the clock."""
        return not self.job.workers or not (self.job.method.asynchronous or self.job.method.external)

    @property
    def most_envs(self) -> int:
        """How many environments an evaluator should hold at most."""
        return self._most_envs(self.task.step_cost)

    def _most_envs(self, step_cost: str) -> int:
        if self.job.envs_per_worker != "auto":
            return self.job.envs_per_worker
        if step_cost == "expensive" and self.task.backend == "plain":
            return 1
        return MOST_IMAGE_ENVS if self.architecture.images else MOST_ENVS

    @property
    def envs_per_worker(self) -> int:
        job = self.job
        if job.envs_per_worker != "auto":
            return job.envs_per_worker
        wanted = job.method.envs_per_worker(job.worker_range[1], job.step_cost == "cheap")
        return min(wanted, self._most_envs(job.step_cost))

    @property
    def workload(self) -> Workload:
        workload = Workload(self.job.worker_range[1], self.envs_per_worker, self.job.step_cost == "cheap")
        if workload.workers == 1 or self.architecture.needs_torch or not workload.cheap_steps:
            return workload
        step = TYPICAL_SECONDS["plain step" if self.task.backend == "plain" else "vector step"]
        seconds = TYPICAL_SECONDS["acting"] + workload.envs_per_worker * step
        return workload._replace(worthwhile_steps=TYPICAL_SECONDS["worthwhile push"] / seconds)

    @property
    def regime(self) -> Regime:
        return self.job.method.regime(self.workload)

    def setup(self, rng: np.random.Generator) -> Setup:
        job = self.job
        return Setup(self.architecture, self.actor_size, job.workdir, self.workload, rng, job.gpus_per_worker > 0)

    def env_index(self, worker: int) -> int:
        """The index of a worker's first environment. Evaluation counts as the worker after the last."""
        return self.first_env_index + worker * self.envs_per_worker

    @property
    def clips_rewards(self) -> bool:
        clip = self.job.method.clip_rewards
        return self.task.preprocessed_atari and not self.job.continuing if clip == "auto" else clip

    @property
    def step_timeout(self) -> float:
        seen = max(max(task.start_seconds, task.step_seconds) for task in (self.task, self.for_evaluation().task))
        return max(30, 10 * seen) if self.job.step_timeout == "auto" else self.job.step_timeout

    def rng(self, *identity: int) -> np.random.Generator:
        """A stream of its own for each identity. Sums such as seed + worker would overlap between runs."""
        return np.random.default_rng(np.random.SeedSequence(self.job.seed, spawn_key=identity))


def env_indices(job: Job) -> range:
    """Every `env_index` that a run's workers and its periodic evaluation can hold, in steps of one worker's share."""
    each = MOST_ENVS if job.envs_per_worker == "auto" else job.envs_per_worker
    return range(0, each * (job.worker_range[1] + 1), each)
