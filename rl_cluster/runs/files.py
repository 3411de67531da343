"""The files of a run: writes that a crash cannot leave half done, and JSON."""

import json
import os
from pathlib import Path
from typing import Any

from rl_cluster.errors import JobError


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        write_durably(partial, content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, allow_nan=False, indent=indent) + "\n"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise JobError(f"cannot read {path}: {error}") from None
