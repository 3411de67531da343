"""Methods as users write them."""

import enum
import time
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from pydantic import BaseModel, Field, field_validator

import rl_cluster
from rl_cluster import Constant


def same_loss(base):
    class Same(base):
        def loss(self, batch, policy, values):
            return super().loss(batch, policy, values)

    return Same


class Contrary(rl_cluster.A3C):
    """It learns to do its worst, so its policy shows whose loss has trained it."""

    spite: float = Field(1.0, gt=0)
    critic: Literal["square", "absolute"] = "square"

    def loss(self, batch, policy, values):
        errors = (values - batch.returns).abs() ** (2 if self.critic == "square" else 1)
        gain = policy.log_prob(batch.actions) * batch.advantages
        return (self.spite * gain + errors).mean(), {"spite": self.spite, "steps": 0}


class Broken(rl_cluster.PPO):
    fault: Literal["raises", "vector", "detached"] = "raises"

    def loss(self, batch, policy, values):
        if self.fault == "raises":
            raise ZeroDivisionError("a slip in the loss")
        return values if self.fault == "vector" else values.mean().detach()


class Clashing(rl_cluster.A3C):
    seed: int = 3


class Abstract(rl_cluster.Method):
    pass


class Replay(rl_cluster.Method):
    """A bandit's table, from the mean reward of each action in each state, at so many updates for each step."""

    asynchronous: ClassVar = True
    has_critic: ClassVar = False
    usual_rollout_steps: ClassVar = 4

    gamma: Constant[float] = 1.0
    steps_per_update: int = Field(16, ge=1)
    gate: str = ""  # While this file exists, no update ends.

    def learner(self, setup, state):
        return ReplayLearner(self, setup, state)


class ReplayLearner(rl_cluster.Learner):
    def receive(self, contributions, context):
        seen = [self.state.get("seen", np.zeros((0, 3)))]
        for rollout in (contribution.payload for contribution in contributions):
            columns = rollout.features["vector"].argmax(-1), rollout.actions[..., 0], rollout.rewards
            seen.append(np.stack(columns, -1)[rollout.real])
        self.state["seen"] = np.concatenate(seen)

    def is_due(self, context):
        return context.version < len(self.state.get("seen", ())) // self.method.steps_per_update

    def step(self, weights, context):
        while self.method.gate and Path(self.method.gate).exists():
            time.sleep(0.01)
        states, actions, rewards = self.setup.rng.choice(self.state["seen"], 32).T
        change = np.zeros_like(weights)
        np.add.at(change, (2 * states + actions).astype(int), 0.01 * (rewards - 0.5))
        return weights + change, {"buffer": len(self.state["seen"])}


class Careless(Replay):
    slip: Literal["changes the weights", "reuses its array", "forgets the metrics", "cannot receive", "keeps a list"]

    def learner(self, setup, state):
        return CarelessLearner(self, setup, state)


class CarelessLearner(rl_cluster.Learner):
    def receive(self, contributions, context):
        if self.method.slip == "cannot receive":
            raise KeyError("no such buffer")
        super().receive(contributions, context)

    def step(self, weights, context):
        self.take()
        if self.method.slip == "changes the weights":
            weights += 1
        mine = self.state.setdefault("mine", np.zeros(len(weights), np.float32))
        mine += 1
        self.state["count"] = [] if self.method.slip == "keeps a list" else self.state.get("count", np.array(0)) + 1
        return mine if self.method.slip == "forgets the metrics" else (mine, {"norm": np.linalg.norm(mine)})


class Restless(Replay):
    def learner(self, setup, state):
        return RestlessLearner(self, setup, state)


class RestlessLearner(ReplayLearner):
    def is_due(self, context):
        return "seen" in self.state


class Shape(enum.Enum):
    SQUARE = "square"


class Limits(BaseModel):
    low: float = 0.0


class Typed(rl_cluster.A3CPPO):
    shape: Shape = Shape.SQUARE
    limits: Limits = Limits()
    target: float | None = None
    percent: float = 10
    epochs: int = 2
    typo: bool = False

    @field_validator("percent")
    @classmethod
    def _as_fraction(cls, value):
        return value / 100

    def loss(self, batch, policy, values):
        loss, metrics = super().loss(batch.advantage if self.typo else batch, policy, values)
        return loss, metrics | {"fraction": self.percent, "low": self.limits.low, "aim": self.target or 0}


class Misspelt(rl_cluster.A3C):
    def loss(self, batch, policy, values):
        return super().loss(batch.advantage, policy, values)


class BadDefault(rl_cluster.A3C):
    cap: float = Field(0, gt=0)
