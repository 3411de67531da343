"""Does each method, on its defaults and two Ray workers, evaluate at 475 on CartPole within two minutes?

python -m benchmarks.methods [METHOD …]
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

from rl_cluster.cluster.roles import evaluator_for, team_for
from rl_cluster.cluster.startup import embedded_ray
from rl_cluster.evaluation.process import EvaluatorProcess
from rl_cluster.job_loading import load_job
from rl_cluster.methods.table import METHODS, method_class
from rl_cluster.runs.driver import Driver
from rl_cluster.runs.preparation import prepare

TARGET, SECONDS = 475, 120
JOB = {"env": "CartPole-v1", "workers": 2, "stop": {"seconds": SECONDS}, "evaluation": {"every_steps": 10_000}}


def reach(algorithm: str, seed: int, spares: dict) -> tuple[int, float] | None:
    """The steps and the seconds until an evaluation first reaches the target, if one does in time."""
    began, passed = time.monotonic(), []
    prepared = prepare(load_job(None, JOB | {"algorithm": algorithm, "seed": seed}))
    with tempfile.TemporaryDirectory() as folder, EvaluatorProcess() as process:
        driver = Driver(Path(folder), prepared, team_for(prepared.plan, spares), evaluator_for(prepared.plan, process))

        def watch(status):
            for report in status.reports:
                if report.get("evaluation_score", 0) >= TARGET:
                    passed.append((report["evaluation_steps"], time.monotonic() - began))
                    driver.interrupt()

        driver.run(watch)
    return passed[0] if passed and passed[0][1] <= SECONDS else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "methods", nargs="*", default=[name for name in METHODS if not method_class({"algorithm": name}).external]
    )
    parser.add_argument("--seeds", type=int, default=5)
    options, spares = parser.parse_args(), {}
    print("| method | seeds that pass | median steps | most steps | most seconds |\n" + "| --- " * 5 + "|")
    with embedded_ray(warm_workers=3, cpus=2):
        for algorithm in options.methods:
            results = [reach(algorithm, seed, spares) for seed in range(1, options.seeds + 1)]
            figures = "| | "
            if passed := list(filter(None, results)):
                steps, seconds = zip(*passed, strict=True)
                figures = f"{median(steps) / 1000:.0f}k | {max(steps) / 1000:.0f}k | {max(seconds):.0f}"
            print(f"| `{algorithm}` | {len(passed)} of {options.seeds} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
