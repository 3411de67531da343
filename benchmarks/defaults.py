"""The default settings on other people's environments, beside a random policy: python -m benchmarks.defaults [NAME…]

Two workers take turns in one process, so a seed gives the same scores on a busy machine as on an idle one.
"""

import argparse
import contextlib
import os
import tempfile
from statistics import fmean

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import rl_cluster
from rl_cluster.envs.loading import find_spec, make_env
from rl_cluster.job_loading import make_job
from tests.probes import Recall

EPISODES, EPISODE_STEPS = 100, 1000
# MiniGrid's observation has a line of text, which the wrapper drops.
GRID = {"wrappers": ["minigrid.wrappers:ImgObsWrapper"]}
MEMORY = {"env": Recall, "env_kwargs": {"delay": 10}}
# The return at which training stops, the most steps that it may take, and what else describes the task.
TASKS = {
    "FrozenLake-v1": (0.7, 500_000, {}),
    "CliffWalking-v1": (-17, 500_000, {}),
    "Taxi-v3": (7, 1_000_000, {}),
    "Blackjack-v1": (None, 100_000, {}),
    "CartPole-v1": (475, 1_000_000, {}),
    "Acrobot-v1": (-100, 500_000, {}),
    "Pendulum-v1": (-250, 1_000_000, {}),
    "MountainCar-v0": (-110, 300_000, {}),
    "LunarLander-v3": (200, 1_000_000, {}),
    "InvertedPendulum-v5": (950, 500_000, {}),
    "HalfCheetah-v5": (None, 300_000, {}),
    "MiniGrid-Empty-5x5-v0": (0.9, 100_000, GRID),
    "MiniGrid-DoorKey-5x5-v0": (0.9, 150_000, GRID),
    "memory": (0.95, 200_000, MEMORY),
    "memory-lstm": (0.95, 200_000, MEMORY | {"network": {"kind": "lstm"}}),
}


def random_return(task):
    """Uniform over the legal actions."""
    job, returns = make_job(task), []
    with contextlib.closing(make_env(job, find_spec(job), 0)) as env:
        env.action_space.seed(0)
        for seed in range(EPISODES):
            info, total = env.reset(seed=seed)[1], 0.0
            for _ in range(EPISODE_STEPS):
                _, reward, terminated, truncated, info = env.step(env.action_space.sample(info.get("action_mask")))
                total += reward
                if terminated or truncated:
                    break
            returns.append(total)
    return fmean(returns)


def trained(task, stop, seed):
    """Steps taken, the mean of the last training episodes, and the best policy's mean."""
    with tempfile.TemporaryDirectory() as folder:
        run = rl_cluster.train(**task, stop=stop, seed=seed, workers=0, interleave=2, out=folder, progress=False)
        best = rl_cluster.evaluate(run, EPISODES, env=task["env"], **{"evaluation.max_steps": EPISODE_STEPS})
        return run.summary["steps"], run.summary["return_mean"], best["mean_return"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    arguments = parser.parse_args()
    print("| environment | target | steps | random | training | best |\n| --- | --- | --- | --- | --- | --- |")
    for name in arguments.names:
        target, budget, described = TASKS[name]
        task, stop = {"env": name} | described, {"return": target, "steps": budget}
        steps, *returns = zip(*(trained(task, stop, seed) for seed in arguments.seeds), strict=True)
        scores = [", ".join("none" if value is None else f"{value:.4g}" for value in column) for column in returns]
        cells = [name, target or "", ", ".join(f"{count / 1000:.0f}k" for count in steps), f"{random_return(task):.4g}"]
        print("|", " | ".join(map(str, cells + scores)), "|", flush=True)
