"""Steps a second on CartPole, ours against Stable-Baselines3's and sb3-contrib's, with equal settings.

Both step Gymnasium's plain environments, with separate 64 × 64 tanh networks and normalised observations and returns.
Imports and start-up are left out. Run it on an idle machine.
"""

import argparse
import tempfile
import time
from statistics import median
from typing import Any

import gymnasium
import torch
from sb3_contrib import TRPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import rl_cluster
from rl_cluster.cluster.startup import embedded_ray

ENV = "CartPole-v1"
# Environments, steps of each in a rollout, and the other settings by our names.
SETTINGS = {
    "a2c": (64, 16, {"learning_rate": 3e-3}),
    "ppo": (16, 64, {"learning_rate": 1e-3, "epochs": 6, "minibatch_size": 256}),
    "trpo": (32, 64, {"critic_learning_rate": 1e-3, "epochs": 6, "minibatch_size": 256, "cg_iterations": 10}),
}
THEIR_NAMES = {"critic_learning_rate": "learning_rate", "minibatch_size": "batch_size", "cg_iterations": "cg_max_steps"}
PEERS = {
    "a2c": (A2C, {}, {"use_rms_prop": False, "normalize_advantage": True}),
    "ppo": (PPO, {"epochs": "n_epochs"}, {}),
    "trpo": (TRPO, {"epochs": "n_critic_updates"}, {}),
}


def peer_rate(model: Any, seconds: float) -> float:
    model.learn(1)
    began, done = time.monotonic(), model.num_timesteps
    while time.monotonic() - began < seconds:
        model.learn(2 * model.n_envs * model.n_steps, reset_num_timesteps=False)
    return (model.num_timesteps - done) / (time.monotonic() - began)


def our_rate(seconds: float, *job: Any, **settings: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run = rl_cluster.train(*job, out=folder, progress=False, stop={"seconds": seconds}, **settings)
        first, *_, last = run.metrics
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def theirs(method: str, seed: int, seconds: float) -> float:
    (envs, steps, settings), (peer, names, extra) = SETTINGS[method], PEERS[method]
    settings = {(THEIR_NAMES | names).get(key, key): value for key, value in settings.items()}
    env = VecNormalize(DummyVecEnv([lambda: gymnasium.make(ENV, disable_env_checker=True)] * envs))
    model = peer("MlpPolicy", env, n_steps=steps, gae_lambda=0.95, seed=seed, device="cpu", **settings, **extra)
    return peer_rate(model, seconds)


def ours(method: str, seed: int, seconds: float, workers: int) -> float:
    envs, steps, settings = SETTINGS[method]
    settings = settings | {"workers": workers, "envs_per_worker": envs // (workers or 1), "rollout_steps": steps}
    return our_rate(seconds, env=ENV, backend="plain", algorithm=method, seed=seed, **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print(
        "| method | peer, 1 thread | peer, 2 threads | ours, `workers: 0` | ours, `workers: 2` |\n" + "| --- " * 5 + "|"
    )
    with embedded_ray(warm_workers=3, cpus=2):
        for method in SETTINGS:
            rounds = []
            for seed in range(options.seeds):
                rates = []
                for threads in (1, 2):
                    torch.set_num_threads(threads)
                    rates.append(theirs(method, seed, options.seconds))
                rounds.append(rates + [ours(method, seed, options.seconds, workers) for workers in (0, 2)])
            rates = [median(column) for column in zip(*rounds, strict=True)]
            cells = [f"{rate / 1000:.1f}k" for rate in rates[:2]]
            cells += [f"{rate / 1000:.1f}k ({rate / max(rates[:2]):.1f}×)" for rate in rates[2:]]
            print(f"| `{method}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
