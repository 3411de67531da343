"""What a submitted job runs on the head: `entry ID train|tune|resume`, and options for that command."""

import json
import os
import shutil
import sys
from contextlib import suppress

from rl_cluster.errors import JobError
from rl_cluster.runs.files import read_json, restore_folders
from rl_cluster.runs.storage import CODE, Stored, fetch_run
from rl_cluster.service.contents import runs_on_head
from rl_cluster.service.handover import collect_from_submitter
from rl_cluster.service.shipping import PACKAGE, SHIPPED_CODE, SHIPPED_MODES
from rl_cluster.service.submission import INIT_FROM

LINK = "rl-cluster"
# Ray logs a job's command line, so a continuation's overrides, which may hold a secret, come in this file.
CONTINUATION = "continuation.json"
VALUES_KEY = "RL_CLUSTER_VALUES_KEY"  # The variable that says where the head holds the values of `env_vars`.


def main(args: list[str]) -> None:
    shipped = PACKAGE.parent
    runs = runs_on_head()
    runs.mkdir(parents=True, exist_ok=True)
    runs.parent.chmod(0o700)
    # The Jobs API returns no files, but the log API beside it follows links, behind the same token.
    # Ray unpacks what we ship in SESSION/runtime_resources/working_dir_files/.
    with suppress(FileExistsError):
        (shipped.parents[2] / "logs" / LINK).symlink_to(runs)
    if not args:
        return
    name, command, *rest = args
    folder = runs / name
    if key := os.environ.pop(VALUES_KEY, None):
        collect_from_submitter(key)
    if command == "resume":
        storage, *overrides = read_json(shipped / CONTINUATION)
        if storage:
            fetch_run(Stored(storage), folder)
        command_args = [str(folder), *overrides, *rest]
    else:
        SHIPPED_CODE.mkdir(exist_ok=True)
        restore_folders(SHIPPED_CODE, SHIPPED_MODES)
        shutil.copytree(SHIPPED_CODE, folder / CODE)
        with suppress(FileNotFoundError):  # `fetch` restores the folders from it.
            shutil.copy(SHIPPED_MODES, folder / CODE)
        paths = {"workdir": folder / CODE, "init_from": folder / CODE / INIT_FROM}
        overrides = [f"{key}={json.dumps(str(path))}" for key, path in paths.items() if path.exists()]
        command_args = [str(shipped / "job.yaml"), "--out", str(folder), *overrides, *rest]
    # The command sends the run's own copy of the code to its workers, in place of this job's files.
    os.environ["RAY_OVERRIDE_JOB_RUNTIME_ENV"] = "1"
    os.execv(sys.executable, [sys.executable, "-m", "rl_cluster", command, *command_args])


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except JobError as error:
        sys.exit(str(error))
