"""Variables and secrets in runs that train on this machine."""

import json
import os
import shutil
import stat
import tempfile
import traceback
from pathlib import Path

import gymnasium
import pytest
import ray

import rl_cluster
from rl_cluster import JobError, RunFailed
from rl_cluster.envs.loading import find_spec
from rl_cluster.envs.vector import make_vector
from rl_cluster.job_loading import load_job
from rl_cluster.runs.checkpoints import load_checkpoint, serials
from rl_cluster.runs.preparation import prepare_resume
from tests.commands import rl_cluster as command
from tests.evaluation.simulators import Ledger, Turncoat
from tests.secretive import SECRET, holding, write_secretive
from tests.sweeps.scored import open_sweep, reopen_sweep

STORED = Path(__file__).parents[1] / "stored" / "format-1"


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("SIM_KEY", SECRET)
    return write_secretive(tmp_path / "project")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_variables_reach_the_users_code_and_no_file(train, job, monkeypatch):
    monkeypatch.setenv("SIM_NAME", "Locked")
    given = {"key": "${SIM_KEY}"}
    run = train(
        job,
        env="locked.py:${SIM_NAME}",
        wrappers=[{"name": "locked.py:wrap", "kwargs": given}],
        network={"trunk": "locked.py:trunk", "trunk_kwargs": given},
    )
    assert run.summary["return_mean"] == rl_cluster.evaluate(run, 1)["mean_return"] == 1
    assert rl_cluster.load_policy(run, latest=True).act(0) in (0, 1)
    rl_cluster.report(run)
    assert holding(SECRET, run.path) == []
    monkeypatch.delenv("SIM_KEY")
    with pytest.raises(JobError, match=r"network\.trunk_kwargs\.key needs the environment variable SIM_KEY"):
        rl_cluster.load_policy(run, latest=True)


def test_a_vector_back_end_gets_expanded_arguments(monkeypatch):
    monkeypatch.setenv("DRAWING", "rgb_array")

    job = load_job(None, {"env": "CartPole-v1", "env_kwargs.render_mode": "${DRAWING}"})
    assert make_vector(job, "native", find_spec(job), 2).render_mode == "rgb_array"


@pytest.mark.parametrize("key", ["env_kwargs.key", "evaluation.env_kwargs.key", "storage", "init_from", "workdir"])
def test_an_unset_variable_is_refused_before_anything_is_written(train, job, tmp_path, key):
    with pytest.raises(JobError, match=f"{key} needs the environment variable NOT_SET_HERE"):
        train(job, **{key: "${NOT_SET_HERE}"})
    assert [path.name for path in tmp_path.iterdir()] == ["project"]


def test_workers_get_a_variable_that_was_set_after_ray_had_started(ray_here, train, job):
    assert train(job, workers=1).summary["return_mean"] == 1
    assert ray.experimental.internal_kv._internal_kv_list("rl-cluster-variables") == []


def test_a_sweep_reads_variables_and_shows_no_secret(ray_here, job, tmp_path):
    job.chmod(0o600)
    tune = {"space": {"env_kwargs.password": ["first-password", "second-password"]}, "seeds": 1}
    sweep = rl_cluster.tune(job, out=tmp_path / "sweep", workers=0, tune=tune, progress=False)
    assert [row["score"] for row in sweep.summary["ranking"]] == [1, 1]
    rl_cluster.report(sweep)
    assert holding(SECRET, sweep.path) == []
    copies = holding("-password", sweep.path)
    assert {path.name for path in copies} == {"job.yaml", "best.yaml", "best-2.yaml"}
    assert set(map(mode, copies)) == {0o600}


@pytest.mark.parametrize("key", ["${SIM_KEY}", SECRET])
def test_a_failure_that_quotes_a_secret_is_printed_and_stored_without_it(job, tmp_path, key):
    words = [f"env_kwargs.key={key}", "env_kwargs.steps_allowed=50", "workers=0", "--out", "run"]
    result = command("train", job, *words, cwd=tmp_path)
    assert result.returncode == 1 and "the key has expired" in result.stderr and "logging in with" in result.stderr
    assert SECRET not in result.stdout + result.stderr
    assert "the key has expired" in json.loads((tmp_path / "run/summary.json").read_text())["error"]
    assert holding(SECRET, tmp_path / "run") == [tmp_path / "run/job.yaml"] * (key == SECRET)


