"""The final evaluation: it selects the best policy among the candidates, and scores it on fresh episodes."""

import math
from collections.abc import Callable
from statistics import fmean, median
from typing import Any

from rl_cluster.clock import awake_time
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.evaluation.budget import round_sizes
from rl_cluster.evaluation.candidates import Best, Candidate, CandidatePolicy, best_of
from rl_cluster.evaluation.results import EvalResult, OutOfTime, episode_count, step_limit
from rl_cluster.evaluation.scoring import FIRST_ROUND, REPORT, SECOND_ROUND, THIRD_ROUND, Pausable, Round, Scorer
from rl_cluster.evaluation.targets import Confirmation, margins
from rl_cluster.training.messages import OUTLIER_RATIO

# `evaluation.seconds: auto` is so long, and this share of the training time more.
AUTO_SECONDS, AUTO_SHARE = 60.0, 0.1
SELECTION_SHARE = 0.5  # Of the final evaluation's time.
# Selection plays about this share of the episodes that a worker has played, in rounds of at least so many.
EPISODE_SHARE, FEWEST_EPISODES = 0.3, 5
FEWEST_ENDLESS_EPISODES = 2  # If no training episode has ended, each episode here may run to the step limit.
FINALISTS = 3
RECURRING, MOST_EPISODES = 3, 1600  # After so many rare returns in training, rounds may grow to this size.
STANDARD_ERRORS = 3  # A finalist that is so far behind plays no further.


