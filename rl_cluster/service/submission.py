"""Checks a job on the user's machine, so that a mistake costs no trip to the cluster."""

import contextlib
import math
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from rl_cluster.errors import JobError, RunFailed
from rl_cluster.job import Job
from rl_cluster.job_file import PATH_KEYS, dump_job, read_settings, readers_within, with_overrides
from rl_cluster.job_loading import make_job
from rl_cluster.methods.table import is_users_own
from rl_cluster.runs.run_folder import JOB, SUMMARY, read_summary
from rl_cluster.runs.storage import Source
from rl_cluster.runs.store import refuse_password
from rl_cluster.service.handover import listed_values
from rl_cluster.service.shipping import SHIPPED_CODE

INIT_FROM = ".init_from"


class Submission(NamedTuple):
    job: Job
    files: dict[str, bytes]  # To send beside the user's folder.


def _job_and_design(settings: dict[str, Any], overrides: dict[str, Any], folder: Path | None = None) -> tuple[Job, Any]:
    """The design is None unless the job is a sweep."""
    from rl_cluster.sweeps.sweep_folder import design_for

    given = with_overrides(settings, overrides)
    refuse_password(str(given.get("storage")))
    if given.get("tune") is None:
        return make_job(given), None
    design = design_for(settings, overrides, folder)
    if "init_from" in design.tune.space:
        raise JobError("tune: submit sends one checkpoint, so init_from cannot be an axis; submit a sweep for each")
    return design.as_job, design


def _names_own_method(settings: dict[str, Any]) -> bool:
    tune = settings.get("tune")
    axis = tune["space"].get("algorithm") if isinstance(tune, dict) and isinstance(tune.get("space"), dict) else None
    names = axis.get("choice") if isinstance(axis, dict) else axis
    return any(is_users_own({"algorithm": name}) for name in [settings.get("algorithm"), *(names or ())])


def checked_resume(source: Source, overrides: dict[str, Any]) -> Job:
    """Checks a continuation here, because a refusal on the head would mark the run as failed."""
    from rl_cluster.runs.preparation import stored_job
    from rl_cluster.sweeps.sweep_folder import INDEX, is_sweep, refuse_changed_variables

    files, new_limits = source.files(), any(key.partition(".")[0] == "stop" for key in overrides)
    if JOB not in files:
        raise JobError(f"{source.name} has no run to continue; submit its job again")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, source.name)
        for file in files:
            if file in (JOB, INDEX, SUMMARY) or (new_limits and re.fullmatch(rf"\d+-seed\d+/{SUMMARY}", file)):
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).write_bytes(source.read(file))
        try:
            settings = with_overrides(read_settings(folder / JOB), overrides)
            if _names_own_method(settings):  # Its code is on the head, which alone can check its keys.
                common = set(Job.job_keys()) - {"algorithm", "tune"}
                refuse_password(str(settings.get("storage")))
                return make_job({"env": "any"} | {key: settings[key] for key in settings.keys() & common})
            if is_sweep(folder):
                job, design = _job_and_design(read_settings(folder / JOB), overrides, folder)
                refuse_changed_variables(design, folder, job.env_vars)  # Unlisted variables take the head's values.
                return job
            job = stored_job(folder, overrides)
        except JobError as error:
            raise JobError(str(error).replace(f"{scratch}/", "")) from None
        refuse_password(job.storage)
        if overrides and SUMMARY in files and (done := read_summary(folder))["status"] == "finished":
            spent = [key for key in ("steps", "seconds") if done[key] >= (getattr(job.stop, key) or math.inf)]
            if spent or (done["stop_reason"] != "callback" and job.stop == stored_job(folder, {}, trains=False).stop):
                key = f"stop.{spent[0] if spent else done['stop_reason']}"
                raise JobError(f"this run has already reached {key}; raise it, or set {key}=null")
    return job


def checked(path: str | None, overrides: dict[str, Any]) -> Submission:
    settings = read_settings(path) if path else {}
    job, design = _job_and_design(settings, overrides)
    listed_values(job)
    from rl_cluster.runs.checkpoints import load_checkpoint
    from rl_cluster.runs.preparation import prepare

    try:
        with contextlib.redirect_stdout(sys.stderr):
            if unset := sorted(job.variables().keys() - os.environ.keys()):
                print(f"{unset[0]} is not set here, so the cluster will check the environment")
            elif design:
                from rl_cluster.sweeps.checking import check_environments
                from rl_cluster.sweeps.choices import Choices

                check_environments(design, Choices())
            else:
                prepare(job, only_checks=True)
    except (JobError, RunFailed) as error:
        if not (job.pip and any(sign in str(error) for sign in ("No module named", "no module", "extra"))):
            raise
        print("the environment needs the job's pip packages, so the cluster will check it", file=sys.stderr)
    # The keys go as the user gave them, so that the defaults are the head's.
    paths = {key: getattr(job, key) for key in PATH_KEYS if key in overrides}  # The head cannot resolve them.
    if readers := readers_within(Path(job.workdir), job.readers):  # The head cannot see who may enter this folder.
        overrides = overrides | {"readers": readers}
    files = {JOB: dump_job(with_overrides(settings, overrides | paths)).encode()}
    if job.init_from:
        checkpoint = load_checkpoint(Path(job.init_from)).path
        for file in checkpoint.iterdir():
            files[f"{SHIPPED_CODE.name}/{INIT_FROM}/checkpoints/{checkpoint.name}/{file.name}"] = file.read_bytes()
    return Submission(job, files)
