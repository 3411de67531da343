"""A one-machine cluster with the Jobs API: on loopback only, and behind a token."""

import functools
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any
from unittest import mock

from rl_cluster.cores import usable_cores
from rl_cluster.errors import JobError, RunFailed

LOOPBACK = "127.0.0.1"


def serve(port: int, cpus: int | None, announce: Callable[[str, str], None]) -> None:
    """Runs until a signal ends it. `announce` gets the Jobs API's URL and Ray's own address."""
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError as error:
        raise JobError(
            f"cannot listen on port {port}: {os.strerror(error.errno or 0)}; choose another --port"
        ) from None
    os.environ.pop("RAY_ADDRESS", None)
    os.environ |= {
        "RAY_AUTH_MODE": "token",
        "RAY_worker_niceness": "0",
        "GRPC_VERBOSITY": "ERROR",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Read at import: keeps Ray on loopback.
        "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],  # Jobs run `python`.
    }
    from rl_cluster.service.client import Service

    with tempfile.TemporaryDirectory(prefix="rl-", dir="/tmp") as scratch:
        # Each worker opens Ray's folder to all users, so it lies inside a private one.
        node = _start_node(port, usable_cores() if cpus is None else cpus, f"{scratch}/ray")
        try:
            ended = threading.Event()
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda *_: ended.set())
            service = Service(f"http://{LOOPBACK}:{port}")
            announce(service.get_address(), node.gcs_address)
            while not ended.wait(1):
                if dead := node.dead_processes():
                    raise RunFailed(f"Ray's {dead[0][0]} process has ended. Start the head again, and resume the jobs")
            service.stop_all()
        finally:
            node.kill_all_processes(check_alive=False, allow_graceful=True)


def _start_node(port: int, cpus: int, scratch: str) -> Any:
    from ray._private import services, utils
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    start_process = services.start_ray_process

    def start_jobs_api_only(command: list[str], process_type: str, **options: Any) -> Any:
        # Of the dashboard's other modules, one calls cloud metadata addresses and each costs a process.
        if process_type == "dashboard":
            command = [*command, "--modules-to-load=JobHead,NodeHead,StateHead"]
        return start_process(command, process_type, **options)

    ensure_token_if_auth_enabled()
    settings = RayParams(
        node_ip_address=LOOPBACK,
        num_cpus=cpus,
        temp_dir=scratch,
        include_dashboard=True,
        dashboard_host=LOOPBACK,
        dashboard_port=port,  # type: ignore[arg-type]  # Ray annotates it as a flag.
        dashboard_agent_listen_port=0,
        no_monitor=True,
    )
    # Out of our process group, so that a signal to the group leaves a cluster for the jobs to save from.
    # The kernel still ends these processes if this one is killed.
    apart = functools.partial(services.ConsolePopen, start_new_session=True)
    with mock.patch.multiple(services, start_ray_process=start_jobs_api_only, ConsolePopen=apart):
        node = Node(settings, head=True, shutdown_at_exit=False, spawn_reaper=True)
    utils.write_ray_address(node.gcs_address, scratch)  # How a job tells this cluster from others here.
    return node
