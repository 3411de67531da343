"""Steps until the server's policy evaluates at the target, as workers are added.

Workers are interleaved in one process, unless --ray is given. A count of 0 stands for the re-tuned peer.
Each result is appended to --results as it comes, and one that is already there is not run again.
"""

import argparse
import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import product
from statistics import median
from typing import Any

import gymnasium
import numpy as np

from benchmarks.peers import sb3_model, tuned
from benchmarks.race import TARGETS
from benchmarks.results import Results
from rl_cluster.cluster.roles import team_for
from rl_cluster.job import Job
from rl_cluster.job_file import parse_overrides
from rl_cluster.job_loading import load_job
from rl_cluster.networks.network import Network
from rl_cluster.policy.policy import Policy
from rl_cluster.runs.preparation import prepare
from rl_cluster.training.messages import Snapshot
from rl_cluster.training.plan import Plan
from rl_cluster.training.threads import compute_threads

# `a3c` runs on its defaults, and `a3c-ppo` with the peer's settings for each task. With `auto`, nothing is set.
RELU = {"activation": "relu", "log_std": 0}
PEERS_SETTINGS = {
    "Pendulum-v1": {"gamma": 0.95, "learning_rate": 2e-3, "network": RELU},
    "LunarLander-v3": {"gamma": 0.999, "gae_lambda": 0.98, "entropy_weight": 0.01},
    "HalfCheetah-v5": {"gamma": 0.98, "gae_lambda": 0.92, "network.log_std": -1},
}
TASKS = dict.fromkeys(("auto", "a3c-ppo", "sac"), tuple(PEERS_SETTINGS)) | {"a3c": ("CartPole-v1", "Acrobot-v1")}
# Of one worker's steps, by workers.
MOST_RATIOS = {"auto": {16: 1.5, 64: 3.0}, "a3c-ppo": {16: 1.5, 64: 3.0}, "sac": {16: 1.25}, "a3c": {}}
FIRST_MARK, FIRST_REPLAY_MARK, MARK_RATIO = 4000, 1000, 1.1
Actor = Callable[[np.ndarray], np.ndarray]


@cache
def examiners(task: str, count: int) -> gymnasium.vector.VectorEnv:
    return gymnasium.make_vec(task, count, "sync", disable_env_checker=True)


def mean_return(act: Actor, task: str, episodes: int, seed: int) -> float:
    envs = examiners(task, episodes)
    observations, _ = envs.reset(seed=seed)
    totals, going = np.zeros(episodes), np.ones(episodes, bool)
    while going.any():
        observations, rewards, terminated, truncated, _ = envs.step(act(observations))
        totals += rewards * going
        going &= ~(terminated | truncated)
    return float(totals.mean())


def reaches(act: Actor, task: str, target: float) -> bool:
    """Greedy, over 20 episodes. Three others come first, to spare the 20 for a policy that is far off."""
    return mean_return(act, task, 3, 0) >= target - abs(target) / 2 and mean_return(act, task, 20, 100) >= target


def first_mark(job: Job) -> int:
    return FIRST_REPLAY_MARK if job.method.buffer_bytes else FIRST_MARK


