"""The final evaluation: it chooses among the last weights and their rivals, and then scores the winner afresh."""

import math
from collections.abc import Callable
from statistics import fmean, median
from typing import Any

from rl_cluster.clock import awake_time
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.evaluation.periodic import halvings
from rl_cluster.evaluation.readings import OutOfTime, Reading, episode_count, step_limit
from rl_cluster.evaluation.referee import (
    CHECK,
    DECIDER,
    REPORT,
    SCREEN,
    Best,
    Contender,
    Entry,
    Referee,
    Round,
    Steps,
    best_of,
)
from rl_cluster.evaluation.targets import Confirmation, margins
from rl_cluster.training.messages import OUTLIER_RATIO

# `evaluation.seconds: auto` is so long, and this share of the training time more.
AUTO_SECONDS, AUTO_SHARE = 60.0, 0.1
CHOOSING_SHARE = 0.5  # Of the final evaluation's time.
# Choosing plays about this share of the episodes that a worker has played, in rounds of at least so many.
EPISODE_SHARE, FEWEST_EPISODES = 0.3, 5
FEWEST_ENDLESS_EPISODES = 2  # Where training has ended none, each may run to the step limit.
FINALISTS = 3
RECURRING, MOST_EPISODES = 3, 1600  # After so many rare returns in training, rounds may grow to this size.
STANDARD_ERRORS = 3  # A finalist that is so far behind plays no further.


