"""Three simulators of the kind that businesses bring, each with a hand-written rule to compare a policy with.

They are in raw units, as people write them. `python -m benchmarks.simulators` optimises the rules' parameters again.
"""

import math
import random
from statistics import fmean
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces


class Simulator(gymnasium.Env):
    """`rule` acts on the observation alone, with the parameters in `best`, which were searched within `bounds`."""

    bounds: ClassVar[list[tuple[float, float]]]
    best: ClassVar[list[float]]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.random, self.time = random.Random(int(self.np_random.integers(2**63))), 0
        self.begin()
        return self.observe(), {}


class Storage(Simulator):
    """A factory's battery, hour by hour for a week. The reward is the electricity bill, in euros.

    Most of the bill is the factory's own demand, which no action changes. Trading at random loses money, and while the
    battery is empty, half of the actions do nothing.
    """

    CAPACITY_KWH, POWER_KW, EFFICIENCY, WEAR_PER_KWH, HOURS = 400, 100, 0.92, 0.005, 168
    observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float32)
    action_space = spaces.Box(-POWER_KW, POWER_KW, (1,), np.float32)
    bounds: ClassVar = [(40, 140), (60, 180), (0, 60), (-30, 30), (-30, 30)]
    best: ClassVar = [81.79, 128.59, 10.12, -9.26, 24.32]

    def begin(self):
        self.charge, self.deviation = 0.0, self.random.gauss(0, 20)

    def observe(self):
        hour = self.time % 24
        self.price = 100 + 30 * math.sin((hour - 12) * math.tau / 24) + self.deviation  # Euros for a MWh.
        self.demand = 250 + 150 * (7 <= hour < 19)
        return np.array([self.charge, self.price, self.demand, hour, self.HOURS - self.time], np.float32)

    def step(self, action):
        room = (self.CAPACITY_KWH - self.charge) / self.EFFICIENCY
        bought = min(max(float(action[0]), -self.charge * self.EFFICIENCY), room)
        self.charge += bought * self.EFFICIENCY if bought > 0 else bought / self.EFFICIENCY
        used = self.demand + self.random.gauss(0, 60)
        bill = (used + bought) * self.price / 1000 + self.WEAR_PER_KWH * abs(bought)
        self.time += 1
        self.deviation = 0.8 * self.deviation + self.random.gauss(0, 12)
        return self.observe(), -bill, self.time == self.HOURS, False, {}

    def rule(self, observation, buy_below, sell_above, by_charge, by_sine, by_cosine):
        """Two price thresholds, which move with the charge and the time of day. It sells what is left at the end."""
        charge, price, _, hour, hours_left = observation.tolist()
        angle = hour * math.tau / 24
        price += by_charge * charge / self.CAPACITY_KWH + by_sine * math.sin(angle) + by_cosine * math.cos(angle)
        if price > sell_above or charge > (hours_left - 1) * self.POWER_KW:
            return [-self.POWER_KW]
        return [self.POWER_KW if price < buy_below and hours_left > 4 else 0]


