"""Other libraries, training until they are killed: python -m benchmarks.peers PEER TASK SEED [JSON]"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import cycle
from multiprocessing import Process
from pathlib import Path
from typing import Any

import gymnasium

from benchmarks.stopwatch import Logged

FOREVER = 10**9
BARE_ENVS = 8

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


# From RLlib's examples/algorithms/ppo/cartpole_ppo.py. Its defaults take five times the epochs, on a far wider network.
RLLIB_PPO = {"lr": 3e-4, "num_epochs": 6, "vf_loss_coeff": 0.01}
RLLIB_NETWORKS = {"CartPole-v1": {"fcnet_hiddens": [32], "fcnet_activation": "linear", "vf_share_layers": True}}


def logged_env(task: str) -> gymnasium.Env:
    return Logged(gymnasium.make(task, disable_env_checker=True))


def sb3_model(method: str, env: Any, seed: int, normalize: bool = False, **settings: Any) -> Any:
    """`settings` are the library's, and `relu`, `threads` and `critic_learning_rate`."""
    import stable_baselines3
    import torch
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(settings.pop("threads", 1))
    if settings.pop("relu", False):
        settings["policy_kwargs"] = settings.get("policy_kwargs", {}) | {"activation_fn": torch.nn.ReLU}
    if normalize:
        env = VecNormalize(env, gamma=settings.get("gamma", 0.99))
    critic_rate, policy = settings.pop("critic_learning_rate", None), settings.pop("policy", "MlpPolicy")
    model = getattr(stable_baselines3, method)(policy, env, seed=seed, device="cpu", **settings)
    if critic_rate:  # The library has no setting for it, and would reset every group to one rate.
        weights = dict(model.policy.named_parameters())
        critic = [weights.pop(name) for name in list(weights) if "value_net" in name]
        groups = [{"params": list(weights.values())}, {"params": critic, "lr": critic_rate}]
        model.policy.optimizer = torch.optim.Adam(groups, settings["learning_rate"])
        model._update_learning_rate = lambda optimizers: None
    return model


def sb3(method: str, task: str, seed: int, envs: int = 1, processes: bool = False, **settings: Any) -> None:
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    makers = [partial(logged_env, task)] * envs
    env = SubprocVecEnv(makers, "fork") if processes else DummyVecEnv(makers)
    sb3_model(method, env, seed, **settings).learn(FOREVER)


def start_private_ray(home: str, **options: Any) -> None:
    # Without this file, Ray asks three cloud metadata addresses where it runs.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    ray.init(address="local", include_dashboard=False, **options)


def rllib(method: str, task: str, seed: int) -> None:
    """The learner is in this process: on two cores, an actor for it never starts."""
    with tempfile.TemporaryDirectory() as home:
        start_private_ray(home)
        from ray.rllib import algorithms
        from ray.tune import register_env

        register_env("logged", lambda config: logged_env(task))
        config = getattr(algorithms, f"{method}Config")().environment("logged", disable_env_checking=True)
        if method == "PPO":
            network = RLLIB_NETWORKS.get(task, {"fcnet_hiddens": [64, 64], "vf_share_layers": False})
            config.training(**RLLIB_PPO).rl_module(model_config=network).env_runners(num_envs_per_env_runner=8)
        algorithm = config.learners(num_learners=0).debugging(seed=seed).build_algo()
        while True:
            algorithm.train()


def _step_forever(task: str, seed: int) -> None:
    envs = [logged_env(task) for _ in range(BARE_ENVS)]
    for index, env in enumerate(envs):
        env.reset(seed=seed * BARE_ENVS + index)
    actions = [envs[0].action_space.sample() for _ in range(4001)]  # Beforehand, so that sampling is not timed.
    for env, action in zip(cycle(envs), cycle(actions)):
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()


def bare(task: str, seed: int) -> None:
    """Two processes take random actions and learn nothing: the ceiling on any trainer's rate."""
    for number in range(2):
        Process(target=_step_forever, args=(task, 2 * seed + number)).start()


def tuned(task: str) -> dict[str, Any]:
    return TUNED | TUNED_BY_TASK.get(task, {})


PEERS: dict[str, Callable[..., None]] = {
    "sb3-ppo-tuned": lambda task, seed, **changes: sb3("PPO", task, seed, **tuned(task) | changes),
    "sb3-ppo-matched": partial(sb3, "PPO"),  # The race hands it our job's settings.
    "sb3-ppo": lambda task, seed: sb3("PPO", task, seed, **PUBLISHED.get(task, {"normalize": True})),
    "sb3-a2c": partial(sb3, "A2C", envs=8),
    "rllib-impala": partial(rllib, "IMPALA"),
    "rllib-ppo": partial(rllib, "PPO"),
    "bare": bare,
}

if __name__ == "__main__":
    peer, task, seed, *given = sys.argv[1:]
    PEERS[peer](task, int(seed), **json.loads(given[0]) if given else {})
