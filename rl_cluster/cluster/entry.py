"""What a submitted job runs on the head: `entry ID train|tune ...` or `entry ID resume STORAGE ...`."""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from rl_cluster.cluster.shipping import PACKAGE, SHIPPED_CODE
from rl_cluster.cluster.submission import INIT_FROM
from rl_cluster.errors import JobError
from rl_cluster.runs.storage import CODE, Stored, copy_home

LINK = "rl-cluster"


def main(words: list[str]) -> None:
    shipped = PACKAGE.parent
    runs = Path.home() / ".rl_cluster" / "runs"
    runs.mkdir(parents=True, exist_ok=True)
    # The Jobs API returns no files, but the log API beside it follows links, behind the same token.
    # Ray unpacks what we ship in SESSION/runtime_resources/working_dir_files/.
    with suppress(FileExistsError):
        (shipped.parents[2] / "logs" / LINK).symlink_to(runs)
    if not words:
        return
    name, command, *rest = words
    folder = runs / name
    if command == "resume":
        storage, *overrides = rest
        if storage:
            copy_home(Stored(storage), folder)
        arguments = [str(folder), *overrides]
    else:
        SHIPPED_CODE.mkdir(exist_ok=True)
        shutil.copytree(SHIPPED_CODE, folder / CODE)
        paths = {"workdir": folder / CODE, "init_from": folder / CODE / INIT_FROM}
        overrides = [f"{key}={json.dumps(str(path))}" for key, path in paths.items() if path.exists()]
        arguments = [str(shipped / "job.yaml"), "--out", str(folder), *overrides, *rest]
    # The command sends the run's own copy of the code to its workers, in place of this job's files.
    os.environ["RAY_OVERRIDE_JOB_RUNTIME_ENV"] = "1"
    os.execv(sys.executable, [sys.executable, "-m", "rl_cluster", command, *arguments])


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except JobError as error:
        sys.exit(str(error))
