"""From the names in a job to live environments."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium

from rl_cluster.envs.interface import check_kind
from rl_cluster.envs.modules import import_file
from rl_cluster.errors import JobError, RunFailed, Terminated, import_extra, missing_extra, user_traceback
from rl_cluster.job import Job, Reference
from rl_cluster.secrecy import redacted
from rl_cluster.variables import expanded

INDEX_ARGUMENT = "env_index"
# Packages that register environments when imported, by a pattern for their ids: module and extra.
REGISTRARS = {r"ALE/.*|\w+NoFrameskip-v\d+": ("ale_py", "atari"), r"(MiniGrid|BabyAI)-.*": ("minigrid", "minigrid")}
VERSIONED = re.compile(r".+-v\d+")
EXTRAS = {"box2d": "box2d", "mujoco": "mujoco", "minigrid": "minigrid", "ale_py": "atari", "pygame": "video"}

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")


@contextlib.contextmanager
def working_in(workdir: str) -> Iterator[None]:
    """Lets the user's code import its siblings and open its data. A run that moved may have no such folder."""
    if not os.path.isdir(workdir):
        yield
        return
    sys.path.insert(0, workdir)
    try:
        with contextlib.chdir(workdir):
            yield
    finally:
        sys.path.remove(workdir)


@contextlib.contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Turns an exception in the user's code into a failure that shows their traceback."""
    try:
        yield
    except (JobError, RunFailed, Terminated):
        raise
    except (Exception, SystemExit) as error:
        # Python prints the cause as it is, so one that holds a secret is left out.
        report = "".join(traceback.format_exception(error))
        cause = error if redacted(report) == report else None
        raise RunFailed(f"{doing} failed:\n{user_traceback(error)}") from cause


def _import(source: str, workdir: str) -> Any:
    if not source.endswith(".py"):
        try:
            return importlib.import_module(source)
        except ModuleNotFoundError as error:
            if not f"{source}.".startswith(f"{error.name}."):
                raise
            if error.name in EXTRAS:
                raise missing_extra(source, EXTRAS[error.name]) from None
            raise JobError(f"there is no module {source!r}, installed or in {workdir}") from None
    path = Path(workdir, source).resolve()
    if not path.is_file():
        raise JobError(f"there is no file {path}. If the code has moved, set workdir to its folder")
    return import_file(path)


