"""Hands the values of environment variables to a cluster's processes, through the memory of Ray's head.

Not through a runtime environment: the Jobs API returns that to every caller, it stands on each worker's command line,
where other users can read it, and Ray changes values that hold a `$`. Ray is imported only where it is needed.
"""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator

from rl_cluster.errors import JobError
from rl_cluster.job import Job
from rl_cluster.variables import value_of


def listed_values(job: Job) -> dict[str, str]:
    """The variables under `env_vars`. One that is not set is refused."""
    return {name: value_of(name, "env_vars") for name in job.env_vars}


def _set_variables(content: bytes) -> None:
    for name, value in json.loads(content).items():
        os.environ[name] = value
        value_of(name, "env_vars")  # From now on, no message shows it.


def collect_from_submitter(key: str) -> None:
    """Moves the values that `submit` left on the head into this process's environment."""
    from ray.experimental.internal_kv import GcsClient

    store = GcsClient(address=os.environ["RAY_ADDRESS"])
    if (content := store.internal_kv_get(key.encode())) is None:
        raise JobError("the values of env_vars have gone from the head; submit the job again")
    store.internal_kv_del(key.encode(), False)
    _set_variables(content)


def _prefix() -> str:
    import ray

    return f"rl-cluster-variables/{ray.get_runtime_context().get_job_id()}/"


@contextlib.contextmanager
def offered_to_workers(job: Job) -> Iterator[None]:
    """While the block runs, the workers can have this process's values of the job's variables."""
    from ray.experimental import internal_kv

    with contextlib.ExitStack() as stack:
        if names := os.environ.keys() & {*job.env_vars, *job.variables()}:
            key = _prefix() + secrets.token_hex(4)  # One program may train several jobs at once.
            internal_kv._internal_kv_put(key, json.dumps({name: os.environ[name] for name in names}))
            stack.callback(internal_kv._internal_kv_del, key)
        yield


def collect_from_driver() -> None:
    """Sets in a worker's environment the variables that its driver offers."""
    from ray.experimental import internal_kv

    if internal_kv._internal_kv_initialized():
        for key in internal_kv._internal_kv_list(_prefix()):
            _set_variables(internal_kv._internal_kv_get(key) or b"{}")
