"""An environment with levels, and callbacks for it."""

from collections import Counter, deque

import gymnasium
import numpy as np
from gymnasium import spaces


class Levels(gymnasium.Env):
    """Episodes of one step. The action that pays 1 is the level's last bit, and `info` tells the level."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, level=0):
        self.level = level

    def harder(self, by=1):
        self.level += by

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(action == self.level % 2), True, False, {"level": self.level}


class Climb:
    """One level up at each report, up to the `top`."""

    def __init__(self, top):
        self.top, self.level = top, 0

    def __call__(self, metrics, run):
        if self.level < self.top:
            self.level += 1
            run.call_envs("harder")


def explore_less(metrics, run, weight=0.0):
    run.set(entropy_weight=weight)


class Idle:
    pass


class Remembers:
    def __init__(self):
        self.counts, self.recent, self.seen, self.sums = Counter(), deque(maxlen=2), set(), np.zeros(1)
        self.bounds = {}

    def __call__(self, metrics, run):
        self.counts[metrics["steps"] > 5000] += 1
        self.recent.append(metrics["steps"])
        self.seen.add(metrics["steps"])
        self.sums += 1
        self.bounds.setdefault("first", (metrics["steps"], float("inf")))
        (run.path / "memory.txt").write_text(repr([self.counts, self.recent, len(self.seen), self.sums, self.bounds]))


def enough(metrics, run):
    if metrics["steps"] > 5000:
        run.stop()
