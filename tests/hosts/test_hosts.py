"""What a user does, on a cluster that the real `ray up` has made from cluster.yaml."""

import contextlib
import json
import time

import pytest

from tests.hosts.network import Network, wait_until

pytestmark = pytest.mark.hosts

TARGET = 400
# Each host has room for one worker. The simulator waits, so that the hosts can share a few cores.
JOB = "env: pole.py:Pole\nworkers: {{min: 2, max: 4}}\ncpus_per_worker: {cores}\ncheckpoint_seconds: 3\n"
PROJECT = {
    "pole.py": """
import time
import gymnasium
from parts import TASK

class Pole(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make(TASK))
        self.pause = float(open("data/pause.csv").read())

    def step(self, action):
        time.sleep(self.pause)
        return self.env.step(action)
""",
    "parts.py": "TASK = 'CartPole-v1'",
    "data/pause.csv": "0.0005",
}


@pytest.fixture
def network():
    with contextlib.closing(Network(["head", "one", "two", "three"])) as network:
        for name in ("head", "one", "two"):
            network.boot(name)
        network.ray_up("head", ["one", "two", "three"])
        cores = network.laptop.run("nproc").strip()
        for name, text in (PROJECT | {"job.yaml": JOB.format(cores=cores)}).items():
            network.laptop.write(f"project/{name}", text)
        yield network


def until(network, name, what, condition):
    def check():
        status = json.loads(network.laptop.run(f"sleep 4; rl-cluster status {name} --json"))
        print(time.strftime("%X"), what, status)
        assert condition(status) or status["status"] in ("PENDING", "RUNNING"), status["message"]
        return condition(status) and status

    return wait_until(check, what, timeout=400)


@pytest.mark.parametrize("algorithm", ["a3c", "a2c"])
def test_a_run_reaches_its_target_through_every_failure(network, algorithm):
    laptop, head = network.laptop, network.hosts["head"]
    assert laptop.run("ip route show default") == ""
    assert "127.0.0.1:8265" in head.run("ss -ltnH sport = :8265").split()
    name = laptop.run(f"rl-cluster submit project/job.yaml algorithm={algorithm} stop.steps=1e9").strip()
    laptop.run("rm -r project")

    def training_with(workers):
        steps = until(network, name, f"{workers} workers", lambda now: now["workers"] == workers)["steps"]
        until(network, name, f"{workers} workers step", lambda now: now["steps"] > steps)

    training_with(3)
    network.power_off("one")
    training_with(2)
    network.cut("two")
    training_with(1)
    network.heal("two")
    network.boot("three")
    training_with(3)
    head.run("kill -9 $(pgrep -f '^ray::ServerActor')")
    until(network, name, "the server returns", lambda now: now["server_restarts"] == 1)
    training_with(3)
    until(network, name, "the target", lambda now: now["return_mean"] >= TARGET)

    laptop.run(f"rl-cluster stop {name}; rl-cluster fetch {name} --out run")
    assert json.loads(laptop.run("rl-cluster evaluate run --best --episodes 5 --json"))["mean_return"] >= TARGET
    summary, log = json.loads(laptop.run("cat run/summary.json")), laptop.run(f"rl-cluster logs {name}")
    assert summary["gradients_pushed"] == summary["gradients_applied"] + summary["gradients_dropped"]
    assert (summary["worker_restarts"], summary["server_restarts"]) == (2, 1)
    for incident in summary["incidents"]:
        assert incident["message"] in log
    assert all(f"lost with its node, {network.address[host]}" in log for host in ("one", "two")), log
    assert laptop.run("cat .ray/auth_token") not in log


def test_a_sweep_comes_home_from_hosts_that_share_no_disk(network):
    laptop = network.laptop
    sweep = "workers=2 stop.steps=6e4 evaluation.episodes=2 'tune.space.learning_rate=[1e-3,3e-3]' tune.seeds=1"
    name = laptop.run(f"rl-cluster submit project/job.yaml {sweep}").strip()
    laptop.run("rm -r project")
    until(network, name, "a trial steps", lambda now: now["workers"] == 2 and now["steps"])
    # Two workers cannot both be on the head.
    busy = next(host for host in ("one", "two") if network.hosts[host].run("pgrep -f ^ray::WorkerActor", check=False))
    network.power_off(busy)
    status = until(network, name, "the sweep ends", lambda now: now["status"] == "SUCCEEDED")
    assert (status["trials_scored"], status["trials_failed"], status["worker_restarts"]) == (2, 0, 1)
    laptop.run(f"rl-cluster fetch {name} --out sweep")
    assert len(laptop.run("cat sweep/ranking.csv").splitlines()) == 3
    assert json.loads(laptop.run("rl-cluster evaluate sweep/000-seed1 --episodes 1 --json"))["steps"] >= 60_000
    laptop.run("rl-cluster train sweep/best.yaml workers=0 stop.steps=100")
