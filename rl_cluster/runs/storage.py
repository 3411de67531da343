"""Remote run folders: which files belong in a copy of one, and how to fetch it."""

import hashlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Protocol, TypeVar

from rl_cluster.errors import JobError, RunFailed
from rl_cluster.job_file import PATH_KEYS, dump_job, read_settings
from rl_cluster.runs.files import restore_folders, set_mode, write_atomically
from rl_cluster.runs.store import Stored

CODE = "code"  # The folder of a submitted run that holds the user's files.
RECEIPT = ".fetched"  # The manifest of a fetch: the run's name, then each file's checksum.
READ_THREADS = 8  # A sweep has thousands of small files, and each costs a round trip.
EXECUTABLE_MAGIC = (b"#!", b"\x7fELF")
T = TypeVar("T")


class Source(Protocol):
    name: str

    def files(self) -> list[str]: ...

    def read(self, file: str) -> bytes:
        """Raises FileNotFoundError if the file has gone."""


class CheckpointFolder(NamedTuple):
    run: str  # Empty, or a trial's folder with its slash.
    kind: str
    serial: int
    path: str


def checkpoint_of(file: str) -> CheckpointFolder | None:
    found = re.match(rf"(?!{CODE}/)((|[^/]+/)checkpoints/(\w+)-(\d+))/", file)
    return CheckpointFolder(found[2], found[3], int(found[4]), found[1]) if found else None


def is_partial(file: str) -> bool:
    """Whether the file is the leftover of an interrupted write."""
    return bool(re.search(r"(^|/)\.([^/]*\.)?partial$", file) or re.match(rf"(?!{CODE}/).*\.partial(/|$)", file))


def worth_copying(files: Iterable[str]) -> list[str]:
    """Drops locks and half-written files. Checkpoints come first, so the copied metrics reach at least as far."""
    visible = (file for file in files if file.startswith(f"{CODE}/") or "/." not in f"/{file}")
    found = {file: checkpoint_of(file) for file in visible if not is_partial(file)}
    parts = Counter(found.values())  # A whole checkpoint has its arrays and its record.
    whole = [file for file, saved in found.items() if not saved or parts[saved] > 1]
    return sorted(whole, key=lambda file: (not found[file], file))


def _checksums(folder: Path, paths: list[Path] | None = None) -> Iterator[str]:
    """A checksum line for each file, except those that our own commands make afresh."""
    for path in paths or folder.rglob("*"):
        name = path.relative_to(folder)
        if path.is_file() and "__pycache__" not in name.parts and path.name not in (RECEIPT, ".lock", "report.html"):
            with path.open("rb") as file:
                yield f"{hashlib.file_digest(file, 'sha256').hexdigest()} {str(name)!a}"


def _untouched_copy_of(folder: Path) -> str | None:
    """The name of the run that was fetched into `folder`, if no file there has been changed or added since."""
    if not (folder / RECEIPT).is_file():
        return None
    name, *fetched = (folder / RECEIPT).read_text().split("\n")
    return name if set(fetched).issuperset(_checksums(folder)) else None


@contextmanager
def keeping_receipt(run: Path) -> Iterator[None]:
    """If a fetched run is untouched, records what the block writes in its receipt, so a later fetch may replace it."""
    run = run.resolve()
    copy = run if (run / RECEIPT).is_file() else run.parent  # A trial's receipt is its sweep's.
    untouched = None
    with suppress(OSError):
        untouched = _untouched_copy_of(copy)
    try:
        yield
    finally:
        # Only the summary and checkpoints are recorded; a video is the user's. If this fails, a fetch is refused.
        with suppress(OSError):
            if untouched:
                ours = _checksums(copy, [run / "summary.json", *run.glob("checkpoints/*/*")])
                lines = dict.fromkeys([*(copy / RECEIPT).read_text().split("\n"), *ours])
                write_atomically(copy / RECEIPT, "\n".join(lines))
                (copy / RECEIPT).chmod(0o600)