def resolve(reference: Reference, workdir: str, key: str = "env") -> Any:
    """The object that `module:Name` or `file.py:Name` stands for."""
    if callable(reference):
        return reference
    source, _, name = expanded(reference, key).rpartition(":")
    if not source or not name:
        raise JobError(f"{reference!r} should be module:Name or file.py:Name")
    module = _import(source, workdir)
    if not callable(getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise JobError(f"{source} has no class or function {name!r}; it has: {', '.join(own) or 'none'}")
    return getattr(module, name)


def find_spec(job: Job) -> gymnasium.envs.registration.EnvSpec | None:
    """The registration that `job.env` names, or None if it names a class or a factory."""
    if callable(job.env):
        return None
    source, _, name = expanded(job.env, "env").rpartition(":")
    if name.endswith(".py"):
        raise JobError(f"env: name the class or factory too, as {name}:MyEnv")
    if source and (callable(getattr(_import(source, job.workdir), name, None)) or not _is_an_id(name)):
        resolve(job.env, job.workdir)
        return None
    for pattern, (module, extra) in REGISTRARS.items():
        if re.fullmatch(pattern, name):
            import_extra(module, name, extra)
    if name not in gymnasium.registry and not source and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")  # Nothing in an old id such as Pong-v4 says that it is Atari's.
    try:
        spec = gymnasium.spec(name)
    except gymnasium.error.Error as error:
        raise JobError(f"env: {_spelling(name, source) or error}") from None
    # A class from a user's file cannot be sent by name; each worker imports the file for itself.
    return gymnasium.envs.registration.EnvSpec(spec.id) if source else spec


def _versions_of(name: str) -> list[str]:
    """The registered ids that differ from it only in their version, their namespace or their case."""

    def bare(known: str) -> str:
        return re.sub(r"^.*/|-v\d+$", "", known).lower()

    return [known for known in gymnasium.registry if bare(known) == bare(name)]


def _is_an_id(name: str) -> bool:
    return not name.isidentifier() or any(known.partition("-v")[0] == name for known in gymnasium.registry)


def _spelling(name: str, source: str) -> str | None:
    if not (versions := ", ".join(f"{source}{':' * bool(source)}{known}" for known in _versions_of(name))):
        return None
    return (
        f"there is no {name}; there is {versions}" if VERSIONED.fullmatch(name) else f"give the version too: {versions}"
    )


def registered(job: Job, spec: Any) -> Any:
    """The spec from `find_spec`, with all that could not travel."""
    source = str(expanded(job.env, "env")).rpartition(":")[0]
    if not source:
        return spec
    _import(source, job.workdir)
    return gymnasium.spec(spec.id)


def _arguments(creator: Any, given: dict[str, Any], index: int, render_mode: str | None) -> dict[str, Any]:
    signature = inspect.signature(creator)
    arguments = given | ({INDEX_ARGUMENT: index} if INDEX_ARGUMENT in signature.parameters else {})
    if render_mode:
        with contextlib.suppress(TypeError):  # An environment without the argument may render all the same.
            signature.bind_partial(render_mode=render_mode)
            arguments["render_mode"] = render_mode
    return check_arguments("env_kwargs", creator, **arguments)


def check_arguments(key: str, creator: Any, /, *arguments: Any, **kwargs: Any) -> dict[str, Any]:
    """The keywords for one call. A misspelt one is a fault of the job, not of the user's code."""
    try:
        signature = inspect.signature(creator)
        signature.bind(*arguments, **kwargs)
    except TypeError as error:
        raise JobError(f"{key} do not fit {getattr(creator, '__name__', creator)}: {error}") from None
    kwargs = _copied(kwargs)
    for name in kwargs.keys() & signature.parameters.keys():
        value, parameter = kwargs[name], signature.parameters[name]
        # By their names, because an annotation may be text that cannot be evaluated.
        types = set(re.findall(r"\w+", str(parameter.annotation).lower()))
        if isinstance(value, str) and isinstance(parameter.default, bool) and not types & {"str", "literal"}:
            raise JobError(f"{key}: {name} is the text {value!r}, which is no flag; write true or false")
        only_tuple = "tuple" in types and not types & {"list", "sequence", "iterable"}
        if type(value) is list and (only_tuple or isinstance(parameter.default, tuple)):
            kwargs[name] = tuple(value)
    return kwargs


def _copied(value: Any) -> Any:
    """Plain containers anew, so that an instance that changes one changes neither the others' nor the job's."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple, set) else value


def make_env(job: Job, spec: Any, index: int, render_mode: str | None = None) -> Any:
    """One wrapped environment. `spec` is from `find_spec`; `index` is unique among those alive in a run."""
    kwargs = expanded(job.env_kwargs, "env_kwargs")
    limit = kwargs.pop("max_episode_steps", None) if spec else None
    if spec is None:
        creator = resolve(job.env, job.workdir)
        env = creator(**_arguments(creator, kwargs, index, render_mode))
    else:
        spec = registered(job, spec)
        creator = entry_point(spec, spec.entry_point)
        kwargs = _arguments(creator, spec.kwargs | kwargs, index, render_mode)
        if isinstance(creator, type) and not issubclass(creator, gymnasium.Env):
            check_kind(creator(**kwargs))  # Gymnasium would refuse it without saying what it is.
        env = gymnasium.make(spec, max_episode_steps=limit, disable_env_checker=True, **kwargs)
    check_kind(env)
    with contextlib.ExitStack() as unwrapped:
        unwrapped.callback(env.close)
        for place, wrapper in enumerate(job.wrappers):
            wrap = resolve(wrapper.name, job.workdir, f"wrappers.{place}.name")
            kwargs = expanded(wrapper.kwargs, f"wrappers.{place}.kwargs")
            env = wrap(env, **check_arguments("a wrapper's kwargs", wrap, env, **kwargs))
            if not isinstance(env, gymnasium.Env):
                raise JobError(f"wrappers: {wrapper.name} should return a gymnasium.Env, not {type(env).__name__}")
        unwrapped.pop_all()
    return env


def entry_point(spec: Any, point: Any) -> Any:
    if point is None:
        raise JobError(f"env: {spec.id} is registered without an entry_point for a single environment")
    if callable(point):
        return point
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Box2D's bindings warn about themselves.
            return gymnasium.envs.registration.load_env_creator(point)
    except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError):
        if extra := next((EXTRAS[part] for part in point.split(":")[0].split(".") if part in EXTRAS), None):
            raise missing_extra(spec.id, extra) from None
        raise
