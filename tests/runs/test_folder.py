import contextlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rl_cluster
from rl_cluster import JobError
from rl_cluster.runs.checkpoints import load_checkpoint
from rl_cluster.runs.run_folder import FolderLock

JOB = {"env": "CartPole-v1", "stop": {"steps": 5000}}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_folder_holds_the_job_the_metrics_and_the_outcome(train):
    run = train(**JOB)
    summary, rows = run.summary, run.metrics
    assert (summary["status"], summary["stop_reason"], summary["worker_restarts"]) == ("finished", "steps", 0)
    assert all(summary[key] == rows[-1][key] for key in ("steps", "seconds", "return_mean"))
    assert summary["gradients_pushed"] == summary["gradients_applied"] + summary["gradients_dropped"] > 0
    assert {"rl_cluster", "ray", "torch", "gymnasium"} <= summary["versions"].keys()
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("return_mean")
    assert [event.step for event in events] == [row["steps"] for row in rows]
    assert [event.value for event in events] == pytest.approx([row["return_mean"] for row in rows])
    again = train(run.path / "job.yaml")
    np.testing.assert_array_equal(*(load_checkpoint(each.path).snapshot.weights for each in (run, again)))


def test_the_metrics_page_names_all_that_is_written(train):
    run = train(**JOB, evaluation={"every_steps": 5000, "episodes": 1})
    named = set(re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs/metrics.md").read_text()))
    assert {*run.metrics[-1], *run.summary} - named == set()


def test_runs_without_a_folder_each_get_their_own(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = {train(env="CartPole-v1", stop={"steps": 1}, out=None).path for _ in range(3)}
    assert paths == set(tmp_path.glob("runs/CartPole-v1-a3c-*")) and len(paths) == 3


def test_a_folder_that_holds_a_run_is_left_alone(train):
    run = train(**JOB)
    before = contents(run.path)
    with pytest.raises(JobError, match=r"already holds.*rl-cluster resume"):
        train(**JOB, out=run.path)
    with pytest.raises(JobError, match="is a file"):
        train(**JOB, out=run.path / "job.yaml")
    with contextlib.closing(FolderLock(run.path)), pytest.raises(JobError, match="a live run is writing"):
        rl_cluster.resume(run, stop={"steps": 10_000})
    assert contents(run.path) == before


def test_a_folder_is_taken_even_before_its_run_has_written_anything(train, tmp_path):
    with contextlib.closing(FolderLock(tmp_path)), pytest.raises(JobError, match="a live run is writing"):
        train(**JOB, out=tmp_path)


def test_a_refused_job_leaves_nothing_behind(train, tmp_path):
    with pytest.raises(JobError):
        train(env="CartPole-v1", env_kwargs={"no_such_argument": 1})
    assert not list(tmp_path.iterdir())


def test_before_any_episode_ends_the_return_is_null(train, capsys):
    run = train(env="tests.witnesses:Witness", env_kwargs={"lengths": [10**9]}, stop={"steps": 100}, progress=True)
    assert "no episode has ended yet" in capsys.readouterr().err
    for name in ("summary.json", "metrics.jsonl"):
        assert json.loads((run.path / name).read_text(), parse_constant=pytest.fail)["return_mean"] is None
    result = rl_cluster.evaluate(run, 2, evaluation={"max_steps": 50, "episodes": 2})
    assert (result["cut_short"], result["mean_length"]) == (2, 50)
    assert "had not ended" in run.summary["best"]["caveat"]
