"""What the periodic and the final evaluation share: the contenders, and the rounds of episodes that they play."""

import math
from collections.abc import Generator, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rl_cluster.evaluation.allowance import Allowance
from rl_cluster.evaluation.evaluator import Evaluation
from rl_cluster.evaluation.readings import Reading, Request, step_limit
from rl_cluster.training.messages import Snapshot, Steering, Stretch
from rl_cluster.training.plan import Plan

Result = TypeVar("Result")
# Work that yields whenever it has to wait, so that the driver can go on meanwhile.
Steps = Generator[None, None, Result]
# A round is a set of seeds. Every contender plays the same one, so their scores differ by skill more than by luck.
Round = tuple[int, ...]
SCREEN: Round = (0,)
CHECK: Round = (1,)
DECIDER, REPORT, CONFIRMATION = 2, 3, 4
EVALUATION_STREAM = 2**31  # No generation of training gets this far.
# A policy that is stuck would play to evaluation.max_steps, so choosing cuts it short well past training's episodes.
SHORTEST_CUT, CUT_MARGIN = 1000, 5


@dataclass(eq=False)
class Contender:
    """Frozen weights, and how they have fared."""

    snapshot: Snapshot
    # Whether training episodes ended around it, and their mean return; or else the reward per step.
    promise: tuple[bool, float] = (False, -math.inf)
    readings: dict[Hashable, Reading] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return self.snapshot.record["steps"]

    def same_policy(self, other: "Contender") -> bool:
        return self.steps == other.steps and np.array_equal(self.snapshot.weights, other.snapshot.weights)


class Entry(NamedTuple):
    contender: Contender
    greedy: bool


class Best(NamedTuple):
    entry: Entry
    description: dict[str, Any]  # As summary.json has it.
    current: bool = True  # False if its score was not earned under this job's evaluation.

    def outdated(self) -> "Best":
        caveat = "it was earned before the environment or the evaluation changed"
        return Best(self.entry, self.description | {"caveat": caveat}, current=False)


def best_of(entry: Entry, reading: Reading, caveats: list[str]) -> Best:
    if len(reading.episodes) < reading.played:
        caveats = [*caveats, f"only {len(reading.episodes)} of its {reading.played} episodes differed"]
    if reading.cut_short and not reading.continuing:
        caveats = [*caveats, f"{reading.cut_short} of its episodes had not ended at {reading.step_limit:,} steps"]
    result = reading.result(gamma=1)
    description = {"score": reading.score, "steps": entry.contender.steps, "by": "evaluation"}
    description |= {key: result[key] for key in ("actions", "episodes", "cut_short", "info")}
    return Best(entry, description | {"interval": reading.score_interval, "caveat": "; ".join(caveats) or None})


class Referee:
    def __init__(self, plan: Plan, evaluation: Evaluation, start: dict[str, Any]) -> None:
        self.plan, self.job, self.evaluation = plan, plan.job, evaluation
        self.allowance = Allowance(plan, start)
        recent = start.get("recent_episodes", [])
        # After a resume it is not known, and the recent episodes may be those of a collapse.
        self._highest_in_training = math.inf if start.get("steps") else -math.inf
        self.outliers: list[float] = []  # The sizes of the rare returns that training has met.
        self._longest_in_training = max((episode[1] for episode in recent), default=0)
        self._highest_evaluated = -math.inf
        # The callbacks' calls on the training environments, and those of them that the present rounds are played under.
        self.training_calls = self.tested_calls = Steering.of(start).env_calls
        self.follow_training()

    def follow_training(self) -> bool:
        """Returns whether the test environment has changed. Between two rounds only, so that each is fair."""
        before = self.tested_calls
        self.tested_calls = list(self.training_calls) if self.job.is_tested_where_it_trains else []
        return len(before) != len(self.tested_calls)

    def see(self, stretch: Stretch, seconds: float) -> None:
        self.allowance.earn(stretch, seconds)
        self._highest_in_training = max(self._highest_in_training, stretch.highest_return)
        self.outliers += [abs(stretch.outlier)] if stretch.outlier else []
        self._longest_in_training = max(self._longest_in_training, stretch.longest_episode)

    def entries(self, contender: Contender) -> list[Entry]:
        """Its ways of acting. A search never samples, and nor does Q-learning without exploration."""
        return [Entry(contender, greedy) for greedy in (True, False)[: 1 + self.job.method.samples_actions]]

    @property
    def training_step_limit(self) -> int:
        """It grows in large steps, because a reading that was cut short has to be made again under a new one."""
        needed = max(1, CUT_MARGIN * self._longest_in_training / SHORTEST_CUT)
        return step_limit(self.job) if self.job.continuing else SHORTEST_CUT * 4 ** math.ceil(math.log(needed, 4))

    @property
    def choosing_step_limit(self) -> int:
        evaluation = self.job.evaluation
        like_training = evaluation.max_steps == "auto" and not (self.plan.test or evaluation.options)
        return min(step_limit(self.job), self.training_step_limit) if like_training else step_limit(self.job)

    def request(self, entry: Entry, round_: Round, episodes: int, **changes: Any) -> Request:
        seed = int(self.plan.rng(EVALUATION_STREAM, *round_).integers(2**31))
        snapshot = Snapshot(entry.contender.snapshot.weights, entry.contender.snapshot.statistics)
        request = replace(Request(snapshot, entry.greedy, episodes, seed, self.choosing_step_limit), **changes)
        return replace(request, env_calls=list(self.training_calls if request.on_training_env else self.tested_calls))

    def key(self, entry: Entry, round_: Round, episodes: int) -> Hashable:
        """Of a contender's reading. One from before a callback changed the environment no longer counts."""
        return entry.greedy, round_, episodes, len(self.tested_calls)

    def known(self, entry: Entry, round_: Round, episodes: int) -> Reading | None:
        reading = entry.contender.readings.get(self.key(entry, round_, episodes))
        return (
            reading if reading and (not reading.cut_short or reading.step_limit == self.choosing_step_limit) else None
        )

    def remember(self, entry: Entry, round_: Round, episodes: int, reading: Reading) -> None:
        entry.contender.readings[self.key(entry, round_, episodes)] = reading
        self._highest_evaluated = max(self._highest_evaluated, *(episode.total for episode in reading.episodes))

    def is_perfect(self, reading: Reading) -> bool:
        """Whether every episode reached a return that training has reached too, and that nothing has ever beaten."""
        if self.plan.test or self.job.evaluation.options or self.job.continuing:
            return False
        lowest = min(episode.total for episode in reading.episodes)
        return lowest >= self._highest_in_training >= self._highest_evaluated
