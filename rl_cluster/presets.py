"""The table of methods. Each is four choices, and the job keys that it reads with their defaults."""

from dataclasses import dataclass, replace
from typing import Any, Literal

Estimator = Literal["baseline", "critic", "action-value", "score"]
Payload = Literal["gradient", "change", "batch", "score", "weights"]


@dataclass(frozen=True)
class Preset:
    estimator: Estimator
    sends: Payload
    rule: str
    asynchronous: bool
    # Experience: environments over all workers, and the steps of each in a rollout (None: whole episodes).
    envs: int
    steps: int | None
    settings: dict[str, Any]

    @property
    def fits_critic_apart(self) -> bool:
        """Whether the policy and the critic take separate steps, and so cannot share weights."""
        return self.estimator == "critic" and "value_weight" not in self.settings

    @property
    def by_rllib(self) -> bool:
        return self.sends == "weights"


_FIRST_ORDER = {"optimizer": "adam", "learning_rate": 2e-3, "momentum": 0.9}
_FIRST_ORDER |= {"schedule": "constant", "max_grad_norm": 0.5}
_ROLLOUTS = {"gamma": 0.99, "rollout_steps": "auto", "normalize_returns": True, "clip_rewards": "auto"}
_ADVANTAGE = _ROLLOUTS | {
    "gae_lambda": 0.95,
    "critic_targets": "lambda",
    "objective": "start-value",
    "entropy_weight": 0.0,
    "normalize_advantages": True,
}
_A2C = _ADVANTAGE | _FIRST_ORDER | {"momentum": 0.5, "value_weight": 0.5, "critic_learning_rate": "auto"}
_PPO = _A2C | {"learning_rate": 1e-3, "momentum": 0.9, "epochs": 6, "minibatch_size": 256, "clip": 0.2}
_A3C_PPO = _PPO | {"max_staleness": "auto", "momentum": "auto"}
_ASYNCHRONOUS = {"max_staleness": "auto", "pushes_per_update": "auto"}
_CRITIC_FIT = {"critic_fit": "adam", "critic_learning_rate": 1e-3, "epochs": 6, "minibatch_size": 256}
_NATURAL = _ADVANTAGE | _CRITIC_FIT | {"cg_iterations": 10, "cg_damping": 0.1}
_EPISODES = _FIRST_ORDER | {
    "episodes": 16,
    "learning_rate": 5e-3,
    "gamma": 0.99,
    "entropy_weight": 0.0,
    "normalize_returns": True,
    "normalize_advantages": False,
    "clip_rewards": "auto",
}
_REINFORCE = _EPISODES | {"credit": "to-go", "baseline": "time"}
_VPG = _EPISODES | _CRITIC_FIT | {"critic_targets": "monte-carlo", "epochs": 2}
_ONLINE = {key: value for key, value in _A2C.items() if key not in ("rollout_steps", "gae_lambda")}
del _ONLINE["critic_targets"], _ONLINE["value_weight"]
_ONLINE |= {"momentum": 0.9, "learning_rate": 5e-4, "critic_learning_rate": 3e-3, "normalize_advantages": False}
_Q_LEARNING = (_ROLLOUTS | _FIRST_ORDER | _ASYNCHRONOUS) | {
    "gae_lambda": 0.9,
    "learning_rate": 1e-3,
    "exploration": "epsilon-greedy",
    "epsilon": 0.1,
    "exploration_steps": 100_000,
    "temperature": 0.01,
    "target_period": 5,
}
_TRPO = _NATURAL | {"kl_limit": 0.01}
_NPG = _NATURAL | {"learning_rate": 0.5, "schedule": "constant"}
_QUASI_NEWTON = _ADVANTAGE | _CRITIC_FIT | {"kl_weight": 5.0, "lbfgs_iterations": 10}
_SEARCH = {"episodes": 8, "noise": 0.5}
_RLLIB = {"gamma": 0.99, "rollout_steps": "auto"}
_IMPALA = _RLLIB | {"learning_rate": 5e-4, "entropy_weight": 0.01, "value_weight": 0.05, "max_grad_norm": 40.0}
_RLLIB_PPO = _RLLIB | {"learning_rate": 3e-4, "entropy_weight": 0.0, "value_weight": 0.01, "max_grad_norm": 0.0}
_RLLIB_PPO |= {"gae_lambda": 0.95, "epochs": 6, "minibatch_size": 128, "clip": 0.3}

