"""Starting an embedded Ray, or joining a cluster."""

import contextlib
import functools
import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import node, ray_constants, services, utils

from rl_cluster.cluster.capacity import shortage
from rl_cluster.cores import usable_cores
from rl_cluster.errors import JobError
from rl_cluster.job import Job
from rl_cluster.service.handover import offered_to_workers
from rl_cluster.service.shipping import runtime_env

_raylet: Any = ray._raylet
EMBEDDED_VARIABLES = {
    # Despite its name, this keeps every Ray process on loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_worker_niceness": "0",  # At Ray's default of 15, any other busy process starves training.
    "OPENBLAS_NUM_THREADS": "1",
}
QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
# The raylet holds its agents' standard input open, so this lives exactly as long as the raylet does.
# The raylet also ends with its agents, so they ignore SIGTERM.
IDLE_AGENT = "sh -c \"trap '' TERM; exec cat\""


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


@contextlib.contextmanager
def _unobtrusive() -> Iterator[None]:
    with (
        # The run reports each loss itself; Ray would add pages of its nodes' logs, and warn of many workers.
        patch("ray._private.worker.listen_error_messages"),
        # Ray takes SIGTERM twice: in Python, to exit, and in C++, to abort 3 s later, perhaps before we have saved.
        patch.object(utils, "set_sigterm_handler"),
        patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


def connect(job: Job, address: str) -> None:
    with _unobtrusive(), runtime_env(job) as shipped:
        try:
            host, _, port = address.rpartition(":")
            if port.isdigit() and "/" not in host:  # Ray would try a closed port for minutes.
                socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
            ray.init(address=address, runtime_env=shipped, **QUIET)
        except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise JobError(f"cannot join the Ray cluster at {address}: {error}") from None


@contextlib.contextmanager
def _private_token() -> Iterator[None]:
    """Without a token, Ray would write one in the user's home, and say so."""
    loader = _raylet.AuthenticationTokenLoader.instance()
    with patch.dict(os.environ, RAY_AUTH_TOKEN=secrets.token_hex()):
        loader.reset_cache()
        try:
            yield
        finally:
            loader.reset_cache()


@contextlib.contextmanager
def embedded_ray(warm_workers: int = 0, cpus: int | None = None, preload: str = "actors") -> Iterator[None]:
    """A private Ray on loopback that tries no outside address and leaves no files.

    Ray has no switches for most of this, so its private modules are patched while it starts.
    """
    # Unix sockets live here, and their paths may have only 107 bytes.
    folder = tempfile.mkdtemp(prefix="rl", dir=None if len(tempfile.gettempdir()) < 25 else "/tmp")
    cpus = cpus or usable_cores()
    lean_start = functools.partial(_start_process, services.start_ray_process, min(warm_workers, 2 * cpus + 1))
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.enter_context(_private_token())
        stack.enter_context(patch.object(node.Node, "kill_all_processes", _kill_at_once))
        stack.callback(ray.shutdown)
        with (
            patch.dict(os.environ, EMBEDDED_VARIABLES),
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            _unobtrusive(),
            # The API server asks three cloud metadata addresses where it runs, even with no dashboard.
            patch.object(node.Node, "start_api_server"),
            patch.object(node.Node, "start_monitor"),
            patch.object(node.Node, "start_log_monitor"),
            # The answer only sets a flag of the dashboard's agent, and finding it imports a web server.
            patch.object(utils, "get_dashboard_dependency_error"),
            patch.object(services, "start_ray_process", lean_start),
            patch.object(services, "get_node", functools.partial(_get_node, services.get_node)),
            # Out of our process group, so that a signal to the group leaves a server to save from.
            patch.object(services, "ConsolePopen", functools.partial(services.ConsolePopen, start_new_session=True)),
        ):
            ray.init(
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                _temp_dir=f"{folder}/ray",  # Each worker opens it to all users, so it lies inside a private one.
                _system_config={
                    "preload_python_modules": [f"rl_cluster.cluster.{preload}"],
                    "enable_metrics_collection": False,
                    "enable_pipe_based_agent_to_parent_health_check": True,
                },
                **QUIET,
            )
        yield


def _kill_at_once(ours: Any, kill_all: Any = node.Node.kill_all_processes, **options: Any) -> None:
    """Ray would give the raylet a second to drain, though nothing is left to save."""
    family = []
    for raylet in ours.all_processes.get(ray_constants.PROCESS_TYPE_RAYLET, ()):
        with contextlib.suppress(psutil.NoSuchProcess):
            family = psutil.Process(raylet.process.pid).children(recursive=True)
    kill_all(ours, check_alive=False)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()


def _start_process(start: Any, warm_workers: int, command: list[str], kind: str, **options: Any) -> Any:
    if kind == ray_constants.PROCESS_TYPE_RAYLET:
        changed = {
            "--num_prestart_python_workers": str(warm_workers),
            "--maximum_startup_concurrency": str(max(warm_workers, 2)),
            # The two agents serve the dashboard and runtime environments, and take 1.5 s to start.
            "--dashboard_agent_command": IDLE_AGENT,
            "--runtime_env_agent_command": IDLE_AGENT,
        }
        given = dict(word.split("=", 1) for word in command if "=" in word)
        for port in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN", "RUNTIME_ENV_AGENT"):
            # The raylet waits for each agent to write down its port; -1 stands for none.
            name = getattr(_raylet, f"{port}_PORT_NAME")
            _raylet.persist_port(given["--session_dir"], given["--node_id"], name, -1)
        command = [word for word in command if word.partition("=")[0] not in changed]
        command += [f"{flag}={value}" for flag, value in changed.items()]
    # They inherit this mask. So a SIGTERM to every process, as Slurm sends it, leaves a Ray for the run to save from.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        return start(command, kind, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _get_node(get_node: Any, gcs_address: str, node_id: str) -> Any:
    """Ray's own wait for the node sleeps for a whole second."""
    client, deadline = _raylet.GcsClient(address=gcs_address), time.monotonic() + 10
    while not client.get_all_node_info() and time.monotonic() < deadline:
        time.sleep(0.01)
    return get_node(gcs_address, node_id)
