"""Evaluation while a run trains: the most promising candidate since the last one challenges the best so far."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

from rl_cluster.errors import JobError, RunFailed
from rl_cluster.evaluation.readings import OutOfTime, Reading, episode_count
from rl_cluster.evaluation.referee import CHECK, SCREEN, Best, Contender, Entry, Referee, Round, Steps, best_of
from rl_cluster.training.messages import Candidate, Stretch

# An evaluator that falls behind evaluation.every_steps skips to the newest few.
MOST_BEHIND = 8
FEWEST_EPISODES = 2
READING_MARGIN = 1.25  # A reading begins when the allowance covers so many times its likely cost.
NOT_FINAL = "it rests on episodes that helped to choose this policy, as the final evaluation has not been done"


def halvings(episodes: int, fewest: int) -> list[int]:
    """The sizes of a round, largest first. There are few, so that contenders often have the same one."""
    sizes = [episodes]
    while sizes[-1] // 2 >= fewest:
        sizes.append(sizes[-1] // 2)
    return sizes


class PeriodicEvaluation:
    def __init__(self, referee: Referee, best: Best | None, unjudged: list[Contender], tell: Callable[[str], None]):
        self.referee, self.job, self.best, self._tell = referee, referee.job, best, tell
        self.unjudged = unjudged  # From before a resume, or in the middle of a challenge.
        # The weights around which training went best. A short evaluation may have misjudged them, or never come.
        self.peak: Contender | None = None
        self.scores: deque[dict[str, Any]] = deque(maxlen=MOST_BEHIND)  # For metrics.jsonl.
        self.deadline = math.inf
        self.evaluating: int | None = None  # The steps of the weights that the evaluator is playing.
        self.may_play: Callable[[], bool] = lambda: True
        self._arrivals: deque[tuple[Candidate, float]] = deque()
        self._previous: tuple[Contender, Stretch] | None = None
        self._nominee: Contender | None = None
        self._episodes = self._evaluated_at = self._not_before = self._failures = 0

    def receive(self, candidates: list[Candidate], seconds: float) -> None:
        self._arrivals.extend((candidate, seconds) for candidate in candidates)
        while sum(candidate.asked_for for candidate, _ in self._arrivals) > MOST_BEHIND:
            self._take()

    def take_the_rest(self) -> None:
        while self._arrivals:
            self._take()

    def _take(self) -> Contender | None:
        """Candidates are taken in order and one at a time, so no decision depends on how many had arrived."""
        candidate, seconds = self._arrivals.popleft()
        self.referee.see(candidate.stretch, seconds)
        if self._previous:
            rated, before = self._previous
            rated.promise = self._promise(before, candidate.stretch)
            self._nominee = rated if not self._nominee or rated.promise >= self._nominee.promise else self._nominee
            self.peak = rated if not self.peak or rated.promise >= self.peak.promise else self.peak
        contender = Contender(candidate.snapshot)
        self._previous = None if candidate.last else (contender, candidate.stretch)
        return contender if candidate.asked_for else None

    def _promise(self, before: Stretch, after: Stretch) -> tuple[bool, float]:
        """Episodes that end after the weights were frozen count too, or weights that had just collapsed would shine."""
        if (episodes := before.episodes + after.episodes) and not self.job.continuing:
            # One glitch must not make its stretch the best or the worst of the run.
            outliers = [stretch.outlier for stretch in (before, after) if stretch.outlier]
            return True, (before.return_sum + after.return_sum - sum(outliers)) / episodes
        return False, (before.reward + after.reward) / max(1, before.steps + after.steps)

    def _next(self) -> Steps[Contender | None]:
        while not self._arrivals:
            yield
        return self._take()

    def run(self) -> Steps[None]:
        allowance = self.referee.allowance
        while True:
            challenger = yield from self._next()
            if allowance.steps < self._not_before:
                continue
            if self.job.evaluation.every_steps:
                self._episodes = episode_count(self.job)
            elif (self.unjudged or self._nominee) and (episodes := self._affordable_episodes()):
                self._episodes = episodes
                if self.unjudged:
                    challenger = self.unjudged.pop()
                else:
                    challenger, self._nominee = self._nominee, None
            if not challenger:
                continue
            self.unjudged.append(challenger)
            self._evaluated_at = allowance.steps
            try:
                yield from self._challenge(challenger)
                self._failures = 0
            except (RunFailed, JobError) as error:
                self._tell(f"evaluation at {challenger.steps:,} steps was dropped: {error}")
                # Each failure may have cost a step_timeout, so after the first they become rarer.
                self._not_before = allowance.steps * 2 * self._failures
                self._failures += 1
                if challenger.promise[1] == -math.inf and not self.job.evaluation.every_steps:
                    continue  # It came from before a resume, and nothing else remembers it.
            except OutOfTime:
                self._tell(f"evaluation at {challenger.steps:,} steps was dropped: stop.seconds has passed")
            self.unjudged.remove(challenger)

    def _affordable_episodes(self) -> int | None:
        """A whole round if the allowance covers it. A slow simulator gets a smaller one each time the steps double."""
        allowance, limit = self.referee.allowance, self.referee.choosing_step_limit
        sizes = halvings(episode_count(self.job), max(FEWEST_EPISODES, self._episodes))
        sizes = sizes if allowance.steps >= 2 * self._evaluated_at else sizes[:1]
        return next((size for size in sizes if allowance.covers(READING_MARGIN, size, limit)), None)

    def follow_training(self) -> None:
        """Once a curriculum has changed the environment, the best must earn its score again."""
        if self.referee.follow_training() and self.best:
            self.best = self.best.outdated()

    def _challenge(self, challenger: Contender) -> Steps[None]:
        self.follow_training()
        holder = self.best and self.best.entry
        defence = (yield from self._read(holder, SCREEN)) if holder else None
        if holder and defence and self.best and not self.best.current:
            self.best = best_of(holder, defence, [NOT_FINAL])
        screened: dict[Entry, Reading] = {}
        for entry in self.referee.entries(challenger):
            screened[entry] = yield from self._read(entry, SCREEN)
            if self.referee.is_perfect(screened[entry]):
                break
        entry = max(screened, key=lambda entry: screened[entry].score)
        self.scores.append({"evaluation_score": screened[entry].score, "evaluation_steps": challenger.steps})
        if defence and screened[entry].score <= defence.score:
            return
        check = yield from self._read(entry, CHECK)
        if holder and check.score < (yield from self._read(holder, CHECK)).score:
            return
        self.best = best_of(entry, check, [NOT_FINAL])

    def _read(self, entry: Entry, round_: Round) -> Steps[Reading]:
        referee, allowance, episodes = self.referee, self.referee.allowance, self._episodes
        capped = not self.job.evaluation.every_steps
        while not (reading := referee.known(entry, round_, episodes)):
            while capped and not allowance.covers(READING_MARGIN, episodes, referee.choosing_step_limit):
                yield from self._next()
            while not self.may_play():
                yield
            limit = {"limit": allowance.credit} if capped else {}
            request = referee.request(entry, round_, episodes, deadline=self.deadline, **limit)
            self.evaluating = entry.contender.steps
            try:
                reading = yield from referee.evaluation.play(request)
            finally:
                self.evaluating = None
            allowance.spend(reading.cost)
            allowance.learn(reading, episodes)
            if reading.played == episodes:
                referee.remember(entry, round_, episodes, reading)
            elif not capped:
                raise OutOfTime
        return reading
