"""Checks a job's environment once, and records what workers need to know about it."""

import contextlib
import copy
import sys
import time
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median_low
from typing import Any

import numpy as np

from rl_cluster.envs.actions import ActionCodec, flat_mask
from rl_cluster.envs.env_batch import EnvBatch, PlainBatch, Watch, read_mask
from rl_cluster.envs.global_luck import GlobalLuck, OwnLuck, global_draws, needs_seeds
from rl_cluster.envs.goals import ACHIEVED, DESIRED, has_goals
from rl_cluster.envs.interface import (
    OLD_GYM,
    accepts,
    checked_reset,
    checked_step,
    find_mask,
    holds_mask,
    refuse_unread_mask,
)
from rl_cluster.envs.loading import entry_point, find_spec, make_env, registered, users_code
from rl_cluster.envs.observations import MASK, ObservationCodec, Origins, far_origins
from rl_cluster.envs.spaces import describe, leaves_of, rebuild
from rl_cluster.envs.trial import Findings, Trial, in_a_fork, wrapper_statistics
from rl_cluster.envs.vector import Pool, Unfit, VectorBatch, is_atari, make_vector
from rl_cluster.errors import JobError
from rl_cluster.job import Job, NetworkSettings, StepCost
from rl_cluster.secrecy import redact_stream, remember_literals

NO_MASKS = "it does not read action masks"
TIME_LIMIT = "_max_episode_steps"  # Where Gymnasium's TimeLimit wrapper keeps it.
CHEAP_STEP_SECONDS = 1e-3
# Past either, more copies of a simulator would only delay the first update.
SLOW_STEP_SECONDS, SLOW_START_SECONDS = 0.05, 3.0
# The trial plays each of its few sequences for about so long, within these counts of steps. It makes copies of its own
# only of a simulator that starts within QUICK_START_SECONDS, and gives up on them after TRIAL_PATIENCE.
TRIAL_SECONDS, TRIAL_STEPS, QUICK_START_SECONDS, TRIAL_PATIENCE = 0.02, (2, 14), 0.1, 2.0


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
    isolated: bool = False  # Whether each copy gets a process of its own.
    origins: Origins = field(default_factory=dict)
    drifting_wrapper: str | None = None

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
                statistics = wrapper_statistics(env)
                task = _check_plain(env, spec, job.seed, started, options)
            if modules:  # A simulator with scenarios is not asked for an episode without one.
                task = replace(task, global_luck=GlobalLuck(frozenset(modules), options is None and needs_seeds(env)))
            task = _after_trial(job, task, env, index, options, statistics, opened)
        if job.backend != "plain":
            with contextlib.suppress(*[Unfit] * (job.backend == "auto")):
                return _as_native(job, task)
        return task


def _after_trial(
    job: Job, task: Task, env: Any, index: int, options: Any, statistics: Any, opened: contextlib.ExitStack
) -> Task:
    """`env` is the copy that has been checked, and `opened` closes it."""
    steps = int(np.clip(TRIAL_SECONDS / (task.step_seconds + task.reset_seconds / 2), *TRIAL_STEPS))
    trial = Trial(task.mask_source, {} if options is None else {"options": options}, steps)
    first = OwnLuck(lambda: env, task.global_luck, job.seed, index) if task.global_luck else env
    drifting_wrapper = trial.drifting_wrapper(first, statistics)
    make_second = partial(make_copy, job, task, index + 1)
    second = make_second if job.isolate_envs == "auto" and _shares_a_process(job, task) else None
    findings: Findings | None = None
    if task.start_seconds < QUICK_START_SECONDS and task.step_cost != "expensive":
        began = time.perf_counter()
        opened.close()
        # A copy that was killed as it closes could keep its licence or its files.
        patience = TRIAL_PATIENCE + 3 * (time.perf_counter() - began)

        def find(trial: Trial, index: int, second: Any) -> Findings:
            copy = make_copy(job, task, index)
            try:
                return trial.findings(copy, second)
            finally:
                with contextlib.suppress(Exception):  # The second copy's close may have been its own too.
                    copy.close()

        findings = in_a_fork(partial(find, trial, index, second), patience)
        as_long_alone = partial(find, trial._replace(steps=2 * steps), index + 1, None)
        if findings and findings.raised and not in_a_fork(as_long_alone, patience):
            findings = findings._replace(disturbed=False)  # The second copy fails alone too.
    elif second and (findings := trial.findings(first, second)).disturbed:
        with contextlib.suppress(Exception):
            opened.close()
    if findings and findings.global_draws:
        luck = task.global_luck or GlobalLuck()
        task = replace(task, global_luck=luck._replace(modules=luck.modules | findings.global_draws))
    # Hindsight hands goals back to the environment, so they stay as they are.
    goals = [(ACHIEVED,), (DESIRED,)] * task.has_goals
    leaves = [leaf for leaf in leaves_of(task.observation_space, "observation") if leaf.path not in goals]
    origins = far_origins(leaves, [seen.parts for seen in findings.seen if seen.parts]) if findings else {}
    isolated = job.isolate_envs is True or bool(findings and findings.disturbed)
    return replace(task, isolated=isolated, origins=origins, drifting_wrapper=drifting_wrapper)


