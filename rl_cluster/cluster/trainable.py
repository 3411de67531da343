"""One run as a Ray Tune trial."""

import contextlib
import dataclasses
import fcntl
import inspect
import math
import os
import shutil
import sys
import time
from collections.abc import Generator, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import ray
from ray import tune

from rl_cluster.cluster.roles import evaluator_for, team_for
from rl_cluster.envs.loading import working_in
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.evaluation.process import EvaluatorProcess
from rl_cluster.job import Job, WorkerRange
from rl_cluster.job_loading import load_job
from rl_cluster.runs.checkpoints import copy_checkpoint, has_checkpoint
from rl_cluster.runs.driver import Driver
from rl_cluster.runs.preparation import already_reached, prepare, prepare_resume
from rl_cluster.runs.replay_files import copy_with_replay
from rl_cluster.runs.run_folder import JOB, FolderLock
from rl_cluster.runs.signals import accept_sigterm, stop_requests
from rl_cluster.training.local_team import LocalTeam
from rl_cluster.training.messages import Status
from rl_cluster.training.plan import env_indices
from rl_cluster.training.threads import compute_threads

# The memory of a driver and its server. They reserve no CPU, so only this limits how many run on the head.
DRIVER_BYTES = 300_000_000
# Tune can stop a trial only between steps.
LONGEST_STEP_SECONDS = 1.0
HANDOVER_SECONDS = 30


