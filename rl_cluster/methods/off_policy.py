"""What the methods that learn from a replay buffer share: their keys, their workers and the learner's bookkeeping."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import numpy as np
from pydantic import Field

from rl_cluster.envs.goals import shows_goals
from rl_cluster.job import Auto, Count, Integer, Job, Positive, Steps, Width, ZeroOrMoreSteps
from rl_cluster.methods.base import (
    Acting,
    Context,
    Contribution,
    Learner,
    Method,
    Metrics,
    Regime,
    Setup,
    State,
    WorkerRule,
    Workload,
)
from rl_cluster.networks.network import Network
from rl_cluster.networks.normaliser import return_scale, reward_limit
from rl_cluster.replay.buffer import DEMONSTRATED, ReplayBuffer, RowLayout, Transitions
from rl_cluster.replay.hindsight import MISSES_TO_REPORT, Hindsight
from rl_cluster.replay.trajectory import Splitter
from rl_cluster.rollout import Rollout

# The learner takes in about so many steps at a time, and then publishes new weights. Workers push them in rollouts of
# these fewest and most steps.
BATCH_STEPS, ROLLOUT_STEPS = 32, (4, 32)
FEWEST_ROWS = 100
HINDSIGHT_GOALS = 4
MOST_STEPS_AT_ONCE = 2048  # Gradient steps for one batch. A checkpoint or a signal waits for them all.


class OffPolicy(Method):
    asynchronous: ClassVar = True
    total_envs: ClassVar = 8

    rollout_steps: Auto | Count = "auto"
    replay_bytes: Steps = 1_000_000_000
    replay_on_change: Literal["refuse", "keep", "drop"] = "refuse"
    updates_per_step: Annotated[Positive, Field(le=32)] = 0.5
    minibatch_size: Width = 256
    return_steps: Annotated[Integer, Field(ge=1, le=1000)] = 3
    warm_up_steps: ZeroOrMoreSteps = 500
    target_rate: Annotated[Positive, Field(le=1)] = 0.02
    hindsight_goals: Annotated[Integer, Field(ge=0, le=64)] = HINDSIGHT_GOALS

    def worker(self, setup: Setup, network: Network) -> WorkerRule[Any]:
        return TrajectoryWorker(self, setup, network)

    def regime(self, workload: Workload) -> Regime:
        """Pacing keeps workers at most one batch ahead of the learner, so that `updates_per_step` always holds."""
        envs, steps = workload.envs_per_worker, self.rollout_steps
        if steps == "auto":
            steps = int(np.clip(BATCH_STEPS // (workload.workers * envs), *ROLLOUT_STEPS))
        return Regime(steps, max(1, round(BATCH_STEPS / (envs * steps))), paced=True)

    def faults(self, job: Job) -> dict[str, Any]:
        return super().faults(job) | {
            "network.kind: lstm needs whole sequences, and a replay buffer gives single steps; stack the last few "
            "observations with gymnasium.wrappers:FrameStackObservation instead": job.network.kind == "lstm"
        }

    def network_faults(self, name: str, network: Network) -> dict[str, Any]:
        layout = RowLayout(network.architecture)
        fewest = FEWEST_ROWS * layout.most_frames * layout.row_bytes
        return super().network_faults(name, network) | {
            f"replay_bytes: it is in bytes, and the buffer needs at least {fewest:,} for this environment": (
                self.replay_bytes < fewest
            ),
            "hindsight_goals would be ignored: the observation has no achieved_goal and desired_goal of one shape": (
                self.hindsight_goals not in (0, HINDSIGHT_GOALS)
                and not shows_goals(network.architecture.observation_space)
            ),
        }

    def workload_faults(self, workload: Workload) -> dict[str, Any]:
        regime = self.regime(workload)
        steps = workload.envs_per_worker * (regime.rollout_steps or 0) * regime.pushes_per_update
        return {
            f"a batch of {steps:,} steps would hold the learner for over {MOST_STEPS_AT_ONCE:,} gradient steps; lower "
            "rollout_steps, envs_per_worker or updates_per_step": steps * self.updates_per_step > MOST_STEPS_AT_ONCE
        }

    @property
    def buffer_bytes(self) -> int:
        return self.replay_bytes

    def live_keys(self) -> list[str]:
        return [key for key in super().live_keys() if key not in ("replay_bytes", "replay_on_change")]


M = TypeVar("M", bound=OffPolicy)


class TrajectoryWorker(WorkerRule[M]):
    """Pushes each rollout as trajectories, with relabelled copies where the environment has goals."""

    def __init__(self, method: M, setup: Setup, network: Network) -> None:
        super().__init__(method, setup, network)
        self._has_reported = False
        self.forget()

    def forget(self) -> None:
        self._splitter = Splitter(self.setup.rng)
        self._hindsight: Hindsight | None = None

    def work(self, acting: Acting, context: Context, assignment: Any) -> Contribution:
        return self.contribution(acting, self.collect(acting, context), context)

    def contribution(self, acting: Acting, rollout: Rollout, context: Context) -> Contribution:
        trajectories, goals = self._splitter.split(rollout), self.method.hindsight_goals
        if not (goals and (compute_reward := acting.compute_reward)):
            self._hindsight = None
            return Contribution(trajectories, context.version)
        hindsight = self._hindsight = self._hindsight or Hindsight(
            self.network.observations, compute_reward, self.setup.rng
        )
        copies = [copy for trajectory in trajectories for copy in hindsight.relabelled(trajectory, goals)]
        if hindsight.misses >= MISSES_TO_REPORT and not (self._has_reported or acting.index):
            self._has_reported = True
            acting.report(
                "hindsight",
                "goals are not relabelled: compute_reward(achieved_goal, desired_goal, {}) does not give the rewards "
                "that step returns, or a finite one for a goal that is met exactly. That happens if it reads info, "
                "or if a wrapper changes the rewards or the goals",
            )
        moments = hindsight.statistics(rollout.moments, copies, self.method.gamma)
        return Contribution(trajectories + copies, context.version, moments=moments)


class ReplayLearner(Learner[M]):
    """Stores what it has received, and takes the gradient steps that those steps have earned."""

    def __init__(self, method: M, setup: Setup, state: State) -> None:
        super().__init__(method, setup, state)
        self.buffer = ReplayBuffer(setup.architecture, method.replay_bytes, int(state.get(DEMONSTRATED, [0])[0]))
        self.rings = self.buffer.rings
        self._owed = state.setdefault("gradient_steps_owed", np.zeros(1))
        self.gradient_steps = state.setdefault("gradient_steps", np.zeros(1, np.int64))

    def step(self, weights: np.ndarray, context: Context) -> tuple[np.ndarray, Metrics]:
        method, steps = self.method, 0
        for contribution in self.take():
            for trajectory in contribution.payload:
                self.buffer.add(trajectory)
                steps += 0 if trajectory.relabelled else len(trajectory.rewards)
        metrics: Metrics = {}
        # Until a batch has been taken in, there are no statistics to normalise it by.
        if steps and self.buffer.rows_added >= method.warm_up_steps and context.version:
            self._owed += method.updates_per_step * steps
            if count := int(self._owed[0]):
                self._owed -= count
                weights, metrics = self.learn(weights, self._minibatches(count, context), context)
        return weights, metrics | {"replay_steps": len(self.buffer), "gradient_steps": int(self.gradient_steps[0])}

    def _minibatches(self, count: int, context: Context) -> Iterator[Transitions]:
        method, scale = self.method, return_scale(context.statistics)
        limit = 1 if method.clip_rewards is True else reward_limit(context.statistics)
        ahead = method.return_steps, method.gamma
        for batch in self.buffer.batches(count, method.minibatch_size, *ahead, self.setup.rng, limit):
            self.gradient_steps += 1
            yield batch._replace(returns=batch.returns / scale)

    def learn(
        self, weights: np.ndarray, minibatches: Iterator[Transitions], context: Context
    ) -> tuple[np.ndarray, Metrics]:
        """A gradient step on each minibatch, whose returns have been scaled."""
        raise NotImplementedError
