"""Schedules a run's evaluations and saves its best policy, much as Stable-Baselines3's EvalCallback does."""

import hashlib
import math
import zlib
from pathlib import Path
from typing import Any

from rl_cluster.clock import awake_time
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.evaluation.candidates import Best, Candidate, CandidatePolicy, distinct
from rl_cluster.evaluation.final import FinalEvaluation
from rl_cluster.evaluation.periodic import PeriodicEvaluation
from rl_cluster.evaluation.process import AnyEvaluator
from rl_cluster.evaluation.results import OutOfTime
from rl_cluster.evaluation.scoring import Pausable, Scorer
from rl_cluster.evaluation.targets import Confirmation, confirm
from rl_cluster.job_file import plain
from rl_cluster.runs.checkpoints import load_checkpoint, remove_checkpoint, save_checkpoint, serials
from rl_cluster.training.messages import Snapshot, Status, UnconfirmedTarget
from rl_cluster.training.plan import Plan
from rl_cluster.training.screening import WARM_UP

# A run that only a target can end fails once its confirmation has failed so many times in a row.
CONFIRMATION_FAILURE_LIMIT = 3
MOST_KEPT_RIVALS = 3
# Evaluation may pass stop.seconds by this share of it, and so long more.
OVERTIME_SHARE, OVERTIME_SECONDS = 0.1, 10.0
LAST_ROUND_SECONDS = 1.0  # When training ends, a periodic round that is under way is abandoned after so long.
CANDIDATE = "contender"  # The kind of checkpoint that holds a candidate.


