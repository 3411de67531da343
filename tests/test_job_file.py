import dataclasses
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rl_cluster import JobError
from rl_cluster.job_file import dump_job, parse_overrides, read_settings, with_overrides
from rl_cluster.job_loading import load_job
from rl_cluster.yaml_text import _parser, parse_simple

TEXT = "env: CartPole-v1\nstop:\n  steps: 1e6\n"
WORDS = ["null", "No", "<<", "=", "~", "a:b", "a:", "1e3", "0o7", "2024-01-02", "${A}", "\x85", "\udc80", "😀 " * 600]
SCALARS = (
    st.sampled_from([None, True, False, 1e16, 1e-5, *WORDS])
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("1e_.:-# 'ynéo\n\"\\\t\u2028\ufeff", max_size=6)
    | st.text(max_size=6)
)
PLAIN = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(SCALARS, inner, max_size=3),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path = tmp_path_factory.mktemp("jobs") / "job.yaml"

    def written(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return written


@pytest.mark.parametrize(("text", "number"), [("1e-3", 0.001), ("1e6", 10**6), ("1_000_000", 10**6), ("2.0", 2.0)])
def test_numbers_are_numbers_everywhere(written, text, number):
    path = written(f"env: X\nlearning_rate: {text}\nenv_kwargs: {{a: {text}}}\ntune: {{space: {{seed: [{text}]}}}}")
    job = load_job(path, parse_overrides([f"env_kwargs.b={text}", f"env_kwargs.c=[{text}]"]))
    assert job.method.learning_rate == number
    for value in (job.env_kwargs["a"], job.env_kwargs["b"], *job.env_kwargs["c"], *job.tune["space"]["seed"]):
        assert (value, type(value)) == (number, type(number))


def test_words_that_old_yaml_misreads_stay_text(written):
    job = load_job(written("env: X\nenv_kwargs: {country: NO, day: 2024-01-02, at: '12:30'}"))
    assert job.env_kwargs == {"country": "NO", "day": "2024-01-02", "at": "12:30"}


@pytest.mark.parametrize("content", [TEXT.encode("utf-8-sig"), TEXT.encode("utf-16"), TEXT.replace("\n", "\r\n")])
def test_files_from_windows_read_the_same(written, content):
    assert load_job(written(content)).stop.steps == 1_000_000


ALIAS_BOMB = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9))
BAD_FILES = {
    "line 4: the key 'steps' is given twice": TEXT + "  steps: 5\n",
    "line 4: the key 'env' is given twice": TEXT + "env: Acrobot-v1\n",
    "line 3: .*indent with spaces": TEXT.replace("  ", "\t"),
    "no-break spaces": TEXT.replace("env: ", "env:\N{NO-BREAK SPACE}"),
    "Save it as UTF-8": f"# café\n{TEXT}".encode("cp1252"),
    "should hold lines of `key: value`": "",
    "could not determine a constructor": "env: !!python/name:os.getcwd",
    "not valid YAML": "env: !!bool perhaps",
    "nests deeper than 32": "env: " + "[" * 40 + "]" * 40,
    "nests deeper": "env: &itself [*itself]",
    "more than 200,000 values": ALIAS_BOMB,
    "larger than 1,000,000 bytes": "#" * 1_000_001,
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_with_the_cause(written, message):
    with pytest.raises(JobError, match=message):
        load_job(written(BAD_FILES[message]))


@given(st.text("a1:-[]{},&*!|>?%'\" \n", max_size=20))
def test_any_text_is_read_or_refused(written, text):
    try:
        assert isinstance(read_settings(written(text)), dict)
    except JobError as error:
        assert "job.yaml" in str(error)


@given(PLAIN, st.sampled_from([0, 20_000]))
@example([{word: word} for word in WORDS], 0)
@example({word: [word] for word in WORDS}, 20_000)
def test_values_come_back_from_a_saved_job(written, value, padding):
    """A large file takes another parser."""
    kwargs = {"value": value, "padding": "x" * padding}
    saved = dump_job(load_job(None, {"env": "X", "env_kwargs": kwargs}))
    assert repr(load_job(written(saved)).env_kwargs) == repr(kwargs)


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*"a1:-[]{},#|>'\" \n", ": ", "- ", "\n  ", "1e3", "no", "<<", "!tuple "])).map("".join)
)
def test_the_fast_parser_agrees_with_the_full_one_where_both_read_a_text(text):
    try:
        fast, full = parse_simple(f"key: {text}"), _parser().load(f"key: {text}")
    except Exception:
        return
    assert repr(fast) == repr(full)


