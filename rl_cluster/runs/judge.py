"""A run's judge: it has frozen weights evaluated, and keeps the best of them in the run folder."""

import contextlib
import hashlib
import math
import zlib
from pathlib import Path
from typing import Any

from rl_cluster.clock import awake_time
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.evaluation.evaluator import Evaluation
from rl_cluster.evaluation.final import FinalEvaluation
from rl_cluster.evaluation.periodic import PeriodicEvaluation
from rl_cluster.evaluation.readings import OutOfTime
from rl_cluster.evaluation.referee import Best, Contender, Entry, Referee, Steps
from rl_cluster.evaluation.targets import Confirmation, confirm
from rl_cluster.job import Job
from rl_cluster.job_file import plain
from rl_cluster.runs.checkpoints import (
    load_checkpoint,
    remove_checkpoint,
    save_checkpoint,
    serials,
)
from rl_cluster.training.messages import Claim, Snapshot, Status
from rl_cluster.training.plan import Plan

# A run that only a target can end fails once its confirmation has failed so many times in a row.
CONFIRMATION_FAILURE_LIMIT = 3
# Evaluation may pass stop.seconds by this share of it, and so long more.
OVERTIME_SHARE, OVERTIME_SECONDS = 0.1, 10.0
LAST_READING_SECONDS = 1.0  # When training ends, a periodic reading that is under way is given up after so long.


def conditions(job: Job) -> str:
    """Two scores compare only if this is the same for both."""
    settings = plain(job.for_evaluation())
    evaluation = [settings["evaluation"].get(key) for key in ("options", "max_steps", "episodes")]
    parts = [settings[key] for key in ("env", "env_kwargs", "wrappers", "backend")]
    return hashlib.sha256(repr([parts, evaluation]).encode()).hexdigest()[:16]


