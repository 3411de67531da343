"""A sweep from start to end. Ray is imported only once the design has passed, and only if work is missing."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_cluster.errors import Interrupted, JobError, RunFailed, import_extra
from rl_cluster.job import Job
from rl_cluster.presets import METHOD_KEYS
from rl_cluster.runs.folder import FolderLock, new_folder, read_summary, refuse_if_taken, write_summary
from rl_cluster.runs.mirror import check_storage, mirrored
from rl_cluster.runs.preparation import prepare
from rl_cluster.runs.signals import stop_requests
from rl_cluster.sweeps.design import Design
from rl_cluster.sweeps.folder import Sweep, design_for, is_sweep
from rl_cluster.sweeps.schedule import draw_samples, due
from rl_cluster.sweeps.watch import Watcher


def check_environments(design: Design) -> list[Any]:
    """Tries out each environment and network in the design, and returns the environments' registrations.

    One that crashes is left to fail as a trial, so that the others still run.
    """

    def shape(job: Job) -> str:
        return repr([item for item in job if not (item[0] in METHOD_KEYS and isinstance(item[1], float))])

    if design.tune.search == "optuna":
        import_extra("optuna", "search: optuna", "optuna")
    specs, crashes = [], []
    for job in {shape(job): job for job in design.jobs}.values():
        try:
            plan = prepare(job.model_copy(update={"gpus_per_worker": 0})).plan
            specs += [plan.task.spec, plan.for_evaluation().task.spec]
        except RunFailed as error:
            crashes.append(error)
    if not specs:
        raise crashes[0]
    if crashes:
        print(f"some trials will fail: {crashes[0]}", file=sys.stderr)
    return list({spec.id: spec for spec in specs if spec and spec.entry_point}.values())


def _train(sweep: Sweep, specs: list[Any], watcher: Watcher, stopping: Callable[[], Any]) -> None:
    from rl_cluster.cluster.abandonable import RayEnded, while_ray_lasts
    from rl_cluster.cluster.tune import run_legs

    try:
        while_ray_lasts(lambda: run_legs(sweep, specs, watcher, stopping), stopping)
    except RayEnded as ended:
        if not stopping():
            raise RunFailed(str(ended)) from None


def _mark_interrupted(trial: Path) -> None:
    """For a trial that the signal ended before it could say so itself."""
    with contextlib.suppress(JobError), contextlib.closing(FolderLock(trial)):
        if (summary := read_summary(trial))["status"] == "running":
            write_summary(trial, summary | {"status": "interrupted", "stop_reason": "signal", "workers": 0})


def run_sweep(
    settings: dict[str, Any], overrides: dict[str, Any], out: Path | None, address: str | None, progress: bool
) -> Path:
    """Does the work that the folder lacks. A sweep that is refused leaves nothing behind."""
    with contextlib.ExitStack() as stack:
        if continued := out is not None and is_sweep(out):
            stack.callback(FolderLock(out).close)
        elif out:
            refuse_if_taken(out)
        design = design_for(settings, overrides, out)
        check_storage(design.whole, out)
        sweep = Sweep(design, out if continued else None)
        draw_samples(sweep)
        idle = continued and not any(due(sweep))
        specs = [] if idle else check_environments(design)
        request = stack.enter_context(stop_requests())
        if not idle:
            from rl_cluster.cluster.startup import ray_running

            stack.enter_context(ray_running(design.whole, address))
            from rl_cluster.cluster.tune import check_room

            check_room(design.jobs)
        if not continued:
            sweep.path = out or new_folder(design.whole, "sweep")
            stack.callback(FolderLock(sweep.path).close)
            refuse_if_taken(sweep.path)
        stack.enter_context(mirrored(design.whole, sweep.path, request))
        stack.callback(sweep.make_trials_movable)
        sweep.save_job()
        sweep.save_index()
        watcher = stack.enter_context(contextlib.closing(Watcher(sweep, progress, request.say)))
        try:
            if not idle:
                _train(sweep, specs, watcher, lambda: request.signal_number)
            if request.signal_number:
                raise Interrupted(request.signal_number, sweep.path)
            watcher.publish("finished")
            if not watcher.rows[0]["rank"]:
                raise RunFailed(f"no configuration in {sweep.path} can be ranked: {watcher.rows[0]['status']}")
        except KeyboardInterrupt:
            watcher.publish("interrupted")
            for trial in list(watcher.running):
                _mark_interrupted(sweep.path / trial)
            raise
        except Exception as error:
            with contextlib.suppress(OSError):
                watcher.publish("failed", str(error))
            raise
    return sweep.path
