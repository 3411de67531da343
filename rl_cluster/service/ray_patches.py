"""Every patch and import of Ray's private modules. tests/cluster/test_ray_patches.py holds Ray to each of them."""

import contextlib
import functools
import resource
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import auto_init_hook, ray_constants, services, utils, worker
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.runtime_env.packaging import get_excludes_from_ignore_files

_raylet: Any = ray._raylet
# The raylet ends with its agents, and holds their standard input open: this lives exactly as long as it does.
IDLE_AGENT = "sh -c \"trap '' TERM; exec cat\""
rayignore_rules = functools.partial(get_excludes_from_ignore_files, include_gitignore=False)


def init(**options: Any) -> None:
    """`ray.init`, which leaves this process its signals and its output."""
    with (
        # Ray would exit on SIGTERM, and the run would not be saved.
        patch.object(utils, "set_sigterm_handler"),
        # Ray's C++ would abort 3 s after SIGTERM, perhaps during the save. Its variable is read only on import.
        patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        # Under `uv run`, Ray would upload the current folder and have each worker build its environment anew.
        patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # The run reports each loss itself; Ray would add pages of its nodes' logs to standard output.
        patch.object(worker, "listen_error_messages"),
    ):
        ray.init(**options)


def _start_node(edit: Callable[[list[str]], list[str]], **settings: Any) -> Node:
    """What `ray start --head --no-monitor` starts. `edit` may change the command of each process."""
    popen = services.ConsolePopen
    with contextlib.suppress(ValueError):  # Each worker takes some of the raylet's files; `ray.init` does this too.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    ensure_token_if_auth_enabled()
    parameters = RayParams(no_monitor=True, dashboard_agent_listen_port=0, **settings)
    # Out of our process group, so that a signal to the group leaves a Ray to save from.
    # The kernel still ends these processes if this one is killed.
    with patch.object(services, "ConsolePopen", lambda words, **how: popen(edit(words), start_new_session=True, **how)):
        return Node(parameters, head=True, shutdown_at_exit=False, spawn_reaper=True)


def start_jobs_node(host: str, port: int, cpus: int, folder: str) -> Node:
    def edit(command: list[str]) -> list[str]:
        # Of the dashboard's other modules, one calls cloud metadata addresses and each costs a process.
        dashboard = any(word.endswith("dashboard/dashboard.py") for word in command)
        return [*command, "--modules-to-load=JobHead,NodeHead,StateHead"] if dashboard else command

    dashboard = {"include_dashboard": True, "dashboard_host": host, "dashboard_port": port}
    node = _start_node(edit, node_ip_address=host, num_cpus=cpus, temp_dir=folder, **dashboard)
    utils.write_ray_address(node.gcs_address, folder)  # How a job tells this cluster from others here.
    return node


@contextlib.contextmanager
def embedded_node(warm_workers: int, launcher: list[str], **settings: Any) -> Iterator[str]:
    """Runs only a GCS, a raylet and its workers, whose commands it gives to `launcher`. Yields the address."""
    with contextlib.ExitStack() as stack:
        # Ray caches the first token that it reads, and a later cluster will have another.
        (tokens := _raylet.AuthenticationTokenLoader.instance()).reset_cache()
        stack.callback(tokens.reset_cache)
        # Ray would listen on every interface. Its variable is read only on import, which the user may have done.
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        with contextlib.ExitStack() as starting:
            # Ray's processes inherit this mask, so a SIGTERM to all, as Slurm sends it, leaves a Ray to save from.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            starting.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            # The API server asks three cloud metadata addresses where it runs, even with no dashboard.
            starting.enter_context(patch.object(Node, "start_api_server"))
            # The answer only sets a flag of the dashboard's agent, and importing a web server for it takes 0.2 s.
            starting.enter_context(patch.object(utils, "get_dashboard_dependency_error"))
            starting.enter_context(patch.object(services, "get_node", _get_node))
            edit = functools.partial(_lean_raylet, warm_workers, launcher)
            node = _start_node(edit, include_log_monitor=False, **settings)
            stack.callback(_kill, node)
        yield node.gcs_address


def _lean_raylet(warm_workers: int, launcher: list[str], command: list[str]) -> list[str]:
    if services.RAYLET_EXECUTABLE not in command:
        return command
    given = dict(word.split("=", 1) for word in command if "=" in word)
    for port in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN", "RUNTIME_ENV_AGENT"):
        # The raylet waits for each agent to write down its port; -1 stands for none.
        _raylet.persist_port(given["--session_dir"], given["--node_id"], getattr(_raylet, f"{port}_PORT_NAME"), -1)
    # The raylet drops the setup script if it is the second word, and otherwise adds an argument for it.
    python, setup, *worker = shlex.split(given["--python_worker_command"])
    changed = {
        # Ray would start a worker for each core, however few the job needs.
        "--num_prestart_python_workers": warm_workers,
        "--maximum_startup_concurrency": max(warm_workers, 2),
        "--python_worker_command": subprocess.list2cmdline([python, setup, *launcher, *worker]),
        # The two agents serve the dashboard and runtime environments, and add a second to the start.
        "--dashboard_agent_command": IDLE_AGENT,
        "--runtime_env_agent_command": IDLE_AGENT,
    }
    kept = [word for word in command if word.partition("=")[0] not in changed]
    return kept + [f"{flag}={value}" for flag, value in changed.items()]


def _get_node(gcs_address: str, node_id: str, get_node: Any = services.get_node) -> Any:
    """Ray sleeps for a whole second if the raylet needs over 0.1 s to register, as it may on a busy machine."""
    client, deadline = _raylet.GcsClient(address=gcs_address), time.monotonic() + 10
    while not client.get_all_node_info() and time.monotonic() < deadline:
        time.sleep(0.01)
    return get_node(gcs_address, node_id)


def _kill(node: Node) -> None:
    """Nothing is left to save, so no process gets time to drain, and no worker outlives the raylet."""
    family = []
    with contextlib.suppress(psutil.NoSuchProcess):
        (raylet,) = node.all_processes[ray_constants.PROCESS_TYPE_RAYLET]
        family = psutil.Process(raylet.process.pid).children(recursive=True)
    node.kill_all_processes(check_alive=False)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()


def plain_trial_actors() -> contextlib.AbstractContextManager[Any]:
    """Tune gives its actors a runtime environment, for Lightning's sake. The embedded Ray has no agent for one."""
    return patch("ray.tune.execution.class_cache._ActorClassCache.get", staticmethod(functools.cache(ray.remote)))


def forbid_auto_init() -> None:
    """A call made after a shutdown would start another Ray, which would ask cloud metadata addresses."""
    auto_init_hook.enable_auto_connect = False
