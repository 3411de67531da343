"""What each step's action is credited with (Ψ), and what the critic should have said. Arrays are [steps, envs]."""

from collections.abc import Callable

import numpy as np

from rl_cluster.envs.observations import Features
from rl_cluster.job import Job
from rl_cluster.maths.returns import lambda_returns, mean_of_others
from rl_cluster.networks.dense import Memory
from rl_cluster.networks.network import Network
from rl_cluster.rollout import Rollout

Valuer = Callable[[Features, Memory | None], np.ndarray]


def next_values(rollout: Rollout, values: np.ndarray, value_of: Valuer) -> np.ndarray:
    """V(sₜ₊₁): the next row's value, except at the cuts, whose observations are valued apart."""
    following = np.zeros_like(values)
    following[:-1] = values[1:]
    memory = Memory(rollout.cut_state) if rollout.state.size else None
    following[tuple(rollout.cuts)] = value_of(rollout.cut_features, memory)
    return following


def _credit(job: Job, to_go: np.ndarray) -> np.ndarray:
    return to_go if job.credit == "to-go" else np.broadcast_to(to_go[0], to_go.shape)


def critic_estimate(
    job: Job, network: Network, rollout: Rollout, rewards: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Advantages and critic targets. For the average objectives, `rewards` already have ρ taken off."""
    following = next_values(rollout, values, lambda *seen: network.forward(*seen, actor=False).values)
    # In a task that never ends, a reset is one more transition.
    gamma, terminated = (1.0, ~rollout.real) if job.continuing else (job.gamma, rollout.terminated)
    target_lambda = {"lambda": job.gae_lambda, "monte-carlo": 1.0, "bellman": 0.0}[job.critic_targets]
    returns = {
        lam: lambda_returns(rewards, following, terminated, rollout.truncated, gamma, lam)
        for lam in {job.gae_lambda, target_lambda}
    }
    return _credit(job, returns[job.gae_lambda]) - values, returns[target_lambda]


def baseline_estimate(
    job: Job, rollout: Rollout, rewards: np.ndarray, score_sizes: Callable[[], np.ndarray]
) -> np.ndarray:
    """REINFORCE, on one episode a column. `score_sizes` gives each episode's ‖∇log p(τ)‖²."""
    to_go = lambda_returns(rewards, np.zeros_like(rewards), rollout.terminated, rollout.truncated, job.gamma, 1.0)
    credit = _credit(job, to_go)
    if job.baseline == "none":
        return credit
    if job.baseline == "time":
        return credit - mean_of_others(credit, rollout.real)
    return credit - mean_of_others(to_go[0], score_sizes() if job.baseline == "optimal" else rollout.real[0])


def action_value_targets(
    job: Job, target: Network, rollout: Rollout, rewards: np.ndarray, rows: Features
) -> np.ndarray:
    """n-step Q-learning: returns that end in the target network's best action value.

    The network is a duelling one, Q(s, a) = V(s) + A(s, a) − max A(s, ·), so that value is V. With Q as one output,
    errors in its common level swamp the small gaps between actions, and the greedy policy keeps collapsing.
    """

    def best_value(features: Features, memory: Memory | None) -> np.ndarray:
        return target.forward(features, memory, actor=False).values

    following = next_values(rollout, best_value(rows, rollout.memory).reshape(rewards.shape), best_value)
    return lambda_returns(rewards, following, rollout.terminated, rollout.truncated, job.gamma, job.gae_lambda)
