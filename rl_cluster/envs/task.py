"""Checks a job's environment once, and records what workers need to know about it."""

import inspect
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_cluster.envs.actions import ActionCodec
from rl_cluster.envs.batch import EnvBatch, PlainBatch, Watch, read_mask
from rl_cluster.envs.loading import OLD_GYM, find_spec, make_env, users_code
from rl_cluster.envs.observations import MASK, ObservationCodec
from rl_cluster.envs.spaces import leaves_of
from rl_cluster.errors import JobError
from rl_cluster.job import Job


@dataclass(frozen=True)
class Task:
    spec: Any  # Travels to the workers, which have not seen what the user's script registered.
    backend: str
    observation_space: Any
    action_space: Any
    mask_source: str | None  # observation, info or method
    start_seconds: float
    step_seconds: float


def check_task(job: Job, index: int = 0) -> Task:
    with users_code("checking the environment"):
        spec = find_spec(job)
        if job.backend not in ("auto", "plain"):
            raise JobError(f"backend: {job.backend} is not available")
        started = time.perf_counter()
        env = make_env(job, spec, index)
        try:
            return _try_out(env, spec, job.seed, started)
        finally:
            env.close()


def _try_out(env: Any, spec: Any, seed: int, started: float) -> Task:
    for name in ("observation_space", "action_space"):
        if getattr(env, name, None) is None:
            raise JobError(f"the environment has no {name}")
    leaves = leaves_of(env.observation_space, "observation")
    actions = ActionCodec(env.action_space)
    try:
        inspect.signature(env.unwrapped.reset).bind(seed=seed)
    except TypeError:
        raise JobError(OLD_GYM) from None
    result = env.reset(seed=seed % 2**31)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise JobError(OLD_GYM)
    start_seconds = time.perf_counter() - started
    mask_source = _find_mask(env, result[1]) if actions.groups else None
    observation, info = result
    step_seconds = []
    for _ in range(3):
        for leaf in leaves:
            leaf.take(observation)
        row = np.zeros((1, actions.groups + actions.numbers))
        if mask_source:
            legal = actions.legal([read_mask(mask_source, env, observation, info)])
            if not legal.any(-1).all():
                raise JobError("action_mask is empty: the environment allows no action, yet the episode goes on")
            row[:, : actions.groups] = legal.argmax(-1)
        started = time.perf_counter()
        result = env.step(actions.each(row)[0])
        step_seconds.append(time.perf_counter() - started)
        if not (isinstance(result, tuple | list) and len(result) == 5 and isinstance(result[4], dict)):
            raise JobError(OLD_GYM)
        observation, reward, terminated, truncated, info = result
        if np.size(reward) != 1 or np.asarray(reward).dtype.kind not in "fiub":
            raise JobError(f"the reward should be one number, but is {reward!r:.60}")
        if terminated or truncated:
            break
    return Task(spec, "plain", env.observation_space, env.action_space, mask_source, start_seconds, min(step_seconds))


def _find_mask(env: Any, info: dict[str, Any]) -> str | None:
    if isinstance(env.observation_space, spaces.Dict) and MASK in env.observation_space.spaces:
        return "observation"
    if MASK in info:
        return "info"
    return "method" if env.has_wrapper_attr("action_masks") else None


def open_batch(
    job: Job, task: Task, observations: ObservationCodec, size: int, first_index: int, watch: Watch
) -> EnvBatch:
    """`size` environments whose indices start at `first_index`."""
    common = (size, observations, ActionCodec(task.action_space), task.mask_source, watch)
    return PlainBatch(lambda row: make_env(job, task.spec, first_index + row), *common)
