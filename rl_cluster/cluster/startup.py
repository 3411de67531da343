"""Starting an embedded Ray, or joining a cluster."""

import contextlib
import logging
import os
import secrets
import shutil
import socket
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import ray

from rl_cluster.cluster.capacity import shortage
from rl_cluster.cluster.fork_server import EMBEDDED_VARIABLES, fork_server, socket_folder
from rl_cluster.cores import usable_cores
from rl_cluster.errors import JobError
from rl_cluster.job import Job
from rl_cluster.service import ray_patches
from rl_cluster.service.handover import offered_to_workers
from rl_cluster.service.shipping import runtime_env

QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextlib.contextmanager
def ray_running(job: Job, address: str | None) -> Iterator[bool]:
    """Uses the Ray that the caller has started, or the cluster at `address`, or starts one and stops it.

    Yields whether it has started one.
    """
    job.require_variables()
    embedded = not (ray.is_initialized() or address)
    with contextlib.ExitStack() as stack:
        if ray.is_initialized():
            pass
        elif address:
            stack.callback(ray.shutdown)
            connect(job, address)
        else:
            # Only Ray can count the GPUs.
            if lack := shortage(job, [{"CPU": usable_cores(), "GPU": 1e9}]):
                raise JobError(lack)
            # Trials that train in their own process can import Tune while the driver does.
            module = "tune" if job.tune and not job.workers else "actors"
            stack.enter_context(embedded_ray(job.worker_range[0] + 1, preload=module))
        stack.enter_context(offered_to_workers(job))
        yield embedded


def connect(job: Job, address: str) -> None:
    with runtime_env(job) as shipped:
        try:
            host, _, port = address.rpartition(":")
            if port.isdigit() and "/" not in host:  # Ray would try a closed port for minutes.
                socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
            ray_patches.init(address=address, runtime_env=shipped, **QUIET)
        except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise JobError(f"cannot join the Ray cluster at {address}: {error}") from None


@contextlib.contextmanager
def embedded_ray(warm_workers: int = 0, cpus: int | None = None, preload: str = "actors") -> Iterator[None]:
    """A private Ray on loopback that tries no outside address and leaves no files."""
    folder = socket_folder()
    cpus = cpus or usable_cores()
    system_config = {
        "preload_python_modules": [f"rl_cluster.cluster.{preload}"],
        "enable_metrics_collection": False,
        "enable_pipe_based_agent_to_parent_health_check": True,
    }
    # Each worker opens Ray's folder to all users, so it lies inside a private one.
    settings = {"num_cpus": cpus, "temp_dir": f"{folder}/ray", "_system_config": system_config}
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        # Without a token, Ray would write one in the user's home, and say so.
        stack.enter_context(patch.dict(os.environ, RAY_AUTH_TOKEN=secrets.token_hex()))
        with patch.dict(os.environ, EMBEDDED_VARIABLES):
            launcher = stack.enter_context(fork_server()).launcher
            address = stack.enter_context(ray_patches.embedded_node(warm_workers, launcher, **settings))
            stack.callback(ray.shutdown)
            ray_patches.init(address=address, **QUIET)
        yield
