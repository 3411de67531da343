"""Seconds from launch until the last 100 training episodes average the target, for each task and entrant.

The table goes to standard output. Each race goes to standard error as it ends, as a line of JSON.
"""

import argparse
import json
import math
import sys
from pathlib import Path
from statistics import median

from benchmarks.peers import FOREVER, PEERS
from benchmarks.stopwatch import ROOT, WRAPPER, Timing, time_to_target

TARGETS = {
    "CartPole-v1": 475,
    "Acrobot-v1": -100,
    "Pendulum-v1": -250,
    "LunarLander-v3": 200,
    "HalfCheetah-v5": 1500,
    "Walker2d-v5": 1500,
}
OURS = ("a3c-ppo", "a3c")
TRAIN = [str(Path(sys.executable).with_name("rl-cluster")), "train"]


def job_file(entrant: str, task: str) -> Path:
    return ROOT / "jobs" / entrant / f"{task.rpartition('-')[0].lower()}.yaml"


def command(entrant: str, task: str, seed: int, overrides: list[str]) -> list[str]:
    if entrant in PEERS:
        return [sys.executable, "-m", "benchmarks.peers", entrant, task, str(seed)]
    job = job_file(entrant, task)
    words = [str(job)] if job.exists() else [f"env={task}", f"algorithm={entrant}"]
    return [*TRAIN, *words, f"seed={seed}", f"wrappers=[{WRAPPER}]", f"stop={{steps: {FOREVER}}}", *overrides]


def row(task: str, entrant: str, timings: list[Timing], limit: float) -> str:
    def seconds(value: float) -> str:
        return f"{value:.1f}" if math.isfinite(value) else f"over {limit:g}"

    times = [timing.target for timing in timings]
    steps = median(timing.steps if math.isfinite(timing.target) else math.inf for timing in timings)
    cells = [
        f"{task}, {TARGETS[task]}",
        entrant,
        f"{seconds(median(times))} ({seconds(min(times))} to {seconds(max(times))})",
        f"{sum(map(math.isfinite, times))} of {len(times)}",
        f"{steps:,.0f}" if math.isfinite(steps) else "",
        f"{median(timing.steps_per_second for timing in timings):,.0f}",
        seconds(median(timing.first_step for timing in timings)),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--entrants", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, "sb3-ppo-tuned"])
    parser.add_argument("--seeds", type=int, default=9)
    parser.add_argument("--first-seed", type=int, default=101)
    parser.add_argument("--limit", type=float, default=120, help="seconds that each race may take")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="job keys for our entrants")
    options = parser.parse_args()
    print("| task, target | entrant | seconds: median (range) | reached | steps | steps/s | first step, s |")
    print("| --- " * 7 + "|")
    for task in options.tasks:
        timings: dict[str, list[Timing]] = {entrant: [] for entrant in options.entrants}
        # Seed by seed, so that a machine whose speed drifts is fair to all.
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            for entrant, own in timings.items():
                own.append(time_to_target(command(entrant, task, seed, options.set), TARGETS[task], options.limit))
                figures = {
                    key: round(value, 2) if math.isfinite(value) else None for key, value in own[-1]._asdict().items()
                }
                print(json.dumps({"task": task, "entrant": entrant, "seed": seed} | figures), file=sys.stderr)
        for entrant, own in timings.items():
            print(row(task, entrant, own, options.limit), flush=True)


if __name__ == "__main__":
    main()
