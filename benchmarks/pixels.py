"""The Pong job: `rates` sets its steps a second beside Stable-Baselines3's, and `curve RUN` plots a run of it."""

import argparse
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import rl_cluster
from benchmarks.peers import sb3_model
from benchmarks.race import matched
from benchmarks.step_rates import our_rate, peer_rate
from benchmarks.stopwatch import ROOT
from rl_cluster.job_loading import load_job

JOB = ROOT / "jobs" / "pong.yaml"
PLOT = ROOT / "docs" / "images" / "pong.png"


def theirs(seconds: float, screen: dict[str, int], threads: int) -> float:
    """PPO with the job's settings, on the same emulators and the same network."""
    import ale_py
    from stable_baselines3.common.vec_env import VecEnv

    class Emulators(VecEnv):
        def __init__(self, count: int) -> None:
            self.games = gymnasium.make_vec(job.env, count, num_threads=threads, **screen)
            super().__init__(count, self.games.single_observation_space, self.games.single_action_space)

        def reset(self) -> np.ndarray:
            return self.games.reset()[0]

        def step(self, actions: np.ndarray) -> Any:
            observations, rewards, terminated, truncated, _ = self.games.step(actions)
            return observations, rewards.astype(np.float32), terminated | truncated, [{}] * self.num_envs

        def get_attr(self, *arguments: Any) -> list[None]:
            return [None] * self.num_envs

        step_async = step_wait = close = set_attr = env_method = env_is_wrapped = get_attr

    gymnasium.register_envs(ale_py)
    settings = matched(job := load_job(JOB, {}))
    settings |= {"policy": "CnnPolicy", "threads": threads, "normalize": False, "critic_learning_rate": None}
    settings["policy_kwargs"] = {"features_extractor_kwargs": {"features_dim": job.network.hidden[0]}}
    return peer_rate(sb3_model("PPO", Emulators(settings.pop("envs")), job.seed, **settings), seconds)


def rates(seconds: float) -> None:
    print("| screen | ours | peer, 1 thread | peer, 2 threads |\n" + "| --- " * 4 + "|")
    for screen in (load_job(JOB, {}).env_kwargs, {"img_height": 84, "img_width": 84}):
        cells = [our_rate(seconds, JOB, env_kwargs=screen), *(theirs(seconds, screen, threads) for threads in (1, 2))]
        print("| {img_height} × {img_width} |".format(**screen), *(f"{rate:,.0f} |" for rate in cells), flush=True)


def curve(run: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rl_cluster.Run(run).metrics if row["return_mean"] is not None]
    figure = Figure((5, 3), layout="tight")
    axes = figure.subplots()
    axes.plot([row["seconds"] / 60 for row in rows], [row["return_mean"] for row in rows])
    axes.set(xlabel="minutes", ylabel="mean of the last 100 games", ylim=(-21, 21))
    axes.grid(alpha=0.3)
    figure.savefig(PLOT, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("rates").add_argument("--seconds", type=float, default=15)
    parts.add_parser("curve").add_argument("run", type=Path)
    options = parser.parse_args()
    rates(options.seconds) if options.part == "rates" else curve(options.run)