class EvaluationManager:
    """Messages for the user gather in `incidents`."""

    def __init__(self, path: Path, plan: Plan, evaluator: AnyEvaluator, start: Snapshot) -> None:
        self.path, self.plan, self.job = path, plan, plan.job
        self.incidents: list[dict[str, Any]] = []
        self.scorer = Scorer(plan, evaluator, start.record)
        self.confirmation: Confirmation | None = None
        self.outcome = "due" if self.job.evaluates else "off"  # Of the final evaluation.
        self.last_weights: dict[str, Any] = {}  # The last weights' score, for the last line of metrics.
        self._final_for: str | None = None  # The fingerprint of the last weights that the best was compared with.
        self._saved_best = self._inherited_best = self._stored_best()
        self._saved_candidates: dict[Candidate, int] = {}  # Each with its checkpoint's serial number.
        for serial in serials(path, CANDIDATE):
            if stored := self._load(CANDIDATE, serial):
                self._saved_candidates[Candidate(stored)] = serial
        pending = list(self._saved_candidates)
        if start.record.get("steps") and self.job.evaluates and self._final_for != self._fingerprint(start):
            pending = distinct([*pending, Candidate(start)])
        if self.job.evaluates and self._final_for != self._fingerprint(start):
            pending = distinct([*pending, *map(Candidate, self._kept_rivals(start.record.get("steps", 0)))])
        # A short periodic evaluation may underrate these, so they enter the final one whatever it says.
        self._inherited = [*pending, *([self._saved_best.policy.candidate] if self._saved_best else [])]
        met = start.record.get("confirmed") or {}
        if "steps" in met and (stored := self._load("kept", met["steps"])):
            policy = CandidatePolicy(Candidate(stored), met["actions"] == "greedy")
            self.confirmation = Confirmation(policy, met["key"], met["target"])
        self.periodic = PeriodicEvaluation(self.scorer, self._saved_best, pending, self._warn)
        self._confirming: Pausable[None] | None = None
        self._confirmation_failures = 0

    @property
    def _conditions(self) -> str:
        """A digest of the test conditions. Two scores are comparable only if it is the same for both."""
        settings, calls = plain(self.job.for_evaluation()), len(self.scorer.tested_calls)
        evaluation = [settings["evaluation"].get(key) for key in ("options", "max_steps", "episodes")]
        parts = [settings[key] for key in ("env", "env_kwargs", "wrappers", "backend")]
        digest = hashlib.sha256(repr([parts, evaluation]).encode()).hexdigest()[:16]
        return digest + self.plan.tested_values + f" after {calls} calls" * bool(calls)

    def _warn(self, message: str) -> None:
        self.incidents.append({"kind": "evaluation", "message": message})

    def _load(self, kind: str, serial: int | None = None) -> Snapshot | None:
        try:
            return load_checkpoint(self.path, kind, serial).snapshot
        except JobError:  # There is no such checkpoint, or it is damaged.
            return None

    def _kept_rivals(self, steps: int) -> list[Snapshot]:
        """Kept checkpoints that are newer than the latest, as after a kill, or were best under these conditions."""
        kept = serials(self.path, "kept")
        rivals = [serial for serial in kept if serial > steps][-MOST_KEPT_RIVALS:]
        if self._saved_best and not self._saved_best.current:
            rivals += [serial for serial in kept if self._was_best_here(serial)]
        return [snapshot for serial in rivals if (snapshot := self._load("kept", serial))]

    def _was_best_here(self, serial: int) -> bool:
        return bool((kept := self._load("kept", serial)) and kept.record.get("conditions") == self._conditions)

    def _stored_best(self) -> Best | None:
        """A stored best stays until another policy beats it on the same episodes, however it was chosen."""
        if not (snapshot := self._load("best")):
            return None
        record, current = snapshot.record, snapshot.record.get("conditions") == self._conditions
        description = record.get("best") or {
            "score": record["best_score"][1],
            "steps": record["steps"],
            "by": record["best_by"],
        }
        self._final_for, self._inherited_conditions = record["final_for"] if current else None, record.get("conditions")
        best = Best(CandidatePolicy(Candidate(snapshot), record.get("actions") != "sampled"), description)
        return best if current else best.outdated()

    def _fingerprint(self, last: Snapshot) -> str:
        """Identifies the last weights and evaluation.seconds, so that a resume with more time evaluates again."""
        return f"{last.record['steps']}-{zlib.crc32(last.weights.tobytes()):08x}-{self.job.evaluation.seconds}"

    @property
    def best(self) -> dict[str, Any] | None:
        return self.periodic.best.description if self.periodic.best and self.job.evaluates else None

    @property
    def is_confirming(self) -> bool:
        return self._confirming is not None

    def receive(self, status: Status) -> None:
        self.scorer.warms_up |= any(incident["message"].startswith(WARM_UP) for incident in status.incidents)
        for steps, snapshot in status.frozen.kept.items():
            self._keep(steps, snapshot)
        self.periodic.receive(status.frozen.candidates, status.seconds)
        if limit := self.job.stop.seconds:
            overtime = OVERTIME_SHARE * limit + OVERTIME_SECONDS
            self.periodic.deadline = awake_time() + max(0, limit - status.seconds) + overtime
        if status.frozen.unconfirmed and not self._confirming:
            self._confirming = self._confirm(status.frozen.unconfirmed)

    def advance(self) -> bool:
        """Goes as far as it can without waiting. Returns whether a target has just failed its confirmation."""
        rejected = False
        if self.periodic.playing:
            self.periodic.advance(may_start_round=not self._confirming)
        if self._confirming and not self.periodic.playing and next(self._confirming, True):
            self._confirming, rejected = None, not self.confirmation
        if not (self._confirming or self.confirmation):
            self.periodic.advance()
        return rejected

    def _confirm(self, unconfirmed: UnconfirmedTarget) -> Pausable[None]:
        met = f"stop.{unconfirmed.targets[0]} was met in training"
        try:
            self.confirmation = yield from confirm(self.scorer, unconfirmed, self.periodic.deadline)
            self._confirmation_failures = 0
        except OutOfTime:
            self._warn(f"{met}, but stop.seconds left no time to confirm it")
        except (RunFailed, JobError) as error:
            message = f"{met}, but could not be confirmed: {error}"
            self._confirmation_failures += 1
            has_limit = self.job.stop.steps or self.job.stop.seconds
            if self._confirmation_failures >= CONFIRMATION_FAILURE_LIMIT and not has_limit:
                raise RunFailed(f"{CONFIRMATION_FAILURE_LIMIT} times in a row, {message}") from None
            self._warn(message)
        if self.confirmation:
            self._keep(unconfirmed.snapshot.record["steps"], unconfirmed.snapshot)

    def catch_up(self, out_of_time: bool) -> Pausable[None]:
        """After training: finishes a target's confirmation, and ends the periodic evaluation."""
        periodic = self.periodic
        # A reproducible run must evaluate the same candidates, however far behind its evaluator was.
        drains = (self.plan.repeats or self.job.evaluation.every_steps) and not out_of_time
        yield from periodic.until_idle(may_start_round=False, seconds=math.inf if drains else LAST_ROUND_SECONDS)
        if not drains:
            periodic.close()
        yield from self._confirming or ()
        self._confirming = None
        periodic.advance()
        yield from periodic.until_idle(may_start_round=True)
        periodic.close()
        periodic.take_the_rest()

    def conclude(self, last: Snapshot, bounded: bool, report_last: bool = False) -> Pausable[None]:
        """The final evaluation. If it is `bounded` by stop.seconds and finds no room, it is left due."""
        if not self.job.evaluates:
            return
        periodic, met, given = self.periodic, self.confirmation, self.job.evaluation.seconds
        periodic.follow_training()
        if self._final_for == self._fingerprint(last) and periodic.best and periodic.best.current:
            self.outcome = "done"
            return
        deadline = awake_time() + given if given != "auto" else periodic.deadline if bounded else math.inf
        final = FinalEvaluation(self.scorer, last.record["generation"], deadline, self._warn)
        best, candidates = periodic.best and periodic.best.policy, [*periodic.left_for_final, *self._inherited]
        known = distinct([best and best.candidate, met and met.policy.candidate, *candidates, Candidate(last)])

        def unique(candidate: Candidate) -> Candidate:
            """Candidates with the same weights become one, which keeps its cached results and plays only once."""
            return next(each for each in known if each.same_weights(candidate))

        met = met and met._replace(policy=met.policy._replace(candidate=unique(met.policy.candidate)))
        others = [met.policy] if met else []
        for candidate in candidates:
            others += self.scorer.policies(unique(candidate))
        try:
            periodic.best = yield from final.run(unique(Candidate(last)), best, others, met)
            if report_last and final.last_policy and final.last_policy != periodic.best.policy:
                final.last_score = (yield from final.report(final.last_policy)).score
        except OutOfTime:
            self.outcome = "due" if given == "auto" else "failed"
            key = "stop.seconds" if given == "auto" else "evaluation.seconds"
            self._warn(f"{key} left no room for the final evaluation, so {self._what_stands()}")
            return
        except RunFailed as error:
            self.outcome = "failed"
            self._warn(f"the final evaluation was given up, as {error}; {self._what_stands()}")
            return
        if final.last_score is not None:
            self.last_weights = {"evaluation_score": final.last_score, "evaluation_steps": last.record["steps"]}
        # A candidate that has not played may be the best, so it stays.
        periodic.keep_only([each for each in periodic.left_for_final if unique(each) in final.unplayed])
        if final.met_deadline and given == "auto":
            self._warn("stop.seconds cut the final evaluation short; the next evaluate, export or resume completes it")
        else:
            self.outcome, self._final_for = "done", self._fingerprint(last)

    def _what_stands(self) -> str:
        if self.best and self.best["by"] == "evaluation":
            return f"the best policy is still that of {self.best['steps']:,} steps"
        return "the run has no evaluated policy, and gives its latest"

    def _write(self, kind: str, snapshot: Snapshot, record: dict[str, Any], serial: int | None = None) -> int:
        record = {"steps": snapshot.record["steps"], "exploration": self.job.method.exploration_at()} | record
        frozen = Snapshot(snapshot.weights, snapshot.statistics, {}, record)
        return save_checkpoint(self.path, kind, self.plan.architecture, frozen, serial)

    def _keep(self, steps: int, snapshot: Snapshot, **record: Any) -> None:
        if steps not in serials(self.path, "kept"):  # A run that went back to a checkpoint passes here again.
            self._write("kept", snapshot, record, steps)

    def save_best(self) -> None:
        if (best := self.periodic.best) and best is not self._saved_best:
            actions = "greedy" if best.policy.greedy else "sampled"
            record: dict[str, Any] = {"best": best.description, "best_by": "evaluation", "actions": actions}
            record |= {"conditions": self._conditions if best.current else None}
            record |= {"final_for": self._final_for if self.outcome == "done" else None}
            if old := self._inherited_best:
                # The old best is kept: it is still best under its own conditions, and a simulator can change unseen.
                displaced = not old.policy.candidate.same_weights(best.policy.candidate)
                if not old.current or (displaced and old.description["score"] > best.description["score"]):
                    self._keep(
                        old.policy.candidate.steps, old.policy.candidate.snapshot, conditions=self._inherited_conditions
                    )
                    self._inherited_best = None
            self._write("best", best.policy.candidate.snapshot, record)
            self._saved_best = best

    def save(self) -> None:
        """New files come before old ones go, so a crash in between loses no policy."""
        self.save_best()
        saved, wanted = self._saved_candidates, self.periodic.left_for_final
        for candidate in wanted:
            if candidate not in saved:
                saved[candidate] = self._write(CANDIDATE, candidate.snapshot, {})
        for candidate in saved.keys() - wanted:
            remove_checkpoint(self.path, CANDIDATE, saved.pop(candidate))

    def close(self) -> None:
        if self._confirming:
            self._confirming.close()
        self.periodic.close()
        self.scorer.evaluator.close()
