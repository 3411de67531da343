"""What `env` and a budget alone reach, from random play (0) to a reference (1): python -m benchmarks.defaults

Workers take turns in one process, and a run goes on each core, unless --ray is given. Each result is appended to
--results as it comes, and one that is already there is not run again. It fails if a mark is missed.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import dropwhile
from statistics import median
from typing import Any, NamedTuple

os.environ["OPENBLAS_NUM_THREADS"] = "1"

from scipy.stats import trim_mean

import rl_cluster
from benchmarks import simulators
from benchmarks.results import Results
from rl_cluster.cores import usable_cores
from rl_cluster.job_file import parse_overrides


class Task(NamedTuple):
    env: str
    budget: int
    random: float | None = None  # None: a simulator of ours, which is scaled on the very episodes that score it.
    reference: float | None = None
    episodes: int = 100
    wrappers: tuple[str, ...] = ()


# Random play is the mean of 40 episodes. A reference is RL Baselines3 Zoo's published PPO, tuned for that task, except
# for Taxi's, which is the optimum.
TASKS = {
    "CartPole": Task("CartPole-v1", 100_000, 26, 500),
    "Acrobot": Task("Acrobot-v1", 300_000, -493, -74),
    "MountainCar": Task("MountainCar-v0", 500_000, -200, -110),
    "Pendulum": Task("Pendulum-v1", 100_000, -1238, -172),
    "LunarLander": Task("LunarLander-v3", 500_000, -223, 242),
    "LunarLanderContinuous": Task("LunarLanderContinuous-v3", 500_000, -212, 271),
    "BipedalWalker": Task("BipedalWalker-v3", 1_000_000, -106, 288, 30),
    "HalfCheetah": Task("HalfCheetah-v5", 1_000_000, -275, 5819, 20),
    "Walker2d": Task("Walker2d-v5", 1_000_000, 2, 3479, 30),
    "Swimmer": Task("Swimmer-v5", 500_000, -1, 282, 20),
    # MiniGrid's observation has a line of text, which the wrapper drops.
    "DoorKey": Task("minigrid:MiniGrid-DoorKey-5x5-v0", 200_000, 0.02, 0.96, 100, ("minigrid.wrappers:ImgObsWrapper",)),
    "Taxi": Task("Taxi-v3", 500_000, -778, 7.93),
    "Storage": Task("benchmarks.simulators:Storage", 1_000_000, episodes=400),
    "Queues": Task("benchmarks.simulators:Queues", 500_000, episodes=40),
    "Pricing": Task("benchmarks.simulators:Pricing", 300_000, episodes=400),
}
# No default was chosen by a score on these.
HELD_OUT = ("LunarLanderContinuous", "BipedalWalker", "Taxi")
SEEDS_BY_WORKERS = {2: 5, 4: 2, 16: 2}
FIRST_SEED = 101
LEAST_INTERQUARTILE_MEAN, LEAST_MEDIAN = 0.95, 0.8
# So many long runs on CartPole must stay above the least return once they have learned, as must their last weights.
LONG_RUNS, LONG_BUDGET, LEARNED_RETURN, LEAST_RETURN = 20, 1_000_000, 495, 450


def trained(task: Task, folder: str, workers: int, seed: int, ray: bool, changes: list[str]) -> rl_cluster.Run:
    team = {"workers": workers, "cpus_per_worker": 0.1} if ray else {"workers": 0, "interleave": workers}
    job = {"env": task.env, "wrappers": list(task.wrappers), "stop": {"steps": task.budget}, "seed": seed}
    return rl_cluster.train(out=folder, progress=False, **job | team | parse_overrides(changes))


@cache
def simulator_scale(name: str) -> tuple[float, float]:
    env, seeds = getattr(simulators, name)(), _simulator_seeds(name)
    env.action_space.seed(0)
    actors = (lambda _: env.action_space.sample(), lambda observation: env.rule(observation, *env.best))
    return tuple(simulators.mean_return(env, act, seeds) for act in actors)


def _simulator_seeds(name: str) -> range:
    """Others than those that the rule was optimised on."""
    return range(10_000, 10_000 + TASKS[name].episodes)


def scaled_score(name: str, **run_keys: Any) -> float:
    """Of the policy that the run hands over, on fresh episodes."""
    task = TASKS[name]
    with tempfile.TemporaryDirectory() as folder:
        run = trained(task, folder, **run_keys)
        if task.reference is None:
            random, reference = simulator_scale(name)
            act = rl_cluster.load_policy(run, seed=0).act
            score = simulators.mean_return(getattr(simulators, name)(), act, _simulator_seeds(name))
        else:
            random, reference = task.random, task.reference
            score = rl_cluster.evaluate(run, task.episodes, seed=1)["mean_return"]
    return (score - random) / (reference - random)


def long_run(**run_keys: Any) -> dict[str, float]:
    """The score of the last weights, and training's lowest mean return after it has learned."""
    with tempfile.TemporaryDirectory() as folder:
        run = trained(TASKS["CartPole"]._replace(budget=LONG_BUDGET), folder, **run_keys)
        learned = dropwhile(lambda mean: mean < LEARNED_RETURN, (row["return_mean"] or 0 for row in run.metrics))
        return {"last": rl_cluster.evaluate(run, latest=True)["mean_return"], "lowest": min(learned, default=0)}


