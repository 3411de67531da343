"""32 workers on a simulator whose steps take uneven times: python -m benchmarks.uneven

Seconds from launch until 100 episodes average the target, against Stable-Baselines3 with 32 processes; and the
asynchronous methods' steps a second, against the simulators' own. It fails if a mark is missed.
"""

import argparse
import json
import math
import random
import sys
import time
from statistics import median
from typing import Any

import gymnasium
from gymnasium.envs.classic_control import PendulumEnv

from benchmarks.peers import FOREVER, TUNED_BY_TASK
from benchmarks.results import Results
from benchmarks.stopwatch import COMMAND, WRAPPER, time_to_target

ENV = "benchmarks.uneven:UnevenPendulum-v0"
WORKERS, TARGET = 32, -250
STEP_SECONDS, SIGMA, RESET_SECONDS, EPISODE_STEPS = 0.01, 1.0, 0.2, 200
SIMULATORS_RATE = WORKERS / (STEP_SECONDS + RESET_SECONDS / EPISODE_STEPS)
LEAST_LEAD, LEAST_SHARE = 3.5, 0.85
RATE_SECONDS = 20
# Its settings for Pendulum, with the same batch shared among more processes.
PEER = TUNED_BY_TASK["Pendulum-v1"] | {"envs": WORKERS, "n_steps": 32, "processes": True}


class Uneven(PendulumEnv):
    """Waits a log-normal time for each step, and longer for a reset."""

    def __init__(self) -> None:
        super().__init__()
        self._random = random.Random()

    def reset(self, **options: Any) -> Any:
        time.sleep(RESET_SECONDS)
        return super().reset(**options)

    def step(self, action: Any) -> Any:
        time.sleep(self._random.lognormvariate(math.log(STEP_SECONDS) - SIGMA**2 / 2, SIGMA))
        return super().step(action)


gymnasium.register(ENV.partition(":")[2], "benchmarks.uneven:Uneven", max_episode_steps=EPISODE_STEPS)


def race(entrant: str, seed: int, limit: float) -> float:
    job = [f"env={ENV}", f"workers={WORKERS}", "cpus_per_worker=0.05", f"seed={seed}", f"stop.steps={FOREVER}"]
    ours = [COMMAND, "train", *job, f"wrappers=[{WRAPPER}]", "evaluation.wrappers=[]"]
    peer = [sys.executable, "-m", "benchmarks.peers", "sb3-ppo-tuned", ENV, str(seed), json.dumps(PEER)]
    return time_to_target(ours if entrant == "ours" else peer, TARGET, limit).target


def rate(algorithm: str) -> float:
    from benchmarks.scaling import job, steady
    from rl_cluster.cluster.startup import embedded_ray

    with embedded_ray():
        settings = job(WORKERS, env=ENV, algorithm=algorithm)
        return steady(settings, {"server": [], "worker": []}, RATE_SECONDS)["steps"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs="*", type=int, default=[101, 102, 103, 104, 105])
    parser.add_argument("--algorithms", nargs="*", default=["auto", "a3c", "a3c-ppo"])
    parser.add_argument("--limit", type=float, default=180, help="seconds that each race may take")
    parser.add_argument("--results", type=Results, default="runs/uneven.jsonl")
    options = parser.parse_args()
    missed = []
    for algorithm in options.algorithms:
        steps = options.results.of(rate, algorithm=algorithm)
        print(f"{algorithm}: {steps:,.0f} steps a second, {steps / SIMULATORS_RATE:.0%} of the simulators'", flush=True)
        missed += [f"the rate of {algorithm}"] * bool(steps < LEAST_SHARE * SIMULATORS_RATE)
    times: dict[str, list[float]] = {"ours": [], "peer": []}
    for seed in options.seeds:
        for entrant, own in times.items():
            own.append(options.results.of(race, entrant=entrant, seed=seed, limit=options.limit))
            print(f"{entrant}, seed {seed}: {own[-1]:.1f} s", flush=True)
    if options.seeds:
        lead = min(median(times["peer"]), options.limit) / median(times["ours"])
        print(f"medians: ours {median(times['ours']):.1f} s, the peer's {median(times['peer']):.1f} s; {lead:.1f}x")
        missed += ["the lead"] * (lead < LEAST_LEAD)
    if missed:
        sys.exit(f"marks missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
