"""Which of the user's files and folders go to a cluster, and which stay behind."""

import os
import re
import stat
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_cluster.errors import JobError
from rl_cluster.job import ENVIRONMENT_KEYS, Job
from rl_cluster.job_file import READ_BITS
from rl_cluster.runs.files import FOLDER_MODES
from rl_cluster.runs.run_folder import JOB
from rl_cluster.runs.storage import CODE
from rl_cluster.variables import substituted

MAX_BYTES = 100_000_000  # The Jobs API refuses an upload of 100 MiB.
MAX_FILES = 20_000
MOST_LISTED = 20
IGNORED, LOOP, UNREADABLE = "in .rayignore", "links to a folder above", "unreadable"
KEY_NAME = re.compile(
    r"""(.*\.(pem|key|p8|p12|pfx|ppk|jks|keystore|keytab|kdbx|env|tfvars|gpg|pgp)
    | id_(rsa|dsa|ecdsa|ed25519).* | .*_(rsa|ed25519) | (credentials?|secrets)(\..*)? | kubeconfig | kaggle\.json
    | (client.?secret|.*service.?account).*\.json | (.*[._-])?key\.(json|txt|asc)
    | (keys | (.*[._-])?(credentials?|creds|secrets?|token|passwords?
        | (api|access|priv(ate)?|secret|root|master|ssh|gpg|pgp|aws|deploy|signing|licen[cs]e).?keys?))
      (\.(json|ya?ml|toml|txt|ini|cfg|conf|csv|xml|asc|der))?
    )([._-](bak|backup|old|orig|save|copy)|\.\d+|~)*""",
    re.IGNORECASE | re.VERBOSE,
)


def runs_on_head() -> Path:
    return Path.home() / ".rl_cluster" / "runs"


