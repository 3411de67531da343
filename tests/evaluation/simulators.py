"""Environments on which a policy is easily misjudged."""

import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Turncoat(gymnasium.Env):
    """Action 1 pays, in episodes of 5 steps. After `turn` steps, the copies that train pay for action 0 instead."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, env_index, turn=10**9, training_copies=4, pay=1.0, pause=0, steady=False):
        self.pause, self.steady = pause, steady
        self.turn, self.pay, self.steps = turn if env_index < training_copies else 10**9, pay, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 5
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        if self.pause:
            time.sleep(self.pause)
        self.steps, self.left = self.steps + 1, self.left - 1
        reward = self.pay * action if self.steps <= self.turn else 0.5 * (1 - action)
        if self.steady and self.steps > self.turn:
            reward = 0
        return self.np_random.random(1, np.float32), float(reward), not self.left, False, {}


class Gamble(Turncoat):
    """Action 0 pays 1 and action 1 pays 2, but once in 500 times it costs 100,000."""

    def __init__(self):
        super().__init__(0)

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        self.left = 10
        return observation, info

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, -1e5 if action and self.np_random.random() < 0.002 else 1.0 + action, *rest


class Noise(gymnasium.Env):
    """Pays a number with mean 0 that depends on the seed and the actions, and that no policy can raise."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=2).astype(np.float32), {}

    def step(self, action):
        luck = np.random.default_rng([self.np_random.integers(2**31), int(action.view(np.uint32)[0])])
        return np.zeros(2, np.float32), luck.normal(), True, False, {}


class Alternate(gymnasium.Env):
    """Pays for each change of action, and always looks the same. So only a policy that samples can score."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return 0, {}

    def step(self, action):
        self.actions.append(action)
        return 0, float(self.actions[-2:] in ([0, 1], [1, 0])), len(self.actions) == 21, False, {}


class Ledger(gymnasium.Env):
    """Ignores its seed. Each reset turns to the next of its pages, or to the one that is asked for; page p pays p."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)

    def __init__(self, pages=20, bonus=0):
        self.pages, self.bonus, self.page = pages, bonus, -1

    def reset(self, *, seed=None, options=None):
        self.page = options.pop("page") if options else (self.page + 1) % self.pages
        return 0, {}

    def step(self, action):
        return 0, float(self.page + self.bonus), True, False, {"page": self.page}


class PrivateLuck(Ledger):
    """Every copy draws the same numbers, from a generator of its own."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(7)

    def reset(self, *, seed=None, options=None):
        self.page = self.rng.normal()
        return 0, {}


class Metered(gymnasium.Wrapper):
    """Adds its role to `counts` at each step: copies from `first_evaluated` on are evaluation's."""

    def __init__(self, env_index, counts, first_evaluated):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.counts, self.role = counts, "evaluation" if env_index >= first_evaluated else "training"

    def step(self, action):
        self.counts.append(self.role)
        return self.env.step(action)


IMPORTED_IN = os.getpid()  # The check plays more steps in a fork, which must not use up a fault.


class Fragile(gymnasium.Wrapper):
    """CartPole that hangs, segfaults or raises at its fifth step: always, or only while the file `once` is missing."""

    def __init__(self, fault, once=None):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.fault, self.once, self.steps = fault, once and Path(once), 0

    def step(self, action):
        self.steps += 1
        if self.steps >= 5 and os.getpid() == IMPORTED_IN and not (self.once and self.once.exists()):
            if self.once:
                self.once.write_text(str(os.getpid()))
            if self.fault == "segfault":
                os.kill(os.getpid(), signal.SIGSEGV)
            time.sleep(3600 if self.fault == "hang" else 0)
            raise RuntimeError("the solver diverged")
        return self.env.step(action)