class Queues(Simulator):
    """One machine serves three queues, and loses time whenever it changes over. The reward is the cost of waiting.

    The work never ends: the time limit only cuts it into long episodes.
    """

    ARRIVALS, SERVICE, WAITING_COSTS = (0.2, 0.15, 0.1), (0.8, 0.7, 0.6), (4.0, 1.0, 2.0)
    ROOM, LOST_ORDER, CHANGEOVER, MINUTES = 20, 50.0, 2, 2000
    observation_space = spaces.Dict(
        {"waiting": spaces.Box(0, ROOM, (3,), np.float32), "set_up_for": spaces.Discrete(3)}
    )
    action_space = spaces.Discrete(3)
    bounds: ClassVar = [(0.05, 2), (0.05, 2), (0, 30), (0, 10), (0, 5)]
    best: ClassVar = [0.3, 0.71, 21.18, 0.9, 0.0]

    def begin(self):
        self.waiting, self.set_up_for = [0, 0, 0], 0

    def observe(self):
        return {"waiting": np.array(self.waiting, np.float32), "set_up_for": self.set_up_for}

    def step(self, action):
        chosen, waiting, draw, cost = int(action), self.waiting, self.random.random, 0.0
        changes = chosen != self.set_up_for
        if not changes and waiting[chosen] and draw() < self.SERVICE[chosen]:
            waiting[chosen] -= 1
        # A changeover is one decision that takes several minutes.
        for _ in range(self.CHANGEOVER if changes else 1):
            for queue, rate in enumerate(self.ARRIVALS):
                if draw() < rate:
                    cost += self.LOST_ORDER * (waiting[queue] == self.ROOM)
                    waiting[queue] = min(self.ROOM, waiting[queue] + 1)
                cost += self.WAITING_COSTS[queue] * waiting[queue]
        self.time, self.set_up_for = self.time + 1, chosen
        return self.observe(), -cost, False, self.time == self.MINUTES, {}

    def rule(self, observation, second_weight, third_weight, busy_margin, loyalty, idle_margin):
        """It changes to the queue with the most weighted work, if that leads the present one by a margin."""
        present, waiting = observation["set_up_for"], observation["waiting"].tolist()
        work = [count * weight for count, weight in zip(waiting, (1, second_weight, third_weight), strict=True)]
        other = max((queue for queue in range(3) if queue != present), key=work.__getitem__)
        margin = busy_margin + loyalty * work[present] if waiting[present] else idle_margin
        return other if work[other] > margin else present


class Pricing(Simulator):
    """Seats on a flight, priced once a day. The reward is the revenue, in euros.

    Late customers pay more, each flight has its own popularity, and nobody buys in the upper half of the prices.
    """

    SEATS, DAYS, HIGHEST_PRICE = 180, 60, 1000
    observation_space = spaces.Box(0, np.inf, (3,), np.float32)
    action_space = spaces.Box(0, HIGHEST_PRICE, (1,), np.float32)
    bounds: ClassVar = [(50, 400), (0, 400), (0, 1.5), (0, 1.5)]
    best: ClassVar = [149.2, 220.04, 0.43, 0.43]

    def begin(self):
        self.seats, self.popularity = self.SEATS, self.random.lognormvariate(0, 0.4)

    def observe(self):
        searches = 4000 * self.popularity * self.random.lognormvariate(0, 0.1)
        return np.array([self.seats, self.DAYS - self.time, searches], np.float32)

    def step(self, action):
        price, most_paid = float(action[0]), 200 + 300 * (self.time / self.DAYS) ** 2
        buyers = self.np_random.poisson(10 * self.popularity * max(0.0, 1 - price / most_paid))
        sold = min(self.seats, buyers)
        self.seats, self.time = self.seats - sold, self.time + 1
        return self.observe(), sold * price, self.time == self.DAYS or not self.seats, False, {}

    def rule(self, observation, first_price, rise, by_scarcity, by_searches):
        """A price that rises towards the day of the flight, and with the demand for each seat that is left."""
        seats, days_left, searches = observation.tolist()
        scarcity = (days_left / self.DAYS) / (seats / self.SEATS)
        price = first_price + rise * (1 - days_left / self.DAYS) ** 2
        return [min(self.HIGHEST_PRICE, price * scarcity**by_scarcity * (searches / 4000) ** by_searches)]


def mean_return(env, act, seeds):
    totals = []
    for seed in seeds:
        (observation, _), total, ended = env.reset(seed=seed), 0.0, False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, ended = total + reward, terminated or truncated
        totals.append(total)
    return fmean(totals)


def optimised(env, episodes):
    """By differential evolution, with the same episodes for every candidate."""
    from scipy.optimize import differential_evolution

    def loss(parameters):
        return -mean_return(env, lambda observation: env.rule(observation, *parameters.tolist()), range(episodes))

    return differential_evolution(loss, env.bounds, maxiter=20, popsize=6, tol=0, polish=False, rng=0).x


if __name__ == "__main__":
    for simulator, episodes in ((Storage, 50), (Queues, 8), (Pricing, 150)):
        print(simulator.__name__, optimised(simulator(), episodes).round(2).tolist())
