"""Real actors on a simulator that waits 10 ms a step, so that two cores can show 32 workers; and the server's limit."""

import argparse
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

from benchmarks.race import TARGETS
from benchmarks.staleness import first_success, snapshots
from benchmarks.stopwatch import ROOT
from rl_cluster.cluster.roles import team_for
from rl_cluster.cluster.startup import embedded_ray
from rl_cluster.job import Job
from rl_cluster.job_loading import load_job
from rl_cluster.runs.preparation import prepare

WAIT_SECONDS = 0.01
COUNTS = (32, 16, 8, 4, 2, 1)
PLOT = ROOT / "docs" / "images" / "scaling.png"


class Waiting(gymnasium.wrappers.TimeLimit):
    """CartPole-v1. With `stragglers`, one instance in eight is ten times as slow."""

    def __init__(self, env_index: int, stragglers: bool = False) -> None:
        super().__init__(CartPoleEnv(), 500)
        self.seconds = WAIT_SECONDS * (10 if stragglers and env_index % 8 == 7 else 1)

    def step(self, action: Any) -> Any:
        time.sleep(self.seconds)
        return super().step(action)


def job(workers: int, **settings: Any) -> Job:
    common = {"env": "benchmarks.scaling:Waiting", "algorithm": "a3c", "workers": workers, "cpus_per_worker": 0.05}
    return load_job(None, common | {"stop": {"seconds": 600}, "evaluation.every_steps": 100} | settings)


def steady(job: Job, spares: dict, seconds: float) -> dict[str, float]:
    """Rates over `seconds`, once every worker has pushed. They are fitted slopes, as pushes can come in bursts."""
    plan, start, _ = prepare(job)
    start.record, rows = {"generation": 0}, []
    with contextlib.closing(team_for(plan, spares)) as team:
        team.start(start)
        while sum(map(bool, team.advance().pushes.values())) < job.workers:
            pass
        while not rows or rows[-1]["seconds"] - rows[0]["seconds"] < seconds:
            rows += team.advance().reports
        team.halt("done")
    spans = np.diff(times := [row["seconds"] for row in rows])
    rates = {key: np.polyfit(times, [row[key] for row in rows], 1)[0] for key in ("steps", "gradients_pushed")}
    return rates | {"server_load": np.average([row["server_load"] for row in rows[1:]], weights=spans)}


def to_target(workers: int, seed: int, spares: dict | None) -> dict[str, Any]:
    with contextlib.closing(snapshots(job(workers, seed=seed), spares)) as marks:
        return first_success(marks, "CartPole-v1", TARGETS["CartPole-v1"])


def plot(speed_ups: dict[int, float]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((5, 3.4), layout="tight")
    axes = figure.subplots()
    axes.plot([1, 32], [1, 32], ":", color="grey", label="perfect")
    axes.plot(list(speed_ups), list(speed_ups.values()), "o-", label="a3c")
    axes.set(xlabel="workers", ylabel="steps a second, against one worker", xticks=COUNTS)
    axes.legend()
    figure.savefig(PLOT, dpi=100)


def warm_actors() -> dict:
    """They keep start-up out of the figures."""
    spares: dict = {"server": [], "worker": []}
    steady(job(32), spares, 1)
    return spares


def step_rates() -> None:
    spares = warm_actors()
    for algorithm in ("a3c", "a2c"):
        even, uneven = (
            steady(job(32, algorithm=algorithm, env_kwargs={"stragglers": slow}), spares, 8)["steps"]
            for slow in (False, True)
        )
        print(f"{algorithm}: {even:.0f} steps/s; with stragglers {uneven:.0f} ({uneven / even:.0%})", flush=True)
    rates = {count: steady(job(count), spares, 8 if count > 4 else 16)["steps"] for count in COUNTS}
    for count, rate in rates.items():
        print(f"{count} workers: {rate:.0f} steps/s, {rate / rates[1]:.1f}x", flush=True)
    plot({count: rate / rates[1] for count, rate in rates.items()})


def times_to_target(seeds: list[int]) -> None:
    spares = warm_actors()
    many = [to_target(32, seed, spares) for seed in seeds]
    with ThreadPoolExecutor(len(seeds)) as pool:  # Side by side: each sleeps 98% of the time.
        one = list(pool.map(lambda seed: to_target(1, seed, None), seeds))
    for label, records in (("32 workers", many), ("1 worker", one)):
        times = sorted(round(record["seconds"], 1) for record in records)
        dropped = sum(r["gradients_dropped"] for r in records) / sum(r["gradients_pushed"] for r in records)
        # A snapshot counts the pushes that wait for the next update as dropped, so this is an upper bound.
        print(f"{label} to the target: median {median(times)} s of {times}; at most {dropped:.1%} dropped")


def server() -> None:
    flood = {"envs_per_worker": 1, "rollout_steps": 1, "pushes_per_update": 8, "max_staleness": 1000}
    for label, env in (("64x64 MLP", "CartPole-v1"), ("Atari network", "benchmarks.screens:Screens")):
        rates = steady(job(3, env=env, **flood), {"server": [], "worker": []}, 4)
        pushes, load = rates["gradients_pushed"], rates["server_load"]
        print(f"{label}: {pushes:.0f} pushes/s on {load:.0%} of a core; {1000 * load / pushes:.2f} ms a push")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["rates", "target", "server"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103, 104, 105])
    options = parser.parse_args()
    with embedded_ray(warm_workers=4):
        {"rates": step_rates, "target": lambda: times_to_target(options.seeds), "server": server}[options.part]()


if __name__ == "__main__":
    main()
