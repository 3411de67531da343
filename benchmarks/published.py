"""Trains each jobs/ALGORITHM/TASK.yaml that has a published score, in this process, and compares.

    python -m benchmarks.published [JOB.yaml …] [key=value …]

Whatever back end trains, the last policy is scored on Gymnasium's own environment.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import rl_cluster
from benchmarks.stopwatch import ROOT
from rl_cluster.job_file import parse_overrides
from rl_cluster.job_loading import load_job

JOBS = ROOT / "jobs"
# RL Baselines3 Zoo's benchmark.md: mean evaluation return and training steps, of one run each.
PUBLISHED = {
    "a2c": {"acrobot": (-83, 5e5), "pendulum": (-163, 1e6), "lunarlander": (156, 2e5)},
    "ppo": {"acrobot": (-74, 1e6), "pendulum": (-172, 1e5), "lunarlander": (242, 1e6)},
    "trpo": {"acrobot": (-83, 1e5), "pendulum": (-175, 1e5), "lunarlander": (133, 2e5)},
}


def published(path: Path) -> tuple[float, float] | None:
    return PUBLISHED.get(path.parent.name, {}).get(path.stem)


def row(path: Path, seeds: list[int], episodes: int, overrides: dict) -> str:
    job, (score, budget) = load_job(path, overrides), published(path)
    steps = int(min(job.stop.steps or budget, budget))
    settings = overrides | {"workers": 0, "interleave": job.worker_range[1], "stop": {"steps": steps}}
    scores = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            run = rl_cluster.train(path, out=folder, progress=False, seed=seed, **settings)
            scores.append(
                rl_cluster.evaluate(run, episodes, seed=seed, backend="plain", latest=True, greedy=True)["mean_return"]
            )
        print(f"{job.algorithm} on {job.env}, seed {seed}: {scores[-1]:.1f}", file=sys.stderr)
    ours = f"{fmean(scores):.0f} | {', '.join(f'{each:.0f}' for each in scores)} | {steps / 1000:.0f}k"
    return f"| `{job.algorithm}` | {job.env} | {ours} | {score} | {budget / 1000:.0f}k |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="job files (default: all), and settings for every one of them")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--episodes", type=int, default=100)
    options = parser.parse_args()
    overrides = parse_overrides(word for word in options.words if "=" in word)
    paths = [Path(word).resolve() for word in options.words if "=" not in word]
    for path in paths:
        if not published(path):
            parser.error(f"{path} has no published score")
    print("| method | task | mean | by seed | steps | published | its steps |\n" + "| --- " * 7 + "|")
    for path in paths or filter(published, sorted(JOBS.glob("*/*.yaml"))):
        print(row(path, options.seeds, options.episodes, overrides), flush=True)


if __name__ == "__main__":
    main()
