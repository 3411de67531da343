"""What the evaluator is asked to play, and what it answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from rl_cluster.job import Job
from rl_cluster.rollout import Episode
from rl_cluster.training.messages import Snapshot
from rl_cluster.training.progress import info_means

DWARFING_RATIO = 1000
EPISODIC_STEP_LIMIT, CONTINUING_STEP_LIMIT = 30_000, 1000


class OutOfTime(Exception):
    """A request's deadline came before its episodes were played."""


class Cost(NamedTuple):
    """The counts are the same each time that a run repeats, which the seconds are not."""

    forward_passes: float = math.inf
    steps: float = math.inf
    resets: float = math.inf
    seconds: float = math.inf

    def exceeds(self, limit: "Cost") -> bool:
        return any(spent > most for spent, most in zip(self, limit, strict=True))


@dataclass(frozen=True)
class Request:
    snapshot: Snapshot
    greedy: bool
    episodes: int
    seed: int  # The same seed gives the same starts, whatever the policy.
    step_limit: int
    on_training_env: bool = False
    reported: bool = True  # False if its score only compares policies that play the same episodes.
    env_calls: Sequence[str] = ()  # The callbacks' calls that the environments must have had.
    limit: Cost = Cost()  # noqa: RUF009  Past this, the episodes that are under way are given up.
    soft_seconds: float = math.inf  # Past this, no more episodes begin.
    deadline: float = math.inf  # By the driver's `awake_time`; a limit too.

    def starting_at(self, now: float) -> "Request":
        """Turns the deadline into a limit in seconds, since the evaluator's process may have another clock."""
        if now >= self.deadline:
            raise OutOfTime
        return replace(self, limit=self.limit._replace(seconds=min(self.limit.seconds, self.deadline - now)))


@dataclass(frozen=True)
class EvalResult:
    """The episodes that one policy played for one request."""

    episodes: list[Episode]  # Those that differ: one that only repeats another is left out.
    played: int
    cut_short: int
    greedy: bool
    step_limit: int
    continuing: bool
    cost: Cost
    in_turn: bool = False  # Whether the episodes came one after another, in an order of the simulator's own.

    @property
    def caveats(self) -> list[str]:
        """Why the score may be further from the truth than its interval says."""
        totals = np.array([episode.total for episode in self.episodes])
        centred, usual = totals - totals.mean(), np.median(np.abs(totals))
        # The correlation of neighbours, in a list that has not come round and so may be much longer.
        alike = centred[1:] @ centred[:-1] > max(0.5, 3 / len(totals) ** 0.5) * (centred @ centred)
        caveats = {
            "its episodes were neighbours in the simulator's own order, and alike; use evaluation.options": (
                self.in_turn and len(totals) == self.played and alike
            ),
            f"one of its episodes returned {max(totals, key=abs):.3g}, which dwarfs the others": (
                0 < DWARFING_RATIO * usual < np.abs(totals).max()
            ),
        }
        return [caveat for caveat, holds in caveats.items() if holds]

    @cached_property
    def mean_return(self) -> float:
        return fmean(episode.total for episode in self.episodes)

    @cached_property
    def mean_length(self) -> float:
        return fmean(episode.length for episode in self.episodes)

    @property
    def score(self) -> float:
        return self.mean_return / self.mean_length if self.continuing else self.mean_return

    @cached_property
    def std_return(self) -> float | None:
        return stdev(episode.total for episode in self.episodes) if len(self.episodes) > 1 else None

    def interval(self, per: float = 1) -> list[float] | None:
        """Student's 95% interval for the mean return, divided by `per`."""
        if self.std_return is None:
            return None
        margin = student_quantile(len(self.episodes) - 1) * self.std_return / len(self.episodes) ** 0.5
        return [(self.mean_return - margin) / per, (self.mean_return + margin) / per]

    @property
    def score_interval(self) -> list[float] | None:
        return self.interval(self.mean_length if self.continuing else 1)

    @property
    def standard_error(self) -> float:
        """The score's standard error. It is unknown after one episode, and 0 if all the episodes were the same."""
        if self.std_return is None:
            return 0 if self.played > 1 else math.inf
        return self.std_return / len(self.episodes) ** 0.5 / (self.mean_length if self.continuing else 1)

    def as_dict(self, gamma: float) -> dict[str, Any]:
        """What `evaluate` returns; docs/metrics.md explains the keys."""
        rate = self.mean_return / self.mean_length
        result = {
            "mean_return": self.mean_return,
            "episodes": len(self.episodes),
            "episodes_played": self.played,
            "interval": self.interval(),
            "std_return": self.std_return,
            "mean_length": self.mean_length,
            "reward_per_step": rate,
            "actions": "greedy" if self.greedy else "sampled",
            "cut_short": self.cut_short,
            "step_limit": self.step_limit,
            "info": info_means(self.episodes),
        }
        if self.continuing:
            result["average_value"] = rate / (1 - gamma) if gamma < 1 else None
        return result | {"score": self.score}


def student_quantile(degrees: int) -> float:
    """The 97.5% point of Student's t. Importing SciPy for it would take longer than most evaluations do.

    With t = √degrees · tan θ, the density of θ is proportional to cos θ to the power of degrees − 1.
    """
    edges = np.linspace(0, min(np.pi / 2, 8 / degrees**0.5), 4001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return float(degrees**0.5 * np.tan(np.interp(0.95, mass / mass[-1], edges[1:])))


def step_limit(job: Job) -> int:
    limit = job.evaluation.max_steps
    return (CONTINUING_STEP_LIMIT if job.continuing else EPISODIC_STEP_LIMIT) if limit == "auto" else limit


def episode_count(job: Job) -> int:
    return len(job.evaluation.options or ()) or job.evaluation.episodes
