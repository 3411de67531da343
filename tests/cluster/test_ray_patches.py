"""Ray still calls or reads all that ray_patches.py patches, in the way that it counts on."""

import contextlib
import ctypes
import os
import re
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import psutil
import pytest
import ray
from ray._private import auto_init_hook, ray_constants, services
from ray._private.node import Node

from rl_cluster.cluster.fork_server import EMBEDDED_VARIABLES
from rl_cluster.cluster.startup import embedded_ray
from rl_cluster.service import ray_patches
from tests.cluster.service import free_port
from tests.commands import PATIENCE, ROOT, alive, wait_until


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    """Even where a patch has stopped working, Ray tries no address but loopback."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # With this, Ray does not ask which cloud it is on.
    refuse = Mock(side_effect=pytest.fail.Exception("Ray looks for this machine's outside address"))
    with patch.dict(os.environ, HOME=str(home)), patch.object(services, "node_ip_address_from_perspective", refuse):
        yield home


@pytest.fixture(scope="class")
def start():
    """One embedded Ray, the stand-ins that were in place as it started, and the commands that it meant to run."""
    stand_ins, before = {}, set(psutil.Process().children())

    def recorded(target, name, *value):
        stand_ins[name] = value[0] if value else Mock()
        return patch.object(target, name, stand_ins[name])

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(ray_patches, "patch", Mock(wraps=patch, object=recorded))
        monkeypatch.setattr(ray_patches, "_lean_raylet", edit := Mock(wraps=ray_patches._lean_raylet))
        monkeypatch.setattr(ray_patches, "_get_node", Mock(wraps=ray_patches._get_node))
        monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)  # As when the user has imported Ray.
        handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            with embedded_ray(warm_workers=1, cpus=3):  # Ray ends idle workers beyond one for each core.
                processes = {child.name(): child for child in set(psutil.Process().children()) - before}
                commands = {Path(call.args[2][0]).name: call.args[2] for call in edit.call_args_list}
                forks = processes.pop(Path(sys.executable).name)
                wait_until(lambda: forks.children() and len(processes["raylet"].children()) == 2)
                family = [*processes["raylet"].children(), forks, *forks.children()]
                yield SimpleNamespace(stand_ins=stand_ins, commands=commands, processes=processes, family=family)
        finally:
            signal.signal(signal.SIGTERM, handler)
    wait_until(lambda: not any(map(alive, [*processes.values(), *family])))


class TestOneEmbeddedStart:
    def test_python_gets_no_sigterm_handler(self, start):
        start.stand_ins["set_sigterm_handler"].assert_called()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    def test_the_core_worker_installs_no_sigterm_handler(self, start):
        # The signal module knows only of the handlers that Python has installed.
        assert ctypes.pythonapi.PyOS_getsig(signal.SIGTERM) == signal.SIG_DFL

    def test_nothing_listens_for_the_nodes_errors(self, start):
        wait_until(lambda: "ray_listen_error_messages" not in [thread.name for thread in threading.enumerate()])
        start.stand_ins["listen_error_messages"].assert_called_once()

    def test_the_node_is_on_loopback(self, start):
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        sockets = [each for process in start.processes.values() for each in process.net_connections()]
        hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}

    def test_no_api_server_or_monitor_starts(self, start):
        start.stand_ins["start_api_server"].assert_called_once()
        assert start.commands.keys() == start.processes.keys() == {"gcs_server", "raylet"}

    def test_no_web_server_is_imported_for_the_agents_flag(self, start):
        start.stand_ins["get_dashboard_dependency_error"].assert_called_once()

    def test_the_wait_for_the_raylet_is_ours(self, start):
        context = ray.get_runtime_context()
        start.stand_ins["get_node"].assert_called_once_with(context.gcs_address, context.get_node_id())

    def test_each_process_has_a_session_of_its_own(self, start):
        assert all(os.getsid(process.pid) == process.pid for process in start.processes.values())

    def test_the_raylet_starts_idle_agents_and_warm_workers(self, start):
        meant, given = start.commands["raylet"], start.processes["raylet"].cmdline()
        assert {word.partition("=")[0] for word in given} == {word.partition("=")[0] for word in meant}
        assert [member.name() for member in start.family].count("cat") == 2
        assert len(start.family) == 4  # The two agents, the fork server and one worker.

    def test_the_token_is_the_runs_own(self, start, home):
        headers = ray._raylet.AuthenticationTokenLoader.instance().get_token_for_http_header()
        assert list(headers.values()) == [f"Bearer {os.environ['RAY_AUTH_TOKEN']}"]
        assert not (home / ".ray").exists()

    def test_ray_works_after_sigterm_to_each_of_its_processes(self, start):
        for process in (members := [*start.processes.values(), *start.family]):
            # Checked first, because Ray would end this process too if the signal ended its GCS.
            masks = re.findall(r"Sig(?:Blk|Ign):\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())
            assert any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks), process
            process.terminate()
        pid = ray.get(ray.remote(lambda: os.getpid()).remote(), timeout=PATIENCE)
        assert pid in [member.pid for member in members] and all(map(alive, members))

    def test_a_trial_has_no_runtime_environment(self, start, tmp_path):
        from ray import tune

        class Impatient(tune.Callback):
            def on_step_begin(self, **info):
                assert time.monotonic() < deadline, "the trial waits for a runtime environment"

        def trial(config):
            return {"variables": len(ray.get_runtime_context().runtime_env.get("env_vars", {}))}

        deadline = time.monotonic() + PATIENCE
        with ray_patches.plain_trial_actors(), patch.dict(os.environ, TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1"):
            trials = tune.run(trial, callbacks=[Impatient()], storage_path=str(tmp_path), verbose=0).trials
        assert trials[0].last_result["variables"] == 0


def test_the_heads_dashboard_loads_only_the_modules_of_the_jobs_api(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
    forget_token = ray._raylet.AuthenticationTokenLoader.instance().reset_cache
    with (
        tempfile.TemporaryDirectory(prefix="rl", dir="/tmp") as folder,
        patch.dict(os.environ, EMBEDDED_VARIABLES, RAY_AUTH_TOKEN="0" * 64),
    ):
        forget_token()
        node = ray_patches.start_jobs_node("127.0.0.1", free_port(), 0, folder)
        try:
            log = Path(node.get_logs_dir_path(), "dashboard.log").read_text()
            assert ray._private.utils.read_ray_address(folder) == node.gcs_address and not node.dead_processes()
        finally:
            family = [
                member for _, process in node.live_processes() for member in psutil.Process(process.pid).children()
            ]
            ray.shutdown()  # Starting a node has given this process a client of its GCS.
            node.kill_all_processes(check_alive=False)
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            forget_token()
    assert set(re.findall(r"Loading \w+: <class '[\w.]+\.(\w+)'>", log)) == {"JobHead", "NodeHead", "StateHead"}


def test_a_call_after_the_shutdown_starts_no_other_ray(monkeypatch):
    monkeypatch.setattr(auto_init_hook, "enable_auto_connect", True)
    monkeypatch.setattr(Node, "__init__", Mock(side_effect=pytest.fail.Exception("Ray starts by another way")))
    monkeypatch.setattr(ray, "init", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        ray.put(0)
    ray_patches.forbid_auto_init()
    with pytest.raises(ray.exceptions.RaySystemError, match="has not been started"):
        ray.put(0)


def test_only_rayignore_gives_rules(tmp_path):
    (tmp_path / ".rayignore").write_text("*.mp4\n")
    (tmp_path / ".gitignore").write_text("*.csv\n")
    (rule,) = ray_patches.rayignore_rules(tmp_path)
    assert rule(tmp_path / "film.mp4") and not rule(tmp_path / "map.csv")


def test_no_other_file_names_a_private_module_of_ray():
    private = re.compile(r"\bray(\.\w+)*\._[a-z]|from ray[\w.]* import (\([^)]*|.*)\b_\w")
    naming = [path for path in ROOT.glob("rl_cluster/**/*.py") if private.search(path.read_text())]
    assert naming == [ROOT / "rl_cluster/service/ray_patches.py"]
