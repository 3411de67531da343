"""Environments that keep their own record of what happened to them, to hold against the trainer's."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from threadpoolctl import threadpool_info


class Witness(gymnasium.Env):
    """Shows random numbers near 1000 and pays 1 a step. Environment i has episodes of `lengths[i]` steps, in turn.

    `seen` gathers the observations that were acted on. `faults` maps a step of environment `culprit` to what
    is spoilt then: "observation" or "reward".
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, env_index, lengths=(3, 5), time_limit=False, seen=None, faults=None, culprit=1):
        self.index, self.length, self.time_limit = env_index, lengths[env_index % len(lengths)], time_limit
        self.seen, self.faults, self.steps = seen, (faults or {}) if env_index == culprit else {}, 0

    def _show(self):
        self.shown = self.np_random.normal(1000, 50, 2).astype(np.float32)
        return self.shown

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._show(), {}

    def step(self, action):
        if self.seen:
            self.seen(self.index, self.shown)
        self.time, self.steps = self.time + 1, self.steps + 1
        fault, ended = self.faults.get(self.steps), self.time == self.length
        observation = self._show() * (np.nan if fault == "observation" else 1)
        reward = np.inf if fault == "reward" else 1.0
        return observation, reward, ended and not self.time_limit, ended and self.time_limit, {"won": 1}


class ShortOrLong(gymnasium.Env):
    """Pays 1 a step, for 10 or 1,000 steps with equal chance."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.choice([10, 1000])
        return 0, {}

    def step(self, action):
        self.left -= 1
        return 0, 1.0, self.left == 0, False, {}


class Tracked(gymnasium.Wrapper):
    """Has a file in `folder` for as long as it is open. Its first step writes the process's thread count there."""

    def __init__(self, env, folder, close_seconds=0):
        super().__init__(env)
        self.file, self.stepped = Path(folder, f"{os.getpid()}-{id(self)}"), False
        self.close_seconds = close_seconds
        self.file.touch()

    def step(self, action):
        if not self.stepped:
            self.stepped = True
            self.file.write_text(str(max(pool["num_threads"] for pool in threadpool_info())))
        return self.env.step(action)

    def close(self):
        time.sleep(self.close_seconds * self.stepped)
        self.file.unlink()
        super().close()
