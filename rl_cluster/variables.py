"""`${NAME}` in a job's text. A job always holds it as it was written, and it is expanded where it is used."""

import hashlib
import os
import re
from collections.abc import Callable
from typing import Any

from rl_cluster.errors import JobError
from rl_cluster.secrecy import is_credential, remember, remember_literals, shown

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
DIGEST_ROUNDS = 20_000  # PBKDF2 iterations, to make guessing a value slow. They take a few milliseconds.
# `$${NAME}` is escaped text. The look-behind keeps a long row of dollar signs from taking quadratic time.
_VARIABLE = re.compile(rf"(?<!\$)(\$*)\$\{{({NAME})\}}")


def _map_text(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """A copy of `value`, with `change(text, key)` in place of each string that may name a variable."""
    if type(value) is str:
        return change(value, key) if "${" in value else value
    if type(value) not in (dict, list, tuple):
        return value
    prefix = f"{key}." if key else ""
    if type(value) is dict:
        return {name: _map_text(item, change, f"{prefix}{name}") for name, item in value.items()}
    return type(value)(
        item if type(item) in (int, float) else _map_text(item, change, f"{prefix}{index}")
        for index, item in enumerate(value)
    )


def substituted(value: Any, look_up: Callable[[str, str], str], key: str = "") -> Any:
    """`value` with `look_up(name, key)` for each `${NAME}`, and `${NAME}` for each `$${NAME}`."""

    def change(text: str, key: str) -> str:
        return _VARIABLE.sub(lambda match: match[0][1:] if match[1] else look_up(match[2], key), text)

    return _map_text(value, change, key)


def value_of(name: str, key: str, secret: bool = True) -> str:
    """The value of an environment variable, which the job uses at `key`."""
    if name not in os.environ:
        advice = "" if key == "env_vars" else f", or write $${{{name}}} if you mean the text itself"
        raise JobError(f"{key or 'the job'} needs the environment variable {name}, which is not set; set it{advice}")
    if secret:
        remember(os.environ[name], f"${{{name}}}")
    return os.environ[name]


def expanded(value: Any, key: str = "") -> Any:
    """`value` with its variables read from the environment. `key` is its place in the job, for an error."""
    remember_literals(value)  # A worker reads no job file, so it learns the job's secrets here.
    return substituted(value, value_of, key)


def variables_in(value: Any) -> dict[str, str]:
    """The names that `value` uses, each with the first key that uses it."""
    found: dict[str, str] = {}
    substituted(value, found.setdefault)
    return found


def value_digests(value: Any, earlier: dict[str, str]) -> dict[str, str]:
    """`SALT:DIGEST` for each variable that `value` uses and that is set. It keeps its `earlier` salt.

    Secrets are left out, so that nobody can test guesses at one, and so that a new key changes nothing.
    """
    uses: dict[str, list[str]] = {}

    def note(name: str, key: str) -> str:
        uses.setdefault(name, []).append(key)
        return ""

    substituted(value, note)
    digests = {}
    for name, keys in sorted(uses.items()):
        if name in os.environ and not any(is_credential(name, key) for key in keys):
            salt = earlier.get(name, "").partition(":")[0] or os.urandom(8).hex()
            text = os.fsencode(shown(os.environ[name]))  # Without the password of a URL.
            digests[name] = f"{salt}:{hashlib.pbkdf2_hmac('sha256', text, salt.encode(), DIGEST_ROUNDS, 8).hex()}"
    return digests


def changed_variables(value: Any, earlier: dict[str, str]) -> list[str]:
    """The variables in `value` that have changed since the `earlier` digests were made."""
    return [name for name, digest in value_digests(value, earlier).items() if earlier.get(name, digest) != digest]


def escaped(value: Any) -> Any:
    """`value` with each `${NAME}` escaped, so that expanding it gives `value` back."""
    return _map_text(value, lambda text, key: _VARIABLE.sub(r"$\g<0>", text))


def as_first_written(value: Any) -> Any:
    """For digests: escaped text as release 0.1.0 held it, and each variable in a form that no such text has."""
    return substituted(value, lambda name, key: f"\0{name}\0")
