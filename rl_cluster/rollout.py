"""The one loop in which a network acts, and the experience that it leaves."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from rl_cluster.envs.env_batch import EnvBatch, Step
from rl_cluster.envs.observations import Features
from rl_cluster.errors import JobError, NonFinite
from rl_cluster.maths.moments import Statistics, merged
from rl_cluster.networks.dense import Memory
from rl_cluster.networks.distribution import Distribution, Exploration
from rl_cluster.networks.network import Network

MAX_EPISODE_STEPS = 100_000
MAX_ROLLOUT_BYTES = 4 * 2**30
LARGEST_REWARD = 1e30  # Sums of such rewards still fit a float32.
Chooser = Callable[[Distribution], np.ndarray]


class Episode(NamedTuple):
    total: float
    length: int
    info: dict[str, float]


@dataclass(frozen=True)
class Rollout:
    """Arrays are [steps, environments, …]. A step that is not `real` counts for nothing, and is `terminated`."""

    features: Features
    actions: np.ndarray
    acted: np.ndarray | Callable[[], np.ndarray]  # `log_probs`, or how to compute them if they are wanted.
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    real: np.ndarray
    state: np.ndarray  # Recurrent state before the first step: [environments, size].
    # Cuts are the steps whose next observation is not in `features`: time limits, and the last step.
    cuts: np.ndarray  # [2, cuts]: step and environment
    cut_features: Features
    cut_state: np.ndarray
    version: int = 0  # Of the weights that acted; the oldest, if several did.
    moments: Statistics = field(default_factory=dict)  # Of its own observations, rewards and returns.
    # Among rollouts side by side: the column in which each goes on, and the one with the same seed. −1 stands for none.
    successors: np.ndarray | None = None
    twins: np.ndarray | None = None

    @cached_property
    def log_probs(self) -> np.ndarray:
        """Of the actions, under the policy that took them."""
        return self.acted() if callable(self.acted) else self.acted

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"acted": self.log_probs}

    @property
    def memory(self) -> Memory | None:
        if not self.state.size:
            return None
        starts = np.zeros_like(self.real)
        starts[1:] = (self.terminated | self.truncated)[:-1]
        return Memory(self.state, starts)

    @staticmethod
    def join(parts: list["Rollout"]) -> "Rollout":
        """Side by side. Only rollouts of whole episodes differ in length, and they are padded."""
        if len(parts) == 1:
            return parts[0]
        length = max(len(part.real) for part in parts)
        ends = np.cumsum([len(part.state) for part in parts])

        def beside(arrays: list[np.ndarray], fill: bool = False) -> np.ndarray:
            joined = np.full((length, ends[-1], *arrays[0].shape[2:]), fill, arrays[0].dtype)
            for array, end in zip(arrays, ends, strict=True):
                joined[: len(array), end - array.shape[1] : end] = array
            return joined

        return replace(
            parts[0],
            features={name: beside([part.features[name] for part in parts]) for name in parts[0].features},
            cut_features=_stacked([part.cut_features for part in parts]),
            cuts=np.hstack(
                [p.cuts + np.array([[0], [end - len(p.state)]]) for p, end in zip(parts, ends, strict=True)]
            ),
            state=np.concatenate([part.state for part in parts]),
            cut_state=np.concatenate([part.cut_state for part in parts]),
            acted=beside([part.log_probs for part in parts]),
            version=min(part.version for part in parts),
            moments=reduce(merged, (part.moments for part in parts)),
            **{name: beside([getattr(part, name) for part in parts], name == "terminated") for name in _PER_STEP},
        )


_PER_STEP = ("actions", "rewards", "terminated", "truncated", "real")


def _stacked(rows: list[Features]) -> Features:
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]} if len(rows) > 1 else rows[0]


def _log_probs(policies: list[Distribution], actions: np.ndarray, exploration: Exploration | None) -> np.ndarray:
    """For all steps at once, which costs a small part of what it would at each step."""
    policy, rows = Distribution.joined(policies), np.concatenate(actions)
    with np.errstate(all="ignore"):  # What is not finite is refused further on, by name.
        log_probs = policy.explored_log_prob(rows, exploration) if exploration else policy.log_prob(rows)
    return log_probs.reshape(actions.shape[:2])


class _Recorder:
    """Writes each step straight into the rollout's arrays, so that an image is held once."""

    def __init__(self, capacity: int, state: np.ndarray) -> None:
        self.capacity, self.state = capacity, state
        self.seen: Features = {}
        self.steps: list[tuple[np.ndarray, ...]] = []
        self.policies: list[Distribution] = []
        self.cuts: list[tuple[np.ndarray, Features, np.ndarray]] = []

    def add(self, features: Features, policy: Distribution, actions: np.ndarray, step: Step, state: np.ndarray) -> None:
        time = len(self.steps)
        if time == 0 or time == self.capacity:
            self._make_room(features, actions)
        for name, value in features.items():
            self.seen[name][time] = value
        self.policies.append(policy)
        self.steps.append((actions, step.rewards, step.terminated, step.truncated, step.real))
        if step.last_features:
            self._cut(step.truncated, step.last_features, state)

    def _make_room(self, features: Features, actions: np.ndarray) -> None:
        self.capacity = max(self.capacity, 2 * len(self.steps))
        if self.capacity * sum(value.nbytes for value in (actions, *features.values())) > MAX_ROLLOUT_BYTES:
            raise JobError(
                f"a rollout would pass {MAX_ROLLOUT_BYTES >> 30} GiB; lower envs_per_worker or rollout_steps, "
                "or give the episodes a time limit"
            )
        earlier = self.seen
        self.seen = {name: np.empty((self.capacity, *value.shape), value.dtype) for name, value in features.items()}
        for name, old in earlier.items():
            self.seen[name][: len(old)] = old

    def _cut(self, which: np.ndarray, features: Features, state: np.ndarray) -> None:
        rows = which.nonzero()[0]
        places = np.empty((2, len(rows)), int)
        places[0], places[1] = len(self.steps) - 1, rows
        self.cuts.append((places, features, state[rows]))

    def finish(self, features: Features, state: np.ndarray, exploration: Exploration | None) -> Rollout:
        actions, rewards, terminated, truncated, real = map(np.array, zip(*self.steps, strict=True))
        terminated |= ~real
        going = ~truncated[-1]
        self._cut(going, {name: value.compress(going, 0) for name, value in features.items()}, state)
        places, cut_features, cut_states = zip(*self.cuts, strict=True)
        return Rollout(
            {name: value[: len(real)] for name, value in self.seen.items()},
            actions,
            partial(_log_probs, self.policies, actions, exploration),
            rewards,
            terminated,
            truncated,
            real,
            self.state,
            np.concatenate(places, 1),
            _stacked(list(cut_features)),
            np.concatenate(cut_states),
        )