MAP = [[(row * column) % 100 + 100 for column in range(350)] for row in range(350)]


@pytest.mark.parametrize("value", [MAP, list(range(300_000)), "long text\n" * 200_000], ids=["map", "values", "text"])
def test_a_large_job_comes_back_from_a_copy_of_its_file(written, value, monkeypatch):
    job = load_job(None, {"env": "X", "env_kwargs": {"value": value}})
    monkeypatch.delattr("ruamel.yaml.YAML.load")  # It would take many seconds.
    assert load_job(written(dump_job(job))) == job


def test_an_oversized_job_of_the_first_release_opens(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "stored/format-1/a3c", tmp_path / "run")
    rows = "".join("  - - " + "\n    - ".join(map(str, row)) + "\n" for row in MAP)
    text = (run / "job.yaml").read_text().replace("env_kwargs: {}\n", f"env_kwargs:\n  map:\n{rows}")
    assert (run / "job.yaml").write_text(text) > 1_000_000
    assert load_job(run / "job.yaml").env_kwargs == {"map": MAP}


ENDLESS = []
ENDLESS.append(ENDLESS)
TOO_LARGE = {
    "nests deeper than 32": ENDLESS,
    "more than 1,000,000 values": [[0] * 1000] * 1000,
    "more than 10,000,000 characters": ["x" * 10**6] * 11,
    "integer of more than": 10**5000,
}


@pytest.mark.parametrize("message", TOO_LARGE)
def test_a_job_from_python_that_could_not_be_read_back_is_refused(message):
    with pytest.raises(JobError, match=f"env_kwargs .*{message}"):
        load_job(None, {"env": "X", "env_kwargs": {"value": TOO_LARGE[message]}})


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("env_kwargs={key: ${KEY}}", "text with a variable needs quotes"),
        ("seed=${SEED}", "a variable stands only for free text"),
        ("env_vars=[KEY=hunter22]", "only the name of an environment variable, such as SIM_LICENCE$"),
    ],
)
def test_a_misplaced_variable_is_explained(word, message):
    with pytest.raises(JobError, match=message):
        load_job(None, parse_overrides(["env=X", word]))


def test_a_tuple_has_a_tag_and_hides_no_lost_object(written):
    assert parse_overrides(["env_kwargs.goal=!tuple [3, 0]"]) == {"env_kwargs.goal": (3, 0)}
    with pytest.raises(JobError, match=r"env_kwargs\.pair\.1 was a Python object"):
        load_job(written(dump_job({"env": "X", "env_kwargs": {"pair": (1, print)}})))


@dataclasses.dataclass
class Config:
    size: int = 3


@pytest.mark.parametrize("value", [Config(), np.zeros(2), {(0, 1): "wall"}, print, sys.version_info])
def test_a_python_object_is_asked_for_again(written, value):
    path = written(dump_job(load_job(None, {"env": "X", "env_kwargs": {"config": value}})))
    with pytest.raises(JobError, match=r"env_kwargs\.config was a Python object"):
        load_job(path)
    assert load_job(path, {"env_kwargs.config": value}).env_kwargs["config"] is value


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["seed=1", "seed=2"], "'seed' is given twice"),
        (["seed"], "expected key=value"),
        (["seed="], "seed= has no value"),
        (["network.hidden=[8"], "network.hidden, line 1: not valid YAML"),
        (["wrappers=[w.py:W]", "wrappers.0.kwargs.size=1"], "wrappers is a list"),
    ],
)
def test_a_bad_word_is_refused(words, message):
    with pytest.raises(JobError, match=message):
        load_job(None, parse_overrides(["env=X", *words]))


@given(st.permutations(["stop.steps=7", "stop={return: 3}", "tune.space.stop.steps=[1]"]))
def test_every_override_holds_in_any_order(words):
    assert with_overrides({"stop": {"seconds": 1}}, parse_overrides(words)) == {
        "stop": {"steps": 7, "return": 3},
        "tune": {"space": {"stop.steps": [1]}},
    }


def test_null_takes_back_a_key_of_the_file(written):
    job = load_job(written("env: X\nstop: {steps: 5, return: 1}"), parse_overrides(["stop.return=null"]))
    assert (job.stop.steps, job.stop.mean_return) == (5, None)


def test_paths_start_from_where_they_were_written(written, tmp_path, monkeypatch):
    path = written("env: X\ninit_from: earlier")
    monkeypatch.chdir(tmp_path)
    assert (load_job(path).workdir, load_job(path).init_from) == (str(path.parent), str(path.parent / "earlier"))
    assert load_job(path, {"init_from": "other"}).init_from == str(tmp_path / "other")
