"""Tasks whose observations tell where each one came from, and tasks with goals."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Numbered(gymnasium.Env):
    """Shows a number that is its episode's own, its length, the step and the last action. Step t, from 0, pays 2 ** t.

    Episodes of odd length terminate, and the others meet a time limit.
    """

    observation_space, action_space = spaces.Box(0, 1000, (4,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name, self.length, self.time = self.np_random.random(), self.np_random.integers(1, 7), 0
        return np.float32([self.name, self.length, 0, 0]), {}

    def step(self, action):
        self.time += 1
        over, seen = self.time == self.length, np.float32([self.name, self.length, self.time, action])
        return seen, 2.0 ** (self.time - 1), over and self.length % 2 == 1, over and self.length % 2 == 0, {}


class Reach(gymnasium.Env):
    """A point must come within a short way of a goal, in so many dimensions that chance never gets there."""

    def __init__(self, ends_at_goal=False, fixed_goal=False, size=4):
        box = spaces.Box(-1, 1, (size,))
        self.observation_space, self.action_space = spaces.Dict(achieved_goal=box, desired_goal=box), box
        self.ends_at_goal, self.fixed_goal, self.size = ends_at_goal, fixed_goal, size

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(np.linalg.norm(achieved_goal - desired_goal) > 0.15)

    def seen(self):
        return {"achieved_goal": self.place, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-0.9, 0.9, (2, self.size)).astype(np.float32)
        self.goal, self.time = np.full_like(self.goal, 0.5) if self.fixed_goal else self.goal, 0
        return self.seen(), {}

    def step(self, action):
        self.place, self.time = (self.place + 0.2 * action).clip(-1, 1), self.time + 1
        reward = self.compute_reward(self.place, self.goal, {})
        return self.seen(), reward, self.ends_at_goal and reward == 0, self.time == 20, {"is_success": reward == 0}