def looked_at_often(settings: dict[str, Any]) -> Job:
    """Its reports are frequent, so that the run is looked at near each mark."""
    return load_job(None, {"evaluation.every_steps": first_mark(load_job(None, settings)) // 10} | settings)


def snapshots(job: Job, spares: dict | None = None) -> Iterator[tuple[Plan, Snapshot]]:
    """The server's state at marks 10% apart."""
    plan, start, _ = prepare(job)
    start.record, mark = {"generation": 0}, first_mark(job)
    with contextlib.closing(team_for(plan, spares)) as team, compute_threads(job, False):
        team.start(start)
        try:
            while not (status := team.advance()).stop_reason:
                if status.steps >= mark:
                    mark = status.steps * MARK_RATIO
                    yield plan, team.snapshot()
        finally:
            team.halt("done")


def first_success(marks: Iterable[tuple[Plan, Snapshot]], task: str, target: float) -> dict[str, Any] | None:
    """The server's books at the first mark that reaches the target."""
    for plan, snapshot in marks:
        if reaches(Policy(Network(plan.architecture), snapshot.weights, snapshot.statistics).act, task, target):
            return snapshot.record
    return None


def our_steps(
    algorithm: str, task: str, workers: int, seed: int, limit: int, on_ray: bool, overrides: dict
) -> int | None:
    team = {"workers": workers, "cpus_per_worker": 0.01} if on_ray else {"workers": 0, "interleave": workers}
    settings = {"env": task, "seed": seed, "backend": "plain", "stop": {"steps": limit}}
    settings |= {"algorithm": algorithm} | (PEERS_SETTINGS[task] if algorithm == "a3c-ppo" else {})
    job = looked_at_often(settings | team | overrides)
    # Real actors would train on while we evaluate, so they finish first.
    record = first_success(list(snapshots(job)) if on_ray else snapshots(job), task, TARGETS[task])
    return record and record["steps"]


def peer_steps(task: str, seed: int, limit: int) -> int | None:
    from stable_baselines3.common.vec_env import DummyVecEnv

    settings = tuned(task)
    env = DummyVecEnv([partial(gymnasium.make, task, disable_env_checker=True)] * settings.pop("envs"))
    model = sb3_model("PPO", env, seed, **settings)
    mark, target = FIRST_MARK, TARGETS[task]
    while model.num_timesteps < limit:
        model.learn(mark - model.num_timesteps, reset_num_timesteps=False)
        if reaches(lambda seen: model.predict(model.env.normalize_obs(seen), deterministic=True)[0], task, target):
            return model.num_timesteps
        mark = round(model.num_timesteps * MARK_RATIO)
    return None


def table(algorithm: str, results: list[dict[str, Any]]) -> tuple[str, list[str]]:
    """With the marks that are missed."""
    counts = sorted({result["workers"] for result in results})
    lines = ["| task | " + " | ".join(f"{count} workers" if count else "peer" for count in counts) + " |"]
    lines.append("| --- " * (len(counts) + 1) + "|")
    missed = []
    for task in dict.fromkeys(result["task"] for result in results):
        steps = {
            count: sorted(r["steps"] or math.inf for r in results if (r["task"], r["workers"]) == (task, count))
            for count in counts
        }
        cells = [
            f"{median(own) / 1000:.0f}k ({own[0] / 1000:.0f} to {own[-1] / 1000:.0f}; {len(own)} seeds)"
            + (f", {median(own) / median(steps[1]):.1f}x" if steps.get(1) and count != 1 else "")
            if own
            else ""
            for count, own in steps.items()
        ]
        lines.append(f"| `{algorithm}`, {task} | {' | '.join(cells)} |")
        for count, most in MOST_RATIOS[algorithm].items():
            if steps.keys() >= {1, count} and not median(steps[count]) / median(steps[1]) <= most:
                missed.append(f"{task} on {count} workers")
    return "\n".join(lines), missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", choices=TASKS, default="auto")
    parser.add_argument("--tasks", nargs="+", choices=TARGETS)
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 1, 16, 64])
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103, 104, 105])
    parser.add_argument("--limit", type=int, default=1_000_000, help="steps that each run may take")
    parser.add_argument("--ray", action="store_true", help="real actors, which always run to the limit")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--results", type=Results, default="runs/staleness.jsonl")
    options = parser.parse_args()

    def measure(
        algorithm: str, task: str, workers: int, seed: int, ray: bool, limit: int, changes: list[str]
    ) -> int | None:
        if not workers:
            return peer_steps(task, seed, limit)
        return our_steps(algorithm, task, workers, seed, limit, ray, parse_overrides(changes))

    results = []
    with contextlib.ExitStack() as stack:
        if options.ray:
            from rl_cluster.cluster.startup import embedded_ray

            stack.enter_context(embedded_ray())
        for task, workers, seed in product(options.tasks or TASKS[options.algorithm], options.workers, options.seeds):
            case = {"task": task, "workers": workers, "seed": seed, "ray": options.ray, "changes": options.set}
            results.append(
                case | {"steps": options.results.of(measure, algorithm=options.algorithm, limit=options.limit, **case)}
            )
    text, missed = table(options.algorithm, results)
    print(text)
    if missed:
        sys.exit(f"marks missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
