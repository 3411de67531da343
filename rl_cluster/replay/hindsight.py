"""Hindsight relabelling (Andrychowicz et al., 2017): stretches of an episode, as if aimed at where they ended up."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rl_cluster.envs.goals import ACHIEVED, DESIRED
from rl_cluster.envs.observations import VECTOR, ObservationCodec
from rl_cluster.maths.moments import Moments, Statistics
from rl_cluster.networks.normaliser import USUAL_REWARDS
from rl_cluster.replay.trajectory import Trajectory, discounted_returns
from rl_cluster.rollout import check_return

LONGEST_STEPS = 1000  # A longer episode is relabelled in parts.
# An episode is relabelled only if `compute_reward` gives this share of its own rewards. A goal that moves on, or
# rounding at a threshold, spoils a few. After so many misses in a row the user is told.
LEAST_AGREEMENT, MISSES_TO_REPORT = 0.9, 5


class Hindsight:
    def __init__(self, codec: ObservationCodec, compute_reward: Callable[..., Any], rng: np.random.Generator) -> None:
        places = {leaf.path: (leaf, columns) for leaf, columns in codec.columns}
        (self._leaf, self._achieved), self._desired = places[ACHIEVED,], places[DESIRED,][1]
        self._compute_reward, self._rng = compute_reward, rng
        self._unfinished: dict[int, list[Trajectory]] = {}
        self._ends_at_goal = False  # Whether an episode has been seen to terminate on reaching its goal.
        self.misses = 0

    def statistics(self, seen: Statistics, copies: list[Trajectory], gamma: float) -> Statistics:
        """Those of a rollout's statistics that must count the copies too, since they scale and limit them."""
        statistics = {VECTOR: self._with_achieved_goals(seen[VECTOR])} if VECTOR in seen else {}
        if copies:
            rewards = np.concatenate([copy.rewards for copy in copies])
            samples = {USUAL_REWARDS: rewards, "returns": discounted_returns(copies, gamma)}
            statistics |= {name: seen[name].merged(Moments.of(samples[name])) for name in samples.keys() & seen.keys()}
        return statistics

    def _with_achieved_goals(self, seen: Moments) -> Moments:
        """Among the desired ones, where the scale of a goal that never changes would clip them."""
        if not seen.size or self._desired.stop > len(seen.mean):
            return seen
        mean, variance = seen.mean.copy(), seen.variance.copy()
        mean[self._desired], variance[self._desired] = mean[self._achieved], variance[self._achieved]
        return seen.merged(Moments(seen.size, mean, variance)).at_most(seen.size)

    def relabelled(self, trajectory: Trajectory, goals: int) -> list[Trajectory]:
        """Once its episode has ended: stretches with about `goals` times as many steps as that has."""
        parts = [*self._unfinished.pop(trajectory.episode, []), trajectory]
        if not trajectory.ended and sum(len(part.rewards) for part in parts) < LONGEST_STEPS:
            self._unfinished[trajectory.episode] = parts
            return []
        episode = Trajectory.joined(parts)
        if (steps := len(episode.rewards) - episode.terminated) < 1:  # What a termination led to is not kept.
            return []
        try:
            stretches = self._stretches(episode, steps, goals * steps) if self._agrees(episode, steps) else []
        except Exception:  # Most likely it reads the step's `info`, which holds for the real goal only.
            stretches = []
        self.misses = 0 if stretches else self.misses + 1
        return stretches

    def _agrees(self, episode: Trajectory, steps: int) -> bool:
        vector = episode.features[VECTOR]
        computed = self._rewards(vector[1 : steps + 1, self._achieved], vector[:steps, self._desired])
        return bool(np.isclose(computed, episode.rewards[:steps], 1e-3, 1e-5).mean() >= LEAST_AGREEMENT)

    def _stretches(self, episode: Trajectory, steps: int, wanted: int) -> list[Trajectory]:
        if episode.terminated:
            goal = episode.features[VECTOR][-1:, self._desired]
            self._ends_at_goal |= bool(np.isclose(self._rewards(goal, goal)[0], episode.rewards[-1]))
        stretches = []
        while wanted > 0:
            first, last = sorted(self._rng.integers(steps, size=2).tolist())
            stretches.append(self._aimed(episode, first, last))
            wanted -= len(stretches[-1].rewards)
        return stretches

    def _aimed(self, episode: Trajectory, first: int, last: int) -> Trajectory:
        achieved = episode.features[VECTOR][first + 1 : last + 2, self._achieved]
        rewards = self._rewards(achieved, np.broadcast_to(achieved[-1], achieved.shape))
        if self._ends_at_goal:
            rewards = rewards[: int(np.argmax(rewards == rewards[-1])) + 1]
        end = first + len(rewards)
        features = {name: seen[first : end + 1] for name, seen in episode.features.items()}
        features[VECTOR] = features[VECTOR].copy()
        features[VECTOR][:, self._desired] = achieved[-1]
        return Trajectory(features, episode.actions[first:end], rewards, self._ends_at_goal, relabelled=True)

    def _rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """One call for each step, since not every `compute_reward` takes a batch."""
        pairs = (goals.reshape(-1, *self._leaf.shape).astype(self._leaf.space.dtype) for goals in (achieved, desired))
        rewards = np.array([self._compute_reward(*pair, {}) for pair in zip(*pairs, strict=True)], float).ravel()
        check_return(np.abs(rewards).sum())  # Copies meet their goals exactly, which real steps may never do.
        return rewards
