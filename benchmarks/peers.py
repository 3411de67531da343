"""Other libraries, training until they are killed: python -m benchmarks.peers PEER TASK SEED"""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium

from benchmarks.stopwatch import Logged

FOREVER = 10**9

# Tuned for seconds, not for steps.
TUNED = {"envs": 16, "normalize": True, "n_steps": 64, "batch_size": 256, "n_epochs": 6, "learning_rate": 1e-3}
_MUJOCO = {"gamma": 0.98, "gae_lambda": 0.92, "policy_kwargs": {"log_std_init": -1}}
TUNED_BY_TASK = {
    "CartPole-v1": {"n_steps": 32, "batch_size": 512, "n_epochs": 4, "learning_rate": 2e-3},
    "Acrobot-v1": {"n_steps": 32, "n_epochs": 4, "learning_rate": 2e-3},
    "Pendulum-v1": {"gamma": 0.95, "learning_rate": 2e-3, "relu": True},
    "LunarLander-v3": {"gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01},
    "HalfCheetah-v5": _MUJOCO,
    "Walker2d-v5": _MUJOCO,
}


def _falling(value: float, steps: int) -> Callable[[float], float]:
    return lambda remaining: value * max(0, 1 - (1 - remaining) * FOREVER / steps)


# RL Baselines3 Zoo's hyperparams/ppo.yml. MuJoCo tasks get its `mujoco-defaults`: the library's, normalised.
PUBLISHED: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
    | {"learning_rate": _falling(1e-3, 100_000), "clip_range": _falling(0.2, 100_000)},
    "Acrobot-v1": {"envs": 16, "normalize": True, "n_steps": 256, "n_epochs": 4, "gae_lambda": 0.94},
    "Pendulum-v1": {"envs": 4, "n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3}
    | {"use_sde": True, "sde_sample_freq": 4},
    "LunarLander-v3": {"envs": 16, "n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98}
    | {"ent_coef": 0.01},
}


def logged_env(task: str) -> gymnasium.Env:
    return Logged(gymnasium.make(task, disable_env_checker=True))


def sb3_model(method: str, task: str, seed: int, make: Any, envs: int = 1, normalize: bool = False, **settings: Any):
    import stable_baselines3
    import torch
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    torch.set_num_threads(1)
    if settings.pop("relu", False):
        settings["policy_kwargs"] = {"activation_fn": torch.nn.ReLU}
    env = DummyVecEnv([partial(make, task)] * envs)
    if normalize:
        env = VecNormalize(env, gamma=settings.get("gamma", 0.99))
    return getattr(stable_baselines3, method)("MlpPolicy", env, seed=seed, device="cpu", **settings)


def sb3(method: str, task: str, seed: int, **settings: Any) -> None:
    sb3_model(method, task, seed, logged_env, **settings).learn(FOREVER)


def rllib(method: str, task: str, seed: int) -> None:
    """On the library's defaults, but with the learner in this process: on two cores, an actor for it never starts."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks three cloud metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        import ray
        from ray.rllib import algorithms
        from ray.tune import register_env

        ray.init(address="local", include_dashboard=False)
        register_env("logged", lambda config: logged_env(task))
        config = getattr(algorithms, f"{method}Config")().environment("logged", disable_env_checking=True)
        algorithm = config.learners(num_learners=0).debugging(seed=seed).build_algo()
        while True:
            algorithm.train()


PEERS: dict[str, Callable[[str, int], None]] = {
    "sb3-a2c": partial(sb3, "A2C", envs=8),
    "sb3-ppo-tuned": lambda task, seed: sb3("PPO", task, seed, **TUNED | TUNED_BY_TASK.get(task, {})),
    "sb3-ppo": lambda task, seed: sb3("PPO", task, seed, **PUBLISHED.get(task, {"normalize": True})),
    "rllib-impala": partial(rllib, "IMPALA"),
    "rllib-ppo": partial(rllib, "PPO"),
}

if __name__ == "__main__":
    peer, task, seed = sys.argv[1:]
    PEERS[peer](task, int(seed))
