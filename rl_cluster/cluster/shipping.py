"""Sends rl_cluster and the user's folder to nodes that have neither, as one Ray working directory."""

import os
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rl_cluster.errors import JobError
from rl_cluster.job import Job

MAX_BYTES = 100_000_000  # The Jobs API refuses an upload of 100 MiB.
MAX_FILES = 20_000
PACKAGE = Path(__file__).parents[1]
# Where the user's folder is, in a process that was started from what we shipped.
SHIPPED_CODE = PACKAGE.parent / "rl-cluster-code"


def workdir_here(workdir: str) -> str:
    """This node's copy of the driver's `workdir`, if one was sent."""
    return str(SHIPPED_CODE) if SHIPPED_CODE.is_dir() else workdir


@contextmanager
def runtime_env(job: Job, with_code: bool = True, extras: Mapping[str, bytes] = {}) -> Iterator[dict[str, Any]]:
    """A Ray runtime environment, whose archive lasts as long as the block."""
    files = {f"{PACKAGE.name}/{path.relative_to(PACKAGE)}": path for path in PACKAGE.rglob("*.py")}
    if with_code and _uses_workdir(job):
        files |= {f"{SHIPPED_CODE.name}/{name}": path for name, path in chosen_files(Path(job.workdir)).items()}
    with tempfile.TemporaryDirectory() as scratch:
        archive = os.path.join(scratch, "job.zip")
        with zipfile.ZipFile(archive, "w", strict_timestamps=False) as zipped:
            for name, path in sorted(files.items()):
                zipped.write(path, name)
            for name, content in extras.items():
                zipped.writestr(name, content)
        # A class that was passed as an object is unpickled before `workdir` is entered.
        variables = {"PYTHONPATH": SHIPPED_CODE.name} if callable(job.env) else {}
        yield {"working_dir": archive, "env_vars": variables} | ({"pip": job.pip} if job.pip else {})


def _values(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _values(item)
    else:
        yield value


def _uses_workdir(job: Job) -> bool:
    """Whether the job names anything there. If not, the folder may be anything, a home folder even."""
    settings = job.settings()
    names, objects = [], False
    for value in _values([settings.get(key) for key in ("env", "env_kwargs", "wrappers", "network", "tune")]):
        objects |= callable(value)
        if not isinstance(value, str) or not value or os.path.isabs(value):
            continue
        source = value.rpartition(":")[0]
        file = source if source.endswith(".py") else value
        if os.path.normpath(file).startswith("../") and (file != value or os.path.exists(Path(job.workdir, file))):
            raise JobError(
                f"{file} lies outside the folder that is sent to the cluster, {job.workdir}. "
                "Set workdir to a folder that holds it, and name the file from there"
            )
        module = source.partition(".")[0]
        names += [value, source, module, f"{module}.py"]
    return objects or any(name and os.path.exists(os.path.join(job.workdir, name)) for name in names)


def _reason_to_leave(path: Path) -> str | None:
    if path.name.startswith("."):
        return "hidden"
    if not path.is_dir():
        return None if os.access(path, os.R_OK) and path.is_file() else "unreadable"
    if (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists():
        return "Python environments"
    if (path / "job.yaml").exists() and any(
        (path / name).exists() for name in ("summary.json", "metrics.jsonl", "checkpoints", "ranking.csv")
    ):
        return "runs"
    return "links to a folder above" if path.parent.resolve().is_relative_to(path.resolve()) else None


def chosen_files(workdir: Path) -> dict[str, Path]:
    """What to send, by relative name. Git-ignored files go too, since data often is. Says what stays."""
    from ray._private.runtime_env.packaging import get_excludes_from_ignore_files

    ignored = get_excludes_from_ignore_files(workdir, include_gitignore=False)
    files: dict[str, Path] = {}
    sizes: Counter[str] = Counter()
    left: dict[str, list[str]] = {}
    folders = [workdir]
    for folder in folders:
        for path in sorted(folder.iterdir()):
            name = path.relative_to(workdir)
            if path.name == "__pycache__":
                continue
            if reason := "in .rayignore" if any(rule(path) for rule in ignored) else _reason_to_leave(path):
                left.setdefault(reason, []).append(str(name))
            elif path.is_dir():
                folders.append(path)
            else:
                files[str(name)] = path
                sizes[name.parts[0]] += path.stat().st_size
        if sizes.total() > MAX_BYTES or len(files) + len(folders) > MAX_FILES:
            largest = ", ".join(f"{name} ({size / 1e6:.0f} MB)" for name, size in sizes.most_common(3))
            raise JobError(
                f"{workdir} holds more than can be sent: {MAX_BYTES // 10**6} MB or {MAX_FILES:,} files. The "
                f"largest are {largest}. List what the job does not need in a .rayignore file there"
            )
    print(f"sending {len(files)} files ({sizes.total() / 1e6:.1f} MB) from {workdir}", file=sys.stderr)
    for reason, names in left.items():
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        print(f"left out ({reason}): {', '.join(names[:5])}{more}", file=sys.stderr)
    return files
