"""The candidates for a run's best policy, and the best one so far."""

import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from rl_cluster.evaluation.results import EvalResult
from rl_cluster.training.messages import Snapshot


class Candidate:
    """Frozen weights, and how they have scored."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.steps: int = snapshot.record["steps"]
        self.snapshot = Snapshot(snapshot.weights, snapshot.statistics, {}, {"steps": self.steps})
        # True and the mean return, if training episodes ended around these steps; else False and the reward per step.
        self.training_score = False, -math.inf
        self.results: dict[Hashable, EvalResult] = {}

    def same_weights(self, other: "Candidate") -> bool:
        return self.steps == other.steps and np.array_equal(self.snapshot.weights, other.snapshot.weights)


def distinct(candidates: Iterable[Candidate | None]) -> list[Candidate]:
    """The first of each group of candidates that have the same weights."""
    kept: list[Candidate] = []
    for candidate in candidates:
        if candidate and not any(map(candidate.same_weights, kept)):
            kept.append(candidate)
    return kept


class CandidatePolicy(NamedTuple):
    """A candidate with one way of acting: greedy (deterministic) or sampled (stochastic)."""

    candidate: Candidate
    greedy: bool


class Best(NamedTuple):
    policy: CandidatePolicy
    description: dict[str, Any]  # As summary.json has it.
    current: bool = True  # False if its score was not earned under this job's evaluation.

    def outdated(self) -> "Best":
        caveat = "it was earned before the environment or the evaluation changed"
        return Best(self.policy, self.description | {"caveat": caveat}, current=False)


def best_of(policy: CandidatePolicy, result: EvalResult, caveats: list[str]) -> Best:
    caveats = [*caveats, *result.caveats]
    if len(result.episodes) < result.played:
        caveats = [*caveats, f"only {len(result.episodes)} of its {result.played} episodes differed"]
    if result.cut_short and not result.continuing:
        caveats = [*caveats, f"{result.cut_short} of its episodes had not ended at {result.step_limit:,} steps"]
    details = result.as_dict(gamma=1)
    description = {"score": result.score, "steps": policy.candidate.steps, "by": "evaluation"}
    description |= {key: details[key] for key in ("actions", "episodes", "cut_short", "info")}
    return Best(policy, description | {"interval": result.score_interval, "caveat": "; ".join(caveats) or None})
