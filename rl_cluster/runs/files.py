"""The files of a run: writes that a crash cannot leave half done, and JSON."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from rl_cluster.errors import JobError
from rl_cluster.job_file import READ_BITS, dump_job, mode_of_copy, readers_outside

# This file lists the folders of shipped code. Ray and stores keep no folder modes, and a fetch sees only files.
FOLDER_MODES = ".rl-cluster-folders.json"


def write_durably(path: Path, content: bytes, mode: int = 0o666) -> None:
    """A new file has `mode`, less the umask, before it has any content."""
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # A leftover from a crash would keep its own mode.
        write_durably(partial, content.encode() if isinstance(content, str) else content, mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_settings(path: Path, settings: dict[str, Any]) -> None:
    """Writes a copy of a job, which is no more open than the job file, nor than the copy that it replaces."""
    earlier = path.stat().st_mode if path.exists() else 0o666
    reachable = 0o600 | READ_BITS[readers_outside(settings, path.parent)]
    write_atomically(path, dump_job(settings), mode_of_copy(settings) & (earlier | 0o600) & reachable)


def set_mode(path: Path, mode: int) -> None:
    with contextlib.suppress(PermissionError):  # Some mounts have no modes.
        path.chmod(mode & 0o777)


def restore_folders(code: Path, modes: Path | None = None) -> None:
    """Makes the empty folders of shipped code and restores folder modes, always with full access for the owner."""
    modes = modes or code / FOLDER_MODES
    for name, mode in (read_json(modes) if modes.is_file() else {}).items():
        if code.resolve() in (folder := (code / name).resolve()).parents:
            folder.mkdir(parents=True, exist_ok=True)
            set_mode(folder, mode | 0o700)


def as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, allow_nan=False, indent=indent) + "\n"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise JobError(f"cannot read {path}: {error}") from None
