"""The defaults of release 0.1.0, whose sweeps did not record them. This is part of the stored format: never edit it."""

from typing import Any

_JOB: dict[str, Any] = {
    "env_kwargs": {},
    "wrappers": [],
    "backend": "auto",
    "seed": 1,
    "network": {"kind": "auto", "hidden": "auto", "activation": "auto", "shared": "auto", "image_layout": "auto"}
    | {"log_std": -0.5, "trunk_kwargs": {}},
    "normalize_observations": True,
    "stop": {"info": {}},
    "evaluation": {"episodes": 20, "max_steps": "auto"},
    "envs_per_worker": "auto",
    "cpus_per_worker": 1,
    "gpus_per_worker": 0,
    "step_timeout": "auto",
    "checkpoint_seconds": 20,
    "pip": [],
}
_RETURNS = _JOB | {"gamma": 0.99, "normalize_returns": True, "clip_rewards": "auto"}
_STEPS = {"optimizer": "adam", "learning_rate": 2e-3, "momentum": 0.9, "schedule": "constant", "max_grad_norm": 0.5}
_POLICY = _RETURNS | {"entropy_weight": 0.0, "normalize_advantages": False}
_ADVANTAGE = _POLICY | {"rollout_steps": "auto", "gae_lambda": 0.95, "critic_targets": "lambda"}
_ADVANTAGE |= {"objective": "start-value", "normalize_advantages": True}
_A2C = _ADVANTAGE | _STEPS | {"momentum": 0.5, "value_weight": 0.5, "critic_learning_rate": "auto"}
_PPO = _A2C | {"learning_rate": 1e-3, "momentum": 0.9, "epochs": 6, "minibatch_size": 256, "clip": 0.2}
_ASYNCHRONOUS = {"max_staleness": "auto", "pushes_per_update": "auto"}
_CRITIC = {"critic_fit": "adam", "critic_learning_rate": 1e-3, "epochs": 6, "minibatch_size": 256}
_NATURAL = _ADVANTAGE | _CRITIC | {"cg_iterations": 10, "cg_damping": 0.1}
_EPISODES = _POLICY | _STEPS | {"episodes": 16, "learning_rate": 5e-3}
_VPG = _EPISODES | _CRITIC | {"critic_targets": "monte-carlo", "epochs": 2}
_ONLINE = _POLICY | _STEPS | {"objective": "start-value", "learning_rate": 5e-4, "critic_learning_rate": 3e-3}
_Q = _RETURNS | _STEPS | _ASYNCHRONOUS | {"rollout_steps": "auto", "gae_lambda": 0.9, "learning_rate": 1e-3}
_Q |= {"exploration": "epsilon-greedy", "epsilon": 0.1, "exploration_steps": 100_000, "temperature": 0.01}
_SEARCH = _JOB | {"episodes": 8, "noise": 0.5}
_RLLIB = _JOB | {"backend": "plain", "gamma": 0.99, "rollout_steps": "auto"}
_IMPALA = _RLLIB | {"learning_rate": 5e-4, "entropy_weight": 0.01, "value_weight": 0.05, "max_grad_norm": 40.0}
_RLLIB_PPO = _RLLIB | {"learning_rate": 3e-4, "entropy_weight": 0.0, "value_weight": 0.01, "max_grad_norm": 0.0}

FIRST_DEFAULTS: dict[str, Any] = {
    "algorithm": "a3c",
    "stop": {"steps": 1_000_000},
    "tune": {"seeds": 3, "samples": 16, "search": "random", "scheduler": "none", "rank_by": "return"},
    "job": _JOB,
    "methods": {
        "reinforce": _EPISODES | {"credit": "to-go", "baseline": "time"},
        "reinforce with critic": _VPG | {"credit": "to-go", "baseline": "critic"},
        "vpg": _VPG,
        "actor-critic": _ONLINE,
        "a2c": _A2C,
        "a3c": _A2C | _ASYNCHRONOUS,
        "ppo": _PPO | {"critic_fit": "adam"},
        "a3c-ppo": _PPO | {"max_staleness": "auto", "momentum": "auto"},
        "natural-gradient": _NATURAL | {"learning_rate": 0.5, "schedule": "constant"},
        "trpo": _NATURAL | {"kl_limit": 0.01},
        "quasi-newton": _ADVANTAGE | _CRITIC | {"kl_weight": 5.0, "lbfgs_iterations": 10},
        "q-learning": _Q | {"target_period": 5},
        "hill-climbing": _SEARCH | {"population": 8},
        "nelder-mead": _SEARCH,
        "genetic": _SEARCH | {"population": 16},
        "rllib-ppo": _RLLIB_PPO | {"gae_lambda": 0.95, "epochs": 6, "minibatch_size": 128, "clip": 0.3},
        "rllib-appo": _IMPALA | {"clip": 0.4},
        "rllib-impala": _IMPALA,
    },
}
