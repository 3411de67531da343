"""`a3c` on CartPole's compiled back ends, where no wrapper can watch: its own rate, and the score of its policy."""

import argparse
import tempfile
from statistics import median

import rl_cluster
from benchmarks.stopwatch import ROOT

JOBS = {"defaults": {"env": "CartPole-v1"}, "jobs/throughput.yaml": {"job": ROOT / "jobs" / "throughput.yaml"}}
STEPS, TARGET = 1_000_000, 475


def measure(job: dict, backend: str, seed: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        run = rl_cluster.train(**job, backend=backend, seed=seed, stop={"steps": STEPS}, out=folder, progress=False)
        score = rl_cluster.evaluate(run, backend="plain")["mean_return"]
        return run.summary["steps"] / run.summary["seconds"], score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[201, 202, 203, 204, 205])
    seeds = parser.parse_args().seeds
    print(f"| job | back end | steps a second: median (range) | seeds that end at {TARGET} or more |")
    print("| --- " * 4 + "|")
    for name, job in JOBS.items():
        for backend in ("native", "envpool"):
            rates, scores = zip(*(measure(job, backend, seed) for seed in seeds), strict=True)
            spread = f"{median(rates) / 1000:.0f}k ({min(rates) / 1000:.0f} to {max(rates) / 1000:.0f})"
            learned = sum(score >= TARGET for score in scores)
            print(f"| {name} | `{backend}` | {spread} | {learned} of {len(seeds)} |", flush=True)


if __name__ == "__main__":
    main()
