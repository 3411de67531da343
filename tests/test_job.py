import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_cluster import JobError, foreign_keys
from rl_cluster.job import EvaluationSettings, Job, NetworkSettings, Stop
from rl_cluster.job_file import dump_job
from rl_cluster.job_loading import load_job, make_job
from rl_cluster.methods.table import METHODS, methods_by_key

ROOT = Path(__file__).parent.parent
SECTIONS = {"": Job, "stop.": Stop, "network.": NetworkSettings, "evaluation.": EvaluationSettings}
KEYS = [stem + key for stem, model in SECTIONS.items() for key in model.job_keys()] + list(methods_by_key())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a1. ~/", max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["min", "name", 1]), inner),
    max_leaves=4,
)


def job(**settings):
    return load_job(None, {"env": "CartPole-v1"} | settings)


def test_only_the_environment_is_needed():
    assert (job().algorithm, job().stop.steps) == ("auto", 1_000_000)
    with pytest.raises(JobError, match="env: is needed"):
        make_job({})


def test_a_stop_of_ones_own_brings_no_hidden_step_limit():
    assert job(stop={"seconds": 5}).stop.steps is None
    assert job(stop={"return": 0}).stop.steps is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rat": 1}, "unknown key 'learning_rat'; did you mean learning_rate"),
        ({"stop.step": 1}, "stop: unknown key 'step'; did you mean steps"),
        ({"steps": 1}, "write stop.steps="),
        ({"algorithm": "A3C"}, "did you mean a3c"),
        ({"gamma": 2}, "^gamma: should be less than or equal to 1; got 2$"),
        ({"gamma": True}, "gamma: should be a number"),
        ({"learning_rate": float("nan")}, "learning_rate: should be a finite number"),
        ({"workers": -1}, "^workers: should be greater than or equal to 0; got -1$"),
        ({"workers": {"min": 1, "mxa": 2}}, "^workers: unknown key 'mxa'; did you mean max"),
        ({"envs_per_worker": "many"}, "should be 'auto', or should be a valid integer; got 'many'"),
        ({"stop.steps": 1.5}, "stop.steps: should be a valid integer"),
        ({"network.hidden": [64, 0]}, "network.hidden.1: should be greater"),
        ({"algorithm": "a3c", "clip": 0.2}, "clip: a3c would ignore it; it is a setting of ppo"),
        ({"schedule": "linear", "stop.return": 5}, "linear needs stop.steps or stop.seconds"),
        ({"interleave": 4, "workers": 2}, "needs workers: 0"),
    ],
)
def test_a_wrong_job_is_refused_by_its_key(settings, message):
    with pytest.raises(JobError, match=message):
        job(**settings)


@pytest.mark.parametrize("key", KEYS)
@given(value=VALUES)
def test_any_value_of_any_key_is_taken_or_refused_by_name(key, value):
    try:
        job(**{"algorithm": methods_by_key().get(key, ["a3c"])[0], key: value})
    except JobError as error:
        assert any(part in str(error) for part in key.split("."))


@pytest.mark.parametrize("algorithm", METHODS)
def test_a_saved_job_loads_as_the_same_job(algorithm, tmp_path):
    original = job(algorithm=algorithm, wrappers=["w.py:W"], env_kwargs={"mode": None, "size": "1e3"})
    (tmp_path / "job.yaml").write_text(dump_job(original))
    assert load_job(tmp_path / "job.yaml") == original
    assert "envs_per_worker: auto" in dump_job(original)


@pytest.mark.parametrize("path", sorted(ROOT.glob("jobs/**/*.yaml")), ids=lambda path: str(path.relative_to(ROOT)))
def test_every_ready_job_loads(path):
    assert load_job(path).env


def test_the_reference_names_every_key():
    named = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/job.md").read_text()))
    assert set(KEYS) - named == set()


def test_keys_of_other_libraries_are_all_named_at_once_with_their_counterparts():
    pasted = {"n_envs": 8, "clip_range": 0.2, "use_sde": True, "learning_rate": "lin_0.001"}
    with pytest.raises(JobError) as refusal:
        make_job(pasted | {"stop": {"timesteps_total": 1, "env_runners/episode_return_mean": 1}})
    wanted = ["workers times envs_per_worker", "is clip here", "no counterpart", "schedule: linear", "env: is needed"]
    assert [words for words in [*wanted, "is stop.steps", "is stop.return"] if words not in str(refusal.value)] == []


@pytest.mark.parametrize(
    "pasted",
    [{"CartPole-v1": {"lr": 1}}, {"trial": {"run": "PPO", "config": {"lr": 1}}}, {"algorithm": "PPO", "lr": 1}],
)
def test_such_keys_are_found_in_a_whole_block_and_beside_a_wrong_algorithm(pasted):
    with pytest.raises(JobError, match="'lr'; that is learning_rate here"):
        make_job(pasted)


def test_each_counterpart_is_a_key_of_ours_and_no_foreign_key_is():
    sections = {"stop": Stop, "network": NetworkSettings, "evaluation": EvaluationSettings}
    ours = {*Job.job_keys(), *methods_by_key()} | {
        f"{name}.{key}" for name in sections for key in sections[name].job_keys()
    }
    assert set(foreign_keys._SAME_MEANING) <= ours and not ours & set(foreign_keys.ADVICE)