class FinalEvaluation:
    def __init__(self, scorer: Scorer, generation: int, deadline: float, warn: Callable[[str], None]) -> None:
        """Nothing is played past `deadline`. Otherwise the time only sizes the rounds, and episodes are finished."""
        self.scorer, self.job, self._deadline, self._warn = scorer, scorer.job, deadline, warn
        self._rounds: list[Round] = [FIRST_ROUND, SECOND_ROUND, (THIRD_ROUND, generation)]
        self._report_round = (REPORT, generation)
        given = self.job.evaluation.seconds
        seconds = AUTO_SECONDS + AUTO_SHARE * scorer.budget.seconds if given == "auto" else given
        self._seconds = min(seconds, deadline - awake_time())
        self._began = awake_time()
        self._target: Confirmation | None = None
        self._wanted = episode_count(self.job)
        self._simulator_works = self._hurried = self._shrunk = False
        self.met_deadline = False  # Whether the deadline prevented a first round or the reported score.
        self.unplayed: set[Candidate] = set()
        self._failed: set[CandidatePolicy] = set()
        self.last_policy: CandidatePolicy | None = None  # The last weights, in their better way of acting.
        self.last_score: float | None = None

    def run(
        self, last: Candidate, best: CandidatePolicy | None, others: list[CandidatePolicy], met: Confirmation | None
    ) -> Pausable[Best]:
        """Raises OutOfTime or RunFailed if it could not compare the last weights with the `best` so far."""
        self._target = met if met and not (self.scorer.plan.test or self.job.evaluation.options) else None
        policies = list(dict.fromkeys([*self.scorer.policies(last), *([best] if best else []), *others]))
        self._policies, self._required = policies, [policies[0], *([best] if best else [])]
        self._episodes = self._selection_episodes()
        winner, rounds = (policies[0], []) if len(policies) == 1 else (yield from self._select())
        if rare := rounds and self._rare_return():
            winner, rounds = yield from self._select_despite_outliers(rare)
        caveats = ["there was time for only a short comparison with other policies"] * self._hurried
        if rounds and self.job.evaluation.options:
            caveats.append("its scenarios also chose this policy, so test it on others")
        scores = {policy: result.score for policy, result in self._first_results().items() if policy.candidate is last}
        self.last_policy = max(scores, key=lambda policy: scores[policy], default=policies[0])
        self.last_score = scores.get(self.last_policy)
        try:
            result = yield from self.report(winner)
        except (OutOfTime, RunFailed) as error:
            if not rounds:
                raise
            self.met_deadline |= isinstance(error, OutOfTime)
            caveats.append("it rests on episodes that helped to choose this policy, as no fresh ones could be played")
            return best_of(winner, self._results(winner, rounds)[-1], caveats)
        if rare and sum(abs(episode.total) >= rare for episode in result.episodes) < RECURRING:
            caveats.append(f"training met rare returns as large as {rare:.3g}, which its episodes may miss")
        if self.scorer.warms_up:
            caveats.append("the simulator gives outliers while it warms up, and evaluation plays new copies of it")
        if winner.candidate is last:
            self.last_policy, self.last_score = winner, result.score
        if result.played < (wanted := episode_count(self.job)):
            reason = "the simulator failed" if self._shrunk else "more would have taken too long"
            caveats.append(f"it rests on {result.played} of the {wanted} episodes that were asked for, as {reason}")
        return best_of(winner, result, caveats)

    def _first_results(self) -> dict[CandidatePolicy, EvalResult]:
        return {policy: result for policy in self._policies if (result := self._cached(policy, FIRST_ROUND))}

    def _rare_return(self) -> float | None:
        """The largest return that dwarfs the usual ones, if such returns have come too often to be glitches."""
        if self.job.evaluation.options or self.job.continuing:
            return None
        results = self._first_results().values()
        usual = max(median(abs(episode.total) for episode in result.episodes) for result in results)
        rare = [size for size in self.scorer.outliers if size > OUTLIER_RATIO * usual]
        return max(rare) if len(rare) >= RECURRING else None

    def _select_despite_outliers(self, rare: float) -> Pausable[tuple[CandidatePolicy, list[Round]]]:
        """Rounds of the usual size would reward the policy that happened to miss a penalty, or to win a prize."""
        self._episodes = max(self._episodes, self._selection_episodes(MOST_EPISODES))
        self._wanted = max(self._wanted, self._episodes)
        winner, rounds = yield from self._select(stop_at_perfect=False)
        last = self._policies[0]
        for round_ in rounds:
            if not (yield from self._evaluate(last, round_)):
                return winner, rounds
        # The last weights have learned from all such returns, so a lead that a few of them would undo is not enough.
        lead = self._mean_score(winner, rounds) - self._mean_score(last, rounds)
        return winner if lead > RECURRING * rare / (self._episodes * len(rounds)) else last, rounds

    def _mean_score(self, policy: CandidatePolicy, rounds: list[Round]) -> float:
        return fmean(result.score for result in self._results(policy, rounds))

    def _selection_episodes(self, most: int | None = None) -> int:
        """The size of a round follows counts, so that a run repeats. Only a slow simulator's follows the clock."""
        scorer, budget = self.scorer, self.scorer.budget
        likely_rounds = len(self._policies) + FINALISTS + 2
        sizes = round_sizes(most or episode_count(self.job), 1)
        # Rounds stay whole for a vector environment, where they cost no more, and for scenarios, which all differ.
        if most or (scorer.plan.for_evaluation().task.backend != "native" and not self.job.evaluation.options):
            fewest = FEWEST_EPISODES if budget.episodes else FEWEST_ENDLESS_EPISODES
            share = max(fewest, EPISODE_SHARE * budget.episodes_per_process / likely_rounds)
            sizes = [size for size in sizes if size <= share]
        seconds = SELECTION_SHARE * self._seconds / likely_rounds
        limit = scorer.selection_step_limit
        return next((size for size in sizes if budget.likely_cost(size, limit).seconds <= seconds), 1)

    def _cached(self, policy: CandidatePolicy, round_: Round) -> EvalResult | None:
        return self.scorer.cached(policy, round_, self._episodes)

    def _select(self, stop_at_perfect: bool = True) -> Pausable[tuple[CandidatePolicy, list[Round]]]:
        """The winner, and the rounds that it won by."""
        for policy in self._required:
            yield from self._evaluate(policy, FIRST_ROUND, needed=True)
        for policy in self._policies:
            for round_ in self._rounds:
                result = yield from self._evaluate(policy, round_)
                perfect = result and self.scorer.is_perfect(result) and self._meets_target(policy, [round_])
                if not (stop_at_perfect and perfect):
                    break
            else:
                return policy, self._rounds
        finalists, rounds = list(self._first_results()), [FIRST_ROUND]
        self.unplayed = {policy.candidate for policy in self._policies if policy not in finalists}
        for round_ in self._rounds[1:]:
            ranked = self._ranked(finalists, rounds)[:FINALISTS]
            # The leader of the first round may have been lucky, so the runner-up always gets a second.
            sure = ranked[: 2 if round_ == SECOND_ROUND else 1]
            finalists = [each for each in ranked if each in sure or not self._far_behind(each, ranked[0], rounds)]
            for policy in finalists if len(finalists) > 1 else ():
                yield from self._evaluate(policy, round_)
            finalists = [policy for policy in finalists if policy not in self._failed] or finalists
            if not all(self._cached(policy, round_) for policy in finalists):
                break
            rounds = [*rounds, round_]
        return self._ranked(finalists, rounds)[0], rounds

    def _results(self, policy: CandidatePolicy, rounds: list[Round]) -> list[EvalResult]:
        return [policy.candidate.results[self.scorer.key(policy, round_, self._episodes)] for round_ in rounds]

    def _meets_target(self, policy: CandidatePolicy, rounds: list[Round]) -> bool:
        """A run that stopped on a number in `info` should not hand over a policy that only has a higher return."""
        target = self._target
        if not target or target.key == "return" or policy == target.policy:
            return True
        episodes = [episode for result in self._results(policy, rounds) for episode in result.episodes]
        return fmean(margins(episodes, target.key, target.target)) >= 0

    def _ranked(self, finalists: list[CandidatePolicy], rounds: list[Round]) -> list[CandidatePolicy]:
        def standing(policy: CandidatePolicy) -> tuple[Any, ...]:
            score = self._mean_score(policy, rounds)
            return self._meets_target(policy, rounds), score, policy.greedy, policy.candidate.steps

        return sorted(finalists, key=standing, reverse=True)

    def _far_behind(self, policy: CandidatePolicy, leader: CandidatePolicy, rounds: list[Round]) -> bool:
        behind, ahead = (self._results(each, rounds) for each in (policy, leader))
        gap = self._mean_score(leader, rounds) - self._mean_score(policy, rounds)
        error = math.hypot(*(result.standard_error for result in behind + ahead)) / len(rounds)
        return gap > STANDARD_ERRORS * error

    def _evaluate(self, policy: CandidatePolicy, round_: Round, needed: bool = False) -> Pausable[EvalResult | None]:
        if (result := self._cached(policy, round_)) or policy in self._failed:
            return result
        likely = self.scorer.budget.likely_cost(self._episodes, self.scorer.selection_step_limit).seconds
        try:
            # Every policy plays the first round, however slow it is, as the one left out might be the only good one.
            if round_ != FIRST_ROUND and awake_time() + likely > self._began + SELECTION_SHARE * self._seconds:
                raise OutOfTime
            result = yield from self._play(policy, round_, self._episodes)
        except OutOfTime:
            self._hurried, self.met_deadline = True, self.met_deadline or round_ == FIRST_ROUND
            if needed:
                raise
            return None
        except RunFailed:
            if not self._simulator_works:  # The fault is the simulator's, and not this policy's.
                raise
            self._failed.add(policy)
            return None
        self.scorer.cache(policy, round_, self._episodes, result)
        return result

    def _play(self, policy: CandidatePolicy, round_: Round, episodes: int, **changes: Any) -> Pausable[EvalResult]:
        """A simulator that fails now and then gets three tries, each with fewer episodes and other seeds."""
        # A list of scenarios is retried whole, since a score without the one that fails would mislead.
        sizes = [episodes] * 3 if self.job.evaluation.options else [episodes, math.ceil(episodes / 4), 1]
        for attempt, size in enumerate(sizes):
            seeds = (*round_, attempt) if attempt else round_
            try:
                result = yield from self.scorer.play(policy, seeds, size, deadline=self._deadline, **changes)
            except (RunFailed, JobError) as error:
                self._warn(f"the final evaluation lost {size} episode{'s' * (size > 1)}: {error}")
                continue
            if not result.played:
                raise OutOfTime
            self._simulator_works, self._shrunk = True, size < episodes
            self.scorer.budget.calibrate(result, result.played)
            yield  # A trial of a sweep can be stopped here.
            return result
        raise RunFailed("the simulator failed three times in a row")

    def report(self, policy: CandidatePolicy) -> Pausable[EvalResult]:
        """Scores a policy on episodes that took no part in selection, so that a winner's luck is not in its score."""
        episodes, limit = self._wanted, step_limit(self.job)
        if self.job.evaluation.options:  # Some of the scenarios would not stand for all.
            return (yield from self._play(policy, self._report_round, episodes, step_limit=limit))
        seconds = max(self._began + self._seconds - awake_time(), (1 - SELECTION_SHARE) * self._seconds)
        seconds = min(seconds, 0.8 * (self._deadline - awake_time()))
        each = self.scorer.budget.likely_cost(episodes, limit).seconds / episodes
        if (seen := self._cached(policy, FIRST_ROUND)) and seen.step_limit < limit and seen.cut_short:
            # This policy's episodes may never end, and a short run should not spend most of its time on finding out.
            each = seen.cost.seconds / seen.played * limit / seen.mean_length
            limit = limit if each < seconds else seen.step_limit
            seconds = min(seconds, 1 + AUTO_SHARE * self.scorer.budget.seconds)
        episodes = max(1, min(episodes, int(seconds / each)))
        return (yield from self._play(policy, self._report_round, episodes, step_limit=limit, soft_seconds=seconds))
