"""Run folders that are elsewhere: mirrored to storage that pyarrow knows, and copied home."""

import hashlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from rl_cluster.errors import JobError, RunFailed
from rl_cluster.job import Job
from rl_cluster.job_file import dump_job, read_settings

CODE = "code"  # The folder of a submitted run that holds the user's files.
RECEIPT = ".fetched"  # The run's name, then a line for each file as it was fetched.
PATH_KEYS = ("workdir", "init_from")
MIRROR_SECONDS = 5
READERS = 8  # A sweep has thousands of small files, and each costs a round trip.


class Source(Protocol):
    name: str

    def files(self) -> list[str]: ...

    def read(self, file: str) -> bytes:
        """Raises FileNotFoundError if the file has gone."""


def refuse_password(uri: str | None) -> None:
    # A secret key may hold slashes, which hide it from a URI parser.
    if re.search(r"://[^/:]*:(?!\d+/).*@", uri or ""):
        raise JobError("storage: a password in the URI would be saved with the run; use environment variables")


class Stored:
    """The run folder at `uri`, or the one called `name` under it."""

    def __init__(self, uri: str, name: str = "") -> None:
        from pyarrow import fs

        refuse_password(uri)
        try:
            self._disk, root = fs.FileSystem.from_uri(uri)
        except (ValueError, OSError) as error:
            raise JobError(f"storage: expected an absolute path, or a URI like s3://bucket/runs: {error}") from None
        self._root = PurePosixPath(root, name)
        self.name = self._root.name

    def files(self) -> list[str]:
        from pyarrow.fs import FileSelector

        try:
            found = self._disk.get_file_info(FileSelector(str(self._root), allow_not_found=True, recursive=True))
        except OSError as error:
            raise JobError(f"storage: cannot read {self._root}: {error}") from None
        return [str(PurePosixPath(item.path).relative_to(self._root)) for item in found if item.is_file]

    def read(self, file: str) -> bytes:
        with self._disk.open_input_stream(str(self._root / file), compression=None) as stream:
            return stream.read()

    def write(self, file: str, content: bytes) -> None:
        path = self._root / file
        partial = str(path.with_name(f".{path.name}.partial"))
        self._disk.create_dir(str(path.parent))
        with self._disk.open_output_stream(partial, compression=None) as stream:
            stream.write(content)
        self._disk.move(partial, str(path))

    def delete(self, file: str) -> None:
        self._disk.delete_file(str(self._root / file))


def _worth_copying(files: list[str]) -> list[str]:
    """Without locks and half-written files. Checkpoints come first, so the metrics reach at least as far."""
    kept = [file for file in files if file.startswith(f"{CODE}/") or "/." not in f"/{file}"]
    return sorted(kept, key=lambda file: ("checkpoints/" not in file, file))


def _is_mirror(files: list[str], folder: Path, storage: str) -> bool:
    """Whether these stored files came from `folder`. No two runs give an event file the same name."""
    events = [file for file in files if "tensorboard/events." in file and not file.startswith(f"{CODE}/")]
    named = (folder / "job.yaml").exists() and read_settings(folder / "job.yaml").get("storage") == storage
    return named and (not events or any((folder / file).exists() for file in events))


@contextmanager
def mirrored(job: Job, folder: Path) -> Iterator[None]:
    """Keeps a copy of `folder` under `job.storage` while the block runs, and once more as it ends."""
    if job.storage is None:
        yield
        return
    stored = Stored(job.storage, folder.resolve().name)
    sent: dict[str, int] = dict.fromkeys(stored.files(), 0)
    if sent and not _is_mirror(list(sent), folder, job.storage):
        raise JobError(f"storage: {job.storage} already holds a run called {stored.name}; use another folder name")

    def send() -> None:
        files = _worth_copying([str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()])
        for file in files:
            changed = (folder / file).stat().st_mtime_ns
            if sent.get(file) != changed:
                stored.write(file, (folder / file).read_bytes())
                sent[file] = changed
        for file in [file for file in sent.keys() - files if "checkpoints/" in file]:
            stored.delete(file)
            del sent[file]

    def keep_sending() -> None:
        while not ended.wait(MIRROR_SECONDS):
            try:
                with suppress(FileNotFoundError):  # A checkpoint was replaced meanwhile.
                    send()
            except OSError as error:
                print(f"could not copy the run to storage; will try again: {error}", file=sys.stderr)

    ended = threading.Event()
    sender = threading.Thread(target=keep_sending, daemon=True)
    sender.start()
    try:
        yield
    finally:
        ended.set()
        sender.join()
        try:
            send()
        except OSError as error:
            raise RunFailed(f"the run is in {folder}, but its copy in storage is behind: {error}") from None


def _inventory(folder: Path) -> Iterator[str]:
    """A line for each file, but for those that our own commands make afresh."""
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if path.is_file() and "__pycache__" not in name.parts and path.name not in (RECEIPT, ".lock", "report.html"):
            with path.open("rb") as file:
                yield f"{hashlib.file_digest(file, 'sha256').hexdigest()} {str(name)!a}"


def copy_home(source: Source, out: Path) -> None:
    """Makes `out` a whole copy of the run, or leaves it as it was. Replaces only an untouched earlier copy."""
    receipt = out / RECEIPT
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        name, *fetched = receipt.read_text().split("\n") if receipt.is_file() else [None]
        if name != source.name or not set(fetched).issuperset(_inventory(out)):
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
            (copy / RECEIPT).write_text("\n".join([source.name, *_inventory(copy)]))
            with suppress(FileNotFoundError):
                out.rename(Path(scratch, "earlier"))
            copy.rename(out)
    except OSError as error:
        raise RunFailed(f"cannot copy {source.name} to {out}: {error}") from None


def _download(source: Source, copy: Path) -> None:
    """A live run may drop a checkpoint meanwhile. Then it goes round again, for what can have changed."""
    have: set[str] = set()

    def fetch(file: str) -> None:
        if os.pardir in PurePosixPath(file).parts or os.path.isabs(file):
            raise RunFailed(f"{source.name} lists a file outside itself: {file}")
        content = source.read(file)
        (copy / file).parent.mkdir(parents=True, exist_ok=True)
        (copy / file).write_bytes(content)
        have.add(file)

    for _ in range(10):
        files = _worth_copying(source.files())
        if "job.yaml" not in files:
            raise JobError(f"{source.name} has no run folder: there is no such job, or it has not started")
        for file in have.difference(files):
            (copy / file).unlink(missing_ok=True)
            with suppress(OSError):  # Until it is empty.
                (copy / file).parent.rmdir()
        with suppress(FileNotFoundError), ThreadPoolExecutor(READERS) as pool:
            list(pool.map(fetch, [file for file in files if not (file in have and "checkpoints/" in file)]))
            return
    raise RunFailed(f"{source.name} replaces its checkpoints faster than they download; fetch it when it has ended")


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
