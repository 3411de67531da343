"""The one run loop. It alone writes the run folder, and it is not on the data path."""

import contextlib
import dataclasses
import platform
from collections.abc import Callable, Generator, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rl_cluster import __version__
from rl_cluster.clock import awake_time
from rl_cluster.envs.env_batch import Halted
from rl_cluster.errors import RunFailed
from rl_cluster.evaluation.evaluator import Evaluator
from rl_cluster.evaluation.process import AnyEvaluator
from rl_cluster.evaluation.scoring import Pausable
from rl_cluster.runs.callbacks import Callbacks
from rl_cluster.runs.checkpoints import save_checkpoint
from rl_cluster.runs.evaluation_manager import EvaluationManager
from rl_cluster.runs.preparation import Prepared
from rl_cluster.runs.replay_files import ReplayFiles
from rl_cluster.runs.run_folder import MetricsLog, write_job, write_summary
from rl_cluster.training.messages import Snapshot, Status
from rl_cluster.training.progress import Progress
from rl_cluster.training.team import POLL_SECONDS, ServerLost, Team

SUMMARY_SECONDS = 2.0
KEPT_INCIDENTS = 200
# A run fails once its server has been lost so often without a new checkpoint in between.
SERVER_LOSS_LIMIT = 5
LONG_EVALUATION_SECONDS = 5.0  # An evaluation that keeps the user waiting for so long is announced.
CONFIRMATION_POLL_SECONDS = 0.02
# The driver holds a recent copy of the server's state, and spends at most this share of its time on fetching it.
COPY_SECONDS, COPY_SHARE = 0.5, 0.03