def test_python_prints_no_secret_through_the_cause_of_an_error(train, job):
    with pytest.raises(RunFailed, match=r"expired: '\$\{SIM_KEY\}'") as failure:
        train(job, **{"env_kwargs.steps_allowed": 0})
    assert SECRET not in "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize("original", [0o600, 0o640, 0o644])
def test_a_copy_of_the_job_is_as_open_as_the_job_file(train, job, original):
    job.chmod(original)
    umask = os.umask(0o002)
    try:
        run = train(job, network={"trunk": "locked.py:trunk", "trunk_kwargs": {"key": "${SIM_KEY}"}})
        rl_cluster.resume(run, progress=False, **{"stop.steps": 1000})
        again = train(run.path / "job.yaml")
    finally:
        os.umask(umask)
    assert mode(run.path / "job.yaml") == mode(again.path / "job.yaml") == original
    assert mode(run.path / "checkpoints") & 0o666 == original


def test_a_job_that_spells_out_a_secret_is_stored_privately(train, job):
    assert mode(train(job, **{"env_kwargs.password": "hunter22"}).path / "job.yaml") == 0o600


def test_the_trunk_of_a_first_release_checkpoint_keeps_its_text(train, job):
    """The run is made to look as release 0.1.0 stored it."""
    run = train(job, network={"trunk": "locked.py:labelled", "trunk_kwargs": {"label": "$${SIM_KEY}"}}).path
    for file in run.glob("checkpoints/*/state.json"):
        file.write_text(file.read_text().replace("$$", "$").replace(', "variables": true', ""))
    assert rl_cluster.load_policy(run, latest=True).act(0) in (0, 1)


def test_a_fetched_run_of_the_first_release_keeps_its_text(tmp_path, monkeypatch):
    monkeypatch.setenv("LABEL", "x")
    assert command("fetch", STORED / "image", "--out", tmp_path / "run", cwd=tmp_path).returncode == 0
    assert rl_cluster.evaluate(tmp_path / "run", 1)["info"]["label"] == len("${LABEL} $${LABEL}")


def test_a_users_own_job_beside_checkpoints_has_variables(job):
    shutil.copytree(STORED / "a3c/checkpoints", job.parent / "checkpoints")
    assert load_job(job).variables() == {"SIM_KEY": "env_kwargs.key"}


def labelled(**labels):
    return gymnasium.make("CartPole-v1")


LABELLED = {"env": "tests.runs.test_secrets:labelled", "stop": {"steps": 500}}


def test_a_changed_variable_is_a_changed_environment_but_a_rotated_key_is_not(train, monkeypatch):
    names = {"level": "LEVEL", "a": "SIM_KEY", "password": "WORD", "url": "DATABASE"}

    def set_values(names, value):
        for name in names:
            monkeypatch.setenv(name, f"db://me:{value}@host" if name == "DATABASE" else value)

    set_values([*names.values(), "TEST_LEVEL"], "first-value")
    given = {key: f"${{{name}}}" for key, name in names.items()}
    run = train(**LABELLED, env_kwargs=given, evaluation={"env_kwargs": {"level": "${TEST_LEVEL}"}})
    assert run.summary["variable_digests"].keys() == {"LEVEL", "DATABASE", "TEST_LEVEL"}
    assert holding("first-value", run.path) == []

    def tested():
        return prepare_resume(run.path, load_job(run.path / "job.yaml")).plan.tested_values

    before = tested()
    set_values(["SIM_KEY", "WORD", "DATABASE"], "second-value")
    assert tested() == before
    set_values(["TEST_LEVEL"], "second-value")
    assert tested() != before
    assert "env_changed_at" not in rl_cluster.resume(run, **{"stop.steps": 1000}).summary
    set_values(["LEVEL"], "second-value")
    steps = run.summary["steps"]
    for limit in (2000, 3000):
        assert rl_cluster.resume(run, **{"stop.steps": limit}).summary["env_changed_at"] == steps


