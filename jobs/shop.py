"""An example of your own environment: ordering stock for a shop whose goods spoil."""

import gymnasium
import numpy as np
from gymnasium import spaces

MEAN_DEMAND = [2, 2, 2, 3, 4, 8, 9]  # Monday to Sunday
PRICE, COST, SPOIL_CHANCE = 3.0, 1.0, 0.25


class Shop(gymnasium.Env):
    def __init__(self, shelf=15, days=28):
        self.shelf, self.days = shelf, days
        self.observation_space = spaces.Dict(stock=spaces.Box(0, shelf, ()), weekday=spaces.Discrete(7))
        self.action_space = spaces.Discrete(shelf + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = self.stock = self.wanted = self.sold = 0
        return self.observe(), {}

    def step(self, order):
        demand = self.np_random.poisson(MEAN_DEMAND[self.day % 7])
        sales = min(demand, self.stock + order)
        self.stock = self.np_random.binomial(self.stock + order - sales, 1 - SPOIL_CHANCE)
        self.day, self.wanted, self.sold = self.day + 1, self.wanted + demand, self.sold + sales
        # The shop would go on after the last day, so that is a time limit and not an end.
        truncated = self.day == self.days
        info = {"served": self.sold / max(self.wanted, 1)}
        return self.observe(), PRICE * sales - COST * order, False, truncated, info

    def observe(self):
        return {"stock": np.array(self.stock, np.float32), "weekday": self.day % 7}

    def action_masks(self):
        """An order must fit on the shelf."""
        return np.arange(self.shelf + 1) <= self.shelf - self.stock
