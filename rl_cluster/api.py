"""What Python programs and the commands call."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from rl_cluster.cluster.teams import team_for
from rl_cluster.envs.loading import working_in
from rl_cluster.errors import Interrupted, JobError
from rl_cluster.job import Job
from rl_cluster.job_file import load_job, read_settings
from rl_cluster.runs.checkpoints import Checkpoint
from rl_cluster.runs.display import Display
from rl_cluster.runs.driver import Driver
from rl_cluster.runs.evaluation import score_policy
from rl_cluster.runs.folder import JOB, FolderLock, new_folder, read_metrics, read_summary, refuse_if_taken
from rl_cluster.runs.mirror import check_storage, mirrored
from rl_cluster.runs.policies import policy_of
from rl_cluster.runs.preparation import (
    Prepared,
    already_reached,
    free_env_index,
    prepare,
    prepare_resume,
    reopen,
    stored_job,
)
from rl_cluster.runs.signals import stop_requests
from rl_cluster.runs.video import record_video
from rl_cluster.sweeps.folder import is_sweep
from rl_cluster.training.plan import Plan
from rl_cluster.training.team import LocalTeam, Team
from rl_cluster.training.threads import compute_threads

Location = str | PathLike[str]


@dataclass(frozen=True)
class Run:
    path: Path

    @property
    def summary(self) -> dict[str, Any]:
        return read_summary(self.path)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.path)

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    job: Location | None = None,
    *,
    out: Location | None = None,
    address: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Trains a job file, or `settings` alone, or the file with those keys replaced."""
    return train_job(load_job(job, settings), out, address, progress)


def train_job(job: Job, out: Location | None, address: str | None, progress: bool) -> Run:
    if out is not None:
        refuse_if_taken(Path(out))
    check_storage(job, None if out is None else Path(out))
    prepared = prepare(job)
    with contextlib.ExitStack() as stack:

        def claim() -> Path:
            path = new_folder(job, job.algorithm) if out is None else Path(out).absolute()
            stack.enter_context(contextlib.closing(FolderLock(path)))
            refuse_if_taken(path)
            return path

        return _drive(prepared, claim, address, progress)


def tune(
    job: Location | None = None,
    *,
    out: Location | None = None,
    address: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Runs the job's `tune` section. The result's summary has the `ranking`, best first."""
    return tune_job(job, settings, out, address, progress)


def tune_job(
    job: Location | None, overrides: dict[str, Any], out: Location | None, address: str | None, progress: bool
) -> Run:
    from rl_cluster.cluster.sweeping import run_sweep

    folder = None if out is None else Path(out).absolute()
    return Run(run_sweep(read_settings(job) if job else {}, overrides, folder, address, progress))


def resume(path: Location, *, address: str | None = None, progress: bool = True, **settings: Any) -> Run:
    """Continues a run or a sweep, with those keys replaced."""
    return resume_run(path, settings, address, progress)


def resume_run(path: Location, overrides: dict[str, Any], address: str | None, progress: bool) -> Run:
    folder = Path(path).absolute()
    if is_sweep(folder):
        return tune_job(folder / JOB, overrides, folder, address, progress)
    job = stored_job(folder, overrides)
    with contextlib.closing(FolderLock(folder)):
        check_storage(job, folder)
        prepared = prepare_resume(folder, job)
        if reason := already_reached(prepared):
            if overrides:
                raise JobError(f"this run has already reached stop.{reason}; raise it, or set stop.{reason}=null")
            # Nothing is left to train, but a crash may have come before the summary said so.
            with mirrored(job, folder):
                Driver(folder, prepared, LocalTeam(prepared.plan)).run(lambda status: None)
            return Run(folder)
        return _drive(prepared, lambda: folder, address, progress)


@contextlib.contextmanager
def _team(plan: Plan, address: str | None) -> Iterator[Team]:
    if not plan.job.workers:
        if address:
            raise JobError("workers: 0 trains in this process, so it cannot use a cluster address")
        yield team_for(plan)
        return
    from rl_cluster.cluster.startup import ray_running

    with ray_running(plan.job, address):
        yield team_for(plan)


def _drive(prepared: Prepared, claim: Callable[[], Path], address: str | None, progress: bool) -> Run:
    """`claim` gives the folder. It comes last, so that a job that is refused leaves nothing behind."""
    plan = prepared.plan
    with stop_requests() as request, _team(plan, address) as team, contextlib.ExitStack() as stack:
        driver = Driver(claim(), prepared, team)
        request.on_signal = driver.interrupt
        if request.signal_number:
            driver.interrupt()
        stack.enter_context(mirrored(plan.job, driver.path, request))
        stack.enter_context(working_in(plan.job.workdir))
        stack.enter_context(compute_threads(plan.job, plan.architecture.needs_torch))
        driver.run(stack.enter_context(contextlib.closing(Display(plan))) if progress else lambda status: None)
    if request.signal_number:
        raise Interrupted(request.signal_number, driver.path)
    return Run(driver.path)


def open_run(path: Location, overrides: dict[str, Any], best: bool) -> tuple[Plan, Checkpoint]:
    folder = Path(path).absolute()
    if is_sweep(folder):
        trial = min(folder.glob("*/checkpoints"), default=folder / "TRIAL/checkpoints").parent
        raise JobError(f"{folder} is a sweep; name the folder of one of its trials, such as {trial}")
    return reopen(folder, stored_job(folder, overrides), "best" if best else "latest", free_env_index(folder))


def evaluate(
    path: Location,
    episodes: int | None = None,
    *,
    best: bool = False,
    greedy: bool = True,
    seed: int = 0,
    video: Location | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Scores a run's latest policy, or its best, and can film it. `settings` can change the environment."""
    file = None if video is None else Path(video).absolute()
    if episodes is not None:
        settings = settings | {"evaluation.episodes": episodes}
    plan, checkpoint = open_run(path, settings, best)
    job = plan.job
    with working_in(job.workdir), compute_threads(job, plan.architecture.needs_torch):
        if file:
            record_video(plan, policy_of(checkpoint, job.workdir, seed), file, greedy, seed)
        result = score_policy(plan, policy_of(checkpoint, job.workdir, seed), job.evaluation.episodes, greedy, seed)
    source = {"checkpoint": checkpoint.path.name, "steps": checkpoint.snapshot.record["steps"]}
    return result | source | {"skipped_checkpoints": checkpoint.skipped}
