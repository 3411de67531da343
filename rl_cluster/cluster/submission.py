"""Checks a job on the user's machine, so that a mistake costs no trip to the cluster."""

import contextlib
import sys
from pathlib import Path
from typing import Any, NamedTuple

from rl_cluster.cluster.shipping import SHIPPED_CODE
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.job import Job
from rl_cluster.job_file import dump_job, make_job, read_settings, with_overrides

INIT_FROM = ".init_from"


class Submission(NamedTuple):
    job: Job
    files: dict[str, bytes]  # To send beside the user's folder.


def whole_job(settings: dict[str, Any], overrides: dict[str, Any]) -> tuple[Job, Any]:
    """The job, and its design if it is a sweep."""
    if with_overrides(settings, overrides).get("tune") is None:
        return make_job(with_overrides(settings, overrides)), None
    from rl_cluster.sweeps.folder import design_for

    design = design_for(settings, overrides, None)
    return design.whole, design


def checked(path: str | None, overrides: dict[str, Any]) -> Submission:
    settings = read_settings(path) if path else {}
    job, design = whole_job(settings, overrides)
    from rl_cluster.runs.checkpoints import load_checkpoint
    from rl_cluster.runs.preparation import prepare

    try:
        with contextlib.redirect_stdout(sys.stderr):
            if design:
                from rl_cluster.cluster.sweeping import check_environments

                check_environments(design)
            else:
                prepare(job.model_copy(update={"gpus_per_worker": 0}))
    except (JobError, RunFailed) as error:
        if not (job.pip and any(sign in str(error) for sign in ("No module named", "no module", "extra"))):
            raise
        print("the environment needs the job's pip packages, so the cluster will check it", file=sys.stderr)
    # The keys go as the user gave them, so that the defaults are the head's.
    files = {"job.yaml": dump_job(with_overrides(settings, overrides)).encode()}
    if job.init_from:
        checkpoint = load_checkpoint(Path(job.init_from)).path
        for file in checkpoint.iterdir():
            files[f"{SHIPPED_CODE.name}/{INIT_FROM}/checkpoints/{checkpoint.name}/{file.name}"] = file.read_bytes()
    return Submission(job, files)
