"""Seconds until 16 workers reach 3,000 on a HalfCheetah that waits 20 ms a step: python -m benchmarks.waiting

`sac` runs on real actors, and its time counts from before Ray starts. The on-policy jobs only count their steps, on a
HalfCheetah that does not wait, and are credited with the simulators' full rate and with no time to start, which no real
run could beat. It fails if the lead over the best of them is under its mark.
"""

import argparse
import math
import sys
import time
from statistics import median
from typing import Any

import gymnasium

from benchmarks.results import Results
from benchmarks.staleness import PEERS_SETTINGS, first_success, looked_at_often, snapshots

TASK, TARGET, WORKERS, WAIT_SECONDS, LEAST_LEAD = "HalfCheetah-v5", 3000, 16, 0.02, 4
MOST_SAC_STEPS, MOST_ON_POLICY_STEPS = 50_000, 1_000_000
# A key that `sac` lacks has `auto` choose `a3c-ppo`, with its settings for that cost of a step.
ON_POLICY = {
    "auto, moderate": {"step_cost": "moderate", "pair_episodes": True},
    "auto, expensive": {"step_cost": "expensive", "pair_episodes": True},
    "a3c-ppo, tuned": {"algorithm": "a3c-ppo", "step_cost": "moderate"} | PEERS_SETTINGS[TASK],
}


class Waiting(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(WAIT_SECONDS)
        return self.env.step(action)


def sac_seconds(seed: int) -> float:
    from rl_cluster.cluster.startup import embedded_ray

    began = time.monotonic()
    settings = {"env": TASK, "wrappers": ["benchmarks.waiting:Waiting"], "algorithm": "sac", "seed": seed}
    job = looked_at_often(settings | {"workers": WORKERS, "cpus_per_worker": 0.05, "stop.steps": MOST_SAC_STEPS})
    with embedded_ray():
        marks = [(time.monotonic() - began, mark) for mark in snapshots(job)]
    return next((seconds for seconds, mark in marks if first_success([mark], TASK, TARGET)), math.inf)


def seconds_of(entrant: str, seed: int) -> float:
    if entrant == "sac":
        return sac_seconds(seed)
    settings = {"env": TASK, "seed": seed, "workers": 0, "interleave": WORKERS, "stop.steps": MOST_ON_POLICY_STEPS}
    record = first_success(snapshots(looked_at_often(settings | ON_POLICY[entrant])), TASK, TARGET)
    return (record["steps"] if record else MOST_ON_POLICY_STEPS) * WAIT_SECONDS / WORKERS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103, 104, 105])
    parser.add_argument("--results", type=Results, default="runs/waiting.jsonl")
    options, medians = parser.parse_args(), {}
    print("| job | median seconds | range |\n| --- | --- | --- |")
    for entrant in ("sac", *ON_POLICY):
        times = [options.results.of(seconds_of, entrant=entrant, seed=seed) for seed in options.seeds]
        medians[entrant] = median(times)
        print(f"| {entrant} | {medians[entrant]:.0f} | {min(times):.0f} to {max(times):.0f} |", flush=True)
    lead = min(medians[entrant] for entrant in ON_POLICY) / medians["sac"]
    print(f"The lead is {lead:.1f}x.")
    if lead < LEAST_LEAD:
        sys.exit(f"The mark is {LEAST_LEAD}x.")


if __name__ == "__main__":
    main()
