"""A sweep from start to end. Ray is imported only once the design has passed, and only if work is missing."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_cluster.errors import Interrupted, JobError, RunFailed
from rl_cluster.runs.mirror import check_storage, mirrored
from rl_cluster.runs.run_folder import FolderLock, new_folder, read_summary, refuse_if_taken, write_summary
from rl_cluster.runs.signals import stop_requests
from rl_cluster.sweeps.checking import check_environments
from rl_cluster.sweeps.schedule import draw_samples, due
from rl_cluster.sweeps.sweep_folder import Sweep, design_for, is_sweep
from rl_cluster.sweeps.watch import Watcher


def _train(sweep: Sweep, specs: list[Any], watcher: Watcher, stopping: Callable[[], Any]) -> None:
    from rl_cluster.cluster.abandonable import RayEnded, while_ray_lasts
    from rl_cluster.cluster.tune import run_rung_trials

    try:
        while_ray_lasts(lambda: run_rung_trials(sweep, specs, watcher, stopping), stopping)
    except RayEnded as ended:
        if not stopping():
            raise RunFailed(str(ended)) from None


def _mark_interrupted(trial: Path) -> None:
    """Updates the summary of a trial that the signal ended before it could write its own."""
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
        check_storage(design.as_job, out)
        sweep = Sweep(design, out if continued else None)
        draw_samples(sweep)
        idle = continued and not any(due(sweep))
        specs = [] if idle else check_environments(design, sweep.choices)
        request = stack.enter_context(stop_requests())
        if not idle:
            from rl_cluster.cluster.startup import ray_running

            stack.enter_context(ray_running(design.as_job, address))
            from rl_cluster.cluster.tune import check_room

            check_room(design.jobs)
        if not continued:
            sweep.path = out or new_folder(design.as_job, "sweep")
            stack.callback(FolderLock(sweep.path).close)
            refuse_if_taken(sweep.path)
        stack.enter_context(mirrored(design.as_job, sweep.path, request))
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
