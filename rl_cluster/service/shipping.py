"""Sends rl_cluster and the user's folder to nodes that have neither, as one Ray working directory."""

import json
import os
import stat
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rl_cluster.job import Job
from rl_cluster.job_file import mode_of_copy
from rl_cluster.runs.files import FOLDER_MODES, restore_folders
from rl_cluster.secrecy import spells_out_secret
from rl_cluster.service.contents import chosen_paths, uses_workdir
from rl_cluster.service.handover import listed_values
from rl_cluster.variables import substituted, variables_in

PACKAGE = Path(__file__).parents[1]
# Where the user's folder is, in a process that was started from what we shipped.
SHIPPED_CODE = PACKAGE.parent / "rl-cluster-code"
SHIPPED_MODES = PACKAGE.parent / FOLDER_MODES
USUAL_FOLDER_MODE = 0o755


def workdir_here(workdir: str) -> str:
    """This node's copy of the driver's `workdir`, if one was sent."""
    restore_folders(SHIPPED_CODE, SHIPPED_MODES)
    return str(SHIPPED_CODE) if SHIPPED_CODE.is_dir() else workdir


@contextmanager
def runtime_env(job: Job, with_code: bool = True, extras: Mapping[str, bytes] = {}) -> Iterator[dict[str, Any]]:
    """A Ray runtime environment, whose archive lasts as long as the block."""
    variables = _early_variables(job)
    code = chosen_paths(job) if with_code and uses_workdir(job) else {}
    files = {f"{PACKAGE.name}/{path.relative_to(PACKAGE)}": path for path in PACKAGE.rglob("*.py")}
    files |= {f"{SHIPPED_CODE.name}/{name}": path for name, path in code.items() if not path.is_dir()}
    if folders := _folder_modes(code):
        extras = {**extras, FOLDER_MODES: json.dumps(folders).encode()}
    with tempfile.TemporaryDirectory() as scratch:
        archive, mode = os.path.join(scratch, "job.zip"), stat.S_IFREG | mode_of_copy(job.settings())
        with zipfile.ZipFile(archive, "w", strict_timestamps=False) as zipped:
            for name, path in sorted(files.items()):
                entry, content = zipfile.ZipInfo.from_file(path, name, strict_timestamps=False), path.read_bytes()
                if name.startswith(SHIPPED_CODE.name) and spells_out_secret(content):
                    entry.external_attr &= ~(0o077 << 16)
                zipped.writestr(entry, content)
            for name, content in extras.items():
                entry = zipfile.ZipInfo(name)
                entry.external_attr = mode << 16
                zipped.writestr(entry, content)
        # A class that was passed as an object is unpickled before `workdir` is entered, so it must be on the path.
        variables |= {"PYTHONPATH": SHIPPED_CODE.name} if callable(job.env) else {}
        # pip expands ${NAME} itself, but only in capitals. Leaving that to pip keeps values out of its files.
        pip = substituted(job.pip, lambda name, key: f"${{{name.upper()}}}")
        yield {"working_dir": archive, "env_vars": variables} | ({"pip": pip} if pip else {})


def _early_variables(job: Job) -> dict[str, str]:
    """The `env_vars` that pip or the dynamic loader read before any code of ours could set them."""
    values, for_pip = listed_values(job), variables_in(job.pip)
    early = {name: value for name, value in values.items() if name.startswith(("PIP_", "LD_"))}
    return early | {name.upper(): value for name, value in values.items() if name in for_pip}


def _folder_modes(code: dict[str, Path]) -> dict[str, int]:
    """The modes of the folders that unpacking the files alone would not give back."""
    filled = {path.parent for path in code.values()}
    modes = {name: stat.S_IMODE(path.stat().st_mode) for name, path in code.items() if path.is_dir()}
    return {name: mode for name, mode in modes.items() if mode != USUAL_FOLDER_MODE or code[name] not in filled}
