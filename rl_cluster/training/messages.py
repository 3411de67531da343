"""All that passes between a worker, the server and the driver."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rl_cluster.maths.moments import Statistics
from rl_cluster.methods.base import Context, Contribution
from rl_cluster.replay.ring import NewRows
from rl_cluster.rollout import Episode

OUTLIER_RATIO = 50


@dataclass
class WorkerStats:
    """What a worker saw and spent on the way to one push."""

    steps: int = 0
    episodes: list[Episode] = field(default_factory=list)
    statistics: Statistics = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    env_calls_made: int = 0  # In all, since the worker started.
    incidents: list[dict[str, str]] = field(default_factory=list)  # For the user, each with `kind` and `message`.


@dataclass
class Push:
    worker: int
    incarnation: int  # Rises when the worker is replaced.
    sequence: int  # Rises with each push, so that a repeat is known.
    generation: int  # Rises when the server starts from a checkpoint, which rolls versions back.
    contribution: Contribution
    stats: WorkerStats
    fault: str | None = None  # Why a payload is missing.


@dataclass
class Reply:
    generation: int
    weights: np.ndarray
    context: Context
    stop: bool
    assignment: Any = None  # What the learner wants of this worker in particular.
    settings: dict[str, Any] = field(default_factory=dict)  # The method's keys that callbacks have changed.
    env_calls: dict[int, str] = field(default_factory=dict)  # Those that the worker has not been sent, by their place.
    held_seconds: float = 0.0  # For how long the server kept it back, because the learner was behind.


@dataclass
class Steering:
    """What the callbacks have changed so far."""

    settings: dict[str, Any] = field(default_factory=dict)
    env_calls: list[str] = field(default_factory=list)
    env_calls_made: int = 0  # The most that any worker has got through.
    stopped: bool = False
    attributes: dict[str, dict[str, str]] = field(default_factory=dict)  # Of the callbacks themselves, as last saved.

    @staticmethod
    def of(record: dict[str, Any]) -> "Steering":
        return Steering(**copy.deepcopy(record.get("steering", {})))

    @property
    def calls_in_training(self) -> list[str]:
        return self.env_calls[: self.env_calls_made]


@dataclass
class Snapshot:
    """All that a resume needs, at one instant. A best checkpoint has no `rule`."""

    weights: np.ndarray
    statistics: Statistics
    rule: dict[str, np.ndarray] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)  # JSON: counters and recent episodes.
    # The learner's rings are too large to copy each time. A server starts from the stored rows and then `rows`, and
    # its snapshots have only the `rows` that the driver has asked for.
    rows: NewRows = field(default_factory=dict)
    stored_rows: list[Callable[[], NewRows]] = field(default_factory=list)


@dataclass
class TrainingStats:
    """Training's rewards and episodes between two candidates."""

    steps: int = 0
    reward: float = 0.0
    episodes: int = 0
    return_sum: float = 0.0
    length_sum: int = 0
    highest_return: float = -math.inf
    longest_episode: int = 0
    largest_return: float = 0.0  # The furthest from 0.

    def add(self, stats: WorkerStats) -> None:
        self.steps += stats.steps
        if stats.steps and (rewards := stats.statistics.get("rewards")):
            self.reward += stats.steps * float(rewards.mean)
        self.episodes += len(stats.episodes)
        for total, length, _ in stats.episodes:
            self.return_sum += total
            self.length_sum += length
            self.highest_return = max(self.highest_return, total)
            self.longest_episode = max(self.longest_episode, length)
            self.largest_return = max(self.largest_return, total, key=abs)

    @property
    def outlier(self) -> float | None:
        """The return of one episode that dwarfs the others: a glitch, or a rare prize or penalty."""
        rest = abs(self.return_sum - self.largest_return) / max(1, self.episodes - 1)
        return self.largest_return if self.episodes > 1 and abs(self.largest_return) > OUTLIER_RATIO * rest else None


class NewCandidate(NamedTuple):
    """Frozen weights that may be worth evaluating."""

    snapshot: Snapshot
    training_stats: TrainingStats
    asked_for: bool  # By `evaluation.every_steps`.
    last: bool  # Training has ended.


class UnconfirmedTarget(NamedTuple):
    """Training has met these targets of `stop`. The run ends only if the frozen weights meet one too."""

    snapshot: Snapshot
    targets: list[str]


@dataclass
class FrozenWeights:
    candidates: list[NewCandidate] = field(default_factory=list)
    kept: dict[int, Snapshot] = field(default_factory=dict)  # By the multiple of `keep_every_steps`.
    unconfirmed: UnconfirmedTarget | None = None


@dataclass
class Status:
    """The server's answer to a poll. `reports`, `notices` and `frozen` are handed over once."""

    steps: int
    seconds: float
    workers: int
    reports: list[dict[str, Any]]
    notices: list[str]
    frozen: FrozenWeights
    silence: dict[int, float]  # For each worker, the seconds since it was known to be moving.
    pushes: dict[int, int]  # For each worker, how many its present incarnation has made.
    episodes: dict[int, int]  # For each worker, how many its present incarnation has ended.
    stop_reason: str | None
    failure: str | None
    incidents: list[dict[str, str]] = field(default_factory=list)  # From the workers, handed over once.
    env_calls_made: int = 0  # The most that any worker has got through.