class FinalEvaluation:
    def __init__(self, referee: Referee, generation: int, deadline: float, tell: Callable[[str], None]) -> None:
        """Nothing is played past `deadline`. Otherwise the time only sizes the rounds, and episodes are finished."""
        self.referee, self.job, self._deadline, self._tell = referee, referee.job, deadline, tell
        self._rounds: list[Round] = [SCREEN, CHECK, (DECIDER, generation)]
        self._report_round = (REPORT, generation)
        given = self.job.evaluation.seconds
        seconds = AUTO_SECONDS + AUTO_SHARE * referee.allowance.seconds if given == "auto" else given
        self._seconds = min(seconds, deadline - awake_time())
        self._began = awake_time()
        self._target: Confirmation | None = None
        self._wanted = episode_count(self.job)
        self._worked = self._hurried = self._shrunk = False
        self.met_deadline = False  # Whether the deadline kept it from something that it could not do without.
        self.unplayed: set[Contender] = set()
        self._failed: set[Entry] = set()
        self.last_entry: Entry | None = None  # The last weights, in their better way of acting.
        self.last_score: float | None = None

    def run(self, last: Contender, holder: Entry | None, rivals: list[Entry], met: Confirmation | None) -> Steps[Best]:
        """Raises OutOfTime or RunFailed if it could not compare the last weights with the best so far."""
        self._target = met if met and not (self.referee.plan.test or self.job.evaluation.options) else None
        entries = list(dict.fromkeys([*self.referee.entries(last), *([holder] if holder else []), *rivals]))
        self._episodes = self._choosing_episodes(len(entries) + FINALISTS + 2)
        winner, rounds = (entries[0], []) if len(entries) == 1 else (yield from self._choose(entries, holder))
        if rare := rounds and self._rare_return(entries):
            winner, rounds = yield from self._choose_despite(rare, entries, holder)
        caveats = ["there was time for only a short comparison with other policies"] * self._hurried
        caveats += [f"training met rare returns as large as {rare:.3g}, which its episodes may miss"] if rare else []
        screened = {entry: reading for entry in entries if (reading := self._known(entry, SCREEN))}
        own = [entry for entry in screened if entry.contender is last] or entries[:1]
        self.last_entry = max(own, key=lambda entry: screened[entry].score if screened else 0)
        self.last_score = screened[self.last_entry].score if screened else None
        try:
            reading = yield from self.report(winner)
        except (OutOfTime, RunFailed) as error:
            if not rounds:
                raise
            self.met_deadline |= isinstance(error, OutOfTime)
            caveats.append("it rests on episodes that helped to choose this policy, as no fresh ones could be played")
            return best_of(winner, self._readings(winner, rounds)[-1], caveats)
        if winner.contender is last:
            self.last_entry, self.last_score = winner, reading.score
        if reading.played < (wanted := episode_count(self.job)):
            reason = "the simulator failed" if self._shrunk else "more would have taken too long"
            caveats.append(f"it rests on {reading.played} of the {wanted} episodes that were asked for, as {reason}")
        return best_of(winner, reading, caveats)

    def _rare_return(self, entries: list[Entry]) -> float | None:
        """The largest return that dwarfs the usual ones, if such returns have come too often to be glitches."""
        readings = [reading for entry in entries if (reading := self._known(entry, SCREEN))]
        usual = max(median(abs(episode.total) for episode in reading.episodes) for reading in readings)
        rare = [size for size in self.referee.outliers if size > OUTLIER_RATIO * usual]
        return (
            max(rare) if len(rare) >= RECURRING and not (self.job.evaluation.options or self.job.continuing) else None
        )

    def _choose_despite(
        self, rare: float, entries: list[Entry], holder: Entry | None
    ) -> Steps[tuple[Entry, list[Round]]]:
        """Rounds of the usual size would reward the policy that happened to miss a penalty, or to win a prize."""
        self._episodes = max(self._episodes, self._choosing_episodes(len(entries) + FINALISTS + 2, MOST_EPISODES))
        self._wanted = max(self._wanted, self._episodes)
        winner, rounds = yield from self._choose(entries, holder, shortcut=False)
        last = entries[0]
        for round_ in rounds:
            if not (yield from self._read(last, round_)):
                return winner, rounds
        # The last weights have learned from all such returns, so a lead that a few of them would undo is not enough.
        lead = self._mean_score(winner, rounds) - self._mean_score(last, rounds)
        return winner if lead > RECURRING * rare / (self._episodes * len(rounds)) else last, rounds

    def _mean_score(self, entry: Entry, rounds: list[Round]) -> float:
        return fmean(reading.score for reading in self._readings(entry, rounds))

    def _choosing_episodes(self, readings: int, most: int | None = None) -> int:
        """It follows counts, so that a run repeats. The clock has a say only where a simulator is too slow for that."""
        referee, allowance = self.referee, self.referee.allowance
        sizes = halvings(most or episode_count(self.job), 1)
        # A vector environment plays a whole round as quickly as one episode, and scenarios are not alike.
        if most or (referee.plan.for_evaluation().task.backend != "native" and not self.job.evaluation.options):
            fewest = FEWEST_EPISODES if allowance.episodes else FEWEST_ENDLESS_EPISODES
            share = max(fewest, EPISODE_SHARE * allowance.episodes_per_process / readings)
            sizes = [size for size in sizes if size <= share]
        seconds = CHOOSING_SHARE * self._seconds / readings
        limit = referee.choosing_step_limit
        return next((size for size in sizes if allowance.likely_cost(size, limit).seconds <= seconds), 1)

    def _known(self, entry: Entry, round_: Round) -> Reading | None:
        return self.referee.known(entry, round_, self._episodes)

    def _choose(
        self, entries: list[Entry], holder: Entry | None, shortcut: bool = True
    ) -> Steps[tuple[Entry, list[Round]]]:
        """The winner, and the rounds that it won by."""
        for entry in (entries[0], holder):
            if entry:
                yield from self._read(entry, SCREEN, needed=True)
        for entry in entries:
            for round_ in self._rounds:
                reading = yield from self._read(entry, round_)
                if not (
                    shortcut and reading and self.referee.is_perfect(reading) and self._meets_target(entry, [round_])
                ):
                    break
            else:
                return entry, self._rounds
        self.unplayed = {entry.contender for entry in entries if not self._known(entry, SCREEN)}
        field, rounds = [entry for entry in entries if self._known(entry, SCREEN)], [SCREEN]
        for round_ in self._rounds[1:]:
            field = self._ranked(field, rounds)[:FINALISTS]
            # The leader of the first round may have been lucky, so the runner-up always gets a second.
            sure = 2 if round_ == CHECK else 1
            field = field[:sure] + [entry for entry in field[sure:] if not self._far_behind(entry, field[0], rounds)]
            for entry in field if len(field) > 1 else ():
                yield from self._read(entry, round_)
            field = [entry for entry in field if entry not in self._failed] or field
            if not all(self._known(entry, round_) for entry in field):
                break
            rounds = [*rounds, round_]
        return self._ranked(field, rounds)[0], rounds

    def _readings(self, entry: Entry, rounds: list[Round]) -> list[Reading]:
        return [entry.contender.readings[self.referee.key(entry, round_, self._episodes)] for round_ in rounds]

    def _meets_target(self, entry: Entry, rounds: list[Round]) -> bool:
        """A run that stopped on a number in `info` should not hand over a policy that only has a higher return."""
        target = self._target
        if not target or target.key == "return" or entry == target.entry:
            return True
        episodes = [episode for reading in self._readings(entry, rounds) for episode in reading.episodes]
        return fmean(margins(episodes, target.key, target.target)) >= 0

    def _ranked(self, field: list[Entry], rounds: list[Round]) -> list[Entry]:
        def standing(entry: Entry) -> tuple[Any, ...]:
            score = self._mean_score(entry, rounds)
            return self._meets_target(entry, rounds), score, entry.greedy, entry.contender.steps

        return sorted(field, key=standing, reverse=True)

    def _far_behind(self, entry: Entry, leader: Entry, rounds: list[Round]) -> bool:
        behind, ahead = (self._readings(each, rounds) for each in (entry, leader))
        gap = self._mean_score(leader, rounds) - self._mean_score(entry, rounds)
        error = math.hypot(*(reading.standard_error for reading in behind + ahead)) / len(rounds)
        return gap > STANDARD_ERRORS * error

    def _read(self, entry: Entry, round_: Round, needed: bool = False) -> Steps[Reading | None]:
        if (reading := self._known(entry, round_)) or entry in self._failed:
            return reading
        likely = self.referee.allowance.likely_cost(self._episodes, self.referee.choosing_step_limit).seconds
        try:
            # Every policy plays the first round, however slow it is, as the one left out might be the only good one.
            if round_ != SCREEN and awake_time() + likely > self._began + CHOOSING_SHARE * self._seconds:
                raise OutOfTime
            reading = yield from self._play(entry, round_, self._episodes)
        except OutOfTime:
            self._hurried, self.met_deadline = True, self.met_deadline or round_ == SCREEN
            if needed:
                raise
            return None
        except RunFailed:
            if not self._worked:  # The fault is the simulator's, and not this policy's.
                raise
            self._failed.add(entry)
            return None
        self.referee.remember(entry, round_, self._episodes, reading)
        return reading

    def _play(self, entry: Entry, round_: Round, episodes: int, **changes: Any) -> Steps[Reading]:
        """A simulator that fails now and then gets three tries, each with fewer episodes and other seeds."""
        # Leaving out the scenario that fails would give the score of another list.
        sizes = [episodes] * 3 if self.job.evaluation.options else [episodes, math.ceil(episodes / 4), 1]
        for attempt, size in enumerate(sizes):
            seeds = (*round_, attempt) if attempt else round_
            request = self.referee.request(entry, seeds, size, deadline=self._deadline, **changes)
            try:
                reading = yield from self.referee.evaluation.play(request)
            except (RunFailed, JobError) as error:
                self._tell(f"the final evaluation lost {size} episode{'s' * (size > 1)}: {error}")
                continue
            if not reading.played:
                raise OutOfTime
            self._worked, self._shrunk = True, size < episodes
            self.referee.allowance.learn(reading, reading.played)
            yield  # A trial of a sweep can be stopped here.
            return reading
        raise RunFailed("the simulator failed three times in a row")

    def report(self, entry: Entry) -> Steps[Reading]:
        """On episodes that chose nothing, so that the winner's luck is not in its score."""
        episodes, limit = self._wanted, step_limit(self.job)
        if self.job.evaluation.options:  # Some of the scenarios would not stand for all.
            return (yield from self._play(entry, self._report_round, episodes, step_limit=limit))
        seconds = max(self._began + self._seconds - awake_time(), (1 - CHOOSING_SHARE) * self._seconds)
        seconds = min(seconds, 0.8 * (self._deadline - awake_time()))
        each = self.referee.allowance.likely_cost(episodes, limit).seconds / episodes
        if (seen := self._known(entry, SCREEN)) and seen.step_limit < limit and seen.cut_short:
            # Its episodes may never end, and a short run should not spend most of its time on finding that out.
            each = seen.cost.seconds / seen.played * limit / seen.mean_length
            limit = limit if each < seconds else seen.step_limit
            seconds = min(seconds, 1 + AUTO_SHARE * self.referee.allowance.seconds)
        episodes = max(1, min(episodes, int(seconds / each)))
        return (yield from self._play(entry, self._report_round, episodes, step_limit=limit, soft_seconds=seconds))
