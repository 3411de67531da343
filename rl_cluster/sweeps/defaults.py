"""A sweep keeps the defaults that it began with, so that a trial of a later release compares with the first ones."""

import json
from typing import Any

from rl_cluster.job import Job
from rl_cluster.job_file import filled
from rl_cluster.job_loading import make_job
from rl_cluster.methods.table import METHODS, method_class

Settings = dict[str, Any]
TUNE_DEFAULTS: Settings = {"seeds": 3, "samples": 16, "search": "random", "scheduler": "none", "rank_by": "return"}


def differences(settings: Settings, defaults: Settings) -> Settings:
    """The keys, at any depth, that do not hold their default."""
    found = {}
    for key, value in settings.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            if inside := differences(value, defaults[key]):
                found[key] = inside
        elif key not in defaults or value != defaults[key]:
            found[key] = value
    return found


def defaults_of(settings: Settings, table: Settings) -> Settings:
    """From a table of defaults, those of the method that `settings` name."""
    name = str(settings.get("algorithm") or table["algorithm"])
    methods = table["methods"]
    variant = "replay" if settings.get("replay_bytes") else settings.get("baseline")
    own = methods.get(f"{name} with {variant}") or methods.get(name) or table["job"]
    return own | {"algorithm": table["algorithm"]}


def _todays_table() -> Settings:
    bare = make_job({"env": "any", "algorithm": "a3c"})
    # The default of `workers` depends on the machine, so the sweep's job.yaml stores it instead.
    left_out = (*bare.method.job_keys(), "env", "algorithm", "workers", "workdir")
    common = {key: value for key, value in bare.settings().items() if key not in left_out}
    steps = common["stop"].pop("steps")

    def method(name: str, **variant: Any) -> Settings:
        kind = method_class({"algorithm": name} | variant)
        return common | kind.job_defaults | {key: kind.model_fields[key].default for key in kind.job_keys()}

    table = {
        "algorithm": Job.model_fields["algorithm"].default,
        "stop": {"steps": steps},
        "tune": TUNE_DEFAULTS,
        "job": common,
    }
    methods = {name: method(name) for name in METHODS}
    methods["reinforce with critic"] = method("reinforce", baseline="critic")
    methods["q-learning with replay"] = method("q-learning", replay_bytes=1)
    return json.loads(json.dumps(table | {"methods": methods}))  # So that it equals a table read from sweep.json.


class Defaults:
    def __init__(self, stored: Settings | None = None) -> None:
        """Keys and methods that are newer than the `stored` table join it with today's defaults."""
        self._today = _todays_table()
        self.table = filled(stored or {}, self._today)

    def of(self, settings: Settings) -> Settings:
        return defaults_of(settings, self.table)

    def applied(self, settings: Settings) -> Settings:
        """`settings`, plus each of the sweep's defaults that differs from this release's."""
        given = {key: value for key, value in settings.items() if value is not None}
        given.setdefault("algorithm", self.table["algorithm"])
        if isinstance(stop := given.get("stop", {}), dict) and not any(map(_is_limit, stop.values())):
            given["stop"] = filled(stop, self.table["stop"])
        changed = differences(self.of(given), defaults_of(given, self._today))
        if isinstance(given["algorithm"], str) and given["algorithm"] in METHODS:
            ignored = method_class(given).idle_keys(changed | given)
            changed = {key: value for key, value in changed.items() if key not in ignored}
        return filled(settings | given, changed)


def _is_limit(value: Any) -> bool:
    return any(map(_is_limit, value.values())) if isinstance(value, dict) else value is not None
