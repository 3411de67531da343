"""The fast back ends: an environment's own vector implementation, ale-py's, and EnvPool.

All three spend the step after an episode's end on the reset, and ignore that step's action.
"""

import inspect
from typing import Any

import gymnasium
import numpy as np

from rl_cluster.envs.env_batch import EnvBatch, Step, info_numbers
from rl_cluster.envs.loading import INDEX_ARGUMENT, check_arguments, entry_point, registered
from rl_cluster.envs.observations import Features
from rl_cluster.errors import JobError, import_extra
from rl_cluster.job import Job
from rl_cluster.secrecy import redacted
from rl_cluster.variables import expanded

BATCH_ARGUMENTS = {"num_envs", "batch_size", "autoreset_mode", "seed"}


class Unfit(JobError):
    """The back end would not run the task that the job describes."""

    def __init__(self, backend: str, reason: str) -> None:
        super().__init__(f"backend: {backend} cannot run this job: {reason}. Use backend: plain")


def make_vector(job: Job, backend: str, spec: Any, size: int, **extra_kwargs: Any) -> Any:
    """`size` environments behind Gymnasium's vector interface."""
    if job.wrappers:
        raise Unfit(backend, "wrappers need single environments")
    if job.isolate_envs is True:
        raise Unfit(backend, "isolate_envs needs single environments")
    if job.continuing:
        raise Unfit(backend, f"it spends a step on each reset, which objective: {job.method.objective} would count")
    if taken := BATCH_ARGUMENTS & job.env_kwargs.keys():
        raise Unfit(backend, f"env_kwargs sets {min(taken)}, which the back end must choose")
    make = {"native": _native, "ale": _ale, "envpool": Pool}[backend]
    return make(job, spec and registered(job, spec), size, expanded(job.env_kwargs, "env_kwargs") | extra_kwargs)


def _threads(job: Job) -> dict[str, int]:
    return {"num_threads": max(1, int(job.cpus_per_worker))}


def _built(backend: str, spec: Any, size: int, kwargs: dict[str, Any]) -> Any:
    creator = entry_point(spec, spec.vector_entry_point)
    try:
        kwargs = check_arguments("env_kwargs", creator, num_envs=size, **kwargs)
    except JobError as error:
        raise Unfit(backend, str(error)) from None
    return creator(**kwargs)


def _native(job: Job, spec: Any, size: int, kwargs: dict[str, Any]) -> Any:
    if spec is None or spec.vector_entry_point is None:
        raise Unfit("native", "env is not an id registered with a vector_entry_point")
    if spec.additional_wrappers:
        raise Unfit("native", f"{spec.id} is registered with wrappers")
    if INDEX_ARGUMENT in inspect.signature(entry_point(spec, spec.entry_point)).parameters:
        raise Unfit("native", f"it cannot give each environment an {INDEX_ARGUMENT}")
    limit = {"max_episode_steps": spec.max_episode_steps} if spec.max_episode_steps else {}
    env = _built("native", spec, size, limit | spec.kwargs | kwargs)
    if env.metadata.get("autoreset_mode") != gymnasium.vector.AutoresetMode.NEXT_STEP:
        env.close()
        raise Unfit("native", "its metadata does not give autoreset_mode as NEXT_STEP")
    return env


def is_atari(spec: Any) -> bool:
    return spec is not None and spec.namespace == "ALE"


def _ale(job: Job, spec: Any, size: int, kwargs: dict[str, Any]) -> Any:
    if not is_atari(spec):
        raise Unfit("ale", "env is not an ALE/ id")
    # Episodes report the game's own score; the worker clips what it learns from.
    kwargs = {"reward_clipping": False} | _threads(job) | spec.kwargs | kwargs
    if steps := kwargs.pop("max_episode_steps", None):
        kwargs["max_num_frames_per_episode"] = steps * kwargs["frameskip"]
    return _built("ale", spec, size, kwargs)


class Pool:
    """EnvPool takes its seed when it is made, so it is made at the first reset."""

    def __init__(self, job: Job, spec: None, size: int, kwargs: dict[str, Any]) -> None:
        envpool = import_extra("envpool", "backend: envpool", "envpool")
        name = expanded(job.env, "env")
        if name not in envpool.list_all_envs():
            raise Unfit("envpool", f"it has no task {job.env!r}; envpool.list_all_envs() names them")
        kwargs = _threads(job) | kwargs | {"num_envs": size}
        try:
            task = envpool.make_spec(name, **kwargs)
        except TypeError as error:
            raise Unfit(
                "envpool", f"env_kwargs do not fit {job.env}: {redacted(str(error)).splitlines()[0]:.200}"
            ) from None
        if task.config.max_num_players > 1:
            raise Unfit("envpool", f"{job.env} has several players")
        self.is_atari = type(task).__name__ == "AtariEnvSpec"
        self.single_observation_space = task.gymnasium_observation_space
        self.single_action_space = task.gymnasium_action_space
        self._make = lambda seed: envpool.make_gymnasium(name, seed=seed, **kwargs)
        self._pool: Any = None

    def reset(self, seed: int) -> Any:
        if self._pool is None:
            self._pool = self._make(seed)
            self.step, self.render = self._pool.step, self._pool.render
        return self._pool.reset()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()


class VectorBatch(EnvBatch):
    """A reset shows as a step that is not `real`."""

    def __init__(self, env: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.env, self.envs = env, [env]

    def _parts(self, observations: Any) -> Features:
        return {leaf.name: leaf.take(observations, self.size) for leaf in self.observations.leaves}

    def reset(self, seeds: list[int]) -> Features:
        self.watch.tick()
        parts = self._parts(self.env.reset(seed=seeds[0])[0])
        self._running = np.ones(self.size, bool)
        self._stand_in = {name: part[0].copy() for name, part in parts.items()}
        return self.observations.encode(parts)

    def step(self, actions: np.ndarray, active: np.ndarray) -> Step:
        self.watch.tick()
        observations, rewards, over, cut, info = self.env.step(self.actions.stacked(actions))
        parts, real = self._parts(observations), self._running & active
        ended = np.logical_or(over, cut)
        self._running = ~ended
        rewards, ended = np.where(real, np.asarray(rewards, float), 0), ended & real
        if self._running.all():
            return Step(self.observations.encode(parts), rewards, ended, ended, real, None, {})
        # Nothing is learned from a terminal observation, so it need not be valid.
        over = np.asarray(over, bool)
        for name, part in parts.items():
            parts[name] = part.copy()
            parts[name][over] = self._stand_in[name]
        features, truncated = self.observations.encode(parts), ended & ~over
        last = {name: value[truncated] for name, value in features.items()} if truncated.any() else None
        infos = {row: _info_of(info, row) for row in ended.nonzero()[0].tolist()}
        return Step(features, rewards, ended & over, truncated, real, last, infos)

    def close(self) -> None:
        self.env.close()


def _info_of(info: dict[str, Any], row: int) -> dict[str, float]:
    """A vector `info` has an array for each key, and under `_key` the rows that hold a value."""
    own = {
        key: values[row]
        for key, values in info.items()
        if isinstance(values, np.ndarray) and values.ndim and not key.startswith("_") and key != "env_id"
        if f"_{key}" not in info or info[f"_{key}"][row]
    }
    return info_numbers(own)