class Trainable(tune.Trainable):
    """Its config holds job keys, nested or dotted, and perhaps `job`, the path of a job file.

    Each result is a line of metrics.jsonl, with `score` and `run_folder`. The last has `evaluation_score` too.
    """

    shortest_step_seconds = 0.0
    pause_steps: int | None = None
    by_last_weights = False  # Whether the last result scores the last weights, and not the best.

    @classmethod
    def job_of(cls, config: dict[str, Any]) -> Job:
        with contextlib.chdir(os.environ.get("TUNE_ORIG_WORKING_DIR", ".")):  # Trials change directory.
            return load_job(config.get("job"), {key: value for key, value in config.items() if key != "job"})

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        """The workers may go anywhere. The driver stays on this node, so no shared disk is needed."""
        job = cls.job_of(config)
        if isinstance(job.workers, WorkerRange):
            raise JobError("a trial's worker count is fixed, so workers cannot be a range")
        worker = {"CPU": job.cpus_per_worker, "GPU": job.gpus_per_worker}
        driver = {"memory": DRIVER_BYTES} | ({} if job.workers else worker)
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        return tune.PlacementGroupFactory(
            [driver, *[worker] * job.workers], bundle_label_selector=[here, *[{}] * job.workers]
        )

    @property
    def run_folder(self) -> Path:
        storage = self._storage
        on_disk = storage and storage.storage_filesystem.type_name == "local"
        return Path(storage.trial_fs_path if storage and on_disk else self.logdir, "run")

    def setup(self, config: dict[str, Any]) -> None:
        # Training starts at the first step, since Tune may load a checkpoint before that.
        self._driver: Driver | None = None
        accept_sigterm()
        self._held = contextlib.ExitStack()
        self._spares: dict[str, list[Any]] = {}
        # The evaluator also serves later trials in this process, and ends by itself when this process does.
        self._evaluator = EvaluatorProcess()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        return True

    def _lock(self) -> None:
        """When Tune moves a paused trial to another actor, the first may not have let go yet."""
        deadline = time.monotonic() + HANDOVER_SECONDS
        while True:
            try:
                self._held.callback(FolderLock(self.run_folder).close)
                return
            except JobError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def _start(self) -> Driver:
        job, path = self.job_of(self.config), self.run_folder
        self._lock()
        index = self._held.enter_context(_env_indices(self._trials_folder / ".env_index", job))
        prepared = prepare_resume(path, job, index) if has_checkpoint(path) else prepare(job, index)
        # The server stops on the very step, while schedules go on following the whole budget.
        stop = job.stop.model_copy(update={"pause_steps": self.pause_steps})
        plan = dataclasses.replace(prepared.plan, job=prepared.plan.job.model_copy(update={"stop": stop}))
        prepared = prepared._replace(plan=plan)
        self._held.enter_context(working_in(job.workdir))
        self._held.enter_context(compute_threads(job, plan.architecture.needs_torch))
        team = LocalTeam(plan) if already_reached(prepared) else team_for(plan, self._spares)
        if job.workers and job.evaluates:
            self._evaluator.start()
        self._driver = Driver(path, prepared, team, evaluator_for(plan, self._evaluator))
        self._conclusion: Generator[Status, None, None] | None = None
        self._report: dict[str, Any] = {}
        self._held.enter_context(stop_requests()).on_signal = self._on_signal
        self._driver.start()
        return self._driver

    @property
    def _trials_folder(self) -> Path:
        return self.run_folder.parents[1]

    def step(self) -> dict[str, Any]:
        try:
            self._stepping = True
            driver = self._driver or self._start()
            result = self._step(driver)
            self._stepping = False
            if driver.interrupted:
                self._on_signal()
            return result
        except Exception as error:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                self._finish(error)
            self.cleanup()
            raise

    def _on_signal(self) -> None:
        """A signal that reaches this process was sent to all, so Tune may never get to stop the trial."""
        if self._driver:
            self._driver.interrupt()
            if not self._stepping:
                self.cleanup()
                sys.exit(1)

    def _step(self, driver: Driver) -> dict[str, Any]:
        began, done = time.monotonic(), False
        notices: list[str] = []
        while not (done or driver.interrupted):
            status = next(self._conclusion, None) if self._conclusion else self._train(driver)
            done = bool(self._conclusion and not status)
            if status:
                self._status, notices = status, notices + status.notices
                self._report = (status.reports or [self._report])[-1]
                patience = (
                    self.shortest_step_seconds if status.reports and not self._conclusion else LONGEST_STEP_SECONDS
                )
                if time.monotonic() - began >= patience:
                    break
        if driver.interrupted:
            return {}
        result = {"return_mean": None} | self._report | {"steps": self._status.steps, "seconds": self._status.seconds}
        if done:
            self._finish()
            if driver.summary["status"] != "finished":
                raise RunFailed("the parameter server was lost as the trial ended")
            kept = ("steps", "seconds", "return_mean", "reward_per_step", "stop_reason")
            result |= (
                {key: driver.summary[key] for key in kept} | {"done": True} | _scores(driver, self.by_last_weights)
            )
            self.cleanup()
        score = result.get("reward_per_step" if driver.job.continuing else "return_mean")
        result["score"] = math.nan if score is None else score
        return result | {"run_folder": str(driver.path), "notices": "\n".join(notices)}

    def _train(self, driver: Driver) -> Status | None:
        if status := driver.step():
            if status.failure:
                raise RunFailed(status.failure)
            if reason := status.stop_reason:
                # A trial without a score could not be ranked, so stop.seconds does not cut its evaluation short.
                self._conclusion = driver.conclude(reason, bounded=False, report_last=self.by_last_weights)
        return status

    def _finish(self, failure: Exception | None = None) -> None:
        driver, self._driver = self._driver, None
        if driver:
            if self._conclusion and inspect.getgeneratorstate(self._conclusion) != inspect.GEN_CLOSED:
                driver.interrupt()
                self._conclusion.close()
            driver.finish(failure)

    def cleanup(self) -> None:
        with self._held:
            self._finish()

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """A checkpoint is a run folder without metrics, which `load_policy` and `evaluate` can read."""
        if self._driver:
            self._driver.save()
        copy_with_replay(self.run_folder, Path(checkpoint_dir))
        if has_checkpoint(self.run_folder, "best"):
            copy_checkpoint(self.run_folder, Path(checkpoint_dir), "best")
        shutil.copy(self.run_folder / JOB, checkpoint_dir)

    def load_checkpoint(self, checkpoint: Any) -> None:
        self.cleanup()
        with self._held:
            self._lock()
            copy_with_replay(Path(checkpoint), self.run_folder)
            if has_checkpoint(Path(checkpoint), "best"):  # This trial may have a better one of its own.
                copy_checkpoint(Path(checkpoint), self.run_folder, "best", "contender")


def _scores(driver: Driver, by_last_weights: bool) -> dict[str, Any]:
    """The score is None if no episode has ended, in training or in evaluation, or if the evaluation failed."""
    best, job = driver.summary["best"], driver.job
    if driver.summary["final_evaluation"] != "done" or not (
        driver.summary["episodes"] or job.continuing or best["episodes"] > best["cut_short"]
    ):
        return {"evaluation_score": None, "evaluation_actions": None}
    score = driver.evaluations.last_weights.get("evaluation_score", best["score"]) if by_last_weights else best["score"]
    return {"evaluation_score": score, "evaluation_actions": best["actions"]}


@contextlib.contextmanager
def _env_indices(file: Path, job: Job) -> Iterator[int]:
    """The start of the lowest range of `env_index` that no live trial has: each locks those bytes of a file."""
    needed = env_indices(job)
    with file.open("a") as locks:
        for first in count(0, needed.step):
            try:
                fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, needed.stop, first)
            except (BlockingIOError, PermissionError):
                continue
            yield first
            return
