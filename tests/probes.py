"""Tiny environments, each of which can be learned only if one feature works."""

import gymnasium
import numpy as np
from gymnasium import spaces


def parts(space, value):
    """Each simple space within `space`, with its part of `value`."""
    if isinstance(space, spaces.Dict):
        return [pair for key in sorted(space) for pair in parts(space[key], value[key])]
    if isinstance(space, spaces.Tuple):
        return [pair for child, item in zip(space, value, strict=True) for pair in parts(child, item)]
    return [(space, np.asarray(value, float))]


def two_samples(space):
    """Two fixed values that differ in each part that can differ."""
    if isinstance(space, spaces.Dict):
        pairs = {key: two_samples(child) for key, child in space.items()}
        return [{key: pair[side] for key, pair in pairs.items()} for side in (0, 1)]
    if isinstance(space, spaces.Tuple):
        return list(zip(*map(two_samples, space), strict=True))
    space.seed(0)
    first, *others = (space.sample() for _ in range(20))
    return [first, max(others, key=lambda other: np.abs(np.asarray(other, float) - first).sum())]


class Cue(gymnasium.Env):
    """Shows one of two observations, and pays up to 1 for the action that goes with it. One step an episode."""

    def __init__(self, observation_space=None, action_space=None, cues=None):
        self.observation_space = spaces.Discrete(2) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.cues, self.answers = cues or two_samples(self.observation_space), two_samples(self.action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.random() < 0.5)
        return self.cues[self.side], {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        scores = []
        wanted = parts(self.action_space, self.answers[self.side])
        for (space, given), (_, right) in zip(parts(self.action_space, action), wanted, strict=True):
            span = np.nan_to_num(space.high - space.low * 1.0, posinf=4) if isinstance(space, spaces.Box) else 0
            gaps = np.abs(given - right) / span.clip(1e-9) if np.any(span) else given != right
            scores.append(1 - np.mean(gaps))
        return self.cues[self.side], float(np.mean(scores)), True, False, {"success": min(scores) > 0.9}


class Target(gymnasium.Env):
    """Pays for an action near `target`."""

    observation_space = spaces.Discrete(1)

    def __init__(self, low=300, high=500, target=450):
        self.action_space, self.target = spaces.Box(low, high, (1,)), target

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert np.isfinite(action).all() and self.action_space.contains(action)
        return 0, -abs(float(action[0]) - self.target), True, False, {}


class Masked(gymnasium.Env):
    """100 actions, of which 1 to 3 are legal. The highest legal one pays 1, and an illegal one raises."""

    action_space = spaces.Discrete(100)

    def __init__(self, source="info", empty_at=None):
        self.source, self.empty_at, self.steps = source, empty_at, 0
        self.observation_space = spaces.Discrete(1)
        if source == "observation":
            self.observation_space = spaces.Dict(seen=spaces.Discrete(1), action_mask=spaces.MultiBinary(100))
        if source == "method":
            self.action_masks = lambda: self.mask

    def _show(self):
        self.mask = np.zeros(100, np.int8)
        if self.steps != self.empty_at:
            self.mask[self.np_random.integers(10, size=3) * 11] = 1
        if self.source == "observation":
            return {"seen": 0, "action_mask": self.mask}, {}
        return 0, {"action_mask": self.mask} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._show()

    def step(self, action):
        assert self.mask[action], f"action {action} is illegal"
        reward, self.steps = float(action == self.mask.nonzero()[0][-1]), self.steps + 1
        observation, info = self._show()
        return observation, reward, False, self.steps % 4 == 0, info


class Recall(gymnasium.Env):
    """Shows a cue, then `delay` blank steps, and pays 1 if the last action names the cue. A guess earns 0.5."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, delay=3):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.random() < 0.5), 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action):
        over, self.time = self.time == self.delay, self.time + 1
        return np.array([0, self.time == self.delay], np.float32), float(over and action == self.cue), over, False, {}


class Clock(gymnasium.Env):
    """Shows the time and pays it. Episodes end after `length` steps, by termination and time limit in turn."""

    observation_space = spaces.Box(0, 100, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, reuse=False):
        self.length, self.reuse, self.episodes, self.buffer = length, reuse, 0, np.zeros(1, np.float32)

    def _show(self):
        self.buffer[0] = self.time
        return self.buffer if self.reuse else self.buffer.copy()

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._show(), {}

    def step(self, action):
        self.time += 1
        ended = self.time == self.length
        self.episodes += ended
        odd = self.episodes % 2 == 1
        return self._show(), float(self.time), ended and odd, ended and not odd, {"time": self.time, "note": "text"}


def small_trunk(observation_space, width=16):
    from torch import nn

    return nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(observation_space.shape)), width), nn.Tanh())
