"""Jobs as text: YAML files and `key=value` words in, YAML out, and errors that name the key."""

import io
import os
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.representer import SafeRepresenter

from rl_cluster.errors import JobError
from rl_cluster.job import Job

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000
PYTHON_OBJECT = "<python object>"
SCALARS = (str, int, float, bool, type(None))


class _Constructor(SafeConstructor):
    def construct_number(self, node: Any) -> float:
        # `1e6` is how people write a million, and their code may need it to be an int.
        number = self.construct_yaml_float(node)
        return int(number) if "." not in node.value and number.is_integer() and abs(number) < 2**53 else number

    def construct_tuple(self, node: Any) -> tuple[Any, ...]:
        return tuple(self.construct_sequence(node, deep=True))


class _Representer(SafeRepresenter):
    def represent_tuple(self, value: tuple[Any, ...]) -> Any:
        return self.represent_sequence("!tuple", value, flow_style=all(type(item) in (int, float) for item in value))


_Representer.add_representer(tuple, _Representer.represent_tuple)
_Constructor.add_constructor("!tuple", _Constructor.construct_tuple)
_Constructor.add_constructor("tag:yaml.org,2002:float", _Constructor.construct_number)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)


def _parse(text: str | bytes, source: str) -> Any:
    parser = YAML(typ="safe", pure=True)
    parser.Constructor = _Constructor
    try:
        value = parser.load(text)
    except DuplicateKeyError as error:
        key = str(error.problem).split('"')[1]
        raise JobError(f"{source}, line {error.problem_mark.line + 1}: the key {key!r} is given twice") from None
    except RecursionError:
        raise JobError(f"{source} nests deeper than {MAX_DEPTH} levels") from None
    except Exception as error:  # A wrong tag or directive raises whatever the parser's code happens to.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        place = f"{source}, line {mark.line + 1}" if mark else source
        raise JobError(f"{place}: not valid YAML: {' '.join(str(problem).split())}{_advice(text)}") from None
    _check_size(value, source)
    return value


def _advice(text: str | bytes) -> str:
    """Names what an editor does not show."""
    if isinstance(text, str):
        return ""
    if "\N{NO-BREAK SPACE}".encode() in text:
        return ". The file has no-break spaces, as pasted text often does; replace them with spaces"
    return ". Save it as UTF-8, and indent with spaces"


def _check_size(value: Any, source: str) -> None:
    """Counts values as they are after aliases expand, which a small file can make endless."""
    pending, seen = [(value, 0)], 0
    while pending:
        value, depth = pending.pop()
        seen += 1
        if depth > MAX_DEPTH:
            raise JobError(f"{source} nests deeper than {MAX_DEPTH} levels")
        if seen > MAX_VALUES:
            raise JobError(f"{source} holds more than {MAX_VALUES:,} values")
        if isinstance(value, dict | list | tuple):
            pending += [(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]


def read_settings(path: str | PathLike[str]) -> dict[str, Any]:
    """The keys of a job file, unchecked, with its relative paths made absolute."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        hint = "" if Path(path).suffix in (".yaml", ".yml") else f". If that is an environment, write env={path}"
        raise JobError(f"cannot read the job file {path}: {error.strerror}{hint}") from None
    if len(content) > MAX_BYTES:
        raise JobError(f"{path} is larger than {MAX_BYTES:,} bytes")
    settings = _parse(content, str(path))
    if not isinstance(settings, dict):
        raise JobError(f"{path} should hold lines of `key: value`, such as `env: CartPole-v1`{_advice(content)}")
    return _anchored(settings, Path(path).parent)


def _anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    paths = {"workdir": settings.get("workdir") or ".", "init_from": settings.get("init_from")}
    return settings | {
        key: str((folder / os.path.expanduser(path)).resolve())
        for key, path in paths.items()
        if isinstance(path, str | PathLike)
    }


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise JobError(f"expected key=value, got {word!r}")
        if not text.strip():  # Most likely a shell variable that was not set.
            raise JobError(f"{key}= has no value; for the default, write {key}=null")
        if key in overrides:
            raise JobError(f"the key {key!r} is given twice")
        overrides[key] = _parse(text, key)
    return overrides


def with_overrides(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Sets each key, by its dotted path, to its value. Whole sections go first, so that they undo nothing."""
    result = dict(settings)
    for path in sorted(overrides, key=lambda path: path.count(".")):
        # A sweep's axes are themselves dotted paths.
        *sections, key = path.split(".", 2 if path.startswith("tune.space.") else -1)
        if len(sections) > MAX_DEPTH:
            raise JobError(f"the key {sections[0]}… nests deeper than {MAX_DEPTH} levels")
        place = result
        for name in sections:
            if isinstance(place.get(name), list | tuple):
                raise JobError(f"{path}: {name} is a list, which can only be set whole, as {name}=[...]")
            place[name] = dict(place[name]) if isinstance(place.get(name), dict) else {}
            place = place[name]
        place[key] = overrides[path]
    return result


def load_job(path: str | PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None) -> Job:
    return make_job(with_overrides(read_settings(path) if path else {}, overrides or {}))


def make_job(settings: dict[str, Any]) -> Job:
    """Checks the keys. Paths that are still relative start from the current folder."""
    refuse_lost_objects(settings)
    try:
        return Job.model_validate(_anchored(settings, Path()))
    except ValidationError as error:
        raise JobError(explain(error, settings)) from None


def refuse_lost_objects(settings: dict[str, Any]) -> None:
    if lost := _python_object_key(settings):
        raise JobError(
            f"{lost} was a Python object, which a run folder cannot hold. Give it again: "
            f"{lost.partition('.')[0]}=... in the Python call, or as file.py:Name on the command line"
        )


def _python_object_key(value: Any, path: str = "") -> str | None:
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return next(filter(None, (_python_object_key(item, f"{path}{key}.") for key, item in items)), None)
    return path[:-1] if isinstance(value, str) and value == PYTHON_OBJECT else None


def explain(error: ValidationError, settings: Any) -> str:
    """Pydantic's complaints as one line a key, in the job file's own terms."""
    complaints: dict[str, dict[str, str]] = {}
    found = {}
    for item in error.errors():
        keys, value = [], settings
        for part in item["loc"]:  # Names of union members stand between the real keys.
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
        if item["type"] != "missing" and not isinstance(value, dict):
            found[key] = f"; got {value!r:.80}"
        complaints.setdefault(key, {})[message] = item["type"]
    return "\n".join(
        (f"{key}: " if key else "") + ", or ".join(_most_apt(messages)) + found.get(key, "")
        for key, messages in complaints.items()
        if not any(other.startswith(f"{key}.") for other in complaints)
    )


def _most_apt(messages: dict[str, str]) -> list[str]:
    """A value that has one of a key's types is wrong only as that type."""
    others = ("_type", "_parsing", "literal_error")
    return [message for message, kind in messages.items() if not kind.endswith(others)] or list(messages)


def plain(value: Any) -> Any:
    """`value` in the types that a job file holds; anything else becomes a marker."""
    if isinstance(value, Job):
        return plain(value.settings())
    if isinstance(value, dict) and all(type(key) in SCALARS for key in value):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if getattr(value, "ndim", None) == 0:
        return value.item()
    return value if type(value) in SCALARS else PYTHON_OBJECT


def dump_job(job: Job | dict[str, Any]) -> str:
    writer = YAML(typ="safe", pure=True)
    writer.Representer = _Representer
    writer.default_flow_style = False
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    text = io.StringIO()
    writer.dump(plain(job), text)
    return text.getvalue()
