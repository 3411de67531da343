"""When the server freezes its weights for the driver to evaluate or to keep.

The moments follow the step count and never the clock, so a run that repeats has the same candidates.
"""

import math

import numpy as np

from rl_cluster.maths.moments import Statistics
from rl_cluster.training.messages import FrozenWeights, NewCandidate, Snapshot, UnconfirmedTarget
from rl_cluster.training.progress import Progress

GROWTH, FEWEST_STEPS, FEWEST_EPISODES = 1.02, 500, 4
# A target that failed its confirmation is tried again after this share of the steps so far, which doubles each time.
FIRST_RETRY_GAP, LONGEST_RETRY_GAP = 0.02, 0.25


class Snapshotter:
    def __init__(self, progress: Progress) -> None:
        self.job, self.progress = progress.job, progress
        self.awaits_confirmation = False
        self._frozen = FrozenWeights()
        self._frozen_at = self._reviewed_at = self._confirm_after = progress.steps
        self._retry_gap = FIRST_RETRY_GAP

    def _passed_multiple(self, period: int | None) -> int | None:
        """The highest multiple of `period` that the steps have passed since the last review."""
        if period and self.progress.steps // period > self._reviewed_at // period:
            return self.progress.steps // period * period
        return None

    def review(self, weights: np.ndarray, statistics: Statistics, ended: bool) -> bool:
        """Returns whether `evaluation.every_steps` asks for an evaluation now."""
        job, progress, steps = self.job, self.progress, self.progress.steps
        snapshot = Snapshot(weights, statistics, {}, {"steps": steps})
        if multiple := self._passed_multiple(job.keep_every_steps):
            self._frozen.kept[multiple] = snapshot
        asked = job.evaluates and not ended and self._passed_multiple(job.evaluation.every_steps) is not None
        self._reviewed_at = steps
        if job.evaluates:
            if asked or ended or self._candidate_is_due():
                self._frozen_at = steps
                self._frozen.candidates.append(NewCandidate(snapshot, progress.take_training_stats(), asked, ended))
            may_confirm = not self.awaits_confirmation and (ended or steps >= self._confirm_after)
            if may_confirm and (targets := progress.targets_met()):
                self._frozen.unconfirmed, self.awaits_confirmation = UnconfirmedTarget(snapshot, targets), True
        return asked

    def _candidate_is_due(self) -> bool:
        progress = self.progress
        if progress.steps < max(self._frozen_at + FEWEST_STEPS, GROWTH * self._frozen_at):
            return False
        # Candidates are ranked by training's returns, so the next one waits until a few episodes have ended.
        return self.job.continuing or not progress.recent or progress.training_stats.episodes >= FEWEST_EPISODES

    def reject_target(self) -> None:
        self.awaits_confirmation = False
        self._confirm_after = math.ceil(self.progress.steps * (1 + self._retry_gap))
        self._retry_gap = min(2 * self._retry_gap, LONGEST_RETRY_GAP)

    @property
    def has_news(self) -> bool:
        return bool(self._frozen.candidates or self._frozen.kept or self._frozen.unconfirmed)

    @property
    def has_target(self) -> bool:
        return self._frozen.unconfirmed is not None

    def take(self) -> FrozenWeights:
        frozen, self._frozen = self._frozen, FrozenWeights()
        return frozen
