import gymnasium
import numpy as np


class Side(gymnasium.Env):
    """Pays 1 for naming the bright half of a picture. `label` is reported as its length."""

    observation_space = gymnasium.spaces.Box(0, 255, (6, 6, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, label=""):
        self.label = label

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        self.picture = self.np_random.integers(100, size=(6, 6, 1), dtype=np.uint8)
        self.picture[3 * self.side : 3 * self.side + 3] += 100
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.side), True, False, {"label": len(self.label)}
