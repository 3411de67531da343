"""What a new run takes from its `demonstrations`: first statistics, and a filled buffer or a cloned policy."""

import dataclasses

import numpy as np

from rl_cluster.errors import JobError
from rl_cluster.maths.moments import Moments, Statistics
from rl_cluster.maths.returns import lambda_returns
from rl_cluster.methods.base import Context
from rl_cluster.methods.cloning import clone
from rl_cluster.networks.network import Network
from rl_cluster.networks.normaliser import return_scale
from rl_cluster.replay.buffer import DEMONSTRATED, ReplayBuffer
from rl_cluster.replay.demonstrations import read_demonstrations
from rl_cluster.replay.trajectory import Trajectory
from rl_cluster.training.messages import Snapshot
from rl_cluster.training.plan import Plan
from rl_cluster.training.screening import Screen
from rl_cluster.training.worker import CONTINUING_SCALE_DISCOUNT


def with_demonstrations(plan: Plan, network: Network, start: Snapshot, only_checks: bool) -> Snapshot:
    job, method = plan.job, plan.job.method.at(Context(0, {}))
    assert job.demonstrations
    trajectories = read_demonstrations(job.demonstrations, plan.architecture, needs_masks=method.buffer_bytes > 0)
    if plan.clips_rewards:
        trajectories = [each._replace(rewards=each.rewards.clip(-1, 1)) for each in trajectories]
    features = {
        name: np.concatenate([each.features[name][:-1] for each in trajectories]) for name in trajectories[0].features
    }
    returns = _returns(trajectories, CONTINUING_SCALE_DISCOUNT if method.continuing else method.gamma)
    screen = Screen(network.observations, job.normalize_observations)
    screen.observations({name: values[None] for name, values in features.items()}, np.ones((1, len(returns)), bool))
    own: Statistics = screen.stats.statistics | ({"returns": Moments.of(returns)} if method.normalize_returns else {})
    start = dataclasses.replace(start, statistics=own | start.statistics)
    if method.buffer_bytes:
        return _filled(plan, start, trajectories)
    if only_checks:
        return start
    network.load(start.weights)
    network.normaliser.load(start.statistics)
    # The critic of a task that never ends learns values with the average reward taken off.
    targets = (returns - returns.mean() * method.continuing) / return_scale(start.statistics)
    actions = np.concatenate([each.actions for each in trajectories])
    clone(network, features, actions, targets.astype(np.float32), plan.rng())
    return dataclasses.replace(start, weights=network.weights.copy())


def _returns(trajectories: list[Trajectory], gamma: float) -> np.ndarray:
    """Discounted, for each step. An episode that was cut short is taken to go on at the mean reward."""
    rewards = np.concatenate([each.rewards for each in trajectories])
    terminated, cut = np.zeros((2, len(rewards)), bool)
    ends = np.cumsum([len(each.rewards) for each in trajectories]) - 1
    terminated[ends], cut[ends] = [each.terminated for each in trajectories], True
    rest = np.full(len(rewards), rewards.mean() / (1 - gamma) if gamma < 1 else 0)
    return lambda_returns(rewards, rest, terminated, cut, gamma, 1.0)


def _filled(plan: Plan, start: Snapshot, trajectories: list[Trajectory]) -> Snapshot:
    buffer = ReplayBuffer(plan.architecture, plan.job.method.buffer_bytes)
    for trajectory in trajectories:
        buffer.add(trajectory)
    if any(ring.start for ring in buffer.rings.values()):
        needed = max(ring.end for ring in buffer.rings.values()) * buffer.layout.row_bytes
        raise JobError(f"demonstrations: they alone need replay_bytes={needed}; raise it well above that")
    rows = {name: ring.since(0) for name, ring in buffer.rings.items()}
    return dataclasses.replace(start, rule={DEMONSTRATED: np.array([len(buffer)])}, rows=rows)
