"""Scoring a policy on whole episodes."""

import contextlib
from collections.abc import Callable
from statistics import fmean, stdev
from typing import Any

import numpy as np

from rl_cluster.agent.distribution import Distribution
from rl_cluster.agent.policy import Policy
from rl_cluster.agent.rollout import Collector
from rl_cluster.envs.batch import Watch
from rl_cluster.envs.loading import users_code
from rl_cluster.envs.task import open_batch
from rl_cluster.training.plan import Plan
from rl_cluster.training.progress import info_means

EPISODIC_STEP_LIMIT, CONTINUING_STEP_LIMIT = 30_000, 1000


def step_limit(plan: Plan) -> int:
    limit = plan.job.evaluation.max_steps
    return (CONTINUING_STEP_LIMIT if plan.job.continuing else EPISODIC_STEP_LIMIT) if limit == "auto" else limit


def score_policy(
    plan: Plan,
    policy: Policy,
    episodes: int,
    greedy: bool,
    seed: int,
    watch: Watch | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """The same seed gives the same starts, whatever the policy. `meanwhile` is called before each step."""
    from scipy.special import stdtrit

    def choose(distribution: Distribution) -> np.ndarray:
        meanwhile()
        return distribution.mode() if greedy else policy.sample(distribution)

    job = plan.job
    size = min(episodes, plan.most_envs)
    with users_code("evaluation"):
        first_index = plan.env_index(job.worker_range[1])
        batch = open_batch(job, plan.task, policy.network.observations, size, first_index, watch or Watch())
        with contextlib.closing(batch):
            collector = Collector(batch, policy.network, np.random.default_rng(seed))
            cut_short = collector.play(choose, episodes, step_limit(plan))
    played = collector.episodes
    returns = [episode.total for episode in played]
    mean, spread = fmean(returns), stdev(returns) if episodes > 1 else None
    margin = None if spread is None else float(stdtrit(episodes - 1, 0.975)) * spread / episodes**0.5
    length = fmean(episode.length for episode in played)
    result = {
        "mean_return": mean,
        "episodes": episodes,
        "interval": None if margin is None else [mean - margin, mean + margin],
        "std_return": spread,
        "mean_length": length,
        "reward_per_step": mean / length,
        "actions": "greedy" if greedy else "sampled",
        "cut_short": cut_short,
        "step_limit": step_limit(plan),
        "info": info_means(played),
    }
    if job.continuing:
        result["average_value"] = mean / length / (1 - job.gamma) if job.gamma < 1 else None
    return result | {"score": mean / length if job.continuing else mean}
