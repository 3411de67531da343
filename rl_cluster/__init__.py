"""Policy-gradient reinforcement learning on Ray."""

from importlib import import_module
from typing import Any

from rl_cluster.errors import JobError, RunFailed

__version__ = "0.1.0"

# Imported on first use, so that `--help` is quick and a policy loads without Ray.
_HOMES = {
    "train": "api",
    "resume": "api",
    "evaluate": "api",
    "tune": "api",
    "report": "reports.page",
    "Trainable": "cluster.trainable",
    "Run": "api",
    "load_policy": "runs.saved_policy",
    "export": "runs.export",
    "Policy": "policy.policy",
    # What a method of the user's own builds on.
    "A2C": "methods.actor_critic",
    "A3C": "methods.actor_critic",
    "PPO": "methods.ppo",
    "A3CPPO": "methods.asynchronous_ppo",
    "Method": "methods.base",
    "Learner": "methods.base",
    "WorkerRule": "methods.base",
    "Contribution": "methods.base",
    "Constant": "job",
}
__all__ = ["JobError", "RunFailed"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rl_cluster' has no attribute {name!r}")
    return getattr(import_module(f"rl_cluster.{_HOMES[name]}"), name)
