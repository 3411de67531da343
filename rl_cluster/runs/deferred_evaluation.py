"""The final evaluation of a run that a signal or a crash ended, done by the next command that wants its policy."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from rl_cluster.envs.loading import working_in
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.evaluation.evaluator import Evaluator
from rl_cluster.evaluation.process import EvaluatorProcess
from rl_cluster.job_file import PYTHON_OBJECT, read_settings
from rl_cluster.runs.evaluation_manager import EvaluationManager
from rl_cluster.runs.preparation import reopen, stored_job
from rl_cluster.runs.run_folder import JOB, FolderLock, read_summary, write_summary
from rl_cluster.runs.selection import final_evaluation_is_due
from rl_cluster.runs.storage import RECEIPT, keeping_receipt
from rl_cluster.training.team import POLL_SECONDS
from rl_cluster.training.threads import compute_threads


def evaluate_if_due(path: Path, given: dict[str, Any]) -> list[str]:
    """Returns what went wrong, if anything. `given` may hold what the run folder cannot: Python objects and paths."""
    if not final_evaluation_is_due(path):
        return []
    try:
        lock = FolderLock(path)
    except JobError:  # The run is still training, or its folder is read-only.
        return []
    print(f"doing the final evaluation that {path} was left without", file=sys.stderr, flush=True)
    stored = read_settings(path / JOB)
    again = {key: value for key, value in given.items() if key == "workdir" or PYTHON_OBJECT in repr(_at(stored, key))}
    try:
        with contextlib.closing(lock), keeping_receipt(path):
            return _conclude(path, again)
    except (JobError, RunFailed, OSError) as error:
        return [f"the run's final evaluation could not be done: {error}"]


def _at(settings: Any, key: str) -> Any:
    for name in key.split("."):
        settings = settings.get(name) if isinstance(settings, dict) else None
    return settings


def _conclude(path: Path, overrides: dict[str, Any]) -> list[str]:
    plan, checkpoint = reopen(path, stored_job(path, overrides, trains=False))
    # A simulator that hangs must not keep the user from the policy, so it gets a process of its own, unless it
    # depends on Python objects that may not be able to leave this one.
    supervised = plan.job.workers or not overrides.keys() - {"workdir"}
    with (
        working_in(plan.job.workdir),
        compute_threads(plan.job, plan.architecture.needs_torch),
        EvaluatorProcess().assign(plan, {}) if supervised else contextlib.nullcontext(Evaluator(plan)) as evaluator,
        contextlib.closing(EvaluationManager(path, plan, evaluator, checkpoint.snapshot)) as evaluations,
    ):
        for _ in evaluations.conclude(checkpoint.snapshot, bounded=False):
            evaluator.wait(POLL_SECONDS)
        evaluations.save()
    summary = read_summary(path) | {"best": evaluations.best, "final_evaluation": evaluations.outcome}
    # Nobody held the lock, so the run's driver was killed, unless this is a copy of a run that trains elsewhere.
    if summary["status"] == "running" and not any((folder / RECEIPT).exists() for folder in (path, path.parent)):
        summary |= {"status": "interrupted", "stop_reason": "signal", "workers": 0}
    write_summary(path, summary)
    return [incident["message"] for incident in evaluations.incidents]
