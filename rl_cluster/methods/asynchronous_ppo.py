"""PPO on asynchronous workers, which push experience while the learner trains. docs/scaling.md explains it."""

import math
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np

from rl_cluster.errors import NonFinite
from rl_cluster.job import Auto, Fraction, Job, NonNegative, Positive, Steps, Width, ZeroOrMoreSteps
from rl_cluster.maths.returns import shared_luck
from rl_cluster.methods.base import (
    Acting,
    Context,
    Contribution,
    Learner,
    Metrics,
    Regime,
    Setup,
    State,
    WorkerRule,
    Workload,
)
from rl_cluster.methods.descent import MaxStaleness, Momentum, staleness_limit
from rl_cluster.methods.estimators import standardised_values
from rl_cluster.methods.exploration import CorrelatedNoise, evidence_in, is_searching
from rl_cluster.methods.full_batch import Epochs
from rl_cluster.methods.horizon import LENGTHS, episodes_have_one_length, gamma_for, lengths_of
from rl_cluster.methods.policy_gradient import PolicyGradient, PolicyUpdate
from rl_cluster.methods.window import Segment, Window
from rl_cluster.networks.network import Network, Outputs
from rl_cluster.rollout import Rollout

USUAL_BATCH_STEPS = 1024
USUAL_WINDOW = 4
# The steps of each environment in a push. Cheap ones come in long rollouts, since fewer would cost more to send than to
# take. Others come in short ones, which keep the experience fresh and lose little when a worker fails.
CHEAP_ROLLOUT_STEPS, OTHER_ROLLOUT_STEPS = (32, math.inf), (4, 16)
MOST_BATCH_EXCESS = 1.5  # A batch is made of whole rollouts, so a long one can exceed `batch_steps` by this factor.
# A sample counts at most so many times, however much likelier its action has become since it was taken.
MOST_RATIO = 2.0
# Without the rest of the shared luck in its targets, the critic would not learn what twins have in common.
CRITIC_LUCK_SHARE = 0.8
PAIRING_STEPS = 10_000  # Twins halve the variety of episodes, which matters most in a run's first steps.
# The policy's share of its step size moves by this power of the KL's miss, within these factors for one update.
KL_RESPONSE, KL_FACTORS, LEAST_STEP_SHARE = 0.25, (0.6, 1.25), 0.002


