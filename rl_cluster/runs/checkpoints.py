"""Checkpoints: a folder of safetensors and JSON, which appears whole or not at all."""

import json
import re
import shutil
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from rl_cluster.errors import JobError
from rl_cluster.maths.moments import Moments
from rl_cluster.networks.architecture import Architecture
from rl_cluster.runs.files import as_json, write_durably
from rl_cluster.training.messages import Snapshot

FORMAT = 1
# How many of each kind stay. A `contender` is removed once it is evaluated, and nothing removes a `kept` one.
RETAINED = {"latest": 3, "best": 1}
ARRAYS, RECORD = "state.safetensors", "state.json"
DAMAGE = (OSError, ValueError, LookupError, TypeError)  # What reading a damaged folder raises.


class Checkpoint(NamedTuple):
    path: Path
    architecture: Architecture
    snapshot: Snapshot
    skipped: list[str]  # Why each newer checkpoint could not be read.


def _saved(run: Path, kind: str) -> list[Path]:
    """Newest first."""
    paths = [path for path in (run / "checkpoints").glob(f"{kind}-*") if path.name[len(kind) + 1 :].isdigit()]
    return sorted(paths, key=_serial, reverse=True)


def _serial(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def has_checkpoint(run: Path, kind: str = "latest") -> bool:
    return bool(_saved(run, kind))


def serials(run: Path, kind: str) -> list[int]:
    """In ascending order. A kept checkpoint's serial number is the step count at which it was due."""
    return sorted(map(_serial, _saved(run, kind)))


def folder_of(run: Path, kind: str, serial: int) -> Path:
    return run / "checkpoints" / f"{kind}-{serial:06d}"


def remove_checkpoint(run: Path, kind: str, serial: int) -> None:
    shutil.rmtree(folder_of(run, kind, serial), ignore_errors=True)


def write_arrays(folder: Path, arrays: dict[str, np.ndarray], record: dict[str, Any]) -> int:
    """Returns the arrays' checksum."""
    content, partial = safetensors.numpy.save(arrays), folder.with_name(".partial")
    checksum = zlib.crc32(content)
    try:
        partial.mkdir(parents=True, exist_ok=True)
        write_durably(partial / ARRAYS, content)
        write_durably(partial / RECORD, as_json({"format": FORMAT, "crc32": checksum} | record).encode())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return checksum


def read_arrays(folder: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    record: dict[str, Any] = json.loads((folder / RECORD).read_bytes())
    if (stored := record.pop("format")) != FORMAT:
        raise JobError(f"{folder} has format {stored}, and this rl_cluster reads format {FORMAT}; upgrade it")
    content = (folder / ARRAYS).read_bytes()
    if zlib.crc32(content) != record["crc32"]:
        raise ValueError(f"{ARRAYS} does not match its checksum")
    return safetensors.numpy.load(content), record


def save_checkpoint(
    run: Path, kind: str, architecture: Architecture, snapshot: Snapshot, serial: int | None = None
) -> int:
    arrays = {"weights": snapshot.weights} | {f"rule/{name}": array for name, array in snapshot.rule.items()}
    for name, moments in snapshot.statistics.items():
        arrays |= {
            f"statistics/{name}/{part}": np.array(value, np.float64) for part, value in moments._asdict().items()
        }
    earlier = _saved(run, kind)
    serial = (_serial(earlier[0]) + 1 if earlier else 0) if serial is None else serial
    write_arrays(folder_of(run, kind, serial), arrays, {"architecture": architecture.to_json()} | snapshot.record)
    for old in earlier[RETAINED[kind] - 1 :] if kind in RETAINED else []:
        shutil.rmtree(old)
    return serial


def load_checkpoint(run: Path, kind: str = "latest", serial: int | None = None) -> Checkpoint:
    """The newest undamaged checkpoint of that kind, or the one with that serial number."""
    saved = _saved(run, kind)
    skipped: list[str] = []
    for path in [path for path in saved if serial in (None, _serial(path))]:
        try:
            return Checkpoint(path, *_read(path), skipped)
        except JobError:
            raise
        except DAMAGE as error:
            skipped.append(f"{path} is damaged ({error})")
    if saved != _saved(run, kind):  # A live run has replaced them meanwhile.
        return load_checkpoint(run, kind, serial)
    if skipped:
        raise JobError(f"no checkpoint can be read: {'; '.join(skipped)}")
    raise JobError(f"{run} is not a run folder: it has no checkpoint")


def copy_checkpoint(source: Path, target: Path, kind: str = "latest", new_kind: str | None = None) -> None:
    """Makes the newest checkpoint of that kind in one run the newest in another."""
    checkpoint = load_checkpoint(source, kind)
    save_checkpoint(target, new_kind or kind, checkpoint.architecture, checkpoint.snapshot)


def _read(path: Path) -> tuple[Architecture, Snapshot]:
    arrays, record = read_arrays(path)
    rule = {name.removeprefix("rule/"): array for name, array in arrays.items() if name.startswith("rule/")}
    statistics = {}
    for name in (found[1] for key in arrays if (found := re.fullmatch("statistics/(.*)/size", key))):
        size, mean, variance = (arrays[f"statistics/{name}/{part}"] for part in ("size", "mean", "variance"))
        statistics[name] = Moments(float(size), mean, variance)
    del record["crc32"]
    return Architecture.from_json(record.pop("architecture")), Snapshot(arrays["weights"], statistics, rule, record)