def paying(env_index, pay):
    return Turncoat(env_index, turn=1000, pay=float(pay))


def test_a_resume_scores_the_best_policy_again_when_a_variable_has_changed(train, monkeypatch):
    """The run collapses, so only the stored best policy earns `pay`, at each of an episode's five steps."""
    monkeypatch.setenv("PAY", "1")
    job = {
        "algorithm": "a3c",
        "env": "tests.runs.test_secrets:paying",
        "env_kwargs": {"pay": "${PAY}"},
        "envs_per_worker": 4,
    }
    run = train(**job, learning_rate=0.02, entropy_weight=0.1, stop={"steps": 12_000})
    best, weights = run.summary["best"], load_checkpoint(run.path, "best").snapshot.weights
    assert (best["score"], rl_cluster.evaluate(run, latest=True)["score"]) == (5, 0)
    monkeypatch.setenv("PAY", "0.25")
    again = rl_cluster.resume(run, progress=False, **{"stop.steps": 12_500}).summary["best"]
    assert (again["score"], again["steps"], again.get("caveat")) == (1.25, best["steps"], best.get("caveat"))
    assert (load_checkpoint(run.path, "best").snapshot.weights == weights).all()
    assert serials(run.path, "kept") == [best["steps"]]  # As the best under the earlier value.


@pytest.mark.parametrize(
    "keys",
    [
        {"env_kwargs": {"level": "${LEVEL}"}},
        {"evaluation": {"options": [{"level": "${LEVEL}"}]}},
        {"tune": {"space": {"env_kwargs.level": ["easy", "${LEVEL}"]}}},
    ],
)
def test_a_sweep_refuses_a_changed_variable_but_not_a_rotated_key(tmp_path, monkeypatch, keys):
    monkeypatch.setenv("LEVEL", "first-value")
    monkeypatch.setenv("SIM_KEY", "first-value")
    open_sweep(tmp_path, **{"tune": {}, "wrappers": [{"name": "a:B", "kwargs": {"a": "${SIM_KEY}"}}]} | keys)
    assert holding("first-value", tmp_path) == []
    monkeypatch.setenv("SIM_KEY", "second-value")
    monkeypatch.delenv("LEVEL")
    reopen_sweep(tmp_path)
    monkeypatch.setenv("LEVEL", "second-value")
    with pytest.raises(JobError, match="LEVEL has another value"):
        reopen_sweep(tmp_path)


@pytest.mark.parametrize(("folder", "copy"), [(0o700, 0o600), (0o750, 0o640), (0o755, 0o644)])
def test_copies_are_no_easier_to_reach_than_the_jobs_folder(train, folder, copy):
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # Others cannot reach pytest's own folders.
        (root := Path(scratch)).chmod(0o755)
        (job := root / "closed/project/job.yaml").parent.mkdir(parents=True)
        job.write_text("env: CartPole-v1\nstop: {steps: 100}\n")
        (root / "closed").chmod(folder)
        train(job, out=root / "closed/inside", storage=str(root / "store"))
        assert mode(root / "store/inside") == folder
        assert mode(train(job, out=root / "outside").path / "job.yaml") == copy
        assert load_job(root / "outside/job.yaml").readers is None  # Or private files would now be sent.


def test_a_secret_is_hidden_before_a_long_value_is_cut_short(train, monkeypatch):
    class Talkative(Ledger):
        def __init__(self, url):
            super().__init__()
            self.url = url

        def step(self, action):
            return *super().step(action)[:4], f"a long and wordy reply from the simulator at {self.url}"

    monkeypatch.setenv("SIM_KEY", "sk-live-" + "0123456789" * 5)
    with pytest.raises(JobError, match="must be a dict") as raised:
        train(env=Talkative, env_kwargs={"url": "${SIM_KEY}"})
    assert "sk-live" not in str(raised.value)
