"""What Python programs and the commands call."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from rl_cluster.cluster.roles import evaluator_for, team_for
from rl_cluster.envs.loading import working_in
from rl_cluster.errors import Interrupted, JobError
from rl_cluster.evaluation.evaluator import Evaluator
from rl_cluster.evaluation.process import AnyEvaluator, EvaluatorProcess
from rl_cluster.evaluation.results import Request, episode_count, step_limit
from rl_cluster.job import Job
from rl_cluster.job_file import read_settings
from rl_cluster.job_loading import load_job
from rl_cluster.runs.deferred_evaluation import evaluate_if_due
from rl_cluster.runs.display import Display
from rl_cluster.runs.driver import Driver
from rl_cluster.runs.mirror import check_storage, mirrored
from rl_cluster.runs.preparation import (
    Prepared,
    already_reached,
    plan_to_evaluate,
    prepare,
    prepare_resume,
    stored_job,
)
from rl_cluster.runs.run_folder import JOB, FolderLock, new_folder, read_metrics, read_summary, refuse_if_taken
from rl_cluster.runs.saved_policy import policy_of
from rl_cluster.runs.selection import Wanted, final_evaluation_is_due, select_checkpoint
from rl_cluster.runs.signals import stop_requests
from rl_cluster.runs.video import record_video
from rl_cluster.sweeps.sweep_folder import is_sweep
from rl_cluster.training.local_team import LocalTeam
from rl_cluster.training.plan import Plan
from rl_cluster.training.team import Team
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
    job = prepared.plan.job
    with contextlib.ExitStack() as stack:

        def make_folder() -> Path:
            path = new_folder(job, job.algorithm_name.rpartition(":")[2]) if out is None else Path(out).absolute()
            stack.enter_context(contextlib.closing(FolderLock(path)))
            refuse_if_taken(path)
            return path

        return _drive(prepared, make_folder, address, progress)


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
        prepared = prepare_resume(folder, job, given=overrides)
        if not (reason := already_reached(prepared)):
            return _drive(prepared, lambda: folder, address, progress)
        evaluation_is_left = final_evaluation_is_due(folder) or read_summary(folder).get("final_evaluation") == "failed"
        if any(key.partition(".")[0] != "evaluation" for key in overrides) and not evaluation_is_left:
            raise JobError(f"this run has already reached stop.{reason}; raise it, or set stop.{reason}=null")
        # Nothing is left to train, but the final evaluation or the summary may not have been done.
        return _drive(prepared, lambda: folder, address, progress, trains=False)


@contextlib.contextmanager
def _roles(plan: Plan, address: str | None, trains: bool) -> Iterator[tuple[Team, AnyEvaluator]]:
    if address and not plan.job.workers:
        raise JobError("workers: 0 trains in this process, so it cannot use a cluster address")
    with EvaluatorProcess() as process, contextlib.ExitStack() as ray_stack:
        if not (trains and plan.job.workers):
            yield LocalTeam(plan), process.assign(plan, {}) if plan.job.workers else Evaluator(plan)
            return
        if plan.job.evaluates:  # The evaluator's imports use a core that is idle while this process imports Ray.
            process.start()
        from rl_cluster.cluster.abandonable import AbandonableTeam
        from rl_cluster.cluster.startup import ray_running

        embedded = ray_stack.enter_context(ray_running(plan.job, address))
        # A Ray of our own shuts down during the final evaluation, which does not need it.
        team = AbandonableTeam(team_for(plan), ray_stack.close if embedded else lambda: None)
        try:
            yield team, evaluator_for(plan, process)
        finally:
            team.wait_until_closed()


def _drive(
    prepared: Prepared, make_folder: Callable[[], Path], address: str | None, progress: bool, trains: bool = True
) -> Run:
    """`make_folder` is called last, so that a job that is refused leaves nothing behind."""
    plan = prepared.plan
    with stop_requests() as request, _roles(plan, address, trains) as roles, contextlib.ExitStack() as stack:
        driver = Driver(make_folder(), prepared, *roles)
        request.on_signal = driver.interrupt
        if request.signal_number:
            driver.interrupt()
        stack.enter_context(mirrored(plan.job, driver.path, request))
        stack.enter_context(working_in(plan.job.workdir))
        stack.enter_context(compute_threads(plan.job, plan.architecture.needs_torch))
        display = Display(plan, request.say) if progress else None
        driver.run(stack.enter_context(contextlib.closing(display)) if display else lambda status: None)
    if request.signal_number:
        raise Interrupted(request.signal_number, driver.path)
    return Run(driver.path)


def evaluate(
    path: Location,
    episodes: int | None = None,
    *,
    best: bool | None = None,
    latest: bool = False,
    checkpoint: int | None = None,
    greedy: bool | None = None,
    seed: int = 0,
    video: Location | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Scores a run's best policy, acting in the way that scored best, and can record a video of it.

    `settings` can change the environment.
    """
    folder, wanted = Path(path).absolute(), Wanted.of(best, latest, checkpoint)
    file = None if video is None else Path(video).absolute()
    if is_sweep(folder):
        trial = min(folder.glob("*/checkpoints"), default=folder / "TRIAL/checkpoints").parent
        raise JobError(f"{folder} is a sweep; name the folder of one of its trials, such as {trial}")
    overrides = settings if episodes is None else settings | {"evaluation.episodes": episodes}
    stored_job(folder, overrides, trains=False)  # A mistyped key is refused before anything is played.
    problems = evaluate_if_due(folder, settings) if wanted.is_best else []
    chosen = select_checkpoint(folder, wanted)
    plan = plan_to_evaluate(folder, overrides, chosen.checkpoint)
    job, stored = plan.job, chosen.checkpoint._replace(architecture=plan.architecture)
    greedy = chosen.greedy if greedy is None else greedy
    count = episode_count(job) if episodes is None else job.evaluation.episodes
    with working_in(job.workdir), compute_threads(job, plan.architecture.needs_torch):
        if file:
            record_video(plan, policy_of(stored, job.workdir, seed), file, greedy, seed)
        request = Request(stored.snapshot, greedy, count, seed, step_limit(job), env_calls=plan.env_calls)
        with contextlib.closing(Evaluator(plan)) as evaluator:
            result = evaluator.evaluate(request)
    source = {"checkpoint": stored.path.name, "steps": stored.snapshot.record["steps"]}
    notices = problems + chosen.notices + [f"this score may mislead: {caveat}" for caveat in result.caveats]
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
    notes = {"skipped_checkpoints": stored.skipped, "notices": notices}
    return result.as_dict(job.method.gamma) | source | notes
