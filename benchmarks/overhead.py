"""How much longer `make train` and the races take than on another commit, side by side. Fails past 10%.

python -m benchmarks.overhead 1371b44
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.race import TARGETS, command
from benchmarks.stopwatch import ROOT, launched, time_to_target

MOST_RATIO = 1.1
LIMIT_SECONDS = 60
RACES = ["CartPole-v1", "Acrobot-v1"]  # Those that `a3c`, whose learning rule is the same in 0.1.0, can finish.


def on(source: Path, words: list[str]) -> list[str]:
    """The command, on the package in `source`. Ray's workers take their import path from the driver's variables."""
    return ["env", f"PYTHONPATH={source}", sys.executable, "-m", "rl_cluster", *words]


def make_train(source: Path, seed: int) -> float:
    began = time.monotonic()
    with launched(on(source, ["train", str(source / "jobs/cartpole.yaml"), f"seed={seed}"])) as (process, _):
        process.wait()
    return time.monotonic() - began


def race(source: Path, task: str, seed: int) -> float:
    # The other commit may have no evaluation keys, and then it plays no episodes but training's.
    words = [word for word in command("a3c", task, seed, [], {})[1:] if source == ROOT or "evaluation" not in word]
    return min(time_to_target(on(source, words), TARGETS[task], LIMIT_SECONDS).target, LIMIT_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("--tasks", nargs="*", choices=TARGETS, default=RACES)
    parser.add_argument("--seeds", type=int, default=15)
    parser.add_argument("--first-seed", type=int, default=201)
    options = parser.parse_args()
    seeds, ratios = range(options.first_seed, options.first_seed + options.seeds), {}
    print(f"| case | median seconds on {options.commit} | here | ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", options.commit], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "x"], cwd=folder, input=archive, check=True)
        sources = [Path(folder), ROOT]
        subprocess.run(
            [sys.executable, "-m", "compileall", "-q", *(path / "rl_cluster" for path in sources)], check=True
        )
        for case in ["make train", *options.tasks]:
            times = [
                [race(source, case, seed) if case in TARGETS else make_train(source, seed) for source in sources]
                for seed in seeds
            ]
            before, now = map(median, zip(*times, strict=True))
            ratios[case] = now / before
            print(f"| {case} | {before:.2f} | {now:.2f} | {ratios[case]:.2f} |", flush=True)
    if options.tasks:
        print(f"The races' geometric mean is {geometric_mean(ratios[task] for task in options.tasks):.2f}.")
    if missed := [case for case, ratio in ratios.items() if ratio > MOST_RATIO]:
        sys.exit(f"More than {MOST_RATIO - 1:.0%} slower: {', '.join(missed)}")


if __name__ == "__main__":
    main()
