"""A worker: environments, a copy of the network and the method's worker half. It answers each reply with a push."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from rl_cluster.envs.env_batch import Watch
from rl_cluster.envs.goals import COMPUTE_REWARD
from rl_cluster.envs.task import open_batch
from rl_cluster.envs.twins import keep_in_pairs
from rl_cluster.errors import NonFinite
from rl_cluster.maths.moments import Moments
from rl_cluster.maths.returns import lambda_returns
from rl_cluster.methods.base import Context, Contribution
from rl_cluster.networks.distribution import Distribution, Noise
from rl_cluster.rollout import Collector, Episode, Rollout
from rl_cluster.training.messages import Push, Reply, WorkerStats
from rl_cluster.training.plan import Plan
from rl_cluster.training.screening import Screen

# Differential values span a task's mixing time, not 1 / (1 − γ) steps.
CONTINUING_SCALE_DISCOUNT = 0.9


class Worker:
    def __init__(self, plan: Plan, index: int, incarnation: int, generation: int, watch: Watch) -> None:
        self.plan, self.index, self.incarnation = plan, index, incarnation
        job = plan.job
        self.rng, learning_rng = plan.rng(generation, index, incarnation).spawn(2)
        self.noise: Noise | None = None
        setup = plan.setup(learning_rng)
        # The critics of a soft actor-critic stay with its learner.
        if setup.architecture.soft:
            setup = replace(setup, architecture=replace(setup.architecture, critic=False))
        self.network = setup.network("cuda" if job.gpus_per_worker else "cpu")
        self.rule = job.method.worker(setup, self.network)
        watch.in_environment = True
        batch = open_batch(
            job, plan.task, self.network.observations, plan.envs_per_worker, plan.env_index(index), watch
        )
        watch.in_environment = False
        self.collector = Collector(batch, self.network, self.rng)
        self._screen = Screen(self.network.observations, job.normalize_observations)
        self._context, self._stats = Context(0, {}), WorkerStats()
        self._sequence = 0
        self._generation = generation
        self._running_returns = np.zeros(batch.size)

    def work(self, reply: Reply) -> Push:
        started, collector, context = perf_counter(), self.collector, reply.context
        if reply.generation != self._generation:  # The server has gone back to a checkpoint.
            self._generation = reply.generation
            self.rule.forget()
        self.network.load(reply.weights)
        self.rule.method = self.plan.job.method.changed(reply.settings).at(context)
        collector.batch.make_calls(reply.env_calls.items())
        collector.episodes, collector.environment_seconds = [], 0.0
        self._context, self._stats, fault = context, WorkerStats(episodes=collector.episodes), None
        try:
            contribution = self.rule.work(self, context, reply.assignment)
        except NonFinite as error:
            contribution, self._stats, fault = Contribution(None, context.version), WorkerStats(), str(error)
            self.rule.forget()
        stats, environment = self._stats, collector.environment_seconds
        stats.seconds = {"environment": environment, "gradient": perf_counter() - started - environment}
        stats.env_calls_made = collector.batch.calls_made
        self._sequence += 1
        return Push(self.index, self.incarnation, self._sequence, reply.generation, contribution, stats, fault)

    @property
    def ended(self) -> list[Episode]:
        return self.collector.episodes

    @property
    def compute_reward(self) -> Callable[..., Any] | None:
        return self.collector.batch.envs[0].get_wrapper_attr(COMPUTE_REWARD) if self.plan.task.has_goals else None

    def report(self, kind: str, message: str) -> None:
        self._stats.incidents.append({"kind": kind, "message": message})

    def steps(self, count: int) -> Rollout:
        return self._act(self.collector.steps, count)

    def episodes(self, count: int) -> Rollout:
        return self._act(self.collector.whole_episodes, count)

    def restart_in_pairs(self) -> bool:
        if self.plan.task.backend != "plain" or self.collector.batch.size < 2:
            return False
        drawn = self.collector.draw_seeds()
        seeds = [drawn[row // 2] for row in range(len(drawn))]
        keep_in_pairs(self.collector.batch, seeds, self.plan.workload.cheap_steps)
        self.collector.restart(seeds)
        self._running_returns[:] = 0
        return True

    def greedy_returns(self, episodes: int) -> list[float]:
        self._act(self.collector.whole_episodes, episodes, greedy=True)
        return [episode.total for episode in self._stats.episodes[-episodes:]]

    def _act(self, collect: Callable[..., Rollout], count: int, greedy: bool = False) -> Rollout:
        self.network.normaliser.load(self._context.statistics)
        exploration = self.rule.method.exploration_at(self._context.steps)
        sample = partial(Distribution.sample, rng=self.noise or self.rng, exploration=exploration)
        return self._measured(collect(Distribution.mode if greedy else sample, count, exploration))

    def _measured(self, rollout: Rollout) -> Rollout:
        """Adds the rollout to the push's stats, and returns it with the rewards and observations to learn from."""
        method, screen, rewards, real = self.rule.method, self._screen, rollout.rewards, rollout.real
        screen.begin(self._context.statistics, self._stats)
        screen.observations(rollout.features, real, rollout.cut_features)
        moments = {"rewards": Moments.of(rewards[real])}  # The environment's own, for the reports.
        if self.plan.clips_rewards:
            np.clip(rewards, -1, 1, out=rewards)
        else:
            # A buffer would keep a passing limit for good, so it gets the true rewards, and limits them as it samples.
            rewards = screen.rewards(rewards.copy() if method.buffer_bytes else rewards, real, moments["rewards"])
        if method.normalize_returns:
            moments["returns"] = Moments.of(self._returns_so_far(rollout, rewards)[real])
        self._stats.steps += int(real.sum())
        screen.add(moments)
        return replace(rollout, version=self._context.version, moments=self._stats.statistics)

    def _returns_so_far(self, rollout: Rollout, rewards: np.ndarray) -> np.ndarray:
        """Discounted sums of past rewards, which are as large as returns and need no future: time reversed."""
        method, ended = self.rule.method, rollout.terminated | rollout.truncated
        gamma = CONTINUING_SCALE_DISCOUNT if method.continuing else method.gamma
        began, earlier = np.zeros_like(ended), np.zeros_like(rewards)
        began[1:] = ended[:-1]
        if not method.whole_episodes:
            earlier[0] = self._running_returns
        sums = lambda_returns(rewards[::-1], earlier[::-1], began[::-1], began[::-1], gamma, 1.0)[::-1]
        self._running_returns = sums[-1] * ~ended[-1]
        return sums

    def close(self) -> None:
        self.collector.batch.close()
