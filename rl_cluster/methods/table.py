"""The table of methods, and what a job's `algorithm` stands for."""

from importlib import import_module
from typing import Any

from rl_cluster.envs.loading import resolve, users_code, working_in
from rl_cluster.errors import JobError
from rl_cluster.job import Job, suggestion
from rl_cluster.job_file import PYTHON_OBJECT
from rl_cluster.methods.base import Method

# Each is imported when it is asked for, since every worker pays for its imports at start-up.
METHODS = {
    "reinforce": "reinforce:Reinforce",
    "vpg": "reinforce:VPG",
    "actor-critic": "actor_critic:OneStepActorCritic",
    "a2c": "actor_critic:A2C",
    "a3c": "actor_critic:A3C",
    "ppo": "ppo:PPO",
    "a3c-ppo": "asynchronous_ppo:A3CPPO",
    "natural-gradient": "second_order:NaturalGradient",
    "trpo": "second_order:TRPO",
    "quasi-newton": "second_order:QuasiNewton",
    "q-learning": "q_learning:QLearning",
    "sac": "sac:SAC",
    "hill-climbing": "search:HillClimbing",
    "nelder-mead": "search:NelderMead",
    "genetic": "search:Genetic",
    "rllib-ppo": "rllib:RllibPPO",
    "rllib-appo": "rllib:RllibAPPO",
    "rllib-impala": "rllib:RllibIMPALA",
}
# `auto` takes the first of these that has all the keys that the job gives.
AUTO_ORDER = tuple(
    dict.fromkeys(
        ("a3c-ppo", "a3c", "ppo", "trpo", "sac", "q-learning", *(name for name in METHODS if "rllib" not in name))
    )
)


def is_users_own(settings: dict[str, Any]) -> bool:
    algorithm = settings.get("algorithm")
    return callable(algorithm) or (isinstance(algorithm, str) and (":" in algorithm or algorithm == PYTHON_OBJECT))


def method_class(settings: dict[str, Any]) -> type[Method]:
    """The method that a job's unchecked keys name."""
    algorithm, workdir = settings.get("algorithm"), str(settings.get("workdir") or ".")
    algorithm = Job.model_fields["algorithm"].default if algorithm is None else algorithm
    if algorithm == "auto":
        algorithm = auto_method(settings)
    if isinstance(algorithm, str) and algorithm in METHODS:
        module, _, name = METHODS[algorithm].partition(":")
        return getattr(import_module(f"rl_cluster.methods.{module}"), name).variant(settings)
    if isinstance(algorithm, Method):
        raise JobError(
            f"algorithm: give the class {type(algorithm).__name__} itself, and its keys beside the job's others"
        )
    if not is_users_own(settings):
        own = f"name the class too, as {algorithm}:MyMethod" if str(algorithm).endswith(".py") else None
        raise JobError(f"unknown algorithm {algorithm!r}; {own or suggestion(str(algorithm), ['auto', *METHODS])}")
    with working_in(workdir), users_code("loading the algorithm"):
        found = resolve(algorithm, workdir, "algorithm")
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise JobError(f"algorithm: {algorithm} should be a subclass of a method, such as rl_cluster.A3C")
    if found.learner is Method.learner:
        raise JobError(
            f"algorithm: {algorithm} has no learner; define one, or subclass a method such as rl_cluster.A3C"
        )
    if taken := found.model_fields.keys() & Job.model_fields.keys():
        raise JobError(f"algorithm: {algorithm} has a key {min(taken)!r}, as every job has; give it another name")
    return found.variant(settings)


def auto_method(settings: dict[str, Any]) -> str:
    """If none has all the job's keys, the first of those that lack the fewest, whose refusal then names a key."""
    keys, lacking = {key for key, value in settings.items() if value is not None} - set(Job.job_keys()), {}
    for name in AUTO_ORDER:
        lacking[name] = len(keys - set(method_class(settings | {"algorithm": name}).job_keys()))
        if not lacking[name]:
            break
    return min(lacking, key=lacking.__getitem__)


def methods_by_key() -> dict[str, list[str]]:
    """Each key of our own methods, with the names of those that have it."""
    users: dict[str, list[str]] = {}
    for name in METHODS:
        for key in method_class({"algorithm": name}).job_keys():
            users.setdefault(key, []).append(name)
    return users
