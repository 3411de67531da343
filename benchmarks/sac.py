"""What `algorithm: sac` reaches on its defaults in few steps: python -m benchmarks.sac

It scores the policy that each run hands over, on fresh episodes. A run goes on each core, with two workers that take
turns in it. Each result is appended to --results as it comes, and one that is already there is not run again. It fails
if a median misses its mark.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median
from typing import Any, NamedTuple

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import gymnasium
import numpy as np
from gymnasium import spaces

import rl_cluster
from benchmarks.results import Results
from rl_cluster.cores import usable_cores
from rl_cluster.job_file import parse_overrides


class SparseReacher(gymnasium.Wrapper):
    """MuJoCo's two-jointed arm, which pays −1 for each step that its tip is not within 2 cm of the goal."""

    REACH_METRES = 0.02

    def __init__(self) -> None:
        super().__init__(gymnasium.make("Reacher-v5"))
        place, joints = (spaces.Box(-np.inf, np.inf, (size,), np.float64) for size in (2, 6))
        self.observation_space = spaces.Dict(observation=joints, achieved_goal=place, desired_goal=place)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: dict[str, Any]) -> float:
        return -float(np.linalg.norm(achieved_goal - desired_goal) > self.REACH_METRES)

    def _seen(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        angles, goal, speeds, tip_from_goal = np.split(numbers, [4, 6, 8])
        return {"observation": np.r_[angles, speeds], "achieved_goal": goal + tip_from_goal, "desired_goal": goal}

    def reset(self, **options: Any) -> Any:
        return self._seen(self.env.reset(**options)[0]), {}

    def step(self, action: np.ndarray) -> Any:
        numbers, _, terminated, truncated, _ = self.env.step(action)
        seen = self._seen(numbers)
        reward = self.compute_reward(seen["achieved_goal"], seen["desired_goal"], {})
        return seen, reward, terminated, truncated, {"is_success": reward == 0}


class Task(NamedTuple):
    env: str
    budget: int
    mark: float
    episodes: int = 20
    info: str | None = None  # The number in `info` that is scored, in the place of the return.


TASKS = {
    "Pendulum": Task("Pendulum-v1", 5000, -200, 100),
    "SparseReacher": Task("benchmarks.sac:SparseReacher", 20_000, 0.9, 100, "is_success"),
    "LunarLanderContinuous": Task("LunarLanderContinuous-v3", 50_000, 250, 50),
    "LunarLander": Task("LunarLander-v3", 100_000, 200, 50),
    "HalfCheetah": Task("HalfCheetah-v5", 100_000, 6000),
    "Walker2d": Task("Walker2d-v5", 100_000, 3000),
    "Ant": Task("Ant-v5", 100_000, 2000),
}


def score(name: str, seed: int, changes: list[str]) -> float:
    task = TASKS[name]
    job = {"env": task.env, "algorithm": "sac", "stop": {"steps": task.budget}, "seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        run = rl_cluster.train(
            out=folder, progress=False, **job | {"workers": 0, "interleave": 2} | parse_overrides(changes)
        )
        result = rl_cluster.evaluate(run, task.episodes, seed=1)
    return result["info"][task.info] if task.info else result["mean_return"]


def measured(results: Results, case: dict[str, Any]) -> float:
    value = results.of(score, **case)
    print(f"{case['name']}, seed {case['seed']}: {value:.4g}", file=sys.stderr)
    return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103, 104, 105])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--results", type=Results, default="runs/sac.jsonl")
    options = parser.parse_args()
    cases = [{"name": name, "seed": seed, "changes": options.set} for seed in options.seeds for name in options.tasks]
    with ProcessPoolExecutor(usable_cores()) as pool:
        scores = list(pool.map(partial(measured, options.results), cases))
    print("| task | steps | median | range | mark |\n" + "| --- " * 5 + "|")
    missed = []
    for name in options.tasks:
        task, own = TASKS[name], [value for case, value in zip(cases, scores, strict=True) if case["name"] == name]
        print(f"| {name} | {task.budget:,} | {median(own):.4g} | {min(own):.4g} to {max(own):.4g} | {task.mark:g} |")
        missed += [name] * (median(own) < task.mark)
    if missed:
        sys.exit(f"marks missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