class Judge:
    """Messages for the user gather in `incidents`."""

    def __init__(self, path: Path, plan: Plan, evaluation: Evaluation, start: Snapshot) -> None:
        self.path, self.plan, self.job = path, plan, plan.job
        self.incidents: list[dict[str, Any]] = []
        self.referee = Referee(plan, evaluation, start.record)
        self.confirmation: Confirmation | None = None
        self.outcome = "due" if self.job.evaluates else "off"  # Of the final evaluation.
        self.last_weights: dict[str, Any] = {}  # Their score, for the last line of metrics.
        self._final_for: str | None = None  # The last weights that the best was compared with.
        self._saved_best = self._inherited_best = self._stored_best()
        self._saved_contenders = dict(self._stored_contenders())
        unjudged = list(self._saved_contenders)
        if start.record.get("steps") and self.job.evaluates and not self._has_considered(start):
            unjudged = _distinct([*unjudged, _contender(start)])
        # A short periodic evaluation may misjudge these, so they enter the final one whatever it says.
        self._inherited = [*unjudged, *([self._saved_best.entry.contender] if self._saved_best else [])]
        if (met := start.record.get("confirmed")) and met.get("steps") in serials(path, "kept"):
            with contextlib.suppress(JobError):
                earner = _contender(load_checkpoint(path, "kept", met["steps"]).snapshot)
                self.confirmation = Confirmation(Entry(earner, met["actions"] == "greedy"), met["key"], met["target"])
        self.periodic = PeriodicEvaluation(self.referee, self._saved_best, unjudged, self._tell)
        self.periodic.may_play = lambda: not self._confirming
        self._periodic_steps = self.periodic.run()
        self._confirming: Steps[None] | None = None
        self._claim_failures = 0
        self._rejected = False

    @property
    def _conditions(self) -> str:
        calls = len(self.referee.tested_calls)
        return conditions(self.job) + self.plan.tested_values + f" after {calls} calls" * bool(calls)

    def follow(self, env_calls: list[str]) -> None:
        """Callbacks may have changed the training environment, and returns from before say little about it now."""
        if len(env_calls) != len(self.referee.training_calls):
            self.referee.training_calls, self.periodic.peak = list(env_calls), None

    def _tell(self, message: str) -> None:
        self.incidents.append({"kind": "evaluation", "message": message})

    def _stored_best(self) -> Best | None:
        """It stays the best until another beats it on the same episodes, however it was chosen."""
        try:
            snapshot = load_checkpoint(self.path, "best").snapshot
        except JobError:  # There is none yet, or it is damaged.
            return None
        record, current = snapshot.record, snapshot.record.get("conditions") == self._conditions
        description = record.get("best") or {
            "score": record["best_score"][1],
            "steps": record["steps"],
            "by": record["best_by"],
        }
        self._final_for = record["final_for"] if current else None
        best = Best(Entry(_contender(snapshot), record.get("actions") != "sampled"), description)
        return best if current else best.outdated()

    def _stored_contenders(self) -> list[tuple[Contender, int]]:
        found = []
        for serial in serials(self.path, "contender"):
            with contextlib.suppress(JobError):
                found.append((_contender(load_checkpoint(self.path, "contender", serial).snapshot), serial))
        return found

    def _fingerprint(self, last: Snapshot) -> str:
        """With the time that was allowed, so that a resume with more of it evaluates again."""
        return f"{last.record['steps']}-{zlib.crc32(last.weights.tobytes()):08x}-{self.job.evaluation.seconds}"

    def _has_considered(self, last: Snapshot) -> bool:
        return self._final_for == self._fingerprint(last)

    @property
    def best(self) -> dict[str, Any] | None:
        return self.periodic.best.description if self.periodic.best and self.job.evaluates else None

    @property
    def is_confirming(self) -> bool:
        return self._confirming is not None

    def see(self, status: Status) -> None:
        for steps, snapshot in status.frozen.kept.items():
            self._keep(steps, snapshot)
        self.periodic.receive(status.frozen.candidates, status.seconds)
        if limit := self.job.stop.seconds:
            self.periodic.deadline = awake_time() + max(0, limit - status.seconds) + self._overtime
        if status.frozen.claim and not self._confirming:
            self._confirming = self._confirm(status.frozen.claim)

    @property
    def _overtime(self) -> float:
        return OVERTIME_SHARE * (self.job.stop.seconds or math.inf) + OVERTIME_SECONDS

    def work(self) -> bool:
        """Goes as far as it can without waiting. Returns whether it has rejected a claim."""
        if self.periodic.evaluating is not None:
            next(self._periodic_steps)
        if self._confirming and self.periodic.evaluating is None and next(self._confirming, True):
            self._confirming = None
        if not (self._confirming or self.confirmation):
            next(self._periodic_steps)
        rejected, self._rejected = self._rejected, False
        return rejected

    def _confirm(self, claim: Claim) -> Steps[None]:
        try:
            self.confirmation = yield from confirm(self.referee, claim, self.periodic.deadline)
            self._claim_failures = 0
        except OutOfTime:
            self._tell(f"stop.{claim.targets[0]} was met in training, but stop.seconds left no time to confirm it")
        except (RunFailed, JobError) as error:
            message = f"stop.{claim.targets[0]} was met in training, but could not be confirmed: {error}"
            self._claim_failures += 1
            if self._claim_failures >= CONFIRMATION_FAILURE_LIMIT and not (
                self.job.stop.steps or self.job.stop.seconds
            ):
                raise RunFailed(f"{CONFIRMATION_FAILURE_LIMIT} times in a row, {message}") from None
            self._tell(message)
        if self.confirmation:
            self._keep(claim.snapshot.record["steps"], claim.snapshot)
        else:
            self._rejected = True

    def catch_up(self, out_of_time: bool) -> Steps[None]:
        """After training: gives the verdict on an open claim, and ends the periodic evaluation."""
        periodic, steps, began = self.periodic, self._periodic_steps, awake_time()
        # A run that repeats must have judged the same candidates, however far behind its evaluator was.
        drains = (self.plan.repeats or self.job.evaluation.every_steps) and not out_of_time
        periodic.may_play = lambda: False
        while periodic.evaluating is not None and (drains or awake_time() - began < LAST_READING_SECONDS):
            yield
            next(steps)
        if not drains:
            steps.close()
        yield from self._confirming or ()
        self._confirming, periodic.may_play = None, lambda: True
        next(steps, None)
        while periodic.evaluating is not None:
            yield
            next(steps)
        steps.close()
        periodic.take_the_rest()

    def conclude(self, last: Snapshot, bounded: bool, report_last: bool = False) -> Steps[None]:
        """The final evaluation. If it is `bounded` by stop.seconds and finds no room, it is left due."""
        if not self.job.evaluates:
            return
        self.periodic.follow_training()
        if self._has_considered(last) and self.periodic.best and self.periodic.best.current:
            self.outcome = "done"
            return
        given = self.job.evaluation.seconds
        deadline = awake_time() + given if given != "auto" else self.periodic.deadline if bounded else math.inf
        final = FinalEvaluation(self.referee, last.record["generation"], deadline, self._tell)
        periodic, met = self.periodic, self.confirmation
        holder = periodic.best and periodic.best.entry
        # A contender that is also the last weights keeps its readings, and plays only once.
        known = [*([holder.contender] if holder else []), *([met.entry.contender] if met else []), *self._contenders()]
        known = _distinct([*known, *self._inherited, _contender(last)])

        def one(contender: Contender) -> Contender:
            return next(each for each in known if each.same_policy(contender))

        met = met and met._replace(entry=met.entry._replace(contender=one(met.entry.contender)))
        rivals = [met.entry] if met else []
        for contender in [*self._contenders(), *self._inherited]:
            rivals += self.referee.entries(one(contender))
        try:
            periodic.best = yield from final.run(one(_contender(last)), holder, rivals, met)
            if report_last and final.last_entry and final.last_entry != periodic.best.entry:
                final.last_score = (yield from final.report(final.last_entry)).score
        except OutOfTime:
            self.outcome = "due" if given == "auto" else "failed"
            key = "stop.seconds" if given == "auto" else "evaluation.seconds"
            self._tell(f"{key} left no room for the final evaluation, so {self._what_stands()}")
            return
        except RunFailed as error:
            self.outcome = "failed"
            self._tell(f"the final evaluation was given up, as {error}; {self._what_stands()}")
            return
        if final.last_score is not None:
            self.last_weights = {"evaluation_score": final.last_score, "evaluation_steps": last.record["steps"]}
        # A policy that has not played may be the best, so it stays.
        periodic.unjudged, periodic.peak = [each for each in self._contenders() if one(each) in final.unplayed], None
        if final.met_deadline and given == "auto":
            self._tell("stop.seconds cut the final evaluation short; the next evaluate, export or resume completes it")
        else:
            self.outcome, self._final_for = "done", self._fingerprint(last)

    def _what_stands(self) -> str:
        if self.best and self.best["by"] == "evaluation":
            return f"the best policy is still that of {self.best['steps']:,} steps"
        return "the run has no evaluated policy, and gives its latest"

    def _contenders(self) -> list[Contender]:
        return _distinct([*([self.periodic.peak] if self.periodic.peak else []), *self.periodic.unjudged])

    def _write(self, kind: str, snapshot: Snapshot, record: dict[str, Any], serial: int | None = None) -> int:
        record = {"steps": snapshot.record["steps"], "exploration": self.job.method.exploration_at()} | record
        frozen = Snapshot(snapshot.weights, snapshot.statistics, {}, record)
        return save_checkpoint(self.path, kind, self.plan.architecture, frozen, serial)

    def _keep(self, steps: int, snapshot: Snapshot) -> None:
        if steps not in serials(self.path, "kept"):  # A run that went back to a checkpoint passes here again.
            self._write("kept", snapshot, {}, steps)

    def save_best(self) -> None:
        if (best := self.periodic.best) and best is not self._saved_best:
            record = {"best": best.description, "best_by": "evaluation", "actions": best.description["actions"]}
            record |= {"conditions": self._conditions if best.current else None}
            record |= {"final_for": self._final_for if self.outcome == "done" else None}
            if old := self._inherited_best:
                # It is still the best under its own conditions, and a simulator can change in ways that no job shows.
                displaced = not old.entry.contender.same_policy(best.entry.contender)
                if not old.current or (displaced and old.description["score"] > best.description["score"]):
                    self._keep(old.entry.contender.steps, old.entry.contender.snapshot)
                    self._inherited_best = None
            self._write("best", best.entry.contender.snapshot, record)
            self._saved_best = best

    def save(self) -> None:
        """New files come before old ones go, so a crash in between loses no policy."""
        self.save_best()
        saved, wanted = self._saved_contenders, self._contenders()
        for contender in wanted:
            if contender not in saved:
                saved[contender] = self._write("contender", contender.snapshot, {})
        for contender in saved.keys() - wanted:
            remove_checkpoint(self.path, "contender", saved.pop(contender))

    def close(self) -> None:
        for steps in (self._confirming, self._periodic_steps):
            if steps:
                steps.close()
        self.referee.evaluation.close()


def _contender(snapshot: Snapshot) -> Contender:
    return Contender(Snapshot(snapshot.weights, snapshot.statistics, {}, {"steps": snapshot.record["steps"]}))


def _distinct(contenders: list[Contender]) -> list[Contender]:
    return [each for place, each in enumerate(contenders) if not any(map(each.same_policy, contenders[:place]))]
