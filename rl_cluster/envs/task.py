"""Checks a job's environment once, and records what workers need to know about it."""

import contextlib
import copy
import inspect
import time
from dataclasses import dataclass, replace
from functools import partial
from statistics import median_low
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_cluster.envs.actions import ActionCodec, flat_mask
from rl_cluster.envs.env_batch import EnvBatch, PlainBatch, Watch, read_mask
from rl_cluster.envs.global_luck import GlobalLuck, OwnLuck, global_draws, needs_seeds
from rl_cluster.envs.goals import has_goals
from rl_cluster.envs.loading import OLD_GYM, entry_point, find_spec, make_env, registered, users_code
from rl_cluster.envs.observations import MASK, ObservationCodec
from rl_cluster.envs.spaces import describe, leaves_of, rebuild
from rl_cluster.envs.vector import Pool, Unfit, VectorBatch, is_atari, make_vector
from rl_cluster.errors import JobError
from rl_cluster.job import Job, StepCost
from rl_cluster.secrecy import excerpt

NO_MASKS = "it does not read action masks"
TIME_LIMIT = "_max_episode_steps"  # Where Gymnasium's TimeLimit wrapper keeps it.
CHEAP_STEP_SECONDS = 1e-3
# Past either, more copies of a simulator would only delay the first update.
SLOW_STEP_SECONDS, SLOW_START_SECONDS = 0.05, 3.0


@dataclass(frozen=True)
class Task:
    spec: Any  # Travels to the workers, which have not seen what the user's script registered.
    backend: str
    observation_space: Any
    action_space: Any
    mask_source: str | None  # observation, info or method
    start_seconds: float
    step_seconds: float
    preprocessed_atari: bool = False
    reset_seconds: float = 0.0
    time_limit: int | None = None  # The most steps of an episode, where the environment declares that.
    global_luck: GlobalLuck | None = None
    has_goals: bool = False

    @property
    def step_cost(self) -> StepCost:
        """Timings vary, so only this class may have a say in how a run learns."""
        # A fast back end's start is mostly paid once, not for each copy.
        if self.step_seconds > SLOW_STEP_SECONDS or (
            self.start_seconds > SLOW_START_SECONDS and self.backend == "plain"
        ):
            return "expensive"
        return "moderate" if self.step_seconds > CHEAP_STEP_SECONDS else "cheap"


def check_task(job: Job, index: int = 0, options: dict[str, Any] | None = None) -> Task:
    """Makes, resets and steps the environment, and picks its back end. `options` go to the first reset."""
    with users_code("checking the environment"):
        if job.backend == "envpool":
            return _check_vector(job, "envpool", None)
        spec = find_spec(job)
        # A job with wrappers or an obs_type asks for the game as it is, not for the usual preprocessing.
        preprocessed = is_atari(spec) and not (job.wrappers or "obs_type" in job.env_kwargs)
        if job.backend == "ale" or (job.backend == "auto" and preprocessed):
            return _check_vector(job, "ale", spec)
        if spec:  # Imported before the clock starts, so that a slow import is not timed as a slow environment.
            entry_point(spec, registered(job, spec).entry_point)
        started = time.perf_counter()
        with contextlib.ExitStack() as opened:
            with global_draws() as modules:
                env = opened.enter_context(contextlib.closing(make_env(job, spec, index)))
                task = _check_plain(env, spec, job.seed, started, options)
            if modules:  # A simulator with scenarios is not asked for an episode without one.
                task = replace(task, global_luck=GlobalLuck(frozenset(modules), options is None and needs_seeds(env)))
        if job.backend != "plain":
            with contextlib.suppress(*[Unfit] * (job.backend == "auto")):
                return _as_native(job, task)
        return task


def _as_native(job: Job, plain: Task) -> Task:
    if plain.mask_source:
        raise Unfit("native", NO_MASKS)
    if plain.has_goals and job.backend == "auto":
        raise Unfit("native", "it has no compute_reward to relabel goals with")
    if is_atari(plain.spec):
        raise Unfit("native", "ale-py's vector environment preprocesses the game, as backend: ale")
    task = _check_vector(job, "native", plain.spec)
    for name in ("observation_space", "action_space"):
        if describe(getattr(task, name)) != describe(getattr(plain, name)):
            raise Unfit("native", f"its {name} is {getattr(task, name)}, not {getattr(plain, name)}")
    return replace(task, time_limit=plain.time_limit)


