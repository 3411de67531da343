"""A job made concrete for its environment: what every worker and the server start from."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rl_cluster.envs.task import Task
from rl_cluster.errors import JobError
from rl_cluster.job import Job, NetworkSettings
from rl_cluster.methods.reuse import FEW_WORKERS
from rl_cluster.methods.search import MAX_SIMPLEX_WEIGHTS
from rl_cluster.networks.architecture import Architecture
from rl_cluster.networks.distribution import Exploration
from rl_cluster.networks.network import Network

MOST_ENVS = 32
MOST_IMAGE_ENVS = 16
MAX_POPULATION_WEIGHTS = 100_000_000
# Past either, more copies of a simulator would only delay the first update.
SLOW_STEP_SECONDS, SLOW_START_SECONDS = 0.05, 3.0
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

    def for_evaluation(self) -> "Plan":
        return replace(self, job=self.test[0], task=self.test[1], test=None) if self.test else self

    @property
    def repeats(self) -> bool:
        """Whether the same job gives the same run, so that nothing in it may depend on the clock."""
        return not self.job.workers or not (self.job.preset.asynchronous or self.job.preset.by_rllib)

    @property
    def most_envs(self) -> int:
        """How many environments one process should hold at most."""
        if self.job.envs_per_worker != "auto":
            return self.job.envs_per_worker
        slow = self.task.step_seconds > SLOW_STEP_SECONDS or self.task.start_seconds > SLOW_START_SECONDS
        if slow and self.task.backend == "plain":  # A fast back end's start is mostly paid once, not for each copy.
            return 1
        return MOST_IMAGE_ENVS if self.architecture.images else MOST_ENVS

    @property
    def envs_per_worker(self) -> int:
        job, preset = self.job, self.job.preset
        if job.envs_per_worker != "auto":
            return job.envs_per_worker
        # The total is shared out among the fewest workers, so that more do not mean a larger batch.
        total = preset.envs if preset.steps else job.episodes
        share = total if "population" in preset.settings else math.ceil(total / job.worker_range[0])
        return min(share, self.most_envs)

    def episodes_of(self, worker: int) -> int:
        """How many whole episodes this worker brings to an update."""
        if self.job.preset.steps:
            return self.envs_per_worker
        return max(1, len(range(worker, self.job.episodes, self.job.worker_range[0])))

    @property
    def rollout_steps(self) -> int:
        return self.rollout_steps_among(self.job.worker_range[0])

    def rollout_steps_among(self, live_workers: int) -> int:
        job, preset = self.job, self.job.preset
        if isinstance(job.rollout_steps, int):
            return job.rollout_steps
        steps, fewest = preset.steps or 0, job.worker_range[0]
        workers = max(live_workers, fewest)
        if preset.sends != "change":
            return steps
        if workers <= FEW_WORKERS:  # Each makes a whole update by itself, so it needs a whole batch.
            return steps * fewest
        # Past one environment each, only shorter rollouts keep the experience that is being reused fresh.
        return steps // 2 if workers >= 2 * preset.envs else steps

    def env_index(self, worker: int) -> int:
        """The index of a worker's first environment. Evaluation counts as the worker after the last."""
        return self.first_env_index + worker * self.envs_per_worker

    @property
    def clips_rewards(self) -> bool:
        clip = self.job.clip_rewards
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


def exploration(job: Job, steps: float = math.inf) -> Exploration | None:
    """How an action-value method acts after so many steps; None for the methods that have a policy."""
    if job.preset.estimator != "action-value":
        return None
    if job.exploration == "epsilon-greedy":
        return Exploration(epsilon=max(job.epsilon, 1 - steps / job.exploration_steps))
    return Exploration(temperature=job.temperature if job.exploration == "softmax" else 0)


def check_method_fits(job: Job, network: Network) -> None:
    actions, preset = network.actions, job.preset
    if preset.estimator == "action-value" and (actions.groups != 1 or actions.numbers):
        raise JobError(f"{job.algorithm} values each action, so it needs one discrete choice, not {actions.space}")
    architecture = network.architecture
    if job.network.activation != "auto" and not architecture.hidden:
        raise JobError("network.activation would be ignored: this network has no hidden layer")
    samples_numbers = actions.numbers and preset.estimator != "score"
    if job.network.log_std != NetworkSettings().log_std and not samples_numbers:
        raise JobError(f"network.log_std would be ignored: {job.algorithm} samples no continuous action here")
    if preset.by_rllib:
        unsupported = {
            "images, an LSTM or a trunk": architecture.needs_torch,
            "a network without hidden layers": not architecture.hidden,
            "action masks": architecture.mask_source,
            "actions that mix choices and numbers": actions.groups and actions.numbers,
        }
        for what, found in unsupported.items():
            if found:
                raise JobError(f"{job.algorithm} cannot run with {what}; ppo can")
    limit = MAX_SIMPLEX_WEIGHTS if preset.rule == "nelder-mead" else MAX_POPULATION_WEIGHTS // job.population
    if preset.estimator == "score" and (size := int((~network.frozen()).sum())) > limit:
        raise JobError(
            f"{job.algorithm} can search {limit:,} weights, and this network has {size:,}; "
            "use a smaller one, or a gradient method"
        )