def _shares_a_process(job: Job, task: Task) -> bool:
    """Whether two copies may be open in one process."""
    has_one_each = job.envs_per_worker == 1 or (job.envs_per_worker == "auto" and task.step_cost == "expensive")
    return not has_one_each or (not job.workers and (job.evaluates or job.worker_range[1] > 1))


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
    return replace(task, time_limit=plain.time_limit, origins=plain.origins)


def _check_vector(job: Job, backend: str, spec: Any) -> Task:
    started = time.perf_counter()
    with contextlib.closing(make_vector(job, backend, spec, 1)) as env:
        observation_space, actions = env.single_observation_space, ActionCodec(env.single_action_space)
        observation, info = env.reset(seed=job.seed % 2**31)
        ready = time.perf_counter()
        for leaf in leaves_of(observation_space, "observation"):
            leaf.take(observation, 1)
        if MASK in info or holds_mask(observation_space):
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
    if not accepts(env.unwrapped.reset, "seed"):
        raise JobError(OLD_GYM)
    if options is not None and not accepts(env.unwrapped.reset, "options"):
        raise JobError("options need a reset that takes them: reset(self, *, seed=None, options=None)")
    scenario, made = {} if options is None else {"options": copy.deepcopy(options)}, time.perf_counter()
    observation, info = checked_reset(env.reset(seed=seed % 2**31, **scenario))
    start_seconds = time.perf_counter() - started
    reset_seconds = time.perf_counter() - made
    mask_source = find_mask(env, info) if actions.groups else None
    step_seconds = []
    for _ in range(3):
        for leaf in leaves:
            leaf.take(observation)
        row = np.zeros((1, actions.groups + actions.numbers))
        if mask_source:
            mask = read_mask(mask_source, env, observation, info)
            actions.check_mask_order(env.action_space, mask)
            row[:, : actions.groups] = actions.legal([flat_mask(mask)]).argmax(-1)
        elif actions.groups:
            refuse_unread_mask(env, observation, info, actions.mask_size)
        started = time.perf_counter()
        observation, _, terminated, truncated, info = _step(env, actions.each(row)[0])
        step_seconds.append(time.perf_counter() - started)
        if terminated or truncated:
            break
    # Gymnasium's own classes, as a checkpoint gives them back: a user's subclass could not reach the workers.
    observation_space, action_space = (
        rebuild(describe(space, own_order=True)) for space in (env.observation_space, env.action_space)
    )
    seconds = start_seconds, median_low(step_seconds)
    limit = env.get_wrapper_attr(TIME_LIMIT) if env.has_wrapper_attr(TIME_LIMIT) else None
    task = Task(spec, "plain", observation_space, action_space, mask_source, *seconds, reset_seconds=reset_seconds)
    return replace(task, time_limit=limit if isinstance(limit, int) else None, has_goals=has_goals(env))


def _step(env: Any, action: Any) -> Any:
    try:
        result = env.step(action)
    except ValueError as error:
        if "(expected 5, got 4)" in str(error):  # A wrapper failed to unpack the old Gym API's four values.
            raise JobError(OLD_GYM) from None
        raise
    return checked_step(result)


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
    if task.isolated:
        from rl_cluster.envs.isolation import IsolatedCopy  # It needs Unix, which loading a policy does not.

        lean = job.model_copy(
            update={"algorithm": "auto", "method": None, "callbacks": [], "network": NetworkSettings()}
        )
        return IsolatedCopy(partial(_make_in_isolation, lean, replace(task, isolated=False), index, render_mode))
    make = partial(make_env, job, task.spec, index, render_mode)
    return OwnLuck(make, task.global_luck, job.seed, index) if task.global_luck else make()


def _make_in_isolation(job: Job, task: Task, index: int, render_mode: str | None) -> Any:
    """Its process prints to the same terminal as ours, and has yet to learn which secrets to hide."""
    remember_literals(job.environments())
    for stream in (sys.stdout, sys.stderr):
        redact_stream(stream)
    return make_copy(job, task, index, render_mode)