class Collector:
    """Ended episodes gather in `episodes` and time in `environment_seconds`, until the caller clears them."""

    def __init__(self, batch: EnvBatch, network: Network, rng: np.random.Generator) -> None:
        self.batch, self.network, self.rng = batch, network, rng
        self.episodes: list[Episode] = []
        self.environment_seconds = 0.0
        self._must_reset = True
        self._everyone = np.ones(batch.size, bool)

    def steps(self, choose: Chooser, count: int, exploration: Exploration | None = None) -> Rollout:
        """`count` steps of every environment, going on from where the last rollout left off.

        If `choose` samples with an `exploration`, the log-probabilities need that too.
        """
        return self._record(choose, count, self._everyone, False, exploration)

    def whole_episodes(self, choose: Chooser, count: int, exploration: Exploration | None = None) -> Rollout:
        """Exactly `count` episodes. Each is waited for, so that short ones are not favoured."""
        waves = [np.arange(self.batch.size) < left for left in range(count, 0, -self.batch.size)]
        return Rollout.join([self._record(choose, MAX_EPISODE_STEPS, wave, True, exploration) for wave in waves])

    def play(self, choose: Chooser, seeds: list[Any], options: list[Any], limit: int) -> tuple[Features, int]:
        """An episode for each seed, side by side, keeping no experience.

        Returns their first observations, and how many were cut short at `limit` steps.
        """
        self.batch.watch.in_environment = True
        self._begin(first := self.batch.begin_episodes(seeds, options))
        unfinished = self._run(choose, limit, np.arange(self.batch.size) < len(seeds), True).nonzero()[0].tolist()
        for row in unfinished:
            self._end_episode(row, {})
        return first, len(unfinished)

    def draw_seeds(self) -> list[int]:
        """A vector environment counts up from the first, so they leave it room."""
        return self.rng.integers(2**31 - self.batch.size, size=self.batch.size).tolist()

    def restart(self, seeds: list[int]) -> None:
        """The episodes under way are abandoned, and count for nothing."""
        self.batch.watch.in_environment = self._must_reset = True
        self._begin(self.batch.reset(seeds))

    def _begin(self, features: Features) -> None:
        size, self._features, self._must_reset = self.batch.size, features, False
        self._state = np.zeros((size, self.network.state_size), np.float32)
        # An episode's length is the time less its start, and a step that is not real moves the start on.
        self._totals, self._starts, self._time = np.zeros(size), np.zeros(size, np.int64), 0

    def _record(
        self, choose: Chooser, limit: int, active: np.ndarray, whole: bool, exploration: Exploration | None
    ) -> Rollout:
        self.batch.watch.in_environment = True
        if self._must_reset:
            self.restart(self.draw_seeds())
        recorder = _Recorder(min(limit, 128) if whole else limit, self._state)
        if self._run(choose, limit, active, whole, recorder).any() and whole:
            raise JobError(
                f"an episode has not ended in {limit:,} steps, and this job learns from whole episodes. "
                "Give the environment a time limit, or use a method with rollouts of fixed length"
            )
        return recorder.finish(self._features, self._state, exploration)

    def _run(
        self, choose: Chooser, limit: int, active: np.ndarray, whole: bool, recorder: _Recorder | None = None
    ) -> np.ndarray:
        """Returns which environments are still active. With `whole`, each stops at the end of its episode."""
        recurrent = self.network.state_size > 0
        self._must_reset = True  # Unless this ends well, the environments are in no known state.
        for _ in range(limit):
            memory = Memory(self._state) if recurrent else None
            outputs = self.network.forward(self._features, memory, critic=recurrent)
            actions = choose(outputs.policy)
            started = perf_counter()
            step = self.batch.step(actions, active)
            self.environment_seconds += perf_counter() - started
            self._totals += step.rewards
            self._time += 1
            if step.real is not self._everyone:
                self._starts += ~step.real
            if recorder:
                recorder.add(self._features, outputs.policy, actions, step, outputs.state if recurrent else self._state)
            self._features = step.features
            if recurrent:
                self._state = outputs.state * (step.real & ~step.terminated & ~step.truncated)[:, None]
            for row, info in step.infos.items():
                self._end_episode(row, info)
            if whole and step.infos:
                active = active & ~step.terminated & ~step.truncated
                if not active.any():
                    break
        self.batch.watch.in_environment = False
        check_return(sum(map(abs, self._totals.tolist())))
        self._must_reset = whole and (bool(active.any()) or not self.batch.can_pause)
        return active

    def _end_episode(self, row: int, info: dict[str, float]) -> None:
        total = self._totals.item(row)
        check_return(total)
        self.episodes.append(Episode(total, self._time - self._starts.item(row), info))
        self._totals[row], self._starts[row] = 0, self._time


def check_return(total: float) -> None:
    """A bad reward stays in its episode's total, so a look at each end of an episode or a rollout finds it."""
    if not abs(total) < LARGEST_REWARD:
        raise NonFinite("the reward is not finite")