PRESETS: dict[str, Preset] = {
    "reinforce": Preset("baseline", "batch", "step", False, 16, None, _REINFORCE),
    "vpg": Preset("critic", "batch", "step", False, 16, None, _VPG),
    "actor-critic": Preset("critic", "gradient", "step", False, 64, 1, _ONLINE),
    "a2c": Preset("critic", "gradient", "step", False, 32, 16, _A2C),
    "a3c": Preset("critic", "gradient", "step", True, 32, 16, _A2C | _ASYNCHRONOUS),
    "ppo": Preset("critic", "batch", "clipped", False, 16, 64, _PPO | {"critic_fit": "adam"}),
    "a3c-ppo": Preset("critic", "change", "clipped", True, 16, 64, _A3C_PPO),
    "natural-gradient": Preset("critic", "batch", "natural", False, 32, 64, _NPG),
    "trpo": Preset("critic", "batch", "trust-region", False, 32, 64, _TRPO),
    "quasi-newton": Preset("critic", "batch", "quasi-newton", False, 32, 64, _QUASI_NEWTON),
    "q-learning": Preset("action-value", "gradient", "step", True, 64, 16, _Q_LEARNING),
    "hill-climbing": Preset("score", "score", "hill-climbing", False, 8, None, _SEARCH | {"population": 8}),
    "nelder-mead": Preset("score", "score", "nelder-mead", False, 8, None, _SEARCH),
    "genetic": Preset("score", "score", "genetic", False, 8, None, _SEARCH | {"population": 16}),
    "rllib-ppo": Preset("critic", "weights", "PPO", False, 16, 256, _RLLIB_PPO),
    "rllib-appo": Preset("critic", "weights", "APPO", True, 16, 50, _IMPALA | {"clip": 0.4}),
    "rllib-impala": Preset("critic", "weights", "IMPALA", True, 16, 50, _IMPALA),
}

# With the critic for a baseline, `reinforce` must fit one as `vpg` does.
_REINFORCE_WITH_CRITIC = replace(PRESETS["vpg"], settings=_VPG | {"credit": "to-go", "baseline": "critic"})

METHOD_KEYS = frozenset(key for preset in PRESETS.values() for key in preset.settings)

# A key on the left has an effect only while the key on the right has one of those values.
CONDITIONS: dict[str, tuple[str, tuple[str, ...]]] = {
    "momentum": ("optimizer", ("adam",)),
    "epsilon": ("exploration", ("epsilon-greedy",)),
    "exploration_steps": ("exploration", ("epsilon-greedy",)),
    "temperature": ("exploration", ("softmax",)),
    "critic_learning_rate": ("critic_fit", ("adam",)),
    "value_weight": ("critic_fit", ("adam",)),
}


def preset_of(algorithm: str, baseline: Any) -> Preset:
    return _REINFORCE_WITH_CRITIC if (algorithm, baseline) == ("reinforce", "critic") else PRESETS[algorithm]


def ignored_keys(algorithm: str, given: dict[str, Any]) -> dict[str, str]:
    """The method keys that would have no effect in this job, each with the reason."""
    preset = preset_of(algorithm, given.get("baseline"))
    settings = preset.settings | given
    reasons = {}
    for key in METHOD_KEYS - preset.settings.keys():
        users = ", ".join(name for name, other in PRESETS.items() if key in other.settings)
        reasons[key] = f"{algorithm} would ignore it; it is a setting of {users}"
    conditions = dict(CONDITIONS)
    if preset.rule != "clipped":
        conditions |= dict.fromkeys(("epochs", "minibatch_size"), ("critic_fit", ("adam",)))
    for key, (switch, values) in conditions.items():
        if key not in reasons and switch in preset.settings and settings[switch] not in values:
            reasons[key] = f"it would be ignored with {switch}: {settings[switch]}"
    return reasons
