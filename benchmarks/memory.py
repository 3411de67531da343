"""Resident memory of each process in a run that is ten times as long as the default."""

import argparse
import contextlib
import time
from collections import defaultdict

import psutil

from benchmarks.stopwatch import COMMAND, launched

ROLES = {"ray::WorkerActor": "worker", "ray::ServerActor": "server"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", default=["env=CartPole-v1", "algorithm=a3c"], help="as for rl-cluster train"
    )
    parser.add_argument("--steps", type=float, default=1e7)
    options = parser.parse_args()
    samples: dict[tuple[str, int], list[float]] = defaultdict(list)
    with launched([COMMAND, "train", *options.words, f"stop={{steps: {int(options.steps)}}}"]) as (process, _):
        driver = psutil.Process(process.pid)
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                titles = {child: "".join(child.cmdline()[:1]).partition(".")[0] for child in driver.children(True)}
                actors = {child: ROLES[title] for child, title in titles.items() if title in ROLES}
                for member, role in ({driver: "driver"} | actors).items() if actors else ():
                    samples[role, member.pid].append(member.memory_info().rss / 1e6)
            time.sleep(0.5)
    print("| process | MB after a tenth of the run | half | nine tenths | peak |")
    print("| --- " * 5 + "|")
    for (role, _), sizes in sorted(samples.items()):
        marks = [sizes[len(sizes) * tenths // 10] for tenths in (1, 5, 9)]
        print(f"| {role} | {' | '.join(f'{size:.0f}' for size in [*marks, max(sizes)])} |")


if __name__ == "__main__":
    main()
