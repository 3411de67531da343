"""What a new run takes from its `demonstrations`: first statistics, and a filled buffer or a cloned policy."""

import dataclasses

import numpy as np

from rl_cluster.errors import JobError
from rl_cluster.maths.moments import Moments, Statistics
from rl_cluster.methods.base import Context
from rl_cluster.methods.cloning import clone
from rl_cluster.networks.network import Network
from rl_cluster.networks.normaliser import USUAL_REWARDS, return_scale
from rl_cluster.replay.buffer import DEMONSTRATED, ReplayBuffer, RowLayout
from rl_cluster.replay.demonstrations import read_demonstrations
from rl_cluster.replay.trajectory import Trajectory, discounted_returns
from rl_cluster.training.messages import Snapshot
from rl_cluster.training.plan import Plan
from rl_cluster.training.screening import Screen
from rl_cluster.training.worker import CONTINUING_SCALE_DISCOUNT
from rl_cluster.variables import expanded


def with_demonstrations(plan: Plan, network: Network, start: Snapshot, only_checks: bool) -> Snapshot:
    job, method = plan.job, plan.job.method.at(Context(0, {}))
    assert job.demonstrations
    source = expanded(job.demonstrations, "demonstrations")
    trajectories = read_demonstrations(source, plan.architecture, needs_masks=method.buffer_bytes > 0)
    if plan.clips_rewards:
        trajectories = [each._replace(rewards=each.rewards.clip(-1, 1)) for each in trajectories]
    features = {
        name: np.concatenate([each.features[name][:-1] for each in trajectories]) for name in trajectories[0].features
    }
    rewards = np.concatenate([each.rewards for each in trajectories])
    gamma = CONTINUING_SCALE_DISCOUNT if method.continuing else method.gamma
    # An episode that was cut short is taken to go on at the mean reward.
    returns = discounted_returns(trajectories, gamma, rewards.mean() / (1 - gamma) if gamma < 1 else 0)
    screen = Screen(network.observations, job.normalize_observations)
    screen.observations({name: values[None] for name, values in features.items()}, np.ones((1, len(returns)), bool))
    own: Statistics = screen.stats.statistics | ({"returns": Moments.of(returns)} if method.normalize_returns else {})
    own[USUAL_REWARDS] = Moments.of(rewards)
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


def _filled(plan: Plan, start: Snapshot, trajectories: list[Trajectory]) -> Snapshot:
    # The job's whole buffer may not fit the machine that only checks it.
    layout, count = RowLayout(plan.architecture), sum(len(each.rewards) + 1 for each in trajectories)
    room = count * layout.most_frames * layout.row_bytes
    buffer = ReplayBuffer(plan.architecture, min(plan.job.method.buffer_bytes, room))
    for trajectory in trajectories:
        buffer.add(trajectory)
    if any(ring.start for ring in buffer.rings.values()):
        needed = max(ring.end for ring in buffer.rings.values()) * buffer.layout.row_bytes
        raise JobError(f"demonstrations: they alone need replay_bytes={needed}; raise it well above that")
    rows = {name: ring.since(0) for name, ring in buffer.rings.items()}
    return dataclasses.replace(start, rule={DEMONSTRATED: np.array([len(buffer)])}, rows=rows)
