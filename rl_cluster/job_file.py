"""Jobs as text: YAML files and `key=value` arguments in, YAML out, and errors that name the key."""

import os
import stat
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from rl_cluster.errors import JobError
from rl_cluster.job import Job
from rl_cluster.secrecy import excerpt, literal_secrets, remember_literals, shown
from rl_cluster.variables import escaped, substituted, value_of, variables_in
from rl_cluster.yaml_text import MAX_DEPTH, advice, dump, parse

# Limits on a user's input. A job that we have stored has passed them already, and may have grown since.
MAX_BYTES = 1_000_000
MAX_VALUES = 200_000
MAX_OVERRIDE_VALUES = 1_000_000
MAX_CHARACTERS = 10_000_000
MAX_INTEGER_BITS = 10_000  # Python does not print or read an integer that is much longer.
MAX_STORED_DEPTH = 200
HEADER = "# Written by rl_cluster.\n"
PYTHON_OBJECT = "<python object>"
SCALARS = (str, int, float, bool, type(None))
PATH_KEYS = ("workdir", "init_from")
READ_BITS = {None: 0o044, "group": 0o040, "owner": 0}


def _check_size(value: Any, source: str, max_values: int, stored: bool = False) -> None:
    """Limits the size after YAML aliases expand, since a small file can expand without bound."""
    level, seen, characters = [value], 1, 0
    for _ in range((MAX_STORED_DEPTH if stored else MAX_DEPTH) + 1):
        deeper: list[Any] = []
        for item in level:
            if isinstance(item, str):
                characters += len(item)
            elif isinstance(item, int):
                if item.bit_length() > MAX_INTEGER_BITS:
                    raise JobError(f"{source} holds an integer of more than {MAX_INTEGER_BITS:,} bits")
            elif isinstance(item, dict) or type(item) in (list, tuple):
                seen += len(item)
                if seen > max_values:
                    raise JobError(f"{source} holds more than {max_values:,} values; keep such data in a file")
                deeper += item.values() if isinstance(item, dict) else item
        if characters > MAX_CHARACTERS and not stored:
            raise JobError(f"{source} holds more than {MAX_CHARACTERS:,} characters; keep such data in a file")
        if not (level := deeper):
            return
    raise JobError(f"{source} nests deeper than {MAX_DEPTH} levels")


def read_settings(path: str | PathLike[str]) -> dict[str, Any]:
    """The keys of a job file, unchecked, with its relative paths made absolute."""
    try:
        with open(path, "rb") as file:
            content, status = file.read(MAX_BYTES + 1), os.fstat(file.fileno())
            has_header = content.startswith(HEADER.encode())
            stored = has_header or _lies_in_a_run(Path(path))
            content += file.read() if stored else b""
    except OSError as error:
        hint = "" if Path(path).suffix in (".yaml", ".yml") else f". If that is an environment, write env={path}"
        raise JobError(f"cannot read the job file {path}: {error.strerror}{hint}") from None
    if len(content) > MAX_BYTES and not stored:
        raise JobError(f"{path} is larger than {MAX_BYTES:,} bytes")
    settings = parse(content, str(path))
    _check_size(settings, str(path), max(MAX_VALUES, len(content) * stored), stored)
    if not isinstance(settings, dict):
        raise JobError(f"{path} should hold lines of `key: value`, such as `env: CartPole-v1`{advice(content)}")
    if stored and not has_header and _is_from_first_release(settings, Path(path)):
        settings = {key: value if key in PATH_KEYS else escaped(value) for key, value in settings.items()}
    remember_literals(settings)
    settings = anchored(settings, Path(path).parent)
    # `readers` follows the file's mode, unless we made the file private ourselves, for a secret or for its workdir.
    if (readers := _readers(status, Path(path))) and not (
        has_header and (any(literal_secrets(settings)) or readers == readers_outside(settings, Path(path).parent))
    ):
        settings["readers"] = "owner" if settings.get("readers") == "owner" else readers
    return settings


def _lies_in_a_run(path: Path) -> bool:
    named_by_us = path.name == "job.yaml" or path.match("best*.yaml")
    return named_by_us and any(path.with_name(name).exists() for name in ("checkpoints", "summary.json", "sweep.json"))


def _is_from_first_release(stored: dict[str, Any], path: Path) -> bool:
    """Whether release 0.1.0, which had no variables, wrote the file. A user's own file would lack these keys."""
    filled_in = {"workdir", "checkpoint_seconds", "step_timeout", "pip"} <= stored.keys()
    of_sweep = {"workdir", "tune"} <= stored.keys() and path.with_name("sweep.json").exists()
    return "env_vars" not in stored and (filled_in or of_sweep)


def _readers(status: os.stat_result, path: Path) -> str | None:
    """Who may read a copy of this file. New files get the user's own group, unless their folder hands one down."""
    if status.st_mode & stat.S_IROTH:
        return None
    same_group = status.st_gid == os.getegid() or path.parent.stat().st_mode & stat.S_ISGID
    return "group" if status.st_mode & stat.S_IRGRP and same_group else "owner"


def readers_within(folder: Path, readers: str | None = None) -> str | None:
    """Which of `readers` can reach what lies in `folder`. None stands for everyone."""
    folder = folder.resolve()
    for status in (step.stat() for step in (folder, *folder.parents) if os.path.exists(step)):
        if not status.st_mode & stat.S_IXOTH:
            if not (status.st_mode & stat.S_IXGRP and status.st_gid in (os.getegid(), *os.getgroups())):
                return "owner"
            readers = readers or "group"
    return readers


