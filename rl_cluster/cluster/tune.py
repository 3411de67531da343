"""Runs a sweep's rung trials as Ray Tune trials, in processes that stay warm from one to the next."""

import contextlib
import logging
import math
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic
from typing import Any
from unittest.mock import patch

import gymnasium
import ray
from ray import cloudpickle, tune

from rl_cluster.cluster.capacity import live_nodes, may_grow, shortage
from rl_cluster.cluster.ray_team import PATIENCE_SECONDS, PLACING_SECONDS
from rl_cluster.cluster.trainable import DRIVER_BYTES, Trainable
from rl_cluster.envs.loading import working_in
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.job import Job
from rl_cluster.runs.run_folder import SUMMARY, read_summary, write_summary
from rl_cluster.service.handover import collect_from_driver
from rl_cluster.service.ray_patches import plain_trial_actors
from rl_cluster.sweeps.schedule import due
from rl_cluster.sweeps.sweep_folder import Outcome, RungTrial, Sweep
from rl_cluster.sweeps.watch import Watcher

TUNE_VARIABLES = {
    # The run folders hold the metrics, and Tune's TensorBoard logger would import torch.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),
    "RAY_AIR_NEW_OUTPUT": "0",
}
AUTOSCALING_QUEUE = 16


class _RungTrainable(Trainable):
    shortest_step_seconds = 0.5

    @classmethod
    def job_of(cls, config: dict[str, Any]) -> Job:
        """The job may name the user's classes, and environments that only their script has registered."""
        sys.path += [entry for entry in config["path"] if entry not in sys.path]
        collect_from_driver()
        with working_in(config["workdir"]):
            job, specs = pickle.loads(config["job"])
        gymnasium.registry.update({spec.id: spec for spec in specs if spec.id not in gymnasium.registry})
        return job

    @property
    def run_folder(self) -> Path:
        return Path(self.config["folder"])

    @property
    def _trials_folder(self) -> Path:
        return self.run_folder.parent

    def step(self) -> dict[str, Any]:
        self.pause_steps, self.by_last_weights = self.config["milestone"], self.config["by_last_weights"]
        try:
            return super().step()
        except (JobError, RunFailed, OSError) as error:  # Raised, it would cost the warm process too.
            return {"done": True, "error": str(error)}


class _Over(Exception):
    """Leaves Tune's loop, which then stops every trial, and each saves."""


