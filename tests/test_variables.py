import json
import pickle
from urllib.parse import quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_cluster import JobError, RunFailed, secrecy
from rl_cluster.secrecy import redacted, shown
from rl_cluster.variables import as_first_written, escaped, expanded, variables_in

TEXT = st.lists(st.sampled_from(["$", "{", "}", "${A}", "${b_1}", "${1}", "A", " ", "\n", "\\1"])).map("".join)
VALUES = st.recursive(
    TEXT | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(autouse=True)
def no_known_secrets(monkeypatch):
    monkeypatch.setattr(secrecy, "_replacements", {})


def test_variables_are_read_at_any_depth_and_only_once(monkeypatch):
    monkeypatch.setenv("A", r"${B}\1")
    monkeypatch.setenv("EMPTY", "")
    value = {"${A}": ["x${A}y", ("${EMPTY}", 3)], "text": "$A ${} ${a b} $${A} $$${A} $$"}
    assert expanded(value) == {"${A}": [r"x${B}\1y", ("", 3)], "text": "$A ${} ${a b} ${A} $${A} $$"}
    assert variables_in(value) == {"A": "${A}.0", "EMPTY": "${A}.1.0"}


def test_an_unset_variable_is_named_with_its_key():
    with pytest.raises(JobError, match=r"env_kwargs\.hosts\.1 needs the environment variable NOT_SET_HERE"):
        expanded({"hosts": ["a", "${NOT_SET_HERE}"]}, "env_kwargs")


@given(VALUES)
def test_escaped_text_expands_to_itself(value):
    assert expanded(escaped(value)) == as_first_written(escaped(value)) == value
    assert variables_in(escaped(value)) == {}
    assert (as_first_written(value) == value) == (escaped(value) == value)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=20))
def test_a_value_is_hidden_however_it_is_quoted(rest):
    secret = f"hunter22{rest}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEY", secret)
        assert expanded("<${KEY}>") == f"<{secret}>"
    for text in (secret, repr(secret), json.dumps(secret), repr(secret.encode()), quote_plus(secret)):
        assert "hunter22" not in redacted(f"denied: {text}")


def test_errors_hold_no_secret_and_short_values_garble_nothing(monkeypatch):
    for name, value in {"KEY": "hunter22", "LEVEL": "1", "SPLIT": "test"}.items():
        monkeypatch.setenv(name, value)
        expanded(f"${{{name}}}")
    for kind in (JobError, RunFailed):
        error = pickle.loads(pickle.dumps(kind("worker 1: hunter22 is refused for test, says the latest")))
        assert (type(error), str(error)) == (kind, "worker 1: ${KEY} is refused for ${SPLIT}, says the latest")


@pytest.mark.parametrize(
    ("settings", "safe"),
    [
        ({"env_kwargs": {"api_key": "abc", "size": 3}}, {"env_kwargs": {"api_key": "***", "size": 3}}),
        ({"env_kwargs.db.Password": [271828, "x"]}, {"env_kwargs.db.Password": ["***", "***"]}),
        ({"wrappers": [{"kwargs": {"accessToken": "x"}}]}, {"wrappers": [{"kwargs": {"accessToken": "***"}}]}),
        ({"credentials": {"user": "me"}, "X-Api-Key": "x"}, {"credentials": {"user": "***"}, "X-Api-Key": "***"}),
        ({"sim_key": "sk-0123456789abc"}, {"sim_key": "***"}),
        ({"url": "pg://me:pass@host/db?sig=abc&n=1"}, {"url": "pg://me:***@host/db?sig=***&n=1"}),
        ({"token": "${TOKEN}", "obs_key": "image", "max_tokens": 4096, "eos_token": 2, "tokenizer": "bpe"}, None),
        ({"credentials": "keys/credentials.json"}, None),
    ],
)
def test_settings_are_shown_without_their_secrets(settings, safe):
    assert shown(settings) == (safe or settings)
    assert bool(list(secrecy.literal_secrets(settings))) == bool(safe)
