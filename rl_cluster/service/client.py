"""The user's side of the service: runs as Ray jobs, and their folders on the head.

A run's id is that of its first Ray job. Each continuation is a further job, `ID.2`, `ID.3`, ….
"""

import json
import logging
import os
import re
import secrets
import shlex
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobSubmissionClient

from rl_cluster.errors import JobError, RunFailed
from rl_cluster.job import Job
from rl_cluster.job_file import parse_overrides
from rl_cluster.job_loading import make_job
from rl_cluster.runs.run_folder import JOB
from rl_cluster.runs.storage import READ_THREADS, Source, Stored
from rl_cluster.service.entry import CONTINUATION, LINK, VALUES_KEY
from rl_cluster.service.handover import listed_values
from rl_cluster.service.shipping import runtime_env
from rl_cluster.service.submission import Submission, checked_resume
from rl_cluster.variables import variables_in

SAVE_SECONDS = 60  # How long a stopped job may take to save before Ray kills it.
POLL_SECONDS = 0.3


class Service(JobSubmissionClient):
    def __init__(self, address: str) -> None:
        # Ray would let these overrule the address that the user gave.
        for variable in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            os.environ.pop(variable, None)
        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.WARNING)
        if not re.fullmatch(r"(https?://)?[\w.:\[\]-]+(/[\w./-]*)?", address):
            raise JobError(f"--address should be the Jobs API's URL, like http://127.0.0.1:8265; got {address}")
        try:
            super().__init__(address if "://" in address else f"http://{address}")
        except AuthenticationError:
            raise JobError(
                "the cluster's token is missing or wrong. Put it in ~/.ray/auth_token, or in RAY_AUTH_TOKEN"
            ) from None
        except (RuntimeError, OSError) as error:
            raise JobError(
                f"no Jobs API answers at {address}. Start one with `rl-cluster head`, "
                "or reach a cluster's with `ray dashboard cluster.yaml`"
            ) from error

    def _do_request(self, method: str, endpoint: str, **options: Any) -> requests.Response:
        try:
            return super()._do_request(method, endpoint, timeout=(5, 60), **options)
        except requests.RequestException as error:
            raise RunFailed(f"lost contact with the cluster at {self._address}") from error

    def _raise_error(self, r: requests.Response) -> None:
        raise RunFailed(f"the cluster answered {r.status_code}: {r.text.strip()[-500:]}")

    def _get(self, endpoint: str, **query: Any) -> requests.Response:
        response = self._do_request("GET", f"/api/v0/{endpoint}", params=query)
        if not response.ok:
            if "A file is not found" in response.text:
                raise FileNotFoundError(query["filename"])
            self._raise_error(response)
        return response

    @cached_property
    def _head(self) -> str:
        nodes = self._get("nodes", limit=10_000).json()["data"]["result"]["result"]
        return next(node["node_id"] for node in nodes if node["is_head_node"] and node["state"] == "ALIVE")

    def _glob(self, pattern: str) -> list[str]:
        groups = self._get("logs", node_id=self._head, glob=pattern).json()["data"]["result"]
        return sorted(path for group in groups.values() for path in group)

    def files(self, pattern: str) -> list[str]:
        """The files that match, under the head's folder of runs."""
        return [path.removeprefix(f"{LINK}/") for path in self._glob(f"{LINK}/{pattern}") if path[-1] != "/"]

    def read(self, path: str) -> bytes:
        return self._get("logs/file", node_id=self._head, filename=f"{LINK}/{path}", lines=-1).content

    def _expose_runs(self) -> None:
        """Runs an empty job if needed, since entry.py makes the link through which the log API serves the runs."""
        if not self._glob(LINK):
            job = self._launch(None, [], make_job({"env": "none"}), {})
            self._wait(job)
            self.delete_job(job)

    def _launch(self, ray_id: str | None, args: list[str], job: Job, files: dict[str, bytes]) -> str:
        """`args` are for entry.py. Only a new job brings its code; a continued one has it on the head."""
        values = listed_values(job)
        self._check_unlisted(job)
        with runtime_env(job, JOB in files, files) as env:
            if values:
                env["env_vars"][VALUES_KEY] = self._upload_to_head(json.dumps(values).encode())
            env["env_vars"]["RAY_JOB_STOP_WAIT_TIME_S"] = str(SAVE_SECONDS)
            address = ["--address", "auto"] if args and (job.workers or job.tune is not None) else []
            command = shlex.join(["exec", "python", "-m", "rl_cluster.service.entry", *args, *address])
            metadata = {LINK: args[0]} if args else None
            return self.submit_job(entrypoint=command, submission_id=ray_id, runtime_env=env, metadata=metadata)

    def _upload_to_head(self, content: bytes) -> str:
        """Leaves `content` in the head's memory, as a package that no node fetches, and returns its key."""
        name = f"rl-cluster-{secrets.token_hex(8)}.zip"
        if not (response := self._do_request("PUT", f"/api/packages/gcs/{name}", data=content)).ok:
            self._raise_error(response)
        return f"gcs://{name}"

    def _check_unlisted(self, job: Job) -> None:
        """A variable that `env_vars` does not list is not sent, so the head must have its own."""
        used = job.variables() | variables_in({"pip": job.pip})
        if not (unlisted := [name for name in used if name not in job.env_vars]):
            return
        probe = self.submit_job(entrypoint="; ".join(f'test "${{{name}+set}}" || echo "{name}"' for name in unlisted))
        self._wait(probe)
        lines = self.get_job_logs(probe).splitlines()
        self.delete_job(probe)
        if unset := [name for name in unlisted if name in lines]:
            raise JobError(
                f"{used[unset[0]]} needs the environment variable {unset[0]}, which the cluster's head does not have. "
                f"To send yours, add env_vars: [{', '.join([*job.env_vars, *unset])}]"
            )
        print(f"not in env_vars, so the head's own values are used: {', '.join(unlisted)}", file=sys.stderr)

    def _wait(self, ray_id: str, stopping: bool = False) -> None:
        deadline = time.monotonic() + 2 * SAVE_SECONDS
        while not (status := self.get_job_status(ray_id)).is_terminal():
            if time.monotonic() > deadline:
                raise RunFailed(f"{ray_id} is still {status} after {2 * SAVE_SECONDS} s; see `rl-cluster status`")
            if stopping:  # Ray drops the request if the job's supervisor is not registered yet.
                stopping = not self.stop_job(ray_id)
            time.sleep(POLL_SECONDS)

    def _attempts(self) -> dict[str, list[JobDetails]]:
        """Each run's Ray jobs, the newest last."""
        attempts: dict[str, list[JobDetails]] = {}
        for job in sorted(self.list_jobs(), key=lambda job: job.start_time or 0):
            if job.metadata and LINK in job.metadata:
                attempts.setdefault(job.metadata[LINK], []).append(job)
        return attempts

    def _find(self, name: str) -> list[JobDetails]:
        """A run's Ray jobs: none, if it is older than the head's last start."""
        if attempts := self._attempts().get(name):
            return attempts
        self._expose_runs()
        if not (re.fullmatch(r"[\w-]+", name) and self.files(f"{name}/job.yaml")):
            raise JobError(f"there is no job {name!r} on this cluster; `rl-cluster status` lists them")
        return []

    def submit(self, submission: Submission) -> str:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        return self._launch(name, [name, "train" if submission.job.tune is None else "tune"], *submission)

    def resume(self, run: str, args: list[str]) -> str:
        """Continues the run with this id, or the one at this storage URI."""
        source: Source = Stored(run) if "/" in run else self.folder(run)
        attempts = self._attempts().get(source.name, [])
        if attempts and not attempts[-1].status.is_terminal():
            raise JobError(f"{source.name} is still {attempts[-1].status}; stop it first")
        job = checked_resume(source, parse_overrides(args))
        listed_values(job)
        storage = run if isinstance(source, Stored) else ""
        self._expose_runs()
        if storage and self.files(f"{source.name}/job.yaml"):
            raise JobError(f"this head has that run already; continue it with --resume {source.name}")
        files = {CONTINUATION: json.dumps([storage, *args]).encode()}
        self._launch(f"{source.name}.{len(attempts) + 1}", [source.name, "resume"], job, files)
        return source.name

    def folder(self, name: str) -> "HeadFolder":
        self._find(name)
        return HeadFolder(self, name)

    def status(self, name: str) -> dict[str, Any]:
        return self._status(name, self._find(name))

    def statuses(self) -> list[dict[str, Any]]:
        self._expose_runs()
        attempts = self._attempts()
        names = {*attempts, *(path.partition("/")[0] for path in self.files("*/job.yaml"))}
        return [self._status(name, attempts.get(name, [])) for name in sorted(names)]

    def _status(self, name: str, attempts: list[JobDetails]) -> dict[str, Any]:
        """The state comes from Ray, since a driver that was killed leaves its summary saying `running`."""
        summary = next(iter(self._summaries(name)), {})
        if attempts:
            state, message = attempts[-1].status.value, attempts[-1].message
        else:  # The head has restarted since, and only the folder can tell.
            state = {"finished": "SUCCEEDED", "interrupted": "STOPPED"}.get(summary.get("status", ""), "FAILED")
            message = summary.get("error") or "the head went down while this job ran"
        runs = self._summaries(f"{name}/*-seed*") if "trials" in summary else [summary]
        scores = [run["return_mean"] for run in runs if run.get("return_mean") is not None]
        row = {"id": name, "status": state, "return_mean": max(scores, default=None)}
        for key in ("steps", "workers", "worker_restarts", "server_restarts"):
            row[key] = sum(run.get(key) or 0 for run in runs)
        row["workers"] = row["workers"] if state == "RUNNING" else 0
        row["message"] = message if state == "FAILED" else None
        return row | {key: summary[key] for key in ("trials", "trials_scored", "trials_failed") if key in summary}

    def _summaries(self, folders: str) -> list[dict[str, Any]]:
        with ThreadPoolExecutor(READ_THREADS) as pool:
            return [json.loads(content) for content in pool.map(self.read, self.files(f"{folders}/summary.json"))]

    def logs(self, name: str, follow: bool) -> Iterator[str]:
        attempts = self._find(name)
        if not attempts:
            raise JobError(f"the log of {name} went with the head that ran it; `rl-cluster fetch` still works")
        for attempt in attempts:
            shown, ended = 0, False
            while not ended:
                ended = not follow or self.get_job_status(str(attempt.submission_id)).is_terminal()
                text = self.get_job_logs(str(attempt.submission_id))
                yield text[shown:]
                shown = len(text)
                time.sleep(0 if ended else 1)

    def stop(self, name: str) -> None:
        """Returns once the job has saved and ended."""
        for attempt in self._find(name)[-1:]:
            self._wait(str(attempt.submission_id), stopping=True)

    def stop_all(self) -> None:
        for name in self._attempts():
            self.stop(name)


@dataclass
class HeadFolder:
    service: Service
    name: str

    def files(self) -> list[str]:
        return [path.removeprefix(f"{self.name}/") for path in self.service.files(f"{self.name}/**/*")]

    def read(self, file: str) -> bytes:
        return self.service.read(f"{self.name}/{file}")
