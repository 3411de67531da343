"""The one run loop. It alone writes the run folder, and it is not on the data path."""

import contextlib
import dataclasses
import math
import platform
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from time import monotonic
from typing import Any

from rl_cluster import __version__
from rl_cluster.envs.batch import Halted, Watch
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.runs.checkpoints import Checkpoint, has_checkpoint, load_checkpoint, save_checkpoint
from rl_cluster.runs.evaluation import score_policy
from rl_cluster.runs.folder import MetricsLog, write_job, write_summary
from rl_cluster.runs.policies import policy_of
from rl_cluster.runs.preparation import Prepared
from rl_cluster.training.messages import Snapshot, Status
from rl_cluster.training.plan import exploration
from rl_cluster.training.progress import Progress
from rl_cluster.training.team import ServerLost, Team

SUMMARY_SECONDS = 2.0
KEPT_INCIDENTS = 200
# The server has been lost so often without a new checkpoint that something else must be wrong.
SERVER_LOSS_LIMIT = 5
# An evaluation is announced once it has taken so long, and may pass stop.seconds by a tenth and so long.
LONG_EVALUATION_SECONDS, OVERTIME_SECONDS = 5.0, 10.0


class Driver:
    """Call `run`; or `start`, then `step` until its status has a `stop_reason`, then `finish`.

    The caller holds the folder's lock.
    """

    def __init__(self, path: Path, prepared: Prepared, team: Team) -> None:
        self.path, self.team = path, team
        self.plan, self._snapshot, self._notices = prepared
        self.job = self.plan.job
        record = self._snapshot.record
        self.history = {"worker_restarts": 0, "server_restarts": 0, "incidents": []} | record.get("history", {})
        self.summary: dict[str, Any] = {}
        self.interrupted = False
        self._best: Snapshot | None = None
        self._best_record: dict[str, Any] = {}
        self._latest: dict[str, Any] = {}
        self._evaluated_at = record.get("steps", 0)
        self._server_losses = 0
        self._watch = Watch()
        self._show: Callable[[Status], None] = lambda status: None
        self._told_of_info = False

    @property
    def _best_by(self) -> str:
        return "evaluation" if self.job.evaluation.every_steps else "training"

    def start(self) -> None:
        write_job(self.path, self.job)
        with contextlib.suppress(JobError):  # None yet, or damaged: the next report gives a new one.
            if has_checkpoint(self.path, "best"):
                record = load_checkpoint(self.path, "best").snapshot.record
                if record["best_by"] == self._best_by and record["steps"] > self.history.get("env_changed_at", -1):
                    self._best_record = record
        self._begin_generation()

    def _begin_generation(self) -> None:
        """Saved before it trains, so that no later start can take the same random streams."""
        record = Progress(self.job, self._snapshot).record()
        record |= {
            "generation": self._snapshot.record.get("generation", -1) + 1,
            "best_score": self._best_record.get("best_score"),
        }
        snapshot = dataclasses.replace(self._snapshot, record=record)
        self._save(snapshot)
        self.team.start(snapshot)
        self._metrics = MetricsLog(self.path, record["steps"])
        self._write_summary("running", record)

    def step(self) -> Status | None:
        """Lets training go on for a moment, and records it. None: the server had to be restarted."""
        try:
            status = self.team.advance()
            self._record(status, final=False)
            if not status.stop_reason:
                self._keep_up(status)
        except ServerLost as lost:
            self._restart_server(lost)
            return None
        return status

    def _keep_up(self, status: Status) -> None:
        """Writes the checkpoint and the summary, if they are due."""
        if monotonic() - self._saved_at >= self.job.checkpoint_seconds:
            self.save()
            self._server_losses = 0
        if monotonic() - self._summarised_at >= SUMMARY_SECONDS:
            self._write_summary("running", self.summary | self._latest | {"workers": status.workers})

    def _restart_server(self, lost: ServerLost) -> None:
        self._server_losses += 1
        if self._server_losses >= SERVER_LOSS_LIMIT:
            raise RunFailed(f"the parameter server was lost {self._server_losses} times in a row: {lost}")
        steps = self._snapshot.record["steps"]
        message = f"the parameter server was lost ({lost}); it returns from the checkpoint at {steps:,} steps"
        self.team.incidents.append({"kind": "server_restart", "message": message})
        self._evaluated_at = min(self._evaluated_at, steps)
        self._begin_generation()

    def _record(self, status: Status, final: bool) -> None:
        if status.best:
            self._nominate(status.best)
        every = self.job.evaluation.every_steps
        if status.reports and not self.interrupted and not status.failure:
            self._mind_info(status.reports[-1])
            done = final or status.stop_reason
            if every and (done or status.reports[-1]["steps"] // every > self._evaluated_at // every):
                self._evaluate(status)
        self.team.incidents += status.incidents
        while self.team.incidents:
            incident = self.team.incidents.pop(0)
            if (counter := f"{incident['kind']}s") in self.history:
                self.history[counter] += 1
            self.history["incidents"] = [*self.history["incidents"], incident | {"steps": status.steps}][
                -KEPT_INCIDENTS:
            ]
            status.notices.append(incident["message"])
        status.notices, self._notices = self._notices + status.notices, []
        self._metrics.append(status.reports)
        self._latest = status.reports[-1] if status.reports else self._latest

    def _mind_info(self, report: dict[str, Any]) -> None:
        lacking = [key for key in self.job.stop.info if f"info/{key}" not in report]
        if lacking and report["return_mean"] is not None and not self._told_of_info:
            self._told_of_info = True
            message = "has no mean while some episodes end without that number; give it in every episode's last info"
            self.team.incidents.append({"kind": "info", "message": f"stop.info.{lacking[0]} {message}"})

    def _evaluate(self, status: Status) -> None:
        report, began, told = status.reports[-1], monotonic(), False
        name = f"evaluation at {report['steps']:,} steps"
        allowed = 1.1 * (self.job.stop.seconds or math.inf) + OVERTIME_SECONDS - status.seconds

        def meanwhile() -> None:
            nonlocal told
            if monotonic() - began > allowed:
                raise RunFailed("stop.seconds has passed")
            try:
                self._keep_up(status)
                if not told and monotonic() - began >= LONG_EVALUATION_SECONDS:
                    told, notice = True, f"{name} is under way; evaluation.episodes and max_steps set its length"
                    self._show(dataclasses.replace(status, reports=[], notices=[notice]))
            except Exception as error:  # Carried out past the handlers that would blame the environment.
                raise Halted from error

        snapshot, self._evaluated_at = self.team.snapshot(), report["steps"]
        checkpoint = Checkpoint(self.path, self.plan.architecture, snapshot, [])
        try:
            policy = policy_of(checkpoint, self.job.workdir)
            result = score_policy(
                self.plan, policy, self.job.evaluation.episodes, True, self.job.seed, self._watch, meanwhile
            )
        except Halted as halted:
            if halted.__cause__:
                raise halted.__cause__ from None
            return
        except RunFailed as error:  # Nothing was learnt from it, so training can go on.
            self.team.incidents.append({"kind": "evaluation", "message": f"{name} was dropped: {error}"})
            return
        report |= {"evaluation_score": result["score"], "evaluation_steps": snapshot.record["steps"]}
        record = {"steps": snapshot.record["steps"], "best_score": (True, result["score"])}
        self._nominate(Snapshot(snapshot.weights, snapshot.statistics, {}, record))

    def _nominate(self, candidate: Snapshot) -> None:
        if tuple(candidate.record["best_score"]) >= tuple(self._best_record.get("best_score", ())):
            self._best_record = candidate.record = candidate.record | {"best_by": self._best_by}
            self._best = candidate

    def save(self) -> None:
        self._save(self.team.snapshot())

    def _save(self, snapshot: Snapshot) -> None:
        for kind, state in (("best", self._best), ("latest", snapshot)):
            if state:
                extras = {"exploration": exploration(self.job)} | (
                    {"history": self.history} if kind == "latest" else {}
                )
                save_checkpoint(
                    self.path,
                    kind,
                    self.plan.architecture,
                    dataclasses.replace(state, record=state.record | extras),
                )
        self._snapshot, self._best, self._saved_at = snapshot, None, monotonic()
        self._latest = snapshot.record

    def interrupt(self) -> None:
        """Safe in a signal handler."""
        self.interrupted = self._watch.halted = True
        self.team.interrupt()

    def finish(self, reason: str, failure: BaseException | str | None = None) -> Status | None:
        """Stops the team, saves, and writes the outcome. `reason` is a stop_reason, `signal` or `failure`."""
        status = None
        try:
            with contextlib.suppress(ServerLost):  # The last checkpoint stands.
                status = self.team.halt(reason)
                self._record(status, final=failure is None)
                self._save(self.team.snapshot())
        except Exception as error:
            failure = failure or error
            raise
        finally:
            outcome = "failed" if failure else "interrupted" if reason == "signal" or not status else "finished"
            details = {"stop_reason": reason, "error": failure and str(failure), "workers": 0}
            try:
                self._write_summary(outcome, self._snapshot.record | details)
            finally:
                self.team.close()
        return status

    def _write_summary(self, status: str, record: dict[str, Any]) -> None:
        counted = Progress(self.job, Snapshot(self._snapshot.weights, {})).record().keys() - {"recent_episodes"}
        best = self._best_record
        self.summary = {
            "status": status,
            **{key: value for key, value in record.items() if key in counted},
            **{key: record.get(key) for key in ("workers", "stop_reason", "error")},
            "best": {"score": best["best_score"][1], "steps": best["steps"], "by": best["best_by"]} if best else None,
            **self.history,
            "envs_per_worker": self.plan.envs_per_worker,
            "backend": self.plan.task.backend,
            "network": str(self.plan.architecture),
            "versions": self.summary.get("versions") or _versions(),
        }
        write_summary(self.path, self.summary)
        self._summarised_at = monotonic()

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
        except KeyboardInterrupt:  # Repeated signals: the first did not get through a hung simulator.
            self.interrupt()
        except Exception as error:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                self.finish("failure", error)
            error.add_note(f"The run so far is in {self.path}")
            raise
        if status := self.finish((status and status.stop_reason) or "signal"):
            self._show(status)


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("ray", "torch", "gymnasium", "numpy")}
    return {"rl_cluster": __version__, "python": platform.python_version(), **libraries}