class Driver:
    """Call `run`; or `start`, then `step` until its status has a `stop_reason`, then `conclude`, then `finish`.

    The caller holds the folder's lock.
    """

    def __init__(self, path: Path, prepared: Prepared, team: Team, evaluator: AnyEvaluator | None = None) -> None:
        self.path, self.team = path, team
        self.plan, self._snapshot, self._notices = prepared
        self.job = self.plan.job
        self._evaluator = evaluator or Evaluator(self.plan)
        if isinstance(self._evaluator, Evaluator):
            self._evaluator.on_step = self._during_evaluation
        record = self._snapshot.record
        self.history = {"worker_restarts": 0, "server_restarts": 0, "incidents": []} | record.get("history", {})
        self._replay = ReplayFiles(path, record)
        self._snapshot = self._without_rows(self._snapshot)
        self.summary: dict[str, Any] = {}
        self.interrupted = False
        start = dataclasses.replace(self._snapshot, record=self._next_generation())
        self.evaluations = EvaluationManager(path, self.plan, self._evaluator, start)
        self._status: Status | None = None
        self._stop_reason: str | None = None  # Set once training has ended.
        self._latest: dict[str, Any] = {}
        self._last_report: list[dict[str, Any]] = []  # Held back until it has the final evaluation's score.
        self._server_losses = 0
        self._waiting_since: float | None = None
        self._copy_due = 0.0
        self._show: Callable[[Status], None] = lambda status: None
        self._warned_of_info = False
        self._late_reports: list[dict[str, Any]] = []  # From the end of training; callbacks get them last.
        self.callbacks = Callbacks(
            path, self.plan, record, lambda: self._snapshot if self._stop_reason else team.snapshot()
        )

    def start(self) -> None:
        write_job(self.path, self.job)
        self._begin_generation()

    def _next_generation(self) -> dict[str, Any]:
        record = self._snapshot.record
        kept = {"generation": record.get("generation", -1) + 1, "steering": record.get("steering", {})}
        return Progress(self.job, self._snapshot).record() | kept

    def _begin_generation(self) -> None:
        """A generation is saved before it trains, so that no later start can take the same random streams."""
        self._save(dataclasses.replace(self._snapshot, record=self._next_generation()))
        self._metrics, self._last_report = MetricsLog(self.path, self._snapshot.record["steps"]), []
        self._write_summary("running", self._snapshot.record)
        self.team.start(dataclasses.replace(self._snapshot, stored_rows=self._replay.readers()))

    def _fetch(self) -> Snapshot:
        return self._without_rows(self.team.snapshot(self._replay.ends))

    def _without_rows(self, snapshot: Snapshot) -> Snapshot:
        """They gather in the replay files, until the next save."""
        self._replay.add(snapshot.rows)
        return dataclasses.replace(snapshot, rows={})

    def step(self) -> Status | None:
        """Lets training go on for a moment, and records it. None: the server was lost."""
        seconds = CONFIRMATION_POLL_SECONDS if self.evaluations.is_confirming else POLL_SECONDS
        try:
            self._status = status = self.team.advance(seconds)
            self.evaluations.receive(status)
            try:
                if not (status.stop_reason or self.interrupted):
                    self._advance_evaluation(status)
            finally:
                self._record(status, steerable=not (status.stop_reason or self.interrupted))
            if not status.stop_reason:
                self._save_if_due(status)
        except ServerLost as lost:
            if not self.interrupted:
                self._restart_server(lost)
            return None
        return status

    def _advance_evaluation(self, status: Status) -> None:
        with self._evaluating():
            if self.evaluations.advance():
                self.team.reject_target()
        if self.evaluations.confirmation:
            status.stop_reason = self.evaluations.confirmation.key

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        """An evaluator in this process leaves by `Halted`, on a signal or when the driver's own work has failed."""
        self._waiting_since = awake_time()
        try:
            yield
        except Halted as halted:
            if halted.__cause__:
                raise halted.__cause__ from None

    def _during_evaluation(self) -> None:
        assert self._status
        try:
            self._save_if_due(self._status)
            if self._waiting_since and awake_time() - self._waiting_since >= LONG_EVALUATION_SECONDS:
                self._waiting_since = None
                notice = f"evaluation at {self._status.steps:,} steps is under way; evaluation.episodes sets its length"
                if self._stop_reason:
                    notice = "training has ended and is saved; the final evaluation is under way (evaluation.seconds)"
                self._show(dataclasses.replace(self._status, reports=[], notices=[notice]))
        except Exception as error:  # `Halted` passes the handlers that would blame the environment.
            raise Halted from error

    def _save_if_due(self, status: Status) -> None:
        """Writes the checkpoint and the summary, if they are due."""
        now = awake_time()
        if self._stop_reason:
            return
        if now - self._saved_at >= self.job.checkpoint_seconds:
            self.save()
            self._server_losses = 0
        elif self.job.workers and now >= self._copy_due:
            self._snapshot = self._fetch()
            self._copy_due = now + max(COPY_SECONDS, (awake_time() - now) / COPY_SHARE)
        if now - self._summarised_at >= SUMMARY_SECONDS:
            self.evaluations.save_best()  # The summary may name only a policy that is stored.
            self._write_summary("running", self.summary | self._latest | {"workers": status.workers})

    def _restart_server(self, lost: ServerLost) -> None:
        self._server_losses += 1
        if self._server_losses >= SERVER_LOSS_LIMIT:
            raise RunFailed(f"the parameter server was lost {self._server_losses} times in a row: {lost}")
        steps = self._snapshot.record["steps"]
        message = f"the parameter server was lost ({lost}); it returns from its state at {steps:,} steps"
        self.team.incidents.append({"kind": "server_restart", "message": message})
        self._begin_generation()

    def _record(self, status: Status, steerable: bool = False) -> None:
        if status.reports and not self.interrupted and not status.failure:
            self._warn_of_missing_info(status.reports[-1])
        self._note_incidents(status)
        scores = self.evaluations.periodic.scores
        for report in status.reports:
            if scores and scores[0]["evaluation_steps"] <= report["steps"]:
                report |= scores.popleft()
        if status.env_calls_made > (steering := self.callbacks.steering).env_calls_made:
            steering.env_calls_made = status.env_calls_made
            self.evaluations.periodic.set_env_calls(steering.calls_in_training)
        self._latest = status.reports[-1] if status.reports else self._latest
        try:
            if not steerable:
                self._late_reports += status.reports
            elif status.reports and self.job.callbacks:
                self._let_callbacks_steer(status)
        finally:
            reports = self._last_report + status.reports
            # A target that is being confirmed may end the run before another line comes.
            self._last_report = reports[-1:] if status.stop_reason or self.evaluations.is_confirming else []
            self._metrics.append(reports[: len(reports) - len(self._last_report)])

    def _let_callbacks_steer(self, status: Status) -> None:
        self.callbacks.on_metrics(status.reports)
        if self.callbacks.steering.stopped:
            status.stop_reason = "callback"
        else:
            self.team.steer(self.callbacks.steering)

    def _note_incidents(self, status: Status) -> None:
        for source in (self.team.incidents, status.incidents, self.evaluations.incidents):
            for incident in source:
                if (counter := f"{incident['kind']}s") in self.history:
                    self.history[counter] += 1
                incidents = [*self.history["incidents"], incident | {"steps": status.steps}]
                self.history["incidents"] = incidents[-KEPT_INCIDENTS:]
                status.notices.append(incident["message"])
            source.clear()
        status.notices, self._notices = self._notices + status.notices, []

    def _warn_of_missing_info(self, report: dict[str, Any]) -> None:
        lacking = [key for key in self.job.stop.info if f"info/{key}" not in report]
        if lacking and report["return_mean"] is not None and not self._warned_of_info:
            self._warned_of_info = True
            message = "has no mean while some episodes end without that number; give it in every episode's last info"
            self.team.incidents.append({"kind": "info", "message": f"stop.info.{lacking[0]} {message}"})

    def save(self) -> None:
        self._save(self._snapshot if self._stop_reason else self._fetch())

    def _save(self, snapshot: Snapshot) -> None:
        self.evaluations.save()
        record = snapshot.record | {"exploration": self.job.method.exploration_at(), "history": self.history}
        record["steering"] = self.callbacks.record(failed=self._stop_reason == "failure")
        if self.evaluations.confirmation:
            record["confirmed"] = self.evaluations.confirmation.record()
        snapshot = dataclasses.replace(snapshot, record=record | self._replay.save())
        save_checkpoint(self.path, "latest", self.plan.architecture, snapshot)
        self._replay.remove_unlisted()
        self._snapshot, self._latest, self._saved_at = snapshot, record, awake_time()
        self._copy_due = max(self._copy_due, self._saved_at + COPY_SECONDS)

    def interrupt(self) -> None:
        """Safe in a signal handler."""
        self.interrupted = True
        self._evaluator.interrupt()
        self.team.interrupt()

    def _end_training(self, reason: str) -> Status | None:
        """Stops the team, and saves. None: the server was lost, so its last copy was saved."""
        self._stop_reason, self._status = reason, None
        if self.interrupted and self.job.workers:
            # If the signal has ended Ray too, the next call to Ray can end this process silently, so save first.
            self._save(self._snapshot)
            self._write_summary("interrupted", self._snapshot.record | {"stop_reason": "signal", "workers": 0})
        try:
            status = self.team.halt(reason)
            self.evaluations.receive(status)
            self._record(status)
            self._snapshot, self._status = self._fetch(), status
        except ServerLost:
            pass
        if self.interrupted or reason == "failure":
            self.evaluations.periodic.take_the_rest()
        self._save(self._snapshot)
        return self._status

    def conclude(self, reason: str, bounded: bool = True, report_last: bool = False) -> Generator[Status, None, None]:
        """Ends training and does the final evaluation. It yields what there is to show, several times a second."""
        if not (status := self._end_training(reason)):
            return
        yield status
        self.team.close()  # The simulator may allow no more copies than training had.
        self._write_summary("running", self._snapshot.record | {"workers": 0})
        with self._evaluating(), contextlib.closing(self._last_evaluations(reason, bounded, report_last)) as work:
            for _ in work:
                if self.interrupted:
                    return
                self._evaluator.wait(POLL_SECONDS)
                self._during_evaluation()
                yield self._new_notices(status)
        yield self._new_notices(status)
        self._refuse_a_run_of_crashes()
        for line in self._last_report:
            line |= self.evaluations.last_weights
        if self.job.callbacks:  # What they do now counts if the run goes on, as a scheduler's trial does.
            self.callbacks.on_metrics(self._late_reports)
            self._save(self._snapshot)

    def _refuse_a_run_of_crashes(self) -> None:
        """The budget can run out before a worker has failed often enough to end the run."""
        crashes = [item["message"] for item in self.history["incidents"] if item["kind"] == "worker_restart"]
        never_ended = not (self._snapshot.record["episodes"] or self.job.continuing)
        if crashes and never_ended and self.evaluations.outcome == "failed":
            cause = crashes[-1].rpartition("\n")[0]
            raise RunFailed(f"no episode has ended, in training or in evaluation, without a failure such as: {cause}")

    def _last_evaluations(self, reason: str, bounded: bool, report_last: bool) -> Pausable[None]:
        earlier = self.evaluations.confirmation
        yield from self.evaluations.catch_up(out_of_time=reason == "seconds")
        if self.evaluations.confirmation is not earlier:  # The target was met just as the budget ran out.
            self._save(self._snapshot)
        yield from self.evaluations.conclude(self._snapshot, bounded, report_last)

    def _new_notices(self, status: Status) -> Status:
        news = dataclasses.replace(status, reports=[], notices=[])
        self._note_incidents(news)
        return news

    def finish(self, failure: BaseException | str | None = None) -> None:
        """Writes the outcome. A run that has not been concluded is saved as interrupted, or as failed."""
        concluded = self._stop_reason and self._status and not self.interrupted
        try:
            if not self._stop_reason and (status := self._end_training("failure" if failure else "signal")):
                self._show(status)
            self.evaluations.save()
            self._metrics.append(self._last_report)
        except Exception as error:
            failure = failure or error
            raise
        finally:
            if failure or not concluded:
                outcome, reason = ("failed", "failure") if failure else ("interrupted", "signal")
            else:
                met = self.evaluations.confirmation
                outcome, reason = "finished", met.key if met else str(self._stop_reason)
            details = {"stop_reason": reason, "error": failure and str(failure), "workers": 0}
            with contextlib.closing(self.team), contextlib.closing(self.evaluations):
                self._write_summary(outcome, self._snapshot.record | details)

    def _write_summary(self, status: str, record: dict[str, Any]) -> None:
        counted = Progress(self.job, Snapshot(self._snapshot.weights, {})).record().keys() - {"recent_episodes"}
        self.summary = {
            "status": status,
            **{key: value for key, value in record.items() if key in counted},
            **{key: record.get(key) for key in ("workers", "stop_reason", "error")},
            "best": self.evaluations.best,
            "final_evaluation": self.evaluations.outcome,
            **self.history,
            "envs_per_worker": self.plan.envs_per_worker,
            "backend": self.plan.task.backend,
            "network": str(self.plan.architecture),
            "versions": self.summary.get("versions") or _versions(),
        }
        write_summary(self.path, self.summary)
        self._summarised_at = awake_time()

    def run(self, show: Callable[[Status], None]) -> None:
        self._show = show
        try:
            self._run()
        except OSError as error:
            raise RunFailed(
                f"cannot write in {self.path}: {error.strerror or error}. Earlier checkpoints are intact"
            ) from error

    def _run(self) -> None:
        status = None
        try:
            self.start()
            while not self.interrupted and not (status and status.stop_reason):
                if status := self.step():
                    self._show(status)
            if status and status.failure:
                raise RunFailed(status.failure)
            if status and status.stop_reason:
                for news in self.conclude(status.stop_reason):
                    self._show(news)
        except KeyboardInterrupt:  # Repeated signals: the first did not get through a hung simulator.
            self.interrupt()
        except Exception as error:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                self.finish(error)
            error.add_note(f"The run so far is in {self.path}")
            raise
        self.finish()


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("ray", "torch", "gymnasium", "numpy")}
    return {"rl_cluster": __version__, "python": platform.python_version(), **libraries}