def measured(results: Results, case: dict[str, Any]) -> Any:
    value = results.of(scaled_score if "name" in case else long_run, **case)
    print(
        f"{case.get('name', 'long CartPole')}, {case['workers']} workers, seed {case['seed']}: {value}",
        file=sys.stderr,
    )
    return value


def report(found: list[tuple[dict[str, Any], Any]], names: list[str], counts: list[int]) -> list[str]:
    """Prints the table, and returns the marks that are missed."""

    def scores(workers: int, *tasks: str | None) -> list[Any]:
        return [value for case, value in found if case["workers"] == workers and case.get("name") in tasks]

    print(
        "| task | " + " | ".join(f"{count} workers" for count in counts) + " |\n" + "| --- " * (len(counts) + 1) + "|"
    )
    missed = []
    for name in names:
        own = [scores(count, name) for count in counts]
        cells = [f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in own]
        print(f"| {name}{', held out' * (name in HELD_OUT)} | {' | '.join(cells)} |")
        missed += [f"{name} on {count} workers" for count in counts if median(scores(count, name)) < LEAST_MEDIAN]
    groups = {"tuned on": set(names) - set(HELD_OUT), "held out": set(names) & set(HELD_OUT), "all": set(names)}
    for label, group in groups.items():
        if group:
            means = {count: trim_mean(scores(count, *group), 0.25) for count in counts}
            print(f"| interquartile mean, {label} | {' | '.join(f'{mean:.2f}' for mean in means.values())} |")
    if names:
        missed += [f"the mean on {count} workers" for count in counts if means[count] < LEAST_INTERQUARTILE_MEAN]
    for count in counts:
        if runs := scores(count, None):
            last, lowest = (min(run[key] for run in runs) for key in ("last", "lowest"))
            print(f"Of {len(runs)} long CartPole runs on {count} workers, the worst last weights score {last:.0f}.")
            print(f"The lowest mean return after learning is {lowest:.0f}.")
            missed += [f"long CartPole runs on {count} workers"] * (min(last, lowest) <= LEAST_RETURN)
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--workers", nargs="+", type=int, default=list(SEEDS_BY_WORKERS))
    parser.add_argument("--seeds", type=int, help="instead of 5 on 2 workers and 2 on more")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--long-runs", type=int, default=LONG_RUNS)
    parser.add_argument("--ray", action="store_true", help="real actors, one run at a time")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--results", type=Results, default="runs/defaults.jsonl")
    options = parser.parse_args()
    cases = []
    for workers in options.workers:
        common = {"workers": workers, "ray": options.ray, "changes": options.set}
        seeds = range(options.first_seed, options.first_seed + (options.seeds or SEEDS_BY_WORKERS.get(workers, 2)))
        cases += [common | {"name": name, "seed": seed} for seed in seeds for name in options.tasks]
        cases += [common | {"seed": options.first_seed + run} for run in range(options.long_runs)]
    cases.sort(key=lambda case: case["seed"])  # So that a suite that is cut short has something of everything.
    with ProcessPoolExecutor(1 if options.ray else usable_cores()) as pool:
        found = list(zip(cases, pool.map(partial(measured, options.results), cases), strict=True))
    if missed := report(found, options.tasks, options.workers):
        sys.exit(f"marks missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
