"""Evaluation during training: the candidate that trained best since the last one is compared with the best so far."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

from rl_cluster.clock import awake_time
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.evaluation.budget import round_sizes
from rl_cluster.evaluation.candidates import Best, Candidate, CandidatePolicy, best_of, distinct
from rl_cluster.evaluation.results import Cost, EvalResult, OutOfTime, episode_count
from rl_cluster.evaluation.scoring import FIRST_ROUND, SECOND_ROUND, Pausable, Round, Scorer
from rl_cluster.training.messages import NewCandidate, TrainingStats

# An evaluator that falls behind evaluation.every_steps skips to the newest few.
MOST_BEHIND = 8
FEWEST_EPISODES = 2
NOT_FINAL = "it rests on episodes that helped to choose this policy, as the final evaluation has not been done"


class PeriodicEvaluation:
    def __init__(self, scorer: Scorer, best: Best | None, pending: list[Candidate], warn: Callable[[str], None]):
        self.scorer, self.job, self.best, self._warn = scorer, scorer.job, best, warn
        self.scores: deque[dict[str, Any]] = deque(maxlen=MOST_BEHIND)  # For metrics.jsonl.
        self.deadline = math.inf
        self.playing = False  # Whether the evaluator is busy with one of this evaluation's rounds.
        self._pending = pending  # Not yet compared with the best: from before a resume, or in mid-comparison.
        # The candidates with the best training scores, in the whole run and since the last evaluation.
        self._best_in_training: Candidate | None = None
        self._best_recent: Candidate | None = None
        self._arrivals: deque[tuple[NewCandidate, float]] = deque()
        self._previous: tuple[Candidate, TrainingStats] | None = None
        self._episodes = self._evaluated_at = self._not_before = self._failures = 0
        self._work = self._run()

    def advance(self, may_start_round: bool = True) -> None:
        """Goes as far as it can without waiting."""
        self._may_start_round = may_start_round
        next(self._work, None)

    def until_idle(self, may_start_round: bool, seconds: float = math.inf) -> Pausable[None]:
        deadline = awake_time() + seconds
        while self.playing and awake_time() < deadline:
            yield
            self.advance(may_start_round)

    def close(self) -> None:
        self._work.close()

    @property
    def left_for_final(self) -> list[Candidate]:
        """The best in training is among them, since a short evaluation may have underrated it, or never come."""
        return distinct([self._best_in_training, *self._pending])

    def keep_only(self, candidates: list[Candidate]) -> None:
        self._pending, self._best_in_training = candidates, None

    def set_env_calls(self, env_calls: list[str]) -> None:
        """If callbacks have changed the training environment, the returns from before no longer rank candidates."""
        self.scorer.training_calls, self._best_in_training = env_calls, None

    def receive(self, candidates: list[NewCandidate], seconds: float) -> None:
        self._arrivals.extend((new, seconds) for new in candidates)
        while sum(new.asked_for for new, _ in self._arrivals) > MOST_BEHIND:
            self._take()

    def take_the_rest(self) -> None:
        while self._arrivals:
            self._take()

    def _take(self) -> Candidate | None:
        """Candidates are taken in order and one at a time, so no decision depends on how many had arrived."""
        new, seconds = self._arrivals.popleft()
        self.scorer.add_training(new.training_stats, seconds)
        if self._previous:
            rated, before = self._previous
            rated.training_score = self._training_score(before, new.training_stats)
            self._best_recent = _better_in_training(self._best_recent, rated)
            self._best_in_training = _better_in_training(self._best_in_training, rated)
        candidate = Candidate(new.snapshot)
        self._previous = None if new.last else (candidate, new.training_stats)
        return candidate if new.asked_for else None

    def _training_score(self, before: TrainingStats, after: TrainingStats) -> tuple[bool, float]:
        """Episodes from after the weights were frozen count too, or weights that had just collapsed would rank high."""
        if (episodes := before.episodes + after.episodes) and not self.job.continuing:
            # One glitch must not make a candidate the best or the worst of the run.
            outliers = [stats.outlier for stats in (before, after) if stats.outlier]
            return True, (before.return_sum + after.return_sum - sum(outliers)) / episodes
        return False, (before.reward + after.reward) / max(1, before.steps + after.steps)

    def _next(self) -> Pausable[Candidate | None]:
        while not self._arrivals:
            yield
        return self._take()

    def _run(self) -> Pausable[None]:
        budget = self.scorer.budget
        while True:
            candidate = yield from self._next()
            if budget.steps < self._not_before:
                continue
            if self.job.evaluation.every_steps:
                self._episodes = episode_count(self.job)
            elif (self._pending or self._best_recent) and (episodes := self._affordable_episodes()):
                self._episodes = episodes
                if self._pending:
                    candidate = self._pending.pop()
                else:
                    candidate, self._best_recent = self._best_recent, None
            if not candidate:
                continue
            self._pending.append(candidate)
            self._evaluated_at = budget.steps
            try:
                yield from self._compare_with_best(candidate)
                self._failures = 0
            except (RunFailed, JobError) as error:
                self._warn(f"evaluation at {candidate.steps:,} steps was dropped: {error}")
                # Each failure may have cost a step_timeout, so after the first one evaluations become rarer.
                self._not_before = budget.steps * 2 * self._failures
                self._failures += 1
                if candidate.training_score[1] == -math.inf and not self.job.evaluation.every_steps:
                    continue  # A candidate from before a resume stays pending, since nothing else holds it.
            except OutOfTime:
                self._warn(f"evaluation at {candidate.steps:,} steps was dropped: stop.seconds has passed")
            self._pending.remove(candidate)

    def _affordable_episodes(self) -> int | None:
        """A whole round if the budget covers it. A slow simulator gets a smaller one each time the steps double."""
        budget, limit = self.scorer.budget, self.scorer.selection_step_limit
        sizes = round_sizes(episode_count(self.job), max(FEWEST_EPISODES, self._episodes))
        sizes = sizes if budget.steps >= 2 * self._evaluated_at else sizes[:1]
        return next((size for size in sizes if budget.covers(size, limit)), None)

    def follow_training(self) -> None:
        """Once a curriculum has changed the environment, the best policy must be scored again."""
        if self.scorer.follow_training() and self.best:
            self.best = self.best.outdated()

    def _compare_with_best(self, candidate: Candidate) -> Pausable[None]:
        self.follow_training()
        score_to_beat = None
        if self.best:
            result = yield from self._evaluate(self.best.policy, FIRST_ROUND)
            score_to_beat = result.score
            if not self.best.current:
                self.best = best_of(self.best.policy, result, [NOT_FINAL])
        scores: dict[CandidatePolicy, float] = {}
        for policy in self.scorer.policies(candidate):
            result = yield from self._evaluate(policy, FIRST_ROUND)
            scores[policy] = result.score
            if self.scorer.is_perfect(result):
                break
        policy = max(scores, key=lambda policy: scores[policy])
        self.scores.append({"evaluation_score": scores[policy], "evaluation_steps": candidate.steps})
        if score_to_beat is not None and scores[policy] <= score_to_beat:
            return
        result = yield from self._evaluate(policy, SECOND_ROUND)
        if self.best and result.score < (yield from self._evaluate(self.best.policy, SECOND_ROUND)).score:
            return
        self.best = best_of(policy, result, [NOT_FINAL])

    def _evaluate(self, policy: CandidatePolicy, round_: Round) -> Pausable[EvalResult]:
        scorer, budget, episodes = self.scorer, self.scorer.budget, self._episodes
        capped = not self.job.evaluation.every_steps
        while not (result := scorer.cached(policy, round_, episodes)):
            while capped and not budget.covers(episodes, scorer.selection_step_limit):
                yield from self._next()
            while not self._may_start_round:
                yield
            limit = budget.left if capped else Cost()
            self.playing = True
            try:
                result = yield from scorer.play(policy, round_, episodes, deadline=self.deadline, limit=limit)
            finally:
                self.playing = False
            budget.spend(result.cost)
            budget.calibrate(result, episodes)
            if result.played == episodes:
                scorer.cache(policy, round_, episodes, result)
            elif not capped:
                raise OutOfTime
        return result


def _better_in_training(older: Candidate | None, newer: Candidate) -> Candidate:
    return newer if not older or newer.training_score >= older.training_score else older
