"""Keeps secrets out of what we print and store.

A secret is the value of a variable that a job uses, or a value that a job spells out under a name such as
`api_key`. Each process remembers those that it has met, so that any text can be cleaned without the job at hand.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO
from urllib.parse import quote, quote_plus

MASK = "***"
# A value such as `1` cannot be secret, and hiding it would garble every message.
SHORTEST_SECRET = 4
# A shorter value, such as `test`, is hidden only where it is a whole word.
SHORTEST_INSIDE_WORDS = 8
_SECRET_NAME = re.compile(
    r"(^|_)(secret|password)_|(token|secrets?|passw(or)?ds?|passphrase|credentials?|authorization)$"
    r"|(^|_)(pwd|auth|sig|signature|cookie)$|(api|access|account|auth|private|licen[cs]e)_?keys?$"
)
# These are too vague to hide a literal value for, but a variable under such a name is most likely a credential.
_CREDENTIAL_VARIABLE = re.compile(r"(^|_)(keys?|key_id|licen[cs]e|pass|pw)$", re.IGNORECASE)
_CREDENTIAL_KEY = re.compile(r"\.(key|licen[cs]e)(\.|$)", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@|://([^/:@\s]{16,})@")
_URL_PARAMETER = re.compile(r"[?&;]([\w-]+)=([^&;\s]+)")
_ONLY_NAMES_VARIABLES = re.compile(r"([A-Z][a-z]+ )?(\$\{\w+\}[^\w$]?)+")  # Such as `Bearer ${TOKEN}`.

_FILE_NAME = re.compile(r"[\w./~${}-]+\.(json|ya?ml|toml|txt|ini|pem|key|env)")  # As in `credentials: gcs.json`.

_replacements: dict[str, str] = {}
_literals: set[str] = set()


def remember(secret: str, replacement: str = MASK) -> None:
    """From now on `redacted` replaces this value, also in the forms in which messages and URLs quote it."""
    forms = {secret, secret.strip(), repr(secret)[1:-1], json.dumps(secret)[1:-1]}
    raw = secret.encode(errors="replace")
    forms |= {repr(raw)[2:-1], quote(raw), quote(raw, safe=""), quote_plus(raw), *_url_secrets(secret)}
    forms |= {line.strip() for line in secret.splitlines() if len(line.strip()) >= SHORTEST_INSIDE_WORDS}
    if len(secret.strip()) >= SHORTEST_SECRET:
        _replacements.update({form: replacement for form in forms if len(form) >= SHORTEST_SECRET})


def remember_literals(settings: Any) -> None:
    for secret in literal_secrets(settings):
        remember(secret)
        if len(secret) >= SHORTEST_SECRET:  # YAML has two ways of quoting it.
            _literals.update({secret, json.dumps(secret, ensure_ascii=False)[1:-1], secret.replace("'", "''")})


def redacted(text: str) -> str:
    """`text` with `${NAME}` for the value of each variable in use, and `***` for each other secret."""
    # A copy, because another thread may meet a new secret meanwhile.
    found = sorted((secret for secret in _replacements.copy() if secret in text), key=len, reverse=True)
    if not found:
        return text
    patterns = (
        re.escape(secret) if len(secret) >= SHORTEST_INSIDE_WORDS else rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"
        for secret in found
    )
    return re.sub("|".join(patterns), lambda match: _replacements[match[0]], text)


def excerpt(value: object) -> str:
    """The start of a value, for a message. A secret that was cut first could no longer be found and hidden."""
    return redacted(repr(value))[:80]


def spells_out_secret(content: bytes) -> bool:
    """Whether it holds a secret that a job of this process has spelt out, even one that was then overridden."""
    return any(secret.encode(errors="replace") in content for secret in _literals.copy())


def redact_stream(stream: TextIO) -> None:
    """Cleans all that Python code writes there: warnings, uncaught tracebacks and an environment's own prints."""
    write = stream.write
    stream.write = lambda text: write(redacted(text))  # type: ignore[method-assign, assignment]


def shown(settings: Any, key: Any = "") -> Any:
    """`settings`, nested or with dotted keys, with `***` for each secret. `key` names a value that stands alone."""
    if isinstance(settings, dict):
        return {name: shown(item, key if _is_secret_name(key) else name) for name, item in settings.items()}
    if type(settings) in (list, tuple):
        return type(settings)(shown(item, key) for item in settings)
    for secret in _secrets_of(settings, key):
        settings = settings.replace(secret, MASK) if isinstance(settings, str) else MASK
    return settings


def literal_secrets(settings: Any, key: Any = "") -> Iterator[str]:
    """The secrets that `settings` spell out."""
    if isinstance(settings, dict):
        for name, item in settings.items():
            yield from literal_secrets(item, key if _is_secret_name(key) else name)
    elif isinstance(settings, list | tuple):
        numbers_count = _is_secret_name(key)
        for item in settings:
            if numbers_count or not isinstance(item, int | float):  # Skipping numbers keeps a large grid fast.
                yield from literal_secrets(item, key)
    else:
        yield from _secrets_of(settings, key)


def _secrets_of(value: Any, key: Any) -> list[str]:
    if type(value) is int:  # `eos_token: 2` is a setting, and `password: 271828` is not.
        return [str(value)] if value >= 10 ** (SHORTEST_SECRET - 1) and _is_secret_name(key) else []
    if not isinstance(value, str) or not value or _ONLY_NAMES_VARIABLES.fullmatch(value) or _FILE_NAME.fullmatch(value):
        return []
    # Most names that end in `key` are harmless, like `obs_key: image`, so the value must look like a key too.
    like_a_key = str(key).lower().endswith("key") and re.fullmatch(r"(?=.*\d)\S{12,}", value)
    return [value] if like_a_key or _is_secret_name(key) else _url_secrets(value)


def _url_secrets(text: str) -> list[str]:
    if "://" not in text:
        return []
    found = [password or token for password, token in _URL_PASSWORD.findall(text)]
    found += [value for name, value in _URL_PARAMETER.findall(text) if name == "key" or _is_secret_name(name)]
    return [secret for secret in found if not _ONLY_NAMES_VARIABLES.fullmatch(secret)]


def is_credential(name: str, key: str) -> bool:
    """Whether a variable, or the dotted key that uses it, is named like a secret."""
    return _is_secret_name(f"{key}.{name}") or bool(_CREDENTIAL_VARIABLE.search(name) or _CREDENTIAL_KEY.search(key))


def _is_secret_name(key: Any) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", str(key)).lower()
    return any(_SECRET_NAME.search(part) for part in words.split("."))