def readers_outside(settings: dict[str, Any], folder: Path) -> str | None:
    """Who may read a copy in `folder`, if that lies outside the folders that keep the job private."""
    readers = readers_within(folder / str(settings.get("workdir") or "."))
    return None if readers == readers_within(folder) else readers


def mode_of_copy(settings: dict[str, Any]) -> int:
    """The permissions for a file that holds these settings."""
    return 0o600 if any(literal_secrets(settings)) else 0o600 | READ_BITS[settings.get("readers")]


def anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    paths = {"workdir": settings.get("workdir") or ".", "init_from": settings.get("init_from")}
    return settings | {
        key: str(_expanded_path(os.fspath(path), key, folder).resolve())
        for key, path in paths.items()
        if isinstance(path, str | PathLike)
    }


def _expanded_path(path: str, key: str, folder: Path) -> Path:
    """Expands `~`, and variables too unless a folder really has such a name."""
    if variables_in(path) and not (folder / path).exists():
        path = substituted(path, lambda name, _: value_of(name, key, secret=False))
    return folder / os.path.expanduser(path)


def parse_overrides(args: Iterable[str]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for arg in args:
        key, equals, text = arg.partition("=")
        if not equals or not key:
            raise JobError(f"expected key=value, got {arg!r}")
        if not text.strip():  # Most likely a shell variable that was not set.
            raise JobError(f"{key}= has no value; for the default, write {key}=null")
        if key in overrides:
            raise JobError(f"the key {key!r} is given twice")
        overrides[key] = parse(text, key)
        _check_size(overrides[key], key, MAX_VALUES)
    return overrides


def with_overrides(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Sets each key by its dotted path. Shorter paths go first, so a whole section cannot overwrite a key in it."""
    result = dict(settings)
    for path in sorted(overrides, key=lambda path: path.count(".")):
        # A sweep's axes are themselves dotted paths.
        *sections, key = path.split(".", 2 if path.startswith("tune.space.") else -1)
        if len(sections) > MAX_DEPTH:
            raise JobError(f"the key {sections[0]}… nests deeper than {MAX_DEPTH} levels")
        _check_size(overrides[path], path, MAX_OVERRIDE_VALUES)
        place = result
        for name in sections:
            if isinstance(place.get(name), list | tuple):
                raise JobError(f"{path}: {name} is a list, which can only be set whole, as {name}=[...]")
            place[name] = dict(place[name]) if isinstance(place.get(name), dict) else {}
            place = place[name]
        place[key] = overrides[path]
    return result


def refuse_lost_objects(settings: dict[str, Any]) -> None:
    if lost := _python_object_key(settings):
        raise JobError(
            f"{lost} was a Python object, which a run folder cannot hold. Give it again: "
            f"{lost.partition('.')[0]}=... in the Python call, or as file.py:Name on the command line"
        )


def _python_object_key(value: Any, path: str = "") -> str | None:
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        found = (_python_object_key(item, f"{path}{key}.") for key, item in items if type(item) not in (int, float))
        return next(filter(None, found), None)
    return path[:-1] if isinstance(value, str) and value == PYTHON_OBJECT else None


def explain(error: ValidationError, settings: Any) -> str:
    """Pydantic's complaints as one line a key, in the job file's own terms."""
    complaints: dict[str, dict[str, str]] = {}
    found = {}
    for item in error.errors():
        keys, value = [], settings
        for part in item["loc"]:  # Pydantic puts the names of union members between the real keys.
            if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
                keys.append(str(part))
                value = cast(Any, value)[part]
        message = item["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable to")[0]
        if item["type"] == "missing":
            keys, message = [*keys, str(item["loc"][-1])], "is needed"
            message += ", such as env=CartPole-v1" * (keys == ["env"])
        elif item["type"] == "callable_type":
            continue
        elif item["type"] == "model_type":
            message = "should be a mapping of keys to values"
        key = ".".join(keys)
        # Entries of env_vars are never quoted, since a mistaken NAME=value there holds a secret.
        if item["type"] != "missing" and not isinstance(value, dict) and keys[:1] != ["env_vars"]:
            found[key] = f"; got {excerpt(shown(value, key))}"
            if isinstance(value, str) and variables_in(value):
                found[key] += ", but a variable stands only for free text, so set this key on the command line"
            elif isinstance(value, str) and value.startswith("lin_"):  # As RL Baselines3 Zoo writes a schedule.
                found[key] += "; give the number alone, with `schedule: linear` or `clip_schedule: linear`"
        complaints.setdefault(key, {})[message] = item["type"]
    return "\n".join(
        (f"{key}: " if key else "") + ", or ".join(_most_specific(messages)) + found.get(key, "")
        for key, messages in complaints.items()
        if not any(other.startswith(f"{key}.") for other in complaints)
    )


def _most_specific(messages: dict[str, str]) -> list[str]:
    """If the value has one of a union's types, drops the complaints about its other types."""
    others = ("_type", "_parsing", "literal_error")
    return [message for message, kind in messages.items() if not kind.endswith(others)] or list(messages)


def filled(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """`settings`, with a default for each key, at any depth, that is missing or null."""
    result = dict(settings)
    for key, default in defaults.items():
        if result.get(key) is None:
            result[key] = default
        elif isinstance(result[key], dict) and isinstance(default, dict):
            result[key] = filled(result[key], default)
    return result


def plain(value: Any) -> Any:
    """`value` in the types that a job file holds; anything else becomes a marker."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, Job):
        return plain(value.settings())
    if isinstance(value, dict) and all(type(key) in SCALARS for key in value):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if getattr(value, "ndim", None) == 0 and type(value.item()) in SCALARS:
        return value.item()
    return PYTHON_OBJECT


def dump_job(job: Job | dict[str, Any]) -> str:
    return HEADER + dump(plain(job))
