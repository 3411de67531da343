"""What periodic and final evaluation share: playing rounds of episodes, and caching their results."""

import math
from collections.abc import Generator, Hashable
from dataclasses import replace
from typing import Any, TypeVar

from rl_cluster.evaluation.budget import EvaluationBudget
from rl_cluster.evaluation.candidates import Candidate, CandidatePolicy
from rl_cluster.evaluation.process import AnyEvaluator
from rl_cluster.evaluation.results import EvalResult, Request, step_limit
from rl_cluster.training.messages import Steering, TrainingStats
from rl_cluster.training.plan import Plan

Result = TypeVar("Result")
# Work that yields whenever it has to wait, so that the driver can go on meanwhile.
Pausable = Generator[None, None, Result]
# A round is a set of seeds. Every candidate plays the same one, so their scores differ by skill more than by luck.
Round = tuple[int, ...]
FIRST_ROUND: Round = (0,)
SECOND_ROUND: Round = (1,)
THIRD_ROUND, REPORT, CONFIRMATION = 2, 3, 4  # Each begins a longer tuple, which gives fresh seeds each time.
EVALUATION_STREAM = 2**31  # No generation of training gets this far.
# A stuck policy would play to evaluation.max_steps, so selection cuts it short well past training's episodes.
SHORTEST_CUT, CUT_MARGIN = 1000, 5


class Scorer:
    def __init__(self, plan: Plan, evaluator: AnyEvaluator, start: dict[str, Any]) -> None:
        self.plan, self.job, self.evaluator = plan, plan.job, evaluator
        self.budget = EvaluationBudget(plan, start)
        recent = start.get("recent_episodes", [])
        # A resume does not know training's highest return, and its recent episodes may be those of a collapse.
        self._highest_in_training = math.inf if start.get("steps") else -math.inf
        self.outliers: list[float] = []  # The sizes of the rare returns that training has met.
        self._longest_in_training = max((episode[1] for episode in recent), default=0)
        self._highest_evaluated = -math.inf
        self.warms_up = False  # Whether training has found that a new simulator starts with outliers.
        # The callbacks' calls on the training environments, and those of them that the present rounds are played under.
        self.training_calls = self.tested_calls = Steering.of(start).calls_in_training
        self.follow_training()

    def follow_training(self) -> bool:
        """Returns whether the test environment has changed. Call it only between rounds, so that each is fair."""
        before = self.tested_calls
        self.tested_calls = list(self.training_calls) if self.job.is_tested_where_it_trains else []
        return len(before) != len(self.tested_calls)

    def add_training(self, stats: TrainingStats, seconds: float) -> None:
        self.budget.add_training(stats, seconds)
        self._highest_in_training = max(self._highest_in_training, stats.highest_return)
        if stats.outlier:
            self.outliers.append(abs(stats.outlier))
        self._longest_in_training = max(self._longest_in_training, stats.longest_episode)

    def policies(self, candidate: Candidate) -> list[CandidatePolicy]:
        """A candidate's ways of acting. A search never samples, and nor does Q-learning without exploration."""
        return [CandidatePolicy(candidate, greedy) for greedy in (True, False)[: 1 + self.job.method.samples_actions]]

    @property
    def training_step_limit(self) -> int:
        """The limit grows in large jumps, because a round that it cut short is played again when it changes."""
        needed = max(1, CUT_MARGIN * self._longest_in_training / SHORTEST_CUT)
        return step_limit(self.job) if self.job.continuing else SHORTEST_CUT * 4 ** math.ceil(math.log(needed, 4))

    @property
    def selection_step_limit(self) -> int:
        evaluation = self.job.evaluation
        like_training = evaluation.max_steps == "auto" and not (self.plan.test or evaluation.options)
        return min(step_limit(self.job), self.training_step_limit) if like_training else step_limit(self.job)

    def play(self, policy: CandidatePolicy, round_: Round, episodes: int, **changes: Any) -> Pausable[EvalResult]:
        """`changes` are fields of the `Request`."""
        seed = int(self.plan.rng(EVALUATION_STREAM, *round_).integers(2**31))
        env_calls = self.training_calls if changes.get("on_training_env") else self.tested_calls
        request = Request(policy.candidate.snapshot, policy.greedy, episodes, seed, self.selection_step_limit)
        return self.evaluator.play(
            replace(request, env_calls=list(env_calls), reported=round_[0] in (REPORT, CONFIRMATION), **changes)
        )

    def key(self, policy: CandidatePolicy, round_: Round, episodes: int) -> Hashable:
        """The key in `Candidate.results`. A result from before a callback changed the environment no longer matches."""
        return policy.greedy, round_, episodes, len(self.tested_calls)

    def cached(self, policy: CandidatePolicy, round_: Round, episodes: int) -> EvalResult | None:
        result = policy.candidate.results.get(self.key(policy, round_, episodes))
        return result if result and (not result.cut_short or result.step_limit == self.selection_step_limit) else None

    def cache(self, policy: CandidatePolicy, round_: Round, episodes: int, result: EvalResult) -> None:
        policy.candidate.results[self.key(policy, round_, episodes)] = result
        self._highest_evaluated = max(self._highest_evaluated, *(episode.total for episode in result.episodes))

    def is_perfect(self, result: EvalResult) -> bool:
        """Whether every episode reached a return that training has reached too, and that nothing has ever beaten."""
        if self.plan.test or self.job.evaluation.options or self.job.continuing:
            return False
        lowest = min(episode.total for episode in result.episodes)
        return lowest >= self._highest_in_training >= self._highest_evaluated
