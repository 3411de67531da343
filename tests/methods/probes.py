"""Tiny tasks whose answers are known, and the trainer's parts without a run folder."""

from functools import partial

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from rl_cluster.envs.env_batch import Watch
from rl_cluster.job_loading import load_job
from rl_cluster.methods.policy_gradient import PolicyUpdate
from rl_cluster.methods.table import METHODS, method_class
from rl_cluster.networks.distribution import Distribution
from rl_cluster.runs.preparation import prepare
from rl_cluster.training.local_team import LocalTeam
from rl_cluster.training.worker import Worker

CLASSES = {name: method_class({"algorithm": name}) for name in METHODS}
OURS = [name for name, kind in CLASSES.items() if not kind.external]
OBSERVATIONS = {
    "box": (spaces.Box(0, 10, (2,)), lambda cue: np.float32([4 + 2 * cue, 5])),
    "discrete": (spaces.Discrete(2), lambda cue: cue),
    "image": (spaces.Box(0, 255, (6, 6, 1), np.uint8), lambda cue: np.full((6, 6, 1), 200 * cue, np.uint8)),
    "dict": (
        spaces.Dict(cue=spaces.Discrete(2, start=3), level=spaces.Box(-1, 1, (1,))),
        lambda cue: {"cue": 3 + cue, "level": np.float32([cue / 2])},
    ),
}
# Each space, with the choice between 0 and 1 that an action makes.
ACTIONS = {
    "discrete": (spaces.Discrete(2, start=-1), lambda action: action + 1),
    "box": (spaces.Box(10, 20, (1,)), lambda action: action[0] > 15),
    "choices": (spaces.MultiDiscrete([3, 2]), lambda action: action[1]),
    "mixed": (spaces.Tuple([spaces.MultiDiscrete([3, 2]), spaces.Box(-1, 1, (2,))]), lambda action: action[0][1]),
}


class Match(gymnasium.Env):
    """Each of four steps shows a cue and pays 1 for the matching action. Chance earns 2."""

    def __init__(self, sees="box", does="discrete", masked=False):
        self.observation_space, self.show = OBSERVATIONS[sees]
        self.action_space, self.choice = ACTIONS[does]
        self.masked = masked

    def next_cue(self):
        self.cue = int(self.np_random.random() < 0.5)
        self.legal = np.array([1, 1] if self.steps % 2 else [1 - self.cue, self.cue])
        return self.show(self.cue), {"action_mask": self.legal} if self.masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.next_cue()

    def step(self, action):
        assert not self.masked or self.legal[self.choice(action)]
        reward, self.steps = float(self.choice(action) == self.cue), self.steps + 1
        observation, info = self.next_cue()
        return observation, reward, self.steps == 4, False, info


class Steady(gymnasium.Env):
    """Reward 1 a step, whatever is done. The fifth step sets the flags given."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, terminates=False):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, 1.0, self.steps == 5 and self.terminates, self.steps == 5, {}


class Loops(gymnasium.Env):
    """Two endless loops of four steps from state 0: one pays 1 at once, the other 2 on its last step."""

    observation_space, action_space = spaces.Discrete(7), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        reward = 2.0 if self.state == 6 else float(self.state == 0 and action == 0)
        self.state = {0: 4 if action else 1, 3: 0, 6: 0}.get(self.state, self.state + 1)
        return self.state, reward, False, False, {}


class Tabular(gymnasium.Env):
    """Three states and two actions, small enough to solve exactly. It starts in state 0."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)
    REWARDS = np.array([[1.0, 2.0], [3.0, 1.0], [0.5, 4.0]])
    MOVES = np.array(
        [[[0.1, 0.8, 0.1], [0.3, 0.1, 0.6]], [[0.5, 0.2, 0.3], [0.1, 0.1, 0.8]], [[0.7, 0.2, 0.1], [0.2, 0.6, 0.2]]]
    )
    ENDS = np.array([[0.05, 0.3], [0.4, 0.1], [0.15, 0.5]])  # The chance that the episode ends.

    def __init__(self, endless=False):
        self.ends, self.thresholds = (self.ENDS * (not endless)).tolist(), self.MOVES.cumsum(-1).tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        state, (move, end) = self.state, self.np_random.random(2).tolist()
        self.state = sum(move > threshold for threshold in self.thresholds[state][action][:2])
        return self.state, self.REWARDS[state, action], end < self.ends[state][action], False, {}

    @classmethod
    def chain(cls, logits, endless=False):
        """Under a policy: the mean reward in each state, and the chance of going on to each state."""
        policy = logits.softmax(1)
        going_on = torch.tensor(cls.MOVES * (1 - cls.ENDS * (not endless))[..., None])
        return (policy * torch.tensor(cls.REWARDS)).sum(1), torch.einsum("sa,sat->st", policy, going_on)

    @classmethod
    def values(cls, logits):
        rewards, moves = cls.chain(logits)
        return torch.linalg.solve(torch.eye(3) - moves, rewards)


def prepared(**settings):
    return prepare(load_job(None, {"workers": 0} | settings))


def server_after(updates, start_from=None, **settings):
    """The server of a run in this process, after so many updates."""
    plan, snapshot, _ = prepared(**{"stop": {"steps": 10**8}} | settings)
    if start_from is not None:
        snapshot.weights[: len(start_from)] = start_from
    snapshot.record["generation"] = 0
    team = LocalTeam(plan)
    team.start(snapshot)
    team._start_workers()
    while team.server.version < updates and not team.server.stop_reason:
        team.turn()
    team.close()
    assert team.server.version == updates, team.server.failure
    return team.server


def worker_and_rollout(**settings):
    """A worker whose weights are random, and a rollout of its own that does not start from a reset."""
    plan, snapshot, _ = prepared(**settings)
    worker = Worker(plan, 0, 0, 0, Watch())
    worker.network.load(snapshot.weights + worker.rng.normal(0, 0.1, len(snapshot.weights)))
    choose = partial(Distribution.sample, rng=worker.rng)
    worker.collector.steps(choose, 2)
    return worker, worker.collector.steps(choose, 7)


def update_of(worker):
    return PolicyUpdate(worker.plan.job.method, worker.network, worker.rule.setup.rng, {})


def update_and_rollout(**settings):
    worker, rollout = worker_and_rollout(**settings)
    return update_of(worker), rollout