class _Dispatcher(tune.search.Searcher):
    """Hands Tune the rung trials that are due."""

    def __init__(self, sweep: Sweep, specs: list[Any]) -> None:
        super().__init__()
        self.sweep, self.specs = sweep, specs
        self.rung_trials: dict[str, RungTrial] = {}
        self._due: Iterator[RungTrial] = due(sweep)

    def suggest(self, trial_id: str) -> Any:
        if len(self.rung_trials) >= (self.sweep.design.tune.concurrent or math.inf):
            return None
        busy = {rung_trial.trial for rung_trial in self.rung_trials.values()}
        rung_trial = next((item for item in self._due if item.trial not in busy), None)
        if rung_trial is None:
            return None
        self.rung_trials[trial_id] = rung_trial
        job = self.sweep.settled_job(rung_trial.configuration, rung_trial.seed)
        folder = self.sweep.path / rung_trial.trial
        place: dict[str, Any] = {"folder": str(folder), "workdir": job.workdir, "path": sys.path}
        # A population copies the last weights of its leaders, so those are the ones to compare.
        place["by_last_weights"] = bool(rung_trial.milestone) and self.sweep.design.tune.scheduler == "pbt"
        return place | {"milestone": rung_trial.milestone, "job": cloudpickle.dumps((job, self.specs))}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`_Follower` records it, since only a callback can see why a trial died."""

    def ended(self, trial_id: str, outcome: Outcome) -> RungTrial:
        rung_trial = self.rung_trials.pop(trial_id)
        self.sweep.record(rung_trial, outcome)
        self._due = due(self.sweep)
        return rung_trial

    def save(self, checkpoint_path: str) -> None:
        """The sweep folder is the only record."""
        Path(checkpoint_path).touch()


class _Follower(tune.Callback):
    def __init__(self, dispatcher: _Dispatcher, watcher: Watcher, stopping: Callable[[], Any]) -> None:
        self.dispatcher, self.watcher, self.stopping = dispatcher, watcher, stopping
        self._heard_at, self._told = monotonic(), False

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        self._heard_at, self._told = monotonic(), False
        self.watcher.heard(self.dispatcher.rung_trials[trial.trial_id], result)
        if "error" in result:
            self._end(trial, {"error": result["error"]})
        elif result["done"]:
            kept = {key: result[key] for key in ("steps", "seconds", "return_mean", "stop_reason")}
            self._end(trial, kept | {"score": result["evaluation_score"], "actions": result["evaluation_actions"]})

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        if (rung_trial := self.dispatcher.rung_trials.get(trial.trial_id)) and not self.stopping():
            cause = trial.get_pickled_error() or trial.get_error()
            error = str(cause) if isinstance(cause, ray.exceptions.RayTaskError) else "the trial's process died"
            folder = self.dispatcher.sweep.path / rung_trial.trial
            if (folder / SUMMARY).exists():
                write_summary(folder, read_summary(folder) | {"status": "failed", "error": error, "workers": 0})
            self._end(trial, {"error": error})

    def _end(self, trial: Any, outcome: Outcome) -> None:
        self.watcher.ended(self.dispatcher.ended(trial.trial_id, outcome), outcome)

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        dispatcher = self.dispatcher
        if self.stopping() or not (dispatcher.rung_trials or any(due(dispatcher.sweep))):
            if self.stopping():  # Now, in case the signal has ended Ray too and the next call to it ends this process.
                self.watcher.publish("interrupted")
            raise _Over
        self.watcher.refresh()
        if (waited := monotonic() - self._heard_at) > PLACING_SECONDS and not self.watcher.running:
            lacks = [_lack(dispatcher.sweep.job(item.configuration)) for item in dispatcher.rung_trials.values()]
            if lacks and all(lacks) and waited > PATIENCE_SECONDS:
                raise RunFailed(f"waited {PATIENCE_SECONDS:.0f} s for nodes to join: {lacks[0]}")
            if lacks and all(lacks) and not self._told:
                self.watcher.say(f"the trials wait for nodes to join, for at most {PATIENCE_SECONDS:.0f} s: {lacks[0]}")
                self._told = True


def _lack(job: Job) -> str | None:
    """Why one trial of this job would not fit, even with nothing else running."""
    own = ray.get_runtime_context().get_node_id()
    here = next(node["Resources"] for node in live_nodes() if node["NodeID"] == own)
    if here.get("memory", 0) < DRIVER_BYTES:
        return f"a trial's driver needs {DRIVER_BYTES // 10**6} MB on this node, and Ray has less"
    if job.workers:
        return shortage(job)
    for kind, each in (("CPU", job.cpus_per_worker), ("GPU", job.gpus_per_worker)):
        if each > here.get(kind, 0):
            return f"workers: 0 needs {each:g} {kind}s on this node, which has {here.get(kind, 0):g}; set workers: 1"
    return None


def check_room(jobs: list[Job]) -> None:
    for job in {(job.workers, job.cpus_per_worker, job.gpus_per_worker): job for job in jobs}.values():
        if (lack := _lack(job)) and not (job.workers and may_grow()):
            raise JobError(lack)


def run_rung_trials(sweep: Sweep, specs: list[Any], watcher: Watcher, stopping: Callable[[], Any]) -> None:
    """Returns when nothing is due, or when `stopping` says so and the running trials have saved."""
    dispatcher, job = _Dispatcher(sweep, specs), sweep.design.jobs[0]
    # A trial that ends hands its process on only if another is already waiting.
    room = math.ceil(ray.cluster_resources().get("CPU", 1) / (job.worker_range[0] * job.cpus_per_worker))
    variables = TUNE_VARIABLES | {"TUNE_MAX_PENDING_TRIALS_PG": str(max(room, AUTOSCALING_QUEUE * may_grow(), 2))}
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.dict(os.environ, variables),
        plain_trial_actors(),
        patch.object(logging.getLogger("ray.tune"), "handlers", [logging.NullHandler()]),
        patch.object(logging.getLogger("ray.tune"), "propagate", False),
        contextlib.suppress(_Over),
    ):
        tune.run(
            _RungTrainable,
            search_alg=dispatcher,
            num_samples=-1,
            callbacks=[_Follower(dispatcher, watcher, stopping)],
            reuse_actors=True,
            storage_path=scratch,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )
