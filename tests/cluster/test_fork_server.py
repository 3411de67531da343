"""The embedded Ray's workers are forks, and still as independent as new processes."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

from rl_cluster.cluster.fork_server import fork_server
from rl_cluster.cluster.startup import embedded_ray
from tests.commands import PATIENCE, alive, wait_until


def new_worker():
    @ray.remote(num_cpus=0)
    class Worker:
        def facts(self):
            draws = {"numpy": np.random.random(), "python": random.random()}
            return draws | {"pid": os.getpid(), "parent": os.getppid(), "late": os.environ.get("SET_LATE")}

        def status_of_a_child(self):
            return subprocess.run(["sh", "-c", "exit 7"]).returncode

    worker = Worker.remote()
    return worker, ray.get(worker.facts.remote(), timeout=PATIENCE)


@pytest.fixture(scope="class")
def forks():
    """The fork server's process."""
    before = set(psutil.Process().children())
    with fork_server(), pytest.MonkeyPatch.context() as monkeypatch:
        (process,) = set(psutil.Process().children()) - before
        monkeypatch.setenv("SET_LATE", "yes")
        with embedded_ray(cpus=2):
            yield process


class TestOneForkServer:
    def test_workers_are_its_forks_with_random_numbers_of_their_own(self, forks):
        (_, first), (_, second) = new_worker(), new_worker()
        assert first["parent"] == second["parent"] == forks.pid
        assert first["numpy"] != second["numpy"] and first["python"] != second["python"]

    def test_a_worker_has_the_raylets_variables_and_can_wait_for_its_children(self, forks):
        worker, facts = new_worker()
        assert facts["late"] == "yes" and ray.get(worker.status_of_a_child.remote()) == 7

    def test_a_killed_worker_leaves_no_zombie_and_takes_no_other_with_it(self, forks):
        (doomed, facts), (other, _) = new_worker(), new_worker()
        ray.kill(doomed)
        wait_until(lambda: not psutil.pid_exists(facts["pid"]))
        assert ray.get(other.facts.remote())["parent"] == new_worker()[1]["parent"] == forks.pid

    def test_workers_go_on_and_new_ones_start_when_it_has_been_killed(self, forks):
        earlier, _ = new_worker()
        forks.kill()
        later = [new_worker() for _ in range(3)]  # More than the idle workers that Ray keeps.
        assert psutil.Process(later[-1][1]["parent"]).name() == "raylet" and ray.get(earlier.facts.remote())


def test_it_ends_and_leaves_no_folder_when_its_owner_is_killed():
    program = "from rl_cluster.cluster.fork_server import ForkServer as F; print((s := F()).launcher[-1]); input()"
    with subprocess.Popen([sys.executable, "-uc", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        folder = Path(owner.stdout.readline().decode().strip()).parent
        (forks,) = psutil.Process(owner.pid).children()
        assert folder.stat().st_mode & 0o077 == 0
        owner.kill()
    wait_until(lambda: not alive(forks))
    assert not folder.exists()