def _texts(value: Any) -> Iterator[Any]:
    """The text and the callables in `value`."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield substituted(value, lambda name, key: os.environ.get(name, ""))
    elif callable(value):
        yield value


def _named_by(job: Job) -> list[Any]:
    settings, code = job.settings(), ("algorithm", "callbacks", *ENVIRONMENT_KEYS, "network")
    return list(_texts([settings.get(key) for key in (*code, "demonstrations", "evaluation", "tune")]))


def uses_workdir(job: Job) -> bool:
    """Whether the job names anything there. If not, the folder may be anything, a home folder even."""
    values, names = _named_by(job), []
    for value in {value for value in values if isinstance(value, str) and value and not os.path.isabs(value)}:
        source = value.rpartition(":")[0]
        file = source if source.endswith(".py") else value
        if os.path.normpath(file).startswith("../") and (file != value or os.path.exists(Path(job.workdir, file))):
            raise JobError(
                f"{file} lies outside the folder that is sent to the cluster, {job.workdir}. "
                "Set workdir to a folder that holds it, and name the file from there"
            )
        module = source.partition(".")[0]
        names += [value, source, module, f"{module}.py"]
    named = any(name and os.path.exists(os.path.join(job.workdir, name)) for name in names)
    return named or bool(job.include) or any(map(callable, values))


def _openness(mode: int) -> int:
    return 2 if mode & stat.S_IROTH else 1 if mode & stat.S_IRGRP else 0


def _least_openness(job: Job, workdir: Path) -> int:
    """How open a file must be, to be no more private than the job."""
    if workdir.name == CODE and ((workdir.parent / JOB).is_file() or workdir.parent.parent == runs_on_head().resolve()):
        return 0  # It has been sent before, and sending or fetching may have made its files private.
    if job.readers:
        return _openness(READ_BITS[job.readers])
    # There may be no job file, and under some umasks all of a user's files are private.
    os.umask(umask := os.umask(0o077))
    return _openness(~umask | workdir.stat().st_mode)


def _included(job: Job, workdir: Path) -> set[Path]:
    included = set()
    for entry in job.include:
        name = os.path.relpath(workdir / entry, workdir)
        if name.partition("/")[0] in (os.pardir, os.curdir):
            raise JobError(f"include: {entry} should name something inside {workdir}; a link to it there will do")
        try:
            found = [workdir / name] if os.path.exists(workdir / name) else list(workdir.glob(name))
        except ValueError as error:
            raise JobError(f"include: {entry}: {error}") from None
        if not found:
            raise JobError(f"include: there is no {entry} in {workdir}")
        included.update(found)
    return included


def _obstacle(path: Path) -> str | None:
    """Why this cannot be sent, whatever `include` says."""
    if not (os.access(path, os.R_OK) and (path.is_file() or (path.is_dir() and os.access(path, os.X_OK)))):
        return UNREADABLE
    return LOOP if path.parent.resolve().is_relative_to(path.resolve()) else None


def _reason_for_secrecy(path: Path, least_openness: int) -> str | None:
    if path.name.startswith("."):
        return "hidden"
    if KEY_NAME.fullmatch(path.name) and not (path.name == "keys" and (path / "__init__.py").exists()):
        return "named like keys"
    return "more private than the job" if _openness(path.stat().st_mode) < least_openness else None


def _reason_to_leave(path: Path, workdir: Path, least_openness: int) -> str | None:
    if reason := _reason_for_secrecy(path, least_openness):
        return reason
    if path.is_symlink():
        if not (target := path.resolve()).is_relative_to(workdir):
            return "links out of workdir"
        steps = [step for step in (target, *target.parents) if workdir in step.parents]
        if any(_reason_for_secrecy(step, least_openness) for step in steps):
            return "links to what stays behind"
    if (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists():
        return "Python environments"
    outputs = ("summary.json", "metrics.jsonl", "checkpoints", "ranking.csv")
    return "runs" if (path / "job.yaml").exists() and any((path / name).exists() for name in outputs) else None


def chosen_paths(job: Job) -> dict[str, Path]:
    """The files and folders to send, by relative name. Git-ignored files go too, since data often is.

    Says what stays.
    """
    from rl_cluster.service.ray_patches import rayignore_rules

    workdir = Path(job.workdir)
    least_openness = _least_openness(job, workdir)
    ignored = rayignore_rules(workdir)
    included = _included(job, workdir)
    leading_to_included = {parent for path in included for parent in path.parents}
    chosen: dict[str, Path] = {}
    sizes: Counter[str] = Counter()
    left: dict[str, list[str]] = {}
    # Each has the reason for which its contents stay, if it is entered only for the sake of `include`.
    folders: list[tuple[Path, str | None]] = [(workdir, None)]
    for folder, inherited in folders:
        for path in sorted(folder.iterdir()):
            name = path.relative_to(workdir)
            if path.name in ("__pycache__", FOLDER_MODES):
                continue
            if folder in included:
                included.add(path)
            reason = _obstacle(path)
            if not reason and path not in included:
                reason = inherited or (IGNORED if any(rule(path) for rule in ignored) else None)
                reason = reason or _reason_to_leave(path, workdir, least_openness)
            if reason and (reason in (LOOP, UNREADABLE) or path not in leading_to_included):
                left.setdefault(reason, []).append(str(name))
                continue
            chosen[str(name)] = path
            if path.is_dir():
                folders.append((path, reason))
            else:
                sizes[name.parts[0]] += path.stat().st_size
        if sizes.total() > MAX_BYTES or len(chosen) > MAX_FILES:
            largest = ", ".join(f"{name} ({size / 1e6:.0f} MB)" for name, size in sizes.most_common(3))
            raise JobError(
                f"{workdir} holds more than can be sent: {MAX_BYTES // 10**6} MB or {MAX_FILES:,} files. The "
                f"largest are {largest}. List what the job does not need in a .rayignore file there"
            )
    _refuse_leaving_inputs(job, left)
    files = len(chosen) - len(folders) + 1
    print(f"sending {files} files ({sizes.total() / 1e6:.1f} MB) from {workdir}", file=sys.stderr)
    for reason, names in left.items():
        more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
        print(f"left out ({reason}): {', '.join(names[:MOST_LISTED])}{more}", file=sys.stderr)
    if left:
        print("to send one of these, name it in the job, as include: [NAME]", file=sys.stderr)
    return chosen


def _refuse_leaving_inputs(job: Job, left: dict[str, list[str]]) -> None:
    sources = {value.rpartition(":")[0] for value in _named_by(job) if isinstance(value, str) and ".py:" in value}
    sources |= {job.demonstrations} if job.demonstrations else set()
    for reason, names in left.items():
        for source in sources:
            if any(Path(source).is_relative_to(name) for name in names):
                raise JobError(f"{source} would stay behind ({reason}); to send it, add include: [{source}]")
