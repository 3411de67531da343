"""How much evaluation training has paid for so far, and what a reading is likely to cost.

A run that repeats keeps its accounts in forward passes, steps and resets. If evaluation takes at most a twentieth of
each, it takes at most a twentieth of the time, whatever each of them costs. Any other run keeps them in seconds.
"""

import math
from typing import Any

import numpy as np

from rl_cluster.evaluation.readings import Cost, Reading
from rl_cluster.training.messages import Stretch
from rl_cluster.training.plan import Plan

SHARE = 0.045  # Of the 5% that is promised, a little is left for the driver's own work.
# Training on a batch of steps takes at least as long as so many forward passes, and this share of one for each step.
LEARNING_EFFORT, EFFORT_PER_STEP = 2, 1 / 8
# A vector environment that is this quick costs about what the network does, so only the forward passes count.
QUICK_VECTOR_SECONDS = 5e-4
UNKNOWN_EPISODE_LENGTH = 1000
# A test environment's step or reset counts as slower than training's only above these, where a timing is steady.
MEASURABLE_STEP_SECONDS, MEASURABLE_RESET_SECONDS = 2e-4, 3e-3


def _price(tested: float, trained: float, measurable: float) -> float:
    """How many times as long the test environment takes, rounded up coarsely so that it is the same in every run."""
    slower = tested / max(trained, measurable / 16)
    return 2 * 4.0 ** math.ceil(math.log(slower / 2, 4)) if tested > measurable and slower > 2 else 1.0


class Allowance:
    def __init__(self, plan: Plan, start: dict[str, Any]) -> None:
        job, tested = plan.job, plan.for_evaluation()
        self.plan, self._processes = plan, job.worker_range[1] if job.workers else 1
        self.steps, self.episodes = start.get("steps", 0), start.get("episodes", 0)
        self.seconds: float = start.get("seconds", 0.0)
        lengths = [episode[1] for episode in start.get("recent_episodes", [])]
        self._length = float(np.mean(lengths)) if lengths else UNKNOWN_EPISODE_LENGTH
        self._credit = np.array([0, 0, 0, math.inf] if plan.repeats else [math.inf, math.inf, math.inf, 0])
        self._step_seconds, self._side_by_side = tested.task.step_seconds, tested.task.backend != "plain"
        learns = job.method.uses_gradients
        self._effort = LEARNING_EFFORT + EFFORT_PER_STEP * plan.envs_per_worker if learns else 1.0
        if tested.task.backend == "native" and self._step_seconds < QUICK_VECTOR_SECONDS:
            self._credit[1:3] = math.inf
            self._effort = min(self._effort, LEARNING_EFFORT)
        if job.continuing:  # Its episodes begin only in evaluation.
            self._credit[2] = math.inf
        step_price = _price(self._step_seconds, plan.task.step_seconds, MEASURABLE_STEP_SECONDS)
        reset_price = _price(tested.task.reset_seconds, plan.task.reset_seconds, MEASURABLE_RESET_SECONDS)
        self._price = np.array([1, step_price, reset_price])
        self._reset_seconds = tested.task.reset_seconds if tested.task.reset_seconds > MEASURABLE_RESET_SECONDS else 0
        # What the last reading cost, over the rough guess at it.
        self._correction = np.ones(4)

    def earn(self, stretch: Stretch, seconds: float) -> None:
        """`seconds` is the time that the run has trained for in all."""
        counts = np.array([self._effort * stretch.steps / self.plan.envs_per_worker, stretch.steps, stretch.episodes])
        self._credit += SHARE * np.append(counts / self._processes / self._price, max(0, seconds - self.seconds))
        self.steps, self.episodes = self.steps + stretch.steps, self.episodes + stretch.episodes
        self.seconds = max(self.seconds, seconds)
        if stretch.episodes:
            self._length = stretch.length_sum / stretch.episodes

    @property
    def episodes_per_process(self) -> float:
        return max(self.episodes, self.steps / self._length) / self._processes

    @property
    def credit(self) -> Cost:
        return Cost(*self._credit.tolist())

    def _guess(self, episodes: int, step_limit: int) -> np.ndarray:
        length = step_limit if self.plan.job.continuing else min(self._length, step_limit)
        waves = math.ceil(episodes / self.plan.for_evaluation().most_envs)
        step_seconds = self._step_seconds
        if (
            self.plan.for_evaluation().task.backend == "native"
        ):  # It steps a batch as quickly as the one that was timed.
            step_seconds /= self.plan.envs_per_worker
        if not self.plan.test and self.steps:  # The check's first steps can be much slower than later ones.
            step_seconds = min(step_seconds, self.seconds * self._processes / self.steps)
        steps = length * (waves * self.plan.envs_per_worker if self._side_by_side else episodes)
        return np.array(
            [waves * length, steps, episodes, steps * max(step_seconds, 1e-7) + episodes * self._reset_seconds]
        )

    def likely_cost(self, episodes: int, step_limit: int) -> Cost:
        return Cost(*(self._guess(episodes, step_limit) * self._correction).tolist())

    def covers(self, readings: float, episodes: int, step_limit: int) -> bool:
        return bool((readings * np.array(self.likely_cost(episodes, step_limit)) <= self._credit).all())

    def learn(self, reading: Reading, episodes: int) -> None:
        """A reading that was given up would have cost more, so the next waits for twice as much."""
        correction = np.array(reading.cost) / self._guess(episodes, reading.step_limit)
        whole = reading.played == episodes
        self._correction = correction if whole else np.maximum(self._correction, 2 * correction)
        self._correction[2] = max(1, self._correction[2])

    def spend(self, cost: Cost) -> None:
        self._credit -= np.array(cost)