def _check_vector(job: Job, backend: str, spec: Any) -> Task:
    started = time.perf_counter()
    with contextlib.closing(make_vector(job, backend, spec, 1)) as env:
        observation_space, actions = env.single_observation_space, ActionCodec(env.single_action_space)
        observation, info = env.reset(seed=job.seed % 2**31)
        ready = time.perf_counter()
        for leaf in leaves_of(observation_space, "observation"):
            leaf.take(observation, 1)
        if MASK in info or _holds_mask(observation_space):
            raise Unfit(backend, NO_MASKS)
        step_seconds = []
        for _ in range(3):
            began = time.perf_counter()
            env.step(actions.stacked(np.zeros((1, actions.groups + actions.numbers))))
            step_seconds.append(time.perf_counter() - began)
        seconds = ready - started, median_low(step_seconds)
        atari = backend == "ale" or (isinstance(env, Pool) and env.is_atari)
        return Task(spec, backend, observation_space, actions.space, None, *seconds, atari)


def _check_plain(env: Any, spec: Any, seed: int, started: float, options: dict[str, Any] | None) -> Task:
    for name in ("observation_space", "action_space"):
        if getattr(env, name, None) is None:
            raise JobError(f"the environment has no {name}")
    leaves = leaves_of(env.observation_space, "observation")
    actions = ActionCodec(env.action_space)
    if not _reset_accepts(env, "seed"):
        raise JobError(OLD_GYM)
    if options is not None and not _reset_accepts(env, "options"):
        raise JobError("options need a reset that takes them: reset(self, *, seed=None, options=None)")
    scenario, made = {} if options is None else {"options": copy.deepcopy(options)}, time.perf_counter()
    result = env.reset(seed=seed % 2**31, **scenario)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict | None)):
        raise JobError(OLD_GYM)
    observation, info = result[0], _checked_info("reset", result[1])
    start_seconds = time.perf_counter() - started
    reset_seconds = time.perf_counter() - made
    mask_source = _find_mask(env, info) if actions.groups else None
    step_seconds = []
    for _ in range(3):
        for leaf in leaves:
            leaf.take(observation)
        row = np.zeros((1, actions.groups + actions.numbers))
        if mask_source:
            mask = read_mask(mask_source, env, observation, info)
            actions.check_mask_order(env.action_space, mask)
            row[:, : actions.groups] = actions.legal([flat_mask(mask)]).argmax(-1)
        started = time.perf_counter()
        observation, reward, terminated, truncated, info = _step(env, actions.each(row)[0])
        step_seconds.append(time.perf_counter() - started)
        if np.size(reward) != 1 or np.asarray(reward).dtype.kind not in "fiub":
            raise JobError(f"the reward should be one number, but is {excerpt(reward)}")
        if terminated or truncated:
            break
    # Gymnasium's own classes, as a checkpoint gives them back: a user's subclass could not reach the workers.
    observation_space, action_space = (rebuild(describe(space)) for space in (env.observation_space, env.action_space))
    seconds = start_seconds, median_low(step_seconds)
    limit = env.get_wrapper_attr(TIME_LIMIT) if env.has_wrapper_attr(TIME_LIMIT) else None
    task = Task(spec, "plain", observation_space, action_space, mask_source, *seconds, reset_seconds=reset_seconds)
    return replace(task, time_limit=limit if isinstance(limit, int) else None, has_goals=has_goals(env))


def _reset_accepts(env: Any, keyword: str) -> bool:
    with contextlib.suppress(TypeError):
        return bool(inspect.signature(env.unwrapped.reset).bind(**{keyword: None}))
    return False


def _step(env: Any, action: Any) -> Any:
    try:
        result = env.step(action)
    except ValueError as error:
        if "(expected 5, got 4)" in str(error):  # A wrapper failed to unpack the old Gym API's four values.
            raise JobError(OLD_GYM) from None
        raise
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise JobError(OLD_GYM)
    _checked_info("step", result[4])
    return result


def _checked_info(method: str, info: Any) -> dict[str, Any]:
    if not isinstance(info, dict):
        raise JobError(f"the info that {method} returns must be a dict, if only {{}}, but is {excerpt(info)}")
    return info


def _holds_mask(space: Any) -> bool:
    return isinstance(space, spaces.Dict) and MASK in space.spaces


def _find_mask(env: Any, info: dict[str, Any]) -> str | None:
    if _holds_mask(env.observation_space):
        return "observation"
    if MASK in info:
        return "info"
    return "method" if env.has_wrapper_attr("action_masks") else None


def open_batch(
    job: Job, task: Task, observations: ObservationCodec, size: int, first_index: int, watch: Watch
) -> EnvBatch:
    """`size` environments whose indices start at `first_index`."""
    common = (size, observations, ActionCodec(task.action_space), task.mask_source, watch)
    if task.backend != "plain":
        return VectorBatch(make_vector(job, task.backend, task.spec, size), *common)
    return PlainBatch(lambda row: make_copy(job, task, first_index + row), *common)


def make_copy(job: Job, task: Task, index: int, render_mode: str | None = None) -> Any:
    """One single environment of a checked task."""
    make = partial(make_env, job, task.spec, index, render_mode)
    return OwnLuck(make, task.global_luck, job.seed, index) if task.global_luck else make()