def fetch_run(source: Source, out: Path) -> None:
    """Makes `out` a whole copy of the run, or leaves it as it was. Replaces only an untouched earlier copy."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())) and _untouched_copy_of(out) != source.name:
        raise JobError(f"{out} holds files that fetching would overwrite; choose another --out")
    out = out.resolve()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".fetching-") as scratch:
            copy = Path(scratch, "run")
            _download(source, copy)
            for path in [*copy.rglob("job.yaml"), *copy.glob("best*.yaml")]:
                if not path.is_relative_to(copy / CODE):
                    _point_at_code(path, copy, source.name)
            (copy / RECEIPT).write_text("\n".join([source.name, *_checksums(copy)]))
            _copy_modes(source, copy)
            with suppress(FileNotFoundError):
                set_mode(copy, copy.stat().st_mode & (out.stat().st_mode | 0o700))
                out.rename(Path(scratch, "earlier"))
            copy.rename(out)
    except OSError as error:
        raise RunFailed(f"cannot copy {source.name} to {out}: {error}") from None
    restore_folders(out / CODE)


def _copy_modes(source: Source, copy: Path) -> None:
    """Where the source cannot tell a mode, the copy is the user's alone, and a program is known by its first bytes."""
    paths = {str(path.relative_to(copy)): path for path in [copy, *copy.rglob("*")]}
    known = source.modes(list(paths)) if isinstance(source, Stored) else {}
    for name, path in paths.items():
        if path.is_dir():
            set_mode(path, known.get(name, 0) | 0o700)
        else:
            with path.open("rb") as file:
                set_mode(path, known.get(name, 0o700 if file.read(4).startswith(EXECUTABLE_MAGIC) else 0o600))


def _download(source: Source, copy: Path) -> None:
    """Downloads every file. If a live run deletes a checkpoint meanwhile, lists again and fetches what changed."""
    have: set[str] = set()

    def fetch(file: str) -> None:
        if os.pardir in PurePosixPath(file).parts or os.path.isabs(file):
            raise RunFailed(f"{source.name} lists a file outside itself: {file}")
        content = source.read(file)
        (copy / file).parent.mkdir(parents=True, exist_ok=True)
        (copy / file).write_bytes(content)
        have.add(file)

    for _ in range(10):
        files = worth_copying(source.files())
        if "job.yaml" not in files:
            raise JobError(f"{source.name} has no run folder: there is no such job, or it has not started")
        for file in have.difference(files):
            (copy / file).unlink(missing_ok=True)
            with suppress(OSError):  # Fails until the folder is empty.
                (copy / file).parent.rmdir()
        with suppress(FileNotFoundError):
            read_in_parallel(source, fetch, [file for file in files if not (file in have and checkpoint_of(file))])
            return
    raise RunFailed(f"{source.name} replaces its checkpoints faster than they download; fetch it when it has ended")


def read_in_parallel(source: Source, read: Callable[[str], T], files: list[str]) -> list[T]:
    """Calls `read` on several files at a time."""
    with ThreadPoolExecutor(READ_THREADS) as pool:
        try:
            return list(pool.map(read, files))
        except (KeyboardInterrupt, SystemExit):
            if isinstance(source, Stored):  # The pool waits for its threads, which may wait for a frozen store.
                source.close()
            raise


def _point_at_code(job_file: Path, run: Path, name: str) -> None:
    """Turns the head's paths into the run's own, so that the copy can be moved."""
    settings = read_settings(job_file)
    for key in PATH_KEYS:
        _, found, rest = settings.get(key, "").rpartition(f"/{name}/{CODE}")
        if found:
            settings[key] = str(run / f"{CODE}{rest}")
    job_file.write_text(dump_job(movable(settings, job_file, run)))


def movable(settings: dict[str, Any], job_file: Path, root: Path) -> dict[str, Any]:
    """The settings for `job_file`, with their paths into `root` made relative."""
    inside = [key for key in PATH_KEYS if settings.get(key) and Path(settings[key]).is_relative_to(root.resolve())]
    return settings | {key: os.path.relpath(settings[key], job_file.parent.resolve()) for key in inside}
