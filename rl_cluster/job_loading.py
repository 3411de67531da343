"""From unchecked keys to a job with its method."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rl_cluster.envs.loading import users_code
from rl_cluster.errors import JobError
from rl_cluster.foreign_keys import foreign_advice
from rl_cluster.job import Job, refuse, section_of, unknown_key
from rl_cluster.job_file import PATH_KEYS, anchored, explain, read_settings, refuse_lost_objects, with_overrides
from rl_cluster.methods.base import Method
from rl_cluster.methods.table import auto_method, is_users_own, method_class, methods_by_key
from rl_cluster.secrecy import remember_literals
from rl_cluster.variables import value_of, variables_in

BLOCK_ADVICE = "a job has its keys at the top, beside env, so move those of this block there"


def load_job(path: str | PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None) -> Job:
    return make_job(with_overrides(read_settings(path) if path else {}, overrides or {}))


def make_job(settings: dict[str, Any]) -> Job:
    """Checks the keys. Paths that are still relative start from the current folder."""
    refuse_lost_objects(settings)
    remember_literals(settings)
    located = anchored(settings, Path())
    try:
        kind = method_class(located)
    except JobError as error:
        raise JobError("\n".join([str(error), *_foreign_keys(settings)])) from None
    given = kind.job_defaults | {key: value for key, value in located.items() if value is not None}
    checked: list[Any] = []
    complaints = list(_unknown_keys(kind, settings))
    complaints += [f"{key}: {reason}" for key, reason in kind.idle_keys(given).items() if key in given]
    check_method: Any = partial(kind.of_user, given["algorithm"]) if is_users_own(given) else kind.model_validate
    for model, check in ((Job, Job.model_validate), (kind, check_method)):
        with users_code("checking the algorithm's keys"):
            try:
                checked.append(check({key: given[key] for key in given.keys() & model.job_keys()}))
            except ValidationError as error:
                complaints.append(explain(error, settings))
    if complaints:
        raise JobError("\n".join(complaints))
    job, method = checked
    job = job.model_copy(update={"method": method})
    refuse(method.faults(job))
    for name in os.environ.keys() & {*job.env_vars, *variables_in(settings | dict.fromkeys(PATH_KEYS))}:
        value_of(name, "env_vars")  # From now on, no message shows it.
    return job


def _unknown_keys(kind: type[Method], settings: dict[str, Any]) -> Iterator[str]:
    known = [*Job.job_keys(), *kind.job_keys()]
    for key in [key for key in settings if key not in known]:
        others = methods_by_key()
        if key not in others:
            inner = [] if foreign_advice(str(key)) else list(_foreign_keys(settings[key]))
            advice = BLOCK_ADVICE if inner else section_of(str(key))
            yield unknown_key(key, list(dict.fromkeys([*known, *others])), advice)
            yield from inner
        elif settings[key] is not None:
            name = settings.get("algorithm") or Job.model_fields["algorithm"].default
            name = getattr(name, "__name__", name)
            if name == "auto":
                rest = [other for other in kind.job_keys() if settings.get(other) is not None]
                name = f"{auto_method(settings)}, which auto chose{' for ' * bool(rest)}{' and '.join(rest)},"
            ignored = f"{name} would ignore it; it is a setting of {', '.join(others[key])}"
            yield f"{key}: {kind.key_of_other_variant(key) or ignored}"


def _foreign_keys(block: Any) -> Iterator[str]:
    """RL Baselines3 Zoo puts its keys under the environment's id, and RLlib under a name and then under `config`."""
    for key, value in block.items() if isinstance(block, dict) else ():
        if foreign_advice(str(key)):
            yield unknown_key(key, [])
        elif key in ("config", "stop") or key not in Job.job_keys():
            yield from _foreign_keys(value)
