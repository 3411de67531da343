"""A worker: environments and a copy of the network. It answers each reply with the next push."""

import math
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from rl_cluster.envs.env_batch import Watch
from rl_cluster.envs.task import open_batch
from rl_cluster.errors import NonFinite
from rl_cluster.maths.moments import Moments
from rl_cluster.maths.returns import lambda_returns
from rl_cluster.methods.learner import Learner
from rl_cluster.methods.reuse import Reuse
from rl_cluster.networks.distribution import Distribution
from rl_cluster.networks.network import Network
from rl_cluster.rollout import Collector, Rollout
from rl_cluster.training.messages import Push, Reply, WorkerStats
from rl_cluster.training.plan import Plan, exploration
from rl_cluster.training.screening import Screen

# Differential values span a task's mixing time, not 1 / (1 − γ) steps.
CONTINUING_SCALE_DISCOUNT = 0.9


class Worker:
    def __init__(self, plan: Plan, index: int, incarnation: int, generation: int, watch: Watch) -> None:
        self.plan, self.index, self.incarnation = plan, index, incarnation
        job = plan.job
        self.rng, learning_rng = plan.rng(generation, index, incarnation).spawn(2)
        self.network = Network(plan.architecture, job.workdir, device="cuda" if job.gpus_per_worker else "cpu")
        self.learner = Learner(job, self.network, learning_rng, {})
        watch.in_environment = True
        batch = open_batch(
            job, plan.task, self.network.observations, plan.envs_per_worker, plan.env_index(index), watch
        )
        watch.in_environment = False
        self.collector = Collector(batch, self.network, self.rng)
        self._screen = Screen(self.network.observations, job.normalize_observations)
        self._reuse: Reuse | None = None
        self._collided = False
        self._sequence = 0
        self._generation = generation
        self._running_returns = np.zeros(batch.size)

    def work(self, reply: Reply, stretch: int = 1) -> Push:
        """`stretch` multiplies the length of the rollout."""
        started, collector = perf_counter(), self.collector
        if reply.generation != self._generation:  # The server has gone back to before this rollout.
            self._generation, self._reuse = reply.generation, None
        self.network.load(reply.weights)
        collector.episodes, collector.environment_seconds = [], 0.0
        payload: Any = None
        stats, fault = WorkerStats(episodes=collector.episodes), None
        try:
            if self.plan.job.preset.sends == "score":
                payload = self._score(reply, stats)
            elif self._reuse and self._reuse.samples_left:
                payload = self._change(self._reuse, reply, stats)
            else:
                rollout = self._measured(self._collect(reply, stretch), reply, stats)
                payload = self._learn(reply, rollout, stats, stretch)
        except NonFinite as error:
            stats, fault, self._reuse = WorkerStats(), str(error), None
        environment = collector.environment_seconds
        stats.seconds = {"environment": environment, "gradient": perf_counter() - started - environment}
        self._sequence += 1
        return Push(
            self.index,
            self.incarnation,
            self._sequence,
            reply.generation,
            reply.context.version,
            payload,
            stats,
            fault,
        )

    def _collect(self, reply: Reply, stretch: int) -> Rollout:
        self.network.normaliser.load(reply.context.statistics)
        choose = partial(Distribution.sample, rng=self.rng, exploration=exploration(self.plan.job, reply.steps))
        if self.plan.job.whole_episodes:
            return self.collector.whole_episodes(choose, self.plan.episodes_of(self.index))
        steps = self.plan.rollout_steps_among(reply.context.peers) * stretch
        return self.collector.steps(choose, math.ceil(steps / 2) if self._should_stagger(reply) else steps)

    def _should_stagger(self, reply: Reply) -> bool:
        """Two changes that start from the same weights overshoot, and equal workers would stay in step for ever.

        Half a rollout puts one's learning into the other's acting. Where that fails, learning is too long to fit.
        """
        reuse, collided_before = self._reuse, self._collided
        self._collided = reuse is not None and reuse.at_once and reply.context.version > reuse.version + 1
        return self._collided and not collided_before

    def _measured(self, rollout: Rollout, reply: Reply, stats: WorkerStats) -> Rollout:
        """Adds the rollout to the stats, and returns it with the rewards and observations to learn from."""
        screen, rewards, real = self._screen, rollout.rewards, rollout.real
        screen.begin(reply.context.statistics, stats)
        screen.observations(rollout.features, real, rollout.cut_features)
        statistics = {"rewards": Moments.of(rewards[real])}  # The environment's own, for the reports.
        if self.plan.clips_rewards:
            np.clip(rewards, -1, 1, out=rewards)
        else:
            rewards = screen.rewards(rewards, real, statistics["rewards"])
        if self.plan.job.normalize_returns:
            statistics["returns"] = Moments.of(self._returns_so_far(rollout, rewards)[real])
        stats.steps += int(real.sum())
        screen.add(statistics)
        return rollout

    def _returns_so_far(self, rollout: Rollout, rewards: np.ndarray) -> np.ndarray:
        """Discounted sums of past rewards, which are as large as returns and need no future: time reversed."""
        job, ended = self.plan.job, rollout.terminated | rollout.truncated
        gamma = CONTINUING_SCALE_DISCOUNT if job.continuing else job.gamma
        began, earlier = np.zeros_like(ended), np.zeros_like(rewards)
        began[1:] = ended[:-1]
        if not job.whole_episodes:
            earlier[0] = self._running_returns
        sums = lambda_returns(rewards[::-1], earlier[::-1], began[::-1], began[::-1], gamma, 1.0)[::-1]
        self._running_returns = sums[-1] * ~ended[-1]
        return sums

    def _learn(self, reply: Reply, rollout: Rollout, stats: WorkerStats, stretch: int) -> Any:
        learner, sends = self.learner, self.plan.job.preset.sends
        if sends == "batch":
            return rollout
        if not stats.steps:  # Every environment spent this short rollout on its reset.
            return np.zeros_like(reply.weights)
        learner.begin(reply.context, stats.statistics)
        with np.errstate(all="ignore"):  # The server refuses what is not finite, and says who sent it.
            if sends == "gradient":
                payload = learner.rollout_gradient(rollout)
            else:
                # The weights have aged during the rollout, so the steps wait for the next reply.
                payload, self._reuse = None, Reuse(learner, rollout, stretch)
        stats.losses = learner.losses
        if learner.advantages.size:
            stats.statistics["advantages"] = learner.advantages
        return payload

    def _change(self, reuse: Reuse, reply: Reply, stats: WorkerStats) -> np.ndarray:
        with np.errstate(all="ignore"):
            stats.reused = reuse.advance(reply.context.version)
            stats.losses = dict(self.learner.losses)
            return self.network.weights - reply.weights

    def _score(self, reply: Reply, stats: WorkerStats) -> dict[int, list[float]]:
        self.network.normaliser.load(reply.context.statistics)
        returns: dict[int, list[float]] = {}
        for order in reply.orders:
            self.network.load(order.weights)
            self._measured(self.collector.whole_episodes(Distribution.mode, order.episodes), reply, stats)
            returns.setdefault(order.candidate, []).extend(
                episode.total for episode in stats.episodes[-order.episodes :]
            )
        return returns

    def close(self) -> None:
        self.collector.batch.close()
