"""The user's callbacks, and what they can do to a run. docs/callbacks.md is their manual."""

import inspect
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rl_cluster.envs.env_calls import as_literal, from_literal
from rl_cluster.envs.loading import check_arguments, resolve, users_code
from rl_cluster.errors import JobError
from rl_cluster.job import Job, suggestion
from rl_cluster.job_file import plain
from rl_cluster.job_loading import make_job
from rl_cluster.policy.policy import Policy
from rl_cluster.secrecy import excerpt
from rl_cluster.training.messages import Snapshot, Steering
from rl_cluster.training.plan import Plan
from rl_cluster.variables import expanded

MAX_ENV_CALLS = 200_000


def found_callbacks(job: Job) -> list[tuple[Any, dict[str, Any]]]:
    """Each class or function, with its keywords."""
    found = []
    for place, callback in enumerate(job.callbacks):
        key = f"callbacks.{place}"
        with users_code(f"loading {key}"):
            target = resolve(callback.name, job.workdir, f"{key}.name")
        kwargs = expanded(callback.kwargs, f"{key}.kwargs")
        if inspect.isclass(target) and not any("__call__" in vars(base) for base in target.__mro__):
            raise JobError(f"{key}: {target.__name__} needs a method __call__(self, metrics, run)")
        arguments = () if inspect.isclass(target) else ("metrics", "run")
        what = f"{key}: {' and '.join([*arguments, *['its kwargs'] * (bool(kwargs) or not arguments)])}"
        found.append((target, check_arguments(what, target, *arguments, **kwargs)))
    return found


class LiveRun:
    """What a callback gets as `run`."""

    def __init__(self, path: Path, plan: Plan, steering: Steering, snapshot: Callable[[], Snapshot]) -> None:
        self.path, self.steering = path, steering
        self._plan, self._snapshot = plan, snapshot

    def stop(self) -> None:
        """Ends training. The run is saved and evaluated as at any other end."""
        self.steering.stopped = True

    def set(self, **settings: Any) -> None:
        """Changes numbers among the method's keys, from now on."""
        job = self._steerable_job("set")
        live = [key for key in job.method.live_keys() if type(getattr(job.method, key, None)) is not bool]
        for key, value in settings.items():
            if key not in live:
                raise JobError(f"run.set: {key} cannot change while this run trains; {suggestion(key, live)}")
            if type(plain(value)) not in (int, float):
                raise JobError(f"run.set: {key} should be a number; got {excerpt(value)}")
        try:
            method = make_job(job.settings() | plain(settings)).method
        except JobError as error:
            raise JobError(f"run.set: {error}") from None
        if self._plan.architecture.shared and method.separate_critic:
            raise JobError("run.set: the critic shares its weights with the actor, so it has no step size of its own")
        self.steering.settings = self.steering.settings | {key: getattr(method, key) for key in settings}

    def call_envs(self, name: str, /, *arguments: Any, **keywords: Any) -> None:
        """Calls that method of every training environment, and of each that is made later."""
        self._steerable_job("call_envs")
        if not isinstance(name, str) or (call := as_literal((name, arguments, keywords))) is None:
            raise JobError(
                "run.call_envs takes a method's name, and then only numbers, text, flags, None, and lists and "
                "dicts of them, because the call is saved with the run. For an array, pass array.tolist()"
            )
        if len(self.steering.env_calls) >= MAX_ENV_CALLS:
            raise JobError(
                f"run.call_envs: a run can make {MAX_ENV_CALLS:,} calls; call it only when something changes"
            )
        self.steering.env_calls.append(call)

    def policy(self) -> Policy:
        """A copy of the policy as it is now."""
        snapshot, plan = self._snapshot(), self._plan
        network = plan.setup(plan.rng()).network()
        return Policy(network, snapshot.weights, snapshot.statistics, plan.job.method.exploration_at())

    def _steerable_job(self, call: str) -> Job:
        if (job := self._plan.job).method.external:
            raise JobError(f"run.{call} cannot reach the workers of {job.algorithm_name}; use ppo or a3c-ppo")
        return job


class Callbacks:
    """A checkpoint's record keeps what they have changed, and the attributes of those that the job names by class."""

    def __init__(self, path: Path, plan: Plan, record: dict[str, Any], snapshot: Callable[[], Snapshot]) -> None:
        self.steering = Steering.of(record)
        self._run = LiveRun(path, plan, self.steering, snapshot)
        self._calls: list[Callable[..., Any]] = []
        self._instances: dict[str, tuple[Any, dict[str, str]]] = {}  # Each with its attributes as it was made.
        self._proven = asdict(self.steering) | {"env_calls": self.steering.calls_in_training}
        for place, (target, kwargs) in enumerate(found_callbacks(plan.job)):
            if not inspect.isclass(target):
                self._calls.append(partial(target, **kwargs))
                continue
            with users_code(f"callbacks.{place}"):
                instance: Any = target(**kwargs)
            self._calls.append(instance)
            name = f"{target.__name__}.{sum(type(call) is target for call in self._calls)}"
            self._instances[name] = instance, _attributes(instance)
            for key, text in self.steering.attributes.get(name, {}).items():
                setattr(instance, key, _like(getattr(instance, key, None), from_literal(text)))

    def on_metrics(self, lines: list[dict[str, Any]]) -> None:
        for line in lines:
            for place, call in enumerate(self._calls):
                with users_code(f"callbacks.{place}"):
                    call(dict(line), self._run)

    def record(self, failed: bool) -> dict[str, Any]:
        """A call that no environment has survived may be why a run has failed, and a resume must not repeat it."""
        steering = self.steering
        for name, (instance, first) in self._instances.items():
            steering.attributes[name] = dict(_attributes(instance).items() - first.items())
        record = asdict(steering)
        if steering.env_calls_made == len(steering.env_calls):
            self._proven = record
        return self._proven if failed else record


def _attributes(instance: Any) -> dict[str, str]:
    values = getattr(instance, "__dict__", {})
    values = values | {key: list(value) for key, value in values.items() if isinstance(value, set | deque)}
    values |= {key: value.tolist() for key, value in values.items() if isinstance(value, np.ndarray)}
    return {key: text for key, value in values.items() if (text := as_literal(value))}


def _like(fresh: Any, saved: Any) -> Any:
    """The saved value, in the kind of container that the callback has made for it."""
    if isinstance(fresh, np.ndarray):
        return np.array(saved, fresh.dtype)
    if isinstance(fresh, dict | set | deque) and isinstance(saved, dict | list):
        fresh.clear()
        (fresh.extend if isinstance(fresh, deque) else fresh.update)(saved)
        return fresh
    return saved
