"""The figures in docs/cluster.md: python -m benchmarks.failures [kills] [submit] [hosts]. `hosts` needs root."""

import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from rl_cluster.cluster.startup import embedded_ray
from rl_cluster.runs.run_folder import read_metrics
from tests.cluster.nodes import LiveRun
from tests.cluster.service import COMMAND, Head
from tests.hosts.network import HOME, Network, wait_until

# Notes the time in a file for each process, from a step that only training reaches.
STOPWATCH = """
import os, time
import gymnasium

class Stopwatch(gymnasium.Wrapper):
    def __init__(self, folder):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.path, self.steps = f"{folder}/{os.getpid()}.times", 0

    def step(self, action):
        self.steps += 1
        if self.steps % 100 == 5:
            with open(self.path, "a") as file:
                print(time.time(), file=file)
        return self.env.step(action)
"""


def step_times(folder: Path) -> dict[int, list[float]]:
    times = {int(path.stem): [*map(float, path.read_text().split("\n")[:-1])] for path in folder.glob("*.times")}
    return {pid: noted for pid, noted in times.items() if noted}


def kills(scratch: Path) -> dict:
    """CartPole to 475, through ten killed workers and two killed servers. The steps are slowed to make time."""
    victims = random.Random(1)
    settings = {"workers": 3, "envs_per_worker": "auto", "stop": {"return": 475, "steps": 2_000_000}, "evaluation": {}}
    settings["algorithm"] = "a3c"
    with embedded_ray(cpus=3), LiveRun(scratch, {"step_seconds": 0.001}, checkpoint_seconds=2, **settings) as run:
        for turn in range(12):
            run.until_training(3)
            victim = run.team.server if turn in (4, 9) else victims.choice(run.team.slots).actor
            os.kill(run.pid(victim), signal.SIGKILL)
            run.until(lambda status: status.notices)
        reason = run.until(lambda status: status.stop_reason, 1200).stop_reason
    keys = ("steps", "return_mean", "worker_restarts", "server_restarts")
    return {"reached": reason} | {key: value for key, value in run.summary.items() if key in keys or "gradients" in key}


def submit(scratch: Path) -> dict:
    """Seconds from typing the command to the first training step."""
    (scratch / "stopwatch.py").write_text(STOPWATCH)
    seconds: dict[str, list[float]] = {"train": [], "submit": []}
    job = ["env=stopwatch.py:Stopwatch", "workers=2", "stop.steps=2000"]
    with tempfile.TemporaryDirectory() as home, Head(Path(home)) as head:
        for _ in range(3):
            for command, options in {"train": [], "submit": ["--address", head.url]}.items():
                with tempfile.TemporaryDirectory() as notes:
                    words, began = [*COMMAND, command, *job, f"env_kwargs.folder={notes}", *options], time.time()
                    printed = subprocess.run(words, cwd=scratch, check=True, capture_output=True, text=True).stdout
                    wait_until(lambda: step_times(Path(notes)), "a step")
                    if options:
                        head.until(printed.strip())
                    seconds[command].append(min(times[0] for times in step_times(Path(notes)).values()) - began)
    return seconds | {"extra": median(seconds["submit"]) - median(seconds["train"])}


def hosts(scratch: Path) -> dict:
    """A head that runs no worker, and two hosts with one each."""
    with contextlib.closing(Network(["head", "one", "two"])) as network:
        for name in ("head", "one", "two"):
            network.boot(name)
        network.hosts["head"].run("""echo 'export RAY_OVERRIDE_RESOURCES={\\"CPU\\":0}' >> .bashrc""")
        network.ray_up("head", ["one", "two"])
        figures = {"plain": throughput(network)}
        network.delay("head", 10)
        figures["20 ms"] = throughput(network)
        ratio = figures["20 ms"]["steps_per_second"] / figures["plain"]["steps_per_second"]
        return figures | {"ratio": ratio} | recovery(network)


def submitted(network: Network, job: str) -> str:
    return network.laptop.run(
        f"mkdir -p project; cd project; rl-cluster submit {job} workers=2 cpus_per_worker=$(nproc)"
    ).strip()


def throughput(network: Network) -> dict:
    """The default job's rate, leaving out the first three seconds with both workers."""
    wait_until(lambda: all(network.hosts[name].run("pgrep raylet", check=False) for name in ("one", "two")), "Ray")
    name = submitted(network, "env=CartPole-v1 algorithm=a3c stop.seconds=15")
    network.laptop.run(f"sleep 20; rl-cluster logs --follow {name}")
    rows = [
        row
        for row in read_metrics(network.hosts["head"].path(f"{HOME}/.rl_cluster/runs/{name}"))
        if row["workers"] == 2
    ]
    first, last = next(row for row in rows if row["seconds"] > rows[0]["seconds"] + 3), rows[-1]
    return {
        "steps_per_second": (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"]),
        "best_return": max(row["return_mean"] or 0 for row in rows),
    }


def recovery(network: Network) -> dict:
    """Seconds until a killed worker's successor steps, and until a host that is switched off is reported."""
    network.laptop.write("project/stopwatch.py", STOPWATCH)
    name = submitted(network, "env=stopwatch.py:Stopwatch env_kwargs.folder=/tmp stop.steps=1e9")
    one, two = network.hosts["one"], network.hosts["two"]
    replaced: list[float] = []
    seen = wait_until(lambda: step_times(two.path("/tmp")) and step_times(one.path("/tmp")), "both step")
    for _ in range(3):
        time.sleep(1)
        killed = float(one.run(f"kill -9 {max(seen)}; date +%s.%N"))
        wait_until(lambda seen=seen: step_times(one.path("/tmp")).keys() > seen.keys(), "a successor steps")
        seen = step_times(one.path("/tmp"))
        replaced.append(seen[max(seen)][0] - killed)
    [log] = network.hosts["head"].path("/tmp").glob(f"rl-*/ray/session_2*/logs/job-driver-{name}.log")
    lost = time.time()
    network.power_off("one")
    wait_until(lambda: log.read_text().count("is being replaced") > 3, "the loss is reported")
    noticed = time.time()
    [times] = step_times(two.path("/tmp")).values()
    meanwhile = [lost, *sorted(moment for moment in times if lost < moment < noticed), noticed]
    pause = max(later - earlier for earlier, later in itertools.pairwise(meanwhile))
    return {"replaced_seconds": replaced, "noticed_seconds": noticed - lost, "other_workers_longest_pause": pause}


if __name__ == "__main__":
    for figure in (kills, submit, hosts):
        if figure.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as folder:
                print(figure.__name__, json.dumps(figure(Path(folder))), flush=True)
