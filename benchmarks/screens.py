"""Atari's observations at no cost, so that only the trainer is timed."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Screens(gymnasium.Env):
    observation_space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = spaces.Discrete(6)
    screens = np.random.default_rng(0).integers(256, size=(8, 4, 84, 84), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.screens[0], {}

    def step(self, action):
        self.time += 1
        return self.screens[self.time % 8], float(action == self.time % 8), self.time == 200, False, {}
