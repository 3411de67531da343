"""A replay buffer on disk: pieces that never change, which the checkpoints list and share.

A save writes only the new rows. Small pieces are merged, so that a run of many days has few files.
"""

import dataclasses
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from rl_cluster.errors import JobError
from rl_cluster.replay.buffer import DEMONSTRATED
from rl_cluster.replay.ring import NewRows, Rows, joined
from rl_cluster.runs.checkpoints import (
    DAMAGE,
    RECORD,
    folder_of,
    load_checkpoint,
    read_arrays,
    remove_checkpoint,
    save_checkpoint,
    serials,
    write_arrays,
)
from rl_cluster.training.messages import Snapshot

REPLAY = "replay"  # The kind of a piece's folder, and the key of their list in a checkpoint's record.
LARGEST_MERGE_BYTES = 16_000_000
Piece = dict[str, Any]  # Its serial number, checksum and bytes, and where its rows end in each ring.


def _read(run: Path, piece: Piece) -> NewRows:
    arrays, header = read_arrays(folder_of(run, REPLAY, piece["serial"]))
    if header["crc32"] != piece["crc32"]:
        raise ValueError("it is not the piece that the checkpoint lists")
    return {name: Rows(piece["ends"][name] - len(values), values) for name, values in arrays.items()}


def _write(run: Path, rows: NewRows) -> Piece:
    serial = max(serials(run, REPLAY), default=-1) + 1
    checksum = write_arrays(folder_of(run, REPLAY, serial), {name: part.values for name, part in rows.items()}, {})
    ends = {name: part.end for name, part in rows.items()}
    return {"serial": serial, "crc32": checksum, "bytes": _bytes_of(rows), "ends": ends}


def _bytes_of(rows: NewRows) -> int:
    return sum(part.values.nbytes for part in rows.values())


class ReplayFiles:
    """The driver's copy of the learner's rings: the pieces on disk, and the rows that have come since."""

    def __init__(self, run: Path, record: dict[str, Any]) -> None:
        self._run, self._unsaved = run, list[NewRows]()
        self._pieces: list[Piece] = list(record.get(REPLAY, []))
        self.ends: dict[str, int] = self._pieces[-1]["ends"] if self._pieces else {}

    def add(self, rows: NewRows) -> None:
        if _bytes_of(rows):
            self._unsaved.append(rows)
            self.ends = {name: part.end for name, part in rows.items()}

    def save(self) -> dict[str, Any]:
        """Returns what the next checkpoint's record must hold."""
        if self._unsaved:
            rows = joined(self._unsaved)
            pieces = [old for old in self._pieces if any(end > rows[name].oldest for name, end in old["ends"].items())]
            with suppress(*DAMAGE):  # A resume reports a damaged piece. It need not end this run.
                while pieces and pieces[-1]["bytes"] <= min(_bytes_of(rows), LARGEST_MERGE_BYTES / 3) * 1.5:
                    rows = joined([_read(self._run, pieces[-1]), rows])
                    pieces.pop()
            self._pieces, self._unsaved = [*pieces, _write(self._run, rows)], []
        return {REPLAY: self._pieces} if self._pieces else {}

    def remove_unlisted(self) -> None:
        if not (unlisted := set(serials(self._run, REPLAY)) - {piece["serial"] for piece in self._pieces}):
            return
        for serial in serials(self._run, "latest"):
            with suppress(*DAMAGE):
                record = json.loads((folder_of(self._run, "latest", serial) / RECORD).read_bytes())
                unlisted -= {piece["serial"] for piece in record.get(REPLAY, [])}
        for serial in unlisted:
            remove_checkpoint(self._run, REPLAY, serial)

    def readers(self) -> list[Callable[[], NewRows]]:
        """For the server, which is on the driver's machine, and so need not be sent gigabytes."""
        return [partial(_read, self._run.absolute(), piece) for piece in self._pieces]


def _intact(run: Path, record: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The record with the longest unbroken stretch of its pieces, and a notice if that is not all of them."""

    def is_intact(piece: Piece) -> bool:
        with suppress(*DAMAGE):
            return bool(_read(run, piece))
        return False

    def size(pieces: list[Piece]) -> int:
        return sum(piece["bytes"] for piece in pieces)

    listed = record.get(REPLAY, [])
    kept = max((list(pieces) for intact, pieces in groupby(listed, is_intact) if intact), key=size, default=[])
    if kept == listed:
        return record, []
    notice = f"part of the replay buffer is missing or damaged; going on with {size(kept) / size(listed):.0%} of it"
    return record | {REPLAY: kept}, [notice]


def resumed_replay(
    run: Path, snapshot: Snapshot, on_change: str | None, env_has_changed: bool
) -> tuple[Snapshot, list[str]]:
    """The snapshot with the pieces that the resume goes on with, and what to tell the user of that."""
    if not snapshot.record.get(REPLAY):
        return snapshot, []
    if env_has_changed and on_change == "refuse":
        raise JobError(
            "this resume changes the environment, and the replay buffer holds steps of the earlier one. Set "
            "replay_on_change=keep if they still show how it behaves and pays, or replay_on_change=drop to delete them"
        )
    if env_has_changed and on_change == "drop":
        record, notices = snapshot.record | {REPLAY: list[Piece]()}, ["the replay buffer starts afresh"]
    else:
        record, notices = _intact(run, snapshot.record)
    # Without any piece, rows are numbered from 0 again, and the first are no longer demonstrations.
    rule = {name: array for name, array in snapshot.rule.items() if record[REPLAY] or name != DEMONSTRATED}
    return dataclasses.replace(snapshot, record=record, rule=rule), notices


def copy_with_replay(source: Path, target: Path) -> None:
    """Makes the latest checkpoint of one run, with its replay buffer, the latest in another."""
    checkpoint = load_checkpoint(source)
    if REPLAY in (record := checkpoint.snapshot.record):
        record[REPLAY] = [_write(target, _read(source, piece)) for piece in _intact(source, record)[0][REPLAY]]
    save_checkpoint(target, "latest", checkpoint.architecture, checkpoint.snapshot)
