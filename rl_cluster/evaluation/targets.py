"""Whether frozen weights meet a target of `stop` on the training environment."""

import math
from statistics import fmean, stdev
from typing import Any, NamedTuple

from rl_cluster.evaluation.periodic import halvings
from rl_cluster.evaluation.readings import OutOfTime
from rl_cluster.evaluation.referee import CONFIRMATION, Contender, Entry, Referee, Steps
from rl_cluster.rollout import Episode
from rl_cluster.training.messages import Claim

MOST_CHECKS = 4
STANDARD_ERRORS = 2  # A check that is so far above the target needs no more episodes.
# A slow simulator's rounds shrink to this share of the training time, but not below so many episodes.
ROUND_SHARE, ROUND_SECONDS, FEWEST_EPISODES = 0.05, 2.0, 5


class Confirmation(NamedTuple):
    entry: Entry
    key: str
    target: float

    def record(self) -> dict[str, Any]:
        actions = "greedy" if self.entry.greedy else "sampled"
        return {"key": self.key, "target": self.target, "steps": self.entry.contender.steps, "actions": actions}


def margins(episodes: list[Episode], key: str, target: float) -> list[float]:
    """By how much each episode passed the target. Their mean is 0 or more exactly if the target is met."""
    if key == "return":
        return [episode.total - target for episode in episodes]
    if key == "reward_per_step":
        return [episode.total - target * episode.length for episode in episodes]
    return [episode.info.get(key.removeprefix("info."), -math.inf) - target for episode in episodes]


def confirm(referee: Referee, claim: Claim, deadline: float) -> Steps[Confirmation | None]:
    """One round finds a way of acting that seems to meet a target, and fresh rounds check it."""
    job, allowance, limit = referee.job, referee.allowance, referee.training_step_limit
    episodes, contender = job.evaluation.episodes, Contender(claim.snapshot)
    if not referee.plan.repeats:
        seconds = ROUND_SECONDS + ROUND_SHARE * allowance.seconds
        sizes = halvings(episodes, FEWEST_EPISODES)
        episodes = next((size for size in sizes if allowance.likely_cost(size, limit).seconds <= seconds), sizes[-1])

    def play(entry: Entry, number: int) -> Steps[list[Episode]]:
        round_ = (CONFIRMATION, contender.steps, number)
        request = referee.request(entry, round_, episodes, on_training_env=True, step_limit=limit, deadline=deadline)
        reading = yield from referee.evaluation.play(request)
        if reading.played < episodes:
            raise OutOfTime
        return reading.episodes

    for entry in referee.entries(contender):
        screened = yield from play(entry, 0)
        targets = {key: job.stop.targets[key] for key in claim.targets}
        key = next((key for key in targets if fmean(margins(screened, key, targets[key])) >= 0), None)
        checked: list[float] = []
        for number in range(1, MOST_CHECKS + 1) if key else ():
            assert key
            checked += margins((yield from play(entry, number)), key, targets[key])
            if (mean := fmean(checked)) < 0:
                break
            error = stdev(checked) / len(checked) ** 0.5 if len(checked) > 1 else math.inf
            if mean >= STANDARD_ERRORS * error or number == MOST_CHECKS:
                return Confirmation(entry, key, targets[key])
    return None
