"""The evaluation budget: how much evaluation the training so far allows, and what a round is likely to cost.

A reproducible run counts its budget in forward passes, steps and resets. If evaluation takes at most a twentieth of
each, it takes at most a twentieth of the time, whatever each of them costs. Any other run counts it in seconds.
"""

import math
from typing import Any

import numpy as np

from rl_cluster.evaluation.results import Cost, EvalResult
from rl_cluster.training.messages import TrainingStats
from rl_cluster.training.plan import Plan

SHARE = 0.045  # Of the 5% that the docs allow, a little is left for the driver's own work.
# Training on a batch of steps takes at least as long as so many forward passes, and this share of one for each step.
LEARNING_EFFORT, EFFORT_PER_STEP = 2, 1 / 8
# A vector environment that is this quick costs about what the network does, so only the forward passes count.
QUICK_VECTOR_SECONDS = 5e-4
UNKNOWN_EPISODE_LENGTH = 1000
MARGIN = 1.25  # A round begins only when the budget covers so many times its likely cost.
# A test environment's step or reset counts as slower than training's only above these, where a timing is steady.
MEASURABLE_STEP_SECONDS, MEASURABLE_RESET_SECONDS = 2e-4, 3e-3


def round_sizes(episodes: int, fewest: int) -> list[int]:
    """The sizes that a round may have, largest first. There are few, so that cached results are often of use."""
    sizes = [episodes]
    while sizes[-1] // 2 >= fewest:
        sizes.append(sizes[-1] // 2)
    return sizes


def _slowdown(tested: float, trained: float, measurable: float) -> float:
    """How many times as long the test environment takes, rounded up coarsely so that it is the same in every run."""
    slower = tested / max(trained, measurable / 16)
    return 2 * 4.0 ** math.ceil(math.log(slower / 2, 4)) if tested > measurable and slower > 2 else 1.0


class EvaluationBudget:
    def __init__(self, plan: Plan, start: dict[str, Any]) -> None:
        job, tested = plan.job, plan.for_evaluation()
        self.plan, self._processes = plan, job.worker_range[1] if job.workers else 1
        self.steps, self.episodes = start.get("steps", 0), start.get("episodes", 0)
        self.seconds: float = start.get("seconds", 0.0)
        lengths = [episode[1] for episode in start.get("recent_episodes", [])]
        self._length = float(np.mean(lengths)) if lengths else UNKNOWN_EPISODE_LENGTH
        # Like the other arrays here, this has the fields of `Cost`: forward passes, steps, resets and seconds.
        self._left = np.array([0, 0, 0, math.inf] if plan.repeats else [math.inf, math.inf, math.inf, 0])
        self._step_seconds, self._side_by_side = tested.task.step_seconds, tested.task.backend != "plain"
        learns = job.method.uses_gradients
        self._effort = LEARNING_EFFORT + EFFORT_PER_STEP * plan.envs_per_worker if learns else 1.0
        if tested.task.backend == "native" and self._step_seconds < QUICK_VECTOR_SECONDS:
            self._left[1:3] = math.inf
            self._effort = min(self._effort, LEARNING_EFFORT)
        if job.continuing:  # Training never resets a continuing task, so resets cannot be budgeted.
            self._left[2] = math.inf
        step_ratio = _slowdown(self._step_seconds, plan.task.step_seconds, MEASURABLE_STEP_SECONDS)
        reset_ratio = _slowdown(tested.task.reset_seconds, plan.task.reset_seconds, MEASURABLE_RESET_SECONDS)
        self._slowdown = np.array([1, step_ratio, reset_ratio])
        self._reset_seconds = tested.task.reset_seconds if tested.task.reset_seconds > MEASURABLE_RESET_SECONDS else 0
        self._correction = np.ones(4)  # What the last round cost, divided by its estimate.

    def add_training(self, stats: TrainingStats, seconds: float) -> None:
        """`seconds` is the time that the run has trained for in all."""
        counts = np.array(
            [
                self._effort * stats.steps / self.plan.envs_per_worker,
                stats.steps,
                stats.episodes,
            ]
        )
        self._left += SHARE * np.append(counts / self._processes / self._slowdown, max(0, seconds - self.seconds))
        self.steps, self.episodes = self.steps + stats.steps, self.episodes + stats.episodes
        self.seconds = max(self.seconds, seconds)
        if stats.episodes:
            self._length = stats.length_sum / stats.episodes

    @property
    def episodes_per_process(self) -> float:
        return max(self.episodes, self.steps / self._length) / self._processes

    @property
    def left(self) -> Cost:
        return Cost(*self._left.tolist())

    def _estimate(self, episodes: int, step_limit: int) -> np.ndarray:
        length = step_limit if self.plan.job.continuing else min(self._length, step_limit)
        tested, step_seconds = self.plan.for_evaluation(), self._step_seconds
        waves = math.ceil(episodes / tested.most_envs)
        if tested.task.backend == "native":  # The check timed a step of a whole batch.
            step_seconds /= self.plan.envs_per_worker
        if not self.plan.test and self.steps:  # The check's first steps can be much slower than later ones.
            step_seconds = min(step_seconds, self.seconds * self._processes / self.steps)
        steps = length * (waves * self.plan.envs_per_worker if self._side_by_side else episodes)
        seconds = steps * max(step_seconds, 1e-7) + episodes * self._reset_seconds
        return np.array([waves * length, steps, episodes, seconds])

    def likely_cost(self, episodes: int, step_limit: int) -> Cost:
        return Cost(*(self._estimate(episodes, step_limit) * self._correction).tolist())

    def covers(self, episodes: int, step_limit: int) -> bool:
        return bool((MARGIN * np.array(self.likely_cost(episodes, step_limit)) <= self._left).all())

    def calibrate(self, result: EvalResult, episodes: int) -> None:
        """Corrects the estimates. A round that was abandoned would have cost more, so its cost counts double."""
        correction = np.array(result.cost) / self._estimate(episodes, result.step_limit)
        whole = result.played == episodes
        self._correction = correction if whole else np.maximum(self._correction, 2 * correction)
        self._correction[2] = max(1, self._correction[2])

    def spend(self, cost: Cost) -> None:
        self._left -= np.array(cost)