class A3CPPO(PolicyGradient):
    asynchronous: ClassVar = True
    schedules: ClassVar = PolicyGradient.schedules | {"kl_target": "schedule"}

    gamma: Auto | Fraction = 0.99  # type: ignore[assignment]
    learning_rate: Positive = 1e-3
    momentum: Auto | Momentum = "auto"  # type: ignore[assignment]
    epochs: Epochs = 6
    minibatch_size: Steps = 256
    clip: NonNegative = 0.2
    max_staleness: MaxStaleness = "auto"
    bound_weight: NonNegative = 0.0
    coverage_weight: NonNegative = 0.0
    log_std_learning_rate: Auto | NonNegative = "auto"
    kl_target: NonNegative = 0.0
    batch_steps: Auto | Steps = "auto"
    window: Auto | Width = "auto"
    correlated_noise_steps: ZeroOrMoreSteps = 0
    pair_episodes: bool = False
    hold_when_flawless: bool = False

    def worker(self, setup: Setup, network: Network) -> WorkerRule[Any]:
        return SegmentWorker(self, setup, network)

    def learner(self, setup: Setup, state: State) -> Learner[Any]:
        return WindowLearner(self, setup, state)

    def envs_per_worker(self, workers: int, cheap_steps: bool) -> int:
        count = super().envs_per_worker(workers, cheap_steps)
        return count + (count % 2 if self.pair_episodes and cheap_steps and workers <= self.total_envs else 0)

    def regime(self, workload: Workload) -> Regime:
        """The workers share out a batch, so that it stays the same however many of them there are."""
        workers, envs, steps = workload.workers, workload.envs_per_worker, super().regime(workload).rollout_steps
        batch = USUAL_BATCH_STEPS if self.batch_steps == "auto" else self.batch_steps
        if self.rollout_steps == "auto":
            fewest, most = CHEAP_ROLLOUT_STEPS if workload.cheap_steps else OTHER_ROLLOUT_STEPS
            pushes = max(1, round(batch / envs / min(max(batch / (workers * envs), fewest), most)))
            steps = max(round(batch / (pushes * envs)), fewest if self.batch_steps == "auto" else 1)
        elif steps and self.batch_steps != "auto":
            pushes = max(1, round(batch / (envs * steps)))
        else:
            pushes = workers
        return Regime(steps, pushes, staleness_limit(self.max_staleness, workers // pushes), paced=True)

    def at(self, context: Context) -> Self:
        now, changes = super().at(context), {}
        if self.gamma == "auto":  # Until an episode has ended, the task may be one that never does.
            lengths = context.statistics.get(LENGTHS)
            changes["gamma"] = gamma_for(float(lengths.mean) if lengths else math.inf)
        if self.coverage_weight:
            changes["coverage_weight"] = self.coverage_weight * self.search_strength(context)
        return now.changed(changes)

    def boldness(self, context: Context) -> float:
        """The ways to explore further bias the gradient, so they fade out, from 1 to 0."""
        return max(0, 1 - context.steps / steps) if (steps := self.correlated_noise_steps) else 0

    def search_strength(self, context: Context) -> float:
        return self.boldness(context) * is_searching(context.statistics)

    def reported_settings(self) -> Metrics:
        return super().reported_settings() | {"gamma": float(self.gamma)}

    def advantages(
        self, update: PolicyUpdate, rollout: Rollout, rewards: np.ndarray, outputs: Outputs
    ) -> tuple[np.ndarray, np.ndarray]:
        advantages, targets = super().advantages(update, rollout, rewards, outputs)
        if rollout.twins is None:
            return advantages, targets
        luck = shared_luck(advantages, rollout.real, rollout.twins)
        update.metrics["shared_luck"] = float(luck.var() / (advantages.var() or 1))
        return advantages - luck, targets - CRITIC_LUCK_SHARE * luck

    def faults(self, job: Job) -> dict[str, Any]:
        return super().faults(job) | {
            "batch_steps would be ignored: with whole episodes, a batch is one episode from each environment": (
                self.whole_episodes and self.batch_steps != "auto"
            ),
            f"gamma: auto follows the episodes' length, which objective: {self.objective} ignores": (
                self.continuing and self.gamma == "auto"
            ),
        }

    def workload_faults(self, workload: Workload) -> dict[str, Any]:
        steps, envs, batch = self.rollout_steps, workload.envs_per_worker, self.batch_steps
        if not (isinstance(steps, int) and isinstance(batch, int)):
            return {}
        return {
            f"rollout_steps: {steps:,} steps of {envs:,} environments are far more than batch_steps, "
            f"{batch:,}; lower it, or set batch_steps={envs * steps}": envs * steps > MOST_BATCH_EXCESS * batch
        }


class SegmentWorker(WorkerRule[A3CPPO]):
    """Pushes each rollout with its place in the worker's stream, so that the learner can join them up again."""

    def __init__(self, method: A3CPPO, setup: Setup, network: Network) -> None:
        super().__init__(method, setup, network)
        self._correlated = CorrelatedNoise(setup.rng, setup.workload.envs_per_worker)
        self._paired = False
        self.forget()

    def forget(self) -> None:
        self._stream, self._place = int(self.setup.rng.integers(2**62)), 0

    def work(self, acting: Acting, context: Context, assignment: Any) -> Contribution:
        if self._should_pair(context) and acting.restart_in_pairs():
            self._paired = True
            self.forget()
        strength = self.method.boldness(context)
        acting.noise = self._correlated.fitted(context.statistics, strength) if strength else None
        rollout = self.collect(acting, context)
        moments = lengths_of(acting.ended)
        if strength:
            moments |= evidence_in(rollout, self.network.observations.numbers)
        self._place += 1
        return Contribution(Segment(rollout, self._stream, self._place, self._paired), context.version, moments=moments)

    def _should_pair(self, context: Context) -> bool:
        """Twins meet the same luck at the same step only if their episodes keep in step."""
        wanted = self.method.pair_episodes and not (self._paired or self.method.whole_episodes)
        return wanted and context.steps >= PAIRING_STEPS and episodes_have_one_length(context.statistics)


class WindowLearner(Learner[A3CPPO]):
    """For each new batch, takes PPO's steps on minibatches from the last few."""

    def __init__(self, method: A3CPPO, setup: Setup, state: State) -> None:
        super().__init__(method, setup, state)
        self._window = Window()
        self._update: PolicyUpdate | None = None  # Made at the first step, as the server must start at once.

    def step(self, weights: np.ndarray, context: Context) -> tuple[np.ndarray, Metrics]:
        method, fresh = self.method, [contribution.payload for contribution in self.take()]
        # Every update values the whole window afresh, which is too much work for a trunk.
        usual_window = 1 if self.setup.architecture.needs_torch else USUAL_WINDOW
        size = usual_window if method.window == "auto" else method.window
        rollout = self._window.after(fresh, size, method.whole_episodes)
        steps = sum(int(segment.rollout.real.sum()) for segment in fresh)
        if not (steps and rollout.real.any()):  # Every environment spent this short rollout on its reset.
            return weights, {}
        update = self._update = self._update or PolicyUpdate(
            method, self.setup.network(self.setup.learning_device()), self.setup.rng, self.state
        )
        update.network.load(weights)
        holds = method.hold_when_flawless and is_flawless(rollout, self.state) and not method.search_strength(context)
        share, epochs = (0.0, 1) if holds else (self._step_share, method.epochs)
        try:
            kl = self._improve(update, rollout, context, share, epochs * steps)
        except NonFinite:
            self._window = Window()  # Or else one bad rollout would spoil the next updates too.
            raise
        if not holds:
            self._follow(kl)
        return update.network.weights, update.metrics | {"kl": kl, "step_share": share}

    def _improve(self, update: PolicyUpdate, rollout: Rollout, context: Context, share: float, samples: int) -> float:
        """Descends on so many samples, the policy with a share of its step size. Returns its KL, on a minibatch."""
        method, network = self.method, update.network
        # Were the hidden layers to slow down as much as the last one, they would stop learning features.
        update.head_share = root = math.sqrt(share)
        rates = {"learning_rate": root * method.learning_rate, "critic_learning_rate": method.critic_rate}
        update.method = method.changed(rates)
        batch, _ = update.estimate(rollout, context.statistics, track=False)
        # The clip is centred on the present policy, and samples are weighted for it (Hilton et al., 2021).
        # Centred on the older policies that acted, it would undo what has been learned since.
        batch.advantages[:] *= np.minimum(np.exp(batch.log_probs - rollout.log_probs.ravel()), MOST_RATIO)
        with standardised_values(network, batch) as batch:
            minibatches = batch.epochs(method.epochs, method.minibatch_size, self.setup.rng)
            first = next(minibatches)
            before = network.forward(first.features, first.memory, track=True)
            for minibatch in chain([first], minibatches):
                update.descend(minibatch, before if minibatch is first else None)
                size = int(np.count_nonzero(minibatch.sample_weights))
                if (samples := samples - size) < size / 2:
                    break
        after = network.forward(first.features, first.memory, critic=False)
        if not math.isfinite(kl := float(first.sample_weights @ after.policy.kl_from(before.policy))):
            raise NonFinite("the updated policy is not finite")
        return kl

    @property
    def _step_share(self) -> float:
        return float(self.state.get("step_share", np.ones(1))[0]) if self.method.kl_target else 1.0

    def _follow(self, kl: float) -> None:
        """Shortens the policy's steps while they overshoot `kl_target`."""
        if target := self.method.kl_target:
            factor = np.clip((target / max(kl, 1e-12)) ** KL_RESPONSE, *KL_FACTORS)
            self.state["step_share"] = np.clip([self._step_share * factor], LEAST_STEP_SHARE, 1)


def is_flawless(rollout: Rollout, state: State) -> bool:
    """Whether each step earned the highest reward that is known, where lower ones are known too. `state` keeps both.

    All advantages are then the critic's errors, and a policy that follows those drifts until it fails. What follows a
    termination counts as rewards of 0, so a highest reward below 0 leaves something to gain.
    """
    rewards = rollout.rewards[rollout.real]
    lowest = min(rewards.min(), 0 if rollout.terminated[rollout.real].any() else math.inf)
    known = state.setdefault("reward_range", np.array([math.inf, -math.inf]))
    known[:] = min(known[0], lowest), max(known[1], rewards.max())
    return bool(known[0] < lowest == known[1] >= 0)
