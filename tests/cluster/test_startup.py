"""The embedded Ray keeps to this machine."""

import ipaddress
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
import ray

from tests.commands import COMMAND, rl_cluster

# With loopback alone, nothing can leave even if the start-up breaks; strace still sees each attempt.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "isolated"]


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_a_whole_run_names_no_address_but_loopback_and_leaves_no_files(tmp_path):
    trace = tmp_path / "trace"
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    traced = [*ISOLATED, "strace", "--follow-forks", "--seccomp-bpf", "-s", "0", "-e", calls, "-o", trace]
    if not shutil.which("unshare") or subprocess.run([*traced, "true"], capture_output=True).returncode:
        pytest.skip("needs strace, iproute2 and network namespaces")
    words = ["train", "env=CartPole-v1", "workers=2", "cpus_per_worker=0.5", "stop.steps=5000"]
    # An empty home: a ray_bootstrap_config.yaml there would keep Ray from its metadata calls by itself.
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        variables = {"HOME": home, "TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "1"}
        result = rl_cluster(*words, cwd=tmp_path, command=[*traced, *COMMAND], **variables)
        left = list(Path(home).iterdir())
    assert result.returncode == 0, result.stderr
    named = re.findall(r'(\w+)\(.*(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text())
    assert {"bind", "connect"} <= {call for call, _ in named}
    assert {(call, address) for call, address in named if not is_loopback(address)} == set()
    assert left == [] and "token" not in result.stderr


def test_it_listens_on_loopback_only_and_a_run_uses_the_callers_ray(ray_here, train):
    node = ray.get_runtime_context().get_node_id()
    assert train(env="CartPole-v1", workers=2, stop={"steps": 5000}).summary["status"] == "finished"
    assert ray.is_initialized() and ray.get_runtime_context().get_node_id() == node
    ours = {process.pid for process in [psutil.Process(), *psutil.Process().children(recursive=True)]}
    sockets = [each for each in psutil.net_connections() if each.pid in ours and each.status == psutil.CONN_LISTEN]
    assert sockets and all(is_loopback(each.laddr.ip) for each in sockets)


def test_its_folders_are_the_users_alone(ray_here):
    session = Path(ray._private.worker.global_worker.node.get_session_dir_path())
    ray.get(ray.remote(lambda: None).remote())  # A worker has started, and has opened Ray's own folders.
    assert session.parents[1].name.startswith("rl") and session.parents[1].stat().st_mode & 0o777 == 0o700
