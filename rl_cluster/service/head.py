"""A one-machine cluster with the Jobs API: on loopback only, and behind a token."""

import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable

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
    from rl_cluster.service.ray_patches import start_jobs_node

    with tempfile.TemporaryDirectory(prefix="rl-", dir="/tmp") as scratch:
        # Each worker opens Ray's folder to all users, so it lies inside a private one.
        node = start_jobs_node(LOOPBACK, port, usable_cores() if cpus is None else cpus, f"{scratch}/ray")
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
