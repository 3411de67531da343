"""Consecutive steps of one episode: the form in which experience enters a replay buffer."""

from typing import NamedTuple

import numpy as np

from rl_cluster.envs.observations import Features
from rl_cluster.maths.returns import lambda_returns
from rl_cluster.rollout import Rollout


class Trajectory(NamedTuple):
    # One row more than there are steps. After a termination the last means nothing, as nothing follows from it.
    features: Features
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool
    ended: bool = True  # False if the episode goes on in another trajectory.
    episode: int = 0  # Any number that the episode's other trajectories share.
    first_step: int = 0
    relabelled: bool = False  # A copy of steps that were taken for another goal.

    @staticmethod
    def joined(parts: list["Trajectory"]) -> "Trajectory":
        first, last = parts[0], parts[-1]
        features = {
            name: np.concatenate([start[:1], *(part.features[name][1:] for part in parts)])
            for name, start in first.features.items()
        }
        actions, rewards = (np.concatenate([getattr(part, name) for part in parts]) for name in ("actions", "rewards"))
        return last._replace(features=features, actions=actions, rewards=rewards, first_step=first.first_step)


def discounted_returns(trajectories: list[Trajectory], gamma: float, rest: float = 0) -> np.ndarray:
    """For each step. `rest` is what the future is worth after a trajectory that has not terminated."""
    rewards = np.concatenate([each.rewards for each in trajectories])
    terminated, cut = np.zeros((2, len(rewards)), bool)
    ends = np.cumsum([len(each.rewards) for each in trajectories]) - 1
    terminated[ends], cut[ends] = [each.terminated for each in trajectories], True
    return lambda_returns(rewards, np.full(len(rewards), rest), terminated, cut, gamma, 1.0)


class Splitter:
    """Cuts a worker's successive rollouts into trajectories, and keeps track of where each episode stands."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._places: dict[int, tuple[int, int]] = {}  # By environment: its episode, and the steps taken in it.

    def split(self, rollout: Rollout) -> list[Trajectory]:
        cut_rows = {(step, env): row for row, (step, env) in enumerate(rollout.cuts.T.tolist())}
        ends = rollout.real & (rollout.terminated | rollout.truncated)
        stops = ends.copy()
        stops[-1] = rollout.real[-1]
        trajectories, starts = [], [0] * ends.shape[1]
        for env, last in np.argwhere(stops.T).tolist():
            # A vector environment spends the step after an episode's end on its reset.
            steps = slice(starts[env] + int(rollout.real[starts[env] :, env].argmax()), last + 1)
            terminated, ended, starts[env] = bool(rollout.terminated[last, env]), bool(ends[last, env]), last + 1
            after, place = (
                (rollout.features, (last, env)) if terminated else (rollout.cut_features, cut_rows[last, env])
            )
            features = {
                name: np.concatenate([seen[steps, env], after[name][place][None]])
                for name, seen in rollout.features.items()
            }
            episode, taken = self._places.pop(env) if env in self._places else (int(self._rng.integers(2**62)), 0)
            if not ended:
                self._places[env] = episode, taken + steps.stop - steps.start
            actions, rewards = rollout.actions[steps, env], rollout.rewards[steps, env]
            trajectories.append(Trajectory(features, actions, rewards, terminated, ended, episode, taken))
        return trajectories
