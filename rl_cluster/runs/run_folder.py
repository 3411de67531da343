"""The run folder: who may write it, and its job, metrics and summary."""

import json
import os
import re
import shlex
import time
from itertools import count
from pathlib import Path
from typing import Any

from rl_cluster.errors import JobError
from rl_cluster.job import Job
from rl_cluster.job_file import mode_of_copy, plain
from rl_cluster.runs.files import as_json, read_json, write_atomically, write_settings
from rl_cluster.runs.storage import movable
from rl_cluster.secrecy import redacted, shown

JOB, METRICS, SUMMARY = "job.yaml", "metrics.jsonl", "summary.json"
RUN_FILES = (JOB, METRICS, SUMMARY, "checkpoints", "tensorboard")


def new_folder(job: Job, label: str) -> Path:
    """Makes a folder under ./runs that nobody else has."""
    env = job.env if isinstance(job.env, str) else getattr(job.env, "__name__", "env")
    stem = f"{re.sub(r'[^A-Za-z0-9_-]+', '_', env.rpartition(':')[2])[:80]}-{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}").absolute()
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise JobError(f"cannot make {path}: {error.strerror}; choose a folder with --out") from None
        return path
    raise AssertionError


def refuse_if_taken(path: Path) -> None:
    if os.path.isfile(path):
        raise JobError(f"{path} is a file; choose a folder")
    if held := [name for name in RUN_FILES if os.path.exists(path / name)]:
        resume = f", or continue it with: rl-cluster resume {shlex.quote(str(path))}" * ("checkpoints" in held)
        raise JobError(f"{path} already holds {held[0]}; choose another folder{resume}")


class FolderLock:
    """Held by the one process that writes a folder. The kernel lets go of it if that process dies."""

    def __init__(self, path: Path) -> None:
        import fcntl  # Windows lacks these, and loading a policy needs neither.

        from rl_cluster.forking import LOCK_FILES

        try:
            path.mkdir(parents=True, exist_ok=True)
            self._file = (path / ".lock").open("a")
        except OSError as error:
            raise JobError(f"cannot write in {path}: {error.strerror}") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise JobError(f"a live run is writing {path}") from None
        LOCK_FILES.add(self._file)

    def close(self) -> None:
        self._file.close()


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The whole lines of metrics.jsonl; a crash or a live run may have left part of one."""
    content = (path / METRICS).read_bytes() if (path / METRICS).exists() else b""
    try:
        return [json.loads(line) for line in content.split(b"\n")[:-1] if line.strip()]
    except ValueError as error:
        raise JobError(f"{path / METRICS} is damaged: {error}") from None


def read_summary(path: Path) -> dict[str, Any]:
    return read_json(path / SUMMARY)


def write_job(path: Path, job: Job) -> None:
    settings = plain(job)
    write_settings(path / JOB, movable(settings, path / JOB, path))
    if job.network.trunk_kwargs:  # Checkpoints hold them too, so they are as private as the job.
        mode = mode_of_copy(settings)
        (path / "checkpoints").mkdir(mode | (mode & 0o444) >> 2, exist_ok=True)


def write_summary(path: Path, summary: dict[str, Any]) -> None:
    write_atomically(path / SUMMARY, as_json(_without_secrets(summary), indent=2))


def _without_secrets(value: Any, key: str = "") -> Any:
    """Masks secrets in messages and settings only. Programs read the other text, so it must stay as it is."""
    if key == "values":
        return shown(value)
    if isinstance(value, dict):
        return {name: _without_secrets(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item, key) for item in value]
    return redacted(value) if isinstance(value, str) and key in ("error", "message", "verdict") else value


class MetricsLog:
    """Appends to metrics.jsonl and to a TensorBoard event file."""

    def __init__(self, path: Path, steps: int) -> None:
        """Drops the lines past `steps`: they describe training that a restart from a checkpoint has undone."""
        self.path, self._start = path, steps
        kept = [row for row in read_metrics(path) if row["steps"] <= steps]
        write_atomically(path / METRICS, "".join(map(as_json, kept)))
        self._events: Path | None = None

    def append(self, rows: list[dict[str, Any]]) -> None:
        if rows:
            with (self.path / METRICS).open("a", encoding="utf-8") as file:
                file.writelines(map(as_json, rows))
            self._append_events(rows)

    def _append_events(self, rows: list[dict[str, Any]]) -> None:
        # TensorBoard's own classes: tensorboardX would import torch, which takes over a second.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        now, events = time.time(), []
        if self._events is None:
            (self.path / "tensorboard").mkdir(exist_ok=True)
            self._events = self.path / "tensorboard" / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
            restart = Event(wall_time=now, step=self._start + 1, session_log=SessionLog(status=SessionLog.START))
            events = [Event(wall_time=now, file_version="brain.Event:2"), restart]
        for row in rows:
            values = [
                {"tag": key, "simple_value": value} for key, value in row.items() if isinstance(value, int | float)
            ]
            events.append(Event(wall_time=now, step=row["steps"], summary={"value": values}))
        with self._events.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
