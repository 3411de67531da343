"""Whether frozen weights meet a target of `stop` on the training environment."""

import math
from statistics import fmean, stdev
from typing import Any, NamedTuple

from rl_cluster.evaluation.budget import round_sizes
from rl_cluster.evaluation.candidates import Candidate, CandidatePolicy
from rl_cluster.evaluation.results import OutOfTime
from rl_cluster.evaluation.scoring import CONFIRMATION, Pausable, Scorer
from rl_cluster.rollout import Episode
from rl_cluster.training.messages import UnconfirmedTarget

MOST_CHECKS = 4
STANDARD_ERRORS = 2  # A check that is so far above the target needs no more episodes.
# A slow simulator's rounds shrink to this share of the training time, but not below so many episodes.
ROUND_SHARE, ROUND_SECONDS, FEWEST_EPISODES = 0.05, 2.0, 5


class Confirmation(NamedTuple):
    policy: CandidatePolicy
    key: str
    target: float

    def record(self) -> dict[str, Any]:
        actions = "greedy" if self.policy.greedy else "sampled"
        return {"key": self.key, "target": self.target, "steps": self.policy.candidate.steps, "actions": actions}


def margins(episodes: list[Episode], key: str, target: float) -> list[float]:
    """By how much each episode passed the target. Their mean is 0 or more exactly if the target is met."""
    if key == "return":
        return [episode.total - target for episode in episodes]
    if key == "reward_per_step":
        return [episode.total - target * episode.length for episode in episodes]
    return [episode.info.get(key.removeprefix("info."), -math.inf) - target for episode in episodes]


def confirm(scorer: Scorer, unconfirmed: UnconfirmedTarget, deadline: float) -> Pausable[Confirmation | None]:
    """One round finds a way of acting that seems to meet a target, and fresh rounds check it."""
    job, budget, limit = scorer.job, scorer.budget, scorer.training_step_limit
    episodes, candidate = job.evaluation.episodes, Candidate(unconfirmed.snapshot)
    if not scorer.plan.repeats:
        seconds = ROUND_SECONDS + ROUND_SHARE * budget.seconds
        sizes = round_sizes(episodes, FEWEST_EPISODES)
        episodes = next((size for size in sizes if budget.likely_cost(size, limit).seconds <= seconds), sizes[-1])

    def play(policy: CandidatePolicy, number: int) -> Pausable[list[Episode]]:
        round_ = (CONFIRMATION, candidate.steps, number)
        result = yield from scorer.play(
            policy, round_, episodes, on_training_env=True, step_limit=limit, deadline=deadline
        )
        if result.played < episodes:
            raise OutOfTime
        return result.episodes

    targets = {key: job.stop.targets[key] for key in unconfirmed.targets}
    for policy in scorer.policies(candidate):
        first_round = yield from play(policy, 0)
        key = next((key for key in targets if fmean(margins(first_round, key, targets[key])) >= 0), None)
        if key is None:
            continue
        checked: list[float] = []
        for number in range(1, MOST_CHECKS + 1):
            checked += margins((yield from play(policy, number)), key, targets[key])
            if (mean := fmean(checked)) < 0:
                break
            error = stdev(checked) / len(checked) ** 0.5 if len(checked) > 1 else math.inf
            if mean >= STANDARD_ERRORS * error or number == MOST_CHECKS:
                return Confirmation(policy, key, targets[key])
    return None
